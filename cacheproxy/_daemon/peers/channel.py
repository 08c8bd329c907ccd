"""One end of a connection between daemons. What is posted in one turn of the loop goes together."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TypeVar

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from cacheproxy._daemon.peers.messages import Batch, FromOwner, Parser, ToOwner

T = TypeVar("T")
Socket = ClientWebSocketResponse | web.WebSocketResponse

# Enough to spread the cost of a system call, and still in the processor's cache.
_FULL_BYTES = 256 * 2**10


class Channel:
    """Messages may be posted before there is a socket to send them on."""

    def __init__(self) -> None:
        self._open = Batch()
        self._sealed: deque[bytearray] = deque()
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._turns = asyncio.Lock()

    @property
    def is_full(self) -> bool:
        return bool(self._sealed)

    def post(self, message: ToOwner | FromOwner) -> None:
        self._open.add(message)
        if len(self._open.packed) >= _FULL_BYTES:
            self._seal()
        self._has_news.set()

    async def room(self) -> None:
        """In turns, or one long answer would keep the others silent until they are given up."""
        async with self._turns:
            while self._sealed:
                self._has_room.clear()
                await self._has_room.wait()

    async def keep_sending(self, socket: Socket) -> None:
        """Until the connection is lost."""
        with suppress(ConnectionError):
            while True:
                await self._has_news.wait()
                self._has_news.clear()
                if self._open.count:
                    self._seal()
                while self._sealed:
                    await socket.send_bytes(self._sealed[0])  # type: ignore[arg-type]
                    self._sealed.popleft()
                self._has_room.set()

    def _seal(self) -> None:
        self._sealed.append(self._open.seal())
        self._open = Batch()


async def batches(socket: Socket, parser: Parser[T]) -> AsyncIterator[list[T]]:
    """Until the connection ends. Raises ``GarbledError``."""
    while (received := await socket.receive()).type is WSMsgType.BINARY:
        yield parser.parse(received.data)
