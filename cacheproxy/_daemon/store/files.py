"""Block files. These calls know nothing of the index, so any thread or process may make them.

A file's name is new each time, and nobody learns it before the file is whole. So a file needs
neither a rename nor an fsync: one that a crash tore is an orphan, or fails its checksum.
"""

import os
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import google_crc32c as crc32c

from cacheproxy._daemon.store.nowait import READ_FLAGS, Buffers, open_nowait, read_nowait
from cacheproxy._daemon.store.page_cache import is_resident
from cacheproxy._daemon.store.scratch import Scratch
from cacheproxy._protocol import blockfile
from cacheproxy._protocol.blockfile import HEADER_BYTES, IDENTITY_BYTES

SHARDS = 256
# A file up to this length is always read whole.
SMALL_BYTES = 256 * 2**10
# A part of a longer one is read and checksummed in whole chunks.
CHUNK_BYTES = 64 * 2**10

_FILE_NAME = re.compile(r"[0-9a-f]{16}\.blk")
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC


class DamagedBlockError(Exception):
    """The file is not what was written."""


class StoredFile(NamedTuple):
    file_id: int
    url: str
    length: int


def seal_ns(file_id: int) -> int:
    """The time of change that a new file is given, and that any later write would replace.

    It lies before the daemon's start, on an even second, which every file system can store.
    """
    return ((file_id >> 8) // 2_000_000 - 1) * 2 * 10**9


class BlockFiles:
    def __init__(self, root: Path, folder_mode: int, file_mode: int) -> None:
        self._root = f"{root}/"
        self._folder_mode = folder_mode
        self._file_mode = file_mode
        self._scratch = Scratch()

    def write(self, file: StoredFile, body: bytes | bytearray) -> None:
        """Leaves no file behind if it fails."""
        path = self._path(file.file_id)
        header = blockfile.header(*file, crc32c.value(body))
        try:
            fd = os.open(path, _CREATE_FLAGS, self._file_mode)
        except FileNotFoundError:
            for folder in (self._root, os.path.dirname(path)):
                os.makedirs(folder, self._folder_mode, exist_ok=True)
            fd = os.open(path, _CREATE_FLAGS, self._file_mode)
        try:
            try:
                if os.writev(fd, (header, body)) < len(header) + len(body):
                    raise OSError(0, "The disk took only a part of the file")
                # If this fails, the first direct read has the file verified instead.
                with suppress(OSError):
                    os.utime(fd, ns=(seal_ns(file.file_id),) * 2)
            finally:
                os.close(fd)
        except OSError:
            self.delete(file.file_id)
            raise

    def delete(self, file_id: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(file_id))

    def open(self, file_id: int, *, wait: bool) -> int:
        path = self._path(file_id)
        if not wait:
            return open_nowait(path)
        try:
            return os.open(path, READ_FLAGS)
        except PermissionError:
            # O_NOATIME is only for the file's owner.
            return os.open(path, os.O_RDONLY)

    def read_whole(self, file: StoredFile, *, wait: bool) -> bytearray:
        """The block, checked against its identity and checksum."""
        header, body = bytearray(HEADER_BYTES), bytearray(file.length)
        self._read(file.file_id, [header, body], 0, wait)
        if header != blockfile.header(*file, crc32c.value(body)):
            raise DamagedBlockError
        return body

    def read_small(self, file_id: int, url: str, length: int) -> memoryview:
        """The same if it is in memory, for the event loop's thread alone."""
        whole = self._scratch.lend(HEADER_BYTES + length)
        self._read(file_id, [whole], 0, wait=False)
        body = whole[HEADER_BYTES:]
        if whole[:HEADER_BYTES] != blockfile.header(file_id, url, length, crc32c.value(body)):
            raise DamagedBlockError
        return body

    def is_sound_and_sealed(self, file_id: int, url: str, length: int) -> bool:
        """For the event loop's thread alone. False also if that cannot be told from memory."""
        try:
            self.read_small(file_id, url, length)
            return os.stat(self._path(file_id)).st_mtime_ns == seal_ns(file_id)
        except (OSError, DamagedBlockError):
            return False

    def verify(self, file: StoredFile, for_parts: bool) -> Sequence[int]:
        """Check the whole file. With ``for_parts``, gives the CRC up to each chunk and the end."""
        body = memoryview(self.read_whole(file, wait=True))
        running_crcs = array("I", [0])
        for start in range(0, file.length if for_parts else 0, CHUNK_BYTES):
            running_crcs.append(crc32c.extend(running_crcs[-1], body[start : start + CHUNK_BYTES]))
        return running_crcs if for_parts else ()

    def is_resident(self, file_id: int, length: int) -> bool:
        """Whether the whole file is in the page cache."""
        try:
            fd = self.open(file_id, wait=False)
        except OSError:
            return False
        try:
            return self.is_in_memory(fd, length)
        finally:
            os.close(fd)

    def is_in_memory(self, fd: int, length: int) -> bool:
        """The same for an open file."""
        return is_resident(fd, 0, HEADER_BYTES + length)

    def is_unchanged_in_memory(self, fd: int, file: StoredFile, modified_ns: int) -> bool:
        """Whether an open file is all in the page cache, with this identity and time of change."""
        identity = bytearray(IDENTITY_BYTES)
        # First, since any read could bring pages in.
        if not self.is_in_memory(fd, file.length):
            return False
        try:
            read_nowait(fd, [identity], 0)
            return identity == blockfile.identity(*file) and os.fstat(fd).st_mtime_ns == modified_ns
        except OSError:
            return False

    def bring_in(self, file_ids: Sequence[int]) -> None:
        """Have the disk read these files together, without waiting for it. Only ever a hint."""
        for file_id in file_ids:
            with suppress(OSError, AttributeError):
                fd = self.open(file_id, wait=True)
                try:
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(fd)

    def read_part(
        self, file: StoredFile, offset: int, count: int, running_crcs: Sequence[int], *, wait: bool
    ) -> bytearray:
        """Some of a block, checked against what ``verify`` gave for it."""
        first, stop = offset // CHUNK_BYTES, -(-(offset + count) // CHUNK_BYTES)
        start = first * CHUNK_BYTES
        chunks = bytearray(min(stop * CHUNK_BYTES, file.length) - start)
        self._read(file.file_id, [chunks], HEADER_BYTES + start, wait)
        if crc32c.extend(running_crcs[first], chunks) != running_crcs[stop]:
            raise DamagedBlockError
        del chunks[offset - start + count :], chunks[: offset - start]
        return chunks

    def missing(self, file_ids: Sequence[int]) -> set[int]:
        """Those of the files that are not there."""
        gone = set()
        for file_id in file_ids:
            try:
                os.stat(self._path(file_id))
            except FileNotFoundError:
                gone.add(file_id)
        return gone

    def ids_in(self, shard: int) -> Iterator[int]:
        """The files in one subfolder that bear a name of ours. Any other is a stranger's."""
        with suppress(FileNotFoundError), os.scandir(f"{self._root}{shard:02x}") as entries:
            for entry in entries:
                if _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    file_id = int(entry.name[:16], 16)
                    if file_id & 0xFF == shard:
                        yield file_id

    def shards(self) -> list[int]:
        """The subfolders that may hold files of ours."""
        try:
            names = set(os.listdir(self._root))
        except OSError:
            return list(range(SHARDS))
        return [shard for shard in range(SHARDS) if f"{shard:02x}" in names]

    def _read(self, file_id: int, buffers: Buffers, offset: int, wait: bool) -> None:
        fd = self.open(file_id, wait=True) if wait else open_nowait(self._path(file_id))
        try:
            if not wait:
                read_nowait(fd, buffers, offset)
            elif os.preadv(fd, buffers, offset) < sum(map(len, buffers)):
                raise DamagedBlockError
        finally:
            os.close(fd)

    def _path(self, file_id: int) -> str:
        return self._root + blockfile.relative_path(file_id)
