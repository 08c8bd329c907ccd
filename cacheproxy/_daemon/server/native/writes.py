"""PUT and DELETE of an object, and uploads in parts.

The origin holds an upload, and each request names it in full, so it outlasts a restart.
"""

import base64
import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Annotated, TypeVar

from aiohttp import hdrs, web
from msgspec import Meta, Struct, field

from cacheproxy._daemon.origin.base import ABSENT, Part, WriteOptions, Written
from cacheproxy._daemon.server.bodies import stream_body
from cacheproxy._daemon.server.native.documents import Fields
from cacheproxy._daemon.server.native.requests import NativeRequest
from cacheproxy._daemon.server.requests import part_number, whole_number
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.urls import ObjectUrl, parse_prefix, parse_url, shown
from cacheproxy._protocol.writes import (
    CONTENT_HEADERS,
    MAX_BODY_BYTES,
    MAX_PARTS,
    METADATA_PREFIXES,
    check_header,
)

T = TypeVar("T", bound="_Start")

_MAX_JSON_BYTES = 4 * 2**20
# To ignore one of these would store something other than what the client meant.
_NOT_IMPLEMENTED = re.compile(r"x-amz-.*|x-goog-.*|content-range|if-unmodified-since")


class _Start(Fields):
    example = '{"url": "s3://bucket/key"}'
    url: str
    headers: dict[str, str] = field(default_factory=dict)


class _SentPart(Struct, forbid_unknown_fields=True):
    size: Annotated[int, Meta(ge=1, le=MAX_BODY_BYTES)]
    tag: str


class _Finish(_Start, kw_only=True):
    example = f'{_Start.example}, and add "parts", the answers to the parts in order'
    cure = "use fewer, larger parts"
    parts: Annotated[list[_SentPart], Meta(min_length=1, max_length=MAX_PARTS)]


async def answer(request: NativeRequest, url: ObjectUrl) -> object:
    request.service.writes.check(url)
    if request.http.raw_path.partition("?")[2]:
        # A read ignores it. Here that would overwrite or delete some other object.
        raise InvalidRequestError("a write takes no query: write a '?' in a key as %3F")
    options = await _options(request, url, request.http.headers.items())
    if request.http.method == "DELETE":
        if options.if_version is not None:
            raise InvalidRequestError(
                "a delete takes no condition here: drop it, or use the S3 or GCS port"
            )
        await request.service.object_writes.delete(url)
        return {"url": str(url)}
    size, md5 = _body_size(request.http), _body_md5(request.http)
    chunks = stream_body(request.http)
    written = await request.service.object_writes.put(url, chunks, size, options, md5)
    return _describe(url, size, written)


async def checksums(request: NativeRequest) -> object:
    query = request.query("url", "fresh")
    url, fresh = parse_url(query["url"]), query.is_true("fresh", "false")
    info = await request.service.stat(url, fresh=fresh, complete=True)
    return {"etag": info.etag, "checksums": dict(info.checksums)}


async def check(request: NativeRequest) -> object:
    url = parse_prefix(request.query("url")["url"])
    request.service.writes.check(url)
    return {"url": str(url)}


async def start_upload(request: NativeRequest) -> object:
    _, url, options = await _read(request, _Start)
    return (await request.service.object_writes.start_upload(url, options))._asdict()


async def put_part(request: NativeRequest, upload_id: str) -> object:
    query = request.query("url", "part", "offset")
    url = parse_url(query["url"])
    offset = whole_number(query["offset"], "offset", range(MAX_PARTS * MAX_BODY_BYTES + 1))
    part = Part(part_number(query["part"]), offset, _body_size(request.http))
    chunks, md5 = stream_body(request.http), _body_md5(request.http)
    tag = await request.service.object_writes.put_part(url, upload_id, part, chunks, md5)
    return {"size": part.size, "tag": tag}


async def finish_upload(request: NativeRequest, upload_id: str) -> object:
    fields, url, options = await _read(request, _Finish)
    offsets = list(accumulate((part.size for part in fields.parts), initial=0))
    parts = [Part(n + 1, offsets[n], it.size, it.tag) for n, it in enumerate(fields.parts)]
    written = await request.service.object_writes.finish_upload(url, upload_id, parts, options)
    return _describe(url, offsets[-1], written)


async def abort_upload(request: NativeRequest, upload_id: str) -> object:
    url = parse_url(request.query("url")["url"])
    await request.service.object_writes.abort_upload(url, upload_id)
    return {"url": str(url)}


async def _read(request: NativeRequest, kind: type[T]) -> tuple[T, ObjectUrl, WriteOptions]:
    fields = await request.fields(kind, _MAX_JSON_BYTES)
    url = parse_url(fields.url)
    return fields, url, await _options(request, url, fields.headers.items())


async def _options(
    request: NativeRequest, url: ObjectUrl, headers: Iterable[tuple[str, str]]
) -> WriteOptions:
    stored: dict[str, str] = {}
    metadata: dict[str, str] = {}
    conditions: dict[str, str] = {}
    prefix = METADATA_PREFIXES[url.store]
    for given, value in headers:
        name = given.lower()
        if name in CONTENT_HEADERS:
            stored[name] = check_header(name, value)
        elif name.startswith(prefix) and name != prefix:
            metadata[name.removeprefix(prefix)] = check_header(name, value)
        elif name in ("if-match", "if-none-match"):
            conditions[name] = value.strip()
        elif _NOT_IMPLEMENTED.fullmatch(name):
            raise InvalidRequestError(
                f"this route does not take the header {shown(given)}: metadata begins with "
                f"{prefix}, and the S3 and GCS ports take the stores' own options"
            )
    if len(conditions) > 1 or conditions.get("if-none-match", "*") != "*":
        raise InvalidRequestError(
            "a write takes one condition: If-Match with an ETag, or If-None-Match: *"
        )
    version = ABSENT if conditions else None
    if "if-match" in conditions:
        version = await request.service.object_writes.version_with(url, conditions["if-match"])
    return WriteOptions(
        headers=tuple(stored.items()), metadata=tuple(metadata.items()), if_version=version
    )


def _describe(url: ObjectUrl, size: int, written: Written) -> dict[str, object]:
    modified_at = written.info.modified_at if written.info else 0
    return {"url": str(url), "size": size, "etag": written.etag, "modified_at": modified_at}


def _body_size(request: web.BaseRequest) -> int:
    size = request.content_length
    if size is None:
        raise InvalidRequestError("a write needs a Content-Length: send one, or upload in parts")
    if size > MAX_BODY_BYTES:
        raise LimitExceededError(
            f"the body has {size:,} bytes, and the limit is {MAX_BODY_BYTES:,}: upload it in parts"
        )
    return size


def _body_md5(request: web.BaseRequest) -> str | None:
    md5 = request.headers.get(hdrs.CONTENT_MD5)
    try:
        if md5 is None or len(base64.b64decode(md5, validate=True)) == 16:
            return md5
    except ValueError:
        pass
    raise InvalidRequestError(
        f"{shown(str(md5))} is no Content-MD5: send the digest's 16 bytes in base64"
    )
