"""One read of one version. Each block comes from the disk, from a fill, or straight through."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cacheproxy._daemon.blocks import Block, block_length, blocks_between
from cacheproxy._daemon.cache.index import Reservation
from cacheproxy._daemon.counters import ReadResult
from cacheproxy._daemon.fill.fill import Fill
from cacheproxy._daemon.fill.passthrough import Passthrough
from cacheproxy._daemon.fill.verification import refuse_if_failed
from cacheproxy._daemon.read.progress import Progress
from cacheproxy._daemon.store.files import SMALL_BYTES, DamagedBlockError
from cacheproxy._daemon.tasks import shareable
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError

# The most that a paused reader holds in memory.
PIECE_BYTES = SMALL_BYTES
# After this many losses of one block, the reader stops relying on the cache for it.
_MOST_SETBACKS = 2
_MOST_BLOCKS_TO_SURVEY = 4096


class FileSpan(NamedTuple):
    """Valid until the read's next call."""

    fd: int
    offset: int
    length: int
    # To be asked again after any wait, in which the file may have left the page cache.
    is_verified: Callable[[], bool]


Piece = bytes | bytearray | FileSpan


@dataclass(eq=False)
class Read(Progress, AbstractContextManager["Read", None]):
    """Counted with its first piece, so that one which is opened and dropped leaves no trace."""

    _fetch: ReadResult | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.info = self._cached.info
        self._position = self.start
        self._has_begun = False
        self._setbacks = 0
        self._fill: Fill | None = None
        self._through: Passthrough | None = None
        self._open_file: tuple[Block, int] | None = None
        self.result: ReadResult = self._fetch or self._survey()
        self._enter_block()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def next(self, *, spans: bool = False) -> Piece | None:
        """The next piece, or None at the end. With ``spans`` it may be a stretch of a file."""
        self._close_file()
        position = self._position
        if position == self.end:
            if not self._has_begun:
                self._note_piece(0, 0)
            return None
        index, offset = divmod(position, BLOCK_BYTES)
        count = min(self.end - position, BLOCK_BYTES - offset)
        try:
            piece = await self._piece(index, count, spans)
            refuse_if_failed(self._cached)
        except CacheProxyError as error:
            self._sources.accounting.counters.read_errors[error.code] += 1
            raise
        length = piece.length if isinstance(piece, FileSpan) else len(piece)
        self._position += length
        self._note_piece(index, count - length)
        return piece

    async def make_up_for(
        self, unsent_bytes: int, error: Exception | None
    ) -> AsyncGenerator[bytes | bytearray]:
        """The end of the latest span, whose file failed with ``error`` or is verified no more."""
        assert self._open_file is not None
        block, fd = self._open_file
        end = self._position - block.start
        while unsent_bytes and error is None:
            try:
                part = await self._sources.store.read_part(
                    block, fd, end - unsent_bytes, unsent_bytes
                )
            except (OSError, DamagedBlockError) as failure:
                error = failure
            else:
                unsent_bytes -= len(part)
                yield part
        self._close_file()
        if error is None:
            return
        self._sources.cache.note_unreadable(block, error)
        wanted = range(self._position - unsent_bytes, self._position)
        with closing(self._pass_through(wanted)) as through:
            while unsent_bytes:
                piece = await through.read(PIECE_BYTES)
                unsent_bytes -= len(piece)
                yield piece

    def close(self) -> None:
        self._close_file()
        self._leave_block(to_end=False)
        self._sources.accounting.record_wait(self._purpose)

    def _survey(self) -> ReadResult:
        result: ReadResult = "hit"
        for index in blocks_between(self.start, self.end)[:_MOST_BLOCKS_TO_SURVEY]:
            if (block := self._cached.covering(wanted := self._wanted(index))) is not None:
                is_prefetched = self._sources.accounting.is_prefetched(block)
            elif (fill := self._sources.fetcher.get(self._cached, wanted)) is None:
                return "miss"
            else:
                is_prefetched, result = fill.prefetched, result if fill.is_whole else "waited"
            if result == "hit" and is_prefetched:
                result = "prefetched"
        return result

    def _enter_block(self) -> None:
        """Have this block, and those that read-ahead calls for, under way."""
        index = self._position // BLOCK_BYTES
        if self._cached.covering(self._wanted(index)) is None:
            self._hold_fill(index)
        self.read_ahead(self._position)

    def _leave_block(self, *, to_end: bool) -> None:
        self._setbacks = 0
        self._let_go_of_fill(to_end=to_end)
        if self._through is not None:
            self._through.close()
            self._through = None

    def _hold_fill(self, index: int) -> Fill:
        reservation = Reservation(self._purpose.priority)
        fetcher, cached = self._sources.fetcher, self._cached
        fill = fetcher.get(cached, self._wanted(index))
        self._fill = fill or fetcher.join(self._url, cached, self._span(index), reservation)
        self._fill.holders += 1
        return self._fill

    def _let_go_of_fill(self, *, to_end: bool) -> None:
        if self._fill is not None:
            self._sources.fetcher.let_go(self._fill, to_end=to_end)
            self._fill = None

    async def _piece(self, index: int, count: int, spans: bool) -> Piece:
        while self._setbacks < _MOST_SETBACKS:
            refuse_if_failed(self._cached)
            if (block := self._cached.covering(self._wanted(index))) is not None:
                self._let_go_of_fill(to_end=False)
                piece = await self._from_disk(block, self._position - block.start, count, spans)
            else:
                fill = self._fill or self._hold_fill(index)
                piece = await self._from_fill(fill, self._position - fill.span.start, count)
            if piece is not None:
                return piece
        with self._sources.accounting.waiting(self._purpose):
            if self._through is None:
                wanted = range(self._position, self._position + count)
                self._through = self._pass_through(wanted)
            passed = await self._through.read(PIECE_BYTES)
        self._sources.accounting.counters.uncached_bytes += len(passed)
        return passed

    def _pass_through(self, wanted: range) -> Passthrough:
        is_whole = self.end - self.start == self._cached.size
        return Passthrough(self._sources.fetcher, self._url, self._cached, wanted, is_whole)

    async def _from_fill(self, fill: Fill, offset: int, count: int) -> Piece | None:
        if fill.available <= offset and not fill.has_ended:
            with self._sources.accounting.waiting(self._purpose), self._catching_up():
                while fill.available <= offset and not fill.has_ended:
                    await fill.changed()
        if fill.error is not None:
            raise shareable(fill.error)
        if fill.body is not None and fill.available > offset:
            end = min(offset + count, offset + PIECE_BYTES, fill.available)
            # A slice is a copy, so a paused reader does not keep the whole block in memory.
            return fill.body if end - offset == fill.length else fill.body[offset:end]
        self._let_go_of_fill(to_end=False)
        if not fill.is_stored:
            self._setbacks = _MOST_SETBACKS
        elif self._cached.covering(fill.span) is None:
            self._setbacks += 1
        return None

    async def _from_disk(self, block: Block, offset: int, count: int, spans: bool) -> Piece | None:
        volume, store = self._sources.cache.volume, self._sources.store
        try:
            if block.length <= PIECE_BYTES:
                body = await volume.read(block)
                return body if count == block.length else body[offset : offset + count]
            fd = await volume.open(block)
            self._open_file = (block, fd)
            if spans and count > PIECE_BYTES and await store.may_send_file(block, fd, count):
                is_verified = partial(store.is_verified_through, block, fd)
                return FileSpan(fd, block.offset + offset, count, is_verified)
            part = await store.read_part(block, fd, offset, count)
            self._close_file()
            return part
        except (OSError, DamagedBlockError) as error:
            self._close_file()
            self._sources.cache.note_unreadable(block, error)
            is_kept = self._sources.cache.holds(block)
            self._setbacks = _MOST_SETBACKS if is_kept else self._setbacks + 1
            if not self._has_begun:
                self.result = "miss"
            return None

    def _close_file(self) -> None:
        if self._open_file is not None:
            block, fd = self._open_file
            self._sources.cache.volume.close(block, fd)
            self._open_file = None

    def _expect_again(self, index: int) -> None:
        """A read that was opened beside this one may have taken the entry."""
        purpose = self._purpose
        purpose.expected = self._sources.accounting.expect(purpose.entry, index, purpose.job)

    def _note_piece(self, index: int, left_in_block: int) -> None:
        cached, accounting = self._cached, self._sources.accounting
        is_first, self._has_begun = not self._has_begun, True
        if is_first:
            accounting.record_reads(self.result, self.end - self.start)
            self._expect_again(index)
        is_last = self._position == self.end
        # A small object is spoken for with its first piece, a large one block by block.
        if is_first if cached.size <= BLOCK_BYTES else not left_in_block:
            self.note_block(index, is_last=is_last or cached.size <= BLOCK_BYTES)
        if not left_in_block:
            block_end = index * BLOCK_BYTES + block_length(cached.size, index)
            self._leave_block(to_end=self._position == block_end)
            if not is_last:
                self._enter_block()
