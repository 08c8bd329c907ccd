"""Reads cached blocks, and owns what is verified of them.

Bytes that pass through the daemon are checksummed each time. Those that go by ``sendfile``, or by
a client's own read, rest on an earlier checksum, which holds for the pages that were in memory
then and not for the disk under them. It ends when a page is seen to be gone, when the file's time
of change differs, and after ``_VERIFIED_FOR_S``, since another program may have brought a page
back from the disk unseen. Whoever of ours reads the disk, a client too, ends it first.
"""

import asyncio
import logging
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.store.files import CHUNK_BYTES, SMALL_BYTES, DamagedBlockError
from cacheproxy._protocol.blockfile import ON_DISK, UNCHECKED, VERIFIED

log = logging.getLogger(__name__)

_VERIFIED_FOR_S = 60.0
# A slot's byte has the period of its verification, and above that whether a client that
# cannot see the page cache was granted it since.
_PERIOD_S = 4.0
_LAST_PERIOD = 127
_GRANTED = 128
_FILES_AT_ONCE = 16
_JUST_FILLED_S = 1.0
_MOST_BLOCKS_READ_IN_PARTS = 32_768
# So many reads of a part cost as much as a checksum of the block, which lets clients read it.
_PARTS_TO_VERIFY_AGAIN = 8
_MOST_DOUBTS = 65_536


class Ticket(NamedTuple):
    """When a client was sent to some files: by the clock, and by the count of doubts."""

    at: float
    doubts: int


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
        self._unverified_parts: LRUCache[int, int] = LRUCache(_MOST_BLOCKS_READ_IN_PARTS)
        # By slot, the number of its latest doubt. One that is not here had none after the last
        # that was forgotten.
        self._doubted: dict[int, int] = {}
        self._doubts = self._forgotten_doubts = 0
        self._has_warned = False

    def mark_unverified(self, block: Block) -> None:
        """Before anything that may bring its pages in from the disk."""
        if self._cache.holds(block):
            self._table.verified[block.slot] = _GRANTED
            if len(self._doubted) == _MOST_DOUBTS:
                self._doubted, self._forgotten_doubts = {}, self._doubts
            self._doubted[block.slot] = self._doubts = self._doubts + 1

    def grant(
        self, blocks: list[Block], *, to_load: bool, is_blind: bool
    ) -> tuple[list[int], Ticket]:
        """What a client is told of each. It checks the file's time of change itself.

        Only ``to_load`` may it read the disk. One that ``is_blind`` cannot see the page cache, so
        a read of its that fails for a missing page brings that in.
        """
        for block in blocks if to_load else ():
            self.mark_unverified(block)
        now = self._clock()
        oldest, marks = self._oldest_period(now), self._table.verified
        states = [
            VERIFIED
            if marks[block.slot] % _GRANTED >= oldest or self._verify_if_just_filled(block, now)
            else UNCHECKED
            for block in blocks
        ]
        for place, block in enumerate(blocks if is_blind else ()):
            if not self._files[block.disk].is_resident(block):
                self.mark_unverified(block)
                states[place] = ON_DISK
            marks[block.slot] |= _GRANTED
        return states, Ticket(now, self._doubts)

    def mark_checked(self, blocks: Iterable[Block], ticket: Ticket) -> None:
        """A client has checksummed them. That holds unless anyone may have read the disk since."""
        period, holds = self._period(ticket.at), self._cache.holds
        for block in blocks:
            last_doubt = self._doubted.get(block.slot, self._forgotten_doubts)
            if last_doubt <= ticket.doubts and holds(block):
                self._table.verified[block.slot] = period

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
        if not self.is_verified_through(block, fd) and self._is_worth_verifying(block, fd):
            await self.verify(block, fd)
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

    def was_verified(self, block: Block) -> bool:
        """As far as is known without a look at its file. Also whether it is still cached."""
        oldest = self._oldest_period(self._clock())
        return self._table.verified[block.slot] % _GRANTED >= oldest and self._cache.holds(block)

    def is_verified_through(self, block: Block, fd: int) -> bool:
        """For a file that the daemon has open."""
        if self.was_verified(block) and self._files[block.disk].is_unchanged_in_memory(fd, block):
            return True
        self.mark_unverified(block)
        return False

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
        """Those that prove damaged leave the cache, and the others have their seals again."""
        for start in range(0, len(blocks), _FILES_AT_ONCE):
            some = blocks[start : start + _FILES_AT_ONCE]
            healthy = (block for block in some if self._volume[block.disk].is_healthy)
            await asyncio.gather(*map(self._open_and_verify, healthy))

    def _period(self, now: float) -> int:
        period = 1 + int((now - self._first_period_at) // _PERIOD_S)
        if period <= _LAST_PERIOD:
            return max(0, period)
        # Rather than let a period's number come again, all is verified once more.
        self._first_period_at = now
        self._table.verified = array("B", bytes(len(self._table.verified)))
        return 1

    def _oldest_period(self, now: float) -> int:
        """Of those whose verifications still hold."""
        return max(1, self._period(now) + 1 - int(_VERIFIED_FOR_S / _PERIOD_S))

    def _mark_verified(self, block: Block, at: float) -> None:
        period = self._period(at)
        if self._cache.holds(block):
            self._table.verified[block.slot] = period

    def _verify_if_just_filled(self, block: Block, now: float) -> bool:
        """Its bytes were checked as they arrived."""
        eviction = self._cache.eviction
        is_new = eviction.prefetched[block.slot] and not self._table.verified[block.slot]
        if not is_new or block.length > SMALL_BYTES:
            return False
        if eviction.unused_for_s(block, now) >= _JUST_FILLED_S:
            return False
        self._mark_verified(block, now - _JUST_FILLED_S)
        return True

    def _is_worth_verifying(self, block: Block, fd: int) -> bool:
        parts = self._unverified_parts.pop(block.slot, 0) + 1
        if parts < _PARTS_TO_VERIFY_AGAIN:
            self._unverified_parts[block.slot] = parts
            return False
        return self._files[block.disk].is_in_memory(fd, block)

    async def _open_and_verify(self, block: Block) -> None:
        try:
            fd = await self._volume.open(block)
            try:
                await self.verify(block, fd)
            finally:
                self._volume.close(block, fd)
        except (OSError, DamagedBlockError) as error:
            self._cache.note_unreadable(block, error)
