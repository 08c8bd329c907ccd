"""The accounts that keep ``du`` under the cap. Space is reserved before it is written."""

from collections import Counter
from collections.abc import Iterable

from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.store.files import SUBFOLDERS
from cacheproxy._daemon.store.folder import DiskRoom
from cacheproxy._protocol.blockfile import BLOCK_BYTES

_SMALLEST_CAP_BYTES = 10**6
_SPARE_INODES = 10_000
# The catalogue's empty tables and shared memory, and the top folders.
_FIXED_BYTES = 128 * 2**10
# A row takes up to twice its size until its pages are merged.
_ROW_BYTES = 768
_BYTES_A_URL_CHAR = 4


class _Account:
    def __init__(self) -> None:
        self.cap_bytes = self.limit_bytes = self.used_bytes = 0
        self.limit_files = self.files = 0
        # Promised to fills that are under way.
        self.reserved_bytes = 0
        self.unit_bytes = 512

    @property
    def is_over(self) -> bool:
        return self.used_bytes > self.limit_bytes or self.files > self.limit_files

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes - self.reserved_bytes

    def charge(self, url: str, length: int) -> int:
        """A block's file, and its part of the catalogue and of its folder."""
        return self._on_disk(length) + _ROW_BYTES + _BYTES_A_URL_CHAR * len(url)

    def fits(self, charge: int, files: int = 1) -> bool:
        return charge <= self.free_bytes and self.files + files <= self.limit_files

    def _on_disk(self, length: int) -> int:
        return -(-length // self.unit_bytes) * self.unit_bytes


class Space(_Account):
    """All disks together. Without a size in bytes, each has a share of its own room."""

    def __init__(self, settings: ServiceSettings) -> None:
        super().__init__()
        self.settings = settings
        self.within_cap_bytes = 0

    def set_limits(self, present: list["DiskSpace"], in_service: list["DiskSpace"]) -> None:
        """From the disks that were last measured, and those of them that can take files."""
        sharers = Counter(disk.room.file_system for disk in present)
        for disk in present:
            disk.set_limits(sharers[disk.room.file_system])
        # What the others hold makes no room, so it must not cost these disks their blocks.
        open_disks = [disk for disk in in_service if not disk.is_over] or in_service or present
        # With this kept back, a block that fits the total fits one of the disks.
        room_bytes, room_files = -max(0, len(open_disks) - 1) * self.charge("", BLOCK_BYTES), 0
        room_bytes = max(room_bytes, -sum(disk.limit_bytes for disk in open_disks) // 8)
        for disk in present:
            disk.is_closed = disk not in open_disks
            room_bytes += disk.used_bytes if disk.is_closed else disk.limit_bytes
            room_files += disk.files if disk.is_closed else disk.limit_files
        self.unit_bytes = max((disk.unit_bytes for disk in present), default=self.unit_bytes)
        self.cap_bytes = self.settings.cache_bytes or sum(disk.cap_bytes for disk in present)
        self.within_cap_bytes = self.cap_bytes - sum(disk.overhead_bytes for disk in present)
        self.limit_bytes = max(0, min(self.within_cap_bytes, room_bytes))
        self.limit_files = min(self.settings.max_cached_blocks, room_files)


class DiskSpace(_Account):
    """One disk's part. What it takes and gives back counts in the total too."""

    def __init__(self, total: Space) -> None:
        super().__init__()
        # While other disks take the new files, what leaves this one makes no room.
        self.is_closed = False
        self.subfolders = 1
        # The catalogue's write-ahead log, which is kept within this.
        self.journal_bytes = 0
        # The part of the cap that no block can have.
        self.overhead_bytes = 0
        # What the folder held at the start, which a share of the disk counts in.
        self.held_bytes = 0
        self._total = total
        self._is_in_total = True
        self._file_bytes = 0
        self._free_at_start_bytes = 0
        self.room = DiskRoom(0, 0, self.unit_bytes, None, 0)
        # What the account held when ``room`` was measured.
        self._measured_bytes = self._measured_files = 0

    def open(self, room: DiskRoom, disks: int) -> None:
        self.unit_bytes, self._free_at_start_bytes = room.unit_bytes, room.free_bytes
        size_bytes = self._total.settings.cache_bytes
        likely_bytes = size_bytes // disks if size_bytes else self._share_bytes(1)
        self.subfolders = min(SUBFOLDERS, max(1, likely_bytes // 2**27))
        self.journal_bytes = min(32 * 2**20, max(2**18, likely_bytes // 128))
        self.note_disk(room, 0)

    def take(self, url: str, length: int) -> None:
        self._file_bytes += self._on_disk(length)
        self.count(self.charge(url, length), 1)

    def take_all(self, url_chars: int, lengths: Iterable[int]) -> int:
        """The same for many files at once. Gives their charge."""
        units = Counter(map(self.unit_bytes.__rfloordiv__, map(int.__neg__, lengths)))
        file_bytes = -self.unit_bytes * sum(each * count for each, count in units.items())
        charge = file_bytes + _ROW_BYTES * units.total() + _BYTES_A_URL_CHAR * url_chars
        self._file_bytes += file_bytes
        self.count(charge, units.total())
        return charge

    def give_back(self, url: str, length: int) -> None:
        self._file_bytes -= self._on_disk(length)
        self.count(-self.charge(url, length), -1)

    def count(self, size: int, files: int = 0) -> None:
        """Also for bytes that are no block's: a manifest's pages, or rows yet to be loaded."""
        total = self._total
        self.used_bytes += size
        self.files += files
        if not self._is_in_total:
            return
        total.used_bytes += size
        total.files += files
        if self.is_closed:
            total.limit_bytes = max(0, min(total.within_cap_bytes, total.limit_bytes + size))

    def set_in_total(self, is_in_total: bool) -> None:
        change, self._is_in_total = is_in_total - self._is_in_total, is_in_total
        self._total.used_bytes += change * self.used_bytes
        self._total.files += change * self.files

    def note_disk(self, room: DiskRoom, bookkeeping_bytes: int) -> None:
        """For the next limits: other users fill the disk, and folders never shrink."""
        folder_bytes = self.subfolders * self.unit_bytes
        foreseen_bytes = self.used_bytes - self._file_bytes + folder_bytes
        unforeseen_bytes = max(0, bookkeeping_bytes - foreseen_bytes - _FIXED_BYTES // 4)
        self.overhead_bytes = _FIXED_BYTES + self.journal_bytes + folder_bytes + unforeseen_bytes
        self.room, self._measured_bytes, self._measured_files = room, self.used_bytes, self.files

    def set_limits(self, sharers: int) -> None:
        """So many folders divide what is free on this file system."""
        room, floor_bytes = self.room, self._total.settings.min_free_bytes
        floor_bytes = min(2**30, room.total_bytes // 50) if floor_bytes is None else floor_bytes
        above_floor = self._measured_bytes + (room.free_bytes - floor_bytes) // sharers
        if self._total.settings.cache_bytes:
            self.limit_bytes = max(0, above_floor)
            self.cap_bytes = min(
                self._total.settings.cache_bytes, self.limit_bytes + self.overhead_bytes
            )
        else:
            self.cap_bytes = self._share_bytes(sharers)
            self.limit_bytes = max(0, min(self.cap_bytes - self.overhead_bytes, above_floor))
        self.limit_files = 2**63
        if room.free_inodes is not None:
            spare = min(_SPARE_INODES, (self._measured_files + room.free_inodes) // 10)
            self.limit_files = max(0, self._measured_files + (room.free_inodes - spare) // sharers)

    def _share_bytes(self, sharers: int) -> int:
        room_bytes = self.held_bytes + self._free_at_start_bytes // sharers
        return max(_SMALLEST_CAP_BYTES, int(self._total.settings.cache_share * room_bytes))
