"""GET and HEAD on kept connections, at about half the CPU of an aiohttp session.

A connection carries one request at a time. It is used again only if its last answer was read to
the end, allowed that, and had nothing after it. All that fails here raises ``OSError``.
"""

import asyncio
import errno
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple, cast

from aiohappyeyeballs import start_connection
from yarl import URL

from cacheproxy._daemon.origin.answer import FULL_BYTES, Answer
from cacheproxy._daemon.origin.endpoints import Endpoint
from cacheproxy._daemon.origin.lookup import Found, Lookup
from cacheproxy._daemon.origin.sweep import Sweep
from cacheproxy._daemon.origin.tls import RECORD_BYTES, Sessions, TlsClient, default_context
from cacheproxy._protocol.errors import OriginUnavailableError

# S3 drops an idle connection after 5 to 20 s. Closing first avoids a request on a dying one.
KEEP_ALIVE_S = 4.0
_READ_BYTES = 256 * 1024
_ADDRESSES_LAST_S = 10.0
# Then the next address is tried beside the first.
_NEXT_ADDRESS_AFTER_S = 0.25
_MOST_SERVERS = 4096


_sent: ContextVar[list[Answer] | None] = ContextVar("sent", default=None)


@contextmanager
def taking_over(answer: Answer) -> Iterator[None]:
    """The task's next GET has been sent already, by ``start_get``, and this is its answer."""
    token = _sent.set(unclaimed := [answer])
    try:
        yield
    finally:
        _sent.reset(token)
        while unclaimed:
            unclaimed.pop().close()


def head_of(method: str, target: str, authority: str, headers: Mapping[str, str]) -> bytes | None:
    """None if the request holds anything but plain text. Header names are in lower case."""
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, {"host": authority, **headers}.items())]
    text = "".join(lines)
    if not (text.isascii() and text.isprintable()) or " " in target:
        return None
    return "\r\n".join([*lines, "\r\n"]).encode()


class _Route(NamedTuple):
    addresses: list[Any]
    tls: ssl.SSLContext | None


class _Server:
    def __init__(self, endpoint: Endpoint, tls: ssl.SSLContext | None) -> None:
        self.name = f"{endpoint.scheme}://{endpoint.authority}"
        self._url, self._tls = URL(self.name), tls
        self.host = (self._url.raw_host or "").rstrip(".")
        self.route = Lookup(f"the address of {self.host}", self._find_route)
        self.sessions = Sessions()
        self.opened = 0
        # Since when, in that order. The last goes first, so that a surplus stays idle and closes.
        self.idle: dict[_Connection, float] = {}

    def _find_route(self) -> Found[_Route]:
        url = self._url
        try:
            addresses = socket.getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise OriginUnavailableError(
                f"cannot reach {self.name} (the host name does not resolve): check the endpoint "
                "and the network"
            ) from None
        tls = (self._tls or default_context()) if url.scheme == "https" else None
        return Found(_Route(addresses, tls), _ADDRESSES_LAST_S)


