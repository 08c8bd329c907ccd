"""Writes to S3: in S3's own terms for its front, and as a ``Writer`` for the rest."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple
from xml.etree.ElementTree import Element

from cacheproxy._daemon.origin.base import ABSENT, Part, Upload, WriteOptions, Written
from cacheproxy._daemon.origin.metadata import quoted_etag
from cacheproxy._daemon.origin.pool import read_whole
from cacheproxy._daemon.origin.refusals import (
    MAX_ERROR_BODY_BYTES,
    absence_ignored,
    condition_failed,
    no_such_upload,
    unintelligible,
)
from cacheproxy._daemon.origin.s3.answers import (
    PREAMBLE,
    broke_off,
    parse_document,
    passed_headers,
    with_late_status,
)
from cacheproxy._daemon.origin.s3.forwarding import PassedAnswer
from cacheproxy._daemon.origin.s3.requests import S3Requests
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._protocol.errors import (
    BucketNotFoundError,
    NotFoundError,
    UploadNotFoundError,
)
from cacheproxy._protocol.urls import ObjectUrl

Headers = list[tuple[str, str]]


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
        response = await self._requests.ask(method, url, headers, query, body)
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
        response = await self._requests.ask(method, url, headers, query, body)
        with closing(PassedAnswer(response, url)) as answer:
            text = await answer.read_xml(root_name, on_wait)
        if PREAMBLE.fullmatch(text):
            raise broke_off(url)
        document = await parse_document(text, root_name, url)
        if document.tag == "Error":
            code, message = document.findtext("Code", ""), document.findtext("Message", "")
            raise self._requests.explain(with_late_status(code, message), url, is_write=True)
        return Result(answer.headers, document)

    # The store-neutral interface

    async def put(
        self, url: ObjectUrl, body: RequestBody, options: WriteOptions, md5: str | None
    ) -> Written:
        headers = _description(options) | _condition(options) | _digest(md5)
        with _absence_failing(options, url):
            etag = (await self.send("PUT", url, headers, {}, body)).etag
        return Written(etag, etag)

    async def delete(self, url: ObjectUrl) -> None:
        with absence_ignored():
            await self._requests.call("delete_object", url, {})

    async def start_upload(self, url: ObjectUrl, options: WriteOptions) -> Upload:
        result = await self._requests.call("create_multipart_upload", url, _description(options))
        if not (upload_id := result.get("UploadId")):
            raise unintelligible(url, "no id for an upload")
        return Upload(upload_id)

    async def put_part(
        self, url: ObjectUrl, upload_id: str, part: Part, body: RequestBody, md5: str | None
    ) -> str:
        query = {"uploadId": _checked(url, upload_id), "partNumber": str(part.number)}
        return (await self.send("PUT", url, _digest(md5), query, body)).etag

    async def finish_upload(
        self, url: ObjectUrl, upload_id: str, parts: Sequence[Part], options: WriteOptions
    ) -> Written:
        with _absence_failing(options, url):
            result = await self._requests.call(
                "complete_multipart_upload",
                url,
                _condition(options),
                UploadId=_checked(url, upload_id),
                MultipartUpload={"Parts": [{"PartNumber": p.number, "ETag": p.tag} for p in parts]},
            )
        if not (etag := quoted_etag(result.get("ETag", ""))):
            raise unintelligible(url, "no ETag for a write")
        return Written(etag, etag)

    async def abort_upload(self, url: ObjectUrl, upload_id: str) -> None:
        with suppress(UploadNotFoundError):
            upload_id = _checked(url, upload_id)
            await self._requests.call("abort_multipart_upload", url, {}, UploadId=upload_id)


@contextmanager
def _absence_failing(options: WriteOptions, url: ObjectUrl) -> Iterator[None]:
    """S3 answers If-Match on an absent object with a 404."""
    try:
        yield
    except NotFoundError as error:
        if options.if_version and not isinstance(error, BucketNotFoundError):
            raise condition_failed(url) from None
        raise


def _checked(url: ObjectUrl, upload_id: str) -> str:
    # Some servers take an empty id for none, and would write or delete the object itself.
    if not upload_id:
        raise no_such_upload(url)
    return upload_id


def _description(options: WriteOptions) -> dict[str, str]:
    metadata = {f"x-amz-meta-{name.lower()}": value for name, value in options.metadata}
    return dict(options.headers) | metadata


def _condition(options: WriteOptions) -> dict[str, str]:
    if options.if_version == ABSENT:
        return {"if-none-match": "*"}
    return {} if options.if_version is None else {"if-match": options.if_version}


def _digest(md5: str | None) -> dict[str, str]:
    return {} if md5 is None else {"content-md5": md5}
