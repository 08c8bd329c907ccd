"""A reader's way through a stretch of one version: what it has passed, and what comes next."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_length, block_span, overlap
from cacheproxy._daemon.policy.plan import Expected
from cacheproxy._daemon.policy.readahead import blocks_ahead
from cacheproxy._daemon.prefetch.manifest import manifest_of
from cacheproxy._daemon.read.accounting import Purpose
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._protocol.blockfile import BLOCK_BYTES


@dataclass(eq=False)
class Progress:
    """All that a direct read has in the daemon. A ``Read`` also delivers the bytes."""

    _sources: Sources
    _url: AllowedUrl
    _cached: CachedObject
    start: int
    end: int
    _purpose: Purpose

    def __post_init__(self) -> None:
        self._earlier_bytes = 0
        # What read-ahead found no memory for.
        self._unstarted = range(0)
        if self._cached.size > BLOCK_BYTES or self.end - self.start < self._cached.size:
            self._earlier_bytes = self._sources.runs.note(self._cached.url, self.start, self.end)
        self._is_in_sequence = self.start == 0 or self._earlier_bytes > 0

    def read_ahead(self, position: int) -> None:
        if (size := self._cached.size) > BLOCK_BYTES:
            # More than a share of the cache would be evicted before it is read.
            cache_bytes = self._sources.cache.space.limit_bytes // 4
            memory_bytes = self._sources.fetcher.memory.background_bytes - BLOCK_BYTES
            read, room_bytes = range(self.start, self.end), min(cache_bytes, memory_bytes)
            self._unstarted = blocks_ahead(position, read, size, self._earlier_bytes, room_bytes)
            self._start_ahead()

    def _catching_up(self) -> AbstractContextManager[None]:
        """For a wait. A quick reader passes blocks before the disk has freed their memory."""
        if not self._unstarted or self._start_ahead():
            return nullcontext()
        return self._sources.fetcher.memory.offering(self._start_ahead)

    def note_block(self, index: int, *, is_last: bool) -> None:
        cached, expected = self._cached, self._purpose.expected
        block_start, finished = index * BLOCK_BYTES, False
        start, end = max(self.start, block_start), min(self.end, block_start + BLOCK_BYTES)
        to_end = end == block_start + block_length(cached.size, index)
        if expected is not None:
            finished = is_last and self._finishes(expected)
            to_end = finished or (to_end and (start == block_start or self._is_in_sequence))
            manifest_of(expected).note_block(expected.position, index)
        block = cached.covering(wanted := self._wanted(index))
        blocks, accounting = [block] if block else [], self._sources.accounting
        accounting.advance(blocks, end - start, expected, finished=finished, to_end=to_end)
        if block is None and (fill := self._sources.fetcher.get(cached, wanted)) is not None:
            fill.prefetched = False
            fill.read = expected if to_end else None

    def _wanted(self, index: int) -> range:
        """Its bytes in one block, or all of a block beyond its end."""
        block = block_span(self._cached.size, index)
        return overlap(range(self.start, self.end), block) or block

    def _span(self, index: int) -> range:
        """What is fetched for those."""
        if (expected := self._purpose.expected) is None:
            return block_span(self._cached.size, index)
        return expected.plan.span_to_fetch(self._purpose.entry, index, self._cached.size)

    def _start_ahead(self) -> bool:
        """False if memory ran out. Each block is tried once, so one that fails makes no loop."""
        cached, cache, fetcher = self._cached, self._sources.cache, self._sources.fetcher
        if not (cache.volume.takes_writes and cache.is_current(cached)):
            self._unstarted = range(0)
        for later in self._unstarted:
            if fetcher.is_missing(cached, self._wanted(later)) and not fetcher.start_ahead(
                self._url, cached, self._span(later), self._purpose.priority
            ):
                return False
            self._unstarted = self._unstarted[1:]
        return True

    def _finishes(self, expected: Expected) -> bool:
        """Whether this read is the last that its entry stands for."""
        size = self._cached.size
        if self.end == size and self._is_in_sequence:
            return True
        entry = manifest_of(expected).entry_at(expected.position)
        return isinstance(entry, tuple) and self.end >= min(entry[2] or size, size)
