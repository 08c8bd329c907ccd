"""What is read, from what kind of origin, and with what in the cache."""

import random
from typing import Literal, NamedTuple

import google_crc32c

from benchmarks.peers.contestants import RECHECKING, WIDE_NGINX, Contestant
from benchmarks.peers.readers.messages import LARGE_BYTES, Dataset, Item
from cacheproxy._demo.bucket import Behaviour, Fault, Synthetic

TINY_BYTES = 4000
SMALL_BYTES = 110_000
SHARD_BYTES = 256 * 10**6
ORIGIN = Behaviour(latency_s=0.1)
# One connection to a real bucket is far slower than loopback, which matters for large objects.
SHARD_ORIGIN = Behaviour(latency_s=0.1, connection_bytes_per_s=100e6)
FAULTS = (
    Fault(kind="slow", op="get", rate=0.01, delay_s=2.0),
    Fault(kind="cut", op="get", rate=0.01),
    Fault(kind=503, op="get", rate=0.02),
)
# Read before the rounds, so that connections, workers and listings are in place.
_PRIMERS = 8


class Workload(NamedTuple):
    name: str
    title: str
    # What each round finds in the cache. With "disk" it is all there, but not in the page cache.
    cached: Literal["nothing", "half", "disk", "all"]
    count: int
    object_bytes: int
    limit_s: float
    # If not 0, it reads this many ranges of TINY_BYTES instead of the objects.
    ranges: int = 0
    faults: tuple[Fault, ...] = ()
    has_tls: bool = False

    @property
    def origin(self) -> Behaviour:
        return SHARD_ORIGIN if self.object_bytes >= LARGE_BYTES else ORIGIN

    @property
    def is_cold(self) -> bool:
        return self.cached == "nothing"

    def scaled(self, scale: float) -> "Workload":
        if self.object_bytes < LARGE_BYTES:
            return self._replace(count=max(32, round(self.count * scale)))
        return self._replace(
            object_bytes=max(LARGE_BYTES, round(self.object_bytes * scale)),
            ranges=self.ranges and max(32, round(self.ranges * scale)),
        )

    def admits(self, contestant: Contestant) -> bool:
        if contestant is RECHECKING:
            return self.cached == "all"
        if contestant is WIDE_NGINX:
            return self.is_cold and self.object_bytes < LARGE_BYTES
        if self.cached == "half":
            return contestant.cache == "capped" or contestant.reader == "boto"
        if contestant.cache == "files":
            return not self.is_cold
        if contestant.cache == "none":
            return self.cached != "disk"
        return contestant.reads_ranges or not self.ranges

    def dataset(self, rounds: int) -> Dataset:
        """A cold workload has other objects for each round. The primers come last."""
        count = self.count * (rounds if self.is_cold else 1)
        count += _PRIMERS if self.object_bytes < LARGE_BYTES else 0
        return Dataset(f"{self.name}/", count, self.object_bytes, bool(self.ranges))

    def primers(self, dataset: Dataset) -> list[Item]:
        if dataset.is_large:
            return []
        return [self._item(number) for number in range(dataset.count - _PRIMERS, dataset.count)]

    def items(self, round_number: int) -> list[Item]:
        first = round_number * self.count if self.is_cold else 0
        numbers = range(first, first + self.count)
        if self.ranges:
            chance = random.Random(first)
            starts = chance.sample(range(self.object_bytes - TINY_BYTES), self.ranges)
            items = [self._item(chance.choice(numbers), at, at + TINY_BYTES) for at in starts]
        else:
            items = [self._item(number) for number in numbers]
        random.Random(f"order {round_number}").shuffle(items)
        return items

    def _item(self, number: int, start: int = 0, end: int | None = None) -> Item:
        content, crc = Synthetic(self.object_bytes, seed=number), 0
        end = self.object_bytes if end is None else end
        for at in range(start, end, 2**20):
            crc = google_crc32c.extend(crc, content.read(at, min(end, at + 2**20)))
        return Item(number, start, end, crc)


# Those that read the disk come first, before the others leave it gigabytes to write back.
WORKLOADS = (
    Workload("page-cache", "Cold page cache, 110 KB", "disk", 2000, SMALL_BYTES, 1.5),
    Workload("warm", "Warm epoch, 110 KB", "all", 3000, SMALL_BYTES, 1.0),
    Workload("warm-4k", "Warm epoch, 4 KB", "all", 3000, TINY_BYTES, 1.0),
    Workload("cold", "Cold epoch, 110 KB", "nothing", 8000, SMALL_BYTES, 5.0),
    Workload("cold-4k", "Cold epoch, 4 KB", "nothing", 6000, TINY_BYTES, 3.0),
    Workload("faulty", "Faulty origin, 110 KB", "nothing", 5000, SMALL_BYTES, 4.0, faults=FAULTS),
    Workload("shards-warm", "Warm shards, 256 MB", "all", 1, SHARD_BYTES, 1.0),
    Workload("shards", "Cold shards, 256 MB", "nothing", 1, SHARD_BYTES, 1.0),
    Workload("ranges-warm", "Warm ranges of 4 KB", "all", 1, SHARD_BYTES, 1.0, ranges=500),
    Workload("ranges", "Cold ranges of 4 KB", "nothing", 1, SHARD_BYTES, 1.5, ranges=500),
    Workload("half", "Half-size cache, 110 KB", "half", 800, SMALL_BYTES, 10.0),
    Workload("tls", "Cold epoch, TLS, 110 KB", "nothing", 5000, SMALL_BYTES, 4.0, has_tls=True),
)
