"""The Amazon S3 Connector for PyTorch. It has no cache."""

from collections.abc import Iterable

from s3torchconnector import S3ClientConfig, S3MapDataset, S3ReaderConstructor

from benchmarks.peers.readers.base import BaseReader, Bodies, pieces_of
from benchmarks.peers.readers.messages import BUCKET, Dataset, Item, Pass


class Reader(BaseReader):
    def open(self, dataset: Dataset) -> None:
        super().open(dataset)
        ranged = S3ReaderConstructor.range_based(buffer_size=0)
        settings = {
            "region": "us-east-1",
            "endpoint": self.setup.address,
            # Its connections follow this target, and the default's would leave threads waiting.
            "s3client_config": S3ClientConfig(throughput_target_gbps=100, force_path_style=True),
            "reader_constructor": ranged if dataset.is_read_in_ranges else None,
        }
        if dataset.is_large:
            # The listing gives it the sizes, which spares each range a HEAD.
            self._objects = S3MapDataset.from_prefix(f"s3://{BUCKET}/{dataset.prefix}", **settings)
        else:
            urls = [dataset.url(number) for number in range(dataset.count)]
            self._objects = S3MapDataset.from_objects(urls, **settings)
        if len(self._objects) != dataset.count:
            raise RuntimeError(f"it lists {len(self._objects)} of {dataset.count} objects")

    def read_small(self, work: Pass) -> Bodies:
        # A reader blocks until its answer begins, so only threads or workers overlap requests.
        return super().read_small(work._replace(is_hot=False))

    def fetch(self, item: Item) -> bytes:
        reader = self._objects[item.number]
        if not self.dataset.is_read_in_ranges:
            return reader.read()
        reader.seek(item.start)
        return reader.read(item.end - item.start)

    def pieces(self, item: Item) -> Iterable[bytes]:
        return pieces_of(self._objects[item.number])
