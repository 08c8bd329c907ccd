"""The service as the fronts see it. Each call that names an object checks access first."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import takewhile

from cacheproxy._daemon.access import Access, AllowedUrl, Use, whole_buckets
from cacheproxy._daemon.blocks import block_count, block_length
from cacheproxy._daemon.cache.blockstore import BlockStore
from cacheproxy._daemon.cache.index import file_of
from cacheproxy._daemon.cache.storage import Storage
from cacheproxy._daemon.clock import Clock
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.fetcher import Fetcher
from cacheproxy._daemon.fill.listings import BulkRevalidation, Listings
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.fill.versions import Versions
from cacheproxy._daemon.model import ListedObject, ListPage, ObjectInfo
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.client import Call, Open, T
from cacheproxy._daemon.origin.patterns import Cached, Pattern, read_pattern
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.policy.freshness import Freshness
from cacheproxy._daemon.policy.readahead import Runs
from cacheproxy._daemon.prefetch.autowarm import AutoWarm
from cacheproxy._daemon.prefetch.errands import Errands
from cacheproxy._daemon.prefetch.jobs import Jobs
from cacheproxy._daemon.prefetch.manifest import Lease
from cacheproxy._daemon.prefetch.runner import Runner
from cacheproxy._daemon.prefetch.scheduler import Scheduler
from cacheproxy._daemon.read.accounting import Accounting
from cacheproxy._daemon.read.direct import Direct
from cacheproxy._daemon.read.direct_blocks import DirectBlocks
from cacheproxy._daemon.read.reader import Reader
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._daemon.read.stream import Read
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.status import Usage
from cacheproxy._daemon.store.files import StoredFile
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._daemon.write.writer import Writer
from cacheproxy._protocol.errors import OriginTimeoutError
from cacheproxy._protocol.globs import is_glob
from cacheproxy._protocol.ranges import ByteRange
from cacheproxy._protocol.urls import ObjectUrl

_TICK_S = 1.0


class CacheService:
    def __init__(
        self,
        settings: ServiceSettings,
        counters: Counters,
        *,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.settings = settings
        self.counters = counters
        self.clock = Clock(clock).now
        self._access = Access(settings.allow, settings.allow_write)
        self.memory = MemoryBudget(settings.fill_memory_bytes)
        self._tasks = Tasks()
        self.origins = Origins(settings, counters, self._tasks)
        self.writes = Writer(self)

    async def start(self) -> None:
        """Raises ``StartupError``. The index goes on loading in the background."""
        freshness = Freshness(self.settings.ttl_s, whole_buckets(self.settings.immutable))
        self._storage = await Storage.open(self.settings, freshness, self.counters, self.clock)
        self.blocks_folder = self._storage.folder.blocks
        self._assemble(freshness)
        self._tasks.spawn(self._storage.load())
        self._tasks.keep_running(self.jobs.scheduler.run)
        # Apart, so that a disk which hangs holds up no job's expiry.
        self._tasks.keep_running(partial(_every_tick, self._tend_jobs))
        self._tasks.keep_running(partial(_every_tick, self._storage.keep_house))

    async def close(self) -> None:
        self.jobs.close()
        await self.writes.close()
        await self.workers.close()
        # Fills that are being written are as good as done.
        await self.cache.settle()
        await self._tasks.close()
        self._fills.close()
        await self._storage.close()
        await self.origins.close()

    def allow(self, url: ObjectUrl, use: Use = "read") -> AllowedUrl:
        """Raises ``AccessDeniedError``. For a front that must refuse before it does more."""
        return self._access.allow(url, use)

    def origin(self, store: str) -> Origin:
        """For the calls that a front hands to ``forward`` or to ``writes``."""
        return self.origins.by_store[store]

    async def forward(self, url: ObjectUrl, use: Use, call: Call[T]) -> T:
        """Ask what the cache cannot answer, with the usual retries, deadlines and counters."""
        op = "list" if use == "list" else "stat"
        return await self.origins.client(url).ask(self.allow(url, use), op, call)

    async def forward_download(self, url: ObjectUrl, call: Call[Open]) -> Open:
        """The same for a body. The caller takes it by ``forward_piece``, and closes it."""
        return await self.origins.client(url).download(self.allow(url), call)

    async def forward_piece(self, read: Callable[[], Awaitable[bytes]]) -> bytes:
        """Such a body is passed on as it is, and so cannot be resumed."""
        try:
            return await asyncio.wait_for(read(), self.settings.progress_timeout_s)
        except TimeoutError:
            raise OriginTimeoutError("the origin stopped sending the object: try again") from None

    async def stat(
        self, url: ObjectUrl, *, fresh: bool = False, complete: bool = False
    ) -> ObjectInfo:
        return await self._reader.stat(self.allow(url), fresh=fresh, complete=complete)

    async def open(
        self,
        url: ObjectUrl,
        byte_range: ByteRange | None = None,
        *,
        fresh: bool = False,
        job: str | None = None,
    ) -> Read:
        """The caller closes the result."""
        return await self._reader.open(url, byte_range, fresh=fresh, job=job)

    async def list_page(
        self,
        prefix: ObjectUrl,
        *,
        delimiter: str = "",
        token: str | None = None,
        start_after: str = "",
        limit: int = 1000,
    ) -> ListPage:
        return await self._listings.page(
            self.allow(prefix, "list"), delimiter, token, start_after, limit
        )

    async def learn_listed(
        self, prefix: ObjectUrl, objects: list[ListedObject], asked_at: float
    ) -> None:
        """Refresh or invalidate by a listing that was made elsewhere."""
        await self._listings.learn(self.allow(prefix, "list"), objects, asked_at)

    async def evict(self, url: ObjectUrl, *, may_glob: bool = True) -> tuple[int, int]:
        """Drop what is cached of a prefix or glob, and say how many objects and bytes that was."""
        literal = "/".join(takewhile(lambda name: not is_glob(name), url.key.split("/")))
        await self.recovery.load_under(str(url._replace(key=literal) if may_glob else url))
        # What has just been read may still be on its way to the disk, and counts too.
        await self.cache.settle()
        known = Cached([*self._versions.pending, *self.cache.objects], url)
        pattern = await read_pattern(url, known) if may_glob else Pattern(url)
        self._listings.forget(str(pattern.prefix))
        objects = size = 0
        async for text in known.matches(pattern):
            if (cached := self.cache.objects.get(text)) and cached.has_blocks:
                objects += 1
                size += sum(block.length for block in cached.blocks())
            self._versions.forget(text)
        await self.cache.settle()
        return objects, size

    async def settle(self) -> None:
        """Wait until the disk and the catalogue show what the index does."""
        await self.cache.settle()

    def forget(self, url: str) -> None:
        """The object may have changed: nothing known of it, or under way for it, holds."""
        self._listings.forget(url)
        self._versions.forget(url)

    def doubt(self, url: str) -> None:
        """Keep the object's bytes, and have its next reader ask the origin first."""
        self._listings.forget(url)
        self._versions.doubt(url)

    def adopt(
        self, url: str, info: ObjectInfo, files: Mapping[int, StoredFile], asked_at: float
    ) -> None:
        """Take the blocks of a version that was just written."""
        cache, known = self.cache, self.cache.objects.get(url)
        cached = self._versions.learn(url, info, asked_at)
        if cached is not known:
            # Another write may have overtaken this one, so the next reader asks first.
            self._versions.distrust(cached)
        for index, file in files.items():
            fits = index < block_count(info.size) and file.length == block_length(info.size, index)
            if fits and self._fills.is_missing(cached, index):
                cache.eviction.add(cache.add_block(cached, index, file), self.clock())
                cache.persistence.note_change(url)
            else:
                cache.volume.delete(file)

    def usage(self) -> Usage:
        space = self.cache.space
        return Usage(
            directory=str(self._storage.folder.path),
            device=self._storage.device,
            capacity_bytes=space.cap_bytes,
            used_bytes=space.used_bytes,
            objects=self.cache.stored_objects,
            blocks=self.cache.blocks,
            loading=self.recovery.is_loading,
            disk_healthy=self.cache.volume.is_healthy,
            fills=len(self._fills) + len(self._versions.pending),
            fill_memory_bytes=self.memory.used_bytes,
        )

    async def keep_house(self) -> None:
        """One tick's upkeep, now."""
        await self._tend_jobs()
        await self._storage.keep_house()

    def audit(self) -> list[str]:
        """What is amiss, for a service that has nothing to do."""
        cache, space = self.cache, self.cache.space
        blocks = [block for cached in cache.objects.values() for block in cached.blocks()]
        files = [*map(file_of, blocks), *cache.volume.undeleted]
        charged_bytes = sum(space.charge(file.url, file.length) for file in files)
        surplus = {
            "checks": len(self._versions.pending),
            "fills": len(self._fills),
            "bytes of memory": self.memory.used_bytes,
            "reserved bytes": space.reserved_bytes,
            "open files": cache.volume.open_files,
            "waiting readers": self.counters.blocked.waiting,
            "miscounted blocks": cache.blocks - len(blocks),
            "unranked blocks": len(blocks) - sum(1 for _ in cache.eviction.by_recency()),
        }
        if not self.recovery.is_loading and cache.volume.is_healthy:
            surplus["files outside the index"] = space.files - len(files)
            surplus["bytes outside the index"] = space.used_bytes - charged_bytes
        return [f"{count} {what}" for what, count in surplus.items() if count]

    def _assemble(self, freshness: Freshness) -> None:
        settings, counters, clock, tasks = self.settings, self.counters, self.clock, self._tasks
        origins, access, memory = self.origins, self._access, self.memory
        in_doubt = self.writes.in_doubt
        cache = self.cache = self._storage.cache
        recovery = self.recovery = self._storage.recovery
        versions = self._versions = Versions(cache, freshness, counters)
        fills = self._fills = Fetcher(cache, versions, origins, memory, tasks, counters, clock)
        listings = self._listings = Listings(
            origins, versions, recovery, freshness, clock, self.writes.in_doubt
        )
        bulk = BulkRevalidation(listings, access, tasks, clock)
        revalidator = self.revalidator = Revalidator(
            cache, recovery, versions, fills, bulk, origins, tasks, clock, in_doubt
        )
        leases: dict[str, Lease] = {}
        runner = Runner(cache, revalidator, fills, origins, tasks, clock)
        errands = Errands(runner, cache, recovery, versions, fills, origins, tasks, clock, in_doubt)
        self.workers = errands.workers
        with_tls = [s for s, url in self._storage.endpoints.items() if url.startswith("https:")]
        scheduler = Scheduler(
            leases,
            runner,
            errands,
            cache,
            access,
            origins,
            memory,
            tasks,
            counters,
            clock,
            with_tls,
        )
        jobs = self.jobs = Jobs(settings, leases, scheduler, cache, clock)
        versions.on_change = jobs.note_change
        self._storage.on_admitting = scheduler.wake
        auto_warm = AutoWarm(settings.auto_warm, jobs, listings, cache, access, tasks, clock)
        self.accounting = Accounting(cache, jobs, counters, clock)
        sources = Sources(cache, fills, self.accounting, Runs(), BlockStore(cache, clock))
        self._reader = Reader(sources, revalidator, access, origins, auto_warm)
        self.read_now = self._reader.now
        self.read_many_now = self._reader.many_now
        self.bring_in = self._reader.bring_in
        self.direct = Direct(sources, self._reader, versions)
        self.direct_blocks = DirectBlocks(sources, revalidator)

    async def _tend_jobs(self) -> None:
        self.jobs.expire()
        self.writes.keep_house()
        self.workers.keep_house()
        self.jobs.scheduler.wake()


async def _every_tick(upkeep: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(_TICK_S)
        await upkeep()
