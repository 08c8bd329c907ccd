"""An origin's answer, parsed by httptools from the bytes that a connection feeds it."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict, MultiMapping

from cacheproxy._daemon.origin.sweep import Sweep

# All the headers of one answer. Each item of an object's user metadata is one.
MAX_HEAD_BYTES = 2**20
# A reader is woken for this much, for the end of the body, or for what has come after so long.
# A small object then takes one read, in however many packets it arrives.
_GATHER_BYTES = 128 * 1024
_GATHER_S = 0.01
# A connection stops reading when its reader is this far behind.
FULL_BYTES = 2 * _GATHER_BYTES


class Response(Protocol):
    """Its headers have arrived. At the body's end, the connection goes back to its pool."""

    status: int
    content_length: int | None
    # Who sent it, for messages.
    server: str

    @property
    def headers(self) -> MultiMapping[str]: ...

    @property
    def is_at_hand(self) -> bool:
        """Whether ``read`` is sure not to wait."""

    async def read(self) -> bytes:
        """The next bytes, or none at the end. A body that is cut raises ``OSError``."""

    def close(self) -> None:
        """Drop the connection, unless the body has ended. Safe to repeat."""


class NotHttpError(ConnectionError):
    pass


class Source(Protocol):
    def resume_reading(self) -> None: ...

    def abort(self) -> None: ...


class Answer:
    """A ``Response`` once ``status`` is set. The parser and the sweep call the ``on_`` methods."""

    headers: CIMultiDict[str]

    def __init__(self, method: str, server: str, source: Source, sweep: Sweep) -> None:
        self.server = server
        self.status = 0
        self.content_length: int | None = None
        self.has_ended = False
        # Whether the connection can carry another request.
        self.leaves_it_clean = False
        self.buffered_bytes = 0
        self._is_head = method == "HEAD"
        self._source = source
        self._sweep = sweep
        self._fields: list[tuple[str, str]] = []
        self._pieces: list[bytes] = []
        self._framing_bytes = 0
        self._failure: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._awaited_bytes = 0
        # In place of a waiter: told of the headers, of more of the body, and of the end.
        self.on_news: Callable[[], None] | None = None
        parser = HttpResponseParser(self)
        # What real servers and proxies get wrong. Ambiguous lengths are still refused.
        parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._parser = parser

    @property
    def is_at_hand(self) -> bool:
        return self.has_ended or self.buffered_bytes >= _GATHER_BYTES

    async def begun(self) -> None:
        """Wait for the headers. Raises ``OSError``."""
        if not (self.status or self.has_ended):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if not self.status:
            raise self._failure or ConnectionError

    async def read(self) -> bytes:
        if not self.is_at_hand:
            self._waiter = asyncio.get_running_loop().create_future()
            self._awaited_bytes = _GATHER_BYTES
            self._sweep.watch(self, monotonic() + _GATHER_S)
            try:
                await self._waiter
            finally:
                self._sweep.forget(self)
        if not self._pieces and self._failure is not None:
            raise ConnectionError
        return self.take()

    def take(self) -> bytes:
        """What has come of the body."""
        piece = b"".join(self._pieces)
        if self.buffered_bytes >= FULL_BYTES and not self.has_ended:
            self._source.resume_reading()
        self._pieces.clear()
        self.buffered_bytes = 0
        return piece

    def close(self) -> None:
        if not self.has_ended:
            self._pieces.clear()
            self.feed_end(ConnectionAbortedError())
            self._source.abort()

    def feed(self, data: bytes | memoryview) -> None:
        """Until it has ended."""
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
            if self._framing_bytes > MAX_HEAD_BYTES:
                raise HttpParserError
        except (HttpParserError, HttpParserUpgrade):
            self.leaves_it_clean = False
            if not self.has_ended:
                self.has_ended, self._failure = True, NotHttpError()
        if self.has_ended:
            self._finish()
        elif self.status and self.buffered_bytes >= self._awaited_bytes:
            self._wake()

    def feed_end(self, error: OSError | None) -> None:
        """The connection has closed, which ends a body that has no other end."""
        has_framing = not self.status or self.content_length is not None
        if error or has_framing or "Transfer-Encoding" in self.headers:
            self._failure = error or ConnectionError()
        self.has_ended = True
        self._finish()

    def on_message_begin(self) -> None:
        if self.has_ended:
            raise NotHttpError

    def on_header(self, name: bytes, value: bytes) -> None:
        if 0 in value:
            raise NotHttpError
        self._fields.append((name.decode(), value.decode("utf-8", "surrogateescape").strip(" \t")))

    def on_headers_complete(self) -> None:
        status, fields, self._fields = self._parser.get_status_code(), self._fields, []
        if status < 100 or status == 101:
            raise NotHttpError
        if status >= 200:
            self.headers = CIMultiDict(fields)
            if (length := self.headers.get("Content-Length")) is not None:
                self.content_length = int(length)
            self.status = status
            if self._is_head:
                self.on_message_complete()

    def on_body(self, piece: bytes) -> None:
        if self.has_ended or not self.status:
            raise NotHttpError
        self._pieces.append(piece)
        self.buffered_bytes += len(piece)
        self._framing_bytes = 0

    def on_message_complete(self) -> None:
        if self.status and not self.has_ended:
            self.has_ended, self.leaves_it_clean = True, self._parser.should_keep_alive()

    def on_due(self) -> None:
        self._awaited_bytes = 1
        if self._pieces:
            self._wake()

    def _finish(self) -> None:
        # It refers to this answer, which would leave both to the garbage collector.
        del self._parser
        self._wake()

    def _wake(self) -> None:
        if self.on_news is not None:
            self.on_news()
        elif self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
