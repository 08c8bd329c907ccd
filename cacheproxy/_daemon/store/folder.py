"""The cache folder: its layout, its lock and the disk under it. Every call blocks.

The format's version is part of the subfolders' names, where no damaged file can hide it.
"""

import errno
import fcntl
import os
import re
from pathlib import Path
from typing import NamedTuple

from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._protocol.blockfile import FORMAT
from cacheproxy._protocol.errors import StartupError

_LOCK_NAME = "cacheproxy.lock"
_VERSIONED_NAME = re.compile(r"(?:blocks|catalogue)-v([0-9]+)")


class RefusedFolderError(StartupError):
    """The disk is well, and the folder is not for this daemon."""


class DiskRoom(NamedTuple):
    total_bytes: int
    free_bytes: int
    unit_bytes: int
    # None where the file system has no fixed number.
    free_inodes: int | None
    # The same for folders that share their room.
    file_system: int = 0


class Folder:
    def __init__(self, path: Path, *, group_access: bool) -> None:
        self.path = path.absolute()
        self.blocks = self.path / f"blocks-v{FORMAT}"
        self.catalogue = self.path / f"catalogue-v{FORMAT}"
        self.folder_mode = 0o750 if group_access else 0o700
        self.file_mode = 0o640 if group_access else 0o600
        # Where its file system was mounted when it was last used. It is made on no other.
        self.mount: bytes | None = None
        self._lock_fd: int | None = None

    def block_files(self, disk: int) -> BlockFiles:
        return BlockFiles(self.blocks, self.folder_mode, self.file_mode, disk, self._make_blocks)

    def was_used(self) -> bool:
        return os.path.exists(self.path / _LOCK_NAME)

    def open(self) -> None:
        """Also to make again whatever was removed since."""
        try:
            self._make()
            self._lock()
            self._refuse_later_format()
            for path, mode in ((self.blocks, self.folder_mode), (self.catalogue, 0o700)):
                path.mkdir(mode, exist_ok=True)
                path.chmod(mode)
        except OSError as error:
            self.close()
            if error.errno == errno.ENODEV:
                raise StartupError(error.strerror) from None
            raise StartupError(
                f"cannot write to the cache folder {str(self.path)!r}: {error.strerror}. "
                "Give --cache-dir a folder that this user can write to"
            ) from None
        except StartupError:
            self.close()
            raise

    def close(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def is_intact(self) -> bool:
        return self._holds_lock() and self.blocks.exists() and self.catalogue.exists()

    def room(self) -> DiskRoom:
        disk = os.statvfs(self.path)
        return DiskRoom(
            total_bytes=disk.f_blocks * disk.f_frsize,
            free_bytes=disk.f_bavail * disk.f_frsize,
            unit_bytes=max(512, disk.f_frsize),
            free_inodes=disk.f_favail if disk.f_files else None,
            file_system=self.path.stat().st_dev,
        )

    def measure(self) -> tuple[DiskRoom, int]:
        """The room, and the bytes that the catalogue's main file and the subfolders take."""
        paths = [self.catalogue / "cache.db", *self.blocks.glob("??")]
        return self.room(), sum(path.stat().st_blocks * 512 for path in paths if path.exists())

    def device(self) -> str:
        """The device and file system, for people to read."""
        number = self.path.stat().st_dev
        wanted = f"{os.major(number)}:{os.minor(number)}"
        try:
            mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        except OSError:
            mounts = []
        for mount in mounts:
            if mount.split()[2] == wanted:
                file_system, source = mount.partition(" - ")[2].split(" ")[:2]
                return f"{source} ({file_system})"
        return f"device {wanted}"

    def _make(self) -> None:
        """Raises where a mount has gone, since the disk beneath it would fill instead."""
        mount = _mount_of(self.path)
        if self.mount is not None and self.mount != mount:
            raise OSError(
                errno.ENODEV,
                f"the disk of {str(self.path)!r} is no longer at {os.fsdecode(self.mount)!r}."
                " Mount it, or start once without this --cache-dir to have that forgotten",
            )
        self.path.mkdir(self.folder_mode, parents=True, exist_ok=True)
        self.mount = mount

    def _make_blocks(self) -> None:
        if not self.blocks.exists():
            self._make()
            self.blocks.mkdir(self.folder_mode, exist_ok=True)

    def _holds_lock(self) -> bool:
        """A lock on a file that has lost its name keeps nobody out."""
        try:
            named = os.stat(self.path / _LOCK_NAME)
        except FileNotFoundError:
            return False
        return self._lock_fd is not None and os.path.samestat(named, os.fstat(self._lock_fd))

    def _lock(self) -> None:
        if self._holds_lock():
            return
        self.close()
        self._lock_fd = os.open(self.path / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedFolderError(
                f"another cacheproxy is using the cache folder {str(self.path)!r}. "
                "Use that daemon, stop it, or give this one another --cache-dir"
            ) from None

    def _refuse_later_format(self) -> None:
        for name in os.listdir(self.path):
            if (match := _VERSIONED_NAME.fullmatch(name)) and int(match[1]) > FORMAT:
                raise RefusedFolderError(
                    f"the cache folder {str(self.path)!r} has format {match[1]}, and this release "
                    f"reads format {FORMAT}. Upgrade cacheproxy, or give another --cache-dir"
                )


def _mount_of(path: Path) -> bytes:
    """The top of the file system that the path is on, or would be made on."""
    real = Path(os.path.realpath(path))
    return bytes(next(it for it in (real, *real.parents) if os.path.ismount(it)))
