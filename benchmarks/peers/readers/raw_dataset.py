"""LitData's ``StreamingRawDataset``, with its file cache on. It cannot read a range."""

from collections.abc import Iterable
from typing import Any

from litdata import StreamingRawDataset
from litdata.raw.indexer import BaseIndexer, FileMetadata

from benchmarks.peers.readers.base import READ_TIMEOUT_S, BaseReader, Bodies, pieces_of
from benchmarks.peers.readers.loader import Loader
from benchmarks.peers.readers.messages import BUCKET, LARGE_BYTES, Dataset, Item, Pass


class _KnownFiles(BaseIndexer):
    """Like every contestant, it is given the keys and need not list them."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def discover_files(self, *_: Any, **__: Any) -> list[FileMetadata]:
        dataset = self._dataset
        return [FileMetadata(dataset.url(n), dataset.object_bytes) for n in range(dataset.count)]

    build_or_load_index = discover_files


class Reader(BaseReader):
    def open(self, dataset: Dataset) -> None:
        super().open(dataset)
        self._objects = StreamingRawDataset(
            f"s3://{BUCKET}/{dataset.prefix}",
            cache_dir=str(self.setup.cache_dir),
            indexer=_KnownFiles(dataset),
            storage_options={"endpoint_url": self.setup.address},
            cache_files=True,
            item_type="path" if dataset.is_large else "bytes",
            # It looks ahead by index, so in a shuffled order it would fetch the wrong objects.
            max_prefetch=0,
            hedge_delay=READ_TIMEOUT_S,
            range_parallel_threshold=LARGE_BYTES,
        )
        self._loader = Loader(self._objects)

    def read_small(self, work: Pass) -> Bodies:
        return self._loader.read(work.items)

    def pieces(self, item: Item) -> Iterable[bytes]:
        return pieces_of(open(self._objects[item.number], "rb", buffering=0))
