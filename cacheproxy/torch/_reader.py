"""How a dataset gets its bytes: a batch in one round trip, in whichever process it finds itself."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import context, sharedctypes
from typing import Any, TypeAlias

from torch.utils.data import get_worker_info

from cacheproxy._client.arguments import Entry
from cacheproxy._client.client import Client
from cacheproxy._protocol.errors import CacheProxyError, NotFoundError
from cacheproxy._protocol.urls import shown
from cacheproxy.torch._entries import is_in_bucket, location_of

_LOGGED_SKIPS = 10
_PROCESS_SLOTS = 256

_Outcome: TypeAlias = bytes | CacheProxyError | OSError

_log = logging.getLogger("cacheproxy")


class _Tally:
    """A count that a loader's workers add to. Each has a slot of its own, so none needs a lock."""

    def __init__(self, start: int = 0) -> None:
        self._slots = sharedctypes.RawArray("q", _PROCESS_SLOTS)
        self._slots[0] = start

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Shared memory can only be handed to a process that is being started.
        if context.get_spawning_popen() is None:
            return _Tally, (self.total,)
        return _Tally, (), self.__dict__

    @property
    def total(self) -> int:
        return sum(self._slots[:])

    def add(self) -> None:
        worker = get_worker_info()
        self._slots[0 if worker is None else (worker.id + 1) % _PROCESS_SLOTS] += 1


class Reader:
    def __init__(self, client: Client | None, *, skip_missing: bool, reads_bucket: bool) -> None:
        self.client = client or Client()
        self.skip_missing = skip_missing
        self.reads_bucket = reads_bucket
        self.skips = _Tally()
        # Set for each loader, before its workers take their copies.
        self.job: str | None = None
        # By thread: the batch that is being decoded.
        self._batches: dict[int, dict[Entry, _Outcome]] = {}

    def read(self, entry: Entry) -> bytes:
        outcome = self._batches.get(threading.get_ident(), {}).get(entry)
        if outcome is None:
            outcome = self._read_all([entry])[entry]
        if isinstance(outcome, bytes):
            return outcome
        url, message = location_of(entry), str(outcome)
        if not isinstance(outcome, CacheProxyError):
            raise outcome
        raise type(outcome)(message if url in message else f"{shown(url, 1300)}: {message}")

    @contextmanager
    def batch(self, samples: Sequence[Sequence[Entry]]) -> Iterator[list[bool]]:
        """Fetch the samples' entries for ``read`` to hand out. Gives which samples to keep."""
        outcomes = self._read_all([entry for sample in samples for entry in sample])
        self._batches[threading.get_ident()] = outcomes
        try:
            yield [not self._skips(sample, outcomes) for sample in samples]
        finally:
            del self._batches[threading.get_ident()]

    def _read_all(self, entries: list[Entry]) -> dict[Entry, _Outcome]:
        remote = list(filter(is_in_bucket, entries))
        bodies = self.client.read_many(remote, job=self.job, return_exceptions=True)
        outcomes: dict[Entry, _Outcome] = dict(zip(remote, bodies, strict=True))
        outcomes.update((it, _read_file(it)) for it in entries if it not in outcomes)
        return outcomes

    def _skips(self, entries: Sequence[Entry], outcomes: dict[Entry, _Outcome]) -> bool:
        if not self.skip_missing:
            return False
        # A missing bucket is a slip in the URL, and no reason to skip a whole dataset.
        missing = [it for it in entries if type(outcomes[it]) in (NotFoundError, FileNotFoundError)]
        if not missing:
            return False
        self.skips.add()
        if self.skips.total <= _LOGGED_SKIPS:
            location = shown(location_of(missing[0]), 1300)
            _log.warning("skipped a sample, since %s is missing", location)
        return True


def _read_file(entry: Entry) -> bytes | OSError:
    path, start, end = (entry, 0, None) if isinstance(entry, str) else entry
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(min(start, size))
            return file.read(None if end is None or end >= size else end - start)
    except OSError as error:
        return error
