"""Carries out fill orders, in a worker or in the daemon. An order that fails is declined."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import cast

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.cache.names import pack
from cacheproxy._daemon.fill.memory import MemoryBudget, Urgency
from cacheproxy._daemon.fill.pipeline import is_sound, open_block, run_fill
from cacheproxy._daemon.fill.workers.messages import WORKERS_SHARE_OF_DEADLINE, FillOrder, Outcome
from cacheproxy._daemon.fill.workers.writer import Writer
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin import head_start
from cacheproxy._daemon.origin.head_start import HeadStart
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._daemon.peers.cluster import Cluster
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.urls import parse_url

_MEMORY_PATIENCE_S = 2.0


class Executor:
    def __init__(
        self,
        origins: Origins,
        files: Sequence[BlockFiles],
        memory: MemoryBudget,
        tasks: Tasks,
        on_outcomes: Callable[[list[Outcome]], None],
    ) -> None:
        """``memory`` is for bytes beyond an order's room, until the daemon has them."""
        self._origins = origins
        self._memory = memory
        self._tasks = tasks
        self._on_outcomes = on_outcomes
        self._excess_bytes = 0
        # What ends from then on is dropped.
        self.is_closed = False
        # Only the daemon is connected to the peers.
        self.cluster: Cluster | None = None
        self._writers = [Writer(it, on_outcomes) for it in files]
        for writer in self._writers:
            tasks.keep_running(writer.run)

    def carry_out(self, orders: list[FillOrder]) -> None:
        for order in orders:
            url = AllowedUrl(parse_url(order.url))
            is_first = order.known is None and order.peer_since is None
            is_small = is_first and order.room_bytes <= head_start.MOST_BYTES
            client = self._origins.client(url)
            if not (is_small and HeadStart.begin(client, url, partial(self._go_on, order))):
                self._tasks.spawn(self._run(order, url, None))

    def take_excess_bytes(self) -> int:
        """The memory that the outcomes so far hold. The caller gives it back."""
        size, self._excess_bytes = self._excess_bytes, 0
        return size

    def _go_on(self, order: FillOrder, start: HeadStart) -> None:
        if self.is_closed:
            return
        if (info := start.info) is None:
            self._tasks.spawn(self._run(order, start.url, start))
        elif is_sound(order.url, info, start.body):
            self._end(
                order, _outcome(order, info, {}, start.body, time.monotonic() - start.sent_at)
            )
        else:
            start.client.counters.retries += 1
            self._tasks.spawn(self._run(order, start.url, None))

    async def _run(self, order: FillOrder, url: AllowedUrl, start: HeadStart | None) -> None:
        outcome = Outcome(order.file_id)
        try:
            outcome = await self._fetch(order, url, start)
        finally:
            self._end(order, outcome)

    async def _fetch(self, order: FillOrder, url: AllowedUrl, start: HeadStart | None) -> Outcome:
        client, known = self._origins.client(url), order.known
        asked_at = time.monotonic() if start is None else start.sent_at
        after = client.no_failures(WORKERS_SHARE_OF_DEADLINE)
        checked_at = None
        if start is not None:
            transfer = await start.transfer(after)
        elif known is not None:
            transfer = await open_block(client, url, known, order.span(known.size), after)
        elif order.peer_since is None or self.cluster is None:
            transfer = await Transfer.begin(client, url, after=after)
        elif peer := await self.cluster.check(client, url, 0, None, order.peer_since):
            transfer, checked_at = peer, peer.checked_at
        else:
            return Outcome(order.file_id)
        with closing(transfer):
            transfer.share_of_deadline = WORKERS_SHARE_OF_DEADLINE
            latency_s, known = time.monotonic() - asked_at, known or transfer.info
            excess_bytes = max(0, len(span := order.span(known.size)) - order.room_bytes)
            if excess_bytes and not await self._take_memory(excess_bytes):
                return Outcome(order.file_id)
            try:
                result = await run_fill(transfer, known, span, None)
            finally:
                self._excess_bytes += excess_bytes
        outcome = _outcome(order, result.info, result.crcs, cast(bytes, result.body), latency_s)
        outcome.checked_at = checked_at
        return outcome

    async def _take_memory(self, size: int) -> bool:
        give_up_at = time.monotonic() + _MEMORY_PATIENCE_S
        return await self._memory.take(size, Urgency, lambda: time.monotonic() > give_up_at)

    def _end(self, order: FillOrder, outcome: Outcome) -> None:
        body = outcome.body
        if body is not None and order.disk is not None and len(body) <= order.room_bytes:
            self._writers[order.disk].add(order, outcome)
        else:
            self._on_outcomes([outcome])


def _outcome(
    order: FillOrder, info: ObjectInfo, crcs: dict[str, int], body: bytes, latency_s: float
) -> Outcome:
    packed = pack(order.tag, order.url, info) if order.tag and len(body) == info.size else None
    return Outcome(order.file_id, info, crcs, latency_s, body=body, packed=packed)
