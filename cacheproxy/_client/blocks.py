"""Reads the daemon's block files in place, and gives nothing that it cannot be sure of.

The daemon has checksummed each file, and has just seen it whole in the page cache. Its time of
change shows that nothing has written to it since, and only the page cache is read: what has to
come from the disk again may have decayed there, or may never come, so that is left to the daemon's
checksum and deadline.
"""

import errno
import io
import os
from typing import Any, Self
from urllib.parse import unquote_to_bytes

from cacheproxy._protocol.blockfile import relative_path, seal_ns

_FROM_MEMORY: int = getattr(os, "RWF_NOWAIT", 0)
_NO_ACCESS_TIME: int = getattr(os, "O_NOATIME", 0)


class BlockReader:
    """For one thread."""

    def __init__(self, folder: str, owner: int) -> None:
        self.folder = f"{folder}/"
        self._owner = owner
        # Only the owner may spare a file the write of its access time.
        own = owner == os.geteuid()
        self._open_flags = os.O_RDONLY | os.O_NONBLOCK | (_NO_ACCESS_TIME if own else 0)
        self._read_flags = _FROM_MEMORY
        # A file was within reach, and only not in memory.
        self.has_met_the_disk = False

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        """For the files that an answer of the daemon names."""
        path = unquote_to_bytes(fields["folder"].removeprefix("file://"))
        return cls(os.fsdecode(path), fields["owner"])

    def read(self, file_id: int, length: int) -> bytes | None:
        """The object, or None if its file is gone, foreign, changed or not in memory."""
        # Unlike a bytearray, this gives its memory away as bytes without a copy.
        body = io.BytesIO(bytes(length))
        is_read = self.read_part(body.getbuffer(), 0, file_id, length)
        return body.getvalue() if is_read else None

    def read_part(self, view: memoryview, offset: int, file_id: int, length: int) -> bool:
        """Fill ``view`` from ``offset`` in a block. After False, its content is undefined."""
        flags = self._read_flags
        try:
            fd = os.open(self.folder + relative_path(file_id), self._open_flags)
            try:
                count = os.preadv(fd, (view,), offset, flags)
                # After the read: a writer stamps the file before it changes a byte.
                status = os.fstat(fd)
            finally:
                os.close(fd)
        except BlockingIOError:
            self.has_met_the_disk = True
            return False
        except (OSError, NotImplementedError) as error:
            if flags and getattr(error, "errno", errno.EOPNOTSUPP) == errno.EOPNOTSUPP:
                # This file system cannot tell what is in memory.
                self._read_flags = 0
                return self.read_part(view, offset, file_id, length)
            return False
        if count < len(view):
            self.has_met_the_disk |= count < status.st_size
            return False
        return (
            status.st_size == length
            and status.st_mtime_ns == seal_ns(file_id)
            and status.st_uid == self._owner
        )
