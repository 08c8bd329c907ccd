"""A cache folder of many tiny objects, written with the store's own classes and no daemon."""

import base64
import contextlib
import hashlib
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cacheproxy._daemon.cache.names import Names
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.registry import endpoint_of
from cacheproxy._daemon.settings import OriginSettings, ServiceSettings
from cacheproxy._daemon.store.catalogue import Catalogue, Change, Summary
from cacheproxy._daemon.store.files import SUBFOLDERS, BlockFiles
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._daemon.store.rows import Page, Row, digest_of, shard_of
from cacheproxy._daemon.store.space import DiskSpace, Space
from cacheproxy._demo.bucket import LONG_AGO, Synthetic
from cacheproxy._protocol.blockfile import relative_path

CACHE_BYTES = 10**12
_OBJECT_BYTES = 1000
# The other files are links to these, or ten million would take 40 GB.
_DISTINCT_BODIES = 1024
# About what the daemon saves at a time in a fast fill, so that the pages are like its own.
_ROWS_A_BATCH = 20_000
_HEADERS = (("content-type", "image/jpeg"), ("x-amz-server-side-encryption", "AES256"))


def key_of(number: int) -> str:
    """As long as a key of a real dataset."""
    return f"imagenet/train/n{number // 1000:08}/n{number // 1000:08}_{number:07}.JPEG"


def url_of(number: int) -> str:
    return f"s3://data/{key_of(number)}"


def content_of(number: int) -> Synthetic:
    return Synthetic(_OBJECT_BYTES, seed=number % _DISTINCT_BODIES)


class Prefilled(NamedTuple):
    path: Path
    endpoint: str
    count: int

    def steps(self) -> list[Callable[[], None]]:
        """They make the folder, and may run at the same time."""
        return [self._write_catalogue, self._write_files]

    def shards(self) -> list[Path]:
        return list(self._folder().blocks.iterdir())

    def mark_stopped_cleanly(self) -> None:
        """A start takes this mark away, and a stop before the index is loaded leaves none."""
        space = DiskSpace(Space(ServiceSettings(cache_dirs=(self.path,))))
        space.open(self._folder().room(), disks=1)
        used_bytes = self.count * space.charge(url_of(0), _OBJECT_BYTES)
        with self._catalogue() as catalogue:
            catalogue.put_summary(Summary(used_bytes))

    def _write_files(self) -> None:
        folder = self._folder()
        folder.blocks.mkdir(parents=True, exist_ok=True)
        files = BlockFiles(folder.blocks, folder.folder_mode, folder.file_mode)
        for subfolder in range(SUBFOLDERS):
            for number in range(subfolder, self.count, SUBFOLDERS):
                if number < _DISTINCT_BODIES:
                    files.write(_file_id(number), url_of(number), content_of(number).read())
                else:
                    ids = _file_id(number % _DISTINCT_BODIES), _file_id(number)
                    os.link(*(f"{folder.blocks}/{relative_path(it)}" for it in ids))

    def _write_catalogue(self) -> None:
        names = Names({"s3": endpoint_of(OriginSettings(s3_endpoint=self.endpoint), "s3")})
        with self._catalogue() as catalogue:
            for first in range(0, self.count, _ROWS_A_BATCH):
                by_shard = defaultdict(list)
                for number in range(first, min(self.count, first + _ROWS_A_BATCH)):
                    row = _row(names, number)
                    by_shard[shard_of(row.digest)].append(row)
                catalogue.write(Change(it, Page(rows), None) for it, rows in by_shard.items())
        self.mark_stopped_cleanly()

    def _folder(self) -> Folder:
        return Folder(self.path, group_access=False)

    @contextlib.contextmanager
    def _catalogue(self) -> Iterator[Catalogue]:
        catalogue = Catalogue(self._folder().catalogue, 32 * 2**20)
        catalogue.open()
        with contextlib.closing(catalogue.database):
            yield catalogue


def _file_id(number: int) -> int:
    return (number + 1) << 8 | number % SUBFOLDERS


@cache
def _crc32(body_number: int) -> int:
    return zlib.crc32(content_of(body_number).read())


def _row(names: Names, number: int) -> Row:
    """With all that S3 says of a photo, since the index holds that in memory."""
    url = url_of(number)
    digest = hashlib.md5(url.encode(), usedforsecurity=False).digest()
    etag, checksum = f'"{digest.hex()}"', ("crc64nvme", base64.b64encode(digest[:8]).decode())
    info = ObjectInfo(_OBJECT_BYTES, etag, etag, LONG_AGO, (checksum,), _HEADERS)
    file = _file_id(number), _OBJECT_BYTES, _crc32(number % _DISTINCT_BODIES)
    return Row(*file, digest_of(url), len(url), time.time(), *names.pack(url, info))
