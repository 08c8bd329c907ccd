"""What the kernel has of a file in memory, found out without waiting for the disk.

A read with ``RWF_NOWAIT`` cannot tell: it has the disk fetch what is missing, so the next one
succeeds, and on a quick disk even this one may. Linux tells only a file's owner: to other users
``mincore`` shows every page as present.
"""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Callable
from functools import cache, partial

_CACHESTAT = ctypes.c_long(451)  # the same on every architecture, since Linux 6.5
_RANGE = struct.Struct("QQ")
_Counts = ctypes.c_uint64 * 5  # The first is of the cached pages.
_OPENAT2 = ctypes.c_long(437)
_AT_FDCWD = ctypes.c_long(-100)
_RESOLVE_CACHED = 0x20
_HOW = struct.Struct("QQQ")
_HOW_BYTES = ctypes.c_size_t(_HOW.size)
_MAP_FAILED = ctypes.c_void_p(-1).value
# Only the lowest bit of mincore's byte for a page is defined.
_LOWEST_BIT = bytes(byte & 1 for byte in range(256))

# Unlike CDLL it keeps the GIL, which costs more to win back than these calls take.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@cache
def opener(flags: int) -> Callable[[bytes], int]:
    """An ``os.open`` that raises ``BlockingIOError`` rather than look a path up on the disk."""
    how = _HOW.pack(flags | os.O_CLOEXEC, 0, _RESOLVE_CACHED)

    def open_cached(path: bytes) -> int:
        fd: int = _libc.syscall(_OPENAT2, _AT_FDCWD, path, how, _HOW_BYTES)
        if fd < 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code), os.fsdecode(path))
        return fd

    return open_cached if _has_openat2() else partial(os.open, flags=flags)


def is_resident(fd: int, offset: int, length: int) -> bool:
    """False also where the system cannot tell."""
    start = offset - offset % mmap.PAGESIZE
    length += offset - start
    pages = -(-length // mmap.PAGESIZE)
    # The first is quicker, but sees no pages through a stacked file system such as overlayfs.
    return _by_cachestat(fd, start, length) == pages or _by_mincore(fd, start, pages) == pages


def _has_openat2() -> bool:
    """It came with Linux 5.12, and some sandboxes refuse it."""
    if sys.platform != "linux":
        return False
    how = _HOW.pack(os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_CACHED)
    fd = _libc.syscall(_OPENAT2, _AT_FDCWD, b"/", how, _HOW_BYTES)
    if fd >= 0:
        os.close(fd)
    return bool(fd >= 0)


def _by_cachestat(fd: int, start: int, length: int) -> int:
    counts = _Counts()
    if sys.platform == "linux":
        _libc.syscall(_CACHESTAT, fd, _RANGE.pack(start, length), counts, 0)
    return int(counts[0])


def _by_mincore(fd: int, start: int, pages: int) -> int:
    length, flags = pages * mmap.PAGESIZE, ctypes.create_string_buffer(pages)
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, start)
    if address == _MAP_FAILED:
        return 0
    has_failed = _libc.mincore(address, length, flags)
    _libc.munmap(address, length)
    return 0 if has_failed else flags.raw.translate(_LOWEST_BIT).count(1)
