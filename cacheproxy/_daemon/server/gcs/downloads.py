"""An object's bytes, for both APIs.

As on GCS, an object stored with ``Content-Encoding: gzip`` is unzipped for a client that does not
accept gzip, and the range is then ignored. The cache holds the stored bytes alone.
"""

import asyncio
import re
import zlib
from contextlib import closing, suppress
from functools import partial

from aiohttp import hdrs, web

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.read.stream import Read
from cacheproxy._daemon.server.conditions import Conditions
from cacheproxy._daemon.server.gcs.answers import download_lines
from cacheproxy._daemon.server.gcs.requests import GcsRequest, Wanted
from cacheproxy._daemon.server.headers import version_lines
from cacheproxy._daemon.server.objects import Objects
from cacheproxy._daemon.server.reply import Bytes, Reply, Source
from cacheproxy._daemon.server.statuses import OtherVersionError
from cacheproxy._protocol.errors import CacheProxyError, NotFoundError, OriginRefusedError
from cacheproxy._protocol.ranges import parse_range

_UNZIPPED_PIECE_BYTES = 256 * 2**10
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))", re.IGNORECASE)


class _ZippedError(CacheProxyError):
    """The version at hand is stored zipped, and the client does not accept that."""


async def download(request: GcsRequest) -> web.StreamResponse:
    wanted, objects = Wanted(request), Objects(request.service, download_lines)
    if not wanted.key_headers:
        try:
            return await _live(request, wanted, objects)
        except (OtherVersionError, NotFoundError):
            transport = request.http.transport
            if not wanted.selection or transport is None or transport.is_closing():
                raise
    return await _uncached(request, wanted, objects)


async def _live(request: GcsRequest, wanted: Wanted, objects: Objects) -> web.StreamResponse:
    service, http, url = request.service, request.http, request.url
    if _accepts_gzip(http):
        if not wanted.numbers and (reply := objects.reply_now(http, str(url), None)):
            return await reply.finish()
        return await objects.answer(http, url, None, check=wanted.check)

    def check(info: ObjectInfo) -> None:
        wanted.check(info)
        if _needs_unzipping(info):
            raise _ZippedError("the object was replaced by a zipped one: try again")

    try:
        return await objects.answer(http, url, None, check=check)
    except _ZippedError:
        # A download does not tell whether the object's Cache-Control forbids unzipping.
        info = await service.stat(url, complete=True)
    if _needs_unzipping(info):
        conditions = Conditions.of(http.headers, wanted.check)
        conditions.check(info)
        if http.method == "HEAD":
            return await _unzipped_reply(http, info, "").finish()
        with await service.open(url) as read:
            if _needs_unzipping(conditions.check(read.info)):  # Unless it was replaced just now.
                reply = _unzipped_reply(http, read.info, f"X-Cache: {read.result}\r\n")
                return await _send_unzipped(reply, partial(_next_cached, read))
    return await objects.answer(http, url, None, check=check)


async def _uncached(request: GcsRequest, wanted: Wanted, objects: Objects) -> web.StreamResponse:
    """For a customer's key, and for a generation that is not the live one."""
    service, http, url = request.service, request.http, request.url
    origin = request.origin().selecting(wanted.selection, wanted.key_headers)
    info = await service.forward(url, "read", lambda _: origin.stat(url))
    conditions, lines = Conditions.of(http.headers, wanted.check), "X-Cache: bypass\r\n"
    conditions.check(info)
    unzip = _needs_unzipping(info) and not _accepts_gzip(http)
    part = None if unzip else conditions.part(parse_range(http.headers.get(hdrs.RANGE, "")), info)
    reply = _unzipped_reply(http, info, lines) if unzip else objects.reply(http, info, part, lines)
    if http.method == "HEAD":
        return await reply.finish()
    start, end = part or (0, None)
    get = partial(origin.get, url, start, end, info.version)
    with closing(await service.forward_download(url, lambda _: get())) as body:
        send = _send_unzipped if unzip else Reply.pass_on
        return await send(reply, partial(service.forward_piece, body.read))


def _accepts_gzip(http: web.BaseRequest) -> bool:
    return _ACCEPTS_GZIP.search(http.headers.get(hdrs.ACCEPT_ENCODING, "")) is not None


def _needs_unzipping(info: ObjectInfo) -> bool:
    headers = dict(info.headers)
    is_zipped = headers.get("content-encoding", "").lower() == "gzip"
    return is_zipped and "no-transform" not in headers.get("cache-control", "").lower()


def _unzipped_reply(http: web.BaseRequest, info: ObjectInfo, lines: str) -> Reply:
    own = version_lines(info).replace("ETag: ", "ETag: W/", 1)
    own = own.replace("Accept-Ranges: bytes", "Accept-Ranges: none")
    return Reply(http, 200, own + download_lines(info, False, unzipped=True) + lines, None)


async def _next_cached(read: Read) -> Bytes:
    piece = await read.next(spans=False)
    assert piece is None or isinstance(piece, bytes | bytearray | memoryview)
    return piece or b""


async def _send_unzipped(reply: Reply, source: Source) -> web.StreamResponse:
    """In pieces of bounded size, however far the object expands. It may have several members."""
    member = None
    with reply:
        with suppress(zlib.error):
            while piece := await source():
                # In slices, because zlib copies what it has not used yet at every step.
                for at in range(0, len(piece), _UNZIPPED_PIECE_BYTES // 4):
                    rest = piece[at : at + _UNZIPPED_PIECE_BYTES // 4]
                    while rest:
                        if member is None or member.eof:
                            member = zlib.decompressobj(wbits=31)
                        reply.add(member.decompress(rest, _UNZIPPED_PIECE_BYTES))
                        if reply.full:
                            await reply.flush()
                        rest = member.unused_data if member.eof else member.unconsumed_tail
                    await asyncio.sleep(0)
            if member is None or member.eof:
                return await reply.finish()
        raise OriginRefusedError(
            "the object is marked Content-Encoding: gzip, and is not whole gzip data: "
            "send Accept-Encoding: gzip to get its stored bytes"
        )
