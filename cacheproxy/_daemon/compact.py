"""An ``ObjectInfo`` as the index keeps it, in half the memory of its plain packing."""

import re
from functools import lru_cache
from typing import Any

from msgspec import msgpack

from cacheproxy._daemon.model import ObjectInfo

Pairs = tuple[tuple[str, str], ...]

# Whole datasets have the same values for these.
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

_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(tuple[Any, str | None, float, Pairs, Pairs, bool]).decode


def compact(info: ObjectInfo) -> tuple[bytes, Pairs]:
    """What is the object's own but for its size, and the headers that it shares with others."""
    common, own = _split(info.headers)
    etag = None if info.etag == info.version else info.etag
    version = bytes.fromhex(info.version[1:-1]) if _MD5.fullmatch(info.version) else info.version
    fields = (version, etag, info.modified_at, info.checksums, own, info.complete)
    return _encode(fields), common


def expand(size: int, packed: bytes, common: Pairs) -> ObjectInfo:
    version, etag, modified_at, checksums, own, complete = _decode(packed)
    if isinstance(version, bytes):
        version = f'"{version.hex()}"'
    headers = tuple(sorted(common + own)) if common and own else common or own
    etag = version if etag is None else etag
    return ObjectInfo(size, version, etag, modified_at, checksums, headers, complete)


@lru_cache(maxsize=1024)
def _split(headers: Pairs) -> tuple[Pairs, Pairs]:
    if list(headers) != sorted(headers):
        return (), headers  # Their order could not be restored.
    common = tuple(pair for pair in headers if pair[0] in _COMMON_HEADERS)
    return _one_of(common), tuple(pair for pair in headers if pair[0] not in _COMMON_HEADERS)


@lru_cache(maxsize=1024)
def _one_of(equals: Pairs) -> Pairs:
    return equals
