"""The index of what is on the disk. It alone changes the records, their ranks and their rows."""

import asyncio
import errno
import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cacheproxy._daemon.blocks import NOT_DUE, Block, CachedObject, block_length
from cacheproxy._daemon.cache.persistence import Persistence
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.policy.eviction import EvictionPolicy, Priority
from cacheproxy._daemon.policy.plan import Expected, Job
from cacheproxy._daemon.store.catalogue import Catalogue
from cacheproxy._daemon.store.files import DamagedBlockError, StoredFile
from cacheproxy._daemon.store.volume import Volume
from cacheproxy._daemon.tasks import ends_within
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.urls import shown

log = logging.getLogger(__name__)

# Objects that are known and have no block on the disk.
_MOST_BARE_OBJECTS = 32_768
_MOST_VICTIMS = 2048
_ADMISSION_PATIENCE_S = 2.0
_SETTLE_PATIENCE_S = 5.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def file_of(block: Block) -> StoredFile:
    return StoredFile(block.file_id, block.owner.url, block.length)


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
        volume: Volume,
        eviction: EvictionPolicy,
        catalogue: Catalogue,
        endpoints: Mapping[str, str],
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        self._objects: dict[str, CachedObject] = {}
        # By URL, whether it is fresh or not.
        self.get = self._objects.get
        self.volume = volume
        self.space = volume.space
        self.eviction = eviction
        self.persistence = Persistence(self._objects, catalogue, endpoints, volume.note_error)
        self.blocks = 0
        # Clear while nobody knows how much the folder holds.
        self.admitting = asyncio.Event()
        # Told when a block goes that a job has yet to read.
        self.on_loss: Callable[[], None] = lambda: None
        self._counters = counters
        self._clock = clock
        self._bare: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, url: str) -> bool:
        return url in self._objects

    def urls(self) -> list[str]:
        return list(self._objects)

    @property
    def stored_objects(self) -> int:
        return len(self._objects) - len(self._bare)

    def is_current(self, cached: CachedObject) -> bool:
        return self.get(cached.url) is cached

    def insert(self, cached: CachedObject) -> None:
        """Take in an object that has no blocks yet, and no other version here."""
        self._objects[cached.url] = cached
        self._bare[cached.url] = None
        if len(self._bare) > _MOST_BARE_OBJECTS:
            del self._objects[self._bare.popitem(last=False)[0]]

    def reserve(self, priority: Priority, url: str, size: int) -> Reservation:
        """Hold, for a prefetch, room that ``make_room`` has found."""
        reservation = Reservation(priority, ahead=True)
        self._hold(reservation, self.space.charge(url, size))
        return reservation

    def release(self, reservation: Reservation) -> None:
        """Safe to repeat."""
        self._hold(reservation, -reservation.held_bytes)

    def commit(
        self,
        cached: CachedObject,
        index: int,
        file: StoredFile,
        job: Job | None = None,
        read: Expected | None = None,
        *,
        prefetched: bool = False,
        restored: bool = False,
    ) -> bool:
        """The one way in for a block: fetched, written, or found at a start.

        A file that is of no use by now is deleted. Gives whether the block is cached.
        """
        # The same number, but most often the very int that the object holds already.
        length = block_length(cached.size, index)
        if not self.is_current(cached) or file.length != length or cached.block(index):
            self.volume.delete(file)
            return cached.block(index) is not None
        block = Block(cached, index, file.file_id, length, prefetched=prefetched)
        cached.add(block)
        self._bare.pop(cached.url, None)
        self.blocks += 1
        self.eviction.add(block, self._clock(), job, read)
        if restored:
            block.used_at = 0.0
            self.eviction.make_oldest(block)
        else:
            self.save(cached)
        return True

    def save(self, cached: CachedObject) -> None:
        """Have its row written again."""
        if cached.has_blocks:
            self.persistence.note_change(cached.url)

    def drop(self, cached: CachedObject) -> None:
        if self.is_current(cached):
            for block in cached.blocks():
                self._delete(block)
            del self._objects[cached.url]
            self._bare.pop(cached.url, None)

    def drop_block(self, block: Block, *, for_room: bool = False) -> None:
        cached = block.owner
        self._delete(block, for_room=for_room)
        if not cached.has_blocks:
            del self._objects[cached.url]
            if cached.size > BLOCK_BYTES:
                # Its reader may well go on to other blocks.
                self.insert(cached)

    def note_unreadable(self, block: Block, error: Exception) -> None:
        # A block that was evicted during the read is simply gone.
        if block.owner.block(block.index) is not block:
            return
        if isinstance(error, TimeoutError) or getattr(error, "errno", None) in _SHORTAGES:
            self._counters.disk_errors += 1
            return  # The file itself is not at fault.
        if isinstance(error, DamagedBlockError | FileNotFoundError):
            self._counters.damaged_blocks += 1
            if self._counters.damaged_blocks.bit_count() == 1:
                log.warning("dropped a damaged block of %s", shown(block.owner.url))
        else:
            self.volume.note_error(error)
        self.drop_block(block)
        if block.owner.url not in self._objects:
            # Its reader fetches it again, and only a current version is stored.
            self.insert(block.owner)

    def make_room(self, charge: int, priority: Priority, files: int = 1) -> bool:
        space = self.space
        if not self.admitting.is_set() or charge > space.limit_bytes:
            return False
        for _ in range(_MOST_VICTIMS):
            if space.fits(charge, files):
                return True
            if not self._evict_for(priority):
                break
        return False

    def trim(self, most: int) -> bool:
        """Evict toward a limit that has shrunk. True if there is more to do."""
        return all(self.space.is_over and self._evict_for(Priority()) for _ in range(most))

    async def write_file(
        self, url: str, body: bytes | bytearray, priority: Priority | None = None
    ) -> StoredFile | None:
        """Write one block, which the caller must add or delete. None if that cannot be done."""
        if not self.admitting.is_set():
            await ends_within(_ADMISSION_PATIENCE_S, self.admitting.wait())
        charge = self.space.charge(url, len(body))
        if self.volume.takes_writes and self.make_room(charge, priority or Priority()):
            return await self.volume.write(url, body)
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
        self._counters.evicted_blocks += 1
        self._counters.evicted_bytes += victim.length
        self.drop_block(victim, for_room=True)
        return True

    def _delete(self, block: Block, *, for_room: bool = False) -> None:
        if block.rank != NOT_DUE:
            self.on_loss()
        self.eviction.remove(block, for_room=for_room)
        block.owner.remove(block)
        self.blocks -= 1
        self.volume.delete(file_of(block))
        self.persistence.note_change(block.owner.url)
