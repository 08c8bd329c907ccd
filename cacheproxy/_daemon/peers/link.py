"""This node's connection to one owner: its requests, its health, and reconnecting.

Nothing here raises to a reader. A request that is declined, lost or overdue just ends, and its
reader goes to the origin.
"""

import asyncio
import logging
import ssl
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import aiohttp

from cacheproxy._daemon.counters import PeerCounters
from cacheproxy._daemon.peers import messages
from cacheproxy._daemon.peers.channel import Channel, Socket, batches
from cacheproxy._daemon.peers.messages import TICK_S, Beat, FromOwner, GarbledError, Hello, Piece
from cacheproxy._daemon.status import PeerState
from cacheproxy._daemon.tasks import ends_within
from cacheproxy._protocol.blockfile import BLOCK_BYTES

log = logging.getLogger(__name__)

PATIENCE_S = 1.0
# However well its origin delivers, an owner may keep a request waiting no longer.
_LONGEST_WAIT_S = 10.0
_CONNECT_S = 5.0
_SHORTEST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0
# A slow peer is left alone for this long. It doubles while the trouble keeps coming back.
_SHORTEST_REST_S = 1.0
_LONGEST_REST_S = 60.0
_REFUSALS = {
    401: "it refuses the token: give all daemons the same --token-file",
    404: "it is of an earlier release, or was started without --peers",
}


class Node(Protocol):
    """What a link needs of its own daemon."""

    counters: PeerCounters

    def hello(self) -> Hello: ...

    async def connect(self, url: str) -> aiohttp.ClientWebSocketResponse: ...


@dataclass(slots=True, eq=False)
class Answer:
    id: int
    patience_s: float
    pieces: deque[Piece] = field(default_factory=deque)
    room_bytes: int = BLOCK_BYTES
    waiter: asyncio.Future[None] | None = None
    # Counted in ticks, so that a stall of our own loop is not blamed on the peer.
    silent_s: float = 0.0
    waited_s: float = 0.0

    def wake(self) -> None:
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)


