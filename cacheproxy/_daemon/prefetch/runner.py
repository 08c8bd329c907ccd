"""Fetches the entries that the scheduler has picked, and records what came of each."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from math import inf

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import (
    Block,
    CachedObject,
    block_count,
    block_span,
    blocks_between,
    part_in,
)
from cacheproxy._daemon.cache.index import CacheIndex, Reservation
from cacheproxy._daemon.fill.fetcher import Fetcher
from cacheproxy._daemon.fill.fill import Fill
from cacheproxy._daemon.fill.finder import Answered, Finder, Need
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.model import Entry, ObjectInfo, url_of
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.policy.timing import ByteRate
from cacheproxy._daemon.prefetch.advice import warn_of_bucket
from cacheproxy._daemon.prefetch.manifest import Manifest, Prefetch
from cacheproxy._daemon.status import Failure
from cacheproxy._daemon.store.files import SMALL_BYTES
from cacheproxy._daemon.tasks import Tasks, shareable
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError, NotFoundError
from cacheproxy._protocol.urls import ObjectUrl, parse_url, shown

# The first burst opens connections, so latency is judged later if the job goes on.
_FEWEST_FETCHES_TO_JUDGE = 32
_MOST_FETCHES_TO_JUDGE = 1000
_FETCHES_BEFORE_OWN_ORDERS = 256


class _DoesNotFitError(CacheProxyError):
    code = "does_not_fit"


class _DiskFailedError(CacheProxyError):
    code = "disk_failed"


_LOCAL_FAILURES = (_DoesNotFitError.code, _DiskFailedError.code)


def wanted_of(entry: Entry, size: int) -> tuple[range, int]:
    """The blocks that an entry needs of an object, and how many bytes it stands for."""
    if isinstance(entry, str):
        return range(block_count(size)), size
    start, end = entry[1], size if entry[2] is None else min(entry[2], size)
    return (blocks_between(start, end), end - start) if start < end else (range(0), 0)


@dataclass(slots=True)
class _Run:
    """Entries that the workers have."""

    first: Prefetch
    positions: dict[str, int]
    reservation: Reservation
    # What is held for each: on the disk, and in memory.
    charge: int
    room_bytes: int

    def use_of(self, text: str) -> Priority:
        """Without a position if its job is no longer waiting for that entry."""
        manifest, position = self.first.manifest, self.positions[text]
        if not manifest.live or manifest.job.speculative or manifest.cursor.is_passed(position):
            return Priority(manifest.job)
        return Priority(manifest.job, manifest.offset + position)


@dataclass(eq=False)
class Runner:
    _cache: CacheIndex
    _revalidator: Revalidator
    _finder: Finder
    _fetcher: Fetcher
    _tasks: Tasks
    _clock: Callable[[], float]

    def __post_init__(self) -> None:
        # Of the prefetches in flight, by store and bucket. Only those that have some are here.
        self.requests: Counter[tuple[str, str]] = Counter()
        self.reserved_bytes: Counter[tuple[str, str]] = Counter()
        self._in_workers_bytes = 0
        self.reconfigure()
        # Set whenever the scheduler may be able to start more.
        self.has_news = asyncio.Event()

    def reconfigure(self) -> None:
        bytes_per_s = self._fetcher.origins.settings.prefetch_bytes_per_s
        self.rate = ByteRate(inf if bytes_per_s is None else bytes_per_s, time.monotonic())

    def pass_cached(self, manifest: Manifest, start: int, entries: list[Entry]) -> bool:
        """Settle the first entries, as far as they need nothing of the origin. False if none."""
        job, now = manifest.job, self._clock()
        uses, sizes, lookup_small = [], [], self._revalidator.lookup_small
        for position, entry in enumerate(entries, start):
            if isinstance(entry, str) and (block := lookup_small(entry, now, job.began_at)):
                uses.append((position, block))
                sizes.append(block.length)
                continue
            if (cached := self._revalidator.lookup(url_of(entry), now, job.began_at)) is None:
                break
            if None in (blocks := _blocks_for(entry, cached)):
                break
            uses += [(position, block) for block in blocks if block]
            sizes.append(wanted_of(entry, cached.size)[1])
        if sizes:
            job.note_sizes(sizes)
            self._claim(manifest, uses)
            manifest.note_ready(sum(sizes), count=len(sizes))
            manifest.cursor.schedule(start, len(sizes))
        return bool(sizes)

    def is_expired(self, text: str, manifest: Manifest) -> bool:
        """Whether it is a small object that is cached, and only needs a check."""
        is_fresh = self._revalidator.lookup_small(text, self._clock(), manifest.job.began_at)
        return not is_fresh and self._cache.small_block(text) is not None

    def claim(self, manifest: Manifest, start: int, entries: list[Entry]) -> None:
        """Rank what is cached of these entries by their positions in the manifest."""
        cache, uses = self._cache, []
        for position, entry in enumerate(entries if cache.blocks else (), start):
            if isinstance(entry, str) and (block := cache.small_block(entry)):
                uses.append((position, block))
            else:
                uses += [(position, block) for block in cache.blocks_of(entry)]
        self._claim(manifest, uses)

    def start_entry(self, prefetch: Prefetch, reservation: Reservation) -> None:
        prefetch.manifest.job.probes += 1
        prefetch.manifest.checking.add(prefetch.position)
        self._start(prefetch, reservation, self._entry(prefetch, reservation))

    def fill_for(self, prefetch: Prefetch, index: int, reservation: Reservation) -> Fill:
        """Of the entry's part of a block, which is not cached."""
        assert prefetch.cached is not None
        fill = self._fetcher.get(prefetch.cached, prefetch.wanted(index))
        return fill or self._fetcher.join(
            prefetch.url, prefetch.cached, prefetch.span(index), reservation
        )

    def follow_fill(self, prefetch: Prefetch, fill: Fill, reservation: Reservation) -> None:
        self._start(prefetch, reservation, self._await(fill))

    def count_unknown(self, entries: list[Entry], first: ObjectUrl) -> int:
        """How many of the first entries are whole and distinct unknown objects of one bucket."""
        bucket, seen = str(first._replace(key="")), set()
        for entry in entries:
            is_whole = isinstance(entry, str) and entry.startswith(bucket)
            if not is_whole or entry in seen or not self._finder.is_unknown(url_of(entry)):
                break
            seen.add(entry)
        return len(seen)

    def start_in_workers(
        self, first: Prefetch, entries: list[Entry], priority: Priority, room_bytes: int
    ) -> bool:
        """Start such entries, for which room has been made. False if they are not taken."""
        positions = {url_of(entry): at for at, entry in enumerate(entries, first.position)}
        of_peers, job = {}, first.manifest.job
        if (cluster := self._fetcher.cluster) is not None:
            of_peers = {it: positions.pop(it) for it in list(positions) if not cluster.owns(it)}
        # Readers cannot follow an order, so the daemon takes only those of a job with very many.
        is_long = job.fetches >= _FETCHES_BEFORE_OWN_ORDERS and room_bytes <= SMALL_BYTES
        memory, size = self._fetcher.memory, (len(positions) + is_long * len(of_peers)) * room_bytes
        # Unlike the daemon's own requests, these hold memory while their bucket is silent.
        is_within_share = self._in_workers_bytes + size <= memory.background_bytes * 2 // 3
        may_start = is_within_share and (is_long or self._fetcher.workers.ready)
        if not (may_start and memory.try_take(size, background=True)):
            return False
        self._in_workers_bytes += size
        if positions:
            self._submit(first, positions, priority, room_bytes, None)
        if of_peers and is_long:
            self._submit(first, of_peers, priority, room_bytes, job.began_at)
        for text, position in () if is_long else of_peers.items():
            prefetch = Prefetch(first.manifest, position, text, AllowedUrl(parse_url(text)))
            self.start_entry(prefetch, self._cache.reserve(priority, text, room_bytes))
        return True

    def _submit(
        self,
        first: Prefetch,
        positions: dict[str, int],
        priority: Priority,
        room_bytes: int,
        from_peers_since: float | None,
    ) -> None:
        texts = list(positions)
        reservation = self._cache.reserve(priority, max(texts, key=len), room_bytes, len(texts))
        run = _Run(first, positions, reservation, reservation.held_bytes // len(texts), room_bytes)
        self._count(first, len(texts), reservation.held_bytes)
        client = self._fetcher.origins.client(first.url)
        callbacks = run.use_of, partial(self._release, run), partial(self._end_in_workers, run)
        self._finder.submit(client, texts, room_bytes, *callbacks, from_peers_since)

    def conclude(self, prefetch: Prefetch) -> None:
        """Count an entry as ready, if nothing of it is left to do."""
        if not prefetch.rest:
            prefetch.manifest.large.pop(prefetch.position, None)
            if not prefetch.in_flight and not prefetch.has_failed:
                prefetch.manifest.note_ready(prefetch.size, was_fetched=prefetch.was_fetched)

    def _claim(self, manifest: Manifest, uses: list[tuple[int, Block]]) -> None:
        if uses and manifest.live and not manifest.job.speculative:
            cursor, first, count = manifest.cursor, uses[0][0], uses[-1][0] - uses[0][0] + 1
            if first < cursor.floor or cursor.count_unread(first, count) < count:
                uses = [use for use in uses if not cursor.is_passed(use[0])]
            self._cache.eviction.claim(uses, manifest, self._clock())

    def _count(self, prefetch: Prefetch, begun: int, size: int) -> None:
        """Of requests and their reserved bytes. Those that have ended count negative."""
        bucket, manifest = prefetch.url[:2], prefetch.manifest
        self.requests[bucket] += begun
        self.reserved_bytes[bucket] += size
        if not self.requests[bucket]:
            del self.requests[bucket], self.reserved_bytes[bucket]
        manifest.in_flight += begun
        manifest.job.in_flight += begun
        manifest.job.in_flight_bytes += size

    def _start(self, prefetch: Prefetch, reservation: Reservation, work: Awaitable[None]) -> None:
        prefetch.in_flight += 1
        self._count(prefetch, 1, reservation.held_bytes)
        self._tasks.spawn(self._run(prefetch, reservation, work, reservation.held_bytes))

    async def _run(
        self, prefetch: Prefetch, reservation: Reservation, work: Awaitable[None], held_bytes: int
    ) -> None:
        try:
            await work
        except CacheProxyError as error:
            if not prefetch.has_failed:
                prefetch.has_failed, prefetch.rest = True, range(0)
                # That the bucket serves others says nothing of these.
                is_final = isinstance(error, NotFoundError) or error.code in _LOCAL_FAILURES
                failure = Failure(url_of(prefetch.entry), error.code, str(error))
                retry_at = None if is_final else prefetch.url
                prefetch.manifest.note_failure(prefetch.position, failure, retry_at)
        finally:
            self._cache.release(reservation)
            prefetch.in_flight -= 1
            prefetch.was_fetched |= reservation.fetched_bytes > 0
            info = None if prefetch.cached is None else prefetch.cached.info
            self._end(prefetch, info, 1, held_bytes, reservation.fetched_bytes)
            self.conclude(prefetch)

    def _release(self, run: _Run, count: int) -> None:
        self._cache.release(run.reservation, count * run.charge)
        self._in_workers_bytes -= count * run.room_bytes
        self._fetcher.memory.give_back(count * run.room_bytes)

    def _end_in_workers(self, run: _Run, answered: Answered) -> None:
        manifest, (sizes, unfinished, info) = run.first.manifest, answered
        if sizes:
            manifest.job.note_sizes(sizes)
            manifest.job.fetches += len(sizes)
            run.reservation.note_fetched(sum(sizes))
            manifest.note_ready(sum(sizes), was_fetched=True, count=len(sizes))
        for text, size in () if manifest.is_cancelled else unfinished.items():
            # The daemon goes on from whatever the worker has brought.
            url, position = AllowedUrl(parse_url(text)), run.positions[text]
            prefetch = Prefetch(manifest, position, text, url, was_fetched=size is not None)
            self.start_entry(prefetch, Reservation(run.reservation.priority, ahead=True))
        count, size = len(sizes) + len(unfinished), sum(filter(None, unfinished.values()))
        self._end(run.first, info, count, count * run.charge, sum(sizes) + size)

    def _end(
        self,
        prefetch: Prefetch,
        info: ObjectInfo | None,
        count: int,
        held_bytes: int,
        fetched_bytes: int,
    ) -> None:
        job = prefetch.manifest.job
        self._count(prefetch, -count, -held_bytes)
        prefetch.manifest.counts.fetched_bytes += fetched_bytes
        job.renewed_at = self._clock()
        enough = _MOST_FETCHES_TO_JUDGE if job.in_flight else _FEWEST_FETCHES_TO_JUDGE
        if info is not None and not job.is_judged and job.fetches >= enough:
            job.is_judged = True
            # The best recent latency, which a busy daemon does not inflate.
            latency_s = self._fetcher.origins.client(prefetch.url).hedging["get"].fastest_s
            warn_of_bucket(job.name, prefetch.url, info, latency_s)
        self.rate.spend(fetched_bytes - held_bytes, time.monotonic())
        self.has_news.set()

    async def _entry(self, prefetch: Prefetch, reservation: Reservation) -> None:
        job, manifest, entry = prefetch.manifest.job, prefetch.manifest, prefetch.entry
        text, start, end = (entry, 0, None) if isinstance(entry, str) else entry
        at_once = (start, end) == (0, None) and job.likely_bytes <= BLOCK_BYTES
        try:
            cached, fetch = self._known_version(entry, job.began_at), None
            if cached is None:
                known = None if isinstance(entry, str) else self._cache.get(text)
                need = Need(manifest.first_span(entry, known), at_once, reservation)
                cached, fetch = await self._finder.find(prefetch.url, text, need, job.began_at)
        finally:
            job.probes -= 1
            manifest.checking.discard(prefetch.position)
        wanted, prefetch.size = wanted_of(entry, cached.size)
        prefetch.cached = cached
        job.note_sizes([prefetch.size])
        if not isinstance(entry, str):
            manifest.has_small_objects = cached.size <= BLOCK_BYTES
        if cached.has_blocks:
            self.claim(manifest, prefetch.position, [entry])
        if fetch == "miss":
            prefetch.was_fetched = True
            job.fetches += 1
        if prefetch.size > self._cache.space.limit_bytes:
            raise _does_not_fit(text)
        fills, prefetch.rest = [], wanted[1:]
        if wanted and cached.covering(prefetch.wanted(wanted[0])) is None:
            fills.append(self.fill_for(prefetch, wanted[0], reservation))
        # The answer that has begun may bring further blocks.
        while prefetch.rest and (
            fill := self._fetcher.get(cached, prefetch.wanted(prefetch.rest[0]))
        ):
            if fill.reservation is not reservation:
                break
            fills.append(fill)
            prefetch.rest = prefetch.rest[1:]
        if prefetch.rest:
            manifest.large[prefetch.position] = prefetch
            self.has_news.set()
        # Until they are stored, nothing else tells of bytes beyond the reservation.
        own = [fill.length for fill in fills if fill.reservation is reservation]
        unforeseen_bytes = max(0, sum(own) - reservation.held_bytes)
        job.lead_bytes += unforeseen_bytes
        try:
            for fill in fills:
                await self._await(fill)
        finally:
            job.lead_bytes -= unforeseen_bytes

    def _known_version(self, entry: Entry, since: float) -> CachedObject | None:
        """For a range, of which an object has many: what needs no question to the origin."""
        if isinstance(entry, str) or self._finder.is_loading:
            return None
        return self._revalidator.lookup(entry[0], self._clock(), since)

    async def _await(self, fill: Fill) -> None:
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


def _blocks_for(entry: Entry, cached: CachedObject) -> list[Block | None]:
    indexes = wanted_of(entry, cached.size)[0]
    return [cached.covering(part_in(entry, block_span(cached.size, it))) for it in indexes]


def _does_not_fit(text: str) -> _DoesNotFitError:
    return _DoesNotFitError(
        f"{shown(text)} does not fit in the cache, and will be streamed when it is read: "
        "raise --cache-size to keep it"
    )
