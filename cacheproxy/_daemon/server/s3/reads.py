"""GetObject and HeadObject.

The cache holds one version of each key, and none that takes a customer's key to read. A request
for anything else goes to the origin with its headers checked, and its body is not kept.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import lru_cache, partial

from aiohttp import hdrs, web

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.s3.forwarding import PassedAnswer
from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._daemon.server.headers import OBJECT_LINES, header_lines
from cacheproxy._daemon.server.objects import Describe, Objects
from cacheproxy._daemon.server.reply import Reply, next_piece
from cacheproxy._daemon.server.s3.requests import (
    CONTENT_HEADERS,
    CUSTOMER_KEY,
    EXPECTED_OWNER,
    S3Request,
)
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    NotFoundError,
    ObjectChangedError,
    OriginRefusedError,
    RangeNotSatisfiableError,
)
from cacheproxy._protocol.ranges import ByteRange

_CHECKSUM_MODE = "x-amz-checksum-mode"
_OVERRIDES = {f"response-{name}": name for name in CONTENT_HEADERS}
_PARAMETERS = frozenset({"versionId", "partNumber", *_OVERRIDES})
# Only the origin can judge these.
_FOR_THE_ORIGIN = CUSTOMER_KEY | {EXPECTED_OWNER}
_AMZ = _FOR_THE_ORIGIN | {_CHECKSUM_MODE}
_PASSED = _AMZ | {"range", "if-match", "if-none-match", "if-modified-since", "if-unmodified-since"}
_VERSION_ID = "x-amz-version-id"


class _NotTheCachedVersionError(Exception):
    pass


class Reads:
    def __init__(self, service: CacheService) -> None:
        self._service = service

    async def answer(self, request: S3Request) -> web.StreamResponse:
        request.allow(_PARAMETERS, _AMZ)
        if not _FOR_THE_ORIGIN.isdisjoint(request.amz):
            return await self._from_origin(request)
        if "partNumber" in request.query:
            return await self._part(request)
        objects = Objects(self._service, _describer(request))
        version_id = request.query.get("versionId")
        if version_id is None:
            if reply := objects.reply_now(request.http, str(request.url), None):
                return await reply.finish()
            return await objects.answer(request.http, request.url, None)

        # Clients pin the version that they have just seen, which is nearly always the current one.
        check = partial(_check_version_id, version_id)
        with suppress(
            _NotTheCachedVersionError, NotFoundError, AccessDeniedError, OriginRefusedError
        ):
            check(await self._service.stat(request.url, complete=True))
            return await objects.answer(request.http, request.url, None, check=check)
        return await self._from_origin(request)

    async def _part(self, request: S3Request) -> web.StreamResponse:
        """Only the origin knows where a part lies. Its bytes are a range of the cached object."""
        if request.http.method == "HEAD" or "versionId" in request.query:
            return await self._from_origin(request)
        # A GET explains any of these better than a HEAD can.
        with suppress(OriginRefusedError, RangeNotSatisfiableError, ObjectChangedError):
            with closing(await self._ask(request, "HEAD")) as head:
                extent = None if hdrs.RANGE in request.http.headers else head.extent()
            if extent is not None:
                with await self._service.open(request.url, ByteRange(*extent)) as read:
                    if read.info.etag == head.etag and (read.start, read.end) == extent:
                        first = await next_piece(request.http, read)
                        with _reply(request, head, f"X-Cache: {read.result}\r\n") as reply:
                            await reply.add_rest(read, first)
                            return await reply.finish()
        return await self._from_origin(request)

    async def _from_origin(self, request: S3Request) -> web.StreamResponse:
        with (
            closing(await self._ask(request, request.http.method)) as answer,
            _reply(request, answer, "X-Cache: bypass\r\n") as reply,
        ):
            while piece := await self._service.forward_piece(answer.read):
                reply.add(piece)
                await reply.flush()
            return await reply.finish()

    async def _ask(self, request: S3Request, method: str) -> PassedAnswer:
        url, headers, service = request.url, request.headers(_PASSED), self._service
        return await service.forward_download(
            url, lambda origin: as_s3(origin).pass_read(method, url, headers, request.query)
        )


def _check_version_id(version_id: str, info: ObjectInfo) -> None:
    if (_VERSION_ID, version_id) not in info.headers:
        raise _NotTheCachedVersionError


def _reply(request: S3Request, answer: PassedAnswer, lines: str) -> Reply:
    lines = header_lines(answer.headers) + OBJECT_LINES + lines
    return Reply(request.http, answer.status, lines, answer.length)


def _describer(request: S3Request) -> Describe:
    overrides = {_OVERRIDES[name]: v for name, v in request.query.items() if name in _OVERRIDES}
    return partial(_describe, request.amz.get(_CHECKSUM_MODE) == "ENABLED", overrides)


def _describe(
    with_checksum: bool, overrides: Mapping[str, str], info: ObjectInfo, is_partial: bool
) -> str:
    lines = _object_lines((*info.headers, *overrides.items()) if overrides else info.headers)
    # A client would test a range against the whole object's checksum, and fail.
    if with_checksum and info.checksums and not is_partial:
        lines += header_lines((f"x-amz-checksum-{name}", value) for name, value in info.checksums)
        lines += "x-amz-checksum-type: FULL_OBJECT\r\n"
    return lines


@lru_cache(maxsize=256)
def _object_lines(headers: Iterable[tuple[str, str]]) -> str:
    shown = {"Content-Type": "binary/octet-stream"}
    shown.update((CONTENT_HEADERS.get(name, name), value) for name, value in headers)
    return header_lines(shown.items())
