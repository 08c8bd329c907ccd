"""The requests that change objects on GCS, in the terms of its JSON API."""

import re
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl

import msgspec

from cacheproxy._daemon.origin.gcs.answers import MAX_RESOURCE_BYTES, Document, parse_document
from cacheproxy._daemon.origin.gcs.requests import GcsRequests, bucket_path
from cacheproxy._daemon.origin.pool import read_whole
from cacheproxy._daemon.origin.refusals import (
    Refusal,
    explain_write,
    no_such_bucket,
    no_such_upload,
    unintelligible,
)
from cacheproxy._daemon.origin.response import Response
from cacheproxy._daemon.origin.streams import BodyStream, RequestBody
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl

INCOMPLETE = 308
CANCELLED = 499

_HELD = re.compile(r"bytes=0-([0-9]{1,19})")
_JSON = "application/json; charset=UTF-8"


class Terms(NamedTuple):
    """What a request says beside its body: its conditions, a customer's key and the like."""

    query: Mapping[str, str] = {}
    # Under lower-case names.
    headers: Mapping[str, str] = {}


def upload_path(url: ObjectUrl) -> str:
    return f"/upload{bucket_path(url)}/o"


class GcsChanges:
    def __init__(self, requests: GcsRequests) -> None:
        self._requests = requests

    async def call(
        self, method: str, path: str, url: ObjectUrl, terms: Terms, fields: Document | None = None
    ) -> Document:
        """A request that has no bytes of an object. A deletion answers with no fields."""
        if not {".", ".."}.isdisjoint(path.split("/")):
            # Something on the way could collapse it, and the request would name the bucket.
            raise InvalidRequestError("GCS has no object named '.' or '..': choose another name")
        headers, body = terms.headers, None
        if fields is not None:
            headers, body = {**headers, "content-type": _JSON}, msgspec.json.encode(fields)
        answer = await self._requests.send(method, path, headers, terms.query, body)
        if isinstance(answer, Refusal):
            raise self._explain(answer, url)
        text = await read_whole(answer, MAX_RESOURCE_BYTES)
        return {} if method == "DELETE" else parse_document(text, url)

    async def upload(
        self, url: ObjectUrl, terms: Terms, fields: Document, body: RequestBody
    ) -> Document:
        """Store a whole object in one request, and return its resource."""
        # No object holds this by chance, and whoever made the bytes cannot know it.
        boundary = secrets.token_hex(16)
        content_type = fields.get("contentType")
        if not (isinstance(content_type, str) and content_type.isprintable() and content_type):
            content_type = "application/octet-stream"
        head = b"%b%b%b" % (
            f"--{boundary}\r\nContent-Type: {_JSON}\r\n\r\n".encode(),
            msgspec.json.encode({**fields, "name": url.key}),
            f"\r\n--{boundary}\r\nContent-Type: {content_type}\r\n\r\n".encode(),
        )
        whole = _between(head, body, f"\r\n--{boundary}--\r\n".encode())
        headers = {**terms.headers, "content-type": f"multipart/related; boundary={boundary}"}
        answer = await self._begin(url, "multipart", Terms(terms.query, headers), whole)
        return parse_document(await read_whole(answer, MAX_RESOURCE_BYTES), url)

    async def start_session(self, url: ObjectUrl, terms: Terms, fields: Document) -> dict[str, str]:
        """Begin a resumable upload, and return the query of its address."""
        body = msgspec.json.encode({**fields, "name": url.key})
        headers = {**terms.headers, "content-type": _JSON}
        answer = await self._begin(url, "resumable", Terms(terms.query, headers), body)
        await read_whole(answer, MAX_RESOURCE_BYTES)
        # Its host and path are not used, so that no answer can send the token elsewhere.
        query = dict(parse_qsl(answer.headers.get("Location", "").partition("?")[2]))
        if "upload_id" not in query:
            raise unintelligible(url, "no address for the resumable upload")
        return query

    async def send_chunk(self, url: ObjectUrl, terms: Terms, body: RequestBody) -> Document | int:
        """The object's resource, or while it is unfinished, how many bytes the origin has."""
        answer = await self._in_session("PUT", url, terms, body, INCOMPLETE)
        text = await read_whole(answer, MAX_RESOURCE_BYTES)
        if answer.status != INCOMPLETE:
            return parse_document(text, url)
        held = _HELD.fullmatch(answer.headers.get("Range", ""))
        return int(held[1]) + 1 if held else 0

    async def cancel_session(self, url: ObjectUrl, terms: Terms) -> None:
        answer = await self._in_session("DELETE", url, terms, b"", CANCELLED)
        await read_whole(answer, MAX_RESOURCE_BYTES)

    async def _begin(self, url: ObjectUrl, kind: str, terms: Terms, body: RequestBody) -> Response:
        query = {**terms.query, "uploadType": kind, "name": url.key}
        answer = await self._requests.send("POST", upload_path(url), terms.headers, query, body)
        if isinstance(answer, Refusal):
            raise no_such_bucket(url) if answer.status == 404 else self._explain(answer, url)
        return answer

    async def _in_session(
        self, method: str, url: ObjectUrl, terms: Terms, body: RequestBody, usual_status: int
    ) -> Response:
        answer = await self._requests.send(
            method, upload_path(url), terms.headers, terms.query, body, accepting=usual_status
        )
        if isinstance(answer, Refusal):
            raise no_such_upload(url) if answer.status == 404 else self._explain(answer, url)
        return answer

    def _explain(self, refusal: Refusal, url: ObjectUrl) -> CacheProxyError:
        return explain_write(refusal, url, self._requests.explain(refusal, url))


def _between(head: bytes, body: RequestBody, tail: bytes) -> RequestBody:
    if not isinstance(body, BodyStream):
        return b"".join((head, body, tail))

    async def pieces() -> AsyncIterator[bytes]:
        yield head
        async for piece in body.take():
            yield piece
        yield tail

    return BodyStream(pieces(), None if body.size is None else len(head) + body.size + len(tail))
