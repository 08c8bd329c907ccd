"""Decides which entry of which job is fetched next. The job with the fewest requests goes first."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from cacheproxy._daemon.access import Access
from cacheproxy._daemon.blocks import block_length
from cacheproxy._daemon.cache.index import CacheIndex, Reservation
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.model import Entry, url_of
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.policy import window
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.policy.timing import ByteRate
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
# Entries that are cached need so little that a step takes several.
_CACHED_A_STEP = 32
_INDEXED_A_TURN = 256
# How far past the reader entries are findable. Each takes 16 bytes.
_HORIZON = 2_000_000
# Reads come by the thousand, and one look serves them all.
_READS_GATHER_S = 0.01


@dataclass(eq=False)
class Scheduler:
    runner: Runner
    _cache: CacheIndex
    _access: Access
    _origins: Origins
    _memory: MemoryBudget
    _tasks: Tasks
    _counters: Counters
    _clock: Callable[[], float]
    _stores_with_tls: list[str]

    def __post_init__(self) -> None:
        # By name. Only ``Jobs`` adds and removes them.
        self.leases: dict[str, Lease] = {}
        # Called after each turn.
        self.on_turn: Callable[[], None] = lambda: None
        self._has_work = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._reads_seen = 0
        self._short_turns = 0
        self._lag_s = 0.0
        # Each job's lead and their sum, and each bucket's width, as found in this turn.
        self._leads: dict[Lease, int] = {}
        self._lead_bytes = 0
        self._most_in_flight: dict[tuple[str, str], int] = {}
        bytes_per_s = self._origins.settings.prefetch_bytes_per_s
        self._rate = None if bytes_per_s is None else ByteRate(bytes_per_s, time.monotonic())
        self.runner.on_end = self._note_end
        self._cache.on_loss = self.wake

    def wake(self) -> None:
        self._has_work.set()

    def note_progress(self) -> None:
        """A job's reader has moved on."""
        self._wake_in(_READS_GATHER_S)

    def _wake_in(self, delay_s: float) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._ring)

    async def run(self) -> None:
        try:
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                if self._turn():
                    self._has_work.set()
                self.on_turn()
                yielded_at = time.monotonic()
                await asyncio.sleep(0)
                self._lag_s = time.monotonic() - yielded_at
        finally:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    def index(self, manifest: Manifest) -> bool:
        """Make some more entries findable, and rank what is cached by them. False if none."""
        plan = manifest.plan
        stop = min(plan.cursor.total, plan.cursor.floor + _HORIZON, plan.indexed + _INDEXED_A_TURN)
        start = plan.indexed
        entries = self._entries(manifest, start, stop - start) if plan.live and start < stop else []
        plan.index(entries)
        known = [self._cache.get(url_of(entry)) for entry in entries]
        uses = zip(range(start, stop), entries, known, strict=False)
        if any(known):
            self.runner.claim(manifest, [(at, entry, c) for at, entry, c in uses if c is not None])
        return bool(entries)

    def _ring(self) -> None:
        self._timer = None
        self._has_work.set()

    def _note_end(self, unforeseen_bytes: int) -> None:
        if self._rate is not None:
            self._rate.spend(unforeseen_bytes, time.monotonic())
        self._has_work.set()

    def _turn(self) -> bool:
        """True if there is more to do at once."""
        manifests = [m for lease in self.leases.values() for m in lease.manifests]
        for manifest in manifests:
            manifest.retry_failures(lambda url: self._origins.client(url).served_at)
        self._most_in_flight.clear()
        is_indexing = any(map(self.index, manifests))
        is_tidying = self._cache.eviction.tidy(self._clock(), _STEPS_A_TURN)
        leases = [lease for lease in self.leases.values() if lease.manifests]
        self._leads, self._lead_bytes = {}, 0
        for lease in leases:
            self._note_lead(lease)
        for _ in range(self._steps()):
            while leases and not self._advance(lease := min(leases, key=attrgetter("in_flight"))):
                leases.remove(lease)
            if len(self._leads) > 1:
                self._note_lead(lease)
        return bool(leases) or is_indexing or is_tidying

    def _steps(self) -> int:
        # Of any object, so that a reader with no manifest is not kept waiting either.
        total = sum(self._counters.reads.values())
        reads, self._reads_seen = total - self._reads_seen, total
        if reads:
            self._short_turns = _SHORT_TURNS if reads <= _MOST_SINGLE_READS else 0
        if not (self._short_turns and self.runner.load.reserved_bytes):
            return _STEPS_A_TURN
        self._short_turns -= 1
        return _STEPS_A_SHORT_TURN

    def _advance(self, lease: Lease) -> bool:
        """Take one step in the job's earliest manifest that has one to take."""
        obstacle: Step = "finished"
        for manifest in lease.manifests:
            # A warm-up does not wait for the reader of an earlier manifest.
            if obstacle == "finished" or (obstacle == "ahead" and manifest.plan.warm):
                obstacle = self._step(lease, manifest)
            manifest.held_up = obstacle if obstacle in ("ahead", "full") else None
            if obstacle == "moved":
                return True
        return False

    def _step(self, lease: Lease, manifest: Manifest) -> Step:
        plan = manifest.plan
        if not plan.live:
            return "finished"
        if manifest.large:
            return self._next_block(manifest.large[min(manifest.large)])
        position = manifest.next_due()
        if position is None:
            return "finished"
        entries = self._entries(manifest, position, 1) if position < plan.indexed else []
        if not entries:
            return "ahead" if position >= plan.cursor.floor + _HORIZON else "busy"
        return self._next_entry(lease, manifest, position, entries[0])

    def _next_entry(self, lease: Lease, manifest: Manifest, position: int, entry: Entry) -> Step:
        job, cursor = lease.job, manifest.plan.cursor
        text = url_of(entry)
        likely_bytes = window.room_to_reserve_bytes(job)
        priority = window.priority_for(
            manifest.plan, position, self._conditions(lease, text, likely_bytes)
        )
        if priority is None:
            return "full" if manifest.plan.warm else "ahead"
        if text in self._cache and self._pass_cached(manifest, position):
            return "moved"
        try:
            url = self._access.allow(parse_url(text))
        except CacheProxyError as error:
            cursor.schedule(position)
            manifest.note_failure(position, Failure(text, error.code, str(error)), None)
            return "moved"
        most_probes = window.most_probes(job, self._cache.space.limit_bytes)
        if self._spare_requests(url) <= 0 or (most_probes and lease.probes >= most_probes):
            return "busy"
        is_fetch = not self.runner.has_first_block(entry)
        if is_fetch and window.is_in_no_hurry(manifest.plan, lease.in_flight, lease.latency_s):
            return "busy"
        prefetch = Prefetch(lease, manifest, position, entry, url)
        reservation = Reservation(priority, ahead=True)
        if is_fetch:
            run = self._for_workers(prefetch, likely_bytes)
            step = self._find_room(prefetch, priority, likely_bytes, len(run) or 1)
            if step != "moved":
                return step
            space = self._cache.space
            fits = run and space.fits(len(run) * space.charge(text, likely_bytes), len(run))
            if fits and self.runner.start_in_workers(prefetch, run, priority, likely_bytes):
                cursor.schedule(position, len(run))
                return step
            reservation = self._cache.reserve(priority, text, likely_bytes)
        cursor.schedule(position)
        self.runner.start_entry(prefetch, reservation)
        return "moved"

    def _for_workers(self, first: Prefetch, size: int) -> list[Entry]:
        """The entries from ``first`` on that fill workers should take in one step."""
        plan, position = first.manifest.plan, first.position
        # Without a size to go by, the reservation is a guess that a worker could not keep to. Of
        # a large object, workers take the blocks that follow the first.
        if not plan.job.sized or plan.job.likely_bytes > BLOCK_BYTES:
            return []
        if not self.runner.workers.can_take_orders():
            return []
        settings, space = self._origins.settings, self._cache.space
        is_rationed = self._rate is not None or settings.prefetch_job_bytes is not None
        most = 1 if is_rationed else window.longest_run(size, space.limit_bytes, space.files)
        most = min(most, self._spare_requests(first.url), plan.indexed - position)
        entries = first.manifest.pages.get(position, plan.cursor.count_new(position, most))
        run = entries[: self.runner.count_unknown(entries, first.url)]
        return run if self._access.may_read_all(map(url_of, run)) else run[:1]

    def _pass_cached(self, manifest: Manifest, first: int) -> bool:
        """Settle entries from ``first`` on while they are cached and fresh. False if none is."""
        cursor = manifest.plan.cursor
        most = cursor.count_new(first, min(_CACHED_A_STEP, manifest.plan.indexed - first))
        entries = manifest.pages.get(first, most)
        if not self._access.may_read_all(map(url_of, entries)):
            entries = entries[:1] if self._access.may_read(url_of(entries[0])) else []
        count = self.runner.pass_cached(manifest, first, entries)
        cursor.schedule(first, count)
        return count > 0

    def _next_block(self, prefetch: Prefetch) -> Step:
        plan, cached = prefetch.manifest.plan, prefetch.cached
        assert cached is not None
        if plan.cursor.is_passed(prefetch.position) or not self._cache.is_current(cached):
            prefetch.rest = range(0)
        while prefetch.rest and cached.block(prefetch.rest[0]) is not None:
            prefetch.rest = prefetch.rest[1:]
        if prefetch.rest:
            index = prefetch.rest[0]
            length = block_length(cached.size, index)
            conditions = self._conditions(prefetch.lease, cached.url, length)
            priority = window.priority_for(plan, prefetch.position, conditions)
            if priority is None:
                return "full" if plan.warm else "ahead"
            if self._spare_requests(prefetch.url) <= 0:
                return "busy"
            reservation = Reservation(priority, ahead=True)
            if self.runner.is_missing(prefetch, index):
                step = self._find_room(prefetch, priority, length)
                if step != "moved":
                    return step
                reservation = self._cache.reserve(priority, cached.url, length)
            prefetch.rest = prefetch.rest[1:]
            self.runner.start_block(prefetch, index, reservation)
        self.runner.conclude(prefetch)
        return "moved"

    def _find_room(self, prefetch: Prefetch, priority: Priority, size: int, count: int = 1) -> Step:
        """Find room and allowance for fetches of about ``size`` bytes each."""
        lease, manifest, url = prefetch.lease, prefetch.manifest, prefetch.url
        cache, job = self._cache, lease.job
        if cache.volume.is_stalled:
            return "full"
        if not cache.admitting.is_set() or not cache.volume.takes_writes:
            return "busy"
        charge = cache.space.charge(str(url), size)
        if self._is_over_its_share(url, count * charge):
            return "busy"
        most_bytes = self._origins.settings.prefetch_job_bytes
        if most_bytes is not None and job.fetched_bytes + lease.in_flight_bytes >= most_bytes:
            return "full"
        if self._rate is not None and (wait_s := self._rate.wait_s(time.monotonic())):
            self._wake_in(min(wait_s, 0.05))
            return "busy"
        if not cache.make_room(min(count * charge, cache.space.limit_bytes // 2), priority, count):
            # Generous reservations may be all that is in the way.
            manifest.plan.outgrew_cache |= not self.runner.load.reserved_bytes
            return "full" if manifest.plan.warm else "ahead"
        if self._rate is not None:
            self._rate.spend(charge, time.monotonic())
        lease.latency_s = self._origins.client(url).hedging["get"].typical_s
        return "moved"

    def _conditions(self, lease: Lease, text: str, size: int) -> window.Conditions:
        space = self._cache.space
        has_free_space = space.fits(space.charge(text, size))
        others_bytes = self._lead_bytes - self._leads.get(lease, 0)
        return window.Conditions(
            space.limit_bytes, has_free_space, len(self.leases), lease.latency_s, others_bytes
        )

    def _note_lead(self, lease: Lease) -> None:
        """What a warm-up has fetched is no lead: it was asked for, whether it is read or not."""
        job = lease.job
        is_paced = any(not plan.warm or plan.outgrew_cache for plan in job.plans[:1])
        lead_bytes = window.most_lead_bytes(job) if is_paced else 0
        self._lead_bytes += lead_bytes - self._leads.get(lease, 0)
        self._leads[lease] = lead_bytes

    def _is_over_its_share(self, url: ObjectUrl, more_bytes: int) -> bool:
        """Of the memory and the room for fetches in flight. A bucket may always have one."""
        runner = self.runner
        if not (own_bytes := runner.load_of(url).reserved_bytes):
            return False
        budget = min(self._memory.background_bytes, self._cache.space.limit_bytes // 2)
        share = window.bucket_share(budget, runner.load.reserved_bytes - own_bytes)
        # A request that is not answered has filled no memory, so an equal part is safe to take.
        return own_bytes + more_bytes > max(share, budget // max(2, len(runner.loads)))

    def _spare_requests(self, url: ObjectUrl) -> int:
        own = self.runner.load_of(url).requests
        if (most := self._most_in_flight.get(url[:2])) is None:
            most = self._most_in_flight[url[:2]] = self._width(url, own)
        others = self.runner.load.requests - own
        return min(most, window.bucket_share(self._origins.most_prefetches, others)) - own

    def _width(self, url: ObjectUrl, in_flight: int) -> int:
        bucket = self._origins.client(url)
        answers = bucket.concurrency.total_answers
        limit = min(bucket.concurrency.limit, window.most_in_flight(self._cache.space.limit_bytes))
        if url.store not in self._stores_with_tls:
            return limit
        now, lag_s = time.monotonic(), self._lag_s
        width = bucket.ramp.width(in_flight=in_flight, answers=answers, now=now, lag_s=lag_s)
        return min(limit, width)

    def _entries(self, manifest: Manifest, position: int, most: int) -> list[Entry]:
        entries = manifest.pages.get(position, most)
        if not entries and not manifest.is_loading_page:
            manifest.is_loading_page = True
            self._tasks.spawn(self._load_page(manifest, position))
        return entries

    async def _load_page(self, manifest: Manifest, position: int) -> None:
        try:
            if manifest.plan.live:
                await manifest.pages.load(position)
        except OSError as error:
            if manifest.plan.live:
                # Without its entries it can fetch no more. Its reader is slower, and still served.
                self._cache.volume.note_error(error)
                manifest.is_cancelled = True
                manifest.plan.job.retire(manifest.plan)
        finally:
            manifest.is_loading_page = False
            self.wake()
