"""Reads the daemon's block files in place, and gives nothing that it cannot be sure of.

A file that the daemon calls verified was checksummed lately. That holds while its time of change
is the same and all its pages are in memory. Any other file is checksummed here. What comes from
the disk may have decayed there, and may never come. So the disk is read only under a grant that
has ended the file's verification for every reader, and only on a thread that can be given up.
"""

import ctypes
import errno
import io
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, TypeAlias
from urllib.parse import unquote_to_bytes
from zlib import crc32

from cacheproxy._protocol.blockfile import ON_DISK, VERIFIED, relative_path, seal_ns
from cacheproxy._protocol.page_cache import is_resident, opener

# As a grant has it: id, start in the object, length, folder, offset in the file, CRC32, state.
File: TypeAlias = list[int]

_FROM_MEMORY: int = getattr(os, "RWF_NOWAIT", 0)
_NO_ACCESS_TIME: int = getattr(os, "O_NOATIME", 0)
_LOAD_FILES = 64
# For blocks of large objects. Small files gain from their hints, and lose by sharing the GIL.
_LOAD_THREADS = 4
_PIECE_BYTES = 256 * 2**10
_LOAD_BYTES = 32 * 2**20
# Linux cuts a longer hint short.
_HINT_BYTES = 128 * 2**10
_DISK_PATIENCE_S = 5.0


def _allocator() -> Callable[[None, int], bytes]:
    """Bytes whose content is undefined. To zero them would add a sixth to a read's time."""
    if not hasattr(ctypes, "pythonapi"):
        return lambda _, count: bytes(count)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)
    return prototype(("PyBytes_FromStringAndSize", ctypes.pythonapi))


_allocate = _allocator()


def blank(count: int) -> io.BytesIO:
    """To be filled whole. Unlike a bytearray, it gives its memory away as bytes without a copy."""
    return io.BytesIO(_allocate(None, count))


