"""The soak's objects, and which of their versions a read may give.

Objects go by number. The versions lie in shared memory with no lock, since any client may be
killed at any moment: each number there has one writer.
"""

import multiprocessing
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cacheproxy._demo.bucket import Synthetic
from cacheproxy._demo.bucket.simulated import DEFAULT_BUCKET
from cacheproxy._protocol.blockfile import BLOCK_BYTES

SMALL = range(10_000)
MEDIUM = range(SMALL.stop, SMALL.stop + 100)
LARGE = range(MEDIUM.stop, MEDIUM.stop + 12)
# Through the daemon. The first two have several parts.
WRITTEN = range(LARGE.stop, LARGE.stop + 16)
IN_JOBS = range(WRITTEN.stop)
# Often replaced and often read, and by no job, so that only the TTL keeps them current.
POLLED = range(WRITTEN.stop, WRITTEN.stop + 4)
EVERY = range(POLLED.stop)
# At the bucket, behind the daemon's back.
REPLACED = (*SMALL[1::51], *MEDIUM[::5], *LARGE[::3])
# Only a checksum catches a corrupt body, and a part of a large object has none.
CORRUPTED = (*SMALL[::101], *MEDIUM[::7])
UNCHANGING = sorted({*SMALL, *MEDIUM} - {*REPLACED})

_SIZES = {
    SMALL: (100, 100_000),
    MEDIUM: (300_000, 3_000_000),
    LARGE: (2 * BLOCK_BYTES, 3 * BLOCK_BYTES + 10),
    WRITTEN[:2]: (17 * 2**20, 20 * 2**20),
    WRITTEN[2:]: (100, 1_000_000),
    POLLED: (100, 10_000),
}


class Piece(NamedTuple):
    """What a read of ``body[start:end]`` gave."""

    body: bytes
    start: int = 0
    end: int | None = None


def key_of(number: int) -> str:
    folder = "written" if number in WRITTEN else "polled" if number in POLLED else "train"
    return f"{folder}/{number:05}"


def url_of(number: int) -> str:
    return f"{('s3', 'gs')[number % 2]}://{DEFAULT_BUCKET}/{key_of(number)}"


def content_of(number: int, version: int) -> Synthetic:
    seed = version * len(EVERY) + number
    least, most = next(sizes for numbers, sizes in _SIZES.items() if number in numbers)
    return Synthetic(random.Random(seed).randint(least, most), seed)


class Versions:
    def __init__(self) -> None:
        self._oldest = multiprocessing.RawArray("q", len(EVERY))
        self._newest = multiprocessing.RawArray("q", len(EVERY))

    def announce(self, number: int) -> int:
        """The next version. Reads may give it from now on."""
        self._newest[number] += 1
        return self._newest[number]

    def require(self, number: int, version: int) -> None:
        """Reads that begin from now on must give this version, or a later one."""
        self._oldest[number] = version

    def oldest(self, numbers: Iterable[int]) -> dict[int, int]:
        """To be taken before the objects are read."""
        return {number: self._oldest[number] for number in numbers}

    def since(self, number: int, oldest: int) -> range:
        return range(oldest, self._newest[number] + 1)


def is_one_version(number: int, versions: range, pieces: Sequence[Piece]) -> bool:
    return any(
        all(content.read(piece.start, piece.end) == piece.body for piece in pieces)
        for content in (content_of(number, version) for version in versions)
    )
