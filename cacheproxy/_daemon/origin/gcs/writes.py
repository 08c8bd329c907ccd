"""The store-neutral writes on GCS.

A resumable upload takes its bytes only in order. So that parts can travel in parallel, each is a
temporary object beside the real one, and the end of the upload composes them, which deletes them.
"""

import asyncio
import logging
import re
import secrets
from base64 import b64decode
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import anycrc

from cacheproxy._daemon.model import ListQuery, ObjectInfo
from cacheproxy._daemon.origin.base import Origin, Part, Upload, WriteOptions, Written
from cacheproxy._daemon.origin.gcs.answers import FIELD_OF_HEADER, Document, info_in
from cacheproxy._daemon.origin.gcs.changes import GcsChanges, Terms
from cacheproxy._daemon.origin.gcs.requests import object_path
from cacheproxy._daemon.origin.refusals import absence_ignored, no_such_upload
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    BucketNotFoundError,
    CacheProxyError,
    LimitExceededError,
    NotFoundError,
    UploadNotFoundError,
)
from cacheproxy._protocol.limits import MAX_KEY_BYTES
from cacheproxy._protocol.urls import ObjectUrl, shown

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_SOURCES = 32
_PARTS_MARK = ".cacheproxy-parts-"
_UPLOAD_ID = re.compile("[0-9a-f]{16}")
# A part's generation, size and CRC32C.
_TAG = re.compile("([0-9]{1,19})-([0-9]{1,13})-([0-9]{1,10})")
_REQUESTS_AT_ONCE = 32
_CRC32C = anycrc.Model("CRC32-ISCSI")


class _Stored(NamedTuple):
    """A part, as the temporary object that holds it."""

    url: ObjectUrl
    number: int
    generation: int
    size: int
    crc32c: int


class GcsWriter:
    def __init__(self, origin: Origin, changes: GcsChanges) -> None:
        self._origin = origin
        self._changes = changes

    async def put(
        self, url: ObjectUrl, body: RequestBody, options: WriteOptions, md5: str | None
    ) -> Written:
        fields = fields_of(options) | ({"md5Hash": md5} if md5 else {})
        return _written(await self._changes.upload(url, _terms(options), fields, body), url)

    async def delete(self, url: ObjectUrl) -> None:
        with absence_ignored():
            await self._changes.call("DELETE", object_path(url), url, Terms())

    async def start_upload(self, url: ObjectUrl, options: WriteOptions) -> Upload:
        upload_id = secrets.token_hex(8)
        excess = len(_temporary(url, upload_id, 0, 0).key.encode()) - MAX_KEY_BYTES
        if excess > 0:
            raise LimitExceededError(
                f"the key {shown(url.key, 60)} leaves no room to name the parts of an upload to "
                f"GCS: shorten it by {excess} bytes"
            )
        return Upload(upload_id)

    async def put_part(
        self, url: ObjectUrl, upload_id: str, part: Part, body: RequestBody, md5: str | None
    ) -> str:
        temporary = _temporary(url, upload_id, 0, part.number)
        info = (await self.put(temporary, body, WriteOptions(), md5)).info
        assert info is not None
        return f"{info.version}-{info.size}-{_crc_of(info)}"

    async def finish_upload(
        self, url: ObjectUrl, upload_id: str, parts: Sequence[Part], options: WriteOptions
    ) -> Written:
        if not parts:
            return await self.put(url, b"", options, None)
        stored = [_stored(url, upload_id, part) for part in parts]
        written = await self._join(url, upload_id, url, stored, options)
        try:
            # Parts that were not named, and all of them on a server that ignores the option.
            await self.abort_upload(url, upload_id)
        except CacheProxyError as error:
            prefix = shown(str(_prefix(url, upload_id)))
            log.warning("a finished upload may have left parts under %s: %s", prefix, error)
        return written

    async def abort_upload(self, url: ObjectUrl, upload_id: str) -> None:
        prefix, token = _prefix(url, upload_id), None
        with suppress(BucketNotFoundError):
            while True:
                page = await self._origin.list_page(ListQuery(prefix, token=token))
                await _for_each(self.delete, [url._replace(key=it.key) for it in page.objects])
                if (token := page.next_token) is None:
                    return

    async def _join(
        self,
        url: ObjectUrl,
        upload_id: str,
        target: ObjectUrl,
        parts: Sequence[_Stored],
        options: WriteOptions,
    ) -> Written:
        """Compose any number of parts. It is safe to repeat, though it uses them up."""
        level, step = 0, 1
        while step * MAX_SOURCES < len(parts):
            level, step = level + 1, step * MAX_SOURCES

        async def source(at: int) -> Document:
            if not level:
                return {"name": parts[at].url.key, "generation": str(parts[at].generation)}
            group = _temporary(url, upload_id, level, parts[at].number)
            joined = await self._join(url, upload_id, group, parts[at : at + step], WriteOptions())
            return {"name": group.key, "generation": joined.version}

        try:
            fields = {
                "sourceObjects": await _for_each(source, range(0, len(parts), step)),
                "destination": {"contentType": "application/octet-stream", **fields_of(options)},
                # Soft delete and versioning keep, and charge for, what is deleted any other way.
                "deleteSourceObjects": True,
            }
            path = f"{object_path(target)}/compose"
            resource = await self._changes.call("POST", path, url, _terms(options), fields)
        except (NotFoundError, UploadNotFoundError):
            # An earlier attempt may have succeeded, and lost its answer.
            with suppress(NotFoundError, AccessDeniedError):
                if _is_made_of(info := await self._origin.stat(target), parts):
                    return Written(info.version, info.etag, info)
            raise no_such_upload(url) from None
        return _written(resource, target)


