"""Datasets whose samples are objects."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, filterfalse
from typing import Any, Self, TypeAlias

from torch.utils.data import Dataset

from cacheproxy._client.arguments import Entry, each_of
from cacheproxy._client.client import Client
from cacheproxy._manifests import Column, Location, read_manifest
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown
from cacheproxy.torch._entries import checked, is_entry, is_in_bucket, location_of
from cacheproxy.torch._reader import Reader

Transform: TypeAlias = Callable[..., Any]


class BucketDataset(Dataset[Any]):
    """What our datasets share. A subclass reads in ``__getitem__``, through ``_reader``."""

    _reader: Reader

    @property
    def skipped(self) -> int:
        """How often a missing sample was left out, over all epochs and this process's workers."""
        return self._reader.skips.total

    def sample_urls(self, index: int) -> Sequence[Entry]:
        """The objects that ``self[index]`` reads."""
        raise NotImplementedError

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        # Through __getitem__, which subclasses override, and which finds the bytes at hand.
        with self._reader.batch([self._expected_urls(index) for index in indices]) as kept:
            return [self[index] for index, keep in zip(indices, kept, strict=True) if keep]

    def _expected_urls(self, index: int) -> Sequence[Entry]:
        try:
            return self.sample_urls(index)
        except (LookupError, TypeError):
            # A subclass may give the index a meaning of its own. If not, __getitem__ raises too.
            return ()


class ObjectDataset(BucketDataset):
    """A dataset over a list of URLs, or of local paths.

    An item is ``transform(*bodies)``, or with ``targets``, the pair of that and its target.

    Args:
        samples: For each sample a URL, a path or ``(url, start, end)``; or a tuple of several,
            such as an image and its annotation.
        transform: Takes the bytes of each of a sample's objects. By default they are the item.
        targets: One for each sample.
        client: By default ``Client()``.
        skip_missing: Leave a sample out of its batch if an object is absent, and count it.
    """

    classes: list[str] | None = None
    """From a manifest whose labels are names: the name that each target stands for."""

    def __init__(
        self,
        samples: Iterable[Any],
        transform: Transform | None = None,
        *,
        targets: Iterable[Any] | None = None,
        target_transform: Transform | None = None,
        client: Client | None = None,
        skip_missing: bool = False,
    ) -> None:
        self.samples = [_checked(sample) for sample in each_of(samples)]
        self.targets = None if targets is None else list(targets)
        if self.targets is not None and len(self.targets) != len(self.samples):
            raise InvalidRequestError(
                f"there are {len(self.targets):,} targets for {len(self.samples):,} samples: "
                "give one for each"
            )
        self.transform = transform
        self.target_transform = target_transform
        _require_some_file(filterfalse(is_in_bucket, self._entries()))
        reads_bucket = any(map(is_in_bucket, self._entries()))
        self._reader = Reader(client, skip_missing=skip_missing, reads_bucket=reads_bucket)

    @classmethod
    def from_manifest(
        cls,
        manifest: Location,
        transform: Transform | None = None,
        *,
        column: Column | Sequence[Column] | None = None,
        label: Column | None = None,
        base: str | None = None,
        separator: str | None = None,
        template: str | Sequence[str] | None = None,
        url_decode: bool | None = None,
        target_transform: Transform | None = None,
        client: Client | None = None,
        skip_missing: bool = False,
    ) -> Self:
        """One sample for each row of a manifest file, local or in a bucket.

        Args:
            column: The path column, or several for several objects a sample. By default it is
                found. A column is a name, or a position from 1.
            label: The column of the targets. Names become indices into ``classes``.
            base: The folder that relative paths lie under. By default the manifest's own.
            separator: By default it is found.
            template: In place of ``column``, a path made of columns, as in ``train/{id}.png``.
            url_decode: Whether the paths are URL-encoded. By default only an S3 Inventory's are.
        """
        file = read_manifest(
            manifest,
            client=client,
            base=base,
            column=column,
            separator=separator,
            template=template,
            url_decode=url_decode,
        )
        file.log_notes()
        labels = None if label is None else file.labels(label)
        dataset = cls(
            file.urls if file.width == 1 else zip(*[iter(file.urls)] * file.width, strict=True),
            transform,
            targets=labels.targets if labels else None,
            target_transform=target_transform,
            client=client,
            skip_missing=skip_missing,
        )
        dataset.classes = labels.classes if labels else None
        return dataset

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        bodies = tuple(map(self._reader.read, self.sample_urls(index)))
        if self.transform is not None:
            item = self.transform(*bodies)
        else:
            item = bodies[0] if is_entry(self.samples[index]) else bodies
        if self.targets is None:
            return item
        target = self.targets[index]
        return item, target if self.target_transform is None else self.target_transform(target)

    def sample_urls(self, index: int) -> Sequence[Entry]:
        return _entries_of(self.samples[index])

    def _entries(self) -> Iterable[Entry]:
        return chain.from_iterable(map(_entries_of, self.samples))


def _entries_of(sample: Any) -> Sequence[Entry]:
    return (sample,) if type(sample) is str or is_entry(sample) else sample


def _checked(sample: Any) -> Any:
    return checked(sample) if is_entry(sample) else tuple(map(checked, sample))


def _require_some_file(entries: Iterable[Entry]) -> None:
    """Keys that lack their ``s3://bucket/`` look like paths."""
    first = None
    for path in map(location_of, entries):
        if os.path.exists(path):
            return
        first = path if first is None else first
    if first is not None:
        raise InvalidRequestError(
            f"{shown(first)} is not an object URL such as s3://bucket/key, and none of the "
            "samples is a local file"
        )
