"""``/v1/locate``: where the files of some objects or blocks are, and what was read of them.

The answer is a grant: ``{"grant", "valid_s", "folders", "owner", "objects"}``. ``objects`` stands
for the first of the entries, at least one. Each is null for "use HTTP", or the object's size and
its files. A file is ``[id, start in the object, length, folder's index, offset in the file, CRC32,
state]``, and ``_protocol/blockfile.py`` has its path and the states. After reading one, the client
checks that it belongs to ``owner`` and has its seal.
"""

import os
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct, field

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.freshness import LEASE_S
from cacheproxy._daemon.read.direct import Asker, Grant, Stretch
from cacheproxy._daemon.server.native.documents import Count, Fields, RangedEntry
from cacheproxy._daemon.server.native.requests import NativeRequest, checked_job, reply_lines
from cacheproxy._daemon.server.reply import Reply
from cacheproxy._protocol.blockfile import FORMAT, LEASE_BYTES
from cacheproxy._protocol.errors import LimitExceededError
from cacheproxy._protocol.limits import (
    MAX_LOCATE_REQUEST_BYTES,
    MAX_LOCATE_URLS,
    MAX_REPORTED_GRANTS,
    MAX_REPORTED_STRETCHES,
)
from cacheproxy._protocol.urls import parse_url

# Percent-encoded, since a path need not be UTF-8.
_as_uri = lru_cache(maxsize=64)(Path.as_uri)
_LINES = "Content-Type: application/json\r\nCache-Control: no-store\r\n"


class _Report(Struct, forbid_unknown_fields=True):
    grant: str
    # So many of the first entries were read, except those whose indexes are in ``failed``.
    tried: Count = 0
    failed: Annotated[list[Count], Meta(max_length=MAX_LOCATE_URLS)] = []
    # Files, as id and start, that passed a checksum, and that failed a check.
    checked: list[tuple[Count, Count]] = []
    unsound: list[tuple[Count, Count]] = []


class _Ranges(Struct, forbid_unknown_fields=True):
    id: Annotated[str, Meta(max_length=64)]
    objects: Annotated[list[tuple[str, str, str | None]], Meta(max_length=MAX_REPORTED_STRETCHES)]
    # Each is the index of an object (its URL, ETag and job), a start and an end.
    read: Annotated[list[tuple[Count, Count, Count]], Meta(max_length=MAX_REPORTED_STRETCHES)]

    def __post_init__(self) -> None:
        for place, start, end in self.read:
            if place >= len(self.objects) or not start < end <= start + LEASE_BYTES:
                raise ValueError(f"[{place}, {start}, {end}] is no range of one of the objects")


class _Request(Fields):
    cure = "ask for fewer"
    urls: list[str | RangedEntry] = field(default_factory=list)
    job: str | None = None
    # For a stream: one run of files or of nulls. Unless ``ahead``, it awaits an arriving first.
    in_order: bool = False
    ahead: bool = False
    # The files around the one entry. An open file gives its ``etag``, or "*".
    lease: bool = False
    etag: str | None = None
    # Leave to read the disk. Without it, the client reads only what is in memory.
    load: bool = False
    # Linux shows the page cache only to a file's owner, so for other users the daemon looks.
    user: int | None = None
    reports: Annotated[list[_Report], Meta(max_length=MAX_REPORTED_GRANTS)] = field(
        default_factory=list
    )
    ranges: _Ranges | None = None
    # Of the files that the client can read. One that knows another is sent to HTTP.
    format: int = 1
    # Format 1's, on a grant of an earlier daemon.
    report: _Report | None = None


class _Format1Request(Fields):
    example = '{"url": "s3://bucket/key", "etag": "...", "block": 0}'
    url: str
    etag: str
    block: Count | None = None
    job: str | None = None
    report: dict[str, object] | None = None


async def objects(request: NativeRequest) -> web.StreamResponse:
    asked = await request.fields(_Request, MAX_LOCATE_REQUEST_BYTES)
    if len(asked.urls) > MAX_LOCATE_URLS:
        raise LimitExceededError(f"at most {MAX_LOCATE_URLS} URLs are located: {asked.cure}")
    asker = Asker(checked_job(asked.job), asked.load, is_blind=asked.user != os.geteuid())
    if asked.format != FORMAT:
        return await _send_to_http(request, len(asked.urls))
    direct, arrived_at = request.service.direct, request.service.clock()
    entries = [it if isinstance(it, str) else _entry(it) for it in asked.urls]
    reported = [(grant, it) for it in asked.reports if (grant := direct.take_back(it.grant))]

    def count_reads(*, reads_on: bool = False) -> None:
        while reported:
            used, report = reported.pop(0)
            direct.count(used, report.tried, report.failed)
        if (ranges := asked.ranges) is not None:
            direct.count_ranges(ranges.id, ranges.objects, ranges.read, reads_on=reads_on)

    try:
        for used, report in reported:
            await direct.note_checks(used, report.checked, report.unsound)
        if not entries:
            return await _send(request, {})
        if asked.lease:
            if asked.etag is not None:
                count_reads(reads_on=True)
            grant = direct.lease(entries[0], asker, asked.etag)
        elif asked.in_order:
            if waits := not asked.ahead and direct.is_arriving(entries[0]):
                count_reads()
                waits = await direct.await_arrival(entries[0], asker.job)
            grant = direct.locate_run(entries, asker, waited=waits)
        else:
            grant = direct.locate(entries, asker)
        fields = _describe(request, grant, arrived_at)
        if asked.lease and isinstance(stretch := grant.located[0], Stretch):
            info = stretch.cached.info
            fields |= {"etag": info.etag, "modified_at": int(info.modified_at) or None}
        # Such a lease has no report: its reads are reported as ranges, and it checks little.
        is_reported = not asked.lease or asked.etag is not None
        fields["grant"] = direct.remember(grant) if is_reported else None
        return await _send(request, fields)
    finally:
        # After the answer, so that the client reads on meanwhile. It is still the same turn of
        # the loop, so no later request finds the reads uncounted.
        count_reads()


async def blocks(request: NativeRequest) -> web.StreamResponse:
    """Only clients of format 1 ask here."""
    asked = await request.fields(_Format1Request, MAX_LOCATE_REQUEST_BYTES)
    request.service.allow(parse_url(asked.url))
    return await _send_to_http(request, 0)


def _entry(ranged: RangedEntry) -> Entry:
    return ranged.url, ranged.start, ranged.byte_range().end


def _describe(request: NativeRequest, grant: Grant, arrived_at: float) -> dict[str, object]:
    files = map(_file, grant.blocks, grant.states)
    return {
        "valid_s": round(grant.until - arrived_at, 4),
        "folders": list(map(_as_uri, request.service.blocks_folders)),
        "owner": os.geteuid(),
        "objects": [
            (it.length, next(files))
            if isinstance(it, Block)
            else it and (it.cached.size, *islice(files, len(it.blocks)))
            for it in grant.located
        ],
    }


def _file(block: Block, state: int) -> tuple[int, ...]:
    return block.file_id, block.start, block.length, block.disk, block.offset, block.crc32, state


async def _send_to_http(request: NativeRequest, count: int) -> web.StreamResponse:
    fields = {"grant": None, "valid_s": LEASE_S, "folder": "file:///", "owner": os.geteuid()}
    return await _send(request, {**fields, "files": [None] * count})


async def _send(request: NativeRequest, fields: dict[str, object]) -> web.StreamResponse:
    body = msgspec.json.encode(fields)
    with Reply(request.http, 200, reply_lines(request.context) + _LINES, len(body)) as reply:
        reply.add(body)
        return await reply.finish()
