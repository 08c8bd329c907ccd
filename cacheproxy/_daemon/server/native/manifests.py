"""The routes of manifests and their jobs. A body is checked whole before anything changes."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator

from aiohttp import web

from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.server.bodies import Body
from cacheproxy._daemon.server.completion import run_to_completion
from cacheproxy._daemon.server.listener import connection_of
from cacheproxy._daemon.server.native import documents
from cacheproxy._daemon.server.native.documents import Count, Document, Emptied, Fields, T
from cacheproxy._daemon.server.native.requests import (
    NativeRequest,
    checked_job,
    json_response,
)
from cacheproxy._daemon.status import ManifestStatus
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_MANIFEST_REQUEST_BYTES
from cacheproxy._protocol.urls import parse_url, shown

MAX_WAIT_S = 30.0
_CURE = "post a part of the manifest, and add the rest at /v1/manifests/<id>/urls"
_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Post(Fields):
    example = '{"urls": ["s3://bucket/key"], "job": "name"}'
    urls: Emptied
    job: str | None = None
    id: str | None = None
    warm: bool = False


class _Extension(Fields):
    urls: Emptied
    at: Count | None = None


class _Change(Fields):
    example = '{"warm": true}'
    warm: bool


async def post(request: NativeRequest) -> web.Response:
    with request.body(MAX_MANIFEST_REQUEST_BYTES, _CURE) as body:
        fields, runs = await read_checked(body, Post)
        job = checked_job(fields.job)
        if fields.id is not None and not _ID.fullmatch(fields.id):
            raise InvalidRequestError(
                f"{shown(fields.id)} is not a manifest id: use 1 to 64 letters, digits, '-' and '_'"
            )
        posting = request.service.jobs.post(
            entries_in(runs), job=job, manifest_id=fields.id, warm=fields.warm
        )
        # Cut short, the manifest would pass for the whole one when the client tries again.
        status = await run_to_completion(posting)
    return json_response(status, 201, {"Location": f"/v1/manifests/{status.id}"})


async def extend(request: NativeRequest, manifest_id: str) -> ManifestStatus:
    request.service.jobs.status(manifest_id)  # Refuse an unknown one before its body is sent.
    with request.body(MAX_MANIFEST_REQUEST_BYTES, _CURE) as body:
        fields, runs = await read_checked(body, _Extension)
        return await run_to_completion(
            request.service.jobs.extend(manifest_id, entries_in(runs), at=fields.at)
        )


async def get(request: NativeRequest, manifest_id: str) -> ManifestStatus:
    wait = request.query("wait").get("wait")
    if wait is None:
        return request.service.jobs.status(manifest_id)
    try:
        wait_s = float(wait)
    except ValueError:
        wait_s = -1
    if not wait_s >= 0:
        raise InvalidRequestError(f"wait={shown(wait)} is not a time: give seconds, such as 10")
    connection_of(request.http).mark_dispensable()
    return await request.service.jobs.wait(manifest_id, min(wait_s, MAX_WAIT_S))


async def change(request: NativeRequest, manifest_id: str) -> ManifestStatus:
    if not (await request.fields(_Change)).warm:
        raise InvalidRequestError("a warm-up cannot be paced again: cancel it, and post anew")
    return request.service.jobs.warm(manifest_id)


async def cancel(request: NativeRequest, manifest_id: str) -> ManifestStatus:
    return request.service.jobs.cancel(manifest_id)


async def hold_job(request: NativeRequest, name: str) -> web.StreamResponse:
    with (
        request.service.jobs.holding(name, request.departure()) as ended,
        request.stream() as reply,
    ):
        await reply.flush()
        connection_of(request.http).mark_dispensable()
        await ended.wait()
        return await reply.finish()


async def expected(request: NativeRequest) -> dict[str, bool]:
    url, service = parse_url(request.query("url")["url"]), request.service
    return {"expected": service.jobs.expects(str(service.allow(url)))}


async def close_job(request: NativeRequest, name: str) -> web.Response:
    request.service.jobs.close_job(name)
    return web.Response(status=204)


async def read_checked(body: Body, fields: type[T]) -> tuple[T, deque[bytes]]:
    document = Document(fields)
    runs: deque[bytes] = deque()
    async for data in body:
        if run := document.feed(data):
            documents.check_entries(run)
            runs.append(run.text)
    return document.finish(), runs


async def entries_in(runs: deque[bytes]) -> AsyncIterator[list[Entry]]:
    while runs:
        items = documents.decode_entries(runs.popleft())
        if items:
            yield [i if isinstance(i, str) else (i.url, i.start, i.end) for i in items]
        if runs:
            await asyncio.sleep(0)
