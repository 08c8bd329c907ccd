"""A cache folder seen from outside, and a disk that fails on request."""

import errno
import os
import sqlite3
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.harness.damage import block_files
from cacheproxy._daemon.store import files, nowait
from cacheproxy._protocol.page_cache import is_resident
from tests.support.daemons import PATIENCE_S, eventually

WRITES = ("create", "write")
READS = ("open", "preadv")
EVERYTHING = (*WRITES, *READS, "unlink")


def du_bytes(cache_dir: Path) -> int:
    """Names come before sizes, so no file counts beside the one that has replaced it."""
    total = 0
    for path in list(cache_dir.rglob("*")):
        with suppress(FileNotFoundError):
            total += path.lstat().st_blocks * 512
    return total


def sqlite_error(code: int) -> sqlite3.Error:
    kind = sqlite3.DatabaseError if code == sqlite3.SQLITE_CORRUPT else sqlite3.OperationalError
    error = kind(f"result code {code}")
    error.sqlite_errorcode = code
    return error


class FaultyDisk:
    """Stands between the block files and the system calls that they make."""

    def __init__(self, monkeypatch) -> None:
        self.fired = 0
        self.held = threading.Event()
        self._lock = threading.Lock()
        self._failing: tuple[str, ...] = ()
        self._slow: tuple[str, ...] = ()
        self._healed = threading.Event()
        monkeypatch.setattr(files, "os", _Calls(self))
        monkeypatch.setattr(files, "open_nowait", self._from_memory("open", nowait.open_nowait))
        monkeypatch.setattr(files, "read_nowait", self._from_memory("preadv", nowait.read_nowait))

    def fail(self, calls, code=errno.EIO, *, nth=1, times=None) -> None:
        """Of these calls, fail ``times`` from the ``nth`` on. None is without end."""
        with self._lock:
            self._failing, self._code = calls, code
            self._to_pass, self._times, self.fired = nth - 1, times, 0

    def hold(self, calls) -> None:
        """Make these calls wait until ``heal``, as on a disk with nothing in the page cache."""
        self._healed.clear()
        self._slow = calls

    def heal(self) -> None:
        self._failing = self._slow = ()
        self._healed.set()

    def before(self, call: str) -> None:
        if call in self._slow:
            self.held.set()
            self._healed.wait(2 * PATIENCE_S)
        with self._lock:
            if call not in self._failing or self.fired == self._times:
                return
            if self._to_pass:
                self._to_pass -= 1
                return
            self.fired += 1
        raise OSError(self._code, os.strerror(self._code))

    def _from_memory(self, call, function):
        def attempt(*arguments):
            if call in self._slow:
                raise BlockingIOError
            self.before(call)
            return function(*arguments)

        return attempt


class _Calls:
    """The ``os`` module, with the disk's faults."""

    def __init__(self, disk: FaultyDisk) -> None:
        self._disk = disk

    def open(self, path, flags, *arguments, **options):
        self._disk.before("create" if flags & os.O_CREAT else "open")
        return os.open(path, flags, *arguments, **options)

    def __getattr__(self, name):
        function = getattr(os, name)
        if name not in EVERYTHING:
            return function

        def call(*arguments, **options):
            self._disk.before(name)
            return function(*arguments, **options)

        return call


def drop_pages(daemon, fd, position):
    """Have a file leave the page cache, at least at ``position``."""
    if "tmpfs" in daemon.status()["cache"]["device"]:
        pytest.skip("this file system keeps its files in memory")
    os.fsync(fd)
    # A page that is being read, or lies in a socket's buffer, stays for the moment.
    eventually(
        lambda: (
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED) or not is_resident(fd, position, 1)
        )
    )


def drop_all_pages(daemon):
    for path in block_files(daemon.cache_dir):
        with path.open("rb") as file:
            drop_pages(daemon, file.fileno(), 0)
