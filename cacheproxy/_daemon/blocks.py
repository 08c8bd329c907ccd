"""The records of the index: cached objects and their blocks.

There can be millions, so they are compact and hidden from the garbage collector, whose full
passes would otherwise stall the loop. Whoever links them in a cycle must unlink them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from msgspec import Struct

from cacheproxy._daemon.compact import Pairs, compact, expand
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._protocol.blockfile import BLOCK_BYTES

NOT_DUE = -1


def block_count(size: int) -> int:
    """An empty object has one empty block."""
    return max(1, -(-size // BLOCK_BYTES))


def block_length(size: int, index: int) -> int:
    return size if size <= BLOCK_BYTES else min(BLOCK_BYTES, size - index * BLOCK_BYTES)


def blocks_between(start: int, end: int) -> range:
    return range(start // BLOCK_BYTES, max(start, end - 1) // BLOCK_BYTES + 1)


@dataclass(slots=True)
class Evidence:
    """What is known of a large object's blocks, toward the checksum of the whole."""

    # By block and algorithm. A block that was cached without a fetch has none.
    crcs: dict[int, dict[str, int]]
    passed: bool = False
    failed: bool = False


class CachedObject(Struct, gc=False, eq=False):
    """One version of an object, with whichever of its blocks are on the disk."""

    url: str
    size: int
    _packed: bytes
    _common_headers: Pairs
    # When the request was sent whose answer last showed this version.
    checked_at: float
    trusted_for_s: float
    # Of a large object: what is known toward the checksum of the whole.
    evidence: "Evidence | None" = None
    # A small object's only block stands alone: a dict would double what the object costs.
    _blocks: "Block | dict[int, Block] | None" = None

    @classmethod
    def of(cls, url: str, info: ObjectInfo, checked_at: float, trusted_for_s: float) -> Self:
        return cls(url, info.size, *compact(info), checked_at, trusted_for_s)

    @property
    def info(self) -> ObjectInfo:
        return expand(self.size, self._packed, self._common_headers)

    def describe(self, info: ObjectInfo) -> None:
        """With more that is known of the same version."""
        self._packed, self._common_headers = compact(info)

    @property
    def has_blocks(self) -> bool:
        return bool(self._blocks)

    @property
    def is_whole(self) -> bool:
        held = self._blocks
        return len(held) == block_count(self.size) if isinstance(held, dict) else held is not None

    def block(self, index: int) -> "Block | None":
        held = self._blocks
        if isinstance(held, dict):
            return held.get(index)
        return held if index == 0 else None

    def blocks(self) -> "Sequence[Block]":
        held = self._blocks
        if isinstance(held, dict):
            return list(held.values())
        return () if held is None else (held,)

    def add(self, block: "Block") -> None:
        if self.size <= BLOCK_BYTES:
            self._blocks = block
        elif isinstance(self._blocks, dict):
            self._blocks[block.index] = block
        else:
            self._blocks = {block.index: block}

    def remove(self, block: "Block") -> None:
        if isinstance(self._blocks, dict):
            del self._blocks[block.index]
        else:
            self._blocks = None


class Block(Struct, gc=False, eq=False):
    """A file on the disk, and its place in the order of eviction."""

    owner: CachedObject
    index: int
    file_id: int
    length: int
    # When its file last matched its checksum, and the time of change that it had then.
    verified_at: float = 0.0
    verified_mtime_ns: int = 0
    # A client was sent to the file since. Its failed read would bring pages in from the disk.
    was_granted: bool = False
    # What a part of a large block is checked against, once one has been read.
    running_crcs: Sequence[int] = ()
    # It was fetched ahead of a read that has not come yet.
    prefetched: bool = False

    # The rest is the eviction policy's.
    used_at: float = 0.0
    job: Any = None
    rank: int = NOT_DUE
    older: "Block | None" = None
    newer: "Block | None" = None

    def __repr__(self) -> str:
        return f"<block {self.index} of {self.owner.url!r}>"
