"""``/v1/locate``: where the files of some objects or blocks are, and what was read of them."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct, field

from cacheproxy._daemon.read.direct import Grant, Report
from cacheproxy._daemon.server.native.documents import Count, Fields
from cacheproxy._daemon.server.native.requests import NativeRequest, checked_job, reply_lines
from cacheproxy._daemon.server.reply import Reply
from cacheproxy._protocol.blockfile import BLOCK_BYTES, FORMAT
from cacheproxy._protocol.errors import LimitExceededError
from cacheproxy._protocol.limits import (
    MAX_LOCATE_REQUEST_BYTES,
    MAX_LOCATE_URLS,
    MAX_REPORTED_STRETCHES,
)
from cacheproxy._protocol.urls import parse_url

_as_uri = lru_cache(maxsize=1)(Path.as_uri)
_LINES = "Content-Type: application/json\r\nCache-Control: no-store\r\n"


class _Report(Struct, forbid_unknown_fields=True):
    grant: str
    tried: Count
    failed: Annotated[list[Count], Meta(max_length=MAX_LOCATE_URLS)] = []


class _Request(Fields):
    cure = "ask for fewer"
    urls: list[str] = field(default_factory=list)
    job: str | None = None
    in_order: bool = False
    ahead: bool = False
    # Of the files that the client can read. One that knows another is sent to HTTP.
    format: int = 1
    report: _Report | None = None


class _BlocksReport(Struct, forbid_unknown_fields=True):
    id: Annotated[str, Meta(max_length=64)]
    read: Annotated[list[tuple[Count, Count]], Meta(max_length=MAX_REPORTED_STRETCHES)]

    def __post_init__(self) -> None:
        for start, end in self.read:
            if not start < end <= (start // BLOCK_BYTES + 1) * BLOCK_BYTES:
                raise ValueError(f"[{start}, {end}] is empty or crosses a multiple of 4 MiB")


class _BlocksRequest(Fields):
    example = '{"url": "s3://bucket/key", "etag": "...", "block": 0}'
    url: str
    etag: str
    block: Count | None = None
    format: int = 1
    job: str | None = None
    report: _BlocksReport | None = None


async def objects(request: NativeRequest) -> web.StreamResponse:
    asked = await request.fields(_Request, MAX_LOCATE_REQUEST_BYTES)
    if len(asked.urls) > MAX_LOCATE_URLS:
        raise LimitExceededError(f"at most {MAX_LOCATE_URLS} URLs are located: {asked.cure}")
    direct, urls, job = request.service.direct, asked.urls, checked_job(asked.job)
    arrived_at = request.service.clock()

    def take_report() -> None:
        if asked.report is not None:
            direct.report(asked.report.grant, asked.report.tried, asked.report.failed)

    try:
        if asked.format != FORMAT:
            grant = Grant([None] * len(urls), job, arrived_at)
        elif not (asked.in_order and urls):
            grant = await direct.locate(urls, job)
        else:
            if waits := not asked.ahead and direct.is_arriving(urls[0]):
                take_report()
                waits = await direct.await_arrival(urls[0], job)
            grant = await direct.locate_run(urls, job, waited=waits)
        fields = {"grant": direct.remember(grant), **_describe(request, grant, arrived_at)}
        return await _send(request, fields)
    finally:
        # After the answer, so that the client reads on meanwhile. It is still the same turn of
        # the loop, so no later request finds the reads uncounted.
        take_report()


async def blocks(request: NativeRequest) -> web.StreamResponse:
    asked = await request.fields(_BlocksRequest, MAX_LOCATE_REQUEST_BYTES)
    url, job = request.service.allow(parse_url(asked.url)), checked_job(asked.job)
    direct, arrived_at = request.service.direct, request.service.clock()
    if asked.report is not None:
        report = Report(asked.report.id, asked.report.read)
        direct.report_blocks(url, asked.etag, report, job, reads_on=asked.block is not None)
    if asked.block is None:
        return await _send(request, {})
    grant = Grant([], job, arrived_at)
    if asked.format == FORMAT:
        grant = await direct.locate_blocks(url, asked.etag, asked.block, job)
    return await _send(request, _describe(request, grant, arrived_at))


def _describe(request: NativeRequest, grant: Grant, arrived_at: float) -> dict[str, object]:
    return {
        "valid_s": round(grant.until - arrived_at, 4),
        # Percent-encoded, since a path need not be UTF-8.
        "folder": _as_uri(request.service.blocks_folders[0]),
        "owner": os.geteuid(),
        "files": [it and (it.file_id, it.length, it.crc32) for it in grant.blocks],
    }


async def _send(request: NativeRequest, fields: dict[str, object]) -> web.StreamResponse:
    body = msgspec.json.encode(fields)
    with Reply(request.http, 200, reply_lines(request.context) + _LINES, len(body)) as reply:
        reply.add(body)
        return await reply.finish()
