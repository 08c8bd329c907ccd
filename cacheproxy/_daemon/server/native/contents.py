"""The routes that tell what is cached, and that keep it or drop it."""

from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, field

from cacheproxy._daemon.cache.inventory import MOST_FOLDERS, by_folder
from cacheproxy._daemon.server.native.documents import Emptied, Fields
from cacheproxy._daemon.server.native.manifests import entries_in, read_checked
from cacheproxy._daemon.server.native.requests import NativeRequest
from cacheproxy._protocol.limits import (
    MAX_CHECKED_URLS,
    MAX_MANIFEST_REQUEST_BYTES,
    MAX_PATHS_REQUEST_BYTES,
    MAX_PIN_NAME_CHARS,
)
from cacheproxy._protocol.urls import parse_prefix

_encode_lines = msgspec.json.Encoder().encode_lines


class _Eviction(Fields):
    example = '{"prefix": "s3://bucket/folder/"}'
    prefix: str | None = None
    glob: bool = True
    all: bool = False


class _Check(Fields):
    cure = "ask for fewer"
    urls: Annotated[list[str], Meta(max_length=MAX_CHECKED_URLS)]


class _Pin(Fields):
    example = '{"urls": [], "name": "train", "patterns": ["s3://bucket/train/"]}'
    urls: Emptied = ()
    name: Annotated[str, Meta(max_length=MAX_PIN_NAME_CHARS)] = ""
    patterns: list[str] = field(default_factory=list)
    glob: bool = True


async def evict(request: NativeRequest) -> web.StreamResponse:
    fields = await request.fields(_Eviction)
    if fields.all == (fields.prefix is not None):
        raise fields.error('give either `prefix` or "all": true')
    url = None if fields.prefix is None else parse_prefix(fields.prefix)
    return await request.patiently(request.service.contents.evict(url, may_glob=fields.glob))


async def cached(request: NativeRequest) -> web.StreamResponse:
    query = request.query("url", "glob")
    url = parse_prefix(query["url"]) if "url" in query else None
    found = request.service.contents.stored(url, may_glob=query.is_true("glob", "true"))
    with request.stream("Content-Type: application/x-ndjson\r\n") as reply:
        async for some in found:
            reply.add(_encode_lines(some))
            await reply.flush()
        reply.add(_encode_lines([{"end": True}]))
        return await reply.finish()


async def check(request: NativeRequest) -> web.StreamResponse:
    fields = await request.fields(_Check, MAX_PATHS_REQUEST_BYTES)

    async def answer() -> dict[str, object]:
        missing, size = await request.service.contents.missing(fields.urls)
        return {"missing": missing, "cached_bytes": size}

    return await request.patiently(answer())


async def usage(request: NativeRequest) -> web.StreamResponse:
    query = request.query("url")
    url = parse_prefix(query["url"]) if "url" in query else None

    async def answer() -> dict[str, object]:
        found = request.service.contents.stored(url, may_glob=False)
        total, folders = await by_folder(found, "" if url is None else str(url))
        is_cut = len(folders) >= MOST_FOLDERS
        return {**msgspec.structs.asdict(total), "folders": folders, "truncated": is_cut}

    return await request.patiently(answer())


async def pin(request: NativeRequest) -> web.StreamResponse:
    with request.body(MAX_MANIFEST_REQUEST_BYTES, "pin it in parts, or by its prefix") as body:
        fields, runs = await read_checked(body, _Pin)
        if not fields.name or not (fields.patterns or runs):
            raise fields.error("a pin needs a name, and some patterns or URLs")
        patterns = list(map(parse_prefix, fields.patterns))
        pinning = request.service.contents.pin(fields.name, patterns, entries_in(runs), fields.glob)
        return await request.patiently(pinning)


async def pins(request: NativeRequest) -> web.StreamResponse:
    async def answer() -> dict[str, object]:
        return {"pins": await request.service.contents.pins()}

    return await request.patiently(answer())


async def unpin(request: NativeRequest) -> web.StreamResponse:
    name = request.query("name")["name"]
    return await request.patiently(request.service.contents.unpin(name))
