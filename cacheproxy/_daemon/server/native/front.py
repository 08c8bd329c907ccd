"""The routes. Paths are matched raw, since aiohttp's decoding would make distinct keys collide."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from multidict import istr

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.server import statuses
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.headers import content_lines, header_lines
from cacheproxy._daemon.server.listener import connection_of
from cacheproxy._daemon.server.native import (
    contents,
    locate,
    manifests,
    paths,
    peers,
    status,
    writes,
)
from cacheproxy._daemon.server.native.batch import Batches
from cacheproxy._daemon.server.native.listing import answer_listing
from cacheproxy._daemon.server.native.page import page
from cacheproxy._daemon.server.native.requests import (
    INSTANCE,
    NativeRequest,
    checked_job,
    json_response,
)
from cacheproxy._daemon.server.objects import Objects
from cacheproxy._protocol.errors import CacheProxyError, error_to_json
from cacheproxy._protocol.urls import STORES, parse_url, percent_decode, shown

# A handler gets the request and the decoded parts of its path. What it returns is sent as JSON,
# unless it is a response.
Handler = Callable[..., Awaitable[object]]

_JOB = istr("X-Cacheproxy-Job")
_OBJECT_PATHS = tuple(f"/{store}/" for store in STORES)
_WRITE_METHODS = ("PUT", "DELETE")
_OBJECT_METHODS = ("GET", "HEAD", *_WRITE_METHODS)
_USER_METADATA = ("x-amz-meta-", "x-goog-meta-")


class NativeFront:
    probes = frozenset({"/healthz", "/readyz"})

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lines = header_lines([(INSTANCE, context.instance)])
        self._objects = Objects(context.service, self._describe)
        self.routes: dict[str, dict[str, Handler]] = {
            "/v1/read": {"POST": Batches(context).answer},
            "/v1/locate": {"POST": locate.objects},
            "/v1/locate/blocks": {"POST": locate.blocks},
            "/v1/list": {"GET": answer_listing},
            "/v1/manifests": {"POST": manifests.post},
            "/v1/manifests/<id>": {
                "GET": manifests.get,
                "PATCH": manifests.change,
                "DELETE": manifests.cancel,
            },
            "/v1/manifests/<id>/urls": {"POST": manifests.extend},
            "/v1/jobs/<name>": {"POST": manifests.hold_job, "DELETE": manifests.close_job},
            "/v1/expected": {"GET": manifests.expected},
            "/v1/peers": {"PUT": peers.set_members},
            "/v1/peers/link": {"GET": peers.link},
            "/v1/paths/<id>": {"POST": paths.lend},
            "/v1/paths/<id>/hold": {"POST": paths.hold},
            "/v1/evict": {"POST": contents.evict},
            "/v1/cached": {"GET": contents.cached, "POST": contents.check},
            "/v1/usage": {"GET": contents.usage},
            "/v1/pins": {"GET": contents.pins, "POST": contents.pin, "DELETE": contents.unpin},
            "/v1/checksums": {"GET": writes.checksums},
            "/v1/writable": {"GET": writes.check},
            "/v1/uploads": {"POST": writes.start_upload},
            "/v1/uploads/<id>": {
                "PUT": writes.put_part,
                "POST": writes.finish_upload,
                "DELETE": writes.abort_upload,
            },
            "/": {"GET": page, "HEAD": page},
            "/v1/history": {"GET": status.history},
            "/v1/status": {"GET": status.status, "HEAD": status.status},
            "/metrics": {"GET": status.metrics, "HEAD": status.metrics},
            "/healthz": {"GET": status.alive, "HEAD": status.alive},
            "/readyz": {"GET": status.ready, "HEAD": status.ready},
        }
        self._patterns = [
            (re.compile(route.replace("<id>", "([^/]+)").replace("<name>", "(.+)")), methods)
            for route, methods in self.routes.items()
        ]

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.raw_path.partition("?")[0]
        generation = self._context.guards.generation
        if not path.startswith(_OBJECT_PATHS):
            return self._finished(await self._route(request, path))
        if request.method not in _OBJECT_METHODS:
            raise statuses.MethodNotAllowedError(request.method, _OBJECT_METHODS)
        url = _url_at(path)
        if request.method in _WRITE_METHODS:
            write = NativeRequest(self._context, request)
            return self._finished(await writes.answer(write, parse_url(url)))
        job = request.headers.get(_JOB)
        if job is not None:
            job = checked_job(percent_decode(job) or None)
        if reply := self._objects.reply_now(request, url, job):
            sent = await reply.finish()
            if sent.keep_alive and not request.body_exists:
                again = partial(self._answer_again, generation, job)
                connection_of(request).shortcut.offer(path, again)
            return sent
        return await self._objects.answer(request, parse_url(url), job)

    def refuse(self, request: web.BaseRequest, error: CacheProxyError) -> web.StreamResponse:
        headers = {"X-Error-Code": error.code, **statuses.error_headers(error)}
        body = {"error": error_to_json(error)}
        return self._finished(json_response(body, statuses.status_of(error), headers))

    def _answer_again(
        self, generation: int, job: str | None, path: str
    ) -> tuple[bytes, memoryview] | None:
        guards = self._context.guards
        if guards.stopping or guards.generation != generation or not path.startswith(_OBJECT_PATHS):
            return None
        try:
            return self._objects.bytes_now(_url_at(path), job)
        except CacheProxyError:
            return None

    async def _route(self, request: web.BaseRequest, path: str) -> object:
        for pattern, methods in self._patterns:
            if found := pattern.fullmatch(path):
                if request.method not in methods:
                    raise statuses.MethodNotAllowedError(request.method, methods)
                parts = map(percent_decode, found.groups())
                return await methods[request.method](NativeRequest(self._context, request), *parts)
        raise statuses.NoSuchRouteError(
            f"nothing is served at {shown(path)}: objects are at /s3/<bucket>/<key> and "
            "/gs/<bucket>/<key>, and the daemon's state at /v1/status"
        )

    def _describe(self, info: ObjectInfo, is_part: bool) -> str:
        # Checksums stay behind, since they do not hold for a range.
        return self._lines + content_lines(info.headers, "application/octet-stream", _USER_METADATA)

    def _finished(self, result: object) -> web.StreamResponse:
        response = result if isinstance(result, web.StreamResponse) else json_response(result)
        if isinstance(response, web.Response):  # Any other has gone out already.
            response.headers.update({INSTANCE: self._context.instance, "Cache-Control": "no-store"})
        return response


class MonitorFront(NativeFront):
    """For ``--metrics-listen``: what a scraper and a probe need, and no key or object."""

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        served = sorted({*self.probes, "/metrics"})
        if request.raw_path.partition("?")[0] not in served:
            raise statuses.NoSuchRouteError(
                f"this port serves only {', '.join(served)}: the rest is on --listen"
            )
        return await super().answer(request)


def _url_at(path: str) -> str:
    return f"{path[1:3]}://{percent_decode(path[4:])}"
