"""TFRecords from a bucket.

Records are gathered into a small scratch file, which TensorFlow's own reader checks and splits.
"""

import tempfile
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import tensorflow as tf

from cacheproxy._client.client import Client
from cacheproxy._client.listing import is_read_as_glob
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import parse_url
from cacheproxy.tensorflow._base import Pipeline, connected
from cacheproxy.tensorflow._epochs import Epochs, Pass, shard_of
from cacheproxy.tensorflow._framing import COMPRESSIONS, framed_records
from cacheproxy.tensorflow._generators import from_generator

_FIRST_CHUNK_BYTES = 2**17
_CHUNK_BYTES = 4 * 2**20

_Records = Generator[bytes, None, None]


class TFRecordDataset(Pipeline):
    """The records of TFRecord files, as ``tf.data.TFRecordDataset`` gives them.

    Args:
        filenames: A URL, a glob, a folder that ends in ``/``, or a list of those.
        compression_type: ``""``, ``"GZIP"`` or ``"ZLIB"``. By default each file's content decides.
        buffer_size: Accepted for TensorFlow's sake. Read-ahead sizes itself.
        num_parallel_reads: Take records in turn from this many files. ``AUTOTUNE`` counts as 1.
        shuffle: Read the files in a new order each epoch. A file's records keep their order.
        seed: Makes the orders repeatable.
        initial_epoch: The number of the first epoch, for a run that resumes.
        num_shards, shard_index: Read only this share of the files.
    """

    urls: list[str]

    def __init__(
        self,
        filenames: str | Iterable[str],
        compression_type: str | None = None,
        buffer_size: int | None = None,
        num_parallel_reads: int | None = None,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        initial_epoch: int = 0,
        num_shards: int = 1,
        shard_index: int = 0,
        client: Client | None = None,
    ) -> None:
        compression = None if compression_type is None else compression_type.upper()
        if compression not in (None, *COMPRESSIONS):
            raise InvalidRequestError(
                f"compression_type is {compression_type!r}: use 'GZIP', 'ZLIB' or '', or leave "
                "it out to have it detected"
            )
        client = connected(client)
        patterns = [filenames] if isinstance(filenames, str) else filenames
        self.urls = [url for pattern in patterns for url in _expand(client, pattern)]
        share = shard_of(len(self.urls), num_shards, shard_index)
        epochs = Epochs(
            client, self.urls, share, shuffle=shuffle, seed=seed, initial_epoch=initial_epoch
        )
        # AUTOTUNE is negative. The daemon already fetches in parallel, so one file will do.
        reader = _Reader(client, self.urls, epochs, compression, max(1, num_parallel_reads or 1))
        chunks = from_generator(reader.chunks, [tf.string])
        # Nothing may buffer between these two: flat_map asks for the next chunk only when it has
        # read the last to its end, which is what lets every chunk use the same file.
        super().__init__(chunks.flat_map(tf.data.TFRecordDataset))


def _expand(client: Client, pattern: str) -> list[str]:
    if not isinstance(pattern, str):
        raise InvalidRequestError(
            f"filenames holds a {type(pattern).__name__}: pass URLs or globs as plain strings, "
            "with shuffle=True in place of list_files"
        )
    if pattern.endswith("/") or is_read_as_glob(client, pattern):
        return client.list(pattern, strict=True)
    return [str(parse_url(pattern))]


class _Reader:
    def __init__(
        self, client: Client, urls: list[str], epochs: Epochs, compression: str | None, width: int
    ) -> None:
        self._client = client
        self._urls = urls
        self._epochs = epochs
        self._compression = compression
        self._width = width

    def chunks(self) -> Iterator[tuple[list[bytes]]]:
        """One epoch, as the path of a file that holds the next records each time."""
        with (
            self._epochs.begin() as current,
            closing(_in_turn(self._files(current), self._width)) as records,
            # It has no name, so a trainer that is killed leaves nothing behind.
            tempfile.TemporaryFile() as scratch,
        ):
            limit_bytes = _FIRST_CHUNK_BYTES
            while not current.finished:
                chunk, size = [], 0
                for record in records:
                    chunk.append(record)
                    size += len(record)
                    if size >= limit_bytes:
                        break
                else:
                    self._epochs.finish(current)
                if not chunk:
                    return
                scratch.seek(0)
                scratch.write(b"".join(chunk))
                scratch.truncate()
                yield ([b"/dev/fd/%d" % scratch.fileno()],)
                limit_bytes = min(2 * limit_bytes, _CHUNK_BYTES)

    def _files(self, current: Pass) -> Iterator[_Records]:
        for count, position in enumerate(current.order, 1):
            if count == len(current.order):
                self._epochs.announce_next(current)
            yield self._records(self._urls[position], current)

    def _records(self, url: str, current: Pass) -> _Records:
        with self._client.open(url, job=current.job) as file:
            for record in framed_records(file, self._compression):
                yield record
                # Reads of an open file do not, and one file can outlast a daemon.
                current.job.keep_alive()


def _in_turn(files: Iterator[_Records], width: int) -> _Records:
    """A record from each of ``width`` files in turn, in the order of ``Dataset.interleave``."""
    if width == 1:
        for file in files:
            yield from file
        return
    slots: deque[_Records | None] = deque([None] * width)
    while slots:
        current = slots.popleft() or next(files, None)
        if current is not None:
            record = next(current, None)
            slots.append(None if record is None else current)
            if record is not None:
                yield record
