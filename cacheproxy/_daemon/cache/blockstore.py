"""Reads cached blocks, and owns what is verified of them.

Bytes that pass through the daemon are checksummed each time. Those that go by ``sendfile``, or by
a client's own read, rest on an earlier checksum, which holds for the pages that were in memory
then and not for the disk under them. It ends when a page is seen to be gone, when the file's time
of change differs, and after ``_VERIFIED_FOR_S``, since another program may have brought a page
back from the disk unseen.
"""

import asyncio
import logging
from array import array
from collections.abc import Callable, Sequence
from functools import partial

from cachetools import LRUCache

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.store.files import CHUNK_BYTES, SMALL_BYTES, DamagedBlockError

log = logging.getLogger(__name__)

_VERIFIED_FOR_S = 60.0
# A slot's byte has the period of its verification, and above that whether it was granted since.
_PERIOD_S = 4.0
_LAST_PERIOD = 127
_GRANTED = 128
_FILES_AT_ONCE = 16
_JUST_FILLED_S = 1.0
_MOST_BLOCKS_READ_IN_PARTS = 32_768


class BlockStore:
    def __init__(self, cache: CacheIndex, clock: Callable[[], float]) -> None:
        self._cache = cache
        self._volume = cache.volume
        self._files = cache.volume.files
        self._clock = clock
        self._table = cache.table
        self._first_period_at = clock()
        # What a part of a large block is checked against, once one has been read.
        self._running_crcs: LRUCache[Block, Sequence[int]] = LRUCache(_MOST_BLOCKS_READ_IN_PARTS)
        self._has_warned = False

    def mark_unverified(self, block: Block) -> None:
        """Before anything that may bring its pages in from the disk."""
        if self._cache.holds(block):
            self._table.verified[block.slot] = _GRANTED

    def mark_granted(self, block: Block) -> None:
        """A client was sent to the file. Its failed read would bring pages in from the disk."""
        if self._cache.holds(block):
            self._table.verified[block.slot] |= _GRANTED

    def read_now(self, block: Block) -> memoryview | None:
        """A small block, checksummed. None if that would wait for the disk, or fails."""
        try:
            return self._files[block.disk].read_small(block)
        except (OSError, DamagedBlockError):
            self.mark_unverified(block)
            return None

    async def read_part(self, block: Block, fd: int, offset: int, count: int) -> bytearray:
        """At most ``SMALL_BYTES`` of an open file, checksummed."""
        crcs = self._running_crcs.get(block) or await self.verify(block, fd, for_parts=True)
        # Missing pages must be noticed now: the kernel reads ahead of what is checksummed here.
        self.is_verified_through(block, fd)
        if count > SMALL_BYTES:
            count = SMALL_BYTES - offset % CHUNK_BYTES
        read = partial(self._files[block.disk].read_part, block, offset, count, crcs)
        return await self._volume[block.disk].read_by(read, count)

    async def may_send_file(self, block: Block, fd: int, count: int) -> bool:
        if self.is_verified_through(block, fd) and self._table.verified[block.slot] < _GRANTED:
            return True
        # From the disk, a range should not cost its whole block each time.
        if block in self._running_crcs and not self._files[block.disk].is_in_memory(fd, block):
            return False
        await self.verify(block, fd, for_parts=count < block.length)
        return self.is_verified_through(block, fd)

    def was_verified(self, block: Block | None) -> bool:
        """As far as is known without a look at its file. Also whether it is still cached."""
        return block is not None and self._is_recent(block)

    def is_verified(self, block: Block) -> bool:
        """For a client, which checks the file's identity and time of change itself."""
        # Its bytes were checked as they arrived.
        eviction = self._cache.eviction
        is_new = eviction.prefetched[block.slot] and not self._table.verified[block.slot]
        is_new = is_new and block.length <= SMALL_BYTES
        if is_new and eviction.unused_for_s(block, self._clock()) < _JUST_FILLED_S:
            self._mark_verified(block, self._clock() - _JUST_FILLED_S)
        return self._is_recent(block) and self.is_resident(block)

    def is_verified_through(self, block: Block, fd: int) -> bool:
        """For a file that the daemon has open."""
        if self._is_recent(block) and self._files[block.disk].is_unchanged_in_memory(fd, block):
            return True
        self.mark_unverified(block)
        return False

    def is_resident(self, block: Block) -> bool:
        if not (is_resident := self._files[block.disk].is_resident(block)):
            self.mark_unverified(block)
        return is_resident

    async def verify(self, block: Block, fd: int, *, for_parts: bool = False) -> Sequence[int]:
        """Checksum the whole file. Raises ``OSError`` and ``DamagedBlockError``."""
        self.mark_unverified(block)
        began_at = self._clock()
        volume = self._volume[block.disk]
        crcs = await volume.on_a_thread(partial(volume.files.verify, block, for_parts))
        if crcs:
            self._running_crcs[block] = crcs
        self._mark_verified(block, began_at)
        if not self._has_warned and not self._files[block.disk].is_in_memory(fd, block):
            self._has_warned = True
            log.warning(
                "a block that was just read does not show in the page cache. While that lasts "
                "each read is checksummed, which is slower: check that memory is not short, "
                "and that the file system and any sandbox allow mincore"
            )
        return crcs

    async def verify_all(self, blocks: list[Block]) -> None:
        """Those that prove damaged leave the cache."""
        has_hinted = False
        for start in range(0, len(blocks), _FILES_AT_ONCE):
            some, now = blocks[start : start + _FILES_AT_ONCE], self._clock()
            if not self._volume.is_healthy:
                some = [block for block in some if self._volume[block.disk].is_healthy]
            if not (rest := [block for block in some if not self._verify_at_once(block, now)]):
                await asyncio.sleep(0)
                continue
            if not has_hinted and rest[0].length <= SMALL_BYTES:
                # Its file has left the page cache, and then the next ones have too.
                has_hinted = True
                await self._volume.bring_in(blocks[start:])
            await asyncio.gather(*map(self._open_and_verify, rest))

    def _period(self, now: float) -> int:
        period = 1 + int((now - self._first_period_at) // _PERIOD_S)
        if period <= _LAST_PERIOD:
            return max(0, period)
        # Rather than let a period's number come again, all is verified once more.
        self._first_period_at = now
        self._table.verified = array("B", bytes(len(self._table.verified)))
        return 1

    def _is_recent(self, block: Block) -> bool:
        now, then = self._period(self._clock()), self._table.verified[block.slot] % _GRANTED
        return then > 0 and (now - then) * _PERIOD_S < _VERIFIED_FOR_S and self._cache.holds(block)

    def _mark_verified(self, block: Block, at: float) -> None:
        period = self._period(at)
        if self._cache.holds(block):
            self._table.verified[block.slot] = period

    def _verify_at_once(self, block: Block, now: float) -> bool:
        if is_sound := block.length <= SMALL_BYTES and self._files[block.disk].is_sound_and_sealed(
            block
        ):
            self._mark_verified(block, now)
        return is_sound

    async def _open_and_verify(self, block: Block) -> None:
        try:
            fd = await self._volume.open(block)
            try:
                await self.verify(block, fd)
            finally:
                self._volume.close(block, fd)
        except (OSError, DamagedBlockError) as error:
            self._cache.note_unreadable(block, error)
