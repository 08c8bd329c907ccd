"""A cache folder of many tiny objects, written with the store's own classes and no daemon."""

import base64
import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import anycrc

from cacheproxy._daemon.cache.persistence import Persistence
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.registry import endpoint_of
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._daemon.store.catalogue import Catalogue, Row, Summary, pack_info
from cacheproxy._daemon.store.files import SHARDS, BlockFiles, StoredFile
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._daemon.store.space import Space
from cacheproxy._demo.bucket import LONG_AGO, Synthetic

CACHE_BYTES = 100 * 10**9
# Python shares the ints up to 256, which would flatter the index's memory.
_OBJECT_BYTES = 1000
_ROWS_A_BATCH = 20_000
_HEADERS = (("content-type", "image/jpeg"), ("x-amz-server-side-encryption", "AES256"))


def key_of(number: int) -> str:
    """As long as a key of a real dataset."""
    return f"imagenet/train/n{number // 1000:08}/n{number // 1000:08}_{number:07}.JPEG"


def url_of(number: int) -> str:
    return f"s3://data/{key_of(number)}"


def content_of(number: int) -> Synthetic:
    return Synthetic(_OBJECT_BYTES, seed=number)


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
        space = Space(CACHE_BYTES, self.count, None, self._folder().room())
        used_bytes = self.count * space.charge(url_of(0), _OBJECT_BYTES)
        with self._catalogue() as catalogue:
            catalogue.put_summary(Summary(used_bytes, recency_chunks=0))

    def _write_files(self) -> None:
        folder = self._folder()
        files = BlockFiles(folder.blocks, folder.folder_mode, folder.file_mode)
        for shard in range(SHARDS):
            for number in range(shard, self.count, SHARDS):
                file = StoredFile(_file_id(number), url_of(number), _OBJECT_BYTES)
                files.write(file, content_of(number).read())

    def _write_catalogue(self) -> None:
        endpoints = {"s3": endpoint_of(OriginSettings(s3_endpoint=self.endpoint), "s3")}
        with self._catalogue() as catalogue:
            persistence = Persistence({}, catalogue, endpoints, note_error=print)
            for first in range(0, self.count, _ROWS_A_BATCH):
                numbers = range(first, min(self.count, first + _ROWS_A_BATCH))
                catalogue.write((persistence.key_of(url_of(n)), _row(n)) for n in numbers)
        self.mark_stopped_cleanly()

    def _folder(self) -> Folder:
        return Folder(self.path, group_access=False)

    @contextlib.contextmanager
    def _catalogue(self) -> Iterator[Catalogue]:
        with contextlib.closing(Catalogue(self._folder().catalogue, 32 * 2**20)) as catalogue:
            catalogue.open()
            yield catalogue


def _file_id(number: int) -> int:
    return (number + 1) << 8 | number % SHARDS


def _row(number: int) -> Row:
    """With all that S3 says of a photo, since the index holds that in memory."""
    body = content_of(number).read()
    etag = f'"{hashlib.md5(body, usedforsecurity=False).hexdigest()}"'
    checksum = (
        "crc64nvme",
        base64.b64encode(anycrc.Model("CRC64-NVME").calc(body).to_bytes(8)).decode(),
    )
    info = ObjectInfo(len(body), etag, etag, LONG_AGO, (checksum,), _HEADERS)
    return Row(pack_info(info), time.time(), [(0, _file_id(number))])
