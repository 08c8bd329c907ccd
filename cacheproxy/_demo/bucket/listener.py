"""A loopback port served from a thread, which can go down and come back."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import uvloop
from aiohttp import web

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
# Told of each connection: with its transport when it is made, and with None when it is lost.
Watcher = Callable[[object, asyncio.Transport | None], None]


class _Server(web.Server):
    def __init__(self, handler: Handler, watcher: Watcher) -> None:
        super().__init__(handler, handler_cancellation=True, access_log=None, auto_decompress=False)
        self._watcher = watcher

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._watcher(handler, transport)

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._watcher(handler, None)


class Listener:
    def __init__(
        self,
        handler: Handler,
        port: int = 0,
        tls: ssl.SSLContext | None = None,
        watcher: Watcher = lambda protocol, transport: None,
    ) -> None:
        self._handler = handler
        self._watcher = watcher
        self._tls = tls
        self._socket = _bind(port)
        self.port: int = self._socket.getsockname()[1]
        self._serving: tuple[asyncio.AbstractServer, web.Server] | None = None
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="simulated-bucket", daemon=True
        )
        self._thread.start()
        self.up()

    def up(self) -> None:
        self._run(self._up())

    def down(self) -> None:
        self._run(self._down())

    def close(self) -> None:
        self.down()
        self._socket.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, step: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(step, self._loop).result()

    async def _up(self) -> None:
        if self._serving is None:
            http = _Server(self._handler, self._watcher)
            listening = await self._loop.create_server(
                http, sock=self._socket, backlog=4096, ssl=self._tls
            )
            self._serving = listening, http

    async def _down(self) -> None:
        if self._serving is None:
            return
        (listening, http), self._serving = self._serving, None
        listening.close()
        # Bound and not listening, it refuses connections and keeps the port from other processes.
        self._socket = _bind(self.port)
        # A connection that was just accepted takes a turn of the loop to show itself.
        await asyncio.sleep(0)
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for connection in http.connections:
                if connection.transport is not None:
                    connection.transport.abort()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def _bind(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(("127.0.0.1", port))
    except OSError:
        bound.close()
        raise
    return bound
