"""What a read tells the counters, its job, the eviction policy and the scheduler."""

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

    def waiting(self, expected: Expected | None) -> Waiting:
        return Waiting(self.counters, expected and expected.plan.job)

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
            if expected is not None and expected.better_fit is None and is_one_jobs:
                count = self.jobs.count_following(expected, urls[start : start + _LONGEST_RUN])
            yield expected, slice(start, start + count)
            start += count

    def record_reads(self, result: ReadResult, size: int, count: int = 1) -> None:
        """The one count of reads, however they were served."""
        self.counters.reads[result] += count
        self.counters.read_bytes[result] += size

    def record_hits(
        self, blocks: list[Block], expected: Expected | None, *, waited: bool = False
    ) -> ReadResult:
        """Small objects that were read whole from the disk, as one of ``runs``."""
        size = prefetched = prefetched_bytes = 0
        for block in blocks:
            size += block.length
            if block.prefetched:
                prefetched, prefetched_bytes = prefetched + 1, prefetched_bytes + block.length
        if waited:
            self.record_reads("waited", size, len(blocks))
        else:
            self.record_reads("prefetched", prefetched_bytes, prefetched)
            self.record_reads("hit", size - prefetched_bytes, len(blocks) - prefetched)
        self.advance(blocks, size, expected, len(blocks))
        return "waited" if waited else "prefetched" if prefetched else "hit"

    def record_batch(self, blocks: list[Block], job: str | None) -> None:
        for expected, run in self.runs([block.owner.url for block in blocks], job):
            self.record_hits(blocks[run], expected)

    def advance(
        self,
        blocks: list[Block],
        size: int,
        expected: Expected | None,
        count: int = 1,
        *,
        finished: bool = True,
        to_end: bool = True,
    ) -> None:
        """Move the job past ``count`` entries, or into one, and rank the blocks anew."""
        now = self.clock()
        if expected is not None:
            expected.plan.job.note_read(expected, size, now, finished=finished, count=count)
            self.jobs.scheduler.note_progress()
        for block in blocks:
            # A direct read is reported later, when its block may be gone.
            if block.owner.block(block.index) is block:
                self._eviction.note_read(block, now, expected, to_end=to_end)
