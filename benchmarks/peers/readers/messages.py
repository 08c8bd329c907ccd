"""What the benchmark and a reader's process say to each other."""

from bisect import bisect_left
from pathlib import Path
from typing import NamedTuple

BUCKET = "data"
LARGE_BYTES = 16 * 2**20
WIDE_THREADS = 256
# A pass counts as steady after this share of its time.
SETTLING_SHARE = 0.25


class Setup(NamedTuple):
    # The contestant's own server if it has one, or else the bucket.
    address: str
    cache_dir: Path
    threads: int
    direct: bool


class Dataset(NamedTuple):
    """Objects of one size in one folder. An object's number is the seed of its bytes."""

    prefix: str
    count: int
    object_bytes: int
    is_read_in_ranges: bool = False

    @property
    def is_large(self) -> bool:
        return self.object_bytes >= LARGE_BYTES

    @property
    def is_streamed(self) -> bool:
        """Whether each object is read from start to end, in pieces."""
        return self.is_large and not self.is_read_in_ranges

    def key(self, number: int) -> str:
        return f"{self.prefix}{number:07}.bin"

    def url(self, number: int) -> str:
        return f"s3://{BUCKET}/{self.key(number)}"


class Item(NamedTuple):
    """One read, and the checksum of what it must give."""

    number: int
    start: int
    end: int
    crc32c: int


class Step(NamedTuple):
    """What an accelerator takes at once, and how long it is busy with that."""

    samples: int
    compute_s: float

    @property
    def samples_per_s(self) -> float:
        return self.samples / self.compute_s


class Pass(NamedTuple):
    items: list[Item]
    # It stops at the first object that ends later than this, once it has had a batch.
    limit_s: float
    # Everything is in the page cache, where threads would only fight over the GIL.
    is_hot: bool = False
    # Without one, the trainer takes objects as fast as they come.
    step: Step | None = None


class Start(NamedTuple):
    """Begin the pass that was sent last. Sending one costs CPU that is not the reader's."""


class Delivered(NamedTuple):
    read_bytes: int
    first_batch_s: float
    # For each object, when it was there, and how long the trainer waited for it.
    ends_s: list[float]
    waits_s: list[float]
    busy_share: float = 0.0

    @property
    def elapsed_s(self) -> float:
        return self.ends_s[-1]

    @property
    def per_s(self) -> float:
        return len(self.ends_s) / self.elapsed_s

    @property
    def steady_per_s(self) -> float:
        """From one object's end to another's, so that a reader's bursts count in full."""
        first = bisect_left(self.ends_s, SETTLING_SHARE * self.elapsed_s)
        steady_s = self.elapsed_s - self.ends_s[first]
        if steady_s < self.elapsed_s / 2:
            return self.per_s  # It never settled.
        return (len(self.ends_s) - 1 - first) / steady_s


class Failed(NamedTuple):
    reason: str
