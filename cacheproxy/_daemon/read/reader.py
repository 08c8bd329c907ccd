"""The way in for readers: decide on a version, then open a read of it."""

from collections.abc import Callable, Iterator

from cacheproxy._daemon.access import Access, AllowedUrl
from cacheproxy._daemon.blocks import Block, CachedObject, blocks_between
from cacheproxy._daemon.cache.blockstore import mark_unverified
from cacheproxy._daemon.counters import ReadResult
from cacheproxy._daemon.fill.fetcher import Reservation
from cacheproxy._daemon.fill.revalidator import Extent, Found, Revalidator
from cacheproxy._daemon.model import Entry, ObjectInfo
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.prefetch.autowarm import AutoWarm
from cacheproxy._daemon.read.accounting import Waiting
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._daemon.read.stream import PIECE_BYTES, Purpose, Read
from cacheproxy._daemon.store.files import DamagedBlockError
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError, OriginUnavailableError
from cacheproxy._protocol.ranges import OPENING_BYTES, ByteRange
from cacheproxy._protocol.urls import ObjectUrl

_NO_END = 2**62
_OPENING = (0, OPENING_BYTES)
_MOST_LARGE_FOLDERS = 1024
_MOST_BYTES_TO_BRING_IN = 16 * 2**20

Hit = tuple[ObjectInfo, memoryview, ReadResult]


