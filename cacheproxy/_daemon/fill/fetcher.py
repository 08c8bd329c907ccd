"""Blocks on their way from the origin to the disk. Everyone who wants one shares its fill.

A fill belongs to no reader, so it goes on whoever leaves. It is whole in memory, within the
budget, and readers take from there until the block is on the disk.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_length
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.memory import MemoryBudget, Urgency
from cacheproxy._daemon.fill.verification import Verifier
from cacheproxy._daemon.fill.versions import UNKNOWN, Versions
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.refusals import changed
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.policy.plan import Expected, Job
from cacheproxy._daemon.store.files import StoredFile
from cacheproxy._daemon.tasks import Tasks, is_out_of_memory, shareable
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    CacheProxyError,
    IntegrityError,
    NotFoundError,
    ObjectChangedError,
)
from cacheproxy._protocol.urls import shown

# A blocked reader streams its block itself once no fill has moved for this long, or after this
# share of its deadline.
_MEMORY_PATIENCE_S = 5.0
_MEMORY_SHARE_OF_DEADLINE = 0.5
# How long a block that found no room on the disk stays in memory for its readers.
_LINGER_S = 2.0
_CORRUPT_RETRIES = 2
_TRIES_FOR_MEMORY = 3


class _NoMemoryError(CacheProxyError):
    code = "does_not_fit"


class Source(Protocol):
    """Where a fill's bytes come from: a ``Transfer``, or what a worker has fetched."""

    info: ObjectInfo

    async def read(self, most: int) -> bytes: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class Reservation:
    """Why blocks are fetched, and what came of it."""

    priority: Priority = field(default_factory=Priority)
    # Nobody waits for them yet.
    ahead: bool = False
    reserved_bytes: int = 0
    fetched_bytes: int = 0

    def note_fetched(self, size: int) -> None:
        self.fetched_bytes += size
        if self.priority.job is not None:
            self.priority.job.fetched_bytes += size


class _Changes:
    """Wakes those who wait for a fill, and knows since when a reader is among them."""

    __slots__ = ("_readers", "blocked_at", "event")

    def __init__(self) -> None:
        self.event = asyncio.Event()
        self.blocked_at = inf
        self._readers = 0

    async def wait(self) -> None:
        if not self._readers:
            self.blocked_at = time.monotonic()
        self._readers += 1
        try:
            await self.event.wait()
        finally:
            self._readers -= 1
            if not self._readers:
                self.blocked_at = inf


class Fill:
    __slots__ = (
        "available",
        "body",
        "cached",
        "changed",
        "error",
        "has_ended",
        "holders",
        "index",
        "is_stored",
        "is_whole",
        "lacked_memory",
        "length",
        "prefetched",
        "read",
        "reservation",
    )

    def __init__(self, cached: CachedObject, index: int, reservation: Reservation) -> None:
        self.cached = cached
        self.index = index
        self.length = block_length(cached.size, index)
        self.reservation = reservation
        self.prefetched = reservation.ahead
        # None until it has its memory, and again once it has given that back.
        self.body: bytes | bytearray | None = None
        # How much of the body may be served.
        self.available = 0
        self.is_whole = False
        self.is_stored = False
        self.has_ended = False
        # It ended unfilled, and its readers stream the block themselves.
        self.lacked_memory = False
        self.error: CacheProxyError | None = None
        self.changed = _Changes()
        self.holders = 0
        # The entry of a manifest that it has served already.
        self.read: Expected | None = None

    def announce(self) -> None:
        self.changed.event.set()
        self.changed.event.clear()

    async def ended(self) -> None:
        """For a prefetch, which fails if there was no memory for it."""
        while not self.has_ended:
            await self.changed.event.wait()
        if self.lacked_memory:
            raise _NoMemoryError(
                f"there is no memory for {self.length:,} bytes of {shown(self.cached.url)}, which "
                "will be streamed when it is read: raise --fill-memory, or the daemon's own limit"
            )


