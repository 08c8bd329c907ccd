"""Warns, once, of a PyTorch dataset whose reads nothing prefetches.

It lies in the client, since such a program may never import ``cacheproxy.torch``.
"""

import hashlib
import inspect
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

# The stack is looked at once in this many reads. It takes two looks to warn, so that a few
# samples in a notebook pass.
_READS_PER_LOOK = 8
_LOADER_PACKAGES = ("torch.utils.data.", "torchdata.")


class NoManifestWarning(UserWarning):
    """A dataset is being read in an order that the daemon was not told, so without prefetch."""


class _Watch:
    def __init__(self) -> None:
        # Given a loader's dataset. cacheproxy.torch replaces it.
        self.needs_no_warning: Callable[[Any], bool] = lambda dataset: False
        self._reads = 0
        self._suspect_id: int | None = None
        self._warned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def note_reads(self, count: int) -> None:
        """Of reads that name no job, by a client that has none."""
        self._reads += count
        if self._reads < _READS_PER_LOOK or "torch.utils.data" not in sys.modules:
            return
        self._reads = 0
        dataset, is_in_loader = _indexed_dataset()
        if dataset is None or (is_in_loader and self.needs_no_warning(dataset)):
            self._suspect_id = None
        elif self._suspect_id != id(dataset):
            self._suspect_id = id(dataset)
        elif self._warned.get(id(dataset)) is not dataset:
            with suppress(TypeError):
                self._warned[id(dataset)] = dataset
            _warn(dataset)


watch = _Watch()


def _indexed_dataset() -> tuple[Any, bool]:
    """The outermost dataset that is being indexed, if any, and whether a loader does that."""
    outermost = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name in ("__getitem__", "__getitems__") and code.co_argcount:
            outermost = frame.f_locals.get(code.co_varnames[0])
        # A comprehension may be that of one of torch's wrappers.
        elif outermost is not None and not code.co_name.startswith("<") and _is_loader(frame):
            return outermost, True
    is_dataset = isinstance(outermost, sys.modules["torch.utils.data"].Dataset)
    return outermost if is_dataset else None, False


def _is_loader(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_LOADER_PACKAGES)


def _warn(dataset: Any) -> None:
    name = type(dataset).__qualname__
    if sys.modules["torch.utils.data"].get_worker_info() is None or _is_first_worker_to_warn(name):
        warnings.warn(
            f"{name} is read with no manifest, so each cold read waits for the bucket. Import "
            "cacheproxy.torch and read it in a DataLoader; give a dataset of your own a method "
            "sample_urls(index), or pass it to cacheproxy.torch.prefetched()",
            NoManifestWarning,
            stacklevel=5,
        )


def _is_first_worker_to_warn(name: str) -> bool:
    """Workers share only the trainer's key, and come anew for each epoch. So they leave a file."""
    key = sys.modules["multiprocessing"].current_process().authkey
    mark = hashlib.sha256(bytes(key) + name.encode()).hexdigest()[:16]
    try:
        os.close(os.open(f"{tempfile.gettempdir()}/cacheproxy-{mark}", os.O_CREAT | os.O_EXCL))
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
