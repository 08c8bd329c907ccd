"""GetObject and HeadObject.

The cache holds one version of each key, and none that takes a customer's key to read. A request
for anything else goes to the origin with its headers checked, and its body is not kept.
"""

from contextlib import closing, suppress
from functools import partial

from aiohttp import hdrs, web

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.s3.forwarding import PassedAnswer
from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._daemon.server.headers import (
    CONTENT_HEADERS,
    OBJECT_LINES,
    content_lines,
    header_lines,
)
from cacheproxy._daemon.server.objects import Objects
from cacheproxy._daemon.server.reply import Reply, next_piece
from cacheproxy._daemon.server.requests import StoreRequest
from cacheproxy._daemon.server.s3.requests import CUSTOMER_KEY, EXPECTED_OWNER, READ_CONDITIONS
from cacheproxy._daemon.server.statuses import OtherVersionError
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
_PASSED = _AMZ | READ_CONDITIONS | {"range"}


async def read(request: StoreRequest) -> web.StreamResponse:
    request.allow(_PARAMETERS, _AMZ)
    if not _FOR_THE_ORIGIN.isdisjoint(request.amz):
        return await _from_origin(request)
    if "partNumber" in request.query:
        return await _part(request)
    objects = Objects(request.service, partial(_describe, request))
    version_id = request.query.get("versionId")
    if version_id is None:
        if reply := objects.reply_now(request.http, str(request.url), None):
            return await reply.finish()
        return await objects.answer(request.http, request.url, None)

    def check(info: ObjectInfo) -> None:
        if ("x-amz-version-id", version_id) not in info.headers:
            raise OtherVersionError

    # Clients pin the version that they have just seen, which is nearly always the current one.
    with suppress(OtherVersionError, NotFoundError, AccessDeniedError, OriginRefusedError):
        check(await request.service.stat(request.url, complete=True))
        return await objects.answer(request.http, request.url, None, check=check)
    return await _from_origin(request)


async def _part(request: StoreRequest) -> web.StreamResponse:
    """Only the origin knows where a part lies. Its bytes are a range of the cached object."""
    if request.http.method == "HEAD" or "versionId" in request.query:
        return await _from_origin(request)
    # A GET explains any of these better than a HEAD can.
    with suppress(OriginRefusedError, RangeNotSatisfiableError, ObjectChangedError):
        with closing(await _ask(request, "HEAD")) as head:
            extent = None if hdrs.RANGE in request.http.headers else head.extent()
        if extent is not None:
            with await request.service.open(request.url, ByteRange(*extent)) as read:
                if read.info.etag == head.etag and (read.start, read.end) == extent:
                    first = await next_piece(request.http, read)
                    with _reply(request, head, f"X-Cache: {read.result}\r\n") as reply:
                        await reply.add_rest(read, first)
                        return await reply.finish()
    return await _from_origin(request)


async def _from_origin(request: StoreRequest) -> web.StreamResponse:
    with closing(await _ask(request, request.http.method)) as answer:
        source = partial(request.service.forward_piece, answer.read)
        return await _reply(request, answer, "X-Cache: bypass\r\n").pass_on(source)


async def _ask(request: StoreRequest, method: str) -> PassedAnswer:
    url, headers = request.url, request.headers(_PASSED)
    return await request.service.forward_download(
        url, lambda origin: as_s3(origin).pass_read(method, url, headers, request.query)
    )


def _reply(request: StoreRequest, answer: PassedAnswer, lines: str) -> Reply:
    lines = header_lines(answer.headers) + OBJECT_LINES + lines
    return Reply(request.http, answer.status, lines, answer.length)


def _describe(request: StoreRequest, info: ObjectInfo, is_partial: bool) -> str:
    overrides = [(_OVERRIDES[name], v) for name, v in request.query.items() if name in _OVERRIDES]
    lines = content_lines((*info.headers, *overrides), "binary/octet-stream", "")
    # A client would test a range against the whole object's checksum, and fail.
    if request.amz.get(_CHECKSUM_MODE) == "ENABLED" and info.checksums and not is_partial:
        lines += header_lines((f"x-amz-checksum-{name}", value) for name, value in info.checksums)
        lines += "x-amz-checksum-type: FULL_OBJECT\r\n"
    return lines
