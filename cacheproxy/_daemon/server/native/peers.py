"""The routes for a cluster: a peer's connection to this owner, and the members from a launcher."""

import asyncio
import logging
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from aiohttp import web

from cacheproxy._daemon.config.values import member_urls
from cacheproxy._daemon.model import url_of
from cacheproxy._daemon.peers import messages
from cacheproxy._daemon.peers.channel import Channel, batches
from cacheproxy._daemon.peers.cluster import Cluster
from cacheproxy._daemon.peers.messages import Ask, Decline, GarbledError, Hello, Piece
from cacheproxy._daemon.prefetch.rounds import Share
from cacheproxy._daemon.server.headers import INERT_HEADERS
from cacheproxy._daemon.server.listener import connection_of
from cacheproxy._daemon.server.native.documents import Fields
from cacheproxy._daemon.server.native.requests import NativeRequest
from cacheproxy._daemon.server.statuses import NoSuchRouteError
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.errors import InvalidRequestError

log = logging.getLogger(__name__)

# Of all peers together. Each holds a piece at most.
_MOST_OPEN_REQUESTS = 4096
# Of one peer.
_MOST_SHARES = 1024
_HITS_A_TURN = 32


class _Members(Fields):
    example = '{"members": ["http://10.0.0.1:8470", "http://10.0.0.2:8470"]}'
    members: list[str]


async def set_members(request: NativeRequest) -> object:
    cluster, fields = _cluster_of(request), await request.fields(_Members)
    try:
        urls = member_urls(fields.members)
    except ValueError as error:
        raise InvalidRequestError(f"that is no list of members: {error}") from None
    cluster.set_members(urls)
    return cluster.status()


async def link(request: NativeRequest) -> web.StreamResponse:
    cluster = _cluster_of(request)
    socket = web.WebSocketResponse(
        protocols=[messages.PROTOCOL],
        heartbeat=messages.KEEP_ALIVE_S,
        timeout=messages.TICK_S,
        compress=False,
        max_msg_size=messages.MAX_BATCH_BYTES,
    )
    if socket.can_prepare(request.http).protocol is None:
        raise InvalidRequestError(f"this route is for daemons, which speak {messages.PROTOCOL}")
    socket.headers.update(INERT_HEADERS)
    await socket.prepare(request.http)
    # It would hold up a stop. Its node goes to the origin.
    (connection := connection_of(request.http)).mark_dispensable()
    cluster.callers.add(hang_up := connection.wire.abort)
    try:
        await _Conversation(request, cluster).run(socket)
    except GarbledError as error:
        log.warning("dropped the connection of the peer at %s: %s", request.http.remote, error)
    finally:
        cluster.callers.discard(hang_up)
    return socket


def _cluster_of(request: NativeRequest) -> Cluster:
    if (cluster := request.service.cluster) is None:
        raise NoSuchRouteError("this daemon shares with no other: start it with --peers")
    return cluster


@dataclass(slots=True)
class _Open:
    task: asyncio.Task[None] = field(init=False)
    wants_more: asyncio.Event = field(default_factory=asyncio.Event)
    awaits_origin: bool = True


