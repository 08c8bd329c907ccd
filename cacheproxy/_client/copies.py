"""Read-only local copies, for a bare path where the daemon's own file cannot be shared.

A process keeps them in a temporary folder that it holds locked. A loader's worker ends with no
clean-up, so each process also removes the folders that nobody holds.
"""

import atexit
import fcntl
import glob
import logging
import os
import secrets
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from cacheproxy._client.client import Client
from cacheproxy._client.files import ObjectFile
from cacheproxy._client.transfer import COPY_BYTES
from cacheproxy._protocol.limits import BARE_PATH_S, RECENT_PATHS
from cacheproxy._protocol.urls import plain_suffix, shown

log = logging.getLogger("cacheproxy")

# A copy stays this long after it was last asked for, and then while the rest is within the limits.
VALID_S = BARE_PATH_S
_MOST_COPIES = RECENT_PATHS
_MOST_BYTES = 2**30
_HELD = "cacheproxy-copies-"


class _Copy(NamedTuple):
    path: str
    size: int
    # Any write moves it, even root's.
    mtime_ns: int
    asked_at: float = 0.0

    def is_intact(self) -> bool:
        with suppress(FileNotFoundError):
            found = os.stat(self.path)
            return (found.st_size, found.st_mtime_ns) == (self.size, self.mtime_ns)
        return False


class _Copies:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked child has copies of its own. Its parent's lock lasts while the parent does."""
        self._let_go()
        self._lock = threading.Lock()
        # By daemon, URL and ETag, the least recent first.
        self._copies: dict[tuple[str, str, str], _Copy] = {}
        self._bytes = 0
        self._folder = ""

    def path_of(self, file: ObjectFile, daemon: str) -> str:
        # With no ETag, no two reads are known to be of one version.
        key = daemon, file.info.url, file.info.etag or secrets.token_hex(8)
        with self._lock:
            if (path := self._renew(key)) is not None:
                return path
            # Before the copying, which may take longer than an earlier path is valid.
            self._trim()
            folder = self._own_folder()
        copy = _write(file, folder)
        with self._lock:
            if (path := self._renew(key)) is not None:
                os.unlink(copy.path)  # Another thread was first.
                return path
            self._copies[key] = copy._replace(asked_at=time.monotonic())
            self._bytes += copy.size
        return copy.path

    def remove_all(self) -> None:
        with self._lock:
            for key in list(self._copies):
                self._remove(key)
            self._let_go()
        _remove_unheld_folders()

    def _let_go(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _renew(self, key: tuple[str, str, str]) -> str | None:
        if (copy := self._copies.get(key)) is None:
            return None
        if not copy.is_intact():
            self._remove(key)
            return None
        self._copies[key] = self._copies.pop(key)._replace(asked_at=time.monotonic())
        return copy.path

    def _trim(self) -> None:
        while len(self._copies) > _MOST_COPIES or self._bytes > _MOST_BYTES:
            key, oldest = next(iter(self._copies.items()))
            if time.monotonic() - oldest.asked_at < VALID_S:
                return
            self._remove(key)

    def _remove(self, key: tuple[str, str, str]) -> None:
        copy = self._copies.pop(key)
        self._bytes -= copy.size
        with suppress(FileNotFoundError):
            was_intact = copy.is_intact()
            os.unlink(copy.path)
            if not was_intact:
                log.warning(
                    "a write to the read-only file of %s is lost: write with path.open('wb')",
                    shown(key[1]),
                )

    def _own_folder(self) -> str:
        if self._descriptor is None or not os.path.isdir(self._folder):
            self._let_go()
            _remove_unheld_folders()
            # It gets its name only once it is locked.
            new = tempfile.mkdtemp(prefix="cacheproxy-new-")
            self._descriptor = os.open(new, os.O_RDONLY)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._folder = os.path.join(os.path.dirname(new), _HELD + secrets.token_hex(8))
            os.rename(new, self._folder)
        return self._folder


_copies = _Copies()
os.register_at_fork(after_in_child=_copies.start_afresh)


def read_only_file(client: Client, url: str) -> str:
    """The path of a file that holds the object's present version, with the key's suffix."""
    remove_at_exit()
    with client.open(url) as file:
        return _copies.path_of(file, client.url)


@cache
def remove_at_exit() -> None:
    """Also for a process that makes no copies, since its workers may."""
    atexit.register(_copies.remove_all)


def _write(file: ObjectFile, folder: str) -> _Copy:
    descriptor, path = tempfile.mkstemp(plain_suffix(file.info.url), "", folder)
    try:
        with open(descriptor, "wb") as target:
            shutil.copyfileobj(file, target, COPY_BYTES)
        os.chmod(path, 0o400)
        os.utime(path, (time.time(), min(file.info.modified_at or 0, time.time() - 2)))
        return _Copy(path, file.info.size, os.stat(path).st_mtime_ns)
    except BaseException:
        os.unlink(path)
        raise


def _remove_unheld_folders() -> None:
    for folder in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_HELD}*")):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_uid == os.geteuid():
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
