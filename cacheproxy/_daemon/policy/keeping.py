"""Which objects eviction must skip: those that are pinned, and those whose path is held.

Both go by URL, so that a new version is kept as the old one was.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import blake2b

FREE, HELD, PINNED = range(3)

# Work on millions of members goes in this many parts, by their fingerprints' first bits.
_PARTS = 4096
_PART_SHIFT = 52


def fingerprint(url: str) -> int:
    """Long enough that no object is likely ever to be kept for another."""
    return int.from_bytes(blake2b(url.encode("utf-8", "surrogatepass"), digest_size=8).digest())


@dataclass(slots=True, eq=False)
class Pin:
    name: str
    pinned_at: float
    # Of its objects together, when it was made.
    size: int
    # Sorted. Beside each is the room that its object needs.
    fingerprints: "array[int]"
    charges: "array[int]"

    def has(self, wanted: int) -> bool:
        at = bisect_left(self.fingerprints, wanted)
        return at < len(self.fingerprints) and self.fingerprints[at] == wanted

    def part(self, number: int) -> Iterator[tuple[int, int]]:
        start, end = (
            bisect_left(self.fingerprints, it << _PART_SHIFT) for it in (number, number + 1)
        )
        return zip(self.fingerprints[start:end], self.charges[start:end], strict=True)


class Draft:
    """A pin's objects as they are found, in any order and perhaps twice."""

    def __init__(self) -> None:
        # By part: each object's fingerprint, size and charge, in a row.
        self._parts: dict[int, array[int]] = {}

    def add(self, url: str, size: int, charge: int) -> None:
        key = fingerprint(url)
        self._parts.setdefault(key >> _PART_SHIFT, array("Q")).extend((key, size, charge))

    def move_to(self, pin: Pin) -> Iterator[None]:
        """A step at a time."""
        for number in sorted(self._parts):
            part = self._parts.pop(number)
            places = {key: 3 * at for at, key in enumerate(part[::3])}
            for key in sorted(places):
                pin.fingerprints.append(key)
                pin.size += part[places[key] + 1]
                pin.charges.append(part[places[key] + 2])
            yield


def needs_of(pins: Iterable[Pin]) -> Iterator[tuple[int, int]]:
    """In parts that add up: the objects and the room of these pins, each object once."""
    pins = list(pins)
    for number in range(_PARTS):
        charges = {key: charge for pin in pins for key, charge in pin.part(number)}
        yield len(charges), sum(charges.values())


class Keeping:
    def __init__(self) -> None:
        # By name. It is replaced and never changed, so that a thread may save it.
        self.pins: dict[str, Pin] = {}
        self.changed_ns = 0
        self.held: Counter[str] = Counter()

    def take_if_newer(self, changed_ns: int, pins: Iterable[Pin]) -> None:
        if changed_ns > self.changed_ns:
            self.changed_ns, self.pins = changed_ns, {pin.name: pin for pin in pins}

    def is_pinned(self, url: str) -> bool:
        if not self.pins:
            return False
        wanted = fingerprint(url)
        return any(pin.has(wanted) for pin in self.pins.values())

    def reason(self, url: str) -> int:
        return PINNED if self.is_pinned(url) else HELD if url in self.held else FREE
