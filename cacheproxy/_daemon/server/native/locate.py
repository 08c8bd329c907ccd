"""``/v1/locate``: where the files of some objects or blocks are, and what was read of them."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from cacheproxy._daemon.read.direct import Grant, Report
from cacheproxy._daemon.server.bodies import Body, BodyBudget
from cacheproxy._daemon.server.native.documents import Count
from cacheproxy._daemon.server.native.requests import checked_job
from cacheproxy._daemon.server.reply import Reply
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.limits import (
    MAX_LOCATE_REQUEST_BYTES,
    MAX_LOCATE_URLS,
    MAX_REPORTED_STRETCHES,
)
from cacheproxy._protocol.urls import parse_url

T = TypeVar("T")

_CURE = "ask for fewer"


class _Report(Struct, forbid_unknown_fields=True):
    grant: str
    tried: Count
    failed: Annotated[list[Count], Meta(max_length=MAX_LOCATE_URLS)] = []


class _Request(Struct, forbid_unknown_fields=True):
    urls: list[str] = []
    job: str | None = None
    in_order: bool = False
    ahead: bool = False
    report: _Report | None = None


class _BlocksReport(Struct, forbid_unknown_fields=True):
    id: Annotated[str, Meta(max_length=64)]
    read: Annotated[list[tuple[Count, Count]], Meta(max_length=MAX_REPORTED_STRETCHES)]

    def __post_init__(self) -> None:
        for start, end in self.read:
            if not start < end <= (start // BLOCK_BYTES + 1) * BLOCK_BYTES:
                raise ValueError(f"[{start}, {end}] is empty or crosses a multiple of 4 MiB")


class _BlocksRequest(Struct, forbid_unknown_fields=True):
    url: str
    etag: str
    block: Count | None = None
    job: str | None = None
    report: _BlocksReport | None = None


_OBJECTS = msgspec.json.Decoder(_Request), '{"urls": ["s3://bucket/key"]}'
_BLOCKS = msgspec.json.Decoder(_BlocksRequest), '{"url": "s3://b/key", "etag": "...", "block": 0}'
_as_uri = lru_cache(maxsize=1)(Path.as_uri)


class Locator:
    def __init__(self, service: CacheService, budget: BodyBudget, lines: str) -> None:
        self._service = service
        self._budget = budget
        self._lines = f"{lines}Content-Type: application/json\r\nCache-Control: no-store\r\n"

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        asked = await self._read_request(request, *_OBJECTS)
        if len(asked.urls) > MAX_LOCATE_URLS:
            raise LimitExceededError(f"at most {MAX_LOCATE_URLS} URLs are located at once: {_CURE}")
        direct, urls, job = self._service.direct, asked.urls, checked_job(asked.job)
        arrived_at = self._service.clock()
        try:
            if not (asked.in_order and urls):
                grant = await direct.locate(urls, job)
            else:
                if waits := not asked.ahead and direct.is_arriving(urls[0]):
                    self._take_report(asked.report)
                    waits = await direct.await_arrival(urls[0], job)
                grant = await direct.locate_run(urls, job, waited=waits)
            fields = {"grant": direct.remember(grant), **self._describe(grant, arrived_at)}
            return await self._send(request, fields)
        finally:
            # After the answer, so that the client reads on meanwhile. It is still the same turn
            # of the loop, so no later request finds the reads uncounted.
            self._take_report(asked.report)

    async def answer_for_blocks(self, request: web.BaseRequest) -> web.StreamResponse:
        asked = await self._read_request(request, *_BLOCKS)
        url, job = self._service.allow(parse_url(asked.url)), checked_job(asked.job)
        direct, arrived_at = self._service.direct, self._service.clock()
        if asked.report is not None:
            report = Report(asked.report.id, asked.report.read)
            direct.report_blocks(url, asked.etag, report, job, reads_on=asked.block is not None)
        if asked.block is None:
            return await self._send(request, {})
        grant = await direct.locate_blocks(url, asked.etag, asked.block, job)
        return await self._send(request, self._describe(grant, arrived_at))

    def _take_report(self, report: _Report | None) -> None:
        if report is not None:
            self._service.direct.report(report.grant, report.tried, report.failed)

    def _describe(self, grant: Grant, arrived_at: float) -> dict[str, object]:
        return {
            "valid_s": round(grant.until - arrived_at, 4),
            # Percent-encoded, since a path need not be UTF-8.
            "folder": _as_uri(self._service.blocks_folder),
            "owner": os.geteuid(),
            "files": [
                block and (block.file_id, block.length, block.verified_mtime_ns)
                for block in grant.blocks
            ],
        }

    async def _send(
        self, request: web.BaseRequest, fields: dict[str, object]
    ) -> web.StreamResponse:
        body = msgspec.json.encode(fields)
        with Reply(request, 200, self._lines, len(body)) as reply:
            reply.add(body)
            return await reply.finish()

    async def _read_request(
        self, request: web.BaseRequest, decoder: msgspec.json.Decoder[T], example: str
    ) -> T:
        with Body(request, self._budget, MAX_LOCATE_REQUEST_BYTES, _CURE) as body:
            text = b"".join([data async for data in body])
        try:
            return decoder.decode(text)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidRequestError(f"{str(error)[:200]}: send JSON such as {example}") from None
