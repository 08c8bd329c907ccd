"""The store-neutral writes on GCS.

A resumable upload takes its bytes only in order. So that parts can travel in parallel, each is a
temporary object beside the real one, and the end of the upload composes and deletes them.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from cacheproxy._daemon.model import ListQuery
from cacheproxy._daemon.origin.base import Origin, Part, Upload, WriteOptions, Written
from cacheproxy._daemon.origin.gcs.answers import FIELD_OF_HEADER, Document, info_in
from cacheproxy._daemon.origin.gcs.changes import GcsChanges, Terms
from cacheproxy._daemon.origin.gcs.requests import object_path
from cacheproxy._daemon.origin.refusals import absence_ignored, no_such_upload
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._protocol.errors import (
    BucketNotFoundError,
    CacheProxyError,
    LimitExceededError,
    NotFoundError,
)
from cacheproxy._protocol.limits import MAX_KEY_BYTES
from cacheproxy._protocol.urls import ObjectUrl, shown

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_SOURCES = 32
_PARTS_MARK = ".cacheproxy-parts-"
_UPLOAD_ID = re.compile("[0-9a-f]{16}")
_REQUESTS_AT_ONCE = 32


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
        return (await self.put(temporary, body, WriteOptions(), md5)).version

    async def finish_upload(
        self, url: ObjectUrl, upload_id: str, parts: Sequence[Part], options: WriteOptions
    ) -> Written:
        if not parts:
            return await self.put(url, b"", options, None)
        sources = {_temporary(url, upload_id, 0, part.number): part.tag for part in parts}
        temporaries, level = list(sources), 0
        while len(sources) > MAX_SOURCES:
            level += 1
            sources = await self._compose_groups(url, upload_id, level, sources)
            temporaries += sources
        written = await self._compose(url, url, sources, options)
        try:
            await _for_each(self.delete, temporaries)
        except CacheProxyError as error:
            folder = shown(str(_folder(url, upload_id)))
            log.warning("could not delete the parts of a finished upload in %s: %s", folder, error)
        return written

    async def abort_upload(self, url: ObjectUrl, upload_id: str) -> None:
        folder, token = _folder(url, upload_id), None
        with suppress(BucketNotFoundError):
            while True:
                page = await self._origin.list_page(ListQuery(folder, token=token))
                await _for_each(self.delete, [url._replace(key=it.key) for it in page.objects])
                if (token := page.next_token) is None:
                    return

    async def _compose_groups(
        self, url: ObjectUrl, upload_id: str, level: int, sources: dict[ObjectUrl, str]
    ) -> dict[ObjectUrl, str]:
        pairs = list(sources.items())

        async def compose(at: int) -> tuple[ObjectUrl, str]:
            target, group = _temporary(url, upload_id, level, at), pairs[at : at + MAX_SOURCES]
            return target, (await self._compose(url, target, dict(group), WriteOptions())).version

        return dict(await _for_each(compose, range(0, len(pairs), MAX_SOURCES)))

    async def _compose(
        self,
        url: ObjectUrl,
        target: ObjectUrl,
        sources: dict[ObjectUrl, str],
        options: WriteOptions,
    ) -> Written:
        if not all(tag.isascii() and tag.isdecimal() and len(tag) < 20 for tag in sources.values()):
            raise no_such_upload(url)
        fields = {
            "sourceObjects": [{"name": it.key, "generation": tag} for it, tag in sources.items()],
            "destination": {"contentType": "application/octet-stream", **fields_of(options)},
        }
        path = f"{object_path(target)}/compose"
        try:
            resource = await self._changes.call("POST", path, url, _terms(options), fields)
        except NotFoundError:
            raise no_such_upload(url) from None
        return _written(resource, target)


def _folder(url: ObjectUrl, upload_id: str) -> ObjectUrl:
    """It starts with the object's key, so it lies under every prefix that the object does."""
    if not _UPLOAD_ID.fullmatch(upload_id):
        raise no_such_upload(url)
    return url._replace(key=f"{url.key}{_PARTS_MARK}{upload_id}/")


def _temporary(url: ObjectUrl, upload_id: str, level: int, number: int) -> ObjectUrl:
    return url._replace(key=f"{_folder(url, upload_id).key}{level}-{number:05}")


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
