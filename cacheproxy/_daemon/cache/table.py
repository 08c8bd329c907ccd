"""The index's columns. Each block has a slot, and a small object is nothing but its slot.

Its name and version are a record in its shard's arena. The blocks of a large object have no
record here: there are few, and their ``CachedObject`` stays in memory.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, compress, count
from operator import attrgetter, or_

from cacheproxy._daemon.blocks import Block, StoredFile
from cacheproxy._daemon.cache.names import Packed, url_in
from cacheproxy._daemon.columns import grow, widened
from cacheproxy._daemon.compact import expand, version_in
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.store.rows import NAME_END, SHARDS, Row, digest_of, shard_of

_SLOT_BITS = 32
_SLOT_MASK = 2**_SLOT_BITS - 1
# A bucket is kept sorted, so there are enough for an insertion to move little.
_BUCKET_SHIFT = 20
_BUCKETS_A_SHARD = 2 ** (32 - _BUCKET_SHIFT) // SHARDS
_MOST_FOUND = 16_384
_SLOTS_A_TURN = 4096
_LEAST_GARBAGE_BYTES = 4096


class _Commons:
    """The common parts that records share, each under a number for as long as one does."""

    def __init__(self, affixes_in: Callable[[bytes], tuple[str, str]]) -> None:
        # By number. 0 stands for a slot with no record.
        self.packed = [b""]
        self.affixes = [("", "")]
        self.numbers: dict[bytes, int] = {}
        self._users = array("I", [0])
        self._free: list[int] = []
        self._affixes_in = affixes_in

    def take(self, common: bytes, users: int = 1) -> int:
        if (number := self.numbers.get(common)) is None:
            number = self.numbers[common] = self._free.pop() if self._free else len(self.packed)
            self.packed[number : number + 1] = [common]
            self.affixes[number : number + 1] = [self._affixes_in(common)]
            grow(self._users, number + 1)
        self._users[number] += users
        return number

    def take_all(self, commons: list[bytes]) -> list[int]:
        numbers = list(map(self.numbers.get, commons, [0] * len(commons)))
        if 0 in numbers:
            numbers = [it or self.take(commons[at], 0) for at, it in enumerate(numbers)]
        users = self._users
        for number in numbers:
            users[number] += 1
        return numbers

    def give_back(self, number: int) -> None:
        self._users[number] -= 1
        if not self._users[number]:
            del self.numbers[self.packed[number]]
            self.packed[number], self.affixes[number] = b"", ("", "")
            self._free.append(number)


class Table:
    """Slot 0 stands for none."""

    def __init__(self, affixes_in: Callable[[bytes], tuple[str, str]], disks: int) -> None:
        # 0 for a free slot.
        self.file_ids = array("Q", [0])
        self.lengths = array("I", [0])
        self.checked_at = array("d", [0])
        self.modified_s = array("I", [0])
        self.shards = array("B", [0])
        self.disks = array("B", [0])
        # ``BlockStore``'s, and 0 for a new block.
        self.verified = array("B", [0])
        # By disk, and then by shard.
        self.block_counts = [[0] * SHARDS for _ in range(disks)]
        # By slot, the blocks that have no record.
        self.parts: dict[int, Block] = {}
        self.small_objects = 0
        self._crcs = array("I", [0])
        self._common_numbers = array("H", [0])
        self._record_starts = array("I", [0])
        self._record_lengths = array("B", [0])
        self._free = array("I")
        # A job looks each name up several times in a row, and a dict is twenty times quicker.
        self._found: dict[str, Block] = {}
        self._part_slots: list[set[int]] = [set() for _ in range(SHARDS)]
        self._commons = _Commons(affixes_in)
        self._arenas = [bytearray() for _ in range(SHARDS)]
        self._garbage_bytes = [0] * SHARDS
        # Each item is a URL's digest and then its slot.
        self._buckets = [array("Q") for _ in range(SHARDS * _BUCKETS_A_SHARD)]

    def find(self, name: str) -> Block | None:
        """All of a small object."""
        if (block := self._found.get(name)) is not None:
            return block
        digest = digest_of(url_in(name))
        bucket = self._buckets[digest >> _BUCKET_SHIFT]
        at = bisect_left(bucket, lowest := digest << _SLOT_BITS)
        while at < len(bucket) and (slot := bucket[at] - lowest) <= _SLOT_MASK:
            if self.name(slot) == name:
                return self._remember(self._small_block(slot, name))
            at += 1
        return None

    def name(self, slot: int) -> str:
        arena, start = self._arenas[self.shards[slot]], self._record_starts[slot]
        stem = arena[start : arena.index(NAME_END, start)].decode()
        return stem.join(self._commons.affixes[self._common_numbers[slot]])

    def info(self, slot: int) -> ObjectInfo:
        common = self._commons.packed[self._common_numbers[slot]]
        own = self._record(slot).partition(NAME_END)[2]
        return expand(common, own, self.lengths[slot], self.modified_s[slot])

    def version(self, slot: int) -> str:
        return version_in(self._record(slot).partition(NAME_END)[2])

    def block(self, slot: int) -> Block:
        return self.parts.get(slot) or self._small_block(slot, self.name(slot))

    def row(self, slot: int) -> Row:
        """Of a small object."""
        url = url_in(self.name(slot))
        file = self.file_ids[slot], self.lengths[slot], self._crcs[slot], digest_of(url), len(url)
        common = self._commons.packed[self._common_numbers[slot]]
        times = self.checked_at[slot], self.modified_s[slot]
        return Row(*file, *times, common, bytes(self._record(slot)))

    def blocks_on(self, disk: int) -> int:
        return sum(self.block_counts[disk])

    def slots(self, shard: int, disk: int) -> list[int]:
        slots = [*self._small_slots(shard), *self._part_slots[shard]]
        return list(compress(slots, map(disk.__eq__, map(self.disks.__getitem__, slots))))

    def slots_on(self, disk: int, slots: range) -> list[int]:
        """Those of them that hold a block of this disk."""
        is_on = map(disk.__eq__, self.disks[slots.start : slots.stop])
        return list(filter(self.file_ids.__getitem__, compress(slots, is_on)))

    def digests(self, shard: int) -> set[int]:
        """Of the URLs that have a block."""
        buckets = self._buckets[shard * _BUCKETS_A_SHARD : (shard + 1) * _BUCKETS_A_SHARD]
        large = set(map(attrgetter("url"), map(self.parts.get, self._part_slots[shard])))
        small = map(_SLOT_BITS.__rrshift__, chain.from_iterable(buckets))
        return {*small, *map(digest_of, map(url_in, large))}

    def _small_slots(self, shard: int) -> list[int]:
        buckets = self._buckets[shard * _BUCKETS_A_SHARD : (shard + 1) * _BUCKETS_A_SHARD]
        return [item & _SLOT_MASK for bucket in buckets for item in bucket]

    def turns(self) -> Iterator[range]:
        """All slots, free ones too, in as many as one turn of the loop can take."""
        for start in range(0, len(self.file_ids), _SLOTS_A_TURN):
            yield range(start, min(start + _SLOTS_A_TURN, len(self.file_ids)))

    def names_under(self, prefix: str, slots: range) -> list[str]:
        """Of small objects."""
        numbers, affixes = self._common_numbers[slots.start : slots.stop], self._commons.affixes
        near = {
            number
            for number in set(numbers) - {0}
            if affixes[number][0].startswith(prefix) or prefix.startswith(affixes[number][0])
        }
        names = map(self.name, compress(slots, map(near.__contains__, numbers)))
        return [name for name in names if name.startswith(prefix)]

    def add_small(self, file: StoredFile, checked_at: float, packed: Packed) -> Block:
        digest = digest_of(url_in(file.url))
        slot = self._allocate(file, digest)
        self.checked_at[slot] = checked_at
        self._put_record(slot, *packed)
        insort(self._buckets[digest >> _BUCKET_SHIFT], digest << _SLOT_BITS | slot)
        self.small_objects += 1
        return self._remember(self._small_block(slot, file.url))

    def add_part(self, file: StoredFile, start: int, *, is_extent: bool) -> Block:
        slot = self._allocate(file, digest_of(url_in(file.url)))
        return self.set_part(slot, file.url, start, is_extent=is_extent)

    def move_to_joined(self, block: Block, file_id: int, disk: int) -> Block:
        self.block_counts[block.disk][self.shards[block.slot]] -= 1
        self.block_counts[disk][self.shards[block.slot]] += 1
        self.disks[block.slot] = disk
        self.file_ids[block.slot], self.verified[block.slot] = file_id, 0
        return self.set_part(block.slot, block.url, block.start, is_extent=False, is_joined=True)

    def describe(self, slot: int, packed: Packed) -> None:
        """Replace a small object's record."""
        self._drop_record(slot)
        self._put_record(slot, *packed)
        self._compact_if_wasteful(self.shards[slot])

    def remove(self, block: Block) -> None:
        slot, shard = block.slot, self.shards[block.slot]
        if self.parts.pop(slot, None) is None:
            digest = digest_of(url_in(block.url))
            bucket = self._buckets[digest >> _BUCKET_SHIFT]
            del bucket[bisect_left(bucket, digest << _SLOT_BITS | slot)]
            self.small_objects -= 1
            self._found.pop(block.url, None)
            self._drop_record(slot)
            self._compact_if_wasteful(shard)
        self._part_slots[shard].discard(slot)
        self.file_ids[slot] = 0
        self.block_counts[block.disk][shard] -= 1
        self._free.append(slot)

    def load(self, shard: int, disk: int, rows: Sequence[Row]) -> range:
        """Take in many rows at once: all of small objects, or else all for ``set_part``."""
        slots = range(len(self.file_ids), len(self.file_ids) + len(rows))
        for column, name in (
            (self.file_ids, "file_id"),
            (self.lengths, "length"),
            (self._crcs, "crc32"),
            (self.modified_s, "modified_s"),
        ):
            column.fromlist(list(map(attrgetter(name), rows)))
        self.checked_at.fromlist(list(map(attrgetter("checked_at"), rows)))
        self.shards.frombytes(bytes([shard]) * len(rows))
        self.disks.frombytes(bytes([disk]) * len(rows))
        grow(self.verified, slots.stop)
        self.block_counts[disk][shard] += len(rows)
        if rows[0].part is None:
            self._load_records(shard, rows, slots.start)
        for column in (self._common_numbers, self._record_starts, self._record_lengths):
            grow(column, slots.stop)
        return slots

    def set_part(
        self, slot: int, name: str, start: int, *, is_extent: bool, is_joined: bool = False
    ) -> Block:
        file = self.file_ids[slot], name, self.lengths[slot], self._crcs[slot]
        self.parts[slot] = Block(*file, self.disks[slot], slot, start, is_extent, is_joined)
        self._part_slots[self.shards[slot]].add(slot)
        return self.parts[slot]

    def _load_records(self, shard: int, rows: Sequence[Row], first_slot: int) -> None:
        numbers = self._commons.take_all(list(map(attrgetter("common"), rows)))
        self._common_numbers = widened(self._common_numbers, [len(self._commons.packed)])
        self._common_numbers.fromlist(numbers)
        records, arena = list(map(attrgetter("record"), rows)), self._arenas[shard]
        lengths = list(map(len, records))
        self._record_lengths = widened(self._record_lengths, lengths)
        self._record_lengths.fromlist(lengths)
        self._record_starts.fromlist(list(accumulate(lengths, initial=len(arena)))[:-1])
        self._arenas[shard] = bytearray().join([arena, *records])
        digests = map((1 << _SLOT_BITS).__mul__, map(attrgetter("digest"), rows))
        items = list(map(or_, digests, count(first_slot)))
        buckets = range(shard * _BUCKETS_A_SHARD, (shard + 1) * _BUCKETS_A_SHARD)
        for number in buckets:
            items += self._buckets[number]
        items.sort()
        for number in reversed(buckets):
            cut = bisect_left(items, number << _BUCKET_SHIFT + _SLOT_BITS)
            self._buckets[number] = array("Q", items[cut:])
            del items[cut:]
        self.small_objects += len(rows)

    def _allocate(self, file: StoredFile, digest: int) -> int:
        if not self._free:
            self._free.extend(reversed(range(len(self.file_ids), len(self.file_ids) + 256)))
            for column in (
                *(self.file_ids, self.lengths, self._crcs, self.modified_s, self.shards),
                *(self.verified, self._common_numbers, self._record_starts, self._record_lengths),
            ):
                grow(column, self._free[0] + 1)
            grow(self.checked_at, self._free[0] + 1)
            grow(self.disks, self._free[0] + 1)
        slot, shard = self._free.pop(), shard_of(digest)
        self.file_ids[slot], self.lengths[slot] = file.file_id, file.length
        self._crcs[slot], self.shards[slot], self.verified[slot] = file.crc32, shard, 0
        self.disks[slot] = file.disk
        self.block_counts[file.disk][shard] += 1
        return slot

    def _small_block(self, slot: int, name: str) -> Block:
        return Block(
            self.file_ids[slot], name, self.lengths[slot], self._crcs[slot], self.disks[slot], slot
        )

    def _remember(self, block: Block) -> Block:
        if len(self._found) == _MOST_FOUND:
            self._found.clear()
        self._found[block.url] = block
        return block

    def _record(self, slot: int) -> bytearray:
        start = self._record_starts[slot]
        return self._arenas[self.shards[slot]][start : start + self._record_lengths[slot]]

    def _put_record(self, slot: int, modified_s: int, common: bytes, record: bytes) -> None:
        number, arena = self._commons.take(common), self._arenas[self.shards[slot]]
        try:
            self._common_numbers[slot], self._record_lengths[slot] = number, len(record)
        except OverflowError:
            self._common_numbers = widened(self._common_numbers, [number])
            self._record_lengths = widened(self._record_lengths, [len(record)])
            self._common_numbers[slot], self._record_lengths[slot] = number, len(record)
        self._record_starts[slot], self.modified_s[slot] = len(arena), modified_s
        arena += record

    def _drop_record(self, slot: int) -> None:
        self._commons.give_back(self._common_numbers[slot])
        self._common_numbers[slot] = 0
        self._garbage_bytes[self.shards[slot]] += self._record_lengths[slot]

    def _compact_if_wasteful(self, shard: int) -> None:
        if self._garbage_bytes[shard] > max(_LEAST_GARBAGE_BYTES, len(self._arenas[shard]) // 4):
            slots = self._small_slots(shard)
            records = list(map(self._record, slots))
            for slot, start in zip(slots, accumulate(map(len, records), initial=0), strict=False):
                self._record_starts[slot] = start
            self._arenas[shard], self._garbage_bytes[shard] = bytearray().join(records), 0
