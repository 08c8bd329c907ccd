"""All that the fronts see of the daemon. Each call that names an object checks access first."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf

from cacheproxy._daemon.access import Access, AllowedUrl, Use, whole_buckets
from cacheproxy._daemon.cache.blockstore import BlockStore
from cacheproxy._daemon.cache.storage import Storage
from cacheproxy._daemon.clock import Clock
from cacheproxy._daemon.contents import Contents
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.fetcher import Fetcher
from cacheproxy._daemon.fill.finder import Finder
from cacheproxy._daemon.fill.listings import BulkRevalidation, Listings
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.model import ListedObject, ListPage, ListQuery
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.client import Call, T
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.peers.cluster import Cluster, Membership
from cacheproxy._daemon.policy.copies import Copies
from cacheproxy._daemon.policy.freshness import Freshness
from cacheproxy._daemon.policy.readahead import Runs
from cacheproxy._daemon.prefetch.autowarm import AutoWarm
from cacheproxy._daemon.prefetch.jobs import Jobs
from cacheproxy._daemon.prefetch.rounds import Rounds
from cacheproxy._daemon.prefetch.runner import Runner
from cacheproxy._daemon.prefetch.scheduler import Scheduler
from cacheproxy._daemon.prefetch.sharing import Sharing
from cacheproxy._daemon.read.accounting import Accounting
from cacheproxy._daemon.read.direct import Direct
from cacheproxy._daemon.read.loans import Loans
from cacheproxy._daemon.read.paths import Paths
from cacheproxy._daemon.read.peers import PeerReader
from cacheproxy._daemon.read.reader import Reader
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.status import Usage
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._daemon.write.objects import ObjectWriter
from cacheproxy._daemon.write.writer import Writer
from cacheproxy._protocol.errors import OriginTimeoutError
from cacheproxy._protocol.urls import STORES, ObjectUrl, bucket_of, parse_prefix

_TICK_S = 1.0
_SHARING_TICK_S = 0.1


class CacheService:
    def __init__(
        self,
        settings: ServiceSettings,
        clock: Callable[[], float] | None,
        membership: Membership | None = None,
    ) -> None:
        self.settings = settings
        self.cluster: Cluster | None = None
        self._membership = membership
        self.counters = Counters()
        self.clock = Clock(clock).now
        self._access = Access(settings.allow, settings.allow_write)
        self.memory = MemoryBudget(settings.fill_memory_bytes, settings.most_fill_memory_bytes)
        self._tasks = Tasks()
        self.origins = Origins(settings, self.counters, self._tasks)

    async def start(self) -> None:
        """Raises ``StartupError``. The index goes on loading in the background."""
        freshness = Freshness(self.settings.ttl_s, whole_buckets(self.settings.immutable))
        self._freshness = freshness
        self._storage = await asyncio.to_thread(Storage, self.settings, self.counters, self.clock)
        await self._storage.open()
        self.blocks_folders = [disk.folder.blocks for disk in self._storage.disks]
        if self._membership is not None:
            parts = (self._storage.endpoints, freshness, self.counters.peers, self.clock)
            self.cluster = await asyncio.to_thread(Cluster, self._membership, *parts)
        self._assemble(freshness)
        self.paths.loans.remove_stale_links()
        self._storage.load()
        self._tasks.keep_running(self.jobs.scheduler.run)
        # Apart, so that a disk which hangs holds up no job's expiry.
        self._tasks.keep_running(self._tend_jobs, _TICK_S)
        self._tasks.keep_running(self._storage.keep_house, _TICK_S)

    def join_cluster(self) -> None:
        """After ``start``. Raises ``StartupError``."""
        if self.cluster is not None:
            self.cluster.start()
            sharing = Sharing(self.cluster, self.jobs.scheduler.leases, self.clock)
            self._tasks.keep_running(sharing.tell_owners, _SHARING_TICK_S)
            self._tasks.keep_running(self.rounds.keep_house, _SHARING_TICK_S)

    async def close(self) -> None:
        self.jobs.close()
        await self.paths.loans.close()
        await self.writes.close()
        self._revalidator.end_doubts(inf)
        await self.workers.close()
        # Fills that are being written are as good as done.
        await self.cache.settle()
        await self._tasks.close()
        if self.cluster is not None:
            await self.cluster.close()
        self._fetcher.close()
        await self._storage.close()
        await self.origins.close()

    def reconfigure(self, settings: ServiceSettings) -> None:
        """Only ``unused_buckets`` may have another endpoint. Answers under way are finished."""
        self.settings.update(settings)
        self._access.set_rules(settings.allow, settings.allow_write)
        self._freshness.set_rules(settings.ttl_s, whole_buckets(settings.immutable))
        self._auto_warm.prefixes = whole_buckets(settings.auto_warm)
        for store in STORES:
            self._listings.forget(f"{store}://")
        for part in (self.origins, self._storage, self.workers, self._runner):
            part.reconfigure()
        self.jobs.scheduler.wake()

    async def unused_buckets(self, buckets: set[str]) -> set[str]:
        """Those of which nothing is cached, was served or is asked, until the caller awaits."""
        uncached = []
        for url in map(parse_prefix, buckets):
            await self.recovery.load_under(str(url))
            if not await self.cache.has_any_under(str(url)):
                uncached.append(url)
        # Whatever was cached during those awaits shows here.
        return {
            bucket_of(url)
            for url in uncached
            if not self.origins.has_served(url)
            and not any(text.startswith(str(url)) for text in self._revalidator.pending)
        }

    def allow(self, url: ObjectUrl, use: Use = "read") -> AllowedUrl:
        """Raises ``AccessDeniedError``. For a front that must refuse before it does more."""
        return self._access.allow(url, use)

    def origin(self, url: ObjectUrl) -> Origin:
        """For the calls that a front hands to ``forward`` or to ``writes``."""
        return self.origins.origin(url)

    def allow_copy(self, source: ObjectUrl, target: ObjectUrl) -> None:
        """Raises unless the source may be read, and the target's origin is the source's too."""
        self.origins.check_copy(self.allow(source), target)

    async def forward(self, url: ObjectUrl, use: Use, call: Call[T]) -> T:
        """Ask what the cache cannot answer, with the usual retries, deadlines and counters."""
        allowed, op = self.allow(url, use), "list" if use == "list" else "stat"
        return await self.origins.client(allowed).ask(allowed, op, call)

    async def forward_download(self, url: ObjectUrl, call: Call[T]) -> T:
        """The same for a body. The caller takes it by ``forward_piece``, and closes it."""
        allowed = self.allow(url)
        return await self.origins.client(allowed).ask(allowed, "get", call)

    async def forward_piece(self, read: Callable[[], Awaitable[bytes]]) -> bytes:
        """Such a body is passed on as it is, and so cannot be resumed."""
        try:
            return await asyncio.wait_for(read(), self.settings.progress_timeout_s)
        except TimeoutError:
            raise OriginTimeoutError("the origin stopped sending the object: try again") from None

    async def list_page(self, query: ListQuery) -> ListPage:
        return await self._listings.page(self.allow(query.prefix, "list"), query)

    async def learn_listed(
        self, prefix: ObjectUrl, objects: list[ListedObject], asked_at: float
    ) -> None:
        """Refresh or invalidate by a listing that was made elsewhere."""
        await self._listings.learn(allowed := self.allow(prefix, "list"), objects, asked_at)
        self._listings.note_shown(allowed, objects)

    def usage(self) -> Usage:
        space, disks = self.cache.space, [disk.usage() for disk in self._storage.disks]
        return Usage(
            directory=disks[0].directory,
            device=disks[0].device,
            capacity_bytes=space.cap_bytes,
            used_bytes=space.used_bytes,
            objects=self.cache.stored_objects,
            blocks=self.cache.blocks,
            pins=len(self._storage.pins),
            pinned_bytes=self.cache.eviction.pinned_bytes,
            held_paths=len(self.paths.loans.by_file),
            loading=self.recovery.is_loading,
            disk_healthy=all(disk.state == "ok" for disk in disks),
            disks=disks,
            fills=len(self._fetcher) + len(self._revalidator.pending),
            fill_memory_bytes=self.memory.used_bytes,
        )

    def _assemble(self, freshness: Freshness) -> None:
        settings, counters, clock, tasks = self.settings, self.counters, self.clock, self._tasks
        origins, access, memory = self.origins, self._access, self.memory
        cache = self.cache = self._storage.cache
        recovery = self.recovery = self._storage.recovery

        revalidator = self._revalidator = Revalidator(cache, freshness, counters)
        listings = self._listings = Listings(origins, revalidator, recovery, freshness, clock)
        bulk = BulkRevalidation(listings, access, tasks, clock)
        fetcher = self._fetcher = Fetcher(cache, revalidator, origins, memory, tasks, counters)
        finder = Finder(cache, recovery, revalidator, fetcher, bulk, origins, tasks, clock)
        self.workers = fetcher.workers

        runner = self._runner = Runner(cache, revalidator, finder, fetcher, tasks, clock)
        scheduler = Scheduler(runner, cache, access, fetcher, bulk, tasks, counters, clock)
        jobs = self.jobs = Jobs(settings, scheduler, cache, clock)
        revalidator.on_change = jobs.note_change
        self._storage.on_admitting = scheduler.wake
        auto_warm = self._auto_warm = AutoWarm(
            whole_buckets(settings.auto_warm), jobs, listings, cache, access, tasks, clock
        )

        accounting, store = Accounting(cache, scheduler, counters, clock), BlockStore(cache, clock)
        sources = (cache, revalidator, fetcher, accounting, Runs(), store)
        reader = Reader(*sources, finder, access, auto_warm)
        self.read_now, self.read_many_now = reader.now, reader.many_now
        self.stat, self.open, self.bring_in = reader.stat, reader.open, reader.bring_in
        self.direct = Direct(*sources, reader, access)
        loans = Loans(cache, tasks, clock, lambda: settings.job_idle_s)
        self.paths = Paths(*sources, reader, loans, tasks)
        self.contents = Contents(
            settings, self._storage, access, revalidator, listings, reader, jobs, self.list_page
        )

        if (cluster := self.cluster) is not None:
            fetcher.cluster = listings.cluster = cluster
            revalidator.on_news = cluster.note_news
            cache.eviction.copies = Copies(cluster.owns)
            self.rounds = Rounds(jobs, clock)
            # With counters of its own, which nobody shows.
            for_peers = Accounting(cache, scheduler, Counters(), clock)
            sources = (cache, revalidator, fetcher, for_peers, Runs(), store)
            self.peer_reader = PeerReader(*sources, finder, access)

        self.writes = Writer(origins, access, counters, cache, memory, revalidator, listings, clock)
        self.object_writes = ObjectWriter(self.writes, self.stat)

    async def _tend_jobs(self) -> None:
        self.jobs.expire()
        self.paths.loans.expire()
        self.writes.keep_house()
        self.object_writes.expire()
        self._revalidator.end_doubts(self.clock())
        self.workers.keep_house()
        self.jobs.scheduler.wake()
