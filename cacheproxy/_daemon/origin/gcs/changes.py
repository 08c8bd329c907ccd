"""The requests that change objects on GCS, in the terms of its JSON API."""

import re
import secrets
from collections.abc import AsyncIterator
from urllib.parse import parse_qsl

import msgspec

from cacheproxy._daemon.origin.answer import Response
from cacheproxy._daemon.origin.gcs.answers import Document, checked_document, parse_document
from cacheproxy._daemon.origin.gcs.requests import JSON, GcsRequests, bucket_path
from cacheproxy._daemon.origin.gcs.requests import Terms as Terms
from cacheproxy._daemon.origin.refusals import unintelligible
from cacheproxy._daemon.origin.streams import BodyStream, RequestBody
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl

INCOMPLETE = 308
CANCELLED = 499

_HELD = re.compile(r"bytes=0-([0-9]{1,19})")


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
        if method == "DELETE":
            await self._requests.call("delete", url, terms, url.key)
            return {}
        if method == "PATCH":
            resource = await self._requests.call("patch_metadata", url, terms, url.key, fields)
            return checked_document(resource, url)
        terms, body = _typed(terms, JSON), msgspec.json.encode(fields)
        return parse_document((await self._requests.ask(method, path, url, terms, body))[1], url)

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
            f"--{boundary}\r\nContent-Type: {JSON}\r\n\r\n".encode(),
            msgspec.json.encode({**fields, "name": url.key}),
            f"\r\n--{boundary}\r\nContent-Type: {content_type}\r\n\r\n".encode(),
        )
        whole = _between(head, body, f"\r\n--{boundary}--\r\n".encode())
        terms = _typed(terms, f"multipart/related; boundary={boundary}")
        return parse_document((await self._begin(url, "multipart", terms, whole))[1], url)

    async def start_session(self, url: ObjectUrl, terms: Terms, fields: Document) -> dict[str, str]:
        """Begin a resumable upload, and return the query of its address."""
        body = msgspec.json.encode({**fields, "name": url.key})
        answer, _ = await self._begin(url, "resumable", _typed(terms, JSON), body)
        # Its host and path are not used, so that no answer can send the token elsewhere.
        query = dict(parse_qsl(answer.headers.get("Location", "").partition("?")[2]))
        if "upload_id" not in query:
            raise unintelligible(url, "no address for the resumable upload")
        return query

    async def send_chunk(self, url: ObjectUrl, terms: Terms, body: RequestBody) -> Document | int:
        """The object's resource, or while it is unfinished, how many bytes the origin has."""
        answer, text = await self._requests.ask(
            "PUT", upload_path(url), url, terms, body, INCOMPLETE
        )
        if answer.status != INCOMPLETE:
            return parse_document(text, url)
        held = _HELD.fullmatch(answer.headers.get("Range", ""))
        return int(held[1]) + 1 if held else 0

    async def cancel_session(self, url: ObjectUrl, terms: Terms) -> None:
        await self._requests.ask("DELETE", upload_path(url), url, terms, b"", CANCELLED)

    async def _begin(
        self, url: ObjectUrl, kind: str, terms: Terms, body: RequestBody
    ) -> tuple[Response, bytes]:
        terms = terms._replace(query={**terms.query, "uploadType": kind, "name": url.key})
        return await self._requests.ask("POST", upload_path(url), url, terms, body)


def _typed(terms: Terms, content_type: str) -> Terms:
    return terms._replace(headers={**terms.headers, "content-type": content_type})


def _between(head: bytes, body: RequestBody, tail: bytes) -> RequestBody:
    if not isinstance(body, BodyStream):
        return b"".join((head, body, tail))

    async def pieces() -> AsyncIterator[bytes]:
        yield head
        async for piece in body.take():
            yield piece
        yield tail

    return BodyStream(pieces(), None if body.size is None else len(head) + body.size + len(tail))
