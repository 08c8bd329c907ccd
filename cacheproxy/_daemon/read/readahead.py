"""A reader's way through a stretch of one version: what it has passed, and what comes next."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_length
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.policy.plan import Expected
from cacheproxy._daemon.policy.readahead import blocks_ahead
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._protocol.blockfile import BLOCK_BYTES


def priority_of(expected: Expected | None) -> Priority:
    if expected is None:
        return Priority()
    return Priority(expected.plan.job, expected.plan.offset + expected.position)


class ReadAhead:
    __slots__ = ("_cached", "_earlier_bytes", "_end", "_sources", "_start", "_unstarted", "_url")

    def __init__(
        self, sources: Sources, url: AllowedUrl, cached: CachedObject, start: int, end: int
    ) -> None:
        self._sources = sources
        self._url = url
        self._cached = cached
        self._start, self._end = start, end
        self._earlier_bytes = 0
        # What read-ahead found no memory for.
        self._unstarted = range(0)
        if cached.size > BLOCK_BYTES or end - start < cached.size:
            self._earlier_bytes = sources.runs.note(cached.url, start, end)

    def start(self, position: int, expected: Expected | None) -> None:
        if self._cached.size > BLOCK_BYTES:
            self._unstarted = blocks_ahead(
                position=position,
                start=self._start,
                end=self._end,
                size=self._cached.size,
                earlier_bytes=self._earlier_bytes,
                capacity_bytes=self._sources.cache.space.limit_bytes,
            )
            self._start_ahead(expected)

    def catching_up(self, expected: Expected | None) -> AbstractContextManager[None]:
        """For a wait. A quick reader passes blocks before the disk has freed their memory."""
        if not self._unstarted or self._start_ahead(expected):
            return nullcontext()
        return self._sources.fetcher.memory.offering(partial(self._start_ahead, expected))

    def note_block(self, index: int, expected: Expected | None, *, is_last: bool) -> None:
        cached, accounting = self._cached, self._sources.accounting
        block_start, finished = index * BLOCK_BYTES, False
        start, end = max(self._start, block_start), min(self._end, block_start + BLOCK_BYTES)
        to_end = end == block_start + block_length(cached.size, index)
        if expected is not None:
            finished = is_last and self._finishes(expected)
            to_end = finished or (to_end and (start == block_start or self._is_in_sequence))
            accounting.jobs.note_block(expected, index)
        block = cached.block(index)
        blocks = [block] if block else []
        accounting.advance(blocks, end - start, expected, finished=finished, to_end=to_end)
        if block is None and (fill := self._sources.fetcher.get(cached, index)) is not None:
            fill.prefetched = False
            fill.read = expected if to_end else None

    def _start_ahead(self, expected: Expected | None) -> bool:
        """False if memory ran out. Each block is tried once, so one that fails makes no loop."""
        cached, cache, fetcher = self._cached, self._sources.cache, self._sources.fetcher
        if not (cache.volume.takes_writes and cache.is_current(cached)):
            self._unstarted = range(0)
        for later in self._unstarted:
            is_missing = fetcher.is_missing(cached, later)
            if is_missing and not fetcher.start_ahead(
                self._url, cached, later, priority_of(expected)
            ):
                return False
            self._unstarted = self._unstarted[1:]
        return True

    @property
    def _is_in_sequence(self) -> bool:
        return self._start == 0 or self._earlier_bytes > 0

    def _finishes(self, expected: Expected) -> bool:
        """Whether this read is the last that its entry stands for."""
        size = self._cached.size
        if self._end == size and self._is_in_sequence:
            return True
        entry = self._sources.accounting.jobs.entry_of(expected)
        return isinstance(entry, tuple) and self._end >= min(entry[2] or size, size)
