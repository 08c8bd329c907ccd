"""``GET /v1/list``: a prefix or a glob as JSON Lines, whose last line says how it ended."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from cacheproxy._daemon.model import ListedObject, ListQuery
from cacheproxy._daemon.origin.patterns import Listed
from cacheproxy._daemon.server.native.requests import NativeRequest
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError, error_to_json
from cacheproxy._protocol.globs import has_wildcard
from cacheproxy._protocol.urls import ObjectUrl, parse_prefix

_Lines = list[dict[str, Any]]
_encode_lines = msgspec.json.Encoder().encode_lines


async def answer_listing(request: NativeRequest) -> web.StreamResponse:
    service, query = request.service, request.query("url", "glob", "delimiter")
    url, may_glob = parse_prefix(query["url"]), query.is_true("glob", "true")
    delimiter = query.get("delimiter", "")
    if delimiter and may_glob and has_wildcard(url.key):
        raise InvalidRequestError(
            "a glob takes no delimiter: drop it, or add glob=false if the prefix is literal"
        )
    listed = Listed(service.list_page, url)
    pages = _one_level(service, url, delimiter) if delimiter else _all_objects(listed, may_glob)
    async with aclosing(pages):
        page = await anext(pages, None)
        lines = "Content-Type: application/x-ndjson\r\n"
        if listed.pattern.glob is not None:
            lines += f"X-Cacheproxy-Glob-Folder: {quote(str(listed.pattern.prefix), ':/')}\r\n"
        with request.stream(lines) as reply:
            last: dict[str, Any] = {"end": True}
            try:
                while page is not None:
                    reply.add(_encode_lines(page))
                    await reply.flush()
                    page = await anext(pages, None)
            except CacheProxyError as error:
                last = {"error": error_to_json(error)}
            if listed.shortfall is not None:
                last["shortfall"] = listed.shortfall
            reply.add(_encode_lines([last]))
            return await reply.finish()


async def _all_objects(listed: Listed, may_glob: bool) -> AsyncGenerator[_Lines]:
    root = str(listed.pattern.prefix._replace(key=""))
    async with aclosing(listed.batches(may_glob=may_glob)) as batches:
        async for batch in batches:
            yield [_object_line(root, each) for each in batch]


async def _one_level(
    service: CacheService, prefix: ObjectUrl, delimiter: str
) -> AsyncGenerator[_Lines]:
    root = str(prefix._replace(key=""))
    token = None
    while True:
        page = await service.list_page(ListQuery(prefix, delimiter, token))
        found = [_object_line(root, listed) for listed in page.objects]
        found += [{"prefix": root + folder} for folder in page.prefixes]
        yield sorted(found, key=lambda line: line.get("url") or line["prefix"])
        token = page.next_token
        if token is None:
            return


def _object_line(root: str, listed: ListedObject) -> dict[str, Any]:
    info = listed.info
    return {
        "url": root + listed.key,
        "size": info.size,
        "etag": info.etag,
        "modified_at": info.modified_at,
    }
