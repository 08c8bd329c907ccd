"""GET and HEAD of one object, with ranges and conditions, for every front."""

from collections.abc import Callable
from typing import NamedTuple

from aiohttp import hdrs, web
from multidict import CIMultiDictProxy, istr

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.server.conditions import Check, Conditions
from cacheproxy._daemon.server.headers import version_lines
from cacheproxy._daemon.server.reply import Reply, head_of, next_piece
from cacheproxy._daemon.server.statuses import NotModifiedError
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import (
    ObjectChangedError,
    PreconditionFailedError,
    RangeNotSatisfiableError,
)
from cacheproxy._protocol.ranges import ByteRange, parse_range
from cacheproxy._protocol.urls import ObjectUrl

# A front's own header lines for a version, given whether the answer is only a part of it.
Describe = Callable[[ObjectInfo, bool], str]

# How often a read starts again because the object was replaced before its first byte went out.
RESTARTS = 2

_NOT_PLAIN: tuple[istr, ...] = (
    hdrs.RANGE,
    hdrs.IF_MATCH,
    hdrs.IF_NONE_MATCH,
    hdrs.IF_MODIFIED_SINCE,
    hdrs.IF_UNMODIFIED_SINCE,
    hdrs.CACHE_CONTROL,
    hdrs.PRAGMA,
)


class _Asked(NamedTuple):
    request: web.BaseRequest
    url: ObjectUrl
    job: str | None
    conditions: Conditions
    byte_range: ByteRange | None


class Objects:
    def __init__(self, service: CacheService, describe: Describe) -> None:
        self._service = service
        self._describe = describe

    def reply_now(self, request: web.BaseRequest, url: str, job: str | None) -> Reply | None:
        """The hot path: the answer to a plain GET of a small cached object, ready to finish.

        ``url`` is unchecked text. None means: parse it, and call ``answer``.
        """
        if request.method != "GET" or any(map(request.headers.__contains__, _NOT_PLAIN)):
            return None
        hit = self._service.read_now(url, job)
        if hit is None:
            return None
        info, body, result = hit
        reply = Reply(request, 200, self._hit_lines(info, result), len(body))
        reply.add(body)
        return reply

    def bytes_now(self, url: str, job: str | None) -> tuple[bytes, memoryview] | None:
        """The same answer as bytes, for a connection that stays open."""
        hit = self._service.read_now(url, job)
        if hit is None:
            return None
        info, body, result = hit
        return head_of(200, f"{self._hit_lines(info, result)}Content-Length: {len(body)}\r\n"), body

    def _hit_lines(self, info: ObjectInfo, result: str) -> str:
        return f"{version_lines(info)}{self._describe(info, False)}X-Cache: {result}\r\n"

    async def answer(
        self, request: web.BaseRequest, url: ObjectUrl, job: str | None, check: Check | None = None
    ) -> web.StreamResponse:
        byte_range = parse_range(request.headers.get(hdrs.RANGE, ""))
        asked = _Asked(request, url, job, Conditions.of(request.headers, check), byte_range)
        serve = self._head if request.method == "HEAD" else self._get
        fresh, restarts = wants_recheck(request.headers), RESTARTS
        while True:
            try:
                return await serve(asked, fresh)
            except NotModifiedError as same:
                lines = version_lines(same.info) + self._describe(same.info, True)
                return await Reply(request, 304, lines, 0).finish()
            except PreconditionFailedError:
                # The client may know of a newer version than we do.
                if fresh:
                    raise
                fresh = True
            except ObjectChangedError:
                if not restarts or request.transport is None or request.transport.is_closing():
                    raise
                restarts -= 1

    async def _get(self, asked: _Asked, fresh: bool) -> web.StreamResponse:
        request, url, job, conditions, byte_range = asked
        try:
            read = await self._service.open(url, byte_range, fresh=fresh, job=job)
        except RangeNotSatisfiableError:
            if conditions == Conditions():
                raise
            # Conditions come before the range.
            info = conditions.check(await self._service.stat(url))
            if conditions.allow_range(info):
                raise
        else:
            with read:
                info = conditions.check(read.info)
                if byte_range is None or conditions.allow_range(info):
                    # Until the first piece is here, a failure can still be a proper error.
                    first = await next_piece(request, read)
                    part = None if byte_range is None else (read.start, read.end)
                    with self.reply(request, info, part, f"X-Cache: {read.result}\r\n") as reply:
                        await reply.add_rest(read, first)
                        return await reply.finish()
        return await self._get(asked._replace(byte_range=None), False)

    async def _head(self, asked: _Asked, fresh: bool) -> web.StreamResponse:
        request, url, _, conditions, byte_range = asked
        info = await self._service.stat(url, fresh=fresh)
        if not fresh and byte_range is not None and (byte_range.start or 0) >= info.size:
            info = await self._service.stat(url, fresh=True)  # It may have grown.
        if not info.complete and (url.store == "s3" or not info.headers):
            # A listing shows no encoding, and S3's shows no metadata either.
            info = await self._service.stat(url, complete=True)
        conditions.check(info)
        return await self.reply(request, info, conditions.part(byte_range, info), "").finish()

    def reply(
        self, request: web.BaseRequest, info: ObjectInfo, part: tuple[int, int] | None, lines: str
    ) -> Reply:
        lines = version_lines(info) + self._describe(info, part is not None) + lines
        if part is None:
            return Reply(request, 200, lines, info.size)
        start, end = part
        lines += f"Content-Range: bytes {start}-{end - 1}/{info.size}\r\n"
        return Reply(request, 206, lines, end - start)


def wants_recheck(headers: CIMultiDictProxy[str]) -> bool:
    values = headers.getall(hdrs.CACHE_CONTROL, []) or headers.getall(hdrs.PRAGMA, [])
    directives = (part.strip().lower() for value in values for part in value.split(","))
    return any(directive in ("no-cache", "max-age=0") for directive in directives)
