"""The figures that a workload's table gives, beside their targets."""

import statistics
from collections.abc import Callable, Iterator

from benchmarks.harness import Figure, at_least, at_most
from benchmarks.peers.contestants import BARE, CONNECTOR, DIRECT, LOCAL, WORKERS, Contestant
from benchmarks.peers.results import Result, Sample

_IN_FLIGHT = {"far": 4000, "far-shards": 140}
_TO_LOCAL = {"page-cache": at_most(1.0), "shards-warm": at_most(1.1)}

Measure = Callable[[Sample], float]


def figures(result: Result) -> Iterator[Figure]:
    name, finished = result.workload.name, result.finished()
    for figure in _cold(result) if result.workload.is_cold else _warm(result):
        yield figure._replace(name=f"{name}: {figure.name}")
    # A peer that failed would otherwise leave cacheproxy the winner.
    if failed := len(result.outcomes) - len(finished):
        yield Figure(f"{name}: contestants that failed", failed, "", at_most(0))


def _cold(result: Result) -> Iterator[Figure]:
    name, summaries = result.workload.name, result.summaries()
    passes = [sample for outcome in result.finished().values() for sample in outcome.samples]
    if passes:
        shortest_s = min(sample.delivered.elapsed_s for sample in passes)
        yield Figure("shortest pass", shortest_s, "s", at_least(result.workload.limit_s))
    if workers := summaries.get(WORKERS):
        target = at_most(50) if name == "cold" else None
        yield Figure("main process's CPU with 2 fill workers", workers.main_cpu_us, "µs", target)
    if (ours := summaries.get(DIRECT)) is None:
        return
    yield Figure("first batch", ours.first_batch_s, "s")
    yield Figure("steady rate", ours.steady_per_s, "reads/s")
    if name in _IN_FLIGHT:
        yield Figure("most requests in flight", ours.peak_in_flight, "", at_least(_IN_FLIGHT[name]))
    if name == "ranges":
        yield Figure("bytes fetched for each one read", ours.fetched_share, "", at_most(10))
    if BARE in summaries:
        cpu = _ratio(result, BARE, lambda one: one.cpu_s_each.server or one.cpu_s_each.own)
        target = at_most(1.4) if name == "cold" else None
        yield Figure("CPU of all the daemon's processes, to the bare loop's", cpu, "x", target)
    if peers := [contestant for contestant in summaries if contestant.is_peer]:
        best = max(peers, key=lambda peer: summaries[peer].steady_per_s)
        rival = CONNECTOR if name == "ranges" and CONNECTOR in peers else best
        steady = _ratio(result, rival, lambda one: one.delivered.steady_per_s)
        whole = _ratio(result, rival, lambda one: one.delivered.per_s)
        which = "the best peer, " if rival is best else ""
        yield Figure(f"steady rate, to {which}{rival.label}", steady, "x", at_least(1))
        yield Figure("the same over the whole pass", whole, "x")


def _warm(result: Result) -> Iterator[Figure]:
    name, summaries = result.workload.name, result.summaries()
    if (ours := summaries.get(DIRECT)) is None:
        return
    if LOCAL in summaries:
        ratio = _ratio(result, LOCAL, _waited_s if result.workload.cached == "all" else _elapsed_s)
        yield Figure("time, to local files", ratio, "x", _TO_LOCAL.get(name))
    target = at_most(60) if name == "page-cache" else None
    yield Figure("the daemon's CPU a read", ours.server_cpu_us, "µs", target)


def _elapsed_s(sample: Sample) -> float:
    return 1 / sample.delivered.per_s


def _waited_s(sample: Sample) -> float:
    """Without the check of the bytes, which would bring any two readers closer."""
    return statistics.fmean(sample.delivered.waits_s)


def _ratio(result: Result, other: Contestant, measure: Measure) -> float:
    """cacheproxy's measure to the other's: the median of the ratios within a round."""
    finished = result.finished()
    pairs = zip(finished[DIRECT].samples, finished[other].samples, strict=True)
    return statistics.median(measure(ours) / measure(theirs) for ours, theirs in pairs)
