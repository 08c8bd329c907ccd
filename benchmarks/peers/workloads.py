"""What is read, from what kind of origin, and with what in the cache."""

import base64
import random
from typing import Literal, NamedTuple

from benchmarks.harness import like_s3
from benchmarks.peers.contestants import BARE, RECHECKING, WIDE_NGINX, WORKERS, Contestant
from benchmarks.peers.readers.messages import LARGE_BYTES, Dataset, Item
from cacheproxy._demo.bucket import Behaviour, Fault, Synthetic
from cacheproxy._demo.bucket.contents import Content, Slice

TINY_BYTES = 4000
SMALL_BYTES = 110_000
SHARD_BYTES = 256 * 10**6
# A shorter pass measures handshakes, and the growth of each contestant's concurrency.
COLD_S = 20.0
FAULTS = (
    Fault(kind="slow", op="get", rate=0.01, delay_s=2.0),
    Fault(kind="cut", op="get", rate=0.01),
    Fault(kind=503, op="get", rate=0.02),
)
# One connection to a real bucket is far slower than loopback, which matters for large objects.
_CONNECTION_BYTES_PER_S = 100e6
# Read before the rounds, so that workers and listings are in place.
_PRIMERS = 100


class Workload(NamedTuple):
    name: str
    title: str
    # What each round finds in the cache. With "disk" it is all there, but not in the page cache.
    cached: Literal["nothing", "half", "disk", "all"]
    # For a cold workload, more than anyone reads within the limit.
    count: int
    object_bytes: int
    limit_s: float
    # The names of those who take part beside cacheproxy, unless others are asked for.
    rivals: str = ""
    # If not 0, it reads this many ranges of TINY_BYTES instead of the objects.
    ranges: int = 0
    faults: tuple[Fault, ...] = ()
    latency_s: float = 0.1

    @property
    def origin(self) -> Behaviour:
        is_long = self.object_bytes >= 2**20 and not self.ranges
        return like_s3(self.latency_s, _CONNECTION_BYTES_PER_S if is_long else None)

    @property
    def is_cold(self) -> bool:
        return self.cached == "nothing"

    @property
    def dataset(self) -> Dataset:
        """The primers come last."""
        count = self.count + (_PRIMERS if self.object_bytes < LARGE_BYTES else 0)
        return Dataset(f"{self.name}/", count, self.object_bytes, bool(self.ranges))

    def scaled(self, scale: float) -> "Workload":
        timed = self._replace(limit_s=self.limit_s * scale)
        if self.object_bytes < LARGE_BYTES:
            return timed._replace(count=max(64, round(self.count * scale)))
        if self.ranges and self.is_cold:
            count = max(1, round(self.count * scale))
            return timed._replace(count=count, ranges=self.ranges * count // self.count)
        return timed._replace(
            object_bytes=max(LARGE_BYTES, round(self.object_bytes * scale)),
            ranges=self.ranges and max(64, round(self.ranges * scale)),
        )

    def admits(self, contestant: Contestant) -> bool:
        if self.ranges and not contestant.reads_ranges:
            return False
        if contestant is RECHECKING:
            return self.cached == "all"
        if contestant in (BARE, WIDE_NGINX, WORKERS):
            return self.is_cold
        if self.cached == "half":
            return contestant.cache == "capped" or contestant.reader == "boto"
        if contestant.cache == "files":
            return not self.is_cold
        return contestant.cache != "none" or self.cached != "disk"

    def primers(self) -> list[Item]:
        return [self._item(number) for number in range(self.count, self.dataset.count)]

    def whole_objects(self) -> list[Item]:
        return [self._item(number) for number in range(self.count)]

    def items(self) -> list[Item]:
        if not self.ranges:
            return self.whole_objects()
        chance = random.Random(0)
        starts = chance.sample(range(self.object_bytes - TINY_BYTES), self.ranges)
        return [self._item(chance.randrange(self.count), at, at + TINY_BYTES) for at in starts]

    def _item(self, number: int, start: int = 0, end: int | None = None) -> Item:
        content: Content = Synthetic(self.object_bytes, seed=number)
        if end is not None:
            content = Slice(content, start, end)
        crc = int.from_bytes(base64.b64decode(content.checksum("crc32c")))
        return Item(number, start, start + content.size, crc)


def shuffled(items: list[Item], round_number: int) -> list[Item]:
    return random.Random(round_number).sample(items, len(items))


_CACHES = "local nginx s3fs litdata"
_COLD = "bare nginx-256 s3torchconnector"
# Those that read the disk come first, before the others leave it gigabytes to write back.
WORKLOADS = (
    Workload("page-cache", "Cold page cache, 110 KB", "disk", 6000, SMALL_BYTES, 2, _CACHES),
    Workload("warm", "Warm epoch, 110 KB", "all", 6000, SMALL_BYTES, 1, _CACHES),
    Workload("warm-4k", "Warm epoch, 4 KB", "all", 6000, TINY_BYTES, 1, _CACHES),
    Workload("shards-warm", "Warm shards, 256 MB", "all", 3, SHARD_BYTES, 1, _CACHES),
    Workload("ranges-warm", "Warm ranges of 4 KB", "all", 1, SHARD_BYTES, 1, "local s3fs", 10_000),
    Workload("half", "Half-size cache, 110 KB", "half", 800, SMALL_BYTES, 10, "nginx"),
    Workload(
        *("cold", "Cold epoch, 110 KB", "nothing", 130_000, SMALL_BYTES, COLD_S),
        rivals=f"cacheproxy-workers {_COLD} s3fs litdata",
    ),
    Workload("cold-4k", "Cold epoch, 4 KB", "nothing", 240_000, TINY_BYTES, COLD_S, _COLD),
    Workload(
        *("faulty", "Faulty origin, 110 KB", "nothing", 110_000, SMALL_BYTES, COLD_S, _COLD),
        faults=FAULTS,
    ),
    Workload(
        *("shards", "Cold shards, 256 MB", "nothing", 120, SHARD_BYTES, COLD_S),
        rivals=f"{_COLD} rclone boto3",
    ),
    Workload(
        *("ranges", "Cold scattered ranges of 4 KB", "nothing", 600, SHARD_BYTES, COLD_S),
        rivals="bare s3torchconnector",
        ranges=180_000,
    ),
    # So far away that two cores can keep as many requests in flight as a large node would.
    Workload("far", "110 KB behind 3 s", "nothing", 130_000, SMALL_BYTES, 75, latency_s=3),
    Workload("far-shards", "Shards behind 3 s", "nothing", 120, SHARD_BYTES, 40, latency_s=3),
)
