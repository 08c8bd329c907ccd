"""A batch whose samples were all skipped as missing."""

from collections.abc import Callable
from typing import Any

from cacheproxy.torch._loader import DataLoader
from cacheproxy.torch._nesting import readers_in


class NoBatch:
    """Goes from a worker to the loader's iterator, which drops it. A class survives a pickle."""


def collate_for(loader: Any, collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For one iterator. Set on the loader, it would be copied into those that frameworks build."""
    if loader.batch_sampler is None or not any(r.skip_missing for r in readers_in(loader.dataset)):
        return collate
    return _CollateIfAny(collate, offers_empty=not isinstance(loader, DataLoader))


class _CollateIfAny:
    def __init__(self, collate: Callable[[Any], Any], *, offers_empty: bool) -> None:
        self._collate = collate
        # A function of the user's may make a batch of nothing, to keep the ranks in step.
        self._offers_empty = offers_empty

    def __call__(self, samples: list[Any]) -> Any:
        if len(samples):
            return self._collate(samples)
        try:
            return self._collate(samples) if self._offers_empty else NoBatch
        except Exception:
            return NoBatch
