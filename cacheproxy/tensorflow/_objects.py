"""Whole objects and their labels as a dataset.

Python is entered once for a chunk of objects, and TensorFlow splits the chunk.
"""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from cacheproxy._client.arguments import url_or_path
from cacheproxy._client.client import Client
from cacheproxy._manifests import Column, Location, read_manifest
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError, NotFoundError
from cacheproxy._protocol.urls import parse_url, shown
from cacheproxy.tensorflow._base import Pipeline, connected
from cacheproxy.tensorflow._epochs import Epochs, shard_of
from cacheproxy.tensorflow._generators import from_generator

_FIRST_CHUNK_OBJECTS = 8
_MAX_CHUNK_OBJECTS = 256
_CHUNK_BYTES = 16 * 2**20
_CHUNKS_AHEAD = 3
# The next epoch is posted when this little of the present one is left, and no sooner: while the
# daemon holds both, each read costs it more.
_LEAD_OBJECTS = 4096
_LEAD_SHARE = 1 / 8

_log = logging.getLogger("cacheproxy")


class ObjectDataset(Pipeline):
    """Each object's bytes as a string tensor, or ``(bytes, label)`` if there are labels.

    Args:
        source: A manifest file, local or in a bucket, or a list of URLs.
        labels: A list, array or tensor with a row for each object, or a dict of such.
        label: The manifest's label column, if it is not found by itself. False for no labels.
        column, base, separator, template, url_decode: As for ``cacheproxy prefetch --manifest``.
        shuffle: Read in a new order each epoch.
        seed: Makes the orders repeatable.
        initial_epoch: The number of the first epoch, for a run that resumes.
        num_shards, shard_index: Read only this share of the objects.
        skip_missing: Leave out absent objects, and count them in ``skipped``.
    """

    urls: list[str]
    labels: Any
    class_names: list[str] | None
    """If the manifest's labels are names, those names in the order of their numbers."""

    def __init__(
        self,
        source: Location | Iterable[str],
        labels: Any = None,
        *,
        label: Column | bool | None = None,
        column: Column | None = None,
        base: str | None = None,
        separator: str | None = None,
        template: str | None = None,
        url_decode: bool | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        initial_epoch: int = 0,
        num_shards: int = 1,
        shard_index: int = 0,
        skip_missing: bool = False,
        client: Client | None = None,
    ) -> None:
        client = connected(client)
        self.class_names = None
        if isinstance(source, str | os.PathLike):
            if url_or_path(source).endswith("/") or "*" in url_or_path(source):
                raise InvalidRequestError(
                    f"{shown(url_or_path(source))} is not a manifest file: for a folder or a glob, "
                    "pass client.list(...) of it"
                )
            file = read_manifest(
                source,
                client=client,
                base=base,
                column=column,
                separator=separator,
                template=template,
                url_decode=url_decode,
            )
            file.log_notes()
            if file.width > 1:
                raise InvalidRequestError("column names several columns: make a dataset of each")
            self.urls = file.urls
            wanted = labels is None and label is not False
            if wanted and (found := file.labels(None if label is True else label)):
                labels, self.class_names = found
        else:
            self.urls = [str(parse_url(url)) for url in source]
            if not self.urls:
                raise InvalidRequestError("the list of URLs is empty: check its prefix or glob")
        self.labels = labels
        share = shard_of(len(self.urls), num_shards, shard_index)
        epochs = Epochs(
            client, self.urls, share, shuffle=shuffle, seed=seed, initial_epoch=initial_epoch
        )
        self._reader = _Reader(client, self.urls, epochs, skip_missing)
        dataset = _elements(self._reader, _label_tensors(labels, len(self.urls)))
        if not skip_missing:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(share)))
        super().__init__(dataset)

    @property
    def skipped(self) -> int:
        """How many reads found their object missing, over all epochs so far."""
        return self._reader.skipped


def _label_tensors(labels: Any, count: int) -> Any:
    """A tensor with a row for each object, or a dict of such."""
    if labels is None:
        return None
    if isinstance(labels, dict):
        return {name: _label_tensors(part, count) for name, part in labels.items()}
    tensor = tf.convert_to_tensor(labels)
    if tensor.shape[:1] != [count]:
        raise InvalidRequestError(
            f"there are {count} objects, and the labels have the shape {tensor.shape}: give one "
            "label for each object"
        )
    return tensor


def _elements(reader: "_Reader", labels: Any) -> Any:
    def labelled(bodies: Any, positions: Any) -> Any:
        if labels is None:
            return bodies
        return bodies, tf.nest.map_structure(lambda part: tf.gather(part, positions), labels)

    chunks = from_generator(reader.chunks, [tf.string, tf.int64])
    chunks = chunks.map(tf.autograph.experimental.do_not_convert(labelled))
    return chunks.prefetch(_CHUNKS_AHEAD).unbatch()


class _Reader:
    def __init__(self, client: Client, urls: list[str], epochs: Epochs, skip_missing: bool) -> None:
        self.skipped = 0
        self._client = client
        self._urls = urls
        self._epochs = epochs
        self._skip_missing = skip_missing
        self._lock = threading.Lock()

    def chunks(self) -> Iterator[tuple[list[bytes], list[int]]]:
        """One epoch, as bodies with their positions. An error comes after the objects before it."""
        with self._epochs.begin() as current:
            lead = min(_LEAD_OBJECTS, _LEAD_SHARE * len(current.order))
            # Chunks start small, so that decoding starts soon.
            done, limit = 0, _FIRST_CHUNK_OBJECTS
            while wanted := current.order[done : done + limit]:
                outcomes = self._client.read_many(
                    [self._urls[at] for at in wanted], job=current.job, return_exceptions=True
                )
                bodies, positions, failure = self._sort_out(wanted, outcomes)
                done += len(wanted)
                if failure is None and done == len(current.order):
                    self._epochs.finish(current)
                if bodies:
                    fitting = _CHUNK_BYTES * len(bodies) // max(1, sum(map(len, bodies)))
                    limit = max(1, min(4 * limit, fitting, _MAX_CHUNK_OBJECTS))
                    yield bodies, positions
                if failure is not None:
                    raise failure
                if len(current.order) - done <= lead:
                    self._epochs.announce_next(current)

    def _sort_out(
        self, wanted: Sequence[int], outcomes: list[bytes | CacheProxyError]
    ) -> tuple[list[bytes], list[int], CacheProxyError | None]:
        bodies, positions = [], []
        for position, outcome in zip(wanted, outcomes, strict=True):
            if isinstance(outcome, bytes):
                bodies.append(outcome)
                positions.append(position)
            # A missing bucket is a slip in the URL, and no reason to skip a whole dataset.
            elif self._skip_missing and type(outcome) is NotFoundError:
                self._count_missing(self._urls[position])
            else:
                return bodies, positions, outcome
        return bodies, positions, None

    def _count_missing(self, url: str) -> None:
        with self._lock:
            self.skipped += 1
            if self.skipped == 1:
                _log.warning("skipping %r, which is missing; `skipped` counts any others", url)
