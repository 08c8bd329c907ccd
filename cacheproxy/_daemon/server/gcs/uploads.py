"""Uploads of one request, simple and multipart, and what a resumable one has in common."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from functools import partial

from aiohttp import hdrs, web

from cacheproxy._daemon.fill.checksums import Digest
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.gcs.answers import Document, hashes_in, info_in
from cacheproxy._daemon.origin.gcs.changes import Terms
from cacheproxy._daemon.server.bodies import stream_body
from cacheproxy._daemon.server.gcs.answers import FIELD_OF_CHECKSUM, resource_response
from cacheproxy._daemon.server.gcs.multipart import TwoParts
from cacheproxy._daemon.server.gcs.requests import CUSTOMER_KEY, GcsRequest
from cacheproxy._daemon.server.statuses import not_implemented
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, make_url, shown

UPLOAD_PARAMETERS = ("contentEncoding", "kmsKeyName", "name", "predefinedAcl", "uploadType")
# A body this short is read whole to learn the object's size, so it can be sent on again.
_SHORT_BODY_BYTES = 256 * 2**10


class Checksums:
    """Of an upload's bytes so far. The origin gets them too, but not every origin checks them."""

    def __init__(self, declared: Mapping[str, str]) -> None:
        self.size = 0
        self._declared = declared
        # The MD5, which is slow, is taken only if one was declared at first.
        self.digest = Digest(("crc32c", *declared))

    def continued(self, declared: Mapping[str, str]) -> "Checksums":
        """A copy for the next chunk, which may fail or be taken only in part."""
        later = Checksums({**self._declared, **declared})
        if self.size:
            later.size, later.digest = self.size, self.digest.copy()
        return later

    async def passing(self, chunks: AsyncIterable[bytes], *, is_last: bool) -> AsyncIterator[bytes]:
        """If these end the object and it is not as declared, this raises at their end."""
        async for chunk in chunks:
            self.size += len(chunk)
            self.digest.update(chunk)
            yield chunk
        for name, value in self.digest.in_base64().items() if is_last else ():
            if (declared := self._declared.get(name, value)) != value:
                raise InvalidRequestError(
                    f"the {name} of the bytes is {value}, not {shown(str(declared), 40)} as "
                    "declared, so nothing was written: send them again"
                )

    def describe(self, info: ObjectInfo) -> bool:
        """Whether the origin has stored just these bytes."""
        values = self.digest.in_base64()
        return info.size == self.size and all(values.get(n, v) == v for n, v in info.checksums)


async def simple_upload(request: GcsRequest) -> web.Response:
    http, terms = request.http, upload_terms(request)
    url = named_object(request, {})
    fields = described(terms, request.headers(["content-type"]).get("content-type"))
    resource = await store(request, url, terms, fields, stream_body(http), http.content_length)
    return resource_response(request.root, url, resource)


async def multipart_upload(request: GcsRequest) -> web.Response:
    http, terms = request.http, upload_terms(request)
    if "name" in terms.query:
        request.service.writes.check(named_object(request, {}))
    parts = TwoParts(http.headers.get(hdrs.CONTENT_TYPE, ""), stream_body(http))
    fields = described(terms, None) | await parts.fields()
    url = named_object(request, fields)
    request.service.writes.check(url)
    chunks, size = parts.media(), None
    if http.content_length is not None and http.content_length <= _SHORT_BODY_BYTES:
        body = b"".join([chunk async for chunk in chunks])
        chunks, size = _once(body), len(body)
    resource = await store(request, url, terms, fields, chunks, size)
    return resource_response(request.root, url, resource)


async def store(
    request: GcsRequest,
    url: ObjectUrl,
    terms: Terms,
    fields: Document,
    chunks: AsyncIterable[bytes],
    size: int | None,
) -> Document:
    """Send an object to the origin, keep it cached, and return its resource."""
    declared = declared_checksums(request, fields)
    fields = fields | {FIELD_OF_CHECKSUM[name]: value for name, value in declared.items()}
    checksums = Checksums(declared)
    chunks = checksums.passing(chunks, is_last=True)
    may_cache = not request.headers(CUSTOMER_KEY)
    upload = partial(request.origin().changes.upload, url, terms, placed(fields, url))
    writes = request.service.writes
    async with writes.changing(url) as change:
        body = change.tee(chunks) if may_cache else chunks
        resource = await writes.send_body(url, upload, body, size)
        info = info_in(resource, url)
        if may_cache and checksums.describe(info):
            change.keep(info.version, info)
    return resource


def declared_checksums(request: GcsRequest, fields: Document) -> dict[str, str]:
    """What the client says of the whole object, by algorithm."""
    claims = list(hashes_in(request.http.headers.getall("X-Goog-Hash", ())).items())
    claims += [(name, fields.get(field) or "") for name, field in FIELD_OF_CHECKSUM.items()]
    declared: dict[str, str] = {}
    for name, value in claims:
        if name in FIELD_OF_CHECKSUM and value and declared.setdefault(name, value) != value:
            raise InvalidRequestError(f"the request gives two values for the {name}: send one")
    return declared


def upload_terms(request: GcsRequest, *parameters: str, headers: tuple[str, ...] = ()) -> Terms:
    # On the JSON API this header asks GCS to unzip the request, and is not the object's own.
    if request.http.headers.get(hdrs.CONTENT_ENCODING, "identity").lower() != "identity":
        raise not_implemented("an upload that is compressed on its way")
    return request.terms(*UPLOAD_PARAMETERS, *parameters, headers=CUSTOMER_KEY + headers)


def named_object(request: GcsRequest, fields: Document) -> ObjectUrl:
    name = request.query.get("name") or fields.get("name")
    if not (name and isinstance(name, str)):
        raise InvalidRequestError(
            "the upload names no object: give a name in the query or the JSON"
        )
    return make_url("gs", request.url.bucket, name)


def described(terms: Terms, content_type: str | None) -> Document:
    """The metadata that a request gives outside its JSON."""
    fields = {"contentType": content_type, "contentEncoding": terms.query.get("contentEncoding")}
    return {name: value for name, value in fields.items() if value}


def placed(fields: Document, url: ObjectUrl) -> Document:
    """The client's metadata, which must name no other object than the one that was checked."""
    if fields.get("acl"):
        raise not_implemented("an object's own access list")
    return {**fields, "bucket": url.bucket, "name": url.key}


async def _once(body: bytes) -> AsyncIterator[bytes]:
    yield body
