"""S3, and the stores that speak its protocol."""

import contextlib
from collections.abc import Mapping

from cachetools import LRUCache
from msgspec.structs import replace

from cacheproxy._daemon.model import ListPage, ListQuery, ObjectInfo, folder_of
from cacheproxy._daemon.origin.answer import Answer
from cacheproxy._daemon.origin.base import Download, Origin
from cacheproxy._daemon.origin.download import open_download, range_failure
from cacheproxy._daemon.origin.pages import MAX_PAGE_BYTES, checked_page
from cacheproxy._daemon.origin.pool import read_whole
from cacheproxy._daemon.origin.refusals import Refusal, no_such_bucket, unintelligible
from cacheproxy._daemon.origin.s3.answers import parse_info, parse_page
from cacheproxy._daemon.origin.s3.forwarding import PassedAnswer
from cacheproxy._daemon.origin.s3.requests import S3Requests
from cacheproxy._daemon.origin.s3.writes import S3Writer
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import PreconditionFailedError, RangeNotSatisfiableError
from cacheproxy._protocol.ranges import ByteRange
from cacheproxy._protocol.urls import ObjectUrl, shown

_WITH_CHECKSUMS = {"x-amz-checksum-mode": "ENABLED"}
_MOST_FOLDERS = 4096


class S3Origin:
    def __init__(self, settings: OriginSettings) -> None:
        self.requests = S3Requests(settings)
        self.writer = S3Writer(self.requests)
        # By folder: whether to ask for an object's first block with no range.
        self._skips_range: LRUCache[str, bool] = LRUCache(_MOST_FOLDERS)
        self._found_buckets: LRUCache[str, bool] = LRUCache(_MOST_FOLDERS)

    async def get(
        self, url: ObjectUrl, start: int = 0, end: int | None = None, version: str | None = None
    ) -> Download:
        headers = _WITH_CHECKSUMS.copy()
        is_first_block = (start, end, version) == (0, BLOCK_BYTES, None)
        folder = folder_of(str(url)) if is_first_block else ""
        if (start or end is not None) and not (is_first_block and self._skips_range.get(folder)):
            headers["range"] = ByteRange(start, end).header()
        if version is not None:
            headers["if-match"] = version
        answer = await self.requests.send("GET", url, headers)
        if isinstance(answer, Refusal):
            if answer.status == 416:
                raise await range_failure(self, answer, url, start, version)
            raise self.requests.explain(answer, url)
        download = await open_download(self, answer, parse_info, url, start, end, version)
        if is_first_block and download.info.size > BLOCK_BYTES:
            self._skips_range[folder] = False
        if "range" in headers and not download.info.checksums:
            # Some servers leave them out even if the range covers the object, so it may have some.
            # That takes a HEAD to tell, which a GET with no range spares its small neighbours.
            download.info = replace(download.info, complete=False)
            if is_first_block:
                self._skips_range.setdefault(folder, True)
        return download

    def start_get(self, url: ObjectUrl) -> Answer | None:
        return self.requests.start_get(url, _WITH_CHECKSUMS)

    def info_of_whole(self, answer: Answer, url: ObjectUrl, size: int) -> ObjectInfo | None:
        self.requests.keys.note_accepted()
        return parse_info(answer, url, size, True)

    async def stat(self, url: ObjectUrl) -> ObjectInfo:
        answer = await self.requests.send("HEAD", url, _WITH_CHECKSUMS)
        if isinstance(answer, Refusal) and answer.status in (301, 400) and not answer.code:
            # Only the answer to a GET has a body, which tells an expired token from a wrong
            # region. The GET cures either, or fails with the reason.
            with contextlib.suppress(RangeNotSatisfiableError):
                (await self.get(url, end=1)).close()
            answer = await self.requests.send("HEAD", url, _WITH_CHECKSUMS)
        if isinstance(answer, Refusal):
            if answer.status == 404 and not answer.code and await self._lacks_bucket(url):
                raise no_such_bucket(url)
            raise self.requests.explain(answer, url)
        answer.close()
        length = answer.headers.get("Content-Length", "")
        if answer.status != 200 or not length.isdecimal():
            raise unintelligible(url, "no size")
        return parse_info(answer, url, int(length), True)

    async def list_page(self, asked: ListQuery) -> ListPage:
        url, delimiter, token, start_after, limit, with_owners = asked
        query = {
            "list-type": "2",
            "encoding-type": "url",
            "max-keys": str(limit),
            "prefix": url.key,
        }
        if delimiter:
            query["delimiter"] = delimiter
        if with_owners:
            query["fetch-owner"] = "true"
        if token:
            query["continuation-token"] = token
        elif start_after:
            query["start-after"] = start_after
        answer = await self.requests.send("GET", url._replace(key=""), {}, query)
        if isinstance(answer, Refusal):
            raise (
                no_such_bucket(url) if answer.status == 404 else self.requests.explain(answer, url)
            )
        page = await parse_page(await read_whole(answer, MAX_PAGE_BYTES), url, with_owners)
        return checked_page(page, url, token, start_after)

    async def pass_read(
        self, method: str, url: ObjectUrl, headers: Mapping[str, str], query: Mapping[str, str]
    ) -> PassedAnswer:
        """A GET or HEAD with a client's own arguments, which the caller has checked."""
        answer = await self.requests.send(method, url, headers, query)
        if not isinstance(answer, Refusal):
            return PassedAnswer(answer, url)
        if answer.status == 412:
            raise PreconditionFailedError(
                f"{shown(str(url))} is not as the request's conditions require: look at its ETag"
            )
        error = self.requests.explain(answer, url)
        if isinstance(error, RangeNotSatisfiableError):
            error.size = answer.object_size
        raise error

    async def head_bucket(self, bucket: ObjectUrl, headers: Mapping[str, str]) -> str | None:
        """Raise unless the bucket is there and may be listed. Give its region, if it says."""
        return (await self.requests.call("head_bucket", bucket, headers)).get("BucketRegion")

    async def close(self) -> None:
        await self.requests.close()

    async def _lacks_bucket(self, url: ObjectUrl) -> bool:
        """The 404 to a HEAD does not say what is missing. A bucket that exists is asked once."""
        if self._found_buckets.get(url.bucket):
            return False
        answer = await self.requests.send("HEAD", url._replace(key=""), {})
        if not isinstance(answer, Refusal):
            answer.close()
        self._found_buckets[url.bucket] = answer.status in (200, 403)
        return answer.status == 404


def as_s3(origin: Origin) -> S3Origin:
    """The origin of an ``s3://`` URL, for what only S3 can do."""
    assert isinstance(origin, S3Origin)
    return origin
