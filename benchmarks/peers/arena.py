"""Runs a workload: every contestant in turn, round after round, on one simulated bucket."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Rig, like_s3, realistic_rig
from benchmarks.peers.contestants import Contestant, Entrant, ReaderFailedError, entered
from benchmarks.peers.costs import Cpu, process_cpu_s
from benchmarks.peers.readers.messages import SETTLING_SHARE, Dataset, Pass
from benchmarks.peers.results import Outcome, Result, Sample
from benchmarks.peers.servers import AMPLE_BYTES, Site
from benchmarks.peers.workloads import Workload, shuffled
from cacheproxy._demo.bucket import Counts, Synthetic

# nginx looks at the size of its cache every ten seconds.
_TRIM_PATIENCE_S = 12.0
_WARMING_LATENCY_S = 0.02


class _Clocks(NamedTuple):
    at: float
    cpu: Cpu
    origin: Counts


def contest(workload: Workload, contestants: Sequence[Contestant], rounds: int) -> Result:
    started = time.monotonic()
    outcomes = [Outcome(contestant) for contestant in contestants]
    items = workload.items()
    with stocked_rig(workload) as rig, contextlib.ExitStack() as stack:
        running: dict[Contestant, Entrant] = {}
        for round_number in range(rounds):
            work = Pass(shuffled(items, round_number), workload.limit_s, workload.cached == "all")
            for outcome in in_turn([one for one in outcomes if not one.failure], round_number):
                contestant = outcome.contestant
                try:
                    if contestant not in running:
                        entrant = stack.enter_context(prepared(contestant, workload, rig))
                        running[contestant] = entrant
                    outcome.samples.append(measure(running[contestant], workload, rig, work))
                except ReaderFailedError as error:
                    outcome.failure = str(error)
                # Each cold pass has new processes, and leaves the next nothing to write back.
                if workload.is_cold:
                    stack.close()
                    running.clear()
    print(f"{workload.name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return Result(workload, outcomes)


def in_turn(entrants: Sequence, round_number: int) -> Sequence:
    """Every other round runs backwards, so that a drift of the machine favours nobody."""
    return entrants[::-1] if round_number % 2 else entrants


@contextlib.contextmanager
def stocked_rig(workload: Workload) -> Iterator[Rig]:
    dataset = workload.dataset
    with realistic_rig(workload.origin) as rig:
        rig.bucket.put_synthetic(
            {dataset.key(n): Synthetic(dataset.object_bytes, seed=n) for n in range(dataset.count)}
        )
        yield rig


@contextlib.contextmanager
def prepared(contestant: Contestant, workload: Workload, rig: Rig) -> Iterator[Entrant]:
    """The contestant, started, and with what the workload finds in its cache."""
    half_bytes = workload.count * workload.object_bytes // 2
    cache_bytes = half_bytes if workload.cached == "half" else AMPLE_BYTES
    site = Site(rig.bucket.endpoint, rig.scratch / contestant.name, cache_bytes, rig.tls_pem)
    if workload.cached in ("disk", "all"):
        rig.bucket.behave(like_s3(_WARMING_LATENCY_S))
    with entered(contestant, site) as entrant:
        if contestant.cache == "files":
            write_files(site.cache_dir, workload.dataset)
        entrant.tell(workload.dataset)
        items = workload.primers()
        if not workload.is_cold and contestant.cache != "none":
            items += workload.whole_objects()
        if items:
            entrant.tell(Pass(items, math.inf))
            entrant.start()
            entrant.finish()
        entrant.family.wait_until_idle()
        yield entrant


def measure(entrant: Entrant, workload: Workload, rig: Rig, work: Pass) -> Sample:
    bucket, site, is_capped = rig.bucket, entrant.site, workload.cached == "half"
    os.sync()  # Only clean pages can be dropped, and writing them back takes CPU.
    if workload.cached == "disk":
        _drop_from_page_cache(site.cache_dir)
    elif is_capped:
        _wait_until_trimmed(site)
    elif workload.cached == "all":
        # Some machines reclaim idle pages while the others have their turns.
        _bring_into_page_cache(site.cache_dir)

    def clocks() -> _Clocks:
        origin = bucket.counts()
        return _Clocks(time.perf_counter(), entrant.cpu(process_cpu_s(bucket.pid)), origin)

    entrant.tell(work)
    entrant.family.reset_peak()
    bucket.behave(workload.origin)
    bucket.reset_counts()
    bucket.set_faults(*workload.faults)
    try:
        began, steady = clocks(), []
        entrant.start()
        for share in (SETTLING_SHARE, 0.98) if workload.is_cold and not workload.ranges else ():
            if entrant.is_reading_at(began.at + share * work.limit_s):
                steady.append(clocks())
        delivered = entrant.finish()
        ended = clocks()
        fullness = _folder_bytes(site.cache_dir) / site.cache_bytes if is_capped else 0.0
        entrant.family.wait_until_idle()
    finally:
        bucket.set_faults()
    idle = clocks()
    if len(steady) == 2 and (fetched := _fetched(workload, *steady)):
        cpu_each = steady[1].cpu.each(steady[0].cpu, fetched)
    else:
        # A pass that was stopped has paid for what it fetched ahead.
        reads = max(
            len(delivered.ends_s), 0 if workload.ranges else _fetched(workload, began, idle)
        )
        cpu_each = idle.cpu.each(began.cpu, reads)
    return Sample(
        delivered=delivered,
        cpu_s_each=cpu_each,
        cores=ended.cpu.each(began.cpu, ended.at - began.at),
        peak_bytes=entrant.family.peak_bytes(),
        origin=idle.origin,
        cache_fullness=fullness,
    )


def _fetched(workload: Workload, before: _Clocks, after: _Clocks) -> float:
    """How many objects were fetched meanwhile. Some are read much later, or never."""
    if workload.dataset.is_large:
        return (after.origin.sent_bytes - before.origin.sent_bytes) / workload.object_bytes
    return after.origin.objects_got - before.origin.objects_got


def write_files(folder: Path, dataset: Dataset) -> None:
    (folder / dataset.prefix).mkdir()
    for number in range(dataset.count):
        body = Synthetic(dataset.object_bytes, seed=number).read()
        (folder / dataset.key(number)).write_bytes(body)


def _files_in(folder: Path) -> Iterator[str]:
    return (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _drop_from_page_cache(folder: Path) -> None:
    for path in _files_in(folder):
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bring_into_page_cache(folder: Path) -> None:
    buffer = bytearray(2**20)
    for path in _files_in(folder):
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _folder_bytes(folder: Path) -> int:
    total = 0
    for path in _files_in(folder):
        with contextlib.suppress(FileNotFoundError):
            total += os.stat(path).st_size
    return total


def _wait_until_trimmed(site: Site) -> None:
    deadline = time.monotonic() + _TRIM_PATIENCE_S
    while _folder_bytes(site.cache_dir) > 1.05 * site.cache_bytes and time.monotonic() < deadline:
        time.sleep(0.2)