class Reader:
    def __init__(
        self,
        sources: Sources,
        revalidator: Revalidator,
        access: Access,
        origins: Origins,
        auto_warm: AutoWarm,
    ) -> None:
        self._sources = sources
        self._cache = sources.cache
        self._accounting = sources.accounting
        self._revalidator = revalidator
        self._access = access
        self._origins = origins
        self._auto_warm = auto_warm
        # Where the last object that was opened was large, so the next is asked for by range.
        self._large_folders: set[str] = set()

    def now(self, text: str, job: str | None) -> Hit | None:
        """A small object, if it can be served without waiting for anything."""
        cached = self._cache.objects.get(text)
        if cached is None or cached.size > PIECE_BYTES or (block := cached.block(0)) is None:
            return None
        now = self._accounting.clock()
        expected = self._accounting.expect(text, 0, job)
        began_at = None if expected is None else expected.since
        if self._revalidator.fresh(text, now, began_at) is None or not self._access.may_read(text):
            return None
        try:
            body = self._cache.volume.files.read_small(block.file_id, text, block.length)
        except (OSError, DamagedBlockError):
            mark_unverified(block)
            return None
        return cached.info, body, self._accounting.note_hit(block, expected, now)

    def many_now(self, urls: list[str], job: str | None, send: Callable[[memoryview], bool]) -> int:
        """Send the first objects while ``now`` would serve them and ``send`` says to go on.

        Returns how many were sent.
        """
        read, sent = self._cache.volume.files.read_small, []
        try:
            for block in self.blocks_of(urls, job, self._accounting.clock()):
                if block is None or block.length > PIECE_BYTES:
                    break
                try:
                    body = read(block.file_id, block.owner.url, block.length)
                except (OSError, DamagedBlockError):
                    mark_unverified(block)
                    break
                sent.append(block)
                if not send(body):
                    break
                del body  # So that its memory can take the next.
        finally:
            if sent:
                self._accounting.note_hits(sent, job)
        return len(sent)

    async def bring_in(self, urls: list[str]) -> int:
        """If the first is a small cached object, have the disk read it and those after it.

        Returns how many of the URLs that covers.
        """
        file_ids, room_bytes, count = [], _MOST_BYTES_TO_BRING_IN, 0
        for cached in map(self._cache.objects.get, urls):
            block = cached.block(0) if cached is not None and cached.size <= PIECE_BYTES else None
            if room_bytes < 0 or (block is None and not count):
                break
            count += 1
            if block is not None:
                # Its pages may now come from the disk, unchecked if the reader leaves.
                mark_unverified(block)
                file_ids.append(block.file_id)
                room_bytes -= block.length
        await self._cache.volume.bring_in(file_ids)
        return count

    def blocks_of(self, urls: list[str], job: str | None, until: float) -> Iterator[Block | None]:
        """Each allowed object's only block, if it stays fresh until then."""
        for expected, run in self._accounting.runs(urls, job):
            some, began_at = urls[run], None if expected is None else expected.since
            blocks = self._revalidator.fresh_blocks(some, until, began_at)
            if self._access.may_read_all(some):
                yield from blocks
            else:
                for url, block in zip(some, blocks, strict=True):
                    yield block if self._access.may_read(url) else None

    async def stat(self, url: AllowedUrl, *, fresh: bool, complete: bool) -> ObjectInfo:
        text = str(url)
        purpose = self._purpose(text, 0, None)
        info = (await self._find(url, text, None, range(0), purpose, fresh)).cached.info
        if complete and not info.complete:
            return await self._revalidator.complete_info(url, text, info)
        return info

    async def open(
        self,
        asked: ObjectUrl,
        byte_range: ByteRange | None,
        *,
        fresh: bool,
        job: str | None,
    ) -> Read:
        text = str(asked)
        start, end = byte_range or (0, None)
        entry = text if byte_range is None or start is None else (text, start, end)
        purpose = self._purpose(entry, (start or 0) // BLOCK_BYTES, job)
        try:
            url = self._access.allow(asked)
            arrived_at = self._accounting.clock()
            extent = self._want(text, start, end, purpose)
            stretch = range(_NO_END) if start is None else range(start, end or _NO_END)
            cached, fetch = await self._find(url, text, extent, stretch, purpose, fresh)
            is_past_end = byte_range is not None and (start or 0) >= cached.size
            if is_past_end and cached.checked_at < arrived_at:
                # It may have grown.
                cached, fetch = await self._find(url, text, extent, stretch, purpose, True)
            bounds = (0, cached.size) if byte_range is None else byte_range.within(cached.size)
        except CacheProxyError as error:
            self._accounting.counters.read_errors[error.code] += 1
            purpose.waiting.report()
            raise
        if (start, end) == _OPENING:
            self._note_opened(text, cached.size)
        read = Read(self._sources, url, cached, bounds, purpose, fetch)
        if read.result == "miss" and purpose.expected is None:
            self._auto_warm.note_miss(url)
        return read

    def _purpose(self, entry: Entry, index: int, job: str | None) -> Purpose:
        expected = self._accounting.expect(entry, index, job)
        waiting = Waiting(
            self._accounting.counters, None if expected is None else expected.plan.job
        )
        return Purpose(entry, job, expected, waiting)

    def _want(
        self, text: str, start: int | None, end: int | None, purpose: Purpose
    ) -> Extent | None:
        if start is None:
            return None  # Which block holds the last bytes depends on the size.
        known = self._cache.objects.get(text)
        may_be_small = known is None or known.size <= BLOCK_BYTES
        at_once = may_be_small and (start, end) == (0, None)
        # Any other range suggests a large object, of which no more than its blocks may be fetched.
        is_opening = (start, end) == _OPENING
        may_be_all = may_be_small and is_opening and _folder_of(text) not in self._large_folders
        return Extent(start // BLOCK_BYTES, at_once, Reservation(purpose.priority), may_be_all)

    def _note_opened(self, text: str, size: int) -> None:
        if len(self._large_folders) >= _MOST_LARGE_FOLDERS:
            self._large_folders.clear()
        (self._large_folders.add if size > BLOCK_BYTES else self._large_folders.discard)(
            _folder_of(text)
        )

    async def _find(
        self,
        url: AllowedUrl,
        text: str,
        extent: Extent | None,
        stretch: range,
        purpose: Purpose,
        recheck: bool,
    ) -> Found:
        expected = purpose.expected
        began_at = None if expected is None else expected.since
        if not recheck and (
            cached := self._revalidator.fresh(text, self._accounting.clock(), began_at)
        ):
            return Found(cached)
        may_be_stale = self._origins.settings.serve_stale and not recheck
        if (
            may_be_stale
            and self._origins.client(url).is_down
            and (cached := self._stale(text, stretch))
        ):
            self._revalidator.ask_unless_asked(url, text)
            return Found(cached)
        try:
            with purpose.waiting:
                return await self._revalidator.find(
                    url, text, extent, job_began_at=began_at, recheck=recheck
                )
        except OriginUnavailableError:
            if may_be_stale and (cached := self._stale(text, stretch)):
                return Found(cached)
            raise

    def _stale(self, text: str, stretch: range) -> CachedObject | None:
        """An expired version whose wanted bytes are all here, and that nothing has contradicted."""
        cached = self._cache.objects.get(text)
        if cached is None or not cached.checked_at:
            return None
        indexes = blocks_between(stretch.start, min(stretch.stop, cached.size))
        if stretch and not all(map(cached.block, indexes)):
            return None
        self._accounting.counters.stale_reads += 1
        return cached


def _folder_of(url: str) -> str:
    return url.rpartition("/")[0]
