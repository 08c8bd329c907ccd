"""Warns, once, of a PyTorch dataset whose reads nothing prefetches.

Now and then it asks the daemon whether any manifest names what a dataset is about to read, so the
cause does not matter. It lies in the client, since a program may never import ``cacheproxy.torch``.
"""

import hashlib
import inspect
import os
import sys
import tempfile
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any
from urllib.parse import urlencode

from cacheproxy._client.arguments import Entry
from cacheproxy._client.transport import Transport
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import check_url, shown

_READS_PER_LOOK = 8
_MOST_LOOKS_PER_REQUEST = 64
# More than one, so that a few samples in a notebook pass.
_DOUBTS_TO_WARN = 3
# A daemon that has restarted knows no manifest until the trainer posts it again.
_RESTART_GRACE_S = 30.0
_LOADER_PACKAGES = ("torch.utils.data.", "torchdata.")


class NoManifestWarning(UserWarning):
    """A dataset is being read in an order that the daemon was not told, so without prefetch."""


def is_switched_off() -> bool:
    return os.environ.get("CACHEPROXY_PREDICT") == "0"


@dataclass
class _Record:
    """Of one dataset."""

    has_warned: bool = False
    doubts: int = 0
    looks: int = 0
    looks_per_request: int = 1
    last_url: str | None = None
    instance: str | None = None
    quiet_until: float = 0.0


class _Watch:
    def __init__(self) -> None:
        self._reads = 0
        self._records: dict[int, _Record] = {}

    def note_reads(self, transport: Transport, entries: Sequence[Entry]) -> None:
        self._reads += len(entries)
        if self._reads < _READS_PER_LOOK or "torch.utils.data" not in sys.modules:
            return
        self._reads = 0
        if (dataset := _indexed_dataset()) is None or is_switched_off():
            return
        record = self._record_of(dataset)
        record.looks += 1
        url = entries[0][0] if isinstance(entries[0], tuple) else entries[0]
        # An object that every sample reads is cached after the first.
        if record.has_warned or record.looks < record.looks_per_request or url == record.last_url:
            return
        record.looks, record.last_url = 0, url
        if _is_expected(transport, url, record):
            record.doubts = max(0, record.doubts - 1)
            if not record.doubts:
                record.looks_per_request = min(
                    2 * record.looks_per_request, _MOST_LOOKS_PER_REQUEST
                )
            return
        record.doubts, record.looks_per_request = record.doubts + 1, 1
        if record.doubts >= _DOUBTS_TO_WARN and self.claim_warning(dataset):
            warnings.warn(
                f"{type(dataset).__qualname__} reads objects that no manifest names, such as "
                f"{shown(url)}, so each cold read waits for the bucket. Import cacheproxy.torch "
                "and read it in a DataLoader; give a dataset of your own a method "
                "sample_urls(index) that names all that it reads, or pass it to "
                "cacheproxy.torch.prefetched()",
                NoManifestWarning,
                stacklevel=4,
            )

    def claim_warning(self, dataset: Any, *, has_workers: bool = False) -> bool:
        """True for the first of a trainer's processes that would warn of ``dataset``."""
        record = self._record_of(dataset)
        had_warned, record.has_warned = record.has_warned, True
        is_worker = sys.modules["torch.utils.data"].get_worker_info() is not None
        is_first = not (is_worker or has_workers) or _leave_mark(type(dataset).__qualname__)
        return not had_warned and is_first

    def _record_of(self, dataset: Any) -> _Record:
        if (record := self._records.get(id(dataset))) is None:
            record = self._records[id(dataset)] = _Record()
            with suppress(TypeError):
                weakref.finalize(dataset, self._records.pop, id(dataset), None)
        return record


watch = _Watch()


def _is_expected(transport: Transport, url: str, record: _Record) -> bool:
    """Also true if that cannot be told. The read itself reports what is wrong."""
    try:
        check_url(str(url))
        answer = transport.call("GET", f"/v1/expected?{urlencode({'url': url})}", patient=False)
    except CacheProxyError:
        return True
    if record.instance not in (None, transport.instance):
        record.quiet_until = time.monotonic() + _RESTART_GRACE_S
    record.instance = transport.instance
    return answer["expected"] or time.monotonic() < record.quiet_until


def _indexed_dataset() -> Any:
    """The outermost dataset that is being indexed: torch's kind, or any that a loader indexes."""
    outermost = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name in ("__getitem__", "__getitems__") and code.co_argcount:
            outermost = frame.f_locals.get(code.co_varnames[0])
        elif outermost is not None and _is_in_loader(frame):
            return outermost
    return outermost if isinstance(outermost, sys.modules["torch.utils.data"].Dataset) else None


def _is_in_loader(frame: FrameType) -> bool:
    """A comprehension may be that of one of torch's wrappers."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_LOADER_PACKAGES) and not frame.f_code.co_name.startswith("<")


def _leave_mark(name: str) -> bool:
    """False if it is there. Workers come anew for each epoch, and share only the trainer's key."""
    key = sys.modules["multiprocessing"].current_process().authkey
    mark = hashlib.sha256(bytes(key) + name.encode()).hexdigest()[:16]
    try:
        os.close(os.open(f"{tempfile.gettempdir()}/cacheproxy-{mark}", os.O_CREAT | os.O_EXCL))
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
