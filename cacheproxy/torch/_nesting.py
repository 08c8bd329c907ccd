"""Seeing through datasets that wrap others, to the objects behind an index."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset

from cacheproxy._client.bucket_path import Path
from cacheproxy._client.client import Client
from cacheproxy.torch._dataset import BucketDataset
from cacheproxy.torch._dry_run import DryRun
from cacheproxy.torch._entries import is_entry
from cacheproxy.torch._reader import Reader


def extend_torch_wrappers() -> None:
    """Give them ``sample_urls``, so that a wrapper of the user's can ask whatever it holds."""
    for wrapper in (Subset, ConcatDataset, StackDataset):
        wrapper.sample_urls = _urls_of_parts


def prefetched(dataset: Any) -> Any:
    """Mark ``dataset`` to be prefetched by a dry run, and give it back.

    To learn which objects an index reads, a forked copy of the trainer calls ``dataset[index]``.
    There each read through the client, a ``Path`` or fsspec is noted and gives no bytes, and
    writes, connections and subprocesses are refused.
    """
    if isinstance(dataset, dict) and all(hasattr(it, "__getitems__") for it in dataset.values()):
        # Hugging Face's dictionary of splits.
        for split in dataset.values():
            prefetched(split)
        return dataset
    if not hasattr(dataset, "__dict__"):
        dataset = Subset(dataset, range(len(dataset)))
    if getattr(type(dataset), "sample_urls", _urls_of_parts) is _urls_of_parts:
        vars(dataset)["sample_urls"] = DryRun(dataset)
    return dataset


def sample_urls(dataset: Any, index: Any) -> Sequence[Any]:
    """The entries that ``dataset[index]`` reads, as far as we can tell."""
    if not _has_method(dataset):
        return ()
    entries = dataset.sample_urls(index)
    if type(entries) is tuple and len(entries) == 1:
        return entries
    return (entries,) if is_entry(entries) else tuple(entries)


def names_urls(dataset: Any) -> bool:
    """Whether ``sample_urls`` can find anything in it."""
    return any(map(_has_method, _answering(dataset)))


def may_read_bucket(dataset: Any) -> bool:
    """Like ``names_urls``, but for our datasets over local files."""
    return any(
        it._reader.reads_bucket if isinstance(it, BucketDataset) else _has_method(it)
        for it in _answering(dataset)
    )


def readers_in(dataset: Any) -> list[Reader]:
    return [it._reader for it in _within(dataset, set()) if isinstance(it, BucketDataset)]


def client_of(dataset: Any) -> Client | None:
    """The client that it holds: itself, or within a reader, a file system or its paths."""
    for part in _within(dataset, set()):
        for held in _attributes(part).values():
            for client in (held, _attributes(held).get("client")):
                if isinstance(client, Client):
                    return client
            if (path := _first_path(held)) is not None:
                return path.client
    return None


def _first_path(held: Any) -> Path | None:
    """A path itself, or the first of a list of paths or of ``(path, label)``."""
    for _ in range(2):
        held = held[0] if isinstance(held, list | tuple) and held else held
    return held if isinstance(held, Path) else None


def _has_method(dataset: Any) -> bool:
    """Not by ``__getattr__``: a wrapper that passes attributes on may still change the index."""
    return callable(
        getattr(type(dataset), "sample_urls", None) or _attributes(dataset).get("sample_urls")
    )


def _answering(dataset: Any) -> Iterator[Any]:
    """The datasets that ``sample_urls`` would ask, through torch's wrappers."""
    if _has_method(dataset) and getattr(dataset.sample_urls, "__func__", None) is _urls_of_parts:
        for part in _parts(dataset):
            yield from _answering(part)
    else:
        yield dataset


def _urls_of_parts(dataset: Any, index: Any) -> Sequence[Any]:
    if isinstance(dataset, Subset):
        return sample_urls(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        position = int(index) + (len(dataset) if index < 0 else 0)
        part = bisect.bisect_right(dataset.cumulative_sizes, position)
        before = dataset.cumulative_sizes[part - 1] if part else 0
        return sample_urls(dataset.datasets[part], position - before)
    return [entry for part in _parts(dataset) for entry in sample_urls(part, index)]


def _within(dataset: Any, seen: set[int]) -> Iterator[Any]:
    """``dataset``, and the datasets that it holds, also if it is a wrapper of the user's."""
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    yield dataset
    held = [it for it in _attributes(dataset).values() if isinstance(it, Dataset)]
    for part in [*_parts(dataset), *held]:
        yield from _within(part, seen)


def _parts(dataset: Any) -> list[Any]:
    """What torch's own wrappers hold. They alone are known to pass an index on as we assume."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, ConcatDataset | StackDataset):
        parts = dataset.datasets
        return list(parts.values() if isinstance(parts, Mapping) else parts)
    return []


def _attributes(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})