class BlockReader:
    """For the files of one grant. Threads may share it, unless it loads."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.folders = [
            unquote_to_bytes(uri.removeprefix("file://")) + b"/" for uri in fields["folders"]
        ]
        self._owner = fields["owner"]
        # Only the owner sees the page cache, and may spare a file the write of its access time.
        self._is_owner = self._owner == os.geteuid()
        self._open_flags = os.O_RDONLY | os.O_NONBLOCK | (_NO_ACCESS_TIME if self._is_owner else 0)
        self._open = opener(self._open_flags)
        self._read_flags = _FROM_MEMORY
        self._loaded: dict[tuple[int, int], bytes] = {}
        # Each by its id and start: those that passed a checksum, and the changed or damaged.
        self.checked: list[tuple[int, int]] = []
        self.unsound: list[tuple[int, int]] = []
        self.has_read = False

    def read(self, file: File, skip: int, count: int) -> bytes | None:
        """None if the file is gone, foreign or unsound. Raises ``BlockingIOError`` if on disk."""
        if (
            self._loaded
            and count == file[2]
            and (body := self._loaded.pop((file[0], file[1]), b""))
        ):
            # Its removal is how a write through the daemon shows.
            return body if self._is_there(file) else None
        buffer = blank(count)
        return buffer.getvalue() if self.fill(buffer.getbuffer(), file, skip) else None

    def fill(self, view: memoryview, file: File, skip: int) -> bool:
        """The same into ``view``, whose content is undefined after a failure."""
        file_id, _, length, folder, offset, checksum, state = file
        if state == ON_DISK:
            return self._leave_to_disk(folder)
        if state != VERIFIED and len(view) < length:
            whole = blank(length).getbuffer()
            if is_read := self.fill(whole, file, 0):
                view[:] = whole[skip : skip + len(view)]
            return is_read
        try:
            fd = self._open(self.folders[folder] + relative_path(file_id).encode())
            try:
                # All of it, or the kernel might read the missing pages ahead, unchecked.
                is_in_memory = not (self._is_owner and length) or is_resident(fd, offset, length)
                count = (
                    os.preadv(fd, (view,), offset + skip, self._read_flags) if is_in_memory else 0
                )
                # After the read: a writer stamps the file before it changes a byte.
                status = os.fstat(fd)
            finally:
                os.close(fd)
        except BlockingIOError:
            return self._leave_to_disk(folder)
        except (OSError, NotImplementedError) as error:
            if self._read_flags and getattr(error, "errno", errno.EOPNOTSUPP) == errno.EOPNOTSUPP:
                # This file system cannot refuse to wait.
                self._read_flags = 0
                return self.fill(view, file, skip)
            return False
        is_sound = self._is_sealed(status, file)
        if is_sound and count < len(view):
            raise BlockingIOError
        if not is_sound or state != VERIFIED:
            is_sound = self._note_check(file, is_sound and crc32(view) == checksum)
        self.has_read |= is_sound
        return is_sound

    def load(self, files: Iterable[File]) -> None:
        """Have the disk read the first few together. Raises ``TimeoutError`` if it hangs."""
        some, room_bytes = [], _LOAD_BYTES
        for file in files:
            some.append(file)
            if (room_bytes := room_bytes - file[2]) <= 0 or len(some) == _LOAD_FILES:
                break
        results: list[tuple[File, bytes | None]] = []
        count = min(len(some), _LOAD_THREADS) if some[0][2] > _PIECE_BYTES else 1
        loaders = []
        # No thread starts once Python is exiting.
        with suppress(RuntimeError):
            for share in (some[first::count] for first in range(count)):
                loader = threading.Thread(target=self._read_all, args=(share, results), daemon=True)
                loader.start()
                loaders.append(loader)
        for loader in loaders:
            while loader.is_alive():
                done = len(results)
                loader.join(_DISK_PATIENCE_S)
                if loader.is_alive() and len(results) == done:
                    raise TimeoutError
        self._loaded = {}
        for file, body in results:
            if self._note_check(file, body is not None) and body:
                self._loaded[file[0], file[1]] = body

    def _leave_to_disk(self, folder: int) -> bool:
        """To an open from memory, a folder that is absent or forbidden looks the same."""
        if self.has_read or os.access(self.folders[folder], os.X_OK):
            raise BlockingIOError
        return False

    def _read_all(self, files: list[File], results: list[tuple[File, bytes | None]]) -> None:
        """It changes nothing but ``results``, since it may outlive the call that started it."""
        with ExitStack() as stack:
            opened = []
            for file in files:
                with suppress(OSError):
                    fd = os.open(self._path(file), self._open_flags)
                    stack.callback(os.close, fd)
                    opened.append((fd, file))
                    _hint(fd, file[4], file[2])
            for fd, file in opened:
                try:
                    results.append((file, self._body(fd, file)))
                except OSError:
                    results.append((file, None))

    def _body(self, fd: int, file: File) -> bytes | None:
        """None if it is unsound. A long one is left to the page cache, and this is empty."""
        _, _, length, _, offset, checksum, _ = file
        piece, crc, count = b"", 0, 0
        for at in range(0, length, _PIECE_BYTES):
            piece = os.pread(fd, min(_PIECE_BYTES, length - at), offset + at)
            crc, count = crc32(piece, crc), count + len(piece)
        if (count, crc) != (length, checksum) or not self._is_sealed(os.fstat(fd), file):
            return None
        return piece if len(piece) == length else b""

    def _note_check(self, file: File, is_sound: bool) -> bool:
        (self.checked if is_sound else self.unsound).append((file[0], file[1]))
        if is_sound:
            file[6] = VERIFIED
        return is_sound

    def _is_sealed(self, status: os.stat_result, file: File) -> bool:
        return (
            status.st_mtime_ns == seal_ns(file[0])
            and status.st_size >= file[4] + file[2]
            and status.st_uid == self._owner
        )

    def _is_there(self, file: File) -> bool:
        try:
            os.close(self._open(self._path(file)))
        except OSError:
            return False
        self.has_read = True
        return True

    def _path(self, file: File) -> bytes:
        return self.folders[file[3]] + relative_path(file[0]).encode()


def _hint(fd: int, offset: int, length: int) -> None:
    if not hasattr(os, "posix_fadvise"):
        return
    if length > _PIECE_BYTES and os.fstat(fd).st_size == length:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        return
    # These bytes and no others, since another block may follow them in the file.
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    for at in range(0, length, _HINT_BYTES):
        os.posix_fadvise(fd, offset + at, min(_HINT_BYTES, length - at), os.POSIX_FADV_WILLNEED)
