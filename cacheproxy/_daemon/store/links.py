"""Hard links to cached files, for programs that want a path. Every call blocks."""

import os
import re
import secrets
import stat
from contextlib import suppress

from cacheproxy._daemon.store.files import BlockFiles, DamagedBlockError
from cacheproxy._protocol.blockfile import seal_ns
from cacheproxy._protocol.urls import plain_suffix

_FOLDER = "links"
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]+(\..+)?")


class Links:
    def __init__(self) -> None:
        self._start = secrets.token_hex(8)
        self._count = 0

    def new_path(self, files: BlockFiles, url: str) -> str:
        """No path is used twice, so none can come to mean other bytes. This does not block."""
        self._count += 1
        return f"{files.root}{_FOLDER}/{self._start}-{self._count:x}{plain_suffix(url)}"

    def remove_stale(self, files: BlockFiles) -> None:
        """Those that an earlier start left."""
        with suppress(FileNotFoundError), os.scandir(files.root + _FOLDER) as entries:
            for entry in entries:
                if _NAME.fullmatch(entry.name) and not entry.name.startswith(self._start):
                    os.unlink(entry.path)


def make_link(files: BlockFiles, file_id: int, size: int, path: str) -> None:
    """Unless it is there. Raises ``DamagedBlockError`` if the file was written to."""
    source = files.path(file_id)
    found = os.stat(source)
    if not _is_intact(found, file_id, size):
        raise DamagedBlockError
    if found.st_mode & 0o222:
        os.chmod(source, stat.S_IMODE(found.st_mode) & ~0o222)
    with suppress(FileExistsError):
        try:
            os.link(source, path)
        except FileNotFoundError:
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), files.folder_mode)
            os.link(source, path)


def remove_link(file_id: int, size: int, path: str) -> bool:
    """False if the file was written to."""
    try:
        found = os.stat(path)
        os.unlink(path)
    except FileNotFoundError:
        return True
    return _is_intact(found, file_id, size)


def _is_intact(found: os.stat_result, file_id: int, size: int) -> bool:
    return (found.st_size, found.st_mtime_ns) == (size, seal_ns(file_id))
