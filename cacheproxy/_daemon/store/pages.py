"""The entries of one manifest, in compressed pages. Those of a long one lie on the disk."""

import os
import tempfile
import zlib
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from msgspec import msgpack

from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.store.volume import Volume

T = TypeVar("T")

_RESIDENT_BYTES = 8 * 2**20
_DECODED_PAGES = 16

_decode = msgpack.Decoder(list[Entry]).decode


class Pages:
    def __init__(self, folder: Path, volume: Volume, make_room: Callable[[int], bool]) -> None:
        self.disk = volume.number
        self._folder = folder
        self._volume = volume
        self._space = volume.space
        self._make_room = make_room
        self._total = 0
        self._starts: list[int] = []
        # A page's bytes, or its length and offset in the file.
        self._pages: list[bytes | tuple[int, int]] = []
        self._decoded: dict[int, list[Entry]] = {}
        self._resident_bytes = 0
        # It has no name, so not even a crash leaves it behind.
        self._file: IO[bytes] | None = None
        self._file_bytes = 0
        self._is_appending = False

    async def append(self, entries: list[Entry]) -> None:
        packed = zlib.compress(msgpack.encode(entries), 1)
        place = await self._spill(packed) if self._resident_bytes > _RESIDENT_BYTES else None
        if place is None:
            self._resident_bytes += len(packed)
        self._starts.append(self._total)
        self._pages.append(place or packed)
        self._total += len(entries)

    def get(self, position: int, most: int = 1) -> list[Entry]:
        """Entries from ``position`` on, within its page. None at all if that has to be loaded."""
        number = bisect_right(self._starts, position) - 1
        start = self._starts[number]
        entries = self._decoded.get(start)
        if entries is None:
            page = self._pages[number]
            if not isinstance(page, bytes):
                return []
            entries = self._unpack(start, page)
        return entries[position - start : position - start + most]

    async def load(self, position: int) -> None:
        number = bisect_right(self._starts, position) - 1
        start, page = self._starts[number], self._pages[number]
        if not isinstance(page, bytes) and self._file is not None:
            packed = await self._on_its_disk(_on_a_duplicate, os.pread, self._file, *page)
            try:
                self._unpack(start, packed)
            except zlib.error as error:
                raise OSError(f"a page of the manifest is damaged: {error}") from None

    def forget_before(self, position: int) -> None:
        count = max(0, bisect_right(self._starts, position) - 1)
        self._resident_bytes -= sum(len(p) for p in self._pages[:count] if isinstance(p, bytes))
        del self._starts[:count], self._pages[:count]
        if count and not self._is_appending and all(isinstance(p, bytes) for p in self._pages):
            self._drop_file()

    def close(self) -> None:
        self._starts, self._pages, self._decoded = [], [], {}
        self._resident_bytes = 0
        self._drop_file()

    async def _on_its_disk(self, call: Callable[..., T], *arguments: object) -> T:
        return await self._volume.on_a_thread(partial(call, *arguments))

    def _unpack(self, start: int, packed: bytes) -> list[Entry]:
        if len(self._decoded) >= _DECODED_PAGES:
            del self._decoded[next(iter(self._decoded))]
        entries = self._decoded[start] = _decode(zlib.decompress(packed))
        return entries

    async def _spill(self, packed: bytes) -> tuple[int, int] | None:
        """None if the disk has no room or fails, and the page has to stay in memory."""
        if not (self._volume.takes_writes and self._make_room(len(packed))):
            return None
        offset = self._file_bytes
        self._file_bytes += len(packed)
        self._space.count(len(packed))
        self._is_appending = True
        try:
            if self._file is None:
                self._file = await self._on_its_disk(_nameless_file, self._folder)
            written = await self._on_its_disk(
                _on_a_duplicate, os.pwrite, self._file, packed, offset
            )
        except OSError:
            return None
        finally:
            self._is_appending = False
        return (written, offset) if written == len(packed) else None

    def _drop_file(self) -> None:
        self._space.count(-self._file_bytes)
        self._file_bytes = 0
        if self._file is not None:
            self._volume.in_the_background(self._file.close)
            self._file = None


def _nameless_file(folder: Path) -> IO[bytes]:
    return tempfile.TemporaryFile(dir=folder)


def _on_a_duplicate(call: Callable[..., T], file: IO[bytes], *arguments: object) -> T:
    """For a thread, so that a close meanwhile cannot hand the number to another file."""
    try:
        fd = os.dup(file.fileno())
    except ValueError:
        raise OSError("the manifest is closed") from None
    with open(fd, "r+b", buffering=0):
        return call(fd, *arguments)
