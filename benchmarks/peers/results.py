"""What was measured, and what must be said beside it."""

import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.peers.contestants import Contestant
from benchmarks.peers.costs import Cpu
from benchmarks.peers.readers.messages import Delivered
from benchmarks.peers.workloads import Workload
from cacheproxy._demo.bucket import Counts

# The simulated bucket has one thread.
BUCKET_IS_BUSY = 0.8
_CORES_ARE_BUSY = 0.85


class Sample(NamedTuple):
    """One contestant's pass in one round."""

    delivered: Delivered
    # For each read. Of a cold pass of whole objects, for each one fetched once it is steady.
    cpu_s_each: Cpu
    cores: Cpu
    peak_bytes: int
    origin: Counts
    # The cache folder after the pass, as a share of its cap.
    cache_fullness: float


class Summary(NamedTuple):
    """Medians over the rounds, but for the waits, which are pooled, and the peaks."""

    reads_per_s: float
    slowest_per_s: float
    fastest_per_s: float
    first_batch_s: float
    steady_per_s: float
    mb_per_s: float
    p99_ms: float
    cpu_us: float
    server_cpu_us: float
    main_cpu_us: float
    bucket_cpu_us: float
    peak_mb: float
    fetched_share: float
    peak_in_flight: int
    bucket_load: float
    own_load: float


@dataclass
class Outcome:
    contestant: Contestant
    samples: list[Sample] = field(default_factory=list)
    failure: str | None = None

    def summary(self) -> Summary:
        def median(measure: Callable[[Sample], float]) -> float:
            return statistics.median(map(measure, self.samples))

        rates = [sample.delivered.per_s for sample in self.samples]
        waits_s = sorted(wait_s for one in self.samples for wait_s in one.delivered.waits_s)
        return Summary(
            reads_per_s=statistics.median(rates),
            slowest_per_s=min(rates),
            fastest_per_s=max(rates),
            first_batch_s=median(lambda one: one.delivered.first_batch_s),
            steady_per_s=median(lambda one: one.delivered.steady_per_s),
            mb_per_s=median(lambda one: one.delivered.read_bytes / one.delivered.elapsed_s) / 1e6,
            p99_ms=waits_s[len(waits_s) * 99 // 100] * 1e3,
            cpu_us=median(lambda one: one.cpu_s_each.own) * 1e6,
            server_cpu_us=median(lambda one: one.cpu_s_each.server) * 1e6,
            main_cpu_us=median(lambda one: one.cpu_s_each.main) * 1e6,
            bucket_cpu_us=median(lambda one: one.cpu_s_each.bucket) * 1e6,
            peak_mb=max(one.peak_bytes for one in self.samples) / 1e6,
            fetched_share=median(lambda one: one.origin.sent_bytes / one.delivered.read_bytes),
            peak_in_flight=max(one.origin.peak_in_flight for one in self.samples),
            bucket_load=median(lambda one: one.cores.bucket),
            own_load=median(lambda one: one.cores.own),
        )


class Result(NamedTuple):
    workload: Workload
    outcomes: list[Outcome]

    def finished(self) -> dict[Contestant, Outcome]:
        return {one.contestant: one for one in self.outcomes if one.failure is None}

    def summaries(self) -> dict[Contestant, Summary]:
        return {contestant: one.summary() for contestant, one in self.finished().items()}

    def rate(self, summary: Summary) -> float:
        """The rate by which this workload is won."""
        return summary.steady_per_s if self.workload.is_cold else summary.reads_per_s

    def notes(self) -> Iterator[str]:
        summaries = self.summaries()
        for outcome in self.outcomes:
            if outcome.failure is not None:
                yield f"{outcome.contestant.label} failed: {outcome.failure}"
        for contestant, outcome in self.finished().items():
            label, summary = contestant.label, summaries[contestant]
            if contestant.is_ours and (winners := self._faster_peers(summaries, summary)):
                yield f"{label} loses to {winners}."
            if limit := _limit_note(summary.bucket_load, summary.own_load):
                yield f"{label}: {limit}."
            if any(one.origin.requests and not one.origin.signed for one in outcome.samples):
                yield f"{label} signs nothing, so the bucket had nothing to check."
            if (fullness := max(one.cache_fullness for one in outcome.samples)) > 1.05:
                yield f"{label}: its cache grew to {fullness:.1f}x its cap."

    def _faster_peers(self, summaries: dict[Contestant, Summary], ours: Summary) -> str:
        return "; ".join(
            f"{peer.label} ({self.rate(theirs) / self.rate(ours):.2f}x as fast)"
            for peer, theirs in summaries.items()
            if peer.is_peer and self.rate(theirs) > self.rate(ours)
        )


def _limit_note(bucket_load: float, own_load: float) -> str | None:
    if bucket_load >= BUCKET_IS_BUSY:
        return f"the simulated bucket was itself the limit, at {bucket_load:.0%} of its one core"
    cores = len(os.sched_getaffinity(0))
    if bucket_load >= 0.1 and bucket_load + own_load >= _CORES_ARE_BUSY * cores:
        return f"every core was busy, and the simulated bucket took {bucket_load:.0%} of one"
    return None
