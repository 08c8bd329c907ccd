"""Google Cloud Storage, through its JSON API."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from copy import copy
from typing import Self

from cacheproxy._daemon.model import ListPage, ObjectInfo
from cacheproxy._daemon.origin.base import Download
from cacheproxy._daemon.origin.download import open_download, range_failure
from cacheproxy._daemon.origin.gcs.answers import (
    MAX_RESOURCE_BYTES,
    Document,
    parse_document,
    parse_download,
    parse_page,
    parse_resource,
    was_zipped_on_the_way,
)
from cacheproxy._daemon.origin.gcs.changes import GcsChanges
from cacheproxy._daemon.origin.gcs.requests import GcsRequests, bucket_path, object_path
from cacheproxy._daemon.origin.gcs.writes import GcsWriter
from cacheproxy._daemon.origin.pages import MAX_PAGE_BYTES, checked_page
from cacheproxy._daemon.origin.pool import read_whole
from cacheproxy._daemon.origin.refusals import Refusal, no_such_bucket
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.ranges import ByteRange
from cacheproxy._protocol.urls import ObjectUrl


class GcsOrigin:
    def __init__(self, settings: OriginSettings) -> None:
        self.requests = GcsRequests(settings)
        self.changes = GcsChanges(self.requests)
        self.writer = GcsWriter(self, self.changes)
        self._query: Mapping[str, str] = {}
        self._headers: Mapping[str, str] = {}

    def selecting(self, query: Mapping[str, str], headers: Mapping[str, str]) -> Self:
        """The same origin, whose ``get`` and ``stat`` name a generation or bring a customer key."""
        selection = copy(self)
        selection._query, selection._headers = query, headers
        return selection

    async def look_up(self, path: str, url: ObjectUrl, query: Mapping[str, str]) -> Document:
        """The origin's own description of an object, a bucket or a page of a listing."""
        query = {**self._query, **query, "prettyPrint": "false"}
        answer = await self.requests.send("GET", path, self._headers, query)
        if isinstance(answer, Refusal):
            if answer.status == 404 and path != object_path(url):
                raise no_such_bucket(url)
            raise self.requests.explain(answer, url)
        return parse_document(await read_whole(answer, MAX_PAGE_BYTES), url)

    async def get(
        self,
        bucket: str,
        key: str,
        *,
        start: int = 0,
        end: int | None = None,
        version: str | None = None,
    ) -> Download:
        url = ObjectUrl("gs", bucket, key)
        # Without this, GCS unzips an object that is stored zipped, and ignores the range.
        headers = {**self._headers, "accept-encoding": "gzip"}
        query = {**self._query, "alt": "media"}
        if start or end is not None:
            headers["range"] = ByteRange(start, end).header()
        if version is not None:
            query["ifGenerationMatch"] = version
        path = f"/download{object_path(url)}"
        answer = await self.requests.send("GET", path, headers, query)
        if not isinstance(answer, Refusal) and was_zipped_on_the_way(answer):
            # Accepting gzip also lets a server zip an object that is stored plain.
            answer.close()
            headers["accept-encoding"] = "identity"
            answer = await self.requests.send("GET", path, headers, query)
        if isinstance(answer, Refusal):
            if answer.status == 416:
                raise await range_failure(self, answer, url, start, version)
            raise self.requests.explain(answer, url)
        return await open_download(self, answer, parse_download, url, start, end, version)

    async def stat(self, bucket: str, key: str) -> ObjectInfo:
        url = ObjectUrl("gs", bucket, key)
        query = {**self._query, "prettyPrint": "false"}
        answer = await self.requests.send("GET", object_path(url), self._headers, query)
        if isinstance(answer, Refusal):
            raise self.requests.explain(answer, url)
        return parse_resource(await read_whole(answer, MAX_RESOURCE_BYTES), url)

    async def list_page(
        self,
        bucket: str,
        prefix: str,
        *,
        delimiter: str = "",
        token: str | None = None,
        start_after: str = "",
        limit: int = 1000,
    ) -> ListPage:
        url = ObjectUrl("gs", bucket, prefix)
        query = {"maxResults": str(limit), "prefix": prefix, "prettyPrint": "false"}
        if delimiter:
            query["delimiter"] = delimiter
        page_token, last_folder = _unwrap(token) if token and delimiter else (token, "")
        if page_token:
            query["pageToken"] = page_token
        if start_after:
            # This includes the key itself, which is then left out of the page.
            query["startOffset"] = start_after
        answer = await self.requests.send("GET", f"{bucket_path(url)}/o", {}, query)
        if isinstance(answer, Refusal):
            raise (
                no_such_bucket(url) if answer.status == 404 else self.requests.explain(answer, url)
            )
        page = parse_page(await read_whole(answer, MAX_PAGE_BYTES), url)
        page = checked_page(page, url, page_token, start_after)
        if not delimiter:
            return page
        # A server may name a folder again on a later page, so our token carries the last one.
        folders = sorted(folder for folder in page.prefixes if folder > last_folder)
        next_token = page.next_token and _wrap(page.next_token, max([last_folder, *folders]))
        return ListPage(page.objects, folders, next_token)

    async def close(self) -> None:
        await self.requests.close()


def _wrap(page_token: str, last_folder: str) -> str:
    return f"{urlsafe_b64encode(last_folder.encode()).decode()}.{page_token}"


def _unwrap(token: str) -> tuple[str, str]:
    try:
        last_folder, page_token = token.split(".", 1)
        return page_token, urlsafe_b64decode(last_folder).decode()
    except ValueError:
        raise InvalidRequestError(
            "the page token is not from this listing: start the listing again"
        ) from None
