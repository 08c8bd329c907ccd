"""What a read tells the counters, its job, the planner and the prefetcher."""

import time
from collections.abc import Callable, Iterator
from types import TracebackType

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.counters import Counters, ReadResult
from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.plan import Expected, Job
from cacheproxy._daemon.prefetch.jobs import Jobs

_LONGEST_RUN = 256


class Waiting:
    """Surrounds each of one read's waits for the origin."""

    __slots__ = ("_began_at", "_counters", "_job", "_total_s")

    def __init__(self, counters: Counters, job: Job | None) -> None:
        self._counters = counters
        self._job = job
        self._total_s = self._began_at = 0.0

    def __enter__(self) -> None:
        now = self._began_at = time.monotonic()
        self._counters.blocked.start(now)
        if self._job is not None:
            self._job.blocked.start(now)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        now = time.monotonic()
        self._total_s += now - self._began_at
        self._counters.blocked.stop(now)
        if self._job is not None:
            self._job.blocked.stop(now)

    def report(self) -> None:
        if self._total_s:
            self._counters.waits.add(self._total_s)
            self._total_s = 0.0


class Accounting:
    def __init__(
        self, cache: CacheIndex, jobs: Jobs, counters: Counters, clock: Callable[[], float]
    ) -> None:
        self.counters = counters
        self.clock = clock
        self.jobs = jobs
        self._eviction = cache.eviction

    def expect(self, read: Entry, index: int, job: str | None) -> Expected | None:
        return self._eviction.expect(read, index, job) if self._eviction.jobs else None

    def runs(self, urls: list[str], job: str | None) -> Iterator[tuple[Expected | None, slice]]:
        """Cut whole reads into runs that follow a manifest, each with its first entry.

        A batch most often is one run, which is planned for the price of a single read.
        """
        jobs = self._eviction.jobs
        if not jobs:
            yield None, slice(0, len(urls))
            return
        # Otherwise each read goes to whichever job is nearest to it.
        is_one_jobs = job in jobs or len(jobs) == 1
        start = 0
        while start < len(urls):
            expected, count = self._eviction.expect(urls[start], 0, job), 1
            if expected is not None and expected.rival is None and is_one_jobs:
                count = self.jobs.count_following(expected, urls[start : start + _LONGEST_RUN])
            yield expected, slice(start, start + count)
            start += count

    def count(self, result: ReadResult, size: int, reads: int = 1) -> None:
        self.counters.reads[result] += reads
        self.counters.read_bytes[result] += size

    def note_hit(
        self, block: Block, expected: Expected | None, now: float, *, waited: bool = False
    ) -> ReadResult:
        """Everything for a small object that was read whole from the disk."""
        result: ReadResult = "waited" if waited else "prefetched" if block.prefetched else "hit"
        self.count(result, block.length)
        if expected is not None:
            self.note_entry(expected, block.length, now, finished=True)
        # A direct read is reported later, when its block may be gone.
        if block.owner.block(0) is block:
            self._eviction.note_read(block, now, expected, to_end=True)
        return result

    def note_hits(self, blocks: list[Block], job: str | None) -> None:
        """The same for many."""
        now, note_read = self.clock(), self._eviction.note_read
        for expected, run in self.runs([block.owner.url for block in blocks], job):
            sizes = [block.length for block in blocks[run]]
            if expected is not None:
                self.note_entry(expected, sum(sizes), now, finished=True, count=len(sizes))
            prefetched = prefetched_bytes = 0
            for block in blocks[run]:
                if block.prefetched:
                    prefetched, prefetched_bytes = prefetched + 1, prefetched_bytes + block.length
                if block.owner.block(0) is block:
                    note_read(block, now, expected, to_end=True)
                else:
                    block.prefetched = False
            self.count("prefetched", prefetched_bytes, prefetched)
            self.count("hit", sum(sizes) - prefetched_bytes, len(sizes) - prefetched)

    def note_entry(
        self, expected: Expected, size: int, now: float, *, finished: bool, count: int = 1
    ) -> None:
        expected.plan.job.note_read(expected, size, now, finished=finished, count=count)
        self.jobs.scheduler.note_progress()
