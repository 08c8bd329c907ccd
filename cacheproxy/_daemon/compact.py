"""An ``ObjectInfo`` as the index and the catalogue keep it: what is its own, and what is common.

Whole folders have the same common part, which is kept once.
"""

import re
from binascii import a2b_base64, b2a_base64
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

from msgspec import msgpack

from cacheproxy._daemon.model import ObjectInfo

_COMMON_HEADERS = frozenset(
    {
        "cache-control",
        "content-encoding",
        "content-language",
        "content-type",
        "x-amz-server-side-encryption",
        "x-amz-server-side-encryption-aws-kms-key-id",
        "x-amz-server-side-encryption-bucket-key-enabled",
        "x-amz-storage-class",
        "x-goog-encryption-kms-key-name",
        "x-goog-metageneration",
        "x-goog-storage-class",
    }
)
_MD5 = re.compile(r'"[0-9a-f]{32}"')
_LAST_SECOND = 2**32 - 1


class Common(NamedTuple):
    # Of the endpoint that the objects came from.
    tag: str
    folder: str
    # Of their keys, such as ".jpg".
    suffix: str
    complete: bool
    algorithms: tuple[str, ...]
    # Where a value is None, each object has its own.
    headers: tuple[tuple[str, str | None], ...]


_encode = msgpack.Encoder().encode
_decode_own = msgpack.Decoder(list[Any]).decode
_pack_common = lru_cache(maxsize=1024)(_encode)
unpack_common = lru_cache(maxsize=1024)(msgpack.Decoder(Common).decode)


def whole_seconds(modified_at: float) -> int:
    """Rounded up, so that an object is never trusted for longer."""
    return ceil(modified_at) if 0 < modified_at < _LAST_SECOND else _LAST_SECOND * (modified_at > 0)


def compact(tag: str, folder: str, suffix: str, info: ObjectInfo) -> tuple[bytes, bytes]:
    """The common part and the own part, which leave out the size and the ``whole_seconds``."""
    version = info.version
    own: list[Any] = [bytes.fromhex(version[1:-1]) if _MD5.fullmatch(version) else version]
    own += [_raw(value) for _, value in info.checksums]
    own += [value for name, value in info.headers if name not in _COMMON_HEADERS]
    if info.etag != version or info.modified_at != whole_seconds(info.modified_at):
        own += info.etag, info.modified_at
    algorithms = tuple([name for name, _ in info.checksums])
    headers = tuple([(name, it if name in _COMMON_HEADERS else None) for name, it in info.headers])
    return _pack_common((tag, folder, suffix, info.complete, algorithms, headers)), _encode(own)


def version_in(own: bytes | bytearray) -> str:
    return _version(_decode_own(own)[0])


def expand(common: bytes, own: bytes | bytearray, size: int, modified_s: int) -> ObjectInfo:
    _, _, _, complete, algorithms, shared = unpack_common(common)
    values = iter(_decode_own(own))
    version = _version(next(values))
    checksums = tuple([(name, _text(next(values))) for name in algorithms])
    headers = tuple([(name, next(values) if it is None else it) for name, it in shared])
    etag, modified_at = next(values, version), next(values, float(modified_s))
    return ObjectInfo(size, version, etag, modified_at, checksums, headers, complete)


def _version(packed: bytes | str) -> str:
    return packed if isinstance(packed, str) else f'"{packed.hex()}"'


def _raw(text: str) -> bytes | str:
    try:
        return raw if _text(raw := a2b_base64(text)) == text else text
    except ValueError:
        return text


def _text(raw: bytes | str) -> str:
    return raw if isinstance(raw, str) else b2a_base64(raw, newline=False).decode()
