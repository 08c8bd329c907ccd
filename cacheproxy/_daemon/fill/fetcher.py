"""Blocks on their way from the origin to the disk. Everyone who wants one shares its fill.

A fill belongs to no reader, so it goes on whoever leaves. It is whole in memory, within the
budget, and readers take from there until the block is on the disk.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from math import inf

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_span, covers
from cacheproxy._daemon.cache.index import CacheIndex, Reservation
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.fill import Fill
from cacheproxy._daemon.fill.memory import MemoryBudget, Urgency
from cacheproxy._daemon.fill.pipeline import FillResult, open_block, run_fill
from cacheproxy._daemon.fill.revalidator import UNKNOWN, Revalidator
from cacheproxy._daemon.fill.verification import Held, Verifier
from cacheproxy._daemon.fill.workers.messages import WORKERS_SHARE_OF_DEADLINE, FillOrder
from cacheproxy._daemon.fill.workers.pool import Ended, Workers
from cacheproxy._daemon.origin.client import OriginClient
from cacheproxy._daemon.origin.refusals import changed
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._daemon.peers.cluster import Cluster
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.tasks import Tasks, is_out_of_memory, shareable
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    CacheProxyError,
    IntegrityError,
    NotFoundError,
    ObjectChangedError,
)
from cacheproxy._protocol.urls import parse_url

# A blocked reader streams its block itself once no fill has moved for this long, or after this
# share of its deadline.
_MEMORY_PATIENCE_S = 5.0
_MEMORY_SHARE_OF_DEADLINE = 0.5
# How long a block that found no room on the disk stays in memory for its readers.
_LINGER_S = 2.0
_TRIES_FOR_MEMORY = 3
# Of one block. Beyond so many, the whole of it is fetched.
_MOST_EXTENTS = 256


@dataclass(eq=False)
class Fetcher:
    _cache: CacheIndex
    _revalidator: Revalidator
    origins: Origins
    memory: MemoryBudget
    _tasks: Tasks
    _counters: Counters

    def __post_init__(self) -> None:
        self.verifier = Verifier(self._cache, self._revalidator, self.origins, self._held)
        self.workers = Workers(self.origins, self._cache.volume, self.memory)
        self.cluster: Cluster | None = None
        # By object and block.
        self._fills: dict[tuple[CachedObject, int], list[Fill]] = {}
        self._lingering: dict[Fill, asyncio.TimerHandle] = {}
        # When a fill last received bytes or gave its memory back, on the monotonic clock.
        self._moved_at = 0.0

    def __len__(self) -> int:
        return sum(map(len, self._fills.values())) - len(self._lingering)

    def get(self, cached: CachedObject, wanted: range) -> Fill | None:
        """A fill that brings these bytes, which lie within one block."""
        for fill in self._fills.get((cached, wanted.start // BLOCK_BYTES), ()):
            if covers(fill.span, wanted):
                return fill
        return None

    def is_missing(self, cached: CachedObject, wanted: range) -> bool:
        return cached.covering(wanted) is None and self.get(cached, wanted) is None

    def join(
        self, url: AllowedUrl, cached: CachedObject, span: range, reservation: Reservation
    ) -> Fill:
        """The fill of bytes that are not cached. It begins now unless it is under way."""
        if len(cached.extents(index := span.start // BLOCK_BYTES)) >= _MOST_EXTENTS:
            span = block_span(cached.size, index)
        if (fill := self.get(cached, span)) is None:
            fill = self._begin(cached, span, reservation)
            self._tasks.spawn(self.run(url, [fill], None))
        return fill

    def start_ahead(
        self, url: AllowedUrl, cached: CachedObject, span: range, priority: Priority
    ) -> bool:
        """Fetch missing bytes if there is memory to spare just now."""
        if not self.memory.try_take(len(span), background=True):
            return False
        fill = self._begin(cached, span, Reservation(priority, ahead=True))
        fill.body = b""
        self._tasks.spawn(self.run(url, [fill], None))
        return True

    def expect(
        self, cached: CachedObject, spans: Iterable[range], reservation: Reservation
    ) -> list[Fill]:
        """Fills for ``run``, for as many of the spans in a row as are missing."""
        missing = takewhile(partial(self.is_missing, cached), spans)
        return [self._begin(cached, span, reservation) for span in missing]

    def take(self, cached: CachedObject | None, result: FillResult, priority: Priority) -> bool:
        """Take the first block of ``cached`` from a worker. True if that is all, and is cached."""
        file, reservation = result.file, Reservation(priority, ahead=True)
        if cached is not None and file is not None and cached.size <= BLOCK_BYTES:
            return self._cache.commit(cached, 0, file, priority.job, prefetched=True) is not None
        first = [block_span(result.info.size, 0)]
        for fill in () if cached is None else self.expect(cached, first, reservation):
            fill.file, file = file, None
            # Without memory, the bytes would wait outside the budget.
            source = result if self._take_memory_now(fill) or fill.file else None
            self._tasks.spawn(self.run(AllowedUrl(parse_url(fill.cached.url)), [fill], source))
        if file is not None:
            self._cache.volume.delete(file)
        return False

    async def run(
        self, url: AllowedUrl, fills: list[Fill], source: Transfer | FillResult | None
    ) -> None:
        """Fill blocks that follow one another, from an answer that has begun if there is one."""
        transfer, lacks_memory = source if isinstance(source, Transfer) else None, False
        try:
            for fill in fills:
                result = source if isinstance(source, FillResult) else None
                if result is None:
                    result, transfer = await self._fetch(url, fill, transfer, fills)
                if result is None:
                    lacks_memory = not self._cache.volume.is_stalled
                    break
                if transfer is not None and fill is fills[-1]:
                    transfer.close()
                if await self._accept(url, fill, result):
                    await self._store(fill)
                self._end(fill)
        except BaseException as error:
            if is_out_of_memory(error):
                lacks_memory = True
                return
            failure = self.note_failure(url, fills[0].cached, error)
            for fill in fills:
                fill.error = None if fill.is_whole else failure
            raise
        finally:
            if transfer is not None:
                transfer.close()
            for fill in fills:
                fill.lacked_memory = lacks_memory and not fill.is_stored
                self._end(fill)

    def note_failure(
        self, url: AllowedUrl, cached: CachedObject, error: BaseException
    ) -> CacheProxyError:
        """Learn from a failed fetch of a version, and give what its readers are told."""
        if isinstance(error, ObjectChangedError | NotFoundError):
            self._revalidator.note_conflict(cached.url, UNKNOWN)
            self._revalidator.lose(cached)
            return changed(url)
        if isinstance(error, AccessDeniedError):
            self._revalidator.distrust(cached)
        if isinstance(error, IntegrityError) and self.cluster and cached.size > BLOCK_BYTES:
            self.cluster.note_spoiled(cached.url)
        return shareable(error)

    def let_go(self, fill: Fill, *, to_end: bool) -> None:
        fill.holders -= 1
        if fill in self._lingering and (to_end or fill.cached.size <= BLOCK_BYTES):
            self._discard_if_unheld(fill)

    def close(self) -> None:
        for fill in list(self._lingering):
            self._discard(fill)

    def _begin(self, cached: CachedObject, span: range, reservation: Reservation) -> Fill:
        fill = Fill(cached, span, reservation, reservation.ahead)
        self._fills.setdefault((cached, fill.index), []).append(fill)
        return fill

    async def _fetch(
        self, url: AllowedUrl, fill: Fill, transfer: Transfer | None, together: list[Fill]
    ) -> tuple[FillResult | None, Transfer | None]:
        """The block if there is memory for it, and ``transfer`` if that can go on."""
        for _ in range(_TRIES_FOR_MEMORY):
            if not (self._take_memory_now(fill) or await self._wait_for_memory(fill, together)):
                break
            try:
                return await self._execute(url, fill, transfer), transfer
            except MemoryError:
                self.memory.shrink()
                self._give_back_memory(fill)
                if transfer is not None:
                    transfer.close()
                    transfer = None
                if fill.available:
                    break  # A second copy would prove nothing of the bytes that were served.
        return None, transfer

    def _take_memory_now(self, fill: Fill) -> bool:
        if fill.body is None and self.memory.try_take(fill.length, background=fill.prefetched):
            fill.body = b""
        return fill.body is not None

    async def _wait_for_memory(self, fill: Fill, together: list[Fill]) -> bool:
        """Giving up costs a second fetch, so it is only for the sake of a blocked reader."""
        for other in list(self._lingering):
            self._discard_if_unheld(other)
        longest_s = _MEMORY_SHARE_OF_DEADLINE * self.origins.settings.read_deadline_s

        def urgency() -> Urgency:
            blocked_at = min(each.blocked_at for each in together)
            return Urgency(blocked_at, fill.prefetched and not fill.holders and blocked_at == inf)

        def gives_up() -> bool:
            now, blocked_at = time.monotonic(), urgency().blocked_at
            # While blocks find no room on the disk, a longer wait would cache nothing.
            moved_at = 0.0 if self._lingering else self._moved_at
            stands_still = now - max(blocked_at, moved_at) > _MEMORY_PATIENCE_S
            # What a stalled disk holds is not about to come back.
            return self._cache.volume.is_stalled or stands_still or now - blocked_at > longest_s

        if await self.memory.take(fill.length, urgency, gives_up):
            fill.body = b""
        return fill.body is not None

    async def _execute(self, url: AllowedUrl, fill: Fill, transfer: Transfer | None) -> FillResult:
        """Run the pipeline: in a worker if nobody waits and the room is held, or else here."""
        known, on_bytes = fill.cached.info, partial(self._note_bytes, fill)
        client, result, after = self.origins.client(url), None, None
        if transfer is not None:
            result = await run_fill(transfer, known, fill.span, on_bytes)
        elif self.cluster and (peer := await self.cluster.fetch(client, url, known, fill.span)):
            with closing(peer):
                result = await run_fill(peer, known, fill.span, on_bytes)
        elif self._suits_a_worker(fill):
            result = await self._in_a_worker(client, fill)
            after = client.no_failures(1 - WORKERS_SHARE_OF_DEADLINE)
        if result is None:
            with closing(await open_block(client, url, known, fill.span, after)) as own:
                result = await run_fill(own, known, fill.span, on_bytes)
        # What was learned during the fill is newer than its answer.
        if result.info != known and fill.cached.info == known:
            self._revalidator.enrich(fill.cached, result.info)
        return result

    def _suits_a_worker(self, fill: Fill) -> bool:
        space = self._cache.space
        has_room = fill.reservation.held_bytes >= space.charge(fill.cached.url, fill.length)
        return has_room and space.fits(0) and not fill.holders and self.workers.can_take_orders()

    async def _in_a_worker(self, client: OriginClient, fill: Fill) -> FillResult | None:
        """Readers cannot follow a worker, so the block is taken back if one is blocked for long."""
        ended: asyncio.Future[FillResult | None] = asyncio.get_running_loop().create_future()

        def on_end(orders: Ended) -> None:
            ((_, result),) = orders
            if not ended.cancelled():
                fill.file = result.file if result else None
                ended.set_result(result)
            elif result and result.file:
                self._cache.volume.delete(result.file)

        order = FillOrder(fill.cached.url, fill.length, fill.span.start, fill.cached.info)
        self.workers.submit(client, [order], on_end)
        patience_s = WORKERS_SHARE_OF_DEADLINE * client.settings.read_deadline_s
        try:
            while not ended.done() and time.monotonic() - fill.blocked_at < patience_s:
                await asyncio.wait([ended], timeout=patience_s / 8)
            return ended.result() if ended.done() else None
        finally:
            ended.cancel()

    def _note_bytes(self, fill: Fill, body: bytearray, available: int) -> None:
        fill.body, fill.available, self._moved_at = body, available, time.monotonic()
        if available:
            fill.announce()

    async def _accept(self, url: AllowedUrl, fill: Fill, result: FillResult) -> bool:
        """Let readers have all of the block. Gives whether it may be cached."""
        cached, fill.has_arrived = fill.cached, True
        fill.reservation.note_fetched(fill.length)
        if result.file is None:
            fill.body = result.body
        is_of_whole = cached.size > BLOCK_BYTES and not fill.is_extent
        may_store = not is_of_whole or await self.verifier.accept(
            url, cached, fill.index, result.crcs
        )
        if fill.file is None:
            fill.available, fill.is_whole = fill.length, True
            if fill.holders:
                fill.announce()
        return may_store

    def _held(self, cached: CachedObject, index: int) -> Held:
        fill = self.get(cached, block_span(cached.size, index))
        if fill is None or not fill.has_arrived:
            return cached.block(index)
        return cached.block(index) or fill.file or fill.body

    async def _store(self, fill: Fill) -> None:
        cache, cached, priority = self._cache, fill.cached, fill.reservation.priority
        cache.release(fill.reservation)
        file, fill.file = fill.file, None
        if file is None and fill.body is not None and cache.is_current(cached):
            # It is paid for now, so it may displace whatever is needed later than itself.
            is_guess = priority.job is not None and priority.job.speculative
            priority = Priority(priority.job, priority.position, may_evict=not is_guess)
            file = await cache.write_file(cached.url, fill.body, priority)
        if file is None:
            self._counters.uncached_bytes += fill.length
        else:
            job = priority.job if fill.read is None else fill.read.plan.job
            start, is_ahead = fill.span.start, fill.prefetched
            block = cache.commit(cached, start, file, job, fill.read, prefetched=is_ahead)
            fill.is_stored = block is not None

    def _end(self, fill: Fill) -> None:
        if fill.has_ended:
            return
        fill.has_ended = True
        fill.announce()
        if fill.file is not None:
            self._cache.volume.delete(fill.file)
        if fill.is_stored or not fill.is_whole:
            self._discard(fill)
            return
        loop = asyncio.get_running_loop()
        self._lingering[fill] = loop.call_later(_LINGER_S, self._discard, fill)
        if fill.cached.size <= BLOCK_BYTES:
            # Those who were just told its version take hold of it first.
            loop.call_soon(self._discard_if_unheld, fill)

    def _discard_if_unheld(self, fill: Fill) -> None:
        if not fill.holders and fill in self._lingering:
            self._discard(fill)

    def _discard(self, fill: Fill) -> None:
        self._fills[key := (fill.cached, fill.index)].remove(fill)
        if not self._fills[key]:
            del self._fills[key]
        if (timer := self._lingering.pop(fill, None)) is not None:
            timer.cancel()
        self._give_back_memory(fill)

    def _give_back_memory(self, fill: Fill) -> None:
        if fill.body is not None:
            fill.body = None
            self._moved_at = time.monotonic()
            self.memory.give_back(fill.length)
