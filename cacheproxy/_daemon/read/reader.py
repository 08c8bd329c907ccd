"""The way in for readers: decide on a version, then open a read of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cachetools import LRUCache

from cacheproxy._daemon.access import Access, AllowedUrl
from cacheproxy._daemon.blocks import Block, CachedObject, block_span, blocks_between, overlap
from cacheproxy._daemon.cache.index import Reservation
from cacheproxy._daemon.counters import ReadResult
from cacheproxy._daemon.fill.finder import Finder, Found, Need
from cacheproxy._daemon.model import ObjectInfo, folder_of, url_of
from cacheproxy._daemon.prefetch.autowarm import AutoWarm
from cacheproxy._daemon.read.accounting import Purpose
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._daemon.read.stream import PIECE_BYTES, Read
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError, OriginUnavailableError
from cacheproxy._protocol.ranges import OPENING_BYTES, ByteRange
from cacheproxy._protocol.urls import ObjectUrl

_NO_END = 2**62
_OPENING = (0, OPENING_BYTES)
_MOST_LARGE_FOLDERS = 1024
_MOST_BYTES_TO_BRING_IN = 16 * 2**20

Hit = tuple[ObjectInfo, memoryview, ReadResult]


@dataclass(eq=False)
class Reader(Sources):
    _finder: Finder
    _access: Access
    _auto_warm: AutoWarm

    def __post_init__(self) -> None:
        # By folder, of the last object that was opened. If so, the next is asked for by range.
        self._is_large: LRUCache[str, bool] = LRUCache(_MOST_LARGE_FOLDERS)

    def now(self, text: str, job: str | None) -> Hit | None:
        """A small object, if it can be served without waiting for anything."""
        expected = self.accounting.expect(text, 0, job)
        since = expected and expected.since
        block = self._only_block(text, self.accounting.clock(), since, PIECE_BYTES)
        if block is None or (body := self.store.read_now(block)) is None:
            return None
        return (
            self.cache.table.info(block.slot),
            body,
            self.accounting.record_hits([block], expected),
        )

    def many_now(self, urls: list[str], job: str | None, send: Callable[[memoryview], bool]) -> int:
        """Send the first objects while ``now`` would serve them and ``send`` says to go on.

        Returns how many were sent.
        """
        sent = []
        try:
            for block in self.blocks_of(urls, job, self.accounting.clock(), PIECE_BYTES):
                if block is None or (body := self.store.read_now(block)) is None:
                    break
                sent.append(block)
                if not send(body):
                    break
                del body  # So that its memory can take the next.
        finally:
            self.accounting.record_batch(sent, job)
        return len(sent)

    async def bring_in(self, urls: list[str]) -> int:
        """If the first is a small cached object, have the disk read it and those after it.

        Returns how many of the URLs that covers.
        """
        files, room_bytes, count = [], _MOST_BYTES_TO_BRING_IN, 0
        for small in map(self.cache.small_block, urls):
            block = small if small is not None and small.length <= PIECE_BYTES else None
            if room_bytes < 0 or (block is None and not count):
                break
            count += 1
            if block is not None:
                # Its pages may now come from the disk, unchecked if the reader leaves.
                self.store.mark_unverified(block)
                files.append(block)
                room_bytes -= block.length
        await self.cache.volume.bring_in(files)
        return count

    def blocks_of(
        self, urls: list[str], job: str | None, until: float, most_bytes: int = BLOCK_BYTES
    ) -> Iterator[Block | None]:
        """Each object's only block, if it is a hit until then."""
        for expected, run in self.accounting.runs(urls, job):
            since = expected and expected.since
            for url in urls[run]:
                yield self._only_block(url, until, since, most_bytes)

    async def stat(
        self, asked: ObjectUrl, *, fresh: bool = False, complete: bool = False
    ) -> ObjectInfo:
        url, text = self._access.allow(asked), str(asked)
        purpose = self.accounting.purpose(text, 0, None)
        info = (await self._find(url, None, range(0), purpose, fresh)).cached.info
        if complete and not info.complete:
            return await self._finder.complete_info(url, text, info)
        return info

    async def open(
        self,
        asked: ObjectUrl,
        byte_range: ByteRange | None = None,
        *,
        fresh: bool = False,
        job: str | None = None,
    ) -> Read:
        """The caller closes the result."""
        text = str(asked)
        start, end = byte_range or (0, None)
        entry = text if byte_range is None or start is None else (text, start, end)
        purpose = self.accounting.purpose(entry, (start or 0) // BLOCK_BYTES, job)
        try:
            url = self._access.allow(asked)
            arrived_at = self.accounting.clock()
            need = self._need(text, start, end, purpose)
            stretch = range(_NO_END) if start is None else range(start, end or _NO_END)
            cached, fetch = await self._find(url, need, stretch, purpose, fresh)
            is_past_end = byte_range is not None and (start or 0) >= cached.size
            if is_past_end and cached.checked_at < arrived_at:
                # It may have grown.
                cached, fetch = await self._find(url, need, stretch, purpose, True)
            bounds = (0, cached.size) if byte_range is None else byte_range.within(cached.size)
        except CacheProxyError as error:
            self.accounting.counters.read_errors[error.code] += 1
            self.accounting.record_wait(purpose)
            raise
        if (start, end) == _OPENING:
            self._is_large[folder_of(text)] = cached.size > BLOCK_BYTES
        read = Read(self, url, cached, *bounds, purpose, fetch)
        if read.result == "miss" and purpose.expected is None:
            self._auto_warm.note_miss(url)
        return read

    def _only_block(self, text: str, until: float, since: float | None, limit: int) -> Block | None:
        block = self.revalidator.lookup_small(text, until, since)
        return block if block and block.length <= limit and self._access.may_read(text) else None

    def _need(self, text: str, start: int | None, end: int | None, purpose: Purpose) -> Need | None:
        if start is None:
            return None  # Which block holds the last bytes depends on the size.
        known = self.cache.get(text)
        may_be_small = known is None or known.size <= BLOCK_BYTES
        at_once = may_be_small and (start, end) == (0, None)
        # Any other range suggests a large object, of which no more than its blocks may be fetched.
        is_opening = (start, end) == _OPENING
        may_be_all = may_be_small and is_opening and not self._is_large.get(folder_of(text))
        span = block_span(None, start // BLOCK_BYTES)
        expected, now = purpose.expected, self.accounting.clock()
        # Where the version is known, the read itself fetches what it lacks.
        if expected and not may_be_all and not self.revalidator.lookup(text, now, expected.since):
            span = expected.plan.first_span(purpose.entry, known)
        return Need(span, at_once, Reservation(purpose.priority), may_be_all)

    async def _find(
        self, url: AllowedUrl, need: Need | None, stretch: range, purpose: Purpose, fresh: bool
    ) -> Found:
        text = url_of(purpose.entry)
        began_at, now = purpose.expected and purpose.expected.since, self.accounting.clock()
        cached = None if fresh else self.revalidator.lookup(text, now, began_at)
        # While the index loads, more of a large object may be on its way in.
        if cached is not None and (cached.is_whole or not self._finder.is_loading):
            return Found(cached)
        origins = self.fetcher.origins
        may_be_stale = origins.settings.serve_stale and not fresh
        if may_be_stale and origins.client(url).is_down and (cached := self._stale(text, stretch)):
            self._finder.ask_unless_asked(url, text)
            return Found(cached)
        try:
            with self.accounting.waiting(purpose):
                return await self._finder.find(url, text, need, began_at, recheck=fresh)
        except OriginUnavailableError:
            if may_be_stale and (cached := self._stale(text, stretch)):
                return Found(cached)
            raise

    def _stale(self, text: str, stretch: range) -> CachedObject | None:
        """An expired version whose wanted bytes are all here, and that nothing has contradicted."""
        cached = self.cache.get(text)
        if cached is None or not cached.checked_at:
            return None
        indexes = blocks_between(stretch.start, min(stretch.stop, cached.size))
        parts = (overlap(stretch, block_span(cached.size, index)) for index in indexes)
        if stretch and not all(map(cached.covering, parts)):
            return None
        self.accounting.counters.stale_reads += 1
        return cached
