"""A sampler's order, in parts that say what to post and how to check it."""

import operator
import re
import time
import zlib
from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from cacheproxy._client.arguments import Entry
from cacheproxy.torch._entries import bucket_entries
from cacheproxy.torch._nesting import sample_urls

# A slow dataset's first objects should not wait for a full part.
_LONGEST_PART_S = 0.25


@dataclass
class Part:
    """Some consecutive batches."""

    fingerprints: "array[int]" = field(default_factory=lambda: array("I"))
    samples: int = 0
    entries: list[Entry] = field(default_factory=list)
    is_last: bool = False
    # Why the order ends here, if the sampler does not.
    failure: str | None = None


class Source(Protocol):
    def take(self, wait_s: float) -> Part | None:
        """The next part, if it comes in time."""

    def close(self) -> None: ...


def parts_of(batches: Iterator[list[Any]], dataset: Any, part_samples: int) -> Iterator[Part]:
    part, due = Part(), time.monotonic() + _LONGEST_PART_S
    try:
        for indices in batches:
            for index in indices:
                try:  # noqa: SIM105, which costs half a microsecond for each sample
                    part.entries += bucket_entries(sample_urls(dataset, index))
                except LookupError:
                    pass  # The dataset itself refuses a bad index, when its turn comes.
            part.fingerprints.append(fingerprint(indices))
            part.samples += len(indices)
            if part.samples >= part_samples or time.monotonic() > due:
                yield part
                part, due = Part(), time.monotonic() + _LONGEST_PART_S
    except Exception as error:
        part.failure = f"looking ahead raised {error!r}"
    part.is_last = True
    yield part


def indices_of(item: Any, *, is_batch: bool) -> list[Any]:
    """The samples that a sampler's item stands for. A batch that is an iterator is left unread."""
    if hasattr(item, "tolist"):
        item = item.tolist()
    # With no batch size, a list still goes to the dataset as a batch, and a tuple as one index.
    return list(item) if isinstance(item, Collection if is_batch else list | range) else [item]


def fingerprint(indices: list[Any]) -> int:
    with suppress(TypeError):
        return hash(tuple(map(operator.index, indices))) & 0xFFFFFFFF
    return zlib.crc32(re.sub(" at 0x[0-9a-f]+", "", ascii(indices)).encode())
