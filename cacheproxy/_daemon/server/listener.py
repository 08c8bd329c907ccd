"""One port on aiohttp's low-level server. Every request goes through the guards to the port's
front, and every failure comes back as that front's own kind of error answer."""

import asyncio
import logging
import re
import socket
import ssl
from contextlib import AbstractContextManager
from typing import Protocol, cast

from aiohttp import web

from cacheproxy._daemon.server.connections import Connections
from cacheproxy._daemon.server.guards import Gate
from cacheproxy._daemon.server.headers import INERT_HEADERS
from cacheproxy._daemon.server.shortcut import Shortcut
from cacheproxy._daemon.tasks import is_out_of_memory, shareable
from cacheproxy._protocol.errors import (
    CacheProxyError,
    DaemonUnavailableError,
    InvalidRequestError,
)
from cacheproxy._protocol.urls import shown

log = logging.getLogger(__name__)

# The kernel lowers it to net.core.somaxconn. A loader's workers all connect at once.
BACKLOG = 65_535
# A connection joins the budget only after its handshake.
_HANDSHAKE_S = 10.0


class Front(Protocol):
    """One protocol."""

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse: ...

    def refuse(self, request: web.BaseRequest, error: CacheProxyError) -> web.StreamResponse: ...


class Listener(web.Server):
    def __init__(self, front: Front, gate: Gate, connections: Connections) -> None:
        super().__init__(self._handle, handler_cancellation=True)
        self.front = front
        self.budget = connections
        self._gate = gate

    def __call__(self) -> web.RequestHandler:
        return Connection(self)

    async def accept(self, bound: socket.socket, tls: ssl.SSLContext | None) -> asyncio.Server:
        handshake_s = _HANDSHAKE_S if tls else None
        return await asyncio.get_running_loop().create_server(
            self, sock=bound, backlog=BACKLOG, ssl=tls, ssl_handshake_timeout=handshake_s
        )

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        transport = request.transport
        if transport is None:
            raise asyncio.CancelledError
        self.budget.mark_busy(transport)
        try:
            self._gate.check(request)
            response = await self.front.answer(request)
        except Exception as error:
            response = self._refuse(request, error, answered=transport.is_closing())
        finally:
            self.budget.mark_idle(transport)
            body_bytes = request.content_length if request.body_exists else 0
            connection_of(request).shortcut.note_answered(body_bytes)
        return _inert(response) if type(response) is web.Response else response

    def _refuse(
        self, request: web.BaseRequest, error: Exception, *, answered: bool
    ) -> web.StreamResponse:
        # A query may hold a signature or an upload's id.
        path = shown(request.raw_path.partition("?")[0])
        if is_out_of_memory(error):
            error = shareable(error)
        if not isinstance(error, CacheProxyError):
            if not (answered and isinstance(error, ConnectionError)):
                log.error("%s %s failed", request.method, path, exc_info=error)
            error = CacheProxyError("the daemon met a fault of its own: its log has the details")
        elif answered:
            log.warning("broke off the answer to %s: %s", path, error)
        response = self.front.refuse(request, error)
        # A client that waits for 100 Continue sends no body, so its next request would be
        # taken for one.
        if isinstance(error, DaemonUnavailableError) or not request.content.is_eof():
            response.force_close()
        return response


class Connection(web.RequestHandler):
    """One client's connection."""

    def __init__(self, listener: Listener) -> None:
        super().__init__(
            listener,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
        )
        self._listener = listener
        self.shortcut = Shortcut()

    def data_received(self, data: bytes) -> None:
        wire = self.wire
        answer = None if wire.get_write_buffer_size() else self.shortcut.answer(data)
        if answer is None:
            self.shortcut.note_received(data)
            super().data_received(data)
        else:
            self._listener.budget.mark_busy(wire)
            wire.writelines(answer)
            self._listener.budget.mark_idle(wire)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # Unlike ``transport``, this outlives the connection.
        self.wire = cast(asyncio.Transport, transport)
        # So "drained" means that the kernel has every byte: sendfile may go next, and a paused
        # reader keeps at most one write in our memory. TLS pauses at the mark, not above it.
        secure = transport.get_extra_info("sslcontext") is not None
        self.wire.set_write_buffer_limits(high=1 if secure else 0, low=0)
        self._listener.budget.opened(self.wire)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._listener.budget.closed(self.wire)
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status != 400:
            return super().handle_error(request, status, exc, message)
        # The parser goes on to quote the line, which may hold a secret.
        cause = re.split(r"""[:\n]| b?['"]""", message or "")[0].rstrip(".")
        error = InvalidRequestError(
            f"the request is not well-formed HTTP ({shown(cause, 80)}): percent-encode the key, "
            "and keep each line under 8 KB"
        )
        response = _inert(self._listener.front.refuse(request, error))
        response.force_close()
        return response

    def stalled(self) -> AbstractContextManager[None]:
        """Around a wait for the client, during which the connection may have to give way."""
        return self._listener.budget.stalled(self.wire)

    def mark_dispensable(self) -> None:
        """Let this request be dropped like an idle connection, as a long poll may be."""
        self._listener.budget.mark_idle(self.wire)


def _inert(response: web.StreamResponse) -> web.StreamResponse:
    for name, value in INERT_HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def connection_of(request: web.BaseRequest) -> Connection:
    return cast(Connection, request.protocol)
