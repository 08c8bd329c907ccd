"""A posted manifest: its entries, and what has become of them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject
from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.eviction import DESERTED_AFTER_S
from cacheproxy._daemon.policy.plan import Job, Plan
from cacheproxy._daemon.status import Failure, ManifestState, ManifestStatus
from cacheproxy._daemon.store.pages import Pages
from cacheproxy._protocol.limits import MAX_REPORTED_FAILURES
from cacheproxy._protocol.urls import ObjectUrl


class Manifest:
    def __init__(self, manifest_id: str, plan: Plan, pages: Pages) -> None:
        self.id = manifest_id
        self.plan = plan
        self.pages = pages
        self.is_cancelled = False
        self.is_growing = False
        self.is_loading_page = False
        # Why the scheduler last stopped short of the end.
        self.held_up: Literal["ahead", "full"] | None = None
        self.in_flight = 0
        self.large: dict[int, Prefetch] = {}
        self.settled = asyncio.Event()

        self.ready = 0
        self.ready_bytes = 0
        self.failed = 0
        self.fetched_objects = 0
        self.fetched_bytes = 0
        self.changed = 0
        self.changed_urls: list[str] = []
        self._failures: dict[int, Failure] = {}
        # The buckets whose entries wait for a retry, and since when on the monotonic clock.
        self._failing_since: dict[ObjectUrl, float] = {}

    @property
    def state(self) -> ManifestState:
        if self.is_cancelled:
            return "cancelled"
        if self.in_flight or self.is_growing:
            return "running"
        if not self.plan.live or not (self.large or self.next_due() is not None):
            return "done"
        return self.held_up or "running"

    def next_due(self) -> int | None:
        return None if self.plan.awaits_reader else self.plan.cursor.next_due()

    def note_ready(self, size: int, *, was_fetched: bool = False, count: int = 1) -> None:
        self.ready += count
        self.ready_bytes += size
        self.fetched_objects += count if was_fetched else 0

    def note_failure(self, position: int, failure: Failure, retry_at: ObjectUrl | None) -> None:
        """With ``retry_at``, the entry is due again once that bucket has served a later request."""
        cursor = self.plan.cursor
        if not cursor.is_passed(position) and cursor.is_new(position):
            self.plan.lost -= 1  # It lost a block during its fetch, and was never ready.
        cursor.fail(position, may_pass=retry_at is not None)
        self.failed += 1
        if len(self._failures) < MAX_REPORTED_FAILURES:
            self._failures[position] = failure
        if retry_at is not None:
            self._failing_since.setdefault(retry_at._replace(key=""), time.monotonic())

    def retry_failures(self, served_at: Callable[[ObjectUrl], float]) -> None:
        if any(served_at(bucket) > since for bucket, since in self._failing_since.items()):
            cursor = self.plan.cursor
            self._failing_since.clear()
            self.failed -= cursor.retry()
            self._failures = {
                position: failure
                for position, failure in self._failures.items()
                if cursor.is_passed(position) or not cursor.is_new(position)
            }

    def note_change(self, url: str) -> None:
        self.changed += 1
        if len(self.changed_urls) < MAX_REPORTED_FAILURES:
            self.changed_urls.append(url)

    def status(self) -> ManifestStatus:
        cursor = self.plan.cursor
        # A reader that goes back has entries scheduled twice.
        failed = min(self.failed, cursor.total)
        return ManifestStatus(
            id=self.id,
            job=self.plan.job.name,
            state=self.state,
            total=cursor.total,
            ready=max(0, min(self.ready - self.plan.lost, cursor.total - failed)),
            failed=failed,
            read=cursor.read,
            skipped=cursor.skipped,
            fetched_objects=self.fetched_objects,
            fetched_bytes=self.fetched_bytes,
            ready_bytes=self.ready_bytes,
            changed=self.changed,
            failures=[failure for _, failure in sorted(self._failures.items())],
            changed_urls=list(self.changed_urls),
        )


@dataclass(slots=True, eq=False)
class Lease:
    """A job as the service holds it."""

    job: Job
    # When its owner last showed itself in a way other than a read.
    renewed_at: float
    # It was named by its first manifest, and ends with that.
    is_nameless: bool = False
    manifests: list[Manifest] = field(default_factory=list)
    # Read to their ends or left behind, and kept a while for their status.
    past: list[Manifest] = field(default_factory=list)
    # Connections that stay open for as long as its client lives.
    holds: int = 0
    # Its client has ended, and left a warm-up to run on.
    is_orphaned: bool = False
    # When a read last named it.
    named_at: float | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    posting: asyncio.Lock = field(default_factory=asyncio.Lock)
    in_flight: int = 0
    probes: int = 0
    fetches: int = 0
    # Its bucket's latency has been reported.
    is_judged: bool = False
    in_flight_bytes: int = 0
    # Of the bucket that it last fetched from.
    latency_s: float = 0.0

    @property
    def is_running(self) -> bool:
        return any(manifest.state == "running" for manifest in self.manifests)

    def idle_s(self, now: float) -> float:
        if self.in_flight or self.posting.locked():
            return 0.0
        return now - max(self.renewed_at, self.job.active_at)

    def judge_desertion(self, now: float) -> None:
        """A loader that only sends plain GETs cannot be told from others, so it is believed."""
        job = self.job
        if job.was_named:
            job.was_named, self.named_at = False, job.active_at
        if self.holds or self.named_at is None:
            job.is_deserted = self.is_orphaned
        else:
            job.is_deserted = now - max(self.named_at, self.renewed_at) > DESERTED_AFTER_S


@dataclass(slots=True, eq=False)
class Prefetch:
    """An entry that is being fetched."""

    lease: Lease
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
