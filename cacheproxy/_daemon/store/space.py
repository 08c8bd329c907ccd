"""The account that keeps ``du`` under the cap. Space is reserved before it is written."""

from collections import Counter
from collections.abc import Iterable

from cacheproxy._daemon.store.files import SUBFOLDERS
from cacheproxy._daemon.store.folder import DiskRoom

SMALLEST_CAP_BYTES = 10**6

_SPARE_INODES = 10_000
# The catalogue's empty tables and shared memory, and the top folders.
_FIXED_BYTES = 128 * 2**10
# A row takes up to twice its size until its pages are merged.
_ROW_BYTES = 768
_BYTES_A_URL_CHAR = 4


class Space:
    def __init__(
        self, cap_bytes: int, most_files: int, min_free_bytes: int | None, room: DiskRoom
    ) -> None:
        self.cap_bytes = cap_bytes
        self.subfolders = min(SUBFOLDERS, max(1, cap_bytes // 2**27))
        # The catalogue's write-ahead log, which is kept within this.
        self.journal_bytes = min(32 * 2**20, max(2**18, cap_bytes // 128))
        self.used_bytes = 0
        # Promised to prefetches that are under way.
        self.reserved_bytes = 0
        self.files = 0
        self._unit_bytes = room.unit_bytes
        self._fixed_bytes = _FIXED_BYTES + self.journal_bytes + self.subfolders * room.unit_bytes
        self.set_limits(most_files, min_free_bytes, room)
        self._file_bytes = 0
        self.limit_bytes = cap_bytes - self._fixed_bytes
        self._limit_files = most_files

    def set_limits(self, most_files: int, min_free_bytes: int | None, room: DiskRoom) -> None:
        self._most_files = most_files
        default_floor = min(2**30, room.total_bytes // 50)
        self._min_free_bytes = default_floor if min_free_bytes is None else min_free_bytes

    @property
    def is_over(self) -> bool:
        return self.used_bytes > self.limit_bytes or self.files > self._limit_files

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes - self.reserved_bytes

    def charge(self, url: str, length: int) -> int:
        """A block's file, and its part of the catalogue and of its folder."""
        return self._on_disk(length) + _ROW_BYTES + _BYTES_A_URL_CHAR * len(url)

    def fits(self, charge: int, files: int = 1) -> bool:
        return charge <= self.free_bytes and self.files + files <= self._limit_files

    def take(self, url: str, length: int) -> None:
        self.used_bytes += self.charge(url, length)
        self._file_bytes += self._on_disk(length)
        self.files += 1

    def take_all(self, url_chars: int, lengths: Iterable[int]) -> int:
        """The same for many files at once. Gives their charge."""
        units = Counter(map(self._unit_bytes.__rfloordiv__, map(int.__neg__, lengths)))
        file_bytes = -self._unit_bytes * sum(each * count for each, count in units.items())
        charge = file_bytes + _ROW_BYTES * units.total() + _BYTES_A_URL_CHAR * url_chars
        self.used_bytes += charge
        self._file_bytes += file_bytes
        self.files += units.total()
        return charge

    def give_back(self, url: str, length: int) -> None:
        self.used_bytes -= self.charge(url, length)
        self._file_bytes -= self._on_disk(length)
        self.files -= 1

    def count(self, size: int) -> None:
        """Bytes that are no indexed block's: a manifest's pages, or rows yet to be loaded."""
        self.used_bytes += size

    def note_disk(self, room: DiskRoom, bookkeeping_bytes: int) -> None:
        """Correct the limits by the disk: other users fill it, and folders never shrink."""
        foreseen_bytes = self.used_bytes - self._file_bytes + self.subfolders * self._unit_bytes
        unforeseen_bytes = max(0, bookkeeping_bytes - foreseen_bytes - _FIXED_BYTES // 4)
        within_cap = self.cap_bytes - self._fixed_bytes - unforeseen_bytes
        above_floor = self.used_bytes + room.free_bytes - self._min_free_bytes
        self.limit_bytes = max(0, min(within_cap, above_floor))
        self._limit_files = self._most_files
        if room.free_inodes is not None:
            spare = min(_SPARE_INODES, (self.files + room.free_inodes) // 10)
            self._limit_files = max(0, min(self._most_files, self.files + room.free_inodes - spare))

    def _on_disk(self, length: int) -> int:
        return -(-length // self._unit_bytes) * self._unit_bytes
