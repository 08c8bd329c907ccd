"""Writes to S3: in S3's own terms for its front, and as a ``Writer`` for the rest."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from cacheproxy._daemon.origin.base import ABSENT, Part, Upload, WriteOptions, Written
from cacheproxy._daemon.origin.metadata import quoted_etag
from cacheproxy._daemon.origin.pages import MAX_PAGE_BYTES
from cacheproxy._daemon.origin.pool import read_whole
from cacheproxy._daemon.origin.refusals import (
    MAX_ERROR_BODY_BYTES,
    Refusal,
    condition_failed,
    explain_write,
    no_such_upload,
    unintelligible,
)
from cacheproxy._daemon.origin.response import Response
from cacheproxy._daemon.origin.s3.answers import PREAMBLE, parse_document, passed_headers
from cacheproxy._daemon.origin.s3.forwarding import PassedAnswer
from cacheproxy._daemon.origin.s3.requests import S3Requests
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._protocol.errors import (
    BucketNotFoundError,
    CacheProxyError,
    NotFoundError,
    OriginUnavailableError,
    UploadNotFoundError,
)
from cacheproxy._protocol.urls import ObjectUrl, shown

Headers = list[tuple[str, str]]

# The status that an error would have had, had it not come inside a 200. Any other is a 500.
_LATE_STATUSES = {
    "BadDigest": 400,
    "EntityTooSmall": 400,
    "InvalidPart": 400,
    "InvalidPartOrder": 400,
    "InvalidRequest": 400,
    "AccessDenied": 403,
    "NoSuchKey": 404,
    "NoSuchUpload": 404,
    "ConditionalRequestConflict": 409,
    "PreconditionFailed": 412,
    "SlowDown": 503,
}


class Acknowledgement(NamedTuple):
    headers: Headers
    etag: str


class Result(NamedTuple):
    headers: Headers
    # Its names have no namespace.
    document: Element

    @property
    def etag(self) -> str:
        return quoted_etag(self.document.findtext("ETag", ""))


class S3Writer:
    def __init__(self, requests: S3Requests) -> None:
        self._requests = requests

    async def send(
        self,
        method: str,
        url: ObjectUrl,
        headers: Mapping[str, str],
        query: Mapping[str, str],
        body: RequestBody | None = None,
    ) -> Acknowledgement:
        """A request whose success is all in its headers."""
        response = await self._send(method, url, headers, query, body)
        await read_whole(response, MAX_ERROR_BODY_BYTES)
        etag = quoted_etag(response.headers.get("ETag", ""))
        if method == "PUT" and not etag:
            raise unintelligible(url, "no ETag for a write")
        return Acknowledgement(passed_headers(response), etag)

    async def ask(
        self,
        method: str,
        url: ObjectUrl,
        headers: Mapping[str, str],
        query: Mapping[str, str],
        root_name: str,
        body: bytes | None = None,
        *,
        on_wait: Callable[[Headers], Awaitable[None]] | None = None,
    ) -> Result:
        """A request that has succeeded only if its answer is a document with this root.

        ``on_wait`` is called each time that the origin sends blanks to show that it still works.
        """
        text = bytearray()
        response = await self._send(method, url, headers, query, body)
        with closing(PassedAnswer(response, url)) as answer:
            while piece := await answer.read():
                text += piece
                if len(text) > MAX_PAGE_BYTES:
                    raise unintelligible(url, f"an endless {root_name}")
                if on_wait is not None and piece.isspace() and PREAMBLE.fullmatch(text):
                    await on_wait(answer.headers)
        if PREAMBLE.fullmatch(text):
            raise OriginUnavailableError(
                f"the origin broke off before it said how the write to {shown(str(url))} ended: "
                "write it again"
            )
        document = parse_document(bytes(text), root_name, url)
        if document.tag == "Error":
            code, message = document.findtext("Code", ""), document.findtext("Message", "")
            raise self._explain(Refusal(_LATE_STATUSES.get(code, 500), code, message), url)
        return Result(answer.headers, document)

    # The store-neutral interface

    async def put(
        self, url: ObjectUrl, body: RequestBody, options: WriteOptions, md5: str | None
    ) -> Written:
        headers = _description(options) | _condition(options) | _digest(md5)
        return await _commit(url, options, self.send("PUT", url, headers, {}, body))

    async def delete(self, url: ObjectUrl) -> None:
        try:
            await self.send("DELETE", url, {}, {})
        except BucketNotFoundError:
            raise
        except NotFoundError:
            pass

    async def start_upload(self, url: ObjectUrl, options: WriteOptions) -> Upload:
        result = await self.ask(
            "POST", url, _description(options), {"uploads": ""}, "InitiateMultipartUploadResult"
        )
        if not (upload_id := result.document.findtext("UploadId")):
            raise unintelligible(url, "no id for an upload")
        return Upload(upload_id)

    async def put_part(
        self, url: ObjectUrl, upload_id: str, part: Part, body: RequestBody, md5: str | None
    ) -> str:
        query = _of_upload(url, upload_id) | {"partNumber": str(part.number)}
        return (await self.send("PUT", url, _digest(md5), query, body)).etag

    async def finish_upload(
        self, url: ObjectUrl, upload_id: str, parts: Sequence[Part], options: WriteOptions
    ) -> Written:
        listed = "".join(
            f"<Part><PartNumber>{part.number}</PartNumber><ETag>{escape(part.tag)}</ETag></Part>"
            for part in parts
        )
        body = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()
        query, root_name = _of_upload(url, upload_id), "CompleteMultipartUploadResult"
        return await _commit(
            url, options, self.ask("POST", url, _condition(options), query, root_name, body)
        )

    async def abort_upload(self, url: ObjectUrl, upload_id: str) -> None:
        with suppress(UploadNotFoundError):
            await self.send("DELETE", url, {}, _of_upload(url, upload_id))

    async def _send(
        self,
        method: str,
        url: ObjectUrl,
        headers: Mapping[str, str],
        query: Mapping[str, str],
        body: RequestBody | None,
    ) -> Response:
        answer = await self._requests.send(method, url, headers, query, body)
        if isinstance(answer, Refusal):
            raise self._explain(answer, url)
        return answer

    def _explain(self, refusal: Refusal, url: ObjectUrl) -> CacheProxyError:
        return explain_write(refusal, url, self._requests.explain(refusal, url))


async def _commit(
    url: ObjectUrl, options: WriteOptions, request: Awaitable[Acknowledgement | Result]
) -> Written:
    try:
        etag = (await request).etag
    except NotFoundError as error:
        # S3 answers If-Match on an absent object with a 404.
        if options.if_version and not isinstance(error, BucketNotFoundError):
            raise condition_failed(url) from None
        raise
    if not etag:
        raise unintelligible(url, "no ETag for a write")
    return Written(etag, etag)


def _of_upload(url: ObjectUrl, upload_id: str) -> dict[str, str]:
    # Some servers take an empty id for none, and would write or delete the object itself.
    if not upload_id:
        raise no_such_upload(url)
    return {"uploadId": upload_id}


def _description(options: WriteOptions) -> dict[str, str]:
    metadata = {f"x-amz-meta-{name.lower()}": value for name, value in options.metadata}
    return dict(options.headers) | metadata


def _condition(options: WriteOptions) -> dict[str, str]:
    if options.if_version == ABSENT:
        return {"if-none-match": "*"}
    return {} if options.if_version is None else {"if-match": options.if_version}


def _digest(md5: str | None) -> dict[str, str]:
    return {} if md5 is None else {"content-md5": md5}
