"""Block files. These calls know nothing of the index, so any thread or process may make them.

A file's name is new each time, and nobody learns it before the file is whole. So a file needs
neither a rename nor an fsync: one that a crash tore is an orphan, or fails its checksum.
"""

import os
import re
from array import array
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

import anycrc

from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.store.nowait import READ_FLAGS, open_nowait, read_nowait
from cacheproxy._daemon.store.scratch import Scratch
from cacheproxy._protocol.blockfile import BLOCK_BYTES, relative_path, seal_ns
from cacheproxy._protocol.page_cache import is_resident

SUBFOLDERS = 256
# A file up to this length is always read whole.
SMALL_BYTES = 256 * 2**10
# A part of a longer one is read and checksummed in whole chunks.
CHUNK_BYTES = 64 * 2**10

_FILE_NAME = re.compile(r"[0-9a-f]{16}\.blk")
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC
# What ``zlib.crc32`` gives a client, in a third of the time.
_crc32 = anycrc.Model("CRC32-ISO-HDLC").calc


class DamagedBlockError(Exception):
    """The file is not what was written."""


class BlockFiles:
    def __init__(
        self,
        root: Path,
        folder_mode: int,
        file_mode: int,
        disk: int = 0,
        make_root: Callable[[], None] = lambda: None,
    ) -> None:
        self.disk = disk
        self._make_root = make_root
        self.root = f"{root}/"
        self.folder_mode = folder_mode
        self._file_mode = file_mode
        self._scratch = Scratch()

    def write(self, file_id: int, url: str, body: bytes | bytearray) -> StoredFile:
        """Leaves no file behind if it fails."""
        self.append(file_id, 0, body)
        return StoredFile(file_id, url, len(body), _crc32(body), self.disk)

    def append(self, file_id: int, offset: int, body: bytes | bytearray) -> None:
        """At offset 0 the file is made. Only one that is being joined gets more."""
        path = self.path(file_id)
        try:
            fd = os.open(path, _APPEND_FLAGS if offset else _CREATE_FLAGS, self._file_mode)
        except FileNotFoundError:
            if offset:
                raise
            self._make_root()
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), self.folder_mode)
            fd = os.open(path, _CREATE_FLAGS, self._file_mode)
        try:
            try:
                if os.write(fd, body) < len(body):
                    raise OSError(0, "The disk took only a part of the file")
                self.seal(fd, file_id)
            finally:
                os.close(fd)
        except OSError:
            self.delete(file_id)
            raise

    def seal(self, fd: int, file_id: int) -> None:
        """If this fails, the file never counts as verified, and each read is checksummed."""
        with suppress(OSError):
            os.utime(fd, ns=(seal_ns(file_id),) * 2)

    def delete(self, file_id: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(file_id))

    def open(self, file_id: int, *, wait: bool) -> int:
        path = self.path(file_id)
        if not wait:
            return open_nowait(path)
        try:
            return os.open(path, READ_FLAGS)
        except PermissionError:
            # O_NOATIME is only for the file's owner.
            return os.open(path, os.O_RDONLY)

    def read_whole(self, file: StoredFile, *, wait: bool) -> bytearray:
        """The block, checked against its checksum."""
        body = bytearray(file.length)
        self._read(file, body, file.offset, wait)
        if _crc32(body) != file.crc32:
            raise DamagedBlockError
        return body

    def read_small(self, file: StoredFile) -> memoryview:
        """The same if it is in memory, for the event loop's thread alone."""
        body = self._scratch.lend(file.length)
        self._read(file, body, file.offset, wait=False)
        if _crc32(body) != file.crc32:
            raise DamagedBlockError
        return body

    def verify(self, file: StoredFile, for_parts: bool) -> Sequence[int]:
        """Check the whole file. With ``for_parts``, gives the CRC up to each chunk and the end."""
        fd = self.open(file.file_id, wait=True)
        try:
            # A copy of the folder has other times. First, so that a write from now on shows.
            found = os.fstat(fd)
            # One block cannot vouch for the others of a joined file.
            if found.st_mtime_ns != seal_ns(file.file_id) and found.st_size == file.length:
                self.seal(fd, file.file_id)
        finally:
            os.close(fd)
        body = memoryview(self.read_whole(file, wait=True))
        running_crcs = array("I", [0])
        for start in range(0, file.length if for_parts else 0, CHUNK_BYTES):
            running_crcs.append(_crc32(body[start : start + CHUNK_BYTES], running_crcs[-1]))
        return running_crcs if for_parts else ()

    def is_resident(self, file: StoredFile) -> bool:
        """Whether the whole block is in the page cache."""
        try:
            fd = self.open(file.file_id, wait=False)
        except OSError:
            return False
        try:
            return self.is_in_memory(fd, file)
        finally:
            os.close(fd)

    def is_in_memory(self, fd: int, file: StoredFile) -> bool:
        """The same for an open file."""
        return not file.length or is_resident(fd, file.offset, file.length)

    def is_unchanged_in_memory(self, fd: int, file: StoredFile) -> bool:
        """Whether an open file is all in the page cache, and still has its seal."""
        try:
            is_sealed = os.fstat(fd).st_mtime_ns == seal_ns(file.file_id)
        except OSError:
            return False
        return is_sealed and self.is_in_memory(fd, file)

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
        self._read(file, chunks, file.offset + start, wait)
        if _crc32(chunks, running_crcs[first]) != running_crcs[stop]:
            raise DamagedBlockError
        del chunks[offset - start + count :], chunks[: offset - start]
        return chunks

    def missing(self, file_ids: Sequence[int]) -> set[int]:
        """Those of the files that are not there."""
        gone = set()
        for file_id in file_ids:
            try:
                os.stat(self.path(file_id))
            except FileNotFoundError:
                gone.add(file_id)
        return gone

    def compare(self, subfolder: int, file_ids: Collection[int]) -> tuple[list[int], list[int]]:
        """Those of ``file_ids`` that the subfolder lacks, and the others that it has.

        Only a file with a name of ours counts. Any other is a stranger's.
        """
        folder, names = f"{self.root}{subfolder:02x}/", set()
        with suppress(FileNotFoundError):
            names = set(os.listdir(folder))
        expected = set(map("%016x.blk".__mod__, file_ids))
        others = [
            int(name[:16], 16)
            for name in filter(_FILE_NAME.fullmatch, names - expected)
            if name[14:16] == f"{subfolder:02x}" and _is_plain_file(folder + name)
        ]
        return [int(name[:16], 16) for name in expected - names], others

    def subfolders(self) -> list[int]:
        """Those that may hold files of ours."""
        try:
            names = set(os.listdir(self.root))
        except OSError:
            return list(range(SUBFOLDERS))
        return [number for number in range(SUBFOLDERS) if f"{number:02x}" in names]

    def _read(
        self, file: StoredFile, buffer: bytearray | memoryview, offset: int, wait: bool
    ) -> None:
        file_id = file.file_id
        fd = self.open(file_id, wait=True) if wait else open_nowait(self.path(file_id))
        try:
            if file.length == BLOCK_BYTES and os.fstat(fd).st_size > BLOCK_BYTES:
                # The next block may count as verified, so the kernel must not read ahead into it.
                with suppress(AttributeError):
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            if not wait:
                read_nowait(fd, buffer, offset)
            elif os.preadv(fd, [buffer], offset) < len(buffer):
                raise DamagedBlockError
        finally:
            os.close(fd)

    def path(self, file_id: int) -> str:
        return self.root + relative_path(file_id)


def _is_plain_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)
