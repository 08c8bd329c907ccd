"""Opening and reading a file only if the kernel can do so from memory.

A hop to a thread costs more than a read from the page cache, so the loop tries these first.
Both raise ``BlockingIOError`` where they would wait for the disk, or cannot tell.
"""

import errno
import os
import sys

from cacheproxy._protocol.page_cache import is_resident, opener

_RWF_NOWAIT: int | None = getattr(os, "RWF_NOWAIT", None)

# An access time would turn a file's first read into a write.
READ_FLAGS = os.O_RDONLY | os.O_CLOEXEC | getattr(os, "O_NOATIME", 0)
_AS_A_PATH = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
_open_cached = opener(READ_FLAGS)


def open_nowait(path: str) -> int:
    return _open_cached(path.encode(*_AS_A_PATH))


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