class Fetcher:
    def __init__(
        self,
        cache: CacheIndex,
        versions: Versions,
        origins: Origins,
        memory: MemoryBudget,
        tasks: Tasks,
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        self.verifier = Verifier(cache, versions, origins)
        self._cache = cache
        self._versions = versions
        self._origins = origins
        self.memory = memory
        self._tasks = tasks
        self._counters = counters
        self._clock = clock
        self._fills: dict[tuple[CachedObject, int], Fill] = {}
        self._lingering: dict[Fill, asyncio.TimerHandle] = {}
        # When a fill last received bytes or gave its memory back, on the monotonic clock.
        self._moved_at = 0.0

    def __len__(self) -> int:
        return len(self._fills) - len(self._lingering)

    def get(self, cached: CachedObject, index: int) -> Fill | None:
        return self._fills.get((cached, index))

    def is_missing(self, cached: CachedObject, index: int) -> bool:
        return cached.block(index) is None and (cached, index) not in self._fills

    def start(
        self, url: AllowedUrl, cached: CachedObject, index: int, reservation: Reservation
    ) -> Fill:
        """Fetch a missing block."""
        fill = self._fills[cached, index] = Fill(cached, index, reservation)
        self._tasks.spawn(self.run(url, [fill], None))
        return fill

    def start_ahead(
        self, url: AllowedUrl, cached: CachedObject, index: int, priority: Priority
    ) -> bool:
        """Fetch a missing block if there is memory to spare just now."""
        length = block_length(cached.size, index)
        if not self.memory.try_take(length, background=True):
            return False
        self.start(url, cached, index, Reservation(priority, ahead=True)).body = b""
        return True

    def expect(self, cached: CachedObject, indexes: range, reservation: Reservation) -> list[Fill]:
        """Fills for ``run``, for as many of the blocks in a row as are missing."""
        fills: list[Fill] = []
        for index in indexes:
            if not self.is_missing(cached, index):
                break
            fills.append(Fill(cached, index, reservation))
            self._fills[cached, index] = fills[-1]
        return fills

    async def run(self, url: AllowedUrl, fills: list[Fill], transfer: Source | None) -> None:
        """Fill blocks that follow one another, from ``transfer`` if it is given."""
        lacks_memory = False
        try:
            for fill in fills:
                transfer = await self._fill(url, fill, transfer, fills)
                if not fill.is_whole:
                    lacks_memory = not self._cache.volume.is_stalled
                    break
                if transfer is not None and fill is fills[-1]:
                    transfer.close()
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

    async def open_transfer(
        self, url: AllowedUrl, cached: CachedObject, start: int, end: int
    ) -> Transfer:
        """Ask for bytes of this very version."""
        # Without a range, the answer carries the object's checksum.
        last = None if (start, end) == (0, cached.size) else end
        transfer = await Transfer.begin(
            self._origins.client(url), url, start, last, cached.info.version
        )
        if transfer.info.size != cached.size:
            transfer.close()
            raise changed(url)
        transfer.info = self._versions.enrich(cached, transfer.info)
        return transfer

    def note_failure(
        self, url: AllowedUrl, cached: CachedObject, error: BaseException
    ) -> CacheProxyError:
        """Learn from a failed fetch of a version, and give what its readers are told."""
        if isinstance(error, ObjectChangedError | NotFoundError):
            self._versions.note_conflict(cached.url, UNKNOWN)
            self._versions.lose(cached)
            return changed(url)
        if isinstance(error, AccessDeniedError):
            self._versions.distrust(cached)
        return shareable(error)

    def release_room(self, reservation: Reservation) -> None:
        self._cache.space.reserved_bytes -= reservation.reserved_bytes
        if reservation.priority.job is not None:
            reservation.priority.job.lead_bytes -= reservation.reserved_bytes
        reservation.reserved_bytes = 0

    def let_go(self, fill: Fill, *, to_end: bool) -> None:
        fill.holders -= 1
        if fill in self._lingering and (to_end or fill.cached.size <= BLOCK_BYTES):
            self._discard_if_unheld(fill)

    def close(self) -> None:
        for fill in list(self._lingering):
            self._discard(fill)

    async def _fill(
        self, url: AllowedUrl, fill: Fill, transfer: Source | None, together: list[Fill]
    ) -> Source | None:
        """Make the block whole if there is memory for it. Gives ``transfer`` if that can go on."""
        for _ in range(_TRIES_FOR_MEMORY):
            if not self._take_memory_now(fill):
                if transfer is not None and not isinstance(transfer, Transfer):
                    # A worker's bytes would wait outside the budget.
                    transfer.close()
                    transfer = None
                if not await self._wait_for_memory(fill, together):
                    break
            try:
                await self._receive_whole(url, fill, transfer)
                break
            except MemoryError:
                self.memory.shrink()
                self._give_back_memory(fill)
                if transfer is not None:
                    transfer.close()
                    transfer = None
                if fill.available:
                    break  # A second copy would prove nothing of the bytes that were served.
        return transfer

    def _take_memory_now(self, fill: Fill) -> bool:
        if fill.body is None and self.memory.try_take(fill.length, background=fill.prefetched):
            fill.body = b""
        return fill.body is not None

    async def _wait_for_memory(self, fill: Fill, together: list[Fill]) -> bool:
        """Giving up costs a second fetch, so it is only for the sake of a blocked reader."""
        for other in list(self._lingering):
            self._discard_if_unheld(other)
        longest_s = _MEMORY_SHARE_OF_DEADLINE * self._origins.settings.read_deadline_s

        def urgency() -> Urgency:
            blocked_at = min(each.changed.blocked_at for each in together)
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

    async def _receive_whole(self, url: AllowedUrl, fill: Fill, transfer: Source | None) -> None:
        # Nothing of a small object is served before it is verified, so it can start again.
        retries = _CORRUPT_RETRIES if fill.cached.size <= BLOCK_BYTES else 0
        while not fill.is_whole:
            own = None
            try:
                if transfer is None:
                    start = fill.index * BLOCK_BYTES
                    end = start + fill.length
                    transfer = own = await self.open_transfer(url, fill.cached, start, end)
                await self._receive(url, fill, transfer)
            except IntegrityError:
                if transfer is None or not retries:
                    raise
                self._counters.origins[url.store].retries += 1
                retries, transfer = retries - 1, None
            finally:
                if own is not None:
                    own.close()

    async def _receive(self, url: AllowedUrl, fill: Fill, transfer: Source) -> None:
        cached, length = fill.cached, fill.length
        info = transfer.info if transfer.info.checksums else cached.info
        digest = self.verifier.digest_for(info)
        # A small object most often arrives in one piece, which then needs no copy.
        body: bytes | bytearray = await transfer.read(length) if length else b""
        digest.update(body)
        if (filled := len(body)) < length:
            first, body = body, bytearray(length)
            # A bytearray would copy each piece twice.
            room = memoryview(body)
            room[:filled] = first
            fill.body = body
            while filled < length:
                if cached.size > BLOCK_BYTES:
                    fill.available = filled
                    fill.announce()
                piece = await transfer.read(length - filled)
                digest.update(piece)
                room[filled : filled + len(piece)] = piece
                filled += len(piece)
                self._moved_at = time.monotonic()
        fill.body = body
        fill.reservation.note_fetched(length)
        await self.verifier.accept(url, cached, info, fill.index, digest, body)
        fill.available, fill.is_whole = length, True
        if fill.holders:
            fill.announce()

    async def _store(self, fill: Fill) -> None:
        cache, cached, priority = self._cache, fill.cached, fill.reservation.priority
        assert fill.body is not None
        self.release_room(fill.reservation)
        file = None
        if cache.is_current(cached):
            # It is paid for now, so it may displace whatever is needed later than itself.
            is_guess = priority.job is not None and priority.job.speculative
            priority = Priority(priority.job, priority.position, may_evict=not is_guess)
            file = await cache.write_file(cached.url, fill.body, priority)
        if file is None:
            self._counters.uncached_bytes += fill.length
        elif not cache.is_current(cached):
            cache.volume.delete(file)
        else:
            job = priority.job if fill.read is None else fill.read.plan.job
            self.index(cached, fill.index, file, fill.prefetched, job, fill.read)
            fill.is_stored = True

    def index(
        self,
        cached: CachedObject,
        index: int,
        file: StoredFile,
        prefetched: bool,
        job: Job | None,
        read: Expected | None,
    ) -> None:
        """Take in the file of a block that was missing."""
        block = self._cache.add_block(cached, index, file)
        block.prefetched = prefetched
        self._cache.eviction.add(block, self._clock(), job, read)
        self._cache.persistence.note_change(cached.url)

    def _end(self, fill: Fill) -> None:
        if fill.has_ended:
            return
        fill.has_ended = True
        fill.announce()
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
        del self._fills[fill.cached, fill.index]
        if (timer := self._lingering.pop(fill, None)) is not None:
            timer.cancel()
        self._give_back_memory(fill)

    def _give_back_memory(self, fill: Fill) -> None:
        if fill.body is not None:
            fill.body = None
            self._moved_at = time.monotonic()
            self.memory.give_back(fill.length)
