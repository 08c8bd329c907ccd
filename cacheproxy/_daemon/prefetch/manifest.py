"""A posted manifest and its job: the policy's view of each, and what has become of the entries."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, count
from operator import ne
from typing import Literal, cast

from msgspec.structs import replace

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_span, part_in, size_of
from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.eviction import DESERTED_AFTER_S
from cacheproxy._daemon.policy.plan import Expected, Job, Plan
from cacheproxy._daemon.policy.window import next_epoch_bytes
from cacheproxy._daemon.status import Failure, JobStatus, ManifestState, ManifestStatus
from cacheproxy._daemon.store.pages import Pages
from cacheproxy._protocol.limits import MAX_REPORTED_FAILURES
from cacheproxy._protocol.urls import ObjectUrl

# A reader this close ahead of the scheduler has overtaken it. One further off is seeking.
_OVERTAKING_BLOCKS = 32


class Manifest(Plan):
    job: "Lease"

    def __init__(self, manifest_id: str, job: "Lease", pages: Pages, *, warm: bool) -> None:
        super().__init__(job, warm=warm)
        self.pages = pages
        self.is_cancelled = False
        self.is_growing = False
        self.is_loading_page = False
        # Why the scheduler last stopped short of the end.
        self.held_up: Literal["ahead", "full"] | None = None
        self.in_flight = 0
        # Entries before it have had their one chance to start a bulk revalidation.
        self.suspected = 0
        self.large: dict[int, Prefetch] = {}
        # What ``status`` cannot derive.
        self.counts = ManifestStatus(id=manifest_id, job=job.name)
        self._failures: dict[int, Failure] = {}
        # The buckets whose entries wait for a retry, and since when on the monotonic clock.
        self._failing_since: dict[ObjectUrl, float] = {}

    @property
    def state(self) -> ManifestState:
        if self.is_cancelled:
            return "cancelled"
        if self.in_flight or self.is_growing:
            return "running"
        if not self.live or not (self.large or self.next_due() is not None):
            return "done"
        return self.held_up or "running"

    def next_due(self) -> int | None:
        return None if self.awaits_reader else self.cursor.next_due()

    def retire(self) -> None:
        super().retire()
        self.job.past.append(self)
        self.pages.close()
        self.large.clear()

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.live:
            self.retire()

    def entry_at(self, position: int) -> Entry | None:
        if not self.live or position < self.cursor.base:
            return None
        return next(iter(self.pages.get(position)), None)

    def count_following(self, position: int, urls: list[str]) -> int:
        """How many of ``urls`` are the unread entries from ``position`` on. At least the first."""
        most = self.cursor.count_unread(position, min(len(urls), self.indexed - position))
        entries = self.pages.get(position, most)
        return max(1, next(compress(count(), map(ne, entries, urls)), len(entries)))

    def note_block(self, position: int, index: int) -> None:
        """Keep the scheduler from fetching what the reader has passed within a large object."""
        prefetch = self.large.get(position)
        if prefetch is not None and index in prefetch.rest[:_OVERTAKING_BLOCKS]:
            prefetch.rest = range(index, prefetch.rest.stop)[1:] or range(index, index + 1)

    def note_ready(self, size: int, *, was_fetched: bool = False, count: int = 1) -> None:
        self.counts.ready += count
        self.counts.ready_bytes += size
        self.counts.fetched_objects += count if was_fetched else 0

    def note_failure(self, position: int, failure: Failure, retry_at: ObjectUrl | None) -> None:
        """With ``retry_at``, the entry is due again once that bucket has served a later request."""
        if self._is_due(position):
            self.lost -= 1  # It lost a block during its fetch, and was never ready.
        self.cursor.fail(position, may_pass=retry_at is not None)
        self.counts.failed += 1
        if len(self._failures) < MAX_REPORTED_FAILURES:
            self._failures[position] = failure
        if retry_at is not None:
            self._failing_since.setdefault(retry_at._replace(key=""), time.monotonic())

    def retry_failures(self, served_at: Callable[[ObjectUrl], float]) -> None:
        if any(served_at(bucket) > since for bucket, since in self._failing_since.items()):
            self._failing_since.clear()
            self.counts.failed -= self.cursor.retry()
            self._failures = {at: it for at, it in self._failures.items() if not self._is_due(at)}

    def note_change(self, url: str) -> None:
        self.counts.changed += 1
        if len(self.counts.changed_urls) < MAX_REPORTED_FAILURES:
            self.counts.changed_urls.append(url)

    def status(self) -> ManifestStatus:
        cursor = self.cursor
        # A reader that goes back has entries scheduled twice.
        failed = min(self.counts.failed, cursor.total)
        return replace(
            self.counts,
            state=self.state,
            total=cursor.total,
            ready=max(0, min(self.counts.ready - self.lost, cursor.total - failed)),
            failed=failed,
            read=cursor.read,
            skipped=cursor.skipped,
            failures=[failure for _, failure in sorted(self._failures.items())],
            changed_urls=list(self.counts.changed_urls),
        )

    def _is_due(self, position: int) -> bool:
        return not self.cursor.is_passed(position) and self.cursor.is_new(position)


class Lease(Job):
    """A job as the service holds it."""

    plans: list[Manifest]  # type: ignore[assignment]

    def __init__(self, name: str, now: float, *, is_nameless: bool, speculative: bool) -> None:
        super().__init__(name, now, speculative=speculative)
        # When its owner last showed itself in a way other than a read.
        self.renewed_at = now
        # It was named by its first manifest, and ends with that.
        self.is_nameless = is_nameless
        # Read to their ends or left behind, and kept a while for their status.
        self.past: list[Manifest] = []
        # Connections that stay open for as long as its client lives.
        self.holds = 0
        # Its client has ended, and left a warm-up to run on.
        self.is_orphaned = False
        # When a read last named it.
        self.named_at: float | None = None
        self.ended = asyncio.Event()
        self.posting = asyncio.Lock()
        self.in_flight = 0
        self.in_flight_bytes = 0
        self.probes = 0
        self.fetches = 0
        # Its bucket's latency has been reported.
        self.is_judged = False
        # Of the bucket that it last fetched from.
        self.latency_s = 0.0

    @property
    def is_running(self) -> bool:
        return any(manifest.state == "running" for manifest in self.plans)

    def idle_s(self, now: float) -> float:
        if self.in_flight or self.posting.locked():
            return 0.0
        return now - max(self.renewed_at, self.active_at)

    def status(self, now: float, share_bytes: int) -> JobStatus:
        room_bytes = max(self.held_bytes, share_bytes)
        return JobStatus(
            job=self.name,
            manifests=[manifest.status() for manifest in self.plans],
            lead_objects=self.lead,
            lead_bytes=self.lead_bytes,
            cached_bytes=self.held_bytes,
            fetched_bytes=self.fetched_bytes,
            next_epoch_bytes=next_epoch_bytes(self.plans[-1], room_bytes) if self.plans else 0,
            reads=self.reads,
            waited_s=self.blocked.total_s(time.monotonic()),
            idle_s=max(0.0, now - self.active_at),
        )

    def judge_desertion(self, now: float) -> None:
        """A loader that only sends plain GETs cannot be told from others, so it is believed."""
        if self.was_named:
            self.was_named, self.named_at = False, self.active_at
        if self.holds or self.named_at is None:
            self.is_deserted = self.is_orphaned
        else:
            self.is_deserted = now - max(self.named_at, self.renewed_at) > DESERTED_AFTER_S


def manifest_of(expected: Expected) -> Manifest:
    return cast(Manifest, expected.plan)


@dataclass(slots=True, eq=False)
class Prefetch:
    """An entry that is being fetched."""

    manifest: Manifest
    position: int
    entry: Entry
    url: AllowedUrl
    cached: CachedObject | None = None
    # The blocks of a large object that are yet to be started.
    rest: range = range(0)
    in_flight: int = 0
    size: int = 0
    was_fetched: bool = False
    has_failed: bool = False

    def wanted(self, index: int) -> range:
        """Its bytes in one block."""
        return part_in(self.entry, block_span(size_of(self.cached), index))

    def span(self, index: int) -> range:
        """What is fetched for those."""
        return self.manifest.span_to_fetch(self.entry, index, size_of(self.cached))
