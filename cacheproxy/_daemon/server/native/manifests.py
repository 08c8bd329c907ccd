"""The routes under ``/v1/manifests``. A body is checked whole before anything changes."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator

from aiohttp import web

from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.prefetch.jobs import Jobs
from cacheproxy._daemon.server.bodies import Body, BodyBudget
from cacheproxy._daemon.server.completion import run_to_completion
from cacheproxy._daemon.server.listener import connection_of
from cacheproxy._daemon.server.native import documents
from cacheproxy._daemon.server.native.documents import Count, Document, Emptied, Fields, T
from cacheproxy._daemon.server.native.requests import Query, checked_job, read_fields
from cacheproxy._daemon.status import ManifestStatus
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_MANIFEST_REQUEST_BYTES
from cacheproxy._protocol.urls import shown

MAX_WAIT_S = 30.0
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


class Manifests:
    def __init__(self, jobs: Jobs, budget: BodyBudget) -> None:
        self._jobs = jobs
        self._budget = budget

    async def post(self, request: web.BaseRequest) -> ManifestStatus:
        with self._body(request) as body:
            fields, runs = await _read_checked(body, Post)
            job = checked_job(fields.job)
            if fields.id is not None and not _ID.fullmatch(fields.id):
                raise InvalidRequestError(
                    f"{shown(fields.id)} is not a manifest id: use 1 to 64 letters, digits, "
                    "'-' and '_'"
                )
            # Cut short, the manifest would pass for the whole one when the client tries again.
            return await run_to_completion(
                self._jobs.post(_entries(runs), job=job, manifest_id=fields.id, warm=fields.warm)
            )

    async def extend(self, request: web.BaseRequest, manifest_id: str) -> ManifestStatus:
        self._jobs.status(manifest_id)  # Refuse an unknown one before its body is sent.
        with self._body(request) as body:
            fields, runs = await _read_checked(body, _Extension)
            return await run_to_completion(
                self._jobs.extend(manifest_id, _entries(runs), at=fields.at)
            )

    async def get(self, request: web.BaseRequest, manifest_id: str) -> ManifestStatus:
        wait = Query(request, "wait").get("wait")
        if wait is None:
            return self._jobs.status(manifest_id)
        try:
            wait_s = float(wait)
        except ValueError:
            wait_s = -1
        if not wait_s >= 0:
            raise InvalidRequestError(f"wait={shown(wait)} is not a time: give seconds, such as 10")
        connection_of(request).mark_dispensable()
        return await self._jobs.wait(manifest_id, min(wait_s, MAX_WAIT_S))

    async def change(self, request: web.BaseRequest, manifest_id: str) -> ManifestStatus:
        if not (await read_fields(request, self._budget, _Change)).warm:
            raise InvalidRequestError("a warm-up cannot be paced again: cancel it, and post anew")
        return self._jobs.warm(manifest_id)

    async def cancel(self, request: web.BaseRequest, manifest_id: str) -> ManifestStatus:
        return self._jobs.cancel(manifest_id)

    def _body(self, request: web.BaseRequest) -> Body:
        cure = "post a part of the manifest, and add the rest at /v1/manifests/<id>/urls"
        return Body(request, self._budget, MAX_MANIFEST_REQUEST_BYTES, cure)


async def _read_checked(body: Body, fields: type[T]) -> tuple[T, deque[bytes]]:
    document = Document(fields)
    runs: deque[bytes] = deque()
    async for data in body:
        if run := document.feed(data):
            documents.check_entries(run)
            runs.append(run.text)
    return document.finish(), runs


async def _entries(runs: deque[bytes]) -> AsyncIterator[list[Entry]]:
    while runs:
        items = documents.decode_entries(runs.popleft())
        if items:
            yield [i if isinstance(i, str) else (i.url, i.start, i.end) for i in items]
        if runs:
            await asyncio.sleep(0)
