"""The writes of the XML API: put, copy, delete and uploads in parts."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from itertools import pairwise

import msgspec
from aiohttp import hdrs, web

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.base import Part, WriteOptions
from cacheproxy._daemon.origin.gcs.answers import FIELD_OF_HEADER, USER_METADATA, Document, info_in
from cacheproxy._daemon.origin.gcs.changes import Terms
from cacheproxy._daemon.origin.gcs.writes import fields_of
from cacheproxy._daemon.origin.refusals import no_such_upload, unintelligible
from cacheproxy._daemon.server.bodies import stream_body
from cacheproxy._daemon.server.gcs import changes
from cacheproxy._daemon.server.gcs.checksums import Checksums, declared_checksums
from cacheproxy._daemon.server.gcs.requests import CONDITIONS, CUSTOMER_KEY, FOR_US, GcsRequest
from cacheproxy._daemon.server.gcs.uploads import store
from cacheproxy._daemon.server.s3.documents import elements, not_implemented, xml_response
from cacheproxy._daemon.server.s3.lists import Shape, read_list
from cacheproxy._daemon.server.s3.payload import Payload
from cacheproxy._daemon.server.s3.requests import S3Request, whole_number
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.urls import ObjectUrl, parse_url, percent_decode, shown

PARAMETER_OF_HEADER = {
    "x-goog-if-generation-match": "ifGenerationMatch",
    "x-goog-if-metageneration-match": "ifMetagenerationMatch",
    "x-goog-copy-source-generation": "sourceGeneration",
    "x-goog-copy-source-if-generation-match": "ifSourceGenerationMatch",
    "x-goog-copy-source-if-metageneration-match": "ifSourceMetagenerationMatch",
}
_COPY_SOURCE = "x-goog-copy-source"
_CHECKSUMS = ("content-md5", "x-goog-hash")
_MEANINGFUL = (
    *("x-goog-", "x-amz-", "content-range"),
    *("if-match", "if-none-match", "if-modified-since", "if-unmodified-since"),
)
_PARTS = Shape("CompleteMultipartUpload", "Part", 10_000, ("PartNumber", "ETag"))
# An upload's id carries the object's metadata, and must fit in a request's first line.
_MAX_CARRIED_BYTES = 3000


async def answer_write(service: CacheService, request: GcsRequest, url: ObjectUrl) -> web.Response:
    method, in_parts = request.http.method, "uploadId" in request.query
    if method == "PUT" and in_parts:
        return await _put_part(service, request, url)
    if method == "PUT":
        put = _copy if _COPY_SOURCE in request.http.headers else _put
        return await put(service, request, url)
    if method == "POST" and "uploads" in request.query:
        return await _start_upload(service, request, url)
    if method == "POST" and in_parts:
        return await _finish_upload(service, request, url)
    if method != "DELETE":
        raise not_implemented(f"this {method} on an object in the XML API")
    _headers(request)
    if in_parts:
        await service.writes.objects.abort_upload(url, _upload_of(service, request, url)[0])
    else:
        await changes.delete(service, request, url)
    return web.Response(status=204)


async def _put(service: CacheService, request: GcsRequest, url: ObjectUrl) -> web.Response:
    http, terms = (
        request.http,
        Terms(request.parameters(*CONDITIONS), request.headers(CUSTOMER_KEY)),
    )
    options = _options(request, *CUSTOMER_KEY, *_CHECKSUMS)
    fields = fields_of(options) | _stated_md5(request)
    chunks, size = stream_body(http), http.content_length
    info = info_in(await store(service, request, url, terms, fields, chunks, size), url)
    return web.Response(headers=_version_headers(info))


async def _copy(service: CacheService, request: GcsRequest, url: ObjectUrl) -> web.Response:
    named = _headers(request, _COPY_SOURCE)[_COPY_SOURCE]
    source = parse_url(f"gs://{percent_decode(named.removeprefix('/'))}")
    # The JSON API may take several calls for what is one request here.
    while True:
        progress = await changes.copy(service, request, "rewriteTo", source, url, {})
        if "resource" in progress:
            break
        if not isinstance(token := progress.get("rewriteToken"), str):
            raise unintelligible(url, "a rewrite that neither ends nor goes on")
        request = request._replace(query={**request.query, "rewriteToken": token})
    info = info_in(progress["resource"], url)
    return xml_response("CopyObjectResult", elements(ETag=info.etag), _version_headers(info))


async def _start_upload(service: CacheService, request: GcsRequest, url: ObjectUrl) -> web.Response:
    request.parameters("uploads")
    options = _options(request)
    carried = msgspec.json.encode(options)
    if len(carried) > _MAX_CARRIED_BYTES:
        raise LimitExceededError(
            f"an upload in parts takes {_MAX_CARRIED_BYTES:,} bytes of metadata: send less, or "
            "use a resumable upload"
        )
    upload = await service.writes.objects.start_upload(url, options)
    upload_id = f"{upload.id}.{urlsafe_b64encode(carried).decode().rstrip('=')}"
    inner = elements(Bucket=url.bucket, Key=url.key, UploadId=upload_id)
    return xml_response("InitiateMultipartUploadResult", inner)


async def _put_part(service: CacheService, request: GcsRequest, url: ObjectUrl) -> web.Response:
    upload_id, _ = _upload_of(service, request, url, "partNumber")
    _headers(request, *_CHECKSUMS, *FIELD_OF_HEADER, USER_METADATA)
    number, size = _part_number(request.query.get("partNumber", "")), request.http.content_length
    if size is None:
        raise InvalidRequestError("the part's size is unknown: send Content-Length")
    declared = declared_checksums(request, _stated_md5(request))
    checksums = Checksums(declared)
    chunks = checksums.passing(stream_body(request.http), is_last=True)
    # The offset is a guess, by which the cache cuts its blocks.
    part = Part(number, (number - 1) * size, size)
    tag = await service.writes.objects.put_part(url, upload_id, part, chunks, declared.get("md5"))
    hashes = _hash_header(checksums.values().items())
    return web.Response(headers={hdrs.ETAG: f'"{tag}"', **hashes})


async def _finish_upload(
    service: CacheService, request: GcsRequest, url: ObjectUrl
) -> web.Response:
    upload_id, options = _upload_of(service, request, url)
    _headers(request, *FIELD_OF_HEADER, USER_METADATA)
    payload = Payload(S3Request(request.http, url, {}, {}))
    listed = await read_list(payload, request.headers(["content-md5"]), _PARTS, request.bodies)
    parts = [
        Part(_part_number(it["PartNumber"]), 0, 0, it["ETag"].strip('"')) for it in listed.entries
    ]
    if any(part.number >= later.number for part, later in pairwise(parts)):
        raise InvalidRequestError("the parts are out of order: list them by rising number")
    written = await service.writes.objects.finish_upload(url, upload_id, parts, options)
    inner = elements(Bucket=url.bucket, Key=url.key, ETag=written.etag)
    headers = None if written.info is None else _version_headers(written.info)
    return xml_response("CompleteMultipartUploadResult", inner, headers)


def _upload_of(
    service: CacheService, request: GcsRequest, url: ObjectUrl, *parameters: str
) -> tuple[str, WriteOptions]:
    given = request.parameters("uploadId", *parameters).get("uploadId", "")
    service.writes.check(url)
    upload_id, _, carried = given.partition(".")
    try:
        options = msgspec.json.decode(urlsafe_b64decode(carried + "=="), type=WriteOptions)
    except ValueError:
        raise no_such_upload(url) from None
    if any(name not in FIELD_OF_HEADER for name, _ in options.headers):
        raise no_such_upload(url)
    return upload_id, options


def _part_number(text: str) -> int:
    if not 1 <= (number := whole_number(text, "the part's number")) <= _PARTS.max_entries:
        raise InvalidRequestError(f"the part's number is {number}: use 1 to {_PARTS.max_entries:,}")
    return number


def _options(request: GcsRequest, *other_headers: str) -> WriteOptions:
    headers = _headers(request, *FIELD_OF_HEADER, USER_METADATA, *other_headers).items()
    return WriteOptions(
        headers=tuple((name, value) for name, value in headers if name in FIELD_OF_HEADER),
        metadata=tuple(
            (name.removeprefix(USER_METADATA), value)
            for name, value in headers
            if name.startswith(USER_METADATA)
        ),
    )


def _headers(request: GcsRequest, *known: str) -> dict[str, str]:
    """The known headers, and all user metadata if that is known. Others that matter refuse."""
    found = []
    for name in sorted({name.lower() for name in request.http.headers}):
        if (USER_METADATA if name.startswith(USER_METADATA) else name) in known:
            found.append(name)
        elif name.startswith(_MEANINGFUL) and not (
            name.startswith(FOR_US) or name in PARAMETER_OF_HEADER
        ):
            raise not_implemented(f"the header {shown(name, 60)} on this write")
    return request.headers(found)


def _stated_md5(request: GcsRequest) -> Document:
    md5 = request.headers(["content-md5"]).get("content-md5")
    return {"md5Hash": md5} if md5 else {}


def _version_headers(info: ObjectInfo) -> dict[str, str]:
    return {
        hdrs.ETAG: info.etag,
        "x-goog-generation": info.version,
        "x-goog-stored-content-length": str(info.size),
        **_hash_header(info.checksums),
    }


def _hash_header(checksums: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {"x-goog-hash": ",".join(map("=".join, checksums))}
