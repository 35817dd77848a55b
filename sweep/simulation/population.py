"""Whose turn it is, where sessions send their requests at given random times."""

from heapq import heapify, heappop, heappush


class Population:
    """Each arrival goes to the user who is due first.

    Users join and leave so that on average `thinking` of them are between two requests. By Little's
    law their pauses then have the mean that they drew.
    """

    def __init__(self, due: list[float]) -> None:
        """`due` has the time of the next request of each user who thinks at the start."""
        self._due = [(time, user) for user, time in enumerate(due)]
        heapify(self._due)
        self._thinking = self._numbered = len(due)
        self._in_flight = self._arrivals = self._met = 0

    @property
    def _surplus(self) -> float:
        usually_in_flight = self._met / max(self._arrivals, 1)
        return len(self._due) + self._in_flight - self._thinking - usually_in_flight

    def next_user(self) -> tuple[int, bool]:
        """The user of an arrival, and whether they have only just joined."""
        joins = not self._due or self._surplus < 0
        self._arrivals, self._met = self._arrivals + 1, self._met + self._in_flight
        self._in_flight, self._numbered = self._in_flight + 1, self._numbered + joins
        return (self._numbered - 1 if joins else heappop(self._due)[1]), joins

    def answered(self, user: int, due: float) -> None:
        """The user will ask again at about `due`, unless there are too many."""
        if self._surplus < 2:
            heappush(self._due, (due, user))
        self._in_flight -= 1
