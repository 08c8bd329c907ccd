"""PUT and DELETE of an object, and uploads in parts.

The origin holds an upload, and each request names it in full, so it outlasts a restart.
"""

from collections.abc import Awaitable, Callable
from itertools import accumulate
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from cacheproxy._daemon.origin.base import Part, Written
from cacheproxy._daemon.server.bodies import Body, stream_body
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.native.requests import query_of
from cacheproxy._daemon.server.native.writes_options import body_md5, body_size, write_options
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, parse_prefix, parse_url, shown
from cacheproxy._protocol.writes import MAX_BODY_BYTES, MAX_PARTS

T = TypeVar("T")

_MAX_JSON_BYTES = 4 * 2**20


class _Start(Struct, forbid_unknown_fields=True):
    url: str
    headers: dict[str, str] = {}


class _SentPart(Struct, forbid_unknown_fields=True):
    size: Annotated[int, Meta(ge=1, le=MAX_BODY_BYTES)]
    tag: str


class _Finish(_Start, kw_only=True):
    parts: Annotated[list[_SentPart], Meta(min_length=1, max_length=MAX_PARTS)]


class NativeWrites:
    def __init__(self, context: Context) -> None:
        self._service = context.service
        self._bodies = context.bodies
        self._objects = context.service.writes.objects
        self.routes: dict[str, dict[str, Callable[..., Awaitable[object]]]] = {
            "/v1/checksums": {"GET": self._checksums},
            "/v1/writable": {"GET": self._check},
            "/v1/uploads": {"POST": self._start},
            "/v1/uploads/<id>": {"PUT": self._part, "POST": self._finish, "DELETE": self._abort},
        }

    async def answer(self, request: web.BaseRequest, url: ObjectUrl) -> object:
        self._service.writes.check(url)
        if request.raw_path.partition("?")[2]:
            # A read ignores it. Here that would overwrite or delete some other object.
            raise InvalidRequestError("a write takes no query: write a '?' in a key as %3F")
        options = await write_options(self._objects, url, request.headers.items())
        if request.method == "DELETE":
            if options.if_version is not None:
                raise InvalidRequestError(
                    "a delete takes no condition here: drop it, or use the S3 or GCS port"
                )
            await self._objects.delete(url)
            return {"url": str(url)}
        size, md5 = body_size(request), body_md5(request)
        written = await self._objects.put(url, stream_body(request), size, options, md5)
        return _describe(url, size, written)

    async def _checksums(self, request: web.BaseRequest) -> object:
        query = query_of(request, "url", "fresh")
        fresh = query.get("fresh", "false")
        if fresh not in ("true", "false"):
            raise InvalidRequestError(f"fresh={shown(fresh)} is not a choice: use true or false")
        url = parse_url(_required(query, "url"))
        info = await self._service.stat(url, fresh=fresh == "true", complete=True)
        return {"etag": info.etag, "checksums": dict(info.checksums)}

    async def _check(self, request: web.BaseRequest) -> object:
        url = parse_prefix(_required(query_of(request, "url"), "url"))
        self._service.writes.check(url)
        return {"url": str(url)}

    async def _start(self, request: web.BaseRequest) -> object:
        fields = await self._read(request, _Start)
        url = parse_url(fields.url)
        options = await write_options(self._objects, url, fields.headers.items())
        return (await self._objects.start_upload(url, options))._asdict()

    async def _part(self, request: web.BaseRequest, upload_id: str) -> object:
        query = query_of(request, "url", "part", "offset")
        url = parse_url(_required(query, "url"))
        part = Part(
            _number(query, "part", 1, MAX_PARTS),
            _number(query, "offset", 0, MAX_PARTS * MAX_BODY_BYTES),
            body_size(request),
        )
        chunks, md5 = stream_body(request), body_md5(request)
        tag = await self._objects.put_part(url, upload_id, part, chunks, md5)
        return {"size": part.size, "tag": tag}

    async def _finish(self, request: web.BaseRequest, upload_id: str) -> object:
        fields = await self._read(request, _Finish)
        url = parse_url(fields.url)
        options = await write_options(self._objects, url, fields.headers.items())
        offsets = list(accumulate((part.size for part in fields.parts), initial=0))
        parts = [Part(n + 1, offsets[n], it.size, it.tag) for n, it in enumerate(fields.parts)]
        written = await self._objects.finish_upload(url, upload_id, parts, options)
        return _describe(url, offsets[-1], written)

    async def _abort(self, request: web.BaseRequest, upload_id: str) -> object:
        url = parse_url(_required(query_of(request, "url"), "url"))
        await self._objects.abort_upload(url, upload_id)
        return {"url": str(url)}

    async def _read(self, request: web.BaseRequest, kind: type[T]) -> T:
        with Body(request, self._bodies, _MAX_JSON_BYTES, "use fewer, larger parts") as body:
            text = b"".join([data async for data in body])
        try:
            return msgspec.json.decode(text.decode("utf-8-sig"), type=kind)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise InvalidRequestError(
                f'{shown(str(error))}: send JSON such as {{"url": "s3://bucket/key"}}, and to '
                'finish add "parts", the answers to the parts in order'
            ) from None


def _describe(url: ObjectUrl, size: int, written: Written) -> dict[str, object]:
    modified_at = written.info.modified_at if written.info else 0
    return {"url": str(url), "size": size, "etag": written.etag, "modified_at": modified_at}


def _required(query: dict[str, str], name: str) -> str:
    if name not in query:
        raise InvalidRequestError(f"the query lacks {name}=: add it, percent-encoded")
    return query[name]


def _number(query: dict[str, str], name: str, least: int, most: int) -> int:
    text = _required(query, name)
    if not (text.isdecimal() and len(text) <= 20 and least <= int(text) <= most):
        raise InvalidRequestError(
            f"{name}={shown(text)} is out of range: use a whole number from {least} to {most:,}"
        )
    return int(text)
