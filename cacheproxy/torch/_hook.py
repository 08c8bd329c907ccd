"""Every use of torch's private names: three methods of the base class of its loaders' iterators.

Lightning, Accelerate, Hugging Face's Trainer and torchdata all draw indices through
``_next_index``, after their sharding, skipping and resuming. Nothing public sees that final order.
"""

import functools
import warnings
from typing import Any

from torch.utils.data import dataloader

from cacheproxy._client.unplanned import NoManifestWarning
from cacheproxy.torch._empty_batches import NoBatch, collate_for
from cacheproxy.torch._follower import Follower

_FOLLOWER = "_cacheproxy_follower"


def install() -> None:
    try:
        base: Any = dataloader._BaseDataLoaderIter
        start, next_index, next_batch = base.__init__, base._next_index, base.__next__
    except AttributeError as error:
        _warn_of_unknown_torch(error)
        return

    @functools.wraps(start)
    def start_following(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        # Workers start after this, so their copies of the dataset have the job's name.
        start(self, loader, *args, **kwargs)
        try:
            self._collate_fn = collate_for(loader, self._collate_fn)
            self._sampler_iter  # noqa: B018
        except AttributeError as error:
            _warn_of_unknown_torch(error)
            return
        if follower := Follower.of(loader):
            setattr(self, _FOLLOWER, follower)

    @functools.wraps(next_index)
    def follow_index(self: Any) -> Any:
        follower: Follower | None = getattr(self, _FOLLOWER, None)
        if follower is None:
            return next_index(self)
        # Another iterator of the sampler means a new epoch, or a resume.
        if self._sampler_iter is not follower.items:
            self._sampler_iter = follower.begin_epoch(self._sampler_iter)
        try:
            item = next_index(self)
        except StopIteration:
            follower.end_epoch()
            raise
        follower.note_drawn(item)
        return item

    @functools.wraps(next_batch)
    def next_filled_batch(self: Any) -> Any:
        while (batch := next_batch(self)) is NoBatch:
            pass
        return batch

    base.__init__ = start_following
    base._next_index = follow_index
    base.__next__ = next_filled_batch


def _warn_of_unknown_torch(error: AttributeError) -> None:
    warnings.warn(
        f"cacheproxy cannot follow the loaders of this version of torch ({error}), so nothing is "
        "prefetched: upgrade cacheproxy",
        NoManifestWarning,
        stacklevel=2,
    )
