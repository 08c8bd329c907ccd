"""Compares local bytes with the checksum that an origin holds for a whole object."""

import base64
import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO, NamedTuple

_PIECE_BYTES = 2**20

# Each with the bytes in its result.
_CRCS: dict[str, tuple[Callable[[bytes, int], int], int]] = {"crc32": (zlib.crc32, 4)}
# An install without the daemon's dependencies has only the standard library's algorithms.
with suppress(ImportError):
    from anycrc import Model

    _CRCS |= {"crc32c": (Model("CRC32-ISCSI").calc, 4), "crc64nvme": (Model("CRC64-NVME").calc, 8)}

_FASTEST_FIRST = (*_CRCS, "sha256", "sha1", "md5")


class Checksum(NamedTuple):
    algorithm: str
    base64: str

    def matches(self, *files: BinaryIO) -> bool:
        """Whether this is the checksum of the files' bytes, one after the other."""
        if self.algorithm in _CRCS:
            update, width = _CRCS[self.algorithm]
            crc = 0
            for piece in _pieces(files):
                crc = update(piece, crc)
            digest = crc.to_bytes(width)
        else:
            hasher = hashlib.new(self.algorithm, usedforsecurity=False)
            for piece in _pieces(files):
                hasher.update(piece)
            digest = hasher.digest()
        return base64.b64encode(digest).decode() == self.base64


def usable_checksum(by_algorithm: Mapping[str, str]) -> Checksum | None:
    usable = (Checksum(name, by_algorithm[name]) for name in _FASTEST_FIRST if name in by_algorithm)
    return next(usable, None)


def _pieces(files: Iterable[BinaryIO]) -> Iterator[bytes]:
    for file in files:
        file.seek(0)
        while piece := file.read(_PIECE_BYTES):
            yield piece