class Transport:
    def __init__(self, connect_timeout_s: float, tls: ssl.SSLContext | None = None) -> None:
        self._connect_timeout_s = connect_timeout_s
        self._tls = tls
        self._servers: dict[tuple[str, str], _Server] = {}
        self.connections: set[_Connection] = set()
        self.is_closed = False
        self.sweep = Sweep()
        # All connections share these, since each is done with its bytes before the next reads.
        self.received = memoryview(bytearray(_READ_BYTES))
        self.decrypted = memoryview(bytearray(_READ_BYTES + 2 * RECORD_BYTES))

    async def send(self, method: str, endpoint: Endpoint, head: bytes) -> Answer:
        """Return once the answer's headers are here."""
        server = self._servers.get(endpoint[:2]) or self._new_server(endpoint)
        if (sent := _sent.get()) and method == "GET" and sent[0].server == server.name:
            answer = sent.pop()
        else:
            connection = self._take_idle(server) or await self._connect(server)
            answer = connection.ask(method, head)
        try:
            await answer.begun()
        except BaseException:
            answer.close()
            raise
        return answer

    def start_get(self, endpoint: Endpoint, head: bytes) -> Answer | None:
        """None if no connection is idle."""
        server = self._servers.get(endpoint[:2])
        connection = None if server is None else self._take_idle(server)
        return None if connection is None else connection.ask("GET", head)

    async def close(self) -> None:
        self.is_closed = True
        for connection in list(self.connections):
            connection.drop(ConnectionAbortedError())
        for server in list(self._servers.values()):
            await server.route.close()

    def _new_server(self, endpoint: Endpoint) -> _Server:
        if len(self._servers) >= _MOST_SERVERS:
            del self._servers[next(iter(self._servers))]
        server = self._servers[endpoint[:2]] = _Server(endpoint, self._tls)
        return server

    def _take_idle(self, server: _Server) -> "_Connection | None":
        while server.idle:
            connection, since = server.idle.popitem()
            # The sweep is late if the loop was held up.
            if monotonic() - since < KEEP_ALIVE_S and not connection.transport.is_closing():
                self.sweep.forget(connection)
                return connection
            connection.drop(None)
        return None

    async def _connect(self, server: _Server) -> "_Connection":
        async with asyncio.timeout(self._connect_timeout_s):
            addresses, context = await server.route.get()
            # Each of a store's addresses has a bandwidth of its own.
            first, server.opened = server.opened % len(addresses), server.opened + 1
            tls = TlsClient(context, server.host, server.sessions) if context else None
            connection = _Connection(self, server, tls)
            delay_s = _NEXT_ADDRESS_AFTER_S if len(addresses) > 1 else None
            connected = await start_connection(
                addresses[first:] + addresses[:first], happy_eyeballs_delay=delay_s
            )
            opening = asyncio.get_running_loop().create_connection(
                lambda: connection, sock=connected
            )
            try:
                # If this were cancelled, uvloop and the socket would each close the descriptor.
                await asyncio.shield(opening)
                await connection.is_settled.wait()
                if connection.failure is not None or self.is_closed:
                    raise connection.failure or ConnectionAbortedError
            except BaseException:
                connection.drop(None)
                raise
        return connection


class _Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, owner: Transport, server: _Server, tls: TlsClient | None) -> None:
        self._owner = owner
        self._server = server
        self._tls = tls
        self._answer: Answer | None = None
        # It is ready for a request, or has failed.
        self.is_settled = asyncio.Event()
        self.failure: OSError | None = None

    def ask(self, method: str, head: bytes) -> Answer:
        answer = self._answer = Answer(method, self._server.name, self.transport, self._owner.sweep)
        try:
            if self.transport.is_closing():
                raise ConnectionError
            self.transport.write(self._tls.encrypt(head) if self._tls else head)
        except OSError as error:
            self.drop(error.with_traceback(None))
        return answer

    def drop(self, error: OSError | None) -> None:
        self.failure = self.failure or error or ConnectionError()
        self.is_settled.set()
        answer, self._answer = self._answer, None
        if answer is not None and not answer.has_ended:
            answer.feed_end(error)
        if self in self._owner.connections:
            self._owner.connections.remove(self)
            self._owner.sweep.forget(self)
            self._server.idle.pop(self, None)
            self.transport.abort()

    def on_due(self) -> None:
        self.drop(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._owner.connections.add(self)
        if self.failure is not None:
            self.drop(None)
        elif self._tls is None:
            self.is_settled.set()
        else:
            self.transport.write(self._tls.outgoing.read())

    def connection_lost(self, error: Exception | None) -> None:
        self.drop(error if error is None or isinstance(error, OSError) else ConnectionError())

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._owner.received

    def buffer_updated(self, size: int) -> None:
        data, tls = self._owner.received[:size], self._tls
        try:
            if tls is not None:
                data = tls.decrypt(data, self._owner.decrypted)
                if tls.outgoing.pending:
                    self.transport.write(tls.outgoing.read())
                if tls.is_ready:
                    self.is_settled.set()
            if data:
                self._take(data)
        except ssl.SSLError as error:
            self.drop(error.with_traceback(None))
        except MemoryError:
            self.drop(OSError(errno.ENOMEM, "out of memory"))
        if tls is not None and tls.has_ended:
            self.drop(None)

    def _take(self, data: memoryview) -> None:
        answer = self._answer
        if answer is None or answer.has_ended:
            return self.drop(None)  # It would pass for the next answer.
        answer.feed(data)
        if answer.has_ended:
            self._answer, now = None, monotonic()
            if self._tls is not None:
                self._tls.share_session(now)
            if not answer.leaves_it_clean:
                return self.drop(None)
            self._server.idle[self] = now
            self._owner.sweep.watch(self, now + KEEP_ALIVE_S)
        elif answer.buffered_bytes >= FULL_BYTES:
            self.transport.pause_reading()
        return None
