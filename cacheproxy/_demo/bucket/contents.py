"""Where an object's bytes come from: memory, a file, or a formula."""

import base64
import functools
import hashlib
import itertools
import os
import random
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import anycrc

Algorithm = Literal["crc32", "crc32c", "crc64nvme", "md5", "sha1", "sha256"]

_ISCSI, _NVME, _ZIP = map(anycrc.Model, ("CRC32-ISCSI", "CRC64-NVME", "CRC32-ISO-HDLC"))
_CRCS = {
    "crc32": (_ZIP.calc, _ZIP.combine, 4),
    "crc32c": (_ISCSI.calc, _ISCSI.combine, 4),
    "crc64nvme": (_NVME.calc, _NVME.combine, 8),
}
# A prime, so that bytes from the wrong block never look right, whatever the block size.
_PERIOD_BYTES = 1_048_573
_SEED_STRIDE = 648_055


class Content:
    """Bytes that can be read in any range."""

    size: int

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        """The bytes from ``start`` up to ``end``, cut to the size as a slice is."""
        end = self.size if end is None else min(end, self.size)
        return self._read(start, end) if start < end else b""

    def checksum(self, algorithm: Algorithm) -> str:
        """The checksum of all the bytes, in base64 as both stores give it."""
        if algorithm in _CRCS:
            digest = self._crc(algorithm).to_bytes(_CRCS[algorithm][2])
        else:
            hasher = hashlib.new(algorithm, usedforsecurity=False)
            for piece in self._pieces():
                hasher.update(piece)
            digest = hasher.digest()
        return base64.b64encode(digest).decode()

    def _read(self, start: int, end: int) -> bytes:
        raise NotImplementedError

    def _pieces(self) -> Iterator[bytes]:
        return (self.read(at, at + 2**20) for at in range(0, self.size, 2**20))

    def _crc(self, algorithm: Algorithm) -> int:
        crc = 0
        for piece in self._pieces():
            crc = _CRCS[algorithm][0](piece, crc)
        return crc


class InMemory(Content):
    def __init__(self, body: bytes) -> None:
        self._body = body
        self.size = len(body)

    def _read(self, start: int, end: int) -> bytes:
        return self._body[start:end]


NOTHING = InMemory(b"")


class OnDisk(Content):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = path.stat().st_size

    def _read(self, start: int, end: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)


class Spooled(Content):
    """A large upload, in a file that has no name and lasts as long as this does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def append(self, data: bytes) -> None:
        self.size += self._file.write(data)

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, start)


class Slice(Content):
    def __init__(self, whole: Content, start: int, end: int) -> None:
        self._whole = whole
        self._start = start
        self.size = end - start

    def _read(self, start: int, end: int) -> bytes:
        return self._whole.read(self._start + start, self._start + end)


class Joined(Content):
    """Several contents, one after another."""

    def __init__(self, parts: Sequence[Content]) -> None:
        self.parts = list(parts)
        self._starts = [0, *itertools.accumulate(part.size for part in parts)]
        self.size = self._starts[-1]

    def _read(self, start: int, end: int) -> bytes:
        pieces = []
        for index in range(bisect_right(self._starts, start) - 1, len(self.parts)):
            offset = self._starts[index]
            if offset >= end:
                break
            pieces.append(self.parts[index].read(max(0, start - offset), end - offset))
        return b"".join(pieces)


class Synthetic(Content):
    """Random-looking bytes that cost no memory, and whose CRCs cost no time, at any size.

    They depend on the seed and the offset alone, so another process can check what it read.
    The first million seeds all give different bytes.
    """

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size = size
        self.seed = seed

    def matches(self, data: bytes | bytearray | memoryview, start: int = 0) -> bool:
        """Whether ``data`` is what the object holds at ``start``."""
        at = start
        view = memoryview(data)
        for piece in self._views(start, min(start + len(view), self.size)):
            if bytes(piece) != bytes(view[at - start : at - start + len(piece)]):
                return False
            at += len(piece)
        return at == start + len(view)

    def _views(self, start: int, end: int) -> Iterator[memoryview]:
        phase = (self.seed * _SEED_STRIDE + start) % _PERIOD_BYTES
        for at in range(start, end, _PERIOD_BYTES):
            yield _two_periods()[phase : phase + min(_PERIOD_BYTES, end - at)]

    def _read(self, start: int, end: int) -> bytes:
        return b"".join(self._views(start, end))

    def _crc(self, algorithm: Algorithm) -> int:
        crc_of, combine, _ = _CRCS[algorithm]
        periods, rest_bytes = divmod(self.size, _PERIOD_BYTES)
        crc = 0
        if periods:
            run_crc, run_bytes = crc_of(self.read(0, _PERIOD_BYTES)), _PERIOD_BYTES
            for bit in range(periods.bit_length()):
                if periods >> bit & 1:
                    crc = combine(crc, run_crc, run_bytes)
                run_crc, run_bytes = combine(run_crc, run_crc, run_bytes), 2 * run_bytes
        return int(crc_of(self.read(0, rest_bytes), crc))


@functools.cache
def _two_periods() -> memoryview:
    return memoryview(random.Random(0).randbytes(_PERIOD_BYTES) * 2)
