"""Answers that carry objects, written straight to the transport.

aiohttp's responses copy each body to join it to its headers, cannot use ``sendfile`` on uvloop,
and leave a client hanging when a body ends short. Small answers should still use them.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from http import HTTPStatus
from typing import Self

from aiohttp import HttpVersion11, web

from cacheproxy._daemon.read.stream import FileSpan, Read
from cacheproxy._daemon.server.headers import http_date
from cacheproxy._daemon.server.listener import connection_of
from cacheproxy._daemon.server.sendfile import UnsentError, send_span

Bytes = bytes | bytearray | memoryview
Piece = Bytes | FileSpan
# Gives the next bytes, and none at the end.
Source = Callable[[], Awaitable[Bytes]]

# Enough to spread the cost of a system call, and little to hold for a paused reader.
_WRITE_BYTES = 256 * 2**10
# Sent at once, this much is still in the processor's cache.
_WORTHWHILE_BYTES = 200 * 2**10
_LONG_PAUSE_S = 2.0
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}


class _Sent(web.StreamResponse):
    """Tells aiohttp that the answer has gone out already."""

    def __init__(self, *, reusable: bool) -> None:
        super().__init__()
        self._reusable = reusable

    @property
    def keep_alive(self) -> bool:
        return self._reusable

    async def prepare(self, request: web.BaseRequest) -> None:
        return None

    async def write_eof(self, data: bytes = b"") -> None:
        return None


_SENT = {reusable: _Sent(reusable=reusable) for reusable in (False, True)}


class Reply:
    """One answer, whose pieces are gathered into few writes.

    Use it as a context manager. After a failure, an error answer is still possible if nothing
    was written; otherwise the connection is aborted, so that a short body never looks whole.
    """

    def __init__(
        self,
        request: web.BaseRequest,
        status: int,
        lines: str,
        length: int | None,
        *,
        on_long_pause: Callable[[], None] | None = None,
    ) -> None:
        """``lines`` come from ``headers``. Without a ``length`` the body is chunked."""
        modern = request.version >= HttpVersion11
        self._request = request
        self._connection = connection_of(request)
        self._on_long_pause = on_long_pause
        self._reusable = modern and request.keep_alive and request.content.is_eof()
        self._chunked = modern and length is None and request.method != "HEAD"
        if self._chunked:
            lines += "Transfer-Encoding: chunked\r\n"
        elif length is not None and status != HTTPStatus.NOT_MODIFIED:
            lines += f"Content-Length: {length}\r\n"
        if not self._reusable:
            lines += "Connection: close\r\n"
        self._head = head_of(status, lines)
        self._pending: list[Bytes] = []
        self._pending_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not self._head:
            self._connection.wire.abort()

    @property
    def full(self) -> bool:
        """Whether it is time to flush."""
        return self._pending_bytes >= _WRITE_BYTES

    @property
    def is_held_up(self) -> bool:
        """Whether the client has yet to take what was written."""
        return self._connection.wire.get_write_buffer_size() > 0

    def write_if_worthwhile(self) -> bool:
        """Write what is queued unless that is little. False if it is time to flush."""
        if self._pending_bytes < _WORTHWHILE_BYTES:
            return True
        self._write(b"")
        return not self.is_held_up

    def add(self, piece: Bytes) -> None:
        """Queue bytes, which must not change afterwards."""
        if piece:
            self._pending.append(piece)
            self._pending_bytes += len(piece)

    async def add_rest(self, read: Read, piece: Piece | None) -> None:
        """Send ``piece``, which ``read`` has just given, and the rest of ``read``."""
        left = read.end - read.start
        while piece is not None:
            if isinstance(piece, FileSpan):
                left -= piece.length
                await self._send_span(read, piece)
            else:
                left -= len(piece)
                self.add(piece)
                if left:
                    await self.flush()
            piece = await next_piece(self._request, read)
        if left:
            raise RuntimeError(f"a read ended {left} bytes before its stated end")

    async def pass_on(self, source: Source) -> web.StreamResponse:
        """Send a body that is not cached as it arrives, and finish."""
        with self:
            while piece := await source():
                self.add(piece)
                await self.flush()
            return await self.finish()

    async def flush(self) -> None:
        """Write what is queued, and let other requests have their turn."""
        self._write(b"")
        if self.is_held_up:
            await self._drain()
        else:
            await asyncio.sleep(0)

    async def finish(self) -> web.StreamResponse:
        """End the body. The handler returns the result."""
        self._write(b"0\r\n\r\n" if self._chunked else b"")
        if self.is_held_up:
            await self._drain()
        return _SENT[self._reusable]

    async def _send_span(self, read: Read, span: FileSpan) -> None:
        self._write(b"%x\r\n" % span.length if self._chunked else b"")
        await self._drain()
        self._check_connected()
        try:
            await send_span(self._connection.wire, span, self._waiting)
        except UnsentError as failure:
            async with aclosing(read.make_up_for(failure.unsent_bytes, failure.cause)) as pieces:
                async for piece in pieces:
                    self._check_connected()
                    self._connection.wire.write(piece)
                    await self._drain()
        if self._chunked:
            self._write(b"\r\n")

    def _write(self, framing: bytes) -> None:
        self._check_connected()
        parts = self._pending
        if self._chunked and parts:
            parts = [b"%x\r\n" % self._pending_bytes, *parts, b"\r\n"]
        if self._head:
            parts.insert(0, self._head)
        if framing:
            parts.append(framing)
        self._head, self._pending, self._pending_bytes = b"", [], 0
        if parts:
            self._connection.wire.writelines(parts)

    def _check_connected(self) -> None:
        if self._connection.wire.is_closing():
            raise ConnectionResetError("the client has left")

    async def _drain(self) -> None:
        with self._waiting():
            await self._request.writer.drain()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        timer = None
        if self._on_long_pause is not None:
            timer = asyncio.get_running_loop().call_later(_LONG_PAUSE_S, self._on_long_pause)
        try:
            with self._connection.stalled():
                yield
        finally:
            if timer is not None:
                timer.cancel()


def head_of(status: int, lines: str) -> bytes:
    head = f"{_STATUS_LINES[status]}\r\nDate: {http_date(int(time.time()))}\r\n{lines}\r\n"
    return head.encode("utf-8", "surrogateescape")


async def next_piece(request: web.BaseRequest, read: Read) -> Piece | None:
    """The next piece of ``read``, in a form that this connection can send."""
    return await read.next(spans=not request.secure)
