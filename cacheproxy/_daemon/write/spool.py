"""The bytes of a write, kept on the disk until the origin says which version they are.

A spool is a row of pieces, each an unindexed file. Bytes that found no room leave a hole, which
costs a later fetch and never fails the write. Pieces are cut where blocks are expected to end,
so most become blocks as they are, and only the rest are copied.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass

from cacheproxy._daemon.blocks import StoredFile, block_count, block_length
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.store.files import DamagedBlockError
from cacheproxy._protocol.blockfile import BLOCK_BYTES

# Without memory for a block, a spool writes pieces of about this size.
_SMALL_PIECE_BYTES = 256 * 2**10
# A spool in use cannot be evicted, so reads keep the rest of the cache and of the memory for fills.
_DISK_SHARE = 0.75
_MEMORY_SHARE = 0.5
_DISK_PATIENCE_S = 5.0


class SpoolRoom:
    """The disk and memory that all spools share."""

    def __init__(self, cache: CacheIndex, memory: MemoryBudget) -> None:
        self._cache = cache
        self._memory = memory
        self.disk_bytes = 0
        self.memory_bytes = 0
        # Called before a write that the spools' share, or the cache's free space, cannot take.
        self.on_shortage: Callable[[], None] = lambda: None

    def take_buffer(self) -> bool:
        most = self._memory.limit_bytes * _MEMORY_SHARE
        if self.memory_bytes + BLOCK_BYTES > most or not self._memory.try_take(BLOCK_BYTES):
            return False
        self.memory_bytes += BLOCK_BYTES
        return True

    def give_back_buffer(self) -> None:
        self.memory_bytes -= BLOCK_BYTES
        self._memory.give_back(BLOCK_BYTES)

    async def write(self, url: str, body: bytearray) -> StoredFile | None:
        length, file, space = len(body), None, self._cache.space
        share_bytes = int(space.limit_bytes * _DISK_SHARE)
        if length > min(space.free_bytes, share_bytes - self.disk_bytes):
            self.on_shortage()
        if self.disk_bytes + length > share_bytes:
            return None
        self.disk_bytes += length
        try:
            async with asyncio.timeout(_DISK_PATIENCE_S):
                file = await self._cache.write_file(url, body)
        except TimeoutError:
            pass
        finally:
            if file is None:
                self.disk_bytes -= length
        return file

    async def read(self, file: StoredFile) -> bytearray | None:
        try:
            return await self._cache.volume.read(file)
        except (OSError, DamagedBlockError):
            return None

    def delete(self, file: StoredFile) -> None:
        self.hand_over(file)
        self._cache.volume.delete(file)

    def hand_over(self, file: StoredFile) -> None:
        self.disk_bytes -= file.length


@dataclass(slots=True, eq=False)
class _Piece:
    length: int
    # None for a hole. Once a piece is cut at either end, its file holds more than it.
    file: StoredFile | None = None
    skipped: int = 0


class Spool:
    def __init__(self, room: SpoolRoom, url: str, expected_offset: int = 0) -> None:
        self.url = url
        self.size = 0
        self._room = room
        self._expected_offset = expected_offset
        self._pieces: deque[_Piece] = deque()
        self._buffer = bytearray()
        self._has_memory = False
        # An origin may answer while its request's body is still being read. Each interruption
        # begins a new turn, and a ``tee`` of an earlier turn keeps nothing more.
        self._turn = 0

    def tee(self, chunks: AsyncIterable[bytes], offset: int = 0) -> AsyncIterator[bytes]:
        """Pass ``chunks`` on, and keep them as the bytes from ``offset``.

        Bytes that come twice leave a hole, since the origin may have kept either copy.
        """
        repeated = max(0, self.size - offset)
        self.truncate(offset)
        self._add_hole(offset + repeated - self.size)
        return self._keep(chunks, repeated, self._turn)

    def pause(self) -> None:
        """End the present ``tee``, and give its memory back."""
        self._turn += 1
        if self._buffer:
            self._pieces.append(_Piece(len(self._buffer)))
            self._buffer = bytearray()
        if self._has_memory:
            self._has_memory = False
            self._room.give_back_buffer()

    def truncate(self, size: int) -> None:
        """Keep only the first ``size`` bytes: those that the origin says it has."""
        self.pause()
        while self.size > size:
            piece = self._pieces[-1]
            cut = min(piece.length, self.size - size)
            piece.length -= cut
            self.size -= cut
            if not piece.length:
                self._drop(self._pieces.pop())

    def close(self) -> None:
        """Discard whatever has not been passed on."""
        self.truncate(0)

    def evict(self) -> None:
        """Turn all that is on the disk into holes."""
        for piece in self._pieces:
            self._drop(piece)

    def take_from(self, other: "Spool") -> None:
        """Move all of ``other`` to the end of this spool."""
        other.pause()
        self._pieces += other._pieces
        self.size += other.size
        other._pieces, other.size = deque(), 0

    async def cut_into_blocks(self, object_size: int) -> None:
        """Make each piece a block, or a hole as long as one, of an object that starts with them."""
        self._add_hole(object_size - self.size)
        uncut, self._pieces = self._pieces, deque()
        try:
            for index in range(block_count(object_size) if object_size else 0):
                await self._cut_block(uncut, block_length(object_size, index))
        finally:
            for piece in uncut:
                self._drop(piece)
            self.size = sum(piece.length for piece in self._pieces)

    def hand_over(self) -> dict[int, StoredFile]:
        """The blocks, once cut. Their files are then the caller's."""
        files = {index: piece.file for index, piece in enumerate(self._pieces) if piece.file}
        for file in files.values():
            self._room.hand_over(file)
        self._pieces, self.size = deque(), 0
        return files

    async def _keep(
        self, chunks: AsyncIterable[bytes], repeated: int, turn: int
    ) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            rest, repeated = memoryview(chunk)[repeated:], max(0, repeated - len(chunk))
            while rest and turn == self._turn:
                to_boundary = BLOCK_BYTES - (self._expected_offset + self.size) % BLOCK_BYTES
                taken, rest = rest[:to_boundary], rest[to_boundary:]
                self._buffer += taken
                self.size += len(taken)
                if len(taken) == to_boundary or not self._may_hold_buffer():
                    await self._flush()
            yield chunk
        if turn == self._turn and self._buffer:
            await self._flush()
        if turn == self._turn:
            self.pause()

    async def _cut_block(self, uncut: deque[_Piece], length: int) -> None:
        first = uncut[0]
        if first.length == length and first.file is not None and first.file.length == length:
            self._pieces.append(uncut.popleft())
            return
        body: bytearray | None = bytearray()
        missing = length
        while missing:
            piece = uncut[0]
            count = min(missing, piece.length)
            data = await self._room.read(piece.file) if piece.file and body is not None else None
            if body is None or data is None:
                body = None
            else:
                body += memoryview(data)[piece.skipped : piece.skipped + count]
            piece.skipped += count
            piece.length -= count
            missing -= count
            if not piece.length:
                self._drop(uncut.popleft())
        file = None if body is None else await self._room.write(self.url, body)
        self._pieces.append(_Piece(length, file))

    def _may_hold_buffer(self) -> bool:
        if len(self._buffer) >= _SMALL_PIECE_BYTES and not self._has_memory:
            self._has_memory = self._room.take_buffer()
            return self._has_memory
        return True

    async def _flush(self) -> None:
        body, self._buffer = self._buffer, bytearray()
        piece = _Piece(len(body))
        self._pieces.append(piece)
        turn = self._turn
        file = await self._room.write(self.url, body)
        if turn == self._turn:
            piece.file = file
        elif file is not None:
            self._room.delete(file)

    def _add_hole(self, length: int) -> None:
        if length > 0:
            self._pieces.append(_Piece(length))
            self.size += length

    def _drop(self, piece: _Piece) -> None:
        if piece.file is not None:
            self._room.delete(piece.file)
            piece.file = None