def _prefix(url: ObjectUrl, upload_id: str) -> ObjectUrl:
    """It starts with the object's key, so it lies under every prefix that the object does.

    It adds no slash, of which a hierarchical bucket would make a folder that stays.
    """
    if not _UPLOAD_ID.fullmatch(upload_id):
        raise no_such_upload(url)
    return url._replace(key=f"{url.key}{_PARTS_MARK}{upload_id}")


def _temporary(url: ObjectUrl, upload_id: str, level: int, number: int) -> ObjectUrl:
    return url._replace(key=f"{_prefix(url, upload_id).key}-{level}-{number:05}")


def _stored(url: ObjectUrl, upload_id: str, part: Part) -> _Stored:
    if not (tag := _TAG.fullmatch(part.tag)):
        raise no_such_upload(url)
    return _Stored(_temporary(url, upload_id, 0, part.number), part.number, *map(int, tag.groups()))


def _crc_of(info: ObjectInfo) -> int:
    with suppress(KeyError, ValueError):
        return int.from_bytes(b64decode(dict(info.checksums)["crc32c"])[:4])
    return 0


def _is_made_of(info: ObjectInfo, parts: Sequence[_Stored]) -> bool:
    """Whether an object is newer than these parts, and has their bytes."""
    crc = 0
    for part in parts:
        crc = _CRC32C.combine(crc, part.crc32c % 2**32, part.size)
    is_newer = int(info.version) > max(part.generation for part in parts)
    is_same = (info.size, _crc_of(info)) == (sum(part.size for part in parts), crc)
    return is_newer and is_same and "crc32c" in dict(info.checksums)


def fields_of(options: WriteOptions) -> Document:
    fields: Document = {FIELD_OF_HEADER[name]: value for name, value in options.headers}
    return fields | ({"metadata": dict(options.metadata)} if options.metadata else {})


def _terms(options: WriteOptions) -> Terms:
    if options.if_version is None:
        return Terms()
    return Terms({"ifGenerationMatch": options.if_version or "0"})


def _written(resource: Document, url: ObjectUrl) -> Written:
    info = info_in(resource, url)
    return Written(info.version, info.etag, info)


async def _for_each(
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
) -> list[Result]:
    """The results in order. A failure is raised only once the requests beside it have ended."""
    results: list[Result] = []
    for at in range(0, len(items), _REQUESTS_AT_ONCE):
        batch = map(work, items[at : at + _REQUESTS_AT_ONCE])
        for result in await asyncio.gather(*batch, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results
