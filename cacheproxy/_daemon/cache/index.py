"""The index of what is on the disk. It alone changes the records, their ranks and their rows.

A small object lives in the table, and is a ``CachedObject`` only while someone holds one. That is
then the only one, so two are the same record just if they are the same object.
"""

import asyncio
import errno
import logging
from array import array
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from math import ceil
from operator import attrgetter
from weakref import WeakValueDictionary

from cacheproxy._daemon.blocks import Block, CachedObject, Evidence, StoredFile, block_span
from cacheproxy._daemon.cache.catalogues import Catalogues
from cacheproxy._daemon.cache.names import Names, Packed, info_in, url_in
from cacheproxy._daemon.cache.persistence import Persistence
from cacheproxy._daemon.cache.table import Table
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.model import Entry, ObjectInfo, url_of
from cacheproxy._daemon.policy.eviction import EvictionPolicy, Priority
from cacheproxy._daemon.policy.keeping import FREE, PINNED, Keeping
from cacheproxy._daemon.policy.plan import Expected, Job
from cacheproxy._daemon.store.files import DamagedBlockError
from cacheproxy._daemon.store.rows import Part, Row, digest_of
from cacheproxy._daemon.store.space import DiskSpace, Space
from cacheproxy._daemon.store.volume import Volume
from cacheproxy._daemon.store.volumes import Volumes
from cacheproxy._daemon.tasks import ends_within
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.urls import shown

log = logging.getLogger(__name__)

# Objects that are known and have no block on the disk.
_MOST_BARE_OBJECTS = 32_768
_MOST_VICTIMS = 2048
_OBJECTS_A_TURN = 4096
_ADMISSION_PATIENCE_S = 2.0
_SETTLE_PATIENCE_S = 5.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass(slots=True)
class Reservation:
    """Why blocks are fetched, the room that is held for them, and what came of it."""

    priority: Priority = field(default_factory=Priority)
    # Nobody waits for them yet.
    ahead: bool = False
    held_bytes: int = 0
    fetched_bytes: int = 0

    def note_fetched(self, size: int) -> None:
        self.fetched_bytes += size
        if self.priority.job is not None:
            self.priority.job.fetched_bytes += size


