"""Fetch a server's `/metrics` page."""

import http.client
import queue
import threading
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from sweep.deploy.reading.dumps import MAX_BYTES
from sweep.inputs.errors import InputError

PATIENCE = 5
"""Seconds for a whole reply."""
_BY_HAND = "save the page twice with curl, and give both files."


def is_url(source: object) -> bool:
    """As against a file."""
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def without_login(url: str) -> str:
    """For a message, which must not show a key."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def fetch(url: str, default_path: str) -> str:
    """A socket's timeout is for each read, so the wait for the whole is kept outside of it."""
    replies: queue.Queue[bytes | Exception] = queue.Queue()

    def request() -> None:
        try:
            parts = urlsplit(url)
            if "@" in parts.netloc:
                raise ValueError("it has a login")
            whole = parts._replace(path=(parts.path.rstrip("/") and parts.path) or default_path)
            with urllib.request.urlopen(whole.geturl(), timeout=2 * PATIENCE) as reply:
                body = reply.read(MAX_BYTES + 1)
                if reply.length and len(body) <= MAX_BYTES:
                    raise http.client.IncompleteRead(b"")
                replies.put(body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            replies.put(error)

    threading.Thread(target=request, daemon=True).start()
    try:
        reply = replies.get(timeout=PATIENCE)
    except queue.Empty:
        raise InputError(
            f"no whole reply came within {PATIENCE} s. Check the address, or {_BY_HAND}"
        ) from None
    if isinstance(reply, Exception):
        raise InputError(f"{_cause(reply)}. Check the address, or {_BY_HAND}")
    if len(reply) > MAX_BYTES:
        raise InputError(
            f"the reply is over {MAX_BYTES // 2**20} MiB, which no server's metrics are. "
            "Check the address."
        )
    return reply.decode(errors="replace")


def _cause(error: Exception) -> str:
    """Some errors quote the URL, so only the system's own words are passed on."""
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        return f"the server answered with status {error.code}"
    if isinstance(error, ValueError | http.client.InvalidURL):
        return "not a plain URL, such as http://localhost:8000/metrics"
    if isinstance(error, http.client.HTTPException):
        return "the reply broke off, or was not HTTP"
    reason = getattr(getattr(error, "reason", error), "strerror", None)
    return f"cannot be reached ({reason or 'no connection'})"
