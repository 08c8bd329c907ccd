"""What a read tells the counters, its job, the eviction policy and the scheduler."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.counters import Counters, ReadResult
from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.policy.plan import Expected
from cacheproxy._daemon.prefetch.manifest import manifest_of
from cacheproxy._daemon.prefetch.scheduler import Scheduler

_LONGEST_RUN = 256


@dataclass(slots=True)
class Purpose:
    """What a read is for, and how long it has waited for the origin."""

    # What was asked for, as a manifest would name it.
    entry: Entry
    job: str | None
    expected: Expected | None
    waited_s: float = 0.0

    @property
    def priority(self) -> Priority:
        if (expected := self.expected) is None:
            return Priority()
        return Priority(expected.plan.job, expected.plan.offset + expected.position)


class Accounting:
    def __init__(
        self,
        cache: CacheIndex,
        scheduler: Scheduler,
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        self.counters = counters
        self.clock = clock
        self._scheduler = scheduler
        self._eviction = cache.eviction
        self._holds = cache.holds

    def expect(self, read: Entry, index: int, job: str | None) -> Expected | None:
        return self._eviction.expect(read, index, job) if self._eviction.jobs else None

    def purpose(self, entry: Entry, index: int, job: str | None) -> Purpose:
        return Purpose(entry, job, self.expect(entry, index, job))

    @contextmanager
    def waiting(self, purpose: Purpose) -> Iterator[None]:
        """Around each of a read's waits for the origin."""
        stopwatches, began_at = [self.counters.blocked], time.monotonic()
        if purpose.expected is not None:
            stopwatches.append(purpose.expected.plan.job.blocked)
        for stopwatch in stopwatches:
            stopwatch.start(began_at)
        try:
            yield
        finally:
            now = time.monotonic()
            purpose.waited_s += now - began_at
            for stopwatch in stopwatches:
                stopwatch.stop(now)

    def record_wait(self, purpose: Purpose) -> None:
        if purpose.waited_s:
            self.counters.waits.add(purpose.waited_s)
            purpose.waited_s = 0.0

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
                coming = urls[start : start + _LONGEST_RUN]
                count = manifest_of(expected).count_following(expected.position, coming)
            yield expected, slice(start, start + count)
            start += count

    def is_prefetched(self, block: Block) -> bool:
        return bool(self._eviction.prefetched[block.slot]) and self._holds(block)

    def record_reads(self, result: ReadResult, size: int, count: int = 1) -> None:
        """The one count of reads, however they were served."""
        self.counters.reads[result] += count
        self.counters.read_bytes[result] += size

    def record_hits(
        self, blocks: list[Block], expected: Expected | None, *, waited: bool = False
    ) -> ReadResult:
        """Small objects that were read whole from the disk, as one of ``runs``."""
        size, ahead = sum([block.length for block in blocks]), self._eviction.prefetched
        lengths = [it.length for it in blocks if ahead[it.slot] and self._holds(it)]
        prefetched, prefetched_bytes = len(lengths), sum(lengths)
        if waited:
            self.record_reads("waited", size, len(blocks))
        else:
            self.record_reads("prefetched", prefetched_bytes, prefetched)
            self.record_reads("hit", size - prefetched_bytes, len(blocks) - prefetched)
        self.advance(blocks, size, expected, len(blocks))
        return "waited" if waited else "prefetched" if prefetched else "hit"

    def record_batch(self, blocks: list[Block], job: str | None) -> None:
        for expected, run in self.runs([block.url for block in blocks], job):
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
            self._scheduler.wake_soon()
        for block in blocks:
            # A direct read is reported later, when its block may be gone.
            if self._holds(block):
                self._eviction.note_read(block, now, expected, to_end=to_end)
