"""One lock around netCDF-C, which is not thread-safe."""

import threading

from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK


class _Reentrant:
    """xarray's own lock, which the thread that holds it may take again.

    xarray holds it only while it moves data, so whole calls into xarray are wrapped in this too.
    """

    def __init__(self) -> None:
        self._owner, self._depth = threading.RLock(), 0

    def acquire(self, blocking: bool = True) -> bool:
        if not self._owner.acquire(blocking):
            return False
        if self._depth == 0 and not NETCDF4_PYTHON_LOCK.acquire(blocking):
            self._owner.release()
            return False
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            NETCDF4_PYTHON_LOCK.release()
        self._owner.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> str:
        return "NETCDF"


NETCDF = _Reentrant()
