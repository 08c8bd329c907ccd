"""Fetches the entries that the prefetcher has picked, and records what came of each."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from cacheproxy._daemon.blocks import CachedObject, block_count, blocks_between
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.fill.fetcher import Fetcher, Fill, Reservation
from cacheproxy._daemon.fill.revalidator import Extent, Revalidator
from cacheproxy._daemon.model import Entry, ObjectInfo, url_of
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.prefetch.manifest import Lease, Manifest, Prefetch
from cacheproxy._daemon.status import Failure
from cacheproxy._daemon.tasks import Tasks, shareable
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError, NotFoundError
from cacheproxy._protocol.urls import ObjectUrl, shown

# The first burst opens connections, so latency is judged later if the job goes on.
_FEWEST_FETCHES_TO_JUDGE = 32
_MOST_FETCHES_TO_JUDGE = 1000


class _DoesNotFitError(CacheProxyError):
    code = "does_not_fit"


class _DiskFailedError(CacheProxyError):
    code = "disk_failed"


_LOCAL_FAILURES = (_DoesNotFitError.code, _DiskFailedError.code)


@dataclass(slots=True)
class Load:
    """Prefetches in flight, and the bytes that are reserved for them."""

    requests: int = 0
    reserved_bytes: int = 0


def wanted_of(entry: Entry, size: int) -> tuple[range, int]:
    """The blocks that an entry needs of an object, and how many bytes it stands for."""
    if isinstance(entry, str):
        return range(block_count(size)), size
    start, end = entry[1], size if entry[2] is None else min(entry[2], size)
    return (blocks_between(start, end), end - start) if start < end else (range(0), 0)


class Runner:
    def __init__(
        self,
        cache: CacheIndex,
        revalidator: Revalidator,
        fills: Fetcher,
        origins: Origins,
        tasks: Tasks,
        clock: Callable[[], float],
    ) -> None:
        self.load = Load()
        # Only the buckets that have some.
        self.loads: dict[tuple[str, str], Load] = {}
        # Told how many more bytes were fetched than reserved, whenever a request ends.
        self.on_end: Callable[[int], None] = lambda unforeseen_bytes: None
        self.on_latency: list[Callable[[str, ObjectUrl, ObjectInfo, float], None]] = []
        self._cache = cache
        self._revalidator = revalidator
        self._fills = fills
        self._origins = origins
        self._tasks = tasks
        self._clock = clock

    def pass_cached(self, manifest: Manifest, start: int, entries: list[Entry]) -> int:
        """Settle the first entries, as far as they need nothing of the origin. Gives how many."""
        job, now, fresh = manifest.plan.job, self._clock(), self._revalidator.fresh
        uses, sizes = [], []
        for position, entry in enumerate(entries, start):
            cached = fresh(url_of(entry), now, job.began_at)
            if cached is None:
                break
            if isinstance(entry, str) and cached.size <= BLOCK_BYTES:
                is_here, size = cached.block(0) is not None, cached.size
            else:
                wanted, size = wanted_of(entry, cached.size)
                is_here = all(map(cached.block, wanted))
            if not is_here:
                break
            uses.append((position, entry, cached))
            sizes.append(size)
        if uses:
            job.note_sizes(sizes)
            self.claim(manifest, uses)
            manifest.note_ready(sum(sizes), count=len(sizes))
        return len(uses)

    def has_first_block(self, entry: Entry) -> bool:
        text, start = (entry, 0) if isinstance(entry, str) else entry[:2]
        cached = self._cache.objects.get(text)
        return cached is not None and not self._fills.is_missing(cached, start // BLOCK_BYTES)

    def is_missing(self, prefetch: Prefetch, index: int) -> bool:
        return prefetch.cached is not None and self._fills.is_missing(prefetch.cached, index)

    def claim(self, manifest: Manifest, uses: list[tuple[int, Entry, CachedObject]]) -> None:
        """Rank cached objects by their positions in the manifest."""
        plan = manifest.plan
        if plan.live and not plan.job.speculative:
            offset, is_passed = plan.offset, plan.cursor.is_passed
            unread = [(offset + at, entry, c) for at, entry, c in uses if not is_passed(at)]
            self._cache.eviction.claim(unread, plan.job, self._clock())

    def start_entry(
        self,
        lease: Lease,
        manifest: Manifest,
        prefetch: Prefetch,
        entry: Entry,
        reservation: Reservation,
    ) -> None:
        lease.probes += 1
        manifest.plan.checking.add(prefetch.position)
        self._start(
            lease,
            manifest,
            prefetch,
            reservation,
            self._entry(lease, manifest, prefetch, entry, reservation),
        )

    def start_block(
        self,
        lease: Lease,
        manifest: Manifest,
        prefetch: Prefetch,
        index: int,
        reservation: Reservation,
    ) -> None:
        self._start(
            lease,
            manifest,
            prefetch,
            reservation,
            self._await(self._fill(prefetch, index, reservation)),
        )

    def conclude(self, manifest: Manifest, prefetch: Prefetch) -> None:
        """Count an entry as ready, if nothing of it is left to do."""
        if not prefetch.rest:
            manifest.large.pop(prefetch.position, None)
            if not prefetch.in_flight and not prefetch.has_failed:
                manifest.note_ready(prefetch.size, was_fetched=prefetch.was_fetched)

    def count(
        self, lease: Lease, manifest: Manifest, url: ObjectUrl, begun: int, size: int
    ) -> None:
        """Of requests and their reserved bytes. Those that have ended count negative."""
        of_bucket = self.load_of(url)
        for load in (self.load, of_bucket):
            load.requests += begun
            load.reserved_bytes += size
        self.loads[url[:2]] = of_bucket
        if not of_bucket.requests:
            del self.loads[url[:2]]
        lease.in_flight += begun
        manifest.in_flight += begun
        lease.in_flight_bytes += size

    def load_of(self, url: ObjectUrl) -> Load:
        return self.loads.get(url[:2]) or Load()

    def judge_latency(self, lease: Lease, url: ObjectUrl, cached: CachedObject) -> None:
        enough = _MOST_FETCHES_TO_JUDGE if lease.in_flight else _FEWEST_FETCHES_TO_JUDGE
        if not lease.is_judged and lease.fetches >= enough:
            lease.is_judged = True
            latency_s = self._origins.client(url).hedging["get"].fastest_s
            for listener in self.on_latency:
                listener(lease.job.name, url, cached.info, latency_s)

    def _start(
        self,
        lease: Lease,
        manifest: Manifest,
        prefetch: Prefetch,
        reservation: Reservation,
        work: Coroutine[Any, Any, None],
    ) -> None:
        self._cache.space.reserved_bytes += reservation.reserved_bytes
        lease.job.lead_bytes += reservation.reserved_bytes
        self._count(lease, manifest, prefetch, 1, reservation.reserved_bytes)
        self._tasks.spawn(
            self._run(lease, manifest, prefetch, reservation, work, reservation.reserved_bytes)
        )

    def _count(
        self, lease: Lease, manifest: Manifest, prefetch: Prefetch, step: int, size: int
    ) -> None:
        prefetch.in_flight += step
        self.count(lease, manifest, prefetch.url, step, step * size)

    async def _run(
        self,
        lease: Lease,
        manifest: Manifest,
        prefetch: Prefetch,
        reservation: Reservation,
        work: Coroutine[Any, Any, None],
        reserved_bytes: int,
    ) -> None:
        try:
            await work
        except CacheProxyError as error:
            if not prefetch.has_failed:
                prefetch.has_failed, prefetch.rest = True, range(0)
                # That the bucket serves others says nothing of these.
                is_final = isinstance(error, NotFoundError) or error.code in _LOCAL_FAILURES
                failure = Failure(prefetch.text, error.code, str(error))
                manifest.note_failure(
                    prefetch.position, failure, None if is_final else prefetch.url
                )
        finally:
            self._fills.release_room(reservation)
            self._count(lease, manifest, prefetch, -1, reserved_bytes)
            prefetch.was_fetched |= reservation.fetched_bytes > 0
            manifest.fetched_bytes += reservation.fetched_bytes
            lease.renewed_at = self._clock()
            self.conclude(manifest, prefetch)
            if prefetch.cached is not None:
                self.judge_latency(lease, prefetch.url, prefetch.cached)
            self.on_end(reservation.fetched_bytes - reserved_bytes)

    async def _entry(
        self,
        lease: Lease,
        manifest: Manifest,
        prefetch: Prefetch,
        entry: Entry,
        reservation: Reservation,
    ) -> None:
        job = lease.job
        start, end = (0, None) if isinstance(entry, str) else entry[1:]
        at_once = (start, end) == (0, None) and job.likely_bytes <= BLOCK_BYTES
        try:
            cached, fetch = await self._revalidator.find(
                prefetch.url,
                prefetch.text,
                Extent(start // BLOCK_BYTES, at_once, reservation),
                job_began_at=job.began_at,
            )
        finally:
            lease.probes -= 1
            manifest.plan.checking.discard(prefetch.position)
        wanted, prefetch.size = wanted_of(entry, cached.size)
        prefetch.cached = cached
        job.note_sizes([prefetch.size])
        self.claim(manifest, [(prefetch.position, entry, cached)])
        if fetch == "miss":
            prefetch.was_fetched = True
            lease.fetches += 1
        if prefetch.size > self._cache.space.limit_bytes:
            raise _does_not_fit(prefetch.text)
        fills = [self._fill(prefetch, index, reservation) for index in wanted[:1]]
        # The answer that has begun may bring further blocks.
        while len(fills) < len(wanted):
            fill = self._fills.get(cached, wanted[len(fills)])
            if fill is None or fill.reservation is not reservation:
                break
            fills.append(fill)
        prefetch.rest = wanted[len(fills) :]
        if prefetch.rest:
            manifest.large[prefetch.position] = prefetch
            self.on_end(0)
        # Until they are stored, nothing else tells of bytes beyond the reservation.
        coming_bytes = sum(
            fill.length for fill in fills if fill and fill.reservation is reservation
        )
        unforeseen_bytes = max(0, coming_bytes - reservation.reserved_bytes)
        job.lead_bytes += unforeseen_bytes
        try:
            for fill in fills:
                await self._await(fill)
        finally:
            job.lead_bytes -= unforeseen_bytes

    def _fill(self, prefetch: Prefetch, index: int, reservation: Reservation) -> Fill | None:
        cached = prefetch.cached
        if cached is None or cached.block(index) is not None:
            return None
        return self._fills.get(cached, index) or self._fills.start(
            prefetch.url, cached, index, reservation
        )

    async def _await(self, fill: Fill | None) -> None:
        if fill is None:
            return
        await fill.ended()
        if fill.error is not None:
            raise shareable(fill.error)
        if fill.is_stored or fill.read is not None or not self._cache.is_current(fill.cached):
            return
        if not self._cache.volume.is_healthy:
            raise _DiskFailedError(
                f"{shown(fill.cached.url)} could not be written to the cache's disk, and will be "
                "read from the origin: see the daemon's log"
            )
        raise _does_not_fit(fill.cached.url)


def _does_not_fit(text: str) -> _DoesNotFitError:
    return _DoesNotFitError(
        f"{shown(text)} does not fit in the cache, and will be streamed when it is read: "
        "raise --cache-size to keep it"
    )
