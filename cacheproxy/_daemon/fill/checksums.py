"""The origins' checksums, over a whole object or put together from its blocks."""

import base64
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import anycrc

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._protocol.errors import IntegrityError
from cacheproxy._protocol.urls import shown


class _Crc(NamedTuple):
    width_bytes: int
    model: Any


_CRCS = {
    "crc32c": _Crc(4, anycrc.Model("CRC32-ISCSI")),
    "crc64nvme": _Crc(8, anycrc.Model("CRC64-NVME")),
    "crc32": _Crc(4, anycrc.Model("CRC32-ISO-HDLC")),
}
CRC_NAMES = tuple(_CRCS)
_CHEAPEST_FIRST = (*CRC_NAMES, "sha256", "sha1", "md5")


class Checksum(NamedTuple):
    algorithm: str
    base64: str

    @classmethod
    def of(cls, info: ObjectInfo) -> "Checksum | None":
        """The one that is cheapest to check."""
        known = dict(info.checksums)
        return next((cls(name, known[name]) for name in _CHEAPEST_FIRST if name in known), None)

    def check(self, url: str, digest: bytes) -> None:
        if base64.b64encode(digest).decode() != self.base64:
            raise mismatch(url, f"its {self.algorithm} checksum")


class Digest:
    """Running checksums of one stretch of bytes."""

    def __init__(self, algorithms: Iterable[str]) -> None:
        self.crcs: dict[str, int] = {}
        self._hashes: dict[str, Any] = {}
        for name in algorithms:
            if name in _CRCS:
                self.crcs[name] = 0
            else:
                self._hashes[name] = hashlib.new(name, usedforsecurity=False)

    def update(self, piece: bytes | bytearray) -> None:
        for name, value in self.crcs.items():
            self.crcs[name] = _CRCS[name].model.calc(piece, value)
        for running in self._hashes.values():
            running.update(piece)

    def value(self, algorithm: str) -> bytes | None:
        if algorithm in self.crcs:
            return self.crcs[algorithm].to_bytes(_CRCS[algorithm].width_bytes)
        return self._hashes[algorithm].digest() if algorithm in self._hashes else None

    def in_base64(self) -> dict[str, str]:
        """Every checksum as headers give it, by algorithm."""
        names = (*self.crcs, *self._hashes)
        return {name: base64.b64encode(self.value(name) or b"").decode() for name in names}

    def copy(self) -> "Digest":
        twin = Digest(())
        twin.crcs = dict(self.crcs)
        twin._hashes = {name: running.copy() for name, running in self._hashes.items()}
        return twin


def combined(algorithm: str, parts: Iterable[tuple[int, int]]) -> bytes:
    """The CRC of parts in a row, each given by its own CRC and its length."""
    crc, value = _CRCS[algorithm], 0
    for part, length in parts:
        value = crc.model.combine(value, part, length)
    return value.to_bytes(crc.width_bytes)


def mismatch(url: str, what: str) -> IntegrityError:
    return IntegrityError(
        f"the bytes that the origin sent for {shown(url)} do not match {what}: try again, and "
        "check any proxy on the way"
    )
