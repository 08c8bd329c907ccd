"""From a local folder to a bucket. A bucket has no append, so a changed file goes up whole."""

import base64
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, TypeAlias

from cacheproxy._client.client import Client
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._mirror.checksums import Checksum, usable_checksum
from cacheproxy._mirror.folder import OWN_PREFIX
from cacheproxy._mirror.passes import Change, Report, copy_each
from cacheproxy._mirror.remote import folder_url, objects_under
from cacheproxy._protocol.errors import NotFoundError, ObjectChangedError
from cacheproxy._protocol.urls import shown

_PIECE_BYTES = 2**20
_MD5_ETAG = re.compile(r'"([0-9a-f]{32})"')

# A file's inode, size and time of change.
_Stamp: TypeAlias = tuple[int, int, int]


def check_writable(client: Client, url: str) -> None:
    """Fail now, and not when the first log is written, if the daemon would refuse it."""
    client.check_write(f"{folder_url(url)}log")


class Push:
    def __init__(self, client: Client, folder: str, url: str) -> None:
        self._client = client
        self._folder = folder
        self._prefix = folder_url(url)
        self._sent: dict[str, _Stamp] = {}
        # What the bucket held at the start, less what was compared since.
        self._found: dict[str, ObjectInfo] | None = None

    def run(self) -> Report:
        if self._found is None:
            self._found = objects_under(self._client, self._prefix)
        unreadable: list[str] = []
        stamps = dict(self._walk(unreadable))
        self._sent = {name: it for name, it in self._sent.items() if stamps.get(name) == it}
        report = copy_each(stamps.keys() - self._sent.keys(), self._copy)
        report.files = len(stamps)
        report.problems += unreadable
        return report

    def _walk(self, unreadable: list[str]) -> Iterator[tuple[str, _Stamp]]:
        """The plain files. Links are left out, since they may lead to anything."""

        def note(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                unreadable.append(f"{shown(error.filename)} was not copied: {error.strerror}")

        for parent, _, names in os.walk(self._folder, onerror=note):
            for name in names:
                path = os.path.join(parent, name)
                try:
                    found = os.lstat(path)
                except OSError as error:
                    note(error)
                    continue
                if stat.S_ISREG(found.st_mode) and not name.startswith(OWN_PREFIX):
                    yield os.path.relpath(path, self._folder), _stamp(found)

    def _copy(self, name: str) -> Change | None:
        try:
            descriptor = os.open(os.path.join(self._folder, name), os.O_RDONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return None
        with open(descriptor, "rb") as file:
            before = os.fstat(descriptor)
            is_there = self._is_there(name, file, before.st_size)
            if not is_there:
                self._upload(file, before, self._prefix + name)
        self._sent[name] = _stamp(before)
        return None if is_there else Change(name, "uploaded", before.st_size)

    def _is_there(self, name: str, file: BinaryIO, size: int) -> bool:
        info = self._found.pop(name, None) if self._found else None
        if info is None or info.size != size:
            return False
        # Not every such ETag is an MD5, but one that matches is.
        md5 = _MD5_ETAG.fullmatch(info.etag)
        if md5 and Checksum("md5", base64.b64encode(bytes.fromhex(md5[1])).decode()).matches(file):
            return True
        with suppress(NotFoundError):
            checksum = usable_checksum(self._client.checksums(info.url))
            return checksum is not None and checksum.matches(file)
        return False

    def _upload(self, file: BinaryIO, before: os.stat_result, url: str) -> None:
        """Send the bytes that the file had when it was opened. It may grow meanwhile."""
        file.seek(0)
        with self._client.open(url, "wb") as target:
            target.expect_size(before.st_size)
            left = before.st_size
            while left and (piece := file.read(min(left, _PIECE_BYTES))):
                target.write(piece)
                left -= len(piece)
            after = os.fstat(file.fileno())
            if left or (after.st_size <= before.st_size and _stamp(after) != _stamp(before)):
                raise ObjectChangedError("it was rewritten while it was being read: try again")


def _stamp(found: os.stat_result) -> _Stamp:
    return found.st_ino, found.st_size, found.st_mtime_ns
