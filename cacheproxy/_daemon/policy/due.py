"""A job's due slots in the order of their ranks, at four bytes each."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain

_LONGEST_CHUNK = 512


class Due:
    """A slot's rank must not change while it is here. Ranks may be equal."""

    def __init__(self, ranks: "array[int]") -> None:
        self._rank_of = ranks.__getitem__
        self._chunks: list[array[int]] = []
        # For each chunk, a rank that none of it exceeds and that no later one is below.
        self._bounds: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._chunks)

    @property
    def first(self) -> int:
        return self._chunks[0][0]

    @property
    def last(self) -> int:
        return self._chunks[-1][-1]

    def first_from(self, rank: int) -> int:
        """The first slot with at least this rank, or 0."""
        number = bisect_left(self._bounds, rank)
        for chunk in self._chunks[number : number + 2]:
            if (at := bisect_left(chunk, rank, key=self._rank_of)) < len(chunk):
                return chunk[at]
        return 0

    def add(self, slot: int) -> None:
        rank, bounds, chunks = self._rank_of(slot), self._bounds, self._chunks
        if bounds and rank < bounds[-1]:
            number = bisect_left(bounds, rank)
            insort(chunk := chunks[number], slot, key=self._rank_of)
            if len(chunk) > _LONGEST_CHUNK:
                half = len(chunk) // 2
                chunks[number : number + 1] = chunk[:half], chunk[half:]
                bounds.insert(number, self._rank_of(chunk[half - 1]))
        elif chunks and len(chunks[-1]) < _LONGEST_CHUNK:
            chunks[-1].append(slot)
            bounds[-1] = rank
        else:
            chunks.append(array("I", [slot]))
            bounds.append(rank)

    def remove(self, slot: int) -> None:
        rank = self._rank_of(slot)
        number = bisect_left(self._bounds, rank)
        while True:
            chunk = self._chunks[number]
            # Most often it is read in its turn.
            at = 0 if chunk[0] == slot else bisect_left(chunk, rank, key=self._rank_of)
            try:
                del chunk[chunk.index(slot, at)]
            except ValueError:
                number += 1
                continue
            if not chunk:
                del self._chunks[number], self._bounds[number]
            return
