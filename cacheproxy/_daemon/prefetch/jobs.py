"""Jobs and manifests: posting, extending, following and ending them. A job is a lease."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cacheproxy._daemon.blocks import CachedObject
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.recovery import drop_vanished
from cacheproxy._daemon.model import Entry, url_of
from cacheproxy._daemon.policy.eviction import DESERTED_AFTER_S, Priority
from cacheproxy._daemon.prefetch.manifest import Lease, Manifest
from cacheproxy._daemon.prefetch.scheduler import Scheduler
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.status import JobStatus, ManifestStatus
from cacheproxy._daemon.store.pages import Pages
from cacheproxy._protocol.errors import ConflictError, LimitExceededError, ManifestNotFoundError
from cacheproxy._protocol.limits import MAX_JOBS, MAX_MANIFESTS_PER_JOB, MAX_PENDING_ENTRIES
from cacheproxy._protocol.urls import shown

log = logging.getLogger(__name__)

Entries = AsyncIterable[list[Entry]]

_PAGE_ENTRIES = 1024
# So much is findable before a post is answered, since its reader starts at once.
_INDEXED_AT_ONCE = 65_536
_PAST_MANIFESTS = 64
_GIVES_WAY_S = 5.0


@dataclass(eq=False)
class Jobs:
    _settings: ServiceSettings
    scheduler: Scheduler
    _cache: CacheIndex
    _clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._leases = self.scheduler.leases
        self._manifests: dict[str, Manifest] = {}

    def open(
        self, name: str, began_at: float, *, is_nameless: bool = False, speculative: bool = False
    ) -> Lease:
        if len(self._leases) >= MAX_JOBS:
            self._close_an_idle_job(self._clock())
        lease = Lease(name, began_at, is_nameless=is_nameless, speculative=speculative)
        self._cache.eviction.open_job(lease)
        return lease

    async def post(
        self,
        entries: Entries,
        *,
        job: str | None,
        manifest_id: str | None = None,
        warm: bool,
        speculative: bool = False,
    ) -> ManifestStatus:
        manifest_id = manifest_id or secrets.token_hex(12)
        known = self._manifests.get(manifest_id)
        name = known.job.name if known else job or f"manifest-{manifest_id}"
        if (lease := self._leases.get(name)) is None:
            lease = self.open(name, self._clock(), is_nameless=job is None, speculative=speculative)
        async with lease.posting:
            if manifest_id in self._manifests:
                return self.status(manifest_id)
            if self._leases.get(name) is not lease:
                raise ConflictError(f"the job {shown(name)} was closed meanwhile: post again")
            manifest = self._add_manifest(lease, manifest_id, warm)
            try:
                await self._append(manifest, entries, 0)
            except LimitExceededError:
                self.cancel(manifest_id)
                raise
        return manifest.status()

    async def extend(self, manifest_id: str, entries: Entries, *, at: int | None) -> ManifestStatus:
        manifest = self._find(manifest_id)
        async with manifest.job.posting:
            self._find(manifest_id)
            if manifest.is_cancelled:
                return manifest.status()  # Its pages were lost, and its reader goes on without.
            total = manifest.cursor.total
            if at is not None and at > total:
                raise ConflictError(
                    f"the manifest has {total} entries, so a part at {at} would leave a gap: "
                    "send the parts in order"
                )
            await self._append(manifest, entries, 0 if at is None else total - at)
        return manifest.status()

    def status(self, manifest_id: str) -> ManifestStatus:
        return self._find(manifest_id).status()

    async def wait(self, manifest_id: str, timeout_s: float) -> ManifestStatus:
        """The status, once the manifest is no longer running or the time is up."""
        manifest = self._find(manifest_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while manifest.state == "running":
                    await self.scheduler.turned.wait()
        return manifest.status()

    def warm(self, manifest_id: str) -> ManifestStatus:
        manifest = self._find(manifest_id)
        manifest.warm, manifest.held_up = True, None
        self.scheduler.wake()
        return manifest.status()

    def cancel(self, manifest_id: str) -> ManifestStatus:
        manifest = self._find(manifest_id)
        self._remove(manifest)
        if manifest.job.is_nameless and not manifest.job.plans:
            self.close_job(manifest.job.name)
        return manifest.status()

    @contextmanager
    def holding(self, name: str, has_left: Callable[[], bool]) -> Iterator[asyncio.Event]:
        """Around a connection that lasts as long as the job's client. Gives the job's end."""
        if (lease := self._leases.get(name)) is None:
            raise ManifestNotFoundError(f"there is no job {shown(name)}: post its manifest first")
        lease.holds += 1
        lease.is_orphaned = False
        try:
            yield lease.ended
        finally:
            lease.holds -= 1
            if not lease.holds and not lease.ended.is_set() and has_left():
                self._give_up(lease)

    def close_job(self, name: str) -> None:
        if (lease := self._leases.get(name)) is not None:
            for manifest in [*lease.plans, *lease.past]:
                self._remove(manifest)
            self._cache.eviction.close_job(lease)
            lease.ended.set()
            self.scheduler.wake()

    def close(self) -> None:
        for name in list(self._leases):
            self.close_job(name)

    def statuses(self) -> list[JobStatus]:
        now, share_bytes = self._clock(), self._cache.space.limit_bytes // (len(self._leases) or 1)
        return [lease.status(now, share_bytes) for lease in self._leases.values()]

    def expire(self) -> None:
        now = self._clock()
        for name, lease in list(self._leases.items()):
            lease.judge_desertion(now)
            idle_s = lease.idle_s(now)
            if idle_s > self._settings.job_idle_s or (
                lease.is_orphaned and idle_s > DESERTED_AFTER_S and not lease.is_running
            ):
                log.info("the job %s has expired", shown(name))
                self.close_job(name)

    def expects(self, url: str) -> bool:
        """Whether a client's manifest names the object."""
        jobs = [job for job in self._leases.values() if not (job.speculative or job.is_for_peers)]
        return any(manifest.names(url) for job in jobs for manifest in job.plans)

    def note_change(self, cached: CachedObject) -> None:
        """Report it to each job that has seen the version that is now gone."""
        for name, lease in self._leases.items():
            if cached.checked_at >= lease.began_at and not lease.speculative:
                naming = [m for m in lease.plans if m.names(cached.url)]
                if naming:
                    naming[0].note_change(cached.url)
                    log.warning("%s changed during the job %s", shown(cached.url), shown(name))

    def _give_up(self, lease: Lease) -> None:
        if lease.is_running and not lease.read_bytes and all(m.warm for m in lease.plans):
            # A program may start a warm-up and exit.
            lease.is_orphaned = lease.is_deserted = True
        else:
            log.info("the job %s has ended with its client", shown(lease.name))
            self.close_job(lease.name)

    def _close_an_idle_job(self, now: float) -> None:
        """One that has all that it needs goes first, then one that no client holds."""
        idle = [lease for lease in self._leases.values() if lease.idle_s(now)]
        finished = [lease for lease in idle if all(m.state == "done" for m in lease.plans)]
        silent = [lease for lease in idle if not lease.holds and lease.idle_s(now) > _GIVES_WAY_S]
        if not (spare := finished or silent):
            raise LimitExceededError(f"the daemon has {MAX_JOBS} live jobs: close or cancel some")
        self.close_job(max(spare, key=lambda lease: lease.idle_s(now)).name)

    def _find(self, manifest_id: str) -> Manifest:
        """Asking after a manifest renews its job's lease."""
        manifest = self._manifests.get(manifest_id)
        if manifest is None:
            raise ManifestNotFoundError(
                f"there is no manifest {shown(manifest_id)}: it was cancelled, has expired, or "
                "was posted before the daemon's last start. Post it again"
            )
        manifest.job.renewed_at = self._clock()
        return manifest

    def _add_manifest(self, lease: Lease, manifest_id: str, warm: bool) -> Manifest:
        if len(lease.plans) >= MAX_MANIFESTS_PER_JOB:
            raise LimitExceededError(
                f"a job has at most {MAX_MANIFESTS_PER_JOB} unread manifests: extend one, or "
                "cancel those that will not be read"
            )
        cache = self._cache
        volume = cache.volume.choose(0) or cache.volume[0]
        folder = self._settings.cache_dirs[volume.number]
        pages = Pages(folder, volume, lambda size: cache.make_room(size, Priority()))
        while len(lease.past) > _PAST_MANIFESTS:
            del self._manifests[lease.past.pop(0).counts.id]
        manifest = self._manifests[manifest_id] = Manifest(manifest_id, lease, pages, warm=warm)
        lease.active_at = self._clock()
        return manifest

    async def _append(self, manifest: Manifest, entries: Entries, known: int) -> None:
        """Add entries, but for the first ``known``, which are a repeat."""
        manifest.is_growing = True
        try:
            async for run in entries:
                new, known = run[known:], max(0, known - len(run))
                for start in range(0, len(new), _PAGE_ENTRIES):
                    if manifest.is_cancelled:
                        return
                    await self._append_page(manifest, new[start : start + _PAGE_ENTRIES])
                    await asyncio.sleep(0)
            soon = min(manifest.cursor.total, manifest.cursor.floor + _INDEXED_AT_ONCE)
            while manifest.indexed < soon and self.scheduler.index(manifest):
                await asyncio.sleep(0)
        finally:
            manifest.is_growing, manifest.held_up = False, None
            manifest.job.renewed_at = self._clock()
            self.scheduler.wake()

    async def _append_page(self, manifest: Manifest, page: list[Entry]) -> None:
        if manifest.warm:
            await drop_vanished(self._cache, map(url_of, page))
        job, end = manifest.job, manifest.offset + manifest.cursor.total
        if not manifest.live or end != job.end or job.plans[-1] is not manifest:
            raise ConflictError(
                "only a job's latest manifest can be extended: post the entries as a new one"
            )
        pending = sum(other.end - other.floor for other in self._leases.values())
        if pending + len(page) > MAX_PENDING_ENTRIES:
            raise LimitExceededError(
                f"all manifests together hold at most {MAX_PENDING_ENTRIES:,} unread entries: "
                "extend the manifest as it is read"
            )
        await manifest.pages.append(page)
        if manifest.live:
            manifest.extend(len(page))
            self.scheduler.wake()
        else:
            manifest.pages.close()

    def _remove(self, manifest: Manifest) -> None:
        manifest.cancel()
        manifest.job.past.remove(manifest)
        del self._manifests[manifest.counts.id]
        self.scheduler.wake()
