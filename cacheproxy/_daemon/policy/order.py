"""Where in a manifest a key occurs, in 16 bytes an entry.

Only a key's 64-bit hash is kept. Each bucket lists hashes in the order of their positions, so
the next occurrence is a bisection and one ``find`` in C.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Hashable, Iterator

_BUCKET_MASK = 1023
_WIDTH = 8
_NO_END = 2**63
_pack = struct.Struct("q").pack


class Order:
    __slots__ = ("_buckets",)

    def __init__(self) -> None:
        self._buckets: dict[int, tuple[bytearray, array[int]]] = {}

    def add(self, key: Hashable, position: int) -> None:
        """Positions must come in rising order."""
        digest = hash(key)
        bucket = self._buckets.get(digest & _BUCKET_MASK)
        if bucket is None:
            bucket = self._buckets[digest & _BUCKET_MASK] = (bytearray(), array("q"))
        bucket[0].extend(_pack(digest))
        bucket[1].append(position)

    def first(self, key: Hashable, start: int) -> int:
        """The key's first position at or after ``start``, or -1."""
        digest = hash(key)
        bucket = self._buckets.get(digest & _BUCKET_MASK)
        if bucket is None:
            return -1
        digests, positions = bucket
        needle = _pack(digest)
        offset = digests.find(needle, bisect_left(positions, start) * _WIDTH)
        while offset > 0 and offset % _WIDTH:
            offset = digests.find(needle, offset + 1)
        return -1 if offset < 0 else positions[offset // _WIDTH]

    def all(self, key: Hashable) -> Iterator[int]:
        """The key's positions, the last first."""
        return self.before(key, _NO_END)

    def before(self, key: Hashable, end: int) -> Iterator[int]:
        """The key's positions before ``end``, the nearest first."""
        digest = hash(key)
        if bucket := self._buckets.get(digest & _BUCKET_MASK):
            digests, positions = bucket
            limit, needle = bisect_left(positions, end) * _WIDTH, _pack(digest)
            while (offset := digests.rfind(needle, 0, limit)) >= 0:
                if offset % _WIDTH == 0:
                    yield positions[offset // _WIDTH]
                limit = offset + _WIDTH - 1

    def forget_before(self, position: int) -> None:
        for digests, positions in self._buckets.values():
            count = bisect_left(positions, position)
            del digests[: count * _WIDTH], positions[:count]

    def distinct_share(self) -> float:
        """The share of entries that are no repeat, from a sample of whole buckets."""
        entries = distinct = 0
        for digests, positions in self._buckets.values():
            entries += len(positions)
            distinct += len(set(array("q", digests[: 8192 * _WIDTH])))
            if entries > 4096:
                break
        return distinct / entries if entries else 1.0
