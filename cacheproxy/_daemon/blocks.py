"""Cached objects and their blocks, as the index hands them out.

An object is cut at each multiple of ``BLOCK_BYTES``. A block is the whole stretch between two
cuts, or else an extent: the part of one that some ranges of a manifest need. Each is a file,
until an object is joined: its blocks are then stretches of one file, at their own offsets.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Struct

from cacheproxy._daemon.model import Entry, ObjectInfo
from cacheproxy._protocol.blockfile import BLOCK_BYTES

_NO_END = 2**63 - 1


def block_count(size: int) -> int:
    """An empty object has one empty block."""
    return max(1, -(-size // BLOCK_BYTES))


def block_length(size: int, index: int) -> int:
    return size if size <= BLOCK_BYTES else min(BLOCK_BYTES, size - index * BLOCK_BYTES)


def block_span(size: int | None, index: int) -> range:
    """With no size, the longest that it can be."""
    end = (index + 1) * BLOCK_BYTES
    return range(index * BLOCK_BYTES, end if size is None else min(size, end))


def blocks_between(start: int, end: int) -> range:
    return range(start // BLOCK_BYTES, max(start, end - 1) // BLOCK_BYTES + 1)


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def part_in(entry: Entry, block: range) -> range:
    """The bytes of a block that an entry stands for."""
    return block if isinstance(entry, str) else overlap(range(entry[1], entry[2] or _NO_END), block)


def covers(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


class StoredFile(Struct, frozen=True, gc=False):
    file_id: int
    url: str
    length: int
    crc32: int = 0
    # Its folder's place among the ``--cache-dir`` of this start.
    disk: int = 0

    @property
    def offset(self) -> int:
        """Where in the file its bytes begin."""
        return 0


class Block(StoredFile, frozen=True, gc=False):
    """A file that is in the index, or was: ``CacheIndex.holds`` tells."""

    # Its place in the index's columns, which another block takes once it has gone.
    slot: int = 0
    start: int = 0
    is_extent: bool = False
    is_joined: bool = False

    @property
    def offset(self) -> int:
        return self.start if self.is_joined else 0

    @property
    def index(self) -> int:
        return self.start // BLOCK_BYTES

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.length)


@dataclass(slots=True)
class Evidence:
    """What is known of a large object's blocks, toward the checksum of the whole."""

    # By block and algorithm. A block that was cached without a fetch has none.
    crcs: dict[int, dict[str, int]]
    passed: bool = False
    failed: bool = False


@dataclass(slots=True, eq=False, weakref_slot=True)
class CachedObject:
    """One version of an object, with whichever of its blocks are on the disk."""

    url: str
    info: ObjectInfo
    # When the request was sent whose answer last showed this version. 0 if it is distrusted.
    checked_at: float
    evidence: Evidence | None = None
    # By index.
    _whole: dict[int, Block] = field(default_factory=dict)
    _extents: dict[int, list[Block]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.info.size

    @property
    def has_blocks(self) -> bool:
        return bool(self._whole or self._extents)

    @property
    def is_whole(self) -> bool:
        return len(self._whole) == block_count(self.size)

    @property
    def is_joined(self) -> bool:
        """Blocks are joined in order, and leave together."""
        last = self._whole.get(block_count(self.size) - 1)
        return last is not None and last.is_joined

    def block(self, index: int) -> Block | None:
        """Only a whole one."""
        return self._whole.get(index)

    def whole_blocks(self) -> list[Block]:
        return list(self._whole.values())

    def extents(self, index: int) -> list[Block]:
        return list(self._extents.get(index, ()))

    def blocks(self) -> list[Block]:
        return [*self._whole.values(), *(it for some in self._extents.values() for it in some)]

    def covering(self, span: range) -> Block | None:
        """A block that has these bytes, which lie between two cuts."""
        index = span.start // BLOCK_BYTES
        if (whole := self._whole.get(index)) is not None:
            return whole
        start, stop = span.start, span.stop
        for extent in self._extents.get(index, ()):
            if extent.start <= start and stop <= extent.start + extent.length:
                return extent
        return None

    def blocks_for(self, entry: Entry) -> list[Block]:
        """Those that an entry would be read from."""
        wanted = part_in(entry, range(self.size))
        indexes: Collection[int] = blocks_between(wanted.start, wanted.stop) if wanted else ()
        if len(indexes) > len(self._whole) + len(self._extents):
            indexes = [it for it in {*self._whole, *self._extents} if it in indexes]
        found = (self.covering(overlap(wanted, block_span(self.size, it))) for it in indexes)
        return [block for block in found if block is not None]

    def add(self, block: Block) -> None:
        if block.is_extent:
            self._extents.setdefault(block.index, []).append(block)
        else:
            self._whole[block.index] = block

    def remove(self, block: Block) -> None:
        if not block.is_extent:
            del self._whole[block.index]
            return
        self._extents[block.index].remove(block)
        if not self._extents[block.index]:
            del self._extents[block.index]


def size_of(cached: CachedObject | None) -> int | None:
    return None if cached is None else cached.size
