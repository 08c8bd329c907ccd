"""An object as a file: seekable through the daemon, or copied to a temporary path."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cacheproxy._client.arguments import offset
from cacheproxy._client.blocks import blank
from cacheproxy._client.connections import Answer
from cacheproxy._client.direct import Direct
from cacheproxy._client.direct_blocks import DirectBlocks
from cacheproxy._client.objects import ObjectInfo, RemoteObject
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.ranges import OPENING_BYTES, ByteRange
from cacheproxy._protocol.urls import plain_suffix

# The least that a request fetches. It costs little more than a single byte does.
_BUFFER_BYTES = 32 * 2**10
_MAX_READ_AHEAD_BYTES = 4 * 2**20
# In place, more would save little, and no longer fit the processor's cache.
_IN_PLACE_BYTES = 256 * 2**10


class _PinnedReader(io.RawIOBase):
    """One version's bytes. It holds no connection between reads, so it may be left open.

    What it cannot read in place comes over HTTP, through a window. That grows while each read
    starts where the last ended, and stops at a jump.
    """

    mode = "rb"

    def __init__(self, remote: RemoteObject, blocks: DirectBlocks, head: bytes) -> None:
        self.name = blocks.info.url
        self._remote = remote
        self._info = blocks.info
        self._blocks = blocks
        self._position = 0
        self._window = memoryview(head)
        self._window_start = 0
        self._fetched_to = self._run_bytes = len(head)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, distance: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._info.size}
        if whence not in bases:
            raise io.UnsupportedOperation(f"whence is 0, 1 or 2, not {whence}")
        position = bases[whence] + offset(distance)
        if position < 0:
            # As for a local file. zipfile, for one, relies on an OSError here.
            raise OSError(f"cannot seek to {position}, before the start of the object")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        view = memoryview(buffer).cast("B")[: max(0, self._info.size - start)]
        if not view:
            return 0
        if held := self._held():
            count = min(len(view), len(held))
            view[:count] = held[:count]
        else:
            if start != self._fetched_to:
                self._run_bytes = 0
            fetched = self._read_in_place(view, start) or self._fetch(view, start)
            self._fetched_to = start + fetched
            self._run_bytes += fetched
            count = min(len(view), fetched)
        self._position += count
        return count

    def readall(self) -> bytes:
        if self._blocks.may_be_of_use:
            return self._read_rest_in_parts()
        data = self._held()
        if self._position + len(data) < self._info.size:
            # Asking again for what is held is cheaper than copying a large rest to join it.
            rest = ByteRange(self._position, self._info.size)
            self._blocks.report()
            body = self._remote.get(rest, Answer.read_rest, self._info.etag)
        else:
            body = bytes(data)
        self._position += len(body)
        return body

    def close(self) -> None:
        self._window = memoryview(b"")
        super().close()
        self._blocks.close()

    def _read_rest_in_parts(self) -> bytes:
        start = self._position
        rest = blank(max(0, self._info.size - start))
        try:
            while self._position < self._info.size:
                self.readinto(rest.getbuffer()[self._position - start :])
        except BaseException:
            self._position = start
            raise
        return rest.getvalue()

    def _read_in_place(self, view: memoryview, start: int) -> int:
        """Like ``_fetch``, as far as one file goes. 0 if the bytes must come over HTTP."""
        ahead = min(self._run_bytes, _IN_PLACE_BYTES, self._info.size - start)
        if ahead < 4 * len(view):
            return self._blocks.readinto(view, start, self._fetched_to, self._run_bytes)
        window = blank(ahead).getbuffer()
        count = self._blocks.readinto(window, start, self._fetched_to, self._run_bytes)
        self._window, self._window_start = window[:count], start
        view[:count] = self._window[: len(view)]
        return count

    def _fetch(self, view: memoryview, start: int) -> int:
        """Fill ``view`` over HTTP. The count of bytes includes those that were read ahead."""
        self._blocks.report()
        ahead = min(2 * self._run_bytes, _MAX_READ_AHEAD_BYTES)
        end = min(start + max(ahead, len(view)), self._info.size)
        byte_range, etag = ByteRange(start, end), self._info.etag
        if end - start == len(view):
            self._remote.get(byte_range, lambda answer: answer.fill(view), etag)
        else:
            self._window = memoryview(self._remote.get(byte_range, Answer.read_rest, etag))
            self._window_start = start
            view[:] = self._window[: len(view)]
        return end - start

    def _held(self) -> memoryview:
        """What the window has from the position on."""
        skip = self._position - self._window_start
        return self._window[skip:] if skip >= 0 else self._window[:0]


class ObjectFile(io.BufferedReader):
    """A seekable file that reads one version of an object, or raises ``ObjectChangedError``.

    ``info`` describes that version. Opening fetches the first 256 KiB, and read-ahead grows to
    4 MiB while reads are sequential. It holds no connection, and cannot be pickled.
    """

    info: ObjectInfo

    def __init__(self, remote: RemoteObject, direct: Direct) -> None:
        blocks, head = None, b""
        if direct.expects_large and not remote.fresh:
            blocks = DirectBlocks.open(direct, remote.url, remote.job)
        if blocks is None:
            info, head = remote.read_head(OPENING_BYTES)
            blocks = DirectBlocks(direct, info, remote.job)
        self.info = blocks.info
        direct.note_size(self.info.size)
        super().__init__(_PinnedReader(remote, blocks, head), _BUFFER_BYTES)


def open_file(
    remote: RemoteObject,
    direct: Direct,
    mode: str,
    encoding: str | None,
    errors: str | None,
    newline: str | None,
) -> ObjectFile | io.TextIOWrapper:
    if mode in ("r", "rt"):
        return io.TextIOWrapper(
            ObjectFile(remote, direct), encoding or "utf-8-sig", errors, newline
        )
    if mode != "rb":
        raise InvalidRequestError(
            f"cannot open an object in mode {mode!r}: use 'rb', 'r', 'wb', 'w', 'xb' or 'x'"
        )
    return ObjectFile(remote, direct)


@contextmanager
def temporary_copy(
    remote: RemoteObject, url: str, folder: str | os.PathLike[str] | None
) -> Iterator[str]:
    """The path of a private copy."""
    descriptor, path = tempfile.mkstemp(plain_suffix(url), "cacheproxy-", folder)
    pid = os.getpid()
    try:
        with open(descriptor, "wb") as file:
            remote.copy_to(file)
        yield path
    finally:
        if pid == os.getpid():
            with suppress(FileNotFoundError):
                os.unlink(path)
