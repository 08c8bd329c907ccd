"""Reads cached blocks, and owns what is verified of them.

Bytes that pass through the daemon are checksummed each time. Those that go by ``sendfile``, or by
a client's own read, rest on an earlier checksum, which holds for the pages that were in memory
then and not for the disk under them. It ends when a page is seen to be gone, when the file's time
of change differs, and after ``_VERIFIED_FOR_S``, since another program may have brought a page
back from the disk unseen.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from functools import partial

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.cache.index import CacheIndex, file_of
from cacheproxy._daemon.store.files import CHUNK_BYTES, SMALL_BYTES, DamagedBlockError, seal_ns

log = logging.getLogger(__name__)

_VERIFIED_FOR_S = 60.0
# The kernel stamps files by its tick. A second write within one would leave the time as it was.
_TICK_S = 0.01
_TICK_OF_WHOLE_SECONDS_S = 2.0
_FILES_AT_ONCE = 16
_JUST_FILLED_S = 1.0


def mark_unverified(block: Block) -> None:
    """Before anything that may bring its pages in from the disk."""
    block.verified_at = -math.inf


class BlockStore:
    def __init__(self, cache: CacheIndex, clock: Callable[[], float]) -> None:
        self._cache = cache
        self._volume = cache.volume
        self._files = cache.volume.files
        self._clock = clock
        self._has_warned = False

    def read_now(self, block: Block) -> memoryview | None:
        """A small block, checksummed. None if that would wait for the disk, or fails."""
        try:
            return self._files.read_small(block.file_id, block.owner.url, block.length)
        except (OSError, DamagedBlockError):
            mark_unverified(block)
            return None

    async def read_part(self, block: Block, fd: int, offset: int, count: int) -> bytearray:
        """At most ``SMALL_BYTES`` of an open file, checksummed."""
        if not block.running_crcs:
            await self.verify(block, fd, for_parts=True)
        # Missing pages must be noticed now: the kernel reads ahead of what is checksummed here.
        self.is_verified_through(block, fd)
        if count > SMALL_BYTES:
            count = SMALL_BYTES - offset % CHUNK_BYTES
        read = partial(self._files.read_part, file_of(block), offset, count, block.running_crcs)
        return await self._volume.read_by(read, count)

    async def may_send_file(self, block: Block, fd: int, count: int) -> bool:
        if self.is_verified_through(block, fd) and not block.was_granted:
            return True
        # From the disk, a range should not cost its whole block each time.
        if block.running_crcs and not self._files.is_in_memory(fd, block.length):
            return False
        await self.verify(block, fd, for_parts=count < block.length)
        return self.is_verified_through(block, fd)

    def was_verified(self, block: Block | None) -> bool:
        """As far as is known without a look at its file. Also whether it is still cached."""
        return (
            block is not None and self._is_recent(block) and block.owner.block(block.index) is block
        )

    def is_verified(self, block: Block) -> bool:
        """For a client, which checks the file's identity and time of change itself."""
        # Its bytes were checked as they arrived.
        is_new = block.prefetched and not block.verified_at and block.length <= SMALL_BYTES
        if is_new and self._clock() - block.used_at < _JUST_FILLED_S:
            block.verified_at, block.verified_mtime_ns = block.used_at, seal_ns(block.file_id)
        return self._is_recent(block) and self.is_resident(block)

    def is_verified_through(self, block: Block, fd: int) -> bool:
        """For a file that the daemon has open."""
        if self._is_recent(block) and self._files.is_unchanged_in_memory(
            fd, file_of(block), block.verified_mtime_ns
        ):
            return True
        mark_unverified(block)
        return False

    def is_resident(self, block: Block) -> bool:
        if not (is_resident := self._files.is_resident(block.file_id, block.length)):
            mark_unverified(block)
        return is_resident

    async def verify(self, block: Block, fd: int, *, for_parts: bool = False) -> None:
        """Checksum the whole file. Raises ``OSError`` and ``DamagedBlockError``."""
        mark_unverified(block)
        block.was_granted = False
        began_at, modified_ns = self._clock(), os.fstat(fd).st_mtime_ns
        age_s = abs(time.time_ns() - modified_ns) / 1e9
        if age_s < _TICK_S:
            await asyncio.sleep(_TICK_S - age_s)
        check = partial(self._files.verify, file_of(block), for_parts and not block.running_crcs)
        block.running_crcs = await self._volume.on_a_thread(check) or block.running_crcs
        if modified_ns % 10**9 or age_s >= _TICK_OF_WHOLE_SECONDS_S:
            block.verified_at, block.verified_mtime_ns = began_at, modified_ns
            if not self._has_warned and not self._files.is_in_memory(fd, block.length):
                self._has_warned = True
                log.warning(
                    "a block that was just read does not show in the page cache. While that lasts "
                    "each read is checksummed, which is slower: check that memory is not short, "
                    "and that the file system and any sandbox allow mincore"
                )

    async def verify_all(self, blocks: list[Block]) -> None:
        """Those that prove damaged leave the cache."""
        has_hinted = False
        for start in range(0, len(blocks), _FILES_AT_ONCE):
            if not self._volume.is_healthy:
                return
            some, now = blocks[start : start + _FILES_AT_ONCE], self._clock()
            if not (rest := [block for block in some if not self._verify_at_once(block, now)]):
                await asyncio.sleep(0)
                continue
            if not has_hinted and rest[0].length <= SMALL_BYTES:
                # Its file has left the page cache, and then the next ones have too.
                has_hinted = True
                await self._volume.bring_in([block.file_id for block in blocks[start:]])
            await asyncio.gather(*map(self._open_and_verify, rest))

    def _is_recent(self, block: Block) -> bool:
        return 0 <= self._clock() - block.verified_at < _VERIFIED_FOR_S

    def _verify_at_once(self, block: Block, now: float) -> bool:
        if block.length > SMALL_BYTES or not self._files.is_sound_and_sealed(*file_of(block)):
            return False
        block.verified_at, block.verified_mtime_ns = now, seal_ns(block.file_id)
        return True

    async def _open_and_verify(self, block: Block) -> None:
        try:
            fd = await self._volume.open(file_of(block))
            try:
                await self.verify(block, fd)
            finally:
                self._volume.close(block.file_id, fd)
        except (OSError, DamagedBlockError) as error:
            self._cache.note_unreadable(block, error)
