"""Google Cloud Storage, through its JSON API."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from copy import copy
from typing import Self

from cacheproxy._daemon.model import ListPage, ListQuery, ObjectInfo
from cacheproxy._daemon.origin.answer import Answer
from cacheproxy._daemon.origin.base import Download
from cacheproxy._daemon.origin.download import open_download, range_failure
from cacheproxy._daemon.origin.gcs.answers import (
    Document,
    checked_document,
    info_in,
    page_in,
    parse_download,
    was_zipped_on_the_way,
)
from cacheproxy._daemon.origin.gcs.changes import GcsChanges
from cacheproxy._daemon.origin.gcs.requests import GcsRequests, Terms, bucket_path, object_path
from cacheproxy._daemon.origin.gcs.writes import GcsWriter
from cacheproxy._daemon.origin.pages import checked_page
from cacheproxy._daemon.origin.refusals import Refusal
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
        if path == object_path(url):
            document = await self._describe("download_metadata", url, query, url.key)
        else:
            operation = "get_bucket_metadata" if path == bucket_path(url) else "list_objects"
            document = await self._describe(operation, url, query)
        return checked_document(document, url)

    async def get(
        self, url: ObjectUrl, start: int = 0, end: int | None = None, version: str | None = None
    ) -> Download:
        path, headers, query = self._download_of(url)
        if start or end is not None:
            headers["range"] = ByteRange(start, end).header()
        if version is not None:
            query["ifGenerationMatch"] = version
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

    def start_get(self, url: ObjectUrl) -> Answer | None:
        return self.requests.start_get(*self._download_of(url))

    def info_of_whole(self, answer: Answer, url: ObjectUrl, size: int) -> ObjectInfo | None:
        self.requests.token.note_accepted()
        return None if was_zipped_on_the_way(answer) else parse_download(answer, url, size, True)

    def _download_of(self, url: ObjectUrl) -> tuple[str, dict[str, str], dict[str, str]]:
        # Without this, GCS unzips an object that is stored zipped, and ignores the range.
        headers = {**self._headers, "accept-encoding": "gzip"}
        return f"/download{object_path(url)}", headers, {**self._query, "alt": "media"}

    async def stat(self, url: ObjectUrl) -> ObjectInfo:
        return info_in(await self._describe("download_metadata", url, {}, url.key), url)

    async def list_page(self, asked: ListQuery) -> ListPage:
        url, delimiter, token, start_after, limit, _ = asked
        query = {"maxResults": str(limit), "prefix": url.key}
        if delimiter:
            query["delimiter"] = delimiter
        page_token, last_folder = _unwrap(token) if token and delimiter else (token, "")
        if page_token:
            query["pageToken"] = page_token
        if start_after:
            # This includes the key itself, which is then left out of the page.
            query["startOffset"] = start_after
        page = page_in(await self._describe("list_objects", url, query), url)
        page = checked_page(page, url, page_token, start_after)
        if not delimiter:
            return page
        # A server may name a folder again on a later page, so our token carries the last one.
        folders = sorted(folder for folder in page.prefixes if folder > last_folder)
        next_token = page.next_token and _wrap(page.next_token, max([last_folder, *folders]))
        return ListPage(page.objects, folders, next_token)

    async def close(self) -> None:
        await self.requests.close()

    async def _describe(
        self, operation: str, url: ObjectUrl, query: Mapping[str, str], *arguments: str
    ) -> object:
        terms = Terms({**self._query, **query, "prettyPrint": "false"}, self._headers)
        return await self.requests.call(operation, url, terms, *arguments)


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