class _Conversation:
    def __init__(self, request: NativeRequest, cluster: Cluster) -> None:
        self._service = service = request.service
        self._cluster = cluster
        self._channel = Channel()
        self._tasks = Tasks()
        self._greeting = Hello("", None, {})
        self._open: dict[int, _Open] = {}
        self._shares: dict[int, Share] = {}
        self._expect = partial(service.rounds.expect, self._shares.values())
        self._beating: asyncio.Task[None] | None = None

    async def run(self, socket: web.WebSocketResponse) -> None:
        self._channel.post(self._cluster.hello())
        self._tasks.spawn(self._channel.keep_sending(socket))
        try:
            async for batch in batches(socket, messages.TO_OWNER):
                arrived_at = self._service.clock()
                for count, message in enumerate(batch, 1):
                    self._take(message, arrived_at)
                    if self._channel.is_full:
                        await self._channel.room()
                    elif not count % _HITS_A_TURN:
                        await asyncio.sleep(0)
        finally:
            for share in self._shares.values():
                self._service.rounds.withdraw(share)
            await self._tasks.close()

    def _take(self, message: messages.ToOwner, arrived_at: float) -> None:
        match message:
            case Ask():
                self._take_ask(message, arrived_at)
            case messages.More() if message.id in self._open:
                self._open[message.id].wants_more.set()
            case messages.Cancel() if message.id in self._open:
                self._open[message.id].task.cancel()
            case messages.Share():
                self._take_share(message, arrived_at)
            case messages.Withdraw() if message.id in self._shares:
                self._service.rounds.withdraw(self._shares.pop(message.id))
            case messages.Ping():
                self._channel.post(messages.Beat([]))
            case messages.Spoiled() if self._cluster.has_same_store(self._greeting, message.url):
                self._service.peer_reader.forget(message.url)
            case Hello():
                self._greeting = message
                self._cluster.note_greeting(message)

    def _take_share(self, message: messages.Share, arrived_at: float) -> None:
        if message.id not in self._shares and len(self._shares) >= _MOST_SHARES:
            return
        share = self._shares.setdefault(message.id, Share(arrived_at - message.job_age_s))
        uses = [
            (distance, entry)
            for distance, entry in message.uses
            if self._is_ours(url_of(entry), 0 if isinstance(entry, str) else entry[1])
        ]
        self._service.rounds.add(share, uses, is_last=message.is_last)

    def _is_ours(self, url: str, start: int) -> bool:
        return self._cluster.has_same_store(self._greeting, url) and self._cluster.owns(url, start)

    def _take_ask(self, ask: Ask, arrived_at: float) -> None:
        counters, since = self._cluster.counters, arrived_at - ask.max_age_s
        if not self._is_ours(ask.url, ask.start) or ask.id in self._open:
            self._channel.post(Decline(ask.id))
        elif hit := self._service.peer_reader.now(ask, since, self._expect):
            info, checked_at, body = hit
            age_s = _age_s(ask, checked_at, arrived_at)
            self._channel.post(Piece(ask.id, cast(bytes, body), True, info, age_s))
            counters.served_bytes += len(body)
        elif counters.serving >= _MOST_OPEN_REQUESTS:
            self._channel.post(Decline(ask.id))
        else:
            counters.serving += 1
            opened = self._open[ask.id] = _Open()
            opened.task = self._tasks.spawn(self._answer(ask, opened, arrived_at))
            opened.task.add_done_callback(partial(self._end, ask.id))
            if self._beating is None or self._beating.done():
                self._beating = self._tasks.spawn(self._beat())

    def _end(self, request: int, task: asyncio.Task[None]) -> None:
        self._cluster.counters.serving -= 1
        del self._open[request]
        if not task.cancelled() and task.exception() is not None:
            self._channel.post(Decline(request))

    async def _answer(self, ask: Ask, opened: _Open, arrived_at: float) -> None:
        since = arrived_at - ask.max_age_s
        cached, read = await self._service.peer_reader.open(ask, since, self._expect)
        age_s = _age_s(ask, cached.checked_at, arrived_at)
        if read is None:
            self._channel.post(Piece(ask.id, b"", True, cached.info, age_s))
            return
        with read:
            opened.awaits_origin = read.result in ("miss", "waited")
            left = read.end - read.start
            while left:
                await self._channel.room()
                body = cast(bytes, await read.next())
                is_first, left = left == read.end - read.start, left - len(body)
                # A small object's checksum may have come only with its bytes.
                info = cached.info if is_first else None
                self._channel.post(Piece(ask.id, body, not left, info, age_s))
                self._cluster.counters.served_bytes += len(body)
                del body
                if left:
                    await opened.wants_more.wait()

    async def _beat(self) -> None:
        while self._open:
            before = self._origins_progress()
            await asyncio.sleep(messages.TICK_S)
            waiting = [request for request, it in self._open.items() if it.awaits_origin]
            if waiting and self._origins_progress() > before:
                self._channel.post(messages.Beat(waiting))

    def _origins_progress(self) -> int:
        origins = self._service.counters.origins.values()
        return sum(origin.fetched_bytes + sum(origin.latency.counts) for origin in origins)


def _age_s(ask: Ask, checked_at: float, arrived_at: float) -> float:
    """The check is known to be within the bound, which rounding must not undo."""
    return min(ask.max_age_s, max(0.0, arrived_at - checked_at))
