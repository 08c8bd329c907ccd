"""Opening and reading a file only if the kernel can do so from memory.

A hop to a thread costs more than a read from the page cache, so the loop tries these first.
Both raise ``BlockingIOError`` where they would wait for the disk, or cannot tell.
"""

import ctypes
import errno
import os
import struct
import sys

from cacheproxy._daemon.store.page_cache import is_resident

_OPENAT2 = ctypes.c_long(437)  # the same on every architecture
_AT_FDCWD = ctypes.c_long(-100)
_RESOLVE_CACHED = 0x20
_RWF_NOWAIT: int | None = getattr(os, "RWF_NOWAIT", None)

# An access time would turn a file's first read into a write.
READ_FLAGS = os.O_RDONLY | os.O_CLOEXEC | getattr(os, "O_NOATIME", 0)
_AS_A_PATH = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
_HOW = struct.pack("QQQ", READ_FLAGS, 0, _RESOLVE_CACHED)
_HOW_BYTES = ctypes.c_size_t(len(_HOW))
_syscall = ctypes.CDLL(None, use_errno=True).syscall


def _has_openat2() -> bool:
    """It came with Linux 5.12, and some sandboxes refuse it."""
    if sys.platform != "linux":
        return False
    how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_CACHED)
    fd = _syscall(_OPENAT2, _AT_FDCWD, b"/", how, _HOW_BYTES)
    if fd >= 0:
        os.close(fd)
    return bool(fd >= 0)


_HAS_OPENAT2 = _has_openat2()


def open_nowait(path: str) -> int:
    if not _HAS_OPENAT2:
        return os.open(path, READ_FLAGS)
    fd: int = _syscall(_OPENAT2, _AT_FDCWD, path.encode(*_AS_A_PATH), _HOW, _HOW_BYTES)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), path)
    return fd


def read_nowait(fd: int, buffer: bytearray | memoryview, offset: int) -> None:
    """Fill ``buffer`` whole. A short file looks like one that is partly in memory."""
    length, buffers = len(buffer), [buffer]
    if not length:
        return
    try:
        count = os.preadv(fd, buffers, offset, _RWF_NOWAIT) if _RWF_NOWAIT else None
    except (OSError, NotImplementedError) as error:
        if getattr(error, "errno", errno.EOPNOTSUPP) != errno.EOPNOTSUPP:
            raise
        count = None
    # Some file systems, tmpfs among them, refuse the flag.
    if count is None and is_resident(fd, offset, length):
        count = os.preadv(fd, buffers, offset)
    if count != length:
        raise BlockingIOError
