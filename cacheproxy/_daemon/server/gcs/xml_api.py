"""The XML API, translated into the terms of the JSON API, which is all that the origin speaks."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from itertools import pairwise

import msgspec
from aiohttp import hdrs, web

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.base import Part, WriteOptions
from cacheproxy._daemon.origin.gcs.answers import FIELD_OF_HEADER, USER_METADATA, Document, info_in
from cacheproxy._daemon.origin.gcs.writes import fields_of
from cacheproxy._daemon.origin.refusals import no_such_upload, unintelligible
from cacheproxy._daemon.server.bodies import stream_body
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.gcs import changes
from cacheproxy._daemon.server.gcs.answers import hash_header
from cacheproxy._daemon.server.gcs.downloads import download
from cacheproxy._daemon.server.gcs.metadata import answer_bucket
from cacheproxy._daemon.server.gcs.requests import CUSTOMER_KEY, GcsRequest
from cacheproxy._daemon.server.gcs.uploads import Checksums, declared_checksums, store
from cacheproxy._daemon.server.requests import Operations, dispatch, endpoint_path, part_number
from cacheproxy._daemon.server.s3 import listing
from cacheproxy._daemon.server.s3.documents import elements, xml_response
from cacheproxy._daemon.server.s3.lists import PARTS, read_list
from cacheproxy._daemon.server.statuses import not_implemented
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.urls import make_url, parse_url, percent_decode, shown

# The starts of the headers and parameters about the client's own signature or software.
_FOR_US = (
    *("x-goog-algorithm", "x-goog-api-", "x-goog-content-sha256", "x-goog-credential"),
    *("x-goog-date", "x-goog-expires", "x-goog-gcs-idempotency-token", "x-goog-project-id"),
    *("x-goog-signature", "x-goog-signedheaders", "x-goog-user-project"),
)
_OLD_SIGNATURE = ("GoogleAccessId", "Expires", "Signature")
_PARAMETER_OF_HEADER = {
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
# An upload's id carries the object's metadata, and must fit in a request's first line.
_MAX_CARRIED_BYTES = 3000


async def answer(
    context: Context, http: web.BaseRequest, path: str, query: dict[str, str]
) -> web.StreamResponse:
    if path == "/":
        raise not_implemented("the listing of buckets")
    bucket, _, key = endpoint_path(path).partition("/")
    request = GcsRequest(context, http, make_url("gs", bucket, key), {})
    for name, value in query.items():
        if name not in _OLD_SIGNATURE and not name.lower().startswith(_FOR_US):
            request.query[name] = value
    for name, value in request.headers(_PARAMETER_OF_HEADER).items():
        request.query[_PARAMETER_OF_HEADER[name]] = value
    return await dispatch(_OPERATIONS, request)


async def _list(request: GcsRequest) -> web.Response:
    request.query = request.parameters(*listing.PARAMETERS)
    return await listing.answer_listing(request)


async def _head_bucket(request: GcsRequest) -> web.Response:
    await answer_bucket(request)
    return web.Response()


async def _put(request: GcsRequest) -> web.Response:
    http, url = request.http, request.url
    if _COPY_SOURCE in http.headers:
        return await _copy(request)
    terms, options = request.terms(), _options(request, *CUSTOMER_KEY, *_CHECKSUMS)
    fields = fields_of(options) | _stated_md5(request)
    resource = await store(request, url, terms, fields, stream_body(http), http.content_length)
    return web.Response(headers=_version_headers(info_in(resource, url)))


async def _copy(request: GcsRequest) -> web.Response:
    url, named = request.url, _headers(request, _COPY_SOURCE)[_COPY_SOURCE]
    source = parse_url(f"gs://{percent_decode(named.removeprefix('/'))}")
    # The JSON API may take several calls for what is one request here.
    while "resource" not in (progress := await changes.copy(request, "rewriteTo", source, url, {})):
        if not isinstance(token := progress.get("rewriteToken"), str):
            raise unintelligible(url, "a rewrite that neither ends nor goes on")
        request.query["rewriteToken"] = token
    info = info_in(progress["resource"], url)
    return xml_response("CopyObjectResult", elements(ETag=info.etag), _version_headers(info))


async def _delete(request: GcsRequest) -> web.Response:
    _headers(request)
    if "uploadId" not in request.query:
        return await changes.delete(request)
    await request.service.object_writes.abort_upload(request.url, _upload_of(request)[0])
    return web.Response(status=204)


async def _start_upload(request: GcsRequest) -> web.Response:
    url, objects = request.url, request.service.object_writes
    request.parameters("uploads")
    options = _options(request)
    carried = msgspec.json.encode(options)
    if len(carried) > _MAX_CARRIED_BYTES:
        raise LimitExceededError(
            f"an upload in parts takes {_MAX_CARRIED_BYTES:,} bytes of metadata: send less, or "
            "use a resumable upload"
        )
    upload = await objects.start_upload(url, options)
    upload_id = f"{upload.id}.{urlsafe_b64encode(carried).decode().rstrip('=')}"
    inner = elements(Bucket=url.bucket, Key=url.key, UploadId=upload_id)
    return xml_response("InitiateMultipartUploadResult", inner)


async def _put_part(request: GcsRequest) -> web.Response:
    url, objects = request.url, request.service.object_writes
    upload_id, _ = _upload_of(request, "partNumber")
    _headers(request, *_CHECKSUMS, *FIELD_OF_HEADER, USER_METADATA)
    number, size = part_number(request.query.get("partNumber", "")), request.http.content_length
    if size is None:
        raise InvalidRequestError("the part's size is unknown: send Content-Length")
    declared = declared_checksums(request, _stated_md5(request))
    checksums = Checksums(declared)
    chunks = checksums.passing(stream_body(request.http), is_last=True)
    # The offset is a guess, by which the cache cuts its blocks.
    part = Part(number, (number - 1) * size, size)
    tag = await objects.put_part(url, upload_id, part, chunks, declared.get("md5"))
    hashes = hash_header(checksums.digest.in_base64().items())
    return web.Response(headers={hdrs.ETAG: f'"{tag}"', **hashes})


async def _finish_upload(request: GcsRequest) -> web.Response:
    url, objects = request.url, request.service.object_writes
    upload_id, options = _upload_of(request)
    _headers(request, *FIELD_OF_HEADER, USER_METADATA)
    listed = await read_list(request, request.headers(["content-md5"]), PARTS)
    parts = [
        Part(part_number(it["PartNumber"]), 0, 0, it["ETag"].strip('"')) for it in listed.entries
    ]
    if any(part.number >= later.number for part, later in pairwise(parts)):
        raise InvalidRequestError("the parts are out of order: list them by rising number")
    written = await objects.finish_upload(url, upload_id, parts, options)
    inner = elements(Bucket=url.bucket, Key=url.key, ETag=written.etag)
    headers = None if written.info is None else _version_headers(written.info)
    return xml_response("CompleteMultipartUploadResult", inner, headers)


def _upload_of(request: GcsRequest, *parameters: str) -> tuple[str, WriteOptions]:
    given = request.parameters("uploadId", *parameters).get("uploadId", "")
    request.service.writes.check(request.url)
    upload_id, _, carried = given.partition(".")
    try:
        options = msgspec.json.decode(urlsafe_b64decode(carried + "=="), type=WriteOptions)
    except ValueError:
        raise no_such_upload(request.url) from None
    if any(name not in FIELD_OF_HEADER for name, _ in options.headers):
        raise no_such_upload(request.url)
    return upload_id, options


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
            name.startswith(_FOR_US) or name in _PARAMETER_OF_HEADER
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
        **hash_header(info.checksums),
    }


_OPERATIONS: Operations[GcsRequest] = {
    ("GET", "object"): {(): download},
    ("HEAD", "object"): {(): download},
    ("PUT", "object"): {("uploadId",): _put_part, (): _put},
    ("POST", "object"): {("uploads",): _start_upload, ("uploadId",): _finish_upload},
    ("DELETE", "object"): {(): _delete},
    ("GET", "bucket"): {(): _list},
    ("HEAD", "bucket"): {(): _head_bucket},
}
