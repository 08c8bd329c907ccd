"""From a bucket to a local folder.

A bucket has no append: a log that grows is replaced by a longer object. Only its tail is fetched,
and that is added in place, because TensorBoard keeps its files open and would not see a new one.
"""

import io
import json
import os
import shutil
from contextlib import suppress
from typing import BinaryIO, TypeAlias

from cacheproxy._client.client import Client
from cacheproxy._client.listing import by_name, glob_matches
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._mirror.checksums import Checksum, usable_checksum
from cacheproxy._mirror.folder import OWN_PREFIX, LocalFolder, check_name
from cacheproxy._mirror.passes import Change, Report, copy_each
from cacheproxy._mirror.remote import folder_url, objects_under
from cacheproxy._protocol.errors import InvalidRequestError, NotFoundError, ObjectChangedError
from cacheproxy._protocol.urls import shown

OVERLAP_BYTES = 64 * 2**10

_PIECE_BYTES = 16 * 2**20
_ATTEMPTS = 3
_RECORD_NAME = f"{OWN_PREFIX}.json"

# The object's ETag, and the local file's size and time of change, when the two were last alike.
_Stamp: TypeAlias = list[str | int]


class Pull:
    def __init__(self, client: Client, url: str, folder: LocalFolder) -> None:
        self._client = client
        self._url = url
        self._prefix = folder_url(url)
        self._folder = folder
        self._stamps = self._load_stamps()
        self._saved_stamps = dict(self._stamps)

    def run(self) -> Report:
        listed, refused = {}, []
        if matches := glob_matches(self._client, self._url):
            found = by_name(matches, matches.glob_folder)
        else:
            found = objects_under(self._client, self._prefix)
        for name, info in found.items():
            try:
                check_name(name)
                listed[name] = info
            except InvalidRequestError as error:
                refused.append(f"{shown(name)} was not copied: {error}")
        self._stamps = {name: it for name, it in self._stamps.items() if name in listed}
        try:
            report = copy_each(
                [name for name, info in listed.items() if not self._is_current(name, info)],
                lambda name: self._copy(name, listed[name]),
            )
        finally:
            self._save_stamps()
        report.files = len(listed) + len(refused)
        report.problems += refused
        if matches and matches.shortfall:
            report.problems.append(matches.shortfall)
        return report

    def _is_current(self, name: str, info: ObjectInfo) -> bool:
        # What is in the way is reported by the copy.
        with suppress(OSError, InvalidRequestError):
            return name in self._stamps and self._stamps[name] == self._stamp(name, info)
        return False

    def _stamp(self, name: str, info: ObjectInfo) -> _Stamp:
        found = self._folder.stat(name)
        return [info.etag, found.st_size, found.st_mtime_ns] if found else []

    def _copy(self, name: str, info: ObjectInfo) -> Change | None:
        for _ in range(_ATTEMPTS):
            try:
                with suppress(ObjectChangedError):
                    change = self._extend(name, info) or self._replace(name, info)
                    self._stamps[name] = self._stamp(name, info)
                    return change if change.bytes or change.action == "downloaded" else None
                info = self._client.stat(info.url, fresh=True)
            except NotFoundError:
                return None  # Deleted since the listing, as old checkpoints are.
        raise ObjectChangedError("it is replaced faster than it can be read: try again")

    def _extend(self, name: str, info: ObjectInfo) -> Change | None:
        """Add what the local file lacks. None unless it is the start of the object."""
        local = self._folder.open(name)
        if local is None:
            return None
        with local, self._folder.scratch() as (tail, _):
            have = local.seek(0, os.SEEK_END)
            if have > info.size:
                return None
            checksum = self._checksum(info)
            # An overlap says too little of a file that changed without growing.
            if checksum is None and (have == info.size or not self._overlaps(local, have, info)):
                return None
            self._fetch(info, have, tail)
            if checksum is None:
                self._require_unchanged(info)
            elif not checksum.matches(local, tail):
                return None
            local.seek(have)
            tail.seek(0)
            shutil.copyfileobj(tail, local)
        return Change(name, "appended", info.size - have)

    def _replace(self, name: str, info: ObjectInfo) -> Change:
        with self._folder.scratch() as (file, scratch_name):
            if info.size <= _PIECE_BYTES:
                # One read is one version. If it is newer than listed, the next pass finds that.
                file.write(self._client.read(info.url))
            else:
                checksum = self._checksum(info)
                self._fetch(info, 0, file)
                if checksum is None:
                    self._require_unchanged(info)
                elif not checksum.matches(file):
                    raise ObjectChangedError
            size = file.seek(0, io.SEEK_END)
            file.flush()
            self._folder.publish(scratch_name, name)
        return Change(name, "downloaded", size)

    def _fetch(self, info: ObjectInfo, start: int, file: BinaryIO) -> None:
        """The pieces are not pinned to a version, so that a log may grow meanwhile.

        The caller checks that they add up to this one.
        """
        for at in range(start, info.size, _PIECE_BYTES):
            file.write(self._client.read(info.url, at, min(at + _PIECE_BYTES, info.size)))

    def _overlaps(self, local: BinaryIO, have: int, info: ObjectInfo) -> bool:
        start = local.seek(max(0, have - OVERLAP_BYTES))
        return local.read(have - start) == self._client.read(info.url, start, have)

    def _checksum(self, info: ObjectInfo) -> Checksum | None:
        offered = self._client.checksums(info.url)
        self._require_unchanged(info)
        return usable_checksum(offered)

    def _require_unchanged(self, info: ObjectInfo) -> None:
        """The daemon answers from what it last saw, which is at least as new as what it served."""
        if self._client.stat(info.url).etag != info.etag:
            raise ObjectChangedError

    def _load_stamps(self) -> dict[str, _Stamp]:
        """The record only saves work, so one that cannot be used counts as empty."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            if file := self._folder.open(_RECORD_NAME):
                with file:
                    return dict(json.load(file)[self._prefix])
        return {}

    def _save_stamps(self) -> None:
        if self._stamps != self._saved_stamps:
            with self._folder.scratch() as (file, scratch_name):
                file.write(json.dumps({self._prefix: self._stamps}).encode())
                file.flush()
                self._folder.publish(scratch_name, _RECORD_NAME)
            self._saved_stamps = dict(self._stamps)