class CacheIndex:
    def __init__(
        self,
        volume: Volumes,
        names: Names,
        counters: Counters,
        clock: Callable[[], float],
        *,
        planned: bool,
    ) -> None:
        self.names = names
        # Others only read it.
        self.table = Table(names.affixes_in, len(volume.files))
        # All of an object, for a fraction of what ``get`` costs.
        self.small_block = self.table.find
        self.volume = volume
        self.space = volume.space
        self.eviction = EvictionPolicy(self.table.block, clock(), planned=planned)
        self.keeping = Keeping()
        self.persistence = Catalogues(
            [Persistence(self.table, self._row_at, it.number, it.note_error) for it in volume]
        )
        # Clear while nobody knows how much the folders hold.
        self.admitting = asyncio.Event()
        # Told when a block goes that a job has yet to read.
        self.on_loss: Callable[[], None] = lambda: None
        # While the index loads: told of a name that outranks its rows, and if it has changed.
        self.on_overtaken: Callable[[str, bool], None] | None = None
        self._counters = counters
        self._clock = clock
        # The large ones, and those with no block.
        self._objects: dict[str, CachedObject] = {}
        self._bare: OrderedDict[str, None] = OrderedDict()
        self._held: WeakValueDictionary[str, CachedObject] = WeakValueDictionary()

    def __contains__(self, url: str) -> bool:
        return url in self._objects or self.small_block(url) is not None

    def get(self, url: str) -> CachedObject | None:
        """Whether it is fresh or not."""
        if (cached := self._objects.get(url)) is not None or not (block := self.small_block(url)):
            return cached
        if (cached := self._held.get(url)) is None:
            table = self.table
            cached = self._held[url] = CachedObject(
                url, table.info(block.slot), table.checked_at[block.slot]
            )
            cached.add(block)
        return cached

    def blocks_of(self, entry: Entry) -> list[Block]:
        """Those that are cached of an object, or that have some range of it."""
        if (cached := self._objects.get(url := url_of(entry))) is not None:
            return cached.blocks() if isinstance(entry, str) else cached.blocks_for(entry)
        return [block] if (block := self.small_block(url)) else []

    def holds(self, block: Block) -> bool:
        return self.table.file_ids[block.slot] == block.file_id

    def is_current(self, cached: CachedObject) -> bool:
        return self._objects.get(cached.url) is cached or self._held.get(cached.url) is cached

    async def urls_under(self, prefix: str) -> AsyncGenerator[list[str]]:
        """In turns. What comes or goes meanwhile may be left out."""
        others = list(self._objects)
        for start in range(0, len(others), _OBJECTS_A_TURN):
            yield [it for it in others[start : start + _OBJECTS_A_TURN] if it.startswith(prefix)]
            await asyncio.sleep(0)
        for slots in self.table.turns():
            yield self.table.names_under(prefix, slots)
            await asyncio.sleep(0)

    async def has_any_under(self, prefix: str) -> bool:
        """From whichever endpoint."""
        async with aclosing(self.urls_under("" if self.names.has_foreign else prefix)) as turns:
            async for names in turns:
                if any(url_in(name).startswith(prefix) for name in names):
                    return True
        return False

    @property
    def blocks(self) -> int:
        return self.table.small_objects + len(self.table.parts)

    @property
    def stored_objects(self) -> int:
        return self.table.small_objects + len(self._objects) - len(self._bare)

    def bare_urls(self) -> list[str]:
        return list(self._bare)

    def insert(self, cached: CachedObject) -> None:
        """Take in an object that has no blocks yet, and no other version here."""
        if self.on_overtaken is not None:
            self.on_overtaken(cached.url, False)
        self._objects[cached.url] = cached
        self._bare[cached.url] = None
        if len(self._bare) > _MOST_BARE_OBJECTS:
            del self._objects[self._bare.popitem(last=False)[0]]

    def note_check(self, cached: CachedObject, checked_at: float) -> None:
        """Only trust that is lost or regained is worth a write. A restart repeats other checks."""
        is_news = not (cached.checked_at and checked_at)
        cached.checked_at = checked_at
        if (block := cached.block(0)) is not None:
            self.table.checked_at[block.slot] = checked_at
        if is_news:
            self._save(cached)

    def repeat_check(self, url: str, slot: int, checked_at: float) -> None:
        """The same for a small object that is trusted."""
        self.table.checked_at[slot] = checked_at
        if (cached := self._held.get(url)) is not None:
            cached.checked_at = checked_at

    def describe(self, cached: CachedObject, info: ObjectInfo) -> None:
        """With more that is known of the same version."""
        cached.info = info
        if cached.size <= BLOCK_BYTES and (block := cached.block(0)) is not None:
            self.table.describe(block.slot, self.names.pack(cached.url, info))
        self._save(cached)

    def reserve(self, priority: Priority, url: str, size: int, count: int = 1) -> Reservation:
        """Hold, for a prefetch, room that ``make_room`` has found."""
        reservation = Reservation(priority, ahead=True)
        self._hold(reservation, count * self.space.charge(url, size))
        return reservation

    def release(self, reservation: Reservation, size: int | None = None) -> None:
        """By default all of it, which is safe to repeat."""
        self._hold(reservation, -(reservation.held_bytes if size is None else size))

    def commit(
        self,
        cached: CachedObject,
        start: int,
        file: StoredFile,
        job: Job | None = None,
        read: Expected | None = None,
        *,
        prefetched: bool = False,
    ) -> Block | None:
        """The one way in for a new file, which has the object's bytes from ``start`` on.

        One that is of no use by now is deleted. Gives the block that has those bytes.
        """
        span = range(start, start + file.length)
        is_of_use = self.is_current(cached) and self.volume[file.disk].is_present
        if (known := cached.covering(span)) is not None or not is_of_use:
            self.volume.delete(file)
            return known
        self._bare.pop(url := cached.url, None)
        if cached.size <= BLOCK_BYTES:
            block = self.table.add_small(file, cached.checked_at, self.names.pack(url, cached.info))
            self._held[url] = self._objects.pop(url)
        else:
            is_extent = span != block_span(cached.size, start // BLOCK_BYTES)
            block = self.table.add_part(file, start, is_extent=is_extent)
        cached.add(block)
        self.eviction.add(block, self._clock(), job, read, prefetched=prefetched)
        if self.keeping.is_pinned(url):
            self.review(block)
        self.persistence[block.disk].note_change(block.slot)
        for extent in () if block.is_extent else cached.extents(block.index):
            self._delete(extent, cached, is_loss=False)
        return block

    def commit_new(
        self, file: StoredFile, packed: Packed, checked_at: float, use: Priority, now: float
    ) -> bool:
        """``insert`` and ``commit`` in one, of a small object that was prefetched for this use.

        False if the index may know of the object, and has taken nothing.
        """
        if self.on_overtaken or file.url in self or not self.volume[file.disk].is_present:
            return False
        block = self.table.add_small(file, checked_at, packed)
        self.eviction.add(block, now, use.job, prefetched=True, first_use=use.position)
        if self.keeping.is_pinned(file.url):
            self.review(block)
        self.persistence[block.disk].note_change(block.slot)
        return True

    def move_to_joined(self, cached: CachedObject, block: Block, file_id: int, disk: int) -> Block:
        """Its bytes have been copied to their place in that file. It keeps its slot and rank."""
        self.persistence[block.disk].note_removal(block)
        self.volume.delete(block)
        self.volume[disk].space.take(block.url, block.length)
        cached.add(stretch := self.table.move_to_joined(block, file_id, disk))
        if cached.is_joined:
            self._save(cached)
        return stretch

    def restore(self, shard: int, disk: int, rows: list[Row], places: "array[int]") -> int:
        """Take in rows that the index lacks, all with a ``part`` or none. Gives their charge."""
        slots = self.table.load(shard, disk, rows)
        lengths = self.table.lengths[slots.start :]
        self.eviction.restore(slots, places, sum(lengths))
        for slot, row in zip(slots, rows if rows[0].part else (), strict=False):
            self._restore_part(slot, row)
        chars = map(attrgetter("url_chars"), rows)
        if self.names.has_foreign:
            chars = map(len, map(self.names.name_in, rows))
        return self.volume[disk].space.take_all(sum(chars), lengths)

    def drop(self, cached: CachedObject) -> None:
        if self.is_current(cached):
            for block in cached.blocks():
                self._delete(block, cached)
            self._take_out(cached.url)

    def forget(self, url: str) -> None:
        """Whatever is stored of it, even if that has yet to be loaded."""
        if self.on_overtaken is not None:
            self.on_overtaken(url, True)
        if (cached := self.get(url)) is not None:
            self.drop(cached)

    def drop_block(self, block: Block, *, for_room: bool = False) -> CachedObject | None:
        """Gives its object, unless that is a small one which nobody holds."""
        cached = self._objects.get(block.url) or self._held.get(block.url)
        for each in self._sharing_file(block):
            self._delete(each, cached, for_room=for_room)
        if cached is not None and not cached.has_blocks:
            self._take_out(cached.url)
            if cached.size > BLOCK_BYTES:
                # Its reader may well go on to other blocks.
                self.insert(cached)
        return cached

    def note_unreadable(self, block: Block, error: Exception) -> None:
        # A block that was evicted during the read is simply gone.
        if not self.holds(block):
            return
        volume = self.volume[block.disk]
        if isinstance(error, TimeoutError) or getattr(error, "errno", None) in _SHORTAGES:
            volume.count_error()
            # The file itself is not at fault, and goes only if another disk can have its bytes.
            if not (isinstance(error, TimeoutError) and volume.has_stand_in):
                return
        elif isinstance(error, DamagedBlockError | FileNotFoundError):
            self._counters.damaged_blocks += 1
            if self._counters.damaged_blocks.bit_count() == 1:
                log.warning("dropped a damaged block of %s", shown(block.url))
        else:
            volume.note_error(error)
        self._drop_lost(block)

    def hold(self, url: str) -> None:
        """Keep an object from eviction until ``let_go``. It is parked only if its turn comes."""
        self.keeping.held[url] += 1

    def let_go(self, url: str) -> None:
        self.keeping.held[url] -= 1
        if not self.keeping.held[url]:
            del self.keeping.held[url]
            for block in filter(self.eviction.is_parked, self.blocks_of(url)):
                self.review(block)

    def review(self, block: Block) -> bool:
        """Park a block that is to be kept, and no other. Gives whether it is."""
        self.eviction.park(block, reason := self.keeping.reason(block.url), self._clock())
        return bool(reason)

    def make_room(
        self, charge: int, priority: Priority, files: int = 1, on: Volume | None = None
    ) -> bool:
        """With ``on``, that very disk must have the room."""
        space = self.space
        if not self.admitting.is_set() or charge > space.limit_bytes:
            return False
        for _ in range(_MOST_VICTIMS):
            if space.fits(charge, files) and (on is None or on.space.fits(charge, files)):
                return True
            if not self._evict_for(priority):
                break
        return False

    def trim(self, most: int) -> bool:
        """Evict toward a limit that has shrunk. True if there is more to do."""
        steps = (self._evict_for(Priority()) or self._evict_pinned() for _ in range(most))
        return all(self.space.is_over and next(steps) for _ in range(most))

    async def shed(self, disk: int) -> None:
        """Evict from one disk that is over its own limit: the oldest of each turn's blocks."""
        volume, blocks = self.volume[disk], self.table.blocks_on(disk)
        await self._shed(disk, FREE)
        is_stuck = self.table.blocks_on(disk) == blocks
        if is_stuck and self._must_pins_go(volume.space, volume.lingering_bytes):
            await self._shed(disk, PINNED)

    async def drop_disk(self, disk: int) -> None:
        """Its blocks are lost, so that a job fetches again those that it has yet to read."""
        for slots in self.table.turns() if self.table.blocks_on(disk) else ():
            blocks = list(map(self.table.block, self.table.slots_on(disk, slots)))
            for block in filter(self.holds, blocks):
                self._drop_lost(block)
            await asyncio.sleep(0)

    async def distrust_all(self) -> None:
        """Have each object checked at the origin before it is served again."""
        async for urls in self.urls_under(""):
            for cached in filter(None, map(self.get, urls)):
                self.note_check(cached, 0.0)

    async def write_file(
        self, url: str, body: bytes | bytearray, priority: Priority | None = None
    ) -> StoredFile | None:
        """Write one block, which the caller must add or delete. None if that cannot be done."""
        if not self.admitting.is_set():
            await ends_within(_ADMISSION_PATIENCE_S, self.admitting.wait())
        charge = self.space.charge(url, len(body))
        if self.volume.takes_writes and self.make_room(charge, priority or Priority()):
            return await self.volume.write(url, body, charge)
        return None

    async def settle(self) -> bool:
        """Make what has been dropped so far outlast a crash. False if the disk is too slow."""
        try:
            async with asyncio.timeout(_SETTLE_PATIENCE_S):
                await self.volume.settle()
                await self.persistence.flush()
        except TimeoutError:
            return False
        return True

    def _hold(self, reservation: Reservation, size: int) -> None:
        reservation.held_bytes += size
        self.space.reserved_bytes += size
        if reservation.priority.job is not None:
            reservation.priority.job.lead_bytes += size

    def _evict_for(self, priority: Priority) -> bool:
        victim = self.eviction.victim(priority, self.space.limit_bytes, self._clock())
        if victim is None:
            return False
        if not self.review(victim):
            self._evict(victim)
        return True

    async def _shed(self, disk: int, reason: int) -> None:
        space, now = self.volume[disk].space, self._clock()
        share = 1 - min(
            space.limit_bytes / (space.used_bytes or 1), space.limit_files / (space.files or 1)
        )
        for slots in self.table.turns():
            if not space.is_over:
                return
            blocks = list(map(self.table.block, self.table.slots_on(disk, slots)))
            blocks = [block for block in blocks if self.keeping.reason(block.url) == reason]
            blocks.sort(
                key=lambda it: (self.eviction.is_due(it), -self.eviction.unused_for_s(it, now))
            )
            for block in filter(self.holds, blocks[: ceil(share * len(blocks))]):
                self._evict(block)
            await asyncio.sleep(0)

    def _must_pins_go(self, space: Space | DiskSpace, lingering_bytes: int) -> bool:
        """The limits come before a pin. While the index loads, other victims may yet come."""
        return not self.on_overtaken and space.used_bytes - lingering_bytes > space.limit_bytes

    def _evict_pinned(self) -> bool:
        if not self._must_pins_go(self.space, sum(it.lingering_bytes for it in self.volume)):
            return False
        if (victim := self.eviction.any_pinned()) is not None:
            self._evict(victim)
        return victim is not None

    def _evict(self, block: Block) -> None:
        if self.keeping.is_pinned(block.url):
            self._counters.evicted_pinned_blocks += 1
            if self._counters.evicted_pinned_blocks.bit_count() == 1:
                log.warning("the pins no longer fit the cache, so %s is evicted", shown(block.url))
        for each in self._sharing_file(block):
            self._counters.evicted_blocks += 1
            self._counters.evicted_bytes += each.length
        self.drop_block(block, for_room=True)

    def _drop_lost(self, block: Block) -> None:
        if (cached := self.drop_block(block)) is not None and not self.is_current(cached):
            # Its reader fetches it again, and only a current version is stored.
            self.insert(cached)

    def _sharing_file(self, block: Block) -> list[Block]:
        if not block.is_joined:
            return [block]
        return [it for it in self._objects[block.url].whole_blocks() if it.is_joined]

    def _delete(
        self,
        block: Block,
        cached: CachedObject | None,
        *,
        for_room: bool = False,
        is_loss: bool = True,
    ) -> None:
        if is_loss and self.eviction.is_due(block):
            self.eviction.note_loss(block, for_room=for_room)
            self.on_loss()
        self.eviction.remove(block)
        if cached is not None:
            cached.remove(block)
        self.persistence[block.disk].note_removal(block)
        self.table.remove(block)
        self.volume.delete(block)

    def _take_out(self, url: str) -> None:
        self._bare.pop(url, None)
        if self._objects.pop(url, None) is None:
            del self._held[url]

    def _save(self, cached: CachedObject) -> None:
        for block in cached.blocks():
            self.persistence[block.disk].note_change(block.slot)

    def _row_at(self, slot: int) -> Row | None:
        """A joined file's row is its first block's, once the file is whole."""
        if (block := self.table.parts.get(slot)) is None:
            return self.table.row(slot)
        cached, url = self._objects[block.url], url_in(block.url)
        known = {} if cached.evidence is None or block.is_extent else cached.evidence.crcs
        if not block.is_joined:
            length, crc32 = block.length, block.crc32
            part = Part(cached.size, block.start, dict(known.get(block.index, {})))
        elif block.start or not cached.is_joined:
            return None
        else:
            blocks = sorted(cached.whole_blocks(), key=attrgetter("start"))
            length, crc32 = cached.size, 0
            part = Part(length, 0, {}, [(it.crc32, dict(known.get(it.index, {}))) for it in blocks])
        file = block.file_id, length, crc32, digest_of(url), len(url)
        return Row(*file, cached.checked_at, *self.names.pack(block.url, cached.info), part)

    def _restore_part(self, slot: int, row: Row) -> None:
        assert row.part is not None
        name, start = self.names.name_in(row), row.part.start
        if (cached := self._objects.get(name)) is None:
            cached = self._objects[name] = CachedObject(name, info_in(row), row.checked_at)
        checks = cached.checked_at, row.checked_at
        cached.checked_at = max(checks) if all(checks) else 0.0
        is_extent = row.length < len(block_span(cached.size, start // BLOCK_BYTES))
        kind = {"is_extent": is_extent, "is_joined": bool(row.part.joined)}
        cached.add(block := self.table.set_part(slot, cached.url, start, **kind))
        if not is_extent:
            cached.evidence = cached.evidence or Evidence({})
            cached.evidence.crcs[block.index] = row.part.origin_crcs
