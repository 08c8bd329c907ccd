"""Decides which entry of which job is fetched next. The job with the fewest requests goes first."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, cast

from cacheproxy._daemon.access import Access, AllowedUrl
from cacheproxy._daemon.blocks import block_span, part_in, size_of
from cacheproxy._daemon.cache.index import CacheIndex, Reservation
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.fetcher import Fetcher
from cacheproxy._daemon.fill.listings import BulkRevalidation
from cacheproxy._daemon.model import Entry, url_of
from cacheproxy._daemon.policy import window
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.prefetch.manifest import Lease, Manifest, Prefetch
from cacheproxy._daemon.prefetch.runner import Runner
from cacheproxy._daemon.status import Failure
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl, parse_url

# "busy" passes by itself. The other two are what the manifest's status shows.
Step = Literal["moved", "finished", "busy", "ahead", "full"]

# Between turns, readers are served.
_STEPS_A_TURN = 32
# A reader that asks for one object at a time gets one answer a turn. So after a turn with a few
# reads come some short turns, and the daemon fetches while that reader handles its answer.
_MOST_SINGLE_READS = 8
_SHORT_TURNS = 32
_STEPS_A_SHORT_TURN = 2
_LEAD_TO_SPARE = 128
# Entries that are cached need so little that a step takes several.
_CACHED_A_STEP = 32
# A listing goes on for a page for each entry that waits for it, up to so many.
_MOST_ASKERS = 384
_INDEXED_A_TURN = 256
# How far past the reader entries are findable. Each takes 16 bytes.
_HORIZON = 2_000_000
_RANGES_IN_SIGHT = 65_536
# Reads come by the thousand, and one look serves them all.
_READS_GATHER_S = 0.01


@dataclass(eq=False)
class Scheduler:
    _runner: Runner
    _cache: CacheIndex
    _access: Access
    _fetcher: Fetcher
    _bulk: BulkRevalidation
    _tasks: Tasks
    _counters: Counters
    _clock: Callable[[], float]

    def __post_init__(self) -> None:
        # By name. Only ``Jobs`` adds and removes them.
        self.leases = cast(dict[str, Lease], self._cache.eviction.jobs)
        # Wakes its waiters after each turn.
        self.turned = asyncio.Event()
        self._origins = self._fetcher.origins
        self._timer: asyncio.TimerHandle | None = None
        self._reads_seen = 0
        self._short_turns = self._steps_left = 0
        # Each job's lead, as found in this turn.
        self._leads: dict[Lease, int] = {}
        # Those that had prefetches in flight at the last look.
        self._busy_buckets: set[tuple[str, str]] = set()
        self.wake = self._cache.on_loss = self._bulk.on_news = self._runner.has_news.set

    def wake_soon(self, delay_s: float = _READS_GATHER_S) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._ring)

    async def run(self) -> None:
        while True:
            await self._runner.has_news.wait()
            self._runner.has_news.clear()
            self._note_in_flight()
            if self._turn():
                self.wake()
            self._note_in_flight()
            self.turned.set()
            self.turned.clear()
            await asyncio.sleep(0)

    def index(self, manifest: Manifest) -> bool:
        """Make some more entries findable, and rank what is cached by them. False if none."""
        start, cursor = manifest.indexed, manifest.cursor
        most = min(min(cursor.total, cursor.floor + _HORIZON) - start, _INDEXED_A_TURN)
        entries = self._entries(manifest, start, most) if manifest.live and most > 0 else []
        manifest.index(entries)
        self._runner.claim(manifest, start, entries)
        return bool(entries)

    def _ring(self) -> None:
        self._timer = None
        self.wake()

    def _turn(self) -> bool:
        """True if there is more to do at once."""
        manifests = [m for lease in self.leases.values() for m in lease.plans]
        for manifest in manifests:
            manifest.retry_failures(lambda url: self._origins.client(url).served_at)
        is_indexing = any(map(self.index, manifests))
        is_tidying = self._cache.eviction.tidy(self._clock(), _STEPS_A_TURN)
        leases = [lease for lease in self.leases.values() if lease.plans]
        self._leads = {lease: _lead_bytes(lease) for lease in leases}
        for lease in leases:
            if (first := lease.plans[0]).forget_the_past():
                first.pages.forget_before(first.cursor.base)
        self._steps_left = self._steps()
        while leases and self._steps_left > 0:
            while leases and not self._advance(lease := min(leases, key=attrgetter("in_flight"))):
                leases.remove(lease)
            self._steps_left -= 1
            if len(self._leads) > 1:
                self._leads[lease] = _lead_bytes(lease)
        return bool(leases) or is_indexing or is_tidying

    def _steps(self) -> int:
        # Of any object, so that a reader with no manifest is not kept waiting either.
        total = sum(self._counters.reads.values())
        reads, self._reads_seen = total - self._reads_seen, total
        if reads:
            self._short_turns = _SHORT_TURNS if reads <= _MOST_SINGLE_READS else 0
        if not (self._short_turns and self._runner.reserved_bytes.total()):
            return _STEPS_A_TURN
        # Short turns would let a reader overtake a job that is not far ahead of it.
        if any(lease.lead < _LEAD_TO_SPARE and lease.is_running for lease in self._leads):
            return _STEPS_A_TURN
        self._short_turns -= 1
        return _STEPS_A_SHORT_TURN

    def _advance(self, lease: Lease) -> bool:
        """Take one step in the job's earliest manifest that has one to take."""
        obstacle: Step = "finished"
        for manifest in lease.plans:
            # A warm-up does not wait for the reader of an earlier manifest.
            if obstacle == "finished" or (obstacle == "ahead" and manifest.warm):
                obstacle = self._step(manifest)
            manifest.held_up = obstacle if obstacle in ("ahead", "full") else None
            if obstacle == "moved":
                return True
        return False

    def _step(self, manifest: Manifest) -> Step:
        if manifest.large:
            return self._next_block(manifest.large[min(manifest.large)])
        position = manifest.next_due()
        if position is None:
            return "finished"
        entries = self._entries(manifest, position, 1) if position < manifest.indexed else []
        if not entries:
            return "ahead" if position >= manifest.cursor.floor + _HORIZON else "busy"
        # What is fetched for a range depends on the others that the manifest names near it.
        in_sight = position + _RANGES_IN_SIGHT
        is_whole = manifest.indexed == manifest.cursor.total and not manifest.is_growing
        may_wait = manifest.indexed < min(in_sight, manifest.cursor.floor + _HORIZON)
        if not isinstance(entries[0], str) and may_wait and not is_whole:
            return "busy"
        return self._next_entry(manifest, position, entries[0])

    def _next_entry(self, manifest: Manifest, position: int, entry: Entry) -> Step:
        job, cursor = manifest.job, manifest.cursor
        text, start = (entry, 0) if isinstance(entry, str) else entry[:2]
        likely_bytes = window.room_to_reserve_bytes(job)
        if (priority := self._priority(manifest, position, text, likely_bytes)) is None:
            return "full" if manifest.warm else "ahead"
        is_known = text in self._cache
        if is_known and self._access.may_read(text):
            entries = self._new_entries(manifest, position, _CACHED_A_STEP)
            if self._runner.pass_cached(manifest, position, entries):
                return "moved"
            if self._awaits_listing(manifest, position, entries):
                return "busy"
        try:
            url = self._access.allow(parse_url(text))
        except CacheProxyError as error:
            cursor.schedule(position)
            manifest.note_failure(position, Failure(text, error.code, str(error)), None)
            return "moved"
        memory_bytes = self._fetcher.memory.limit_bytes
        most_probes = window.most_probes(job, self._cache.space.limit_bytes, memory_bytes)
        if self._spare_requests(url) <= 0 or (most_probes and job.probes >= most_probes):
            return "busy"
        cached = self._cache.get(text) if is_known else None
        wanted = part_in(entry, block_span(size_of(cached), start // BLOCK_BYTES))
        is_fetch = cached is None or self._fetcher.is_missing(cached, wanted)
        if is_fetch and window.is_in_no_hurry(manifest, job.in_flight, job.latency_s):
            return "busy"
        first = Prefetch(manifest, position, entry, url)
        if not is_fetch:
            cursor.schedule(position)
            self._runner.start_entry(first, Reservation(priority, ahead=True))
            return "moved"
        run = self._run_from(first, likely_bytes)
        if obstacle := self._find_room(first, priority, likely_bytes, len(run) or 1):
            return obstacle
        space = self._cache.space
        if not space.fits(len(run) * space.charge(text, likely_bytes), len(run)):
            run = []
        cursor.schedule(position, len(run) or 1)
        if run and self._runner.start_in_workers(first, run, priority, likely_bytes):
            return "moved"
        self._steps_left -= len(run[1:])
        for at, each in enumerate(run or [entry], position):
            prefetch = Prefetch(manifest, at, each, AllowedUrl(parse_url(url_of(each))))
            self._runner.start_entry(prefetch, self._cache.reserve(priority, text, likely_bytes))
        return "moved"

    def _awaits_listing(self, manifest: Manifest, position: int, entries: list[Entry]) -> bool:
        """For entries that were not passed. To wait here spares each of them a task."""
        texts, is_expired = list(map(url_of, entries)), self._runner.is_expired
        if not is_expired(texts[0], manifest):
            return False
        if position >= manifest.suspected:
            manifest.suspected = position + len(texts)
            expired = (text for text in texts if is_expired(text, manifest))
            self._bulk.note_suspects(AllowedUrl(parse_url(text)) for text in expired)
        askers = min(manifest.cursor.total - position, _MOST_ASKERS)
        return self._bulk.is_about_to_check(AllowedUrl(parse_url(texts[0])), askers)

    def _run_from(self, first: Prefetch, size: int) -> list[Entry]:
        """The small, unknown entries from ``first`` on that one decision starts. Maybe none."""
        manifest, position = first.manifest, first.position
        # Without a size to go by, the reservation is a guess that a worker could not keep to. Of
        # a large object, workers take the blocks that follow the first.
        if not manifest.job.sized or manifest.job.likely_bytes > BLOCK_BYTES:
            return []
        settings, space = self._origins.settings, self._cache.space
        is_rationed = (settings.prefetch_bytes_per_s, settings.prefetch_job_bytes) != (None, None)
        most = 1 if is_rationed else window.longest_run(size, space.limit_bytes, space.files)
        if not self._fetcher.workers.can_take_orders():
            most = min(most, self._steps_left)
        entries = self._new_entries(manifest, position, min(most, self._spare_requests(first.url)))
        return entries[: self._runner.count_unknown(entries, first.url)]

    def _new_entries(self, manifest: Manifest, first: int, most: int) -> list[Entry]:
        """Those in a row that are unscheduled and allowed. The first must be both."""
        most = manifest.cursor.count_new(first, min(most, manifest.indexed - first))
        entries = manifest.pages.get(first, most)
        return entries if self._access.may_read_all(map(url_of, entries)) else entries[:1]

    def _next_block(self, prefetch: Prefetch) -> Step:
        manifest, cached = prefetch.manifest, prefetch.cached
        assert cached is not None
        if manifest.cursor.is_passed(prefetch.position) or not self._cache.is_current(cached):
            prefetch.rest = range(0)
        try:
            self._access.allow(prefetch.url)  # A reload may have withdrawn it.
        except CacheProxyError as error:
            if prefetch.rest:
                prefetch.has_failed, prefetch.rest = True, range(0)
                failure = Failure(cached.url, error.code, str(error))
                manifest.note_failure(prefetch.position, failure, None)
        while prefetch.rest and cached.covering(prefetch.wanted(prefetch.rest[0])):
            prefetch.rest = prefetch.rest[1:]
        if prefetch.rest:
            index = prefetch.rest[0]
            length = len(prefetch.span(index))
            priority = self._priority(manifest, prefetch.position, cached.url, length)
            if priority is None:
                return "full" if manifest.warm else "ahead"
            if self._spare_requests(prefetch.url) <= 0:
                return "busy"
            reservation = Reservation(priority, ahead=True)
            if self._fetcher.is_missing(cached, prefetch.wanted(index)):
                if obstacle := self._find_room(prefetch, priority, length, 1):
                    return obstacle
                reservation = self._cache.reserve(priority, cached.url, length)
            prefetch.rest = prefetch.rest[1:]
            fill = self._runner.fill_for(prefetch, index, reservation)
            self._runner.follow_fill(prefetch, fill, reservation)
        self._runner.conclude(prefetch)
        return "moved"

    def _find_room(self, first: Prefetch, priority: Priority, size: int, count: int) -> Step | None:
        """Find room and allowance for fetches of about ``size`` bytes, or give the obstacle."""
        manifest, url = first.manifest, first.url
        cache, job = self._cache, manifest.job
        if cache.volume.is_stalled:
            return "full"
        if not cache.admitting.is_set() or not cache.volume.takes_writes:
            return "busy"
        charge = cache.space.charge(str(url), size)
        if self._is_over_its_share(url, count * charge):
            return "busy"
        most_bytes = self._origins.settings.prefetch_job_bytes
        if most_bytes is not None and job.fetched_bytes + job.in_flight_bytes >= most_bytes:
            return "full"
        if wait_s := self._runner.rate.wait_s(time.monotonic()):
            self.wake_soon(min(wait_s, 0.05))
            return "busy"
        if not cache.make_room(min(count * charge, cache.space.limit_bytes // 2), priority, count):
            # Generous reservations may be all that is in the way.
            manifest.outgrew_cache |= not self._runner.reserved_bytes.total()
            return "full" if manifest.warm else "ahead"
        self._runner.rate.spend(charge, time.monotonic())
        job.latency_s = self._origins.client(url).hedging["get"].typical_s
        return None

    def _priority(self, manifest: Manifest, position: int, text: str, size: int) -> Priority | None:
        job, space = manifest.job, self._cache.space
        has_free_space = space.fits(space.charge(text, size))
        others_bytes = sum(self._leads.values()) - self._leads[job]
        conditions = window.Conditions(
            space.limit_bytes, has_free_space, len(self.leases), job.latency_s, others_bytes
        )
        return window.priority_for(manifest, position, conditions)

    def _is_over_its_share(self, url: ObjectUrl, more_bytes: int) -> bool:
        """Of the memory and the room for fetches in flight. A bucket may always have one."""
        reserved_bytes, memory = self._runner.reserved_bytes, self._fetcher.memory
        if not (own_bytes := reserved_bytes[url[:2]]):
            return False
        memory_bytes = memory.least_background_bytes
        # More only as far as rounds have shown a use: the first width may be of whole blocks.
        if self._runner.requests[url[:2]] < self._origins.client(url).ramp.width:
            memory.widen_to(window.budget_for(reserved_bytes.total() + more_bytes))
            memory_bytes = memory.background_bytes
        budget = min(memory_bytes, self._cache.space.limit_bytes // 2)
        share = window.bucket_share(budget, reserved_bytes.total() - own_bytes)
        # A request that is not answered has filled no memory, so an equal part is safe to take.
        return own_bytes + more_bytes > max(share, budget // max(2, len(reserved_bytes)))

    def _spare_requests(self, url: ObjectUrl) -> int:
        own = self._runner.requests[url[:2]]
        width = self._origins.client(url).prefetch_width(len(self._leads))
        most = min(width, window.most_in_flight(self._cache.space.limit_bytes))
        others = self._runner.requests.total() - own
        return min(most, window.bucket_share(self._origins.most_prefetches, others)) - own

    def _note_in_flight(self) -> None:
        """Before a turn it shows what has ended, and after one what was started."""
        requests = self._runner.requests
        for bucket in self._busy_buckets.union(requests):
            self._origins.client(ObjectUrl(*bucket, "")).ramp.note(requests[bucket])
        self._busy_buckets = set(requests)

    def _entries(self, manifest: Manifest, position: int, most: int) -> list[Entry]:
        entries = manifest.pages.get(position, most)
        if not entries and not manifest.is_loading_page:
            manifest.is_loading_page = True
            self._tasks.spawn(self._load_page(manifest, position))
        return entries

    async def _load_page(self, manifest: Manifest, position: int) -> None:
        try:
            if manifest.live:
                await manifest.pages.load(position)
        except OSError as error:
            if manifest.live:
                # Without its entries it can fetch no more. Its reader is slower, and still served.
                self._cache.volume[manifest.pages.disk].note_error(error)
                manifest.cancel()
        finally:
            manifest.is_loading_page = False
            self.wake()


def _lead_bytes(job: Lease) -> int:
    """What a warm-up has fetched is no lead: it was asked for, whether it is read or not."""
    first = job.plans[0]
    return window.most_lead_bytes(job) if not first.warm or first.outgrew_cache else 0
