"""Plain integers for the hot path. They become metrics only when someone scrapes."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from operator import add
from typing import Literal

ReadResult = Literal["hit", "prefetched", "waited", "miss"]
READ_RESULTS: tuple[ReadResult, ...] = ("hit", "prefetched", "waited", "miss")
_NO_READS = dict.fromkeys(READ_RESULTS, 0)
_NO_PEER_REQUESTS = dict.fromkeys(("answered", "declined", "failed"), 0)

BUCKET_BOUNDS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


@dataclass(slots=True)
class Durations:
    """A histogram. The counts are not cumulative, and the last is for what exceeds every bound."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS_S) + 1))
    total_s: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_BOUNDS_S, seconds)] += 1
        self.total_s += seconds


@dataclass(slots=True)
class Stopwatch:
    """The time during which anyone was waiting. Waits that overlap count once."""

    waiting: int = 0
    _since: float = 0.0
    _total_s: float = 0.0

    def start(self, now: float) -> None:
        if not self.waiting:
            self._since = now
        self.waiting += 1

    def stop(self, now: float) -> None:
        self.waiting -= 1
        if not self.waiting:
            self._total_s += now - self._since

    def total_s(self, now: float) -> float:
        return self._total_s + (now - self._since if self.waiting else 0.0)


@dataclass(slots=True)
class OriginCounters:
    # By operation: get, stat, list, write.
    requests: dict[str, int] = field(default_factory=Counter)
    # Failed attempts, by error code.
    errors: dict[str, int] = field(default_factory=Counter)
    # Those that were throttled, by bucket.
    throttled: dict[str, int] = field(default_factory=Counter)
    # Until the answer's headers.
    latency: Durations = field(default_factory=Durations)
    fetched_bytes: int = 0
    retries: int = 0
    hedges: int = 0
    in_flight: int = 0
    # The lowest among its buckets.
    concurrency_limit: int = 0

    def add(self, changes: "OriginCounters") -> None:
        for name, count in changes.requests.items():
            self.requests[name] += count
        for name, count in changes.errors.items():
            self.errors[name] += count
        self.latency.counts = list(map(add, self.latency.counts, changes.latency.counts))
        self.latency.total_s += changes.latency.total_s
        self.fetched_bytes += changes.fetched_bytes
        self.retries += changes.retries
        self.hedges += changes.hedges

    def restart(self) -> None:
        """Count from zero, after another process has taken the counts."""
        self.requests.clear()
        self.errors.clear()
        self.throttled.clear()
        self.latency = Durations()
        self.fetched_bytes = self.retries = self.hedges = 0


@dataclass(slots=True)
class PeerCounters:
    # This node's, by what came of them.
    requests: dict[str, int] = field(default_factory=_NO_PEER_REQUESTS.copy)
    fetched_bytes: int = 0
    served_bytes: int = 0
    # Requests of peers that wait here.
    serving: int = 0


@dataclass(slots=True)
class Counters:
    reads: dict[ReadResult, int] = field(default_factory=_NO_READS.copy)
    # The bytes that those reads asked for.
    read_bytes: dict[ReadResult, int] = field(default_factory=_NO_READS.copy)
    # Reads that failed, by error code.
    read_errors: Counter[str] = field(default_factory=Counter)
    # Each read that had to wait for the origin.
    waits: Durations = field(default_factory=Durations)
    # On the monotonic clock.
    blocked: Stopwatch = field(default_factory=Stopwatch)
    # Expired objects served because the origin was down.
    stale_reads: int = 0
    # By store.
    origins: defaultdict[str, OriginCounters] = field(
        default_factory=lambda: defaultdict(OriginCounters)
    )
    peers: PeerCounters = field(default_factory=PeerCounters)
    evicted_blocks: int = 0
    evicted_pinned_blocks: int = 0
    evicted_bytes: int = 0
    # Cached objects found replaced or deleted at the origin.
    invalidations: int = 0
    damaged_blocks: int = 0
    disk_errors: int = 0
    # Fetched bytes that were served but found no room on the disk.
    uncached_bytes: int = 0