class Link:
    def __init__(self, url: str, node: Node, on_reach: Callable[["Link"], None]) -> None:
        """``on_reach`` is told when the peer has been reached, and when it has been lost."""
        self.url = url
        # Requests wait for the first attempt to connect, and for no later one.
        self.state: PeerState = "connecting"
        self.cause = ""
        self.greeting: Hello | None = None
        self.channel = Channel()
        self.try_again = asyncio.Event()
        self._node = node
        self._on_reach = on_reach
        self._ids = count()
        self._open: dict[int, Answer] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._rest_s = 0.0
        self._rests_until = 0.0
        self.channel.post(node.hello())

    @property
    def takes_requests(self) -> bool:
        return self.state in ("up", "connecting")

    def ask(
        self, url: str, start: int, end: int | None, known: tuple[str, int] | None, max_age_s: float
    ) -> Answer:
        """Only while it ``takes_requests``. The caller reads it to its end, or cancels it."""
        answer = Answer(next(self._ids), PATIENCE_S)
        self._open[answer.id] = answer
        self.channel.post(messages.Ask(answer.id, url, start, end, known, max_age_s))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        return answer

    async def next_piece(self, answer: Answer) -> Piece | None:
        """None if no more will come."""
        if not answer.pieces and answer.id in self._open:
            answer.waiter = asyncio.get_running_loop().create_future()
            try:
                await answer.waiter
            finally:
                answer.waiter = None
        return answer.pieces.popleft() if answer.pieces else None

    def tell(self, message: messages.ToOwner) -> None:
        """What needs no answer. Nothing piles up for a peer that is down."""
        if self.state != "down":
            self.channel.post(message)

    def go_on(self, answer: Answer) -> None:
        if answer.id in self._open:
            self.channel.post(messages.More(answer.id))

    def cancel(self, answer: Answer) -> None:
        if self._open.pop(answer.id, None) is not None:
            self.channel.post(messages.Cancel(answer.id))

    async def run(self) -> None:
        pause_s = _SHORTEST_PAUSE_S
        try:
            while True:
                began_at = time.monotonic()
                self.try_again.clear()
                cause = await self._connection()
                self._abandon_all()
                self.channel, self.greeting = Channel(), None
                was_down = self.state == "down"
                self._become("down", cause)
                if not was_down:
                    self._on_reach(self)
                had_a_life = time.monotonic() - began_at > _LONGEST_PAUSE_S
                pause_s = _SHORTEST_PAUSE_S if had_a_life else min(2 * pause_s, _LONGEST_PAUSE_S)
                await ends_within(pause_s, self.try_again.wait())
                self.channel.post(self._node.hello())
        finally:
            self._abandon_all()
            self.state = "down"

    async def _connection(self) -> str:
        """Gives why it ended."""
        try:
            async with asyncio.timeout(_CONNECT_S):
                socket = await self._node.connect(self.url)
            async with socket:
                if socket.protocol != messages.PROTOCOL:
                    return "it is of a release that shares in another way"
                await self._converse(socket)
        except aiohttp.WSServerHandshakeError as error:
            return _REFUSALS.get(error.status, f"it answers with status {error.status}")
        except (aiohttp.ClientSSLError, ssl.SSLError):
            return "TLS failed: give it --tls-cert, and name that or its authority in SSL_CERT_FILE"
        except TimeoutError:
            return f"it does not answer within {_CONNECT_S:g} s"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            return "it cannot be reached"
        except GarbledError as error:
            return str(error)
        return "the connection was lost"

    async def _converse(self, socket: Socket) -> None:
        sending = asyncio.create_task(self.channel.keep_sending(socket))
        try:
            async for batch in batches(socket, messages.FROM_OWNER):
                for message in batch:
                    self._take(message)
        finally:
            sending.cancel()

    def _take(self, message: FromOwner) -> None:
        if isinstance(message, Piece):
            self._take_piece(message)
        elif isinstance(message, Hello):
            self.greeting = message
            self._recover()
            self._on_reach(self)
        elif isinstance(message, Beat):
            for answer in filter(None, map(self._open.get, message.waiting)):
                answer.silent_s = 0.0
            if self.state == "slow" and time.monotonic() >= self._rests_until - TICK_S:
                self._recover()
        elif (declined := self._open.pop(message.id, None)) is not None:
            self._node.counters.requests["declined"] += 1
            declined.wake()

    def _take_piece(self, piece: Piece) -> None:
        if (answer := self._open.get(piece.id)) is None:
            return
        answer.room_bytes -= len(piece.body)
        if answer.room_bytes < 0 or not (piece.body or piece.is_last):
            raise GarbledError("an answer has pieces that were not asked for")
        if piece.info is not None and not messages.is_sound(piece.info):
            raise GarbledError("an answer describes an object that cannot be")
        self._node.counters.fetched_bytes += len(piece.body)
        if piece.is_last:
            self._node.counters.requests["answered"] += 1
            del self._open[piece.id]
        answer.pieces.append(piece)
        answer.silent_s = answer.waited_s = 0.0
        answer.wake()

    def _tick(self) -> None:
        self._timer = None
        for answer in self._open.values():
            if answer.waiter is not None:
                answer.silent_s += TICK_S
                answer.waited_s += TICK_S
            if answer.silent_s > answer.patience_s or answer.waited_s > _LONGEST_WAIT_S:
                self._rest()
                return
        if self._open:
            self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _rest(self) -> None:
        now = time.monotonic()
        is_relapse = now - self._rests_until < _LONGEST_REST_S
        self._rest_s = min(_LONGEST_REST_S, max(_SHORTEST_REST_S, 2 * self._rest_s * is_relapse))
        self._rests_until = now + self._rest_s
        for request in self._open:
            self.channel.post(messages.Cancel(request))
        self._abandon_all()
        self._become("slow", "it left a request unanswered")
        # No read waits to find out whether it has recovered.
        self._timer = asyncio.get_running_loop().call_later(self._rest_s, self._ping)

    def _recover(self) -> None:
        if self.state == "slow":
            self._abandon_all()
        self._become("up")

    def _ping(self) -> None:
        self._timer = None
        self.tell(messages.Ping())

    def _abandon_all(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._node.counters.requests["failed"] += len(self._open)
        for answer in self._open.values():
            answer.wake()
        self._open.clear()

    def _become(self, state: PeerState, cause: str = "") -> None:
        if cause and cause != self.cause:
            log.warning("the peer %s is %s, and is done without: %s", self.url, state, cause)
        elif self.cause and not cause:
            log.info("the peer %s is up", self.url)
        self.state, self.cause = state, cause
