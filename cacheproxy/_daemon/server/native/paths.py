"""``/v1/paths``: the paths of cached files, and the connection by which a process holds them."""

import asyncio
import os
import re
from typing import Annotated
from urllib.parse import quote_from_bytes

from aiohttp import web
from msgspec import Meta, field

from cacheproxy._daemon.read.loans import Loan
from cacheproxy._daemon.read.paths import Asked, NotSharedError
from cacheproxy._daemon.server.listener import connection_of
from cacheproxy._daemon.server.native.documents import Fields
from cacheproxy._daemon.server.native.requests import NativeRequest, checked_job
from cacheproxy._protocol.blockfile import seal_ns
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_PATHS_AHEAD, MAX_PATHS_REQUEST_BYTES
from cacheproxy._protocol.urls import parse_url, shown

_Token = Annotated[str, Meta(max_length=64)]
_Urls = Annotated[list[str], Meta(max_length=MAX_PATHS_AHEAD)]
_HOLDER = re.compile(r"[A-Za-z0-9_-]{1,64}")


class _Request(Fields):
    example = '{"url": "s3://bucket/key", "keep": "token"}'
    url: str | None = None
    keep: _Token | None = None
    job: str | None = None
    fresh: bool = False
    ahead: Annotated[int, Meta(ge=0, le=MAX_PATHS_AHEAD)] = 0
    coming: _Urls = field(default_factory=list)
    used: _Urls = field(default_factory=list)
    release: list[_Token] = field(default_factory=list)


async def lend(request: NativeRequest, name: str) -> web.StreamResponse:
    fields = await request.fields(_Request, MAX_PATHS_REQUEST_BYTES)
    service, job = request.service, checked_job(fields.job)
    url = None if fields.url is None else service.allow(parse_url(fields.url))
    paths, holder = service.paths, service.paths.loans.holder(_checked(name))
    paths.report(holder, fields.used, job)
    paths.loans.release(holder, fields.release)

    def describe(loan: Loan) -> tuple[str, str, str, int, int]:
        file_id = loan.block.file_id
        source = service.cache.volume.files[loan.block.disk].path(file_id)
        return loan.block.url, _quoted(loan.path), _quoted(source), loan.size, seal_ns(file_id)

    async def answer() -> dict[str, object]:
        if url is None:
            await paths.loans.settle()
            return {}
        asked = Asked(url, name, fields.keep, job, fields.fresh, fields.ahead, fields.coming)
        try:
            lent = await paths.lend(asked)
        except NotSharedError as error:
            return {"files": [], "reason": str(error)}
        return {
            "files": list(map(describe, (lent.asked, *lent.ahead))),
            "valid_s": lent.valid_s,
            "owner": os.geteuid(),
            "held": holder.connections > 0,
        }

    return await request.patiently(answer())


async def hold(request: NativeRequest, name: str) -> web.StreamResponse:
    holding = request.service.paths.loans.holding(_checked(name), request.departure())
    with holding, request.stream() as reply:
        await reply.flush()
        connection_of(request.http).mark_dispensable()
        await asyncio.Event().wait()
        return await reply.finish()


def _checked(name: str) -> str:
    if not _HOLDER.fullmatch(name):
        raise InvalidRequestError(
            f"{shown(name)} is not a holder's name: use 1 to 64 letters, digits, '-' and '_'"
        )
    return name


def _quoted(path: str) -> str:
    """A path need not be UTF-8."""
    return path if path.isascii() and "%" not in path else quote_from_bytes(os.fsencode(path))
