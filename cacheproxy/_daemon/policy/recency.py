"""Slots from the least to the most recently used."""

import heapq
from array import array
from collections.abc import Iterator


class Links:
    """Each slot's neighbours, or 0. A slot is in at most one list at a time."""

    def __init__(self) -> None:
        self.older = array("I")
        self.newer = array("I")


class Recency:
    __slots__ = ("_newer", "_older", "newest", "oldest")

    def __init__(self, links: Links) -> None:
        self._older, self._newer = links.older, links.newer
        self.oldest = self.newest = 0

    def __iter__(self) -> Iterator[int]:
        slot = self.oldest
        while slot:
            yield slot
            slot = self._newer[slot]

    def add_newest(self, slot: int) -> None:
        self._older[slot], self._newer[slot] = self.newest, 0
        if self.newest:
            self._newer[self.newest] = slot
        else:
            self.oldest = slot
        self.newest = slot

    def add_oldest(self, slot: int) -> None:
        self._older[slot], self._newer[slot] = 0, self.oldest
        if self.oldest:
            self._older[self.oldest] = slot
        else:
            self.newest = slot
        self.oldest = slot

    def remove(self, slot: int) -> None:
        older, newer = self._older[slot], self._newer[slot]
        if older:
            self._newer[older] = newer
        else:
            self.oldest = newer
        if newer:
            self._older[newer] = older
        else:
            self.newest = older


class Untouched:
    """The slots that a start restored and nothing has used since.

    They come in runs that are each in order, and are merged only as they are evicted. Linking
    millions would take longer than loading them.
    """

    def __init__(self, ranks: "array[int]") -> None:
        # Such a slot's rank is below -1, and tells its place.
        self._ranks = ranks
        # The place of a run's first slot, that slot, and the run's end.
        self._runs: list[tuple[int, int, int]] = []

    def add(self, slots: range, places: "array[int]") -> None:
        self._ranks[slots.start : slots.stop] = array("q", map((-2).__sub__, places))
        heapq.heappush(self._runs, (0, slots.start, slots.stop))

    def place(self, slot: int) -> int:
        """Negative for a slot that is not one of them."""
        return -2 - self._ranks[slot]

    @property
    def oldest(self) -> int:
        while self._runs:
            place, slot, stop = first = self._runs[0]
            while slot < stop and (place := self.place(slot)) < 0:
                slot += 1
            if slot == stop:
                heapq.heappop(self._runs)
            elif (place, slot, stop) == first:
                return slot
            else:
                heapq.heapreplace(self._runs, (place, slot, stop))
        return 0
