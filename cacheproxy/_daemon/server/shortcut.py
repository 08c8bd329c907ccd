"""Answers a GET that repeats the connection's last one in all but its path.

A loader sends the same header bytes thousands of times. Once they have been parsed, passed the
guards and asked for nothing special, only the path is news. Skipping the request object, its task
and two turns of the loop halves the time of a hit. Whatever differs takes the usual way.
"""

import re
import time
from collections.abc import Callable, Sequence
from math import inf

# The whole answer for a path, or None if it cannot be had at once.
Serve = Callable[[str], Sequence[bytes | memoryview] | None]

_GET = b"GET "
_END_OF_HEAD = b"\r\n\r\n"
_PATH = re.compile(rb"/[!-\"$->@-~]{1,4096}")
# Now and then aiohttp must see a request, or it would take the connection for idle.
_VALID_S = 10.0


class Shortcut:
    __slots__ = ("_expires_at", "_first", "_is_in_step", "_serve", "_tail", "_unanswered_bytes")

    def __init__(self) -> None:
        # So far each request began a piece of data, and was sent after the answer before it.
        self._is_in_step = True
        # What has come since the last answer: its first piece, and the length of all.
        self._first = b""
        self._unanswered_bytes = 0
        self._serve: Serve | None = None
        self._tail = b""
        self._expires_at = 0.0

    def answer(self, data: bytes) -> Sequence[bytes | memoryview] | None:
        if self._serve is None or not data.startswith(_GET) or not data.endswith(self._tail):
            return None
        path = data[len(_GET) : -len(self._tail)]
        if not _PATH.fullmatch(path) or time.monotonic() > self._expires_at:
            return None
        return self._serve(path.decode())

    def note_received(self, data: bytes) -> None:
        """For data that goes to the parser."""
        self._serve = None
        if self._is_in_step:
            self._first = self._first or data
            self._unanswered_bytes += len(data)

    def note_answered(self, body_bytes: int | None) -> None:
        """``body_bytes`` is the length of the request's body, or None if it came in chunks."""
        if body_bytes is None or self._unanswered_bytes != self._head_bytes() + body_bytes:
            # The parser may hold the start of another request, so no piece is sure to begin one.
            self._is_in_step = False
            self._serve = None
        self._first, self._unanswered_bytes = b"", 0

    def offer(self, raw_path: str, serve: Serve) -> None:
        """The request in hand was a plain GET with no body, and has been answered in full."""
        start = _GET + raw_path.encode(errors="surrogateescape")
        if self._first.startswith(start + b" HTTP/1.1\r\n"):
            # It lasts only if ``note_answered`` finds that this piece was the head and no more.
            self._serve, self._tail = serve, self._first[len(start) :]
            self._expires_at = time.monotonic() + _VALID_S

    def _head_bytes(self) -> float:
        """Infinite if the first piece holds no whole head."""
        end = self._first.find(_END_OF_HEAD)
        return inf if end < 0 else end + len(_END_OF_HEAD)
