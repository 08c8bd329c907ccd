"""Checks of reads, on one small object among the first under the prefix."""

import secrets

from cacheproxy._daemon.fill.checksums import Digest
from cacheproxy._daemon.model import ListedObject, ObjectInfo
from cacheproxy._daemon.origin.storage_classes import ARCHIVED, storage_class_of
from cacheproxy._doctor.self_test.access import AccessChecks
from cacheproxy._doctor.self_test.bucket import Bucket
from cacheproxy._doctor.self_test.verdicts import RUN_AGAIN, FailedError, UncheckedError, require
from cacheproxy._launch.words import size
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    ObjectChangedError,
    RangeNotSatisfiableError,
)

NO_PROXY = "Check for a proxy or CDN before the bucket, and give the bucket's own endpoint."

_LEAST_BYTES = 4
_RANGE_BYTES = 4096
_MOST_WHOLE_BYTES = 8 * 2**20
# In the form of a version of each store.
_OTHER_VERSION = {"s3": f'"{"0" * 32}"', "gs": "1"}


class ReadChecks:
    def __init__(self, bucket: Bucket, access: AccessChecks) -> None:
        self._bucket = bucket
        self._access = access

    async def versions(self) -> str:
        listed = self._object()
        described = await self._bucket.stat(listed.key)
        downloaded, _ = await self._bucket.read(listed.key, 0, 1)
        require(
            len({(info.version, info.size) for info in (listed.info, described, downloaded)}) == 1,
            "A listing, a stat and a read differ on an object's version or size, so the daemon "
            "would take it for changed.",
            f"{RUN_AGAIN} {NO_PROXY}",
        )
        return "An object has one version and size, however the daemon asks."

    async def ranges(self) -> str:
        listed, read = self._object(), self._bucket.read
        key, end = listed.key, listed.info.size
        require(
            await self._bucket.status_of_range(key) == 206,
            "The server ignores ranges, so each block of a large object costs all before it.",
            NO_PROXY,
        )
        _, head = await read(key, 0, min(end, _RANGE_BYTES))
        _, middle = await read(key, len(head) // 2, len(head) - 1)
        _, tail = await read(key, max(1, end - _RANGE_BYTES), end)
        _, past_the_end = await read(key, end - 2, end + _RANGE_BYTES)
        require(
            (middle, past_the_end) == (head[len(head) // 2 : -1], tail[-2:]),
            "Ranges that overlap hold different bytes.",
            f"{RUN_AGAIN} {NO_PROXY}",
        )
        try:
            await read(key, end, end + 1)
        except RangeNotSatisfiableError:
            return "Ranges are obeyed, also at an object's end."
        raise FailedError("A range past an object's end is answered.", f"{RUN_AGAIN} {NO_PROXY}")

    async def version_pinning(self) -> str:
        key = self._object().key
        current, _ = await self._bucket.read(key, 0, 1)
        require(
            await can_read_version(self._bucket, key, current.version),
            "A read that names the current version is refused, so no large object can be read.",
            f"{RUN_AGAIN} {NO_PROXY}",
        )
        require(
            not await can_read_version(
                self._bucket, key, _OTHER_VERSION[self._bucket.prefix.store]
            ),
            "A read that names another version succeeds, so versions could be mixed.",
            NO_PROXY,
        )
        return "A read of the current version succeeds, and one of another does not."

    async def checksums(self) -> str:
        listed = self._object()
        if listed.info.size > _MOST_WHOLE_BYTES:
            raise UncheckedError(f"It takes an object of up to {size(_MOST_WHOLE_BYTES)}.")
        described = await self._bucket.stat(listed.key)
        if not described.checksums:
            raise UncheckedError(
                "The object has no checksum of its whole content. The daemon checks such an "
                "object by version and length only."
            )
        _, body = await self._bucket.read(listed.key, 0, listed.info.size, described.version)
        require_checksums(described, body)
        return f"An object's bytes match its {' and '.join(dict(described.checksums))}."

    async def missing_key(self) -> str:
        self._access.page()
        key = f"{self._bucket.prefix.key}cacheproxy-absent-{secrets.token_hex(8)}"
        try:
            exists = await self._bucket.exists(key)
        except AccessDeniedError:
            raise FailedError(
                "A key that does not exist is reported as denied, so asking whether a file "
                "exists fails.",
                "Grant the right to list the bucket, and to read all under the prefix.",
            ) from None
        require(not exists, "A key that was never written is reported to exist.", NO_PROXY)
        return "A key that does not exist is reported as absent."

    def _object(self) -> ListedObject:
        readable = [
            listed
            for listed in self._access.page().objects
            if listed.info.size >= _LEAST_BYTES and storage_class_of(listed.info) not in ARCHIVED
        ]
        if not readable:
            raise UncheckedError(
                f"It takes an object of {_LEAST_BYTES} bytes or more that is not archived."
            )
        return min(readable, key=lambda listed: listed.info.size)


async def can_read_version(bucket: Bucket, key: str, version: str) -> bool:
    try:
        await bucket.read(key, 1, 2, version)
    except ObjectChangedError:
        return False
    return True


def require_checksums(info: ObjectInfo, body: bytes) -> None:
    stated = dict(info.checksums)
    digest = Digest(stated)
    digest.update(body)
    require(
        digest.in_base64() == stated,
        "An object's bytes do not match its checksum, so the daemon would refuse to serve it.",
        NO_PROXY,
    )
