"""Uploads of one request: simple and multipart."""

from collections.abc import AsyncIterable, AsyncIterator
from functools import partial

from aiohttp import hdrs

from cacheproxy._daemon.origin.gcs.answers import Document, info_in
from cacheproxy._daemon.origin.gcs.changes import Terms
from cacheproxy._daemon.server.bodies import stream_body
from cacheproxy._daemon.server.gcs.checksums import Checksums, declared_checksums
from cacheproxy._daemon.server.gcs.multipart import TwoParts
from cacheproxy._daemon.server.gcs.origins import gcs_origin
from cacheproxy._daemon.server.gcs.requests import CONDITIONS, CUSTOMER_KEY, GcsRequest
from cacheproxy._daemon.server.gcs.resources import FIELD_OF_CHECKSUM
from cacheproxy._daemon.server.s3.documents import not_implemented
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, make_url

UPLOAD_PARAMETERS = (
    *CONDITIONS,
    *("contentEncoding", "kmsKeyName", "name", "predefinedAcl", "uploadType"),
)
# A body this short is read whole to learn the object's size, so it can be sent on again.
_SHORT_BODY_BYTES = 256 * 2**10


async def simple_upload(
    service: CacheService, request: GcsRequest, bucket: ObjectUrl
) -> tuple[ObjectUrl, Document]:
    http, terms = request.http, upload_terms(request)
    url = named_object(bucket, terms, {})
    fields = described(terms, request.headers(["content-type"]).get("content-type"))
    return url, await store(
        service, request, url, terms, fields, stream_body(http), http.content_length
    )


async def multipart_upload(
    service: CacheService, request: GcsRequest, bucket: ObjectUrl
) -> tuple[ObjectUrl, Document]:
    http, terms = request.http, upload_terms(request)
    if "name" in terms.query:
        service.writes.check(named_object(bucket, terms, {}))
    parts = TwoParts(http.headers.get(hdrs.CONTENT_TYPE, ""), stream_body(http))
    fields = described(terms, None) | await parts.fields()
    url = named_object(bucket, terms, fields)
    service.writes.check(url)
    chunks, size = parts.media(), None
    if http.content_length is not None and http.content_length <= _SHORT_BODY_BYTES:
        body = b"".join([chunk async for chunk in chunks])
        chunks, size = _once(body), len(body)
    return url, await store(service, request, url, terms, fields, chunks, size)


async def store(
    service: CacheService,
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
    may_cache = not has_customer_key(terms)
    upload = partial(gcs_origin(service).changes.upload, url, terms, placed(fields, url))
    writes = service.writes
    with writes.spool(url) as spool:
        async with writes.changing(url) as change:
            resource = await writes.send_body(
                url, upload, spool.tee(chunks) if may_cache else chunks, size
            )
            info = info_in(resource, url)
            if may_cache and checksums.describe(info):
                change.keep(spool, info.version, info)
    return resource


def upload_terms(request: GcsRequest, *headers: str) -> Terms:
    refuse_compressed(request)
    return Terms(request.parameters(*UPLOAD_PARAMETERS), request.headers(CUSTOMER_KEY + headers))


def refuse_compressed(request: GcsRequest) -> None:
    """On the JSON API this header asks GCS to unzip the request, and is not the object's own."""
    if request.http.headers.get(hdrs.CONTENT_ENCODING, "identity").lower() != "identity":
        raise not_implemented("an upload that is compressed on its way")


def has_customer_key(terms: Terms) -> bool:
    return any(name in terms.headers for name in CUSTOMER_KEY)


def named_object(bucket: ObjectUrl, terms: Terms, fields: Document) -> ObjectUrl:
    name = terms.query.get("name") or fields.get("name")
    if not (name and isinstance(name, str)):
        raise InvalidRequestError(
            "the upload names no object: give a name in the query or the JSON"
        )
    return make_url("gs", bucket.bucket, name)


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
