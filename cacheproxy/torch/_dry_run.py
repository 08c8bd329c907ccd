"""Learns which objects ``dataset[index]`` reads by calling it, with reads that give no bytes.

It changes the client's modules, so it runs only in an isolated child.
"""

import inspect
import os
import sys
import time
from collections.abc import Generator, Sequence
from types import FrameType
from typing import Any, BinaryIO

from cacheproxy._client import client, copies, unplanned
from cacheproxy._client.arguments import Entry
from cacheproxy._client.direct import Direct
from cacheproxy._client.objects import ObjectInfo, RemoteObject
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy.torch._isolation import isolated

# A loop that retries an empty body never ends.
_MAX_READS = 4096
_MAX_PAUSES = 4
_PROBES = 32


class _Stop(BaseException):
    """Ends a sample. No ``except Exception`` of the dataset's holds it up."""


class DryRun:
    """A dataset's ``sample_urls``."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._reads_anything: bool | None = None

    def __call__(self, index: Any) -> Sequence[Entry]:
        if not isolated.is_set():
            raise InvalidRequestError(
                "a dry run is made only in the copy of the process that predicts a loader's order, "
                "so not with lookahead=: drop that, or write a method sample_urls(index)"
            )
        if self._reads_anything is False:
            return ()
        entries = _Sample(self._dataset, index).entries
        self._reads_anything = self._reads_anything or bool(entries) or self._probe()
        return entries

    def _probe(self) -> bool:
        """On local files the calls do all their work, so they are not made for a whole epoch."""
        length = len(self._dataset)
        indices = {*range(0, length, -(-length // _PROBES)), length - 1}
        samples = [_Sample(self._dataset, index) for index in indices]
        if any(sample.entries for sample in samples):
            return True
        if all(sample.failure for sample in samples):
            raise InvalidRequestError(f"the dry run fails before any read: {samples[0].failure!r}")
        return False


class _Sample:
    """One call of the dataset, and the reads that it makes before it first meets an exception.

    Later reads are retries, mostly of other samples, that real bytes would not have caused.
    """

    current: "_Sample"

    def __init__(self, dataset: Any, index: Any) -> None:
        self.entries: list[Entry] = []
        self.failure: BaseException | None = None
        self._has_failed = False
        self._stops = self._pauses = 0
        self._frame = inspect.currentframe()
        _Sample.current = self
        if sys.gettrace() is not _trace_nothing:
            _replace_reads()
            sys.settrace(_trace_nothing)
        try:
            dataset[index]
        except (Exception, _Stop) as error:
            self.failure = error.with_traceback(None)
        self._frame = None

    def note(self, entries: Sequence[Entry]) -> None:
        if self._has_failed or len(self.entries) >= _MAX_READS:
            self._stops += 1
            raise _Stop
        self.entries += entries
        frame = inspect.currentframe()
        while (frame := frame and frame.f_back) and frame is not self._frame:
            if not frame.f_globals.get("__name__", "").startswith("cacheproxy."):
                frame.f_trace, frame.f_trace_lines = self._trace, False

    def note_pause(self) -> None:
        """It is skipped. Several are a wait for something that cannot happen here."""
        if self._frame is not None:
            self._pauses += 1
            self._has_failed = self._has_failed or self._pauses > _MAX_PAUSES
            self.note([])

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and argument[0] is not StopIteration:
            self._has_failed = True
            # A bare `except:` has swallowed a stop. The next comes from within that branch.
            frame.f_trace_lines = self._stops > 1
        elif event == "line":
            raise _Stop
        return self._trace


class _EmptyObject(RemoteObject):
    def __init__(self, transport: Any, url: str, **options: Any) -> None:
        super().__init__(transport, url, **options)
        self._empty = ObjectInfo(url, 0, '""', None)
        # Noted at once, since a read into a local file is refused before it starts.
        _Sample.current.note([url])

    def stat(self) -> ObjectInfo:
        _Sample.current.entries.pop()
        return self._empty

    def read(self, start: int | None, end: int | None) -> bytes:
        first = int(start or 0)
        if (start, end) != (None, None) and first >= 0 and (end is None or first < end):
            _Sample.current.entries[-1] = (self._empty.url, first, end and int(end))
        return b""

    def readinto(self, view: memoryview, start: int | None, end: int | None) -> int:
        return len(self.read(start, end))

    def copy_to(self, file: BinaryIO) -> ObjectInfo:
        return self._empty

    def read_head(self, length: int) -> tuple[ObjectInfo, bytes]:
        return self._empty, b""


def _read_batch(_: Any, entries: Sequence[Entry], **options: Any) -> Generator[bytes, None, None]:
    _Sample.current.note(entries)
    return (b"" for _ in entries)


def _empty_file(_: Any, url: str) -> str:
    # A library may ask several times for the path that it reads once.
    _Sample.current.note([] if url in _Sample.current.entries else [url])
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("cacheproxy."):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") == "PIL.Image":
        # It would raise the same kind, after importing and trying each of its formats.
        raise OSError("the file is empty in a dry run")
    return os.devnull


def _replace_reads() -> None:
    """Below the client's methods, since a dataset may hold one of those already."""
    vars(client).update(RemoteObject=_EmptyObject, read_batch=_read_batch)
    vars(copies).update(read_only_file=_empty_file)
    Direct.is_usable = Direct.is_enabled = False  # type: ignore[method-assign, assignment]
    vars(unplanned.watch).update(note_reads=lambda *_: None)
    time.sleep = lambda seconds: _Sample.current.note_pause()


def _trace_nothing(*_: Any) -> None:
    """A frame's own trace function is called only while the thread has one."""
