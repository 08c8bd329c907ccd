"""What format 1 stored, as far as its migration needs it. Every call blocks.

A row for each object named its blocks. A block's file had a header before its bytes.
"""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import google_crc32c
from msgspec import DecodeError, Struct, msgpack

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.store.database import Database
from cacheproxy._protocol.blockfile import relative_path

# Magic and format, file id, CRC32 of the URL, length and CRC32C of the bytes.
_HEADER = struct.Struct("<8sQIIQ")
_FILE_NAME = re.compile(r"[0-9a-f]{16}\.blk")
_TAG_CHARS = 16
_JOURNAL_BYTES = 2**18


class _Row(Struct, array_like=True):
    packed_info: bytes
    checked_at: float
    files: list[tuple[int, int]]
    crcs: list[tuple[int, str, int]] = []


class OldObject(Struct):
    tag: str
    url: str
    info: ObjectInfo
    checked_at: float
    # The index and file id of each block.
    files: list[tuple[int, int]]
    # The index of a block, an algorithm of the origin's, and the block's CRC by it.
    crcs: list[tuple[int, str, int]]


class OldFolder:
    def __init__(self, path: Path) -> None:
        self._blocks = path / "blocks-v1"
        self._catalogue = path / "catalogue-v1"
        self.database = Database(self._catalogue, _JOURNAL_BYTES)

    def exists(self) -> bool:
        return self._blocks.exists() or self._catalogue.exists()

    def open(self) -> bool:
        self.database.open()
        # Or a release that is started here again would believe it.
        self.database.delete(b"!summary")
        return True

    def keys(self) -> Iterator[tuple[str, str]]:
        """Each object's tag and URL, the newest first."""
        for key in self.database.newest_keys():
            if not key.startswith(b"!"):
                text = key.decode(errors="replace")
                yield text[:_TAG_CHARS], text[_TAG_CHARS:]

    def recent_urls(self) -> Iterator[str]:
        """What the last clean stop saved, the most recently used first."""
        chunks = [key for key in self.database.newest_keys() if key.startswith(b"!recency ")]
        for key in sorted(chunks, key=lambda key: (len(key), key), reverse=True):
            for url, _ in reversed(self.database.get(key, list[tuple[str, int]]) or ()):
                yield url

    def get(self, keys: list[tuple[str, str]]) -> list[OldObject]:
        found = []
        with self.database.transaction():
            for tag, url in keys:
                if (row := self.database.get((tag + url).encode(), _Row)) is not None:
                    with suppress(DecodeError):
                        info = msgpack.decode(row.packed_info, type=ObjectInfo)
                        found.append(OldObject(tag, url, info, row.checked_at, row.files, row.crcs))
        return found

    def read(self, file_id: int, url: str, length: int) -> bytes | None:
        """None if the file is gone or damaged."""
        with suppress(FileNotFoundError), open(self._blocks / relative_path(file_id), "rb") as file:
            header, body = file.read(_HEADER.size), file.read(length)
            identity = b"cpxblk\x00\x01", file_id, crc32(url.encode()), len(body)
            if len(body) == length and header == _HEADER.pack(*identity, google_crc32c.value(body)):
                return body
        return None

    def present(self, objects: list[OldObject]) -> list[OldObject]:
        """The same with only the files that are still there."""
        for each in objects:
            each.files = [it for it in each.files if (self._blocks / relative_path(it[1])).exists()]
        return objects

    def delete(self, file_ids: list[int], objects: list[OldObject]) -> bool:
        """These files, and then these objects' rows."""
        for file_id in file_ids:
            (self._blocks / relative_path(file_id)).unlink(missing_ok=True)
        with self.database.transaction():
            for each in objects:
                self.database.delete((each.tag + each.url).encode())
        return True

    def remove(self) -> bool:
        """All that is left. A stranger's file stays, and with it its folder."""
        self.database.delete_files()
        folders = list(self._blocks.glob("[0-9a-f][0-9a-f]/"))
        for folder in folders:
            for name in filter(_FILE_NAME.fullmatch, os.listdir(folder)):
                with suppress(IsADirectoryError):
                    (folder / name).unlink()
        for folder in (*folders, self._blocks, self._catalogue):
            with suppress(OSError):
                folder.rmdir()
        return True
