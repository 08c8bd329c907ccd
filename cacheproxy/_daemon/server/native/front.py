"""The routes. Paths are matched raw, since aiohttp's decoding would make distinct keys collide."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial

import msgspec
from aiohttp import web
from multidict import istr
from prometheus_client.exposition import choose_encoder

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.headers import CONTENT_HEADERS, INERT_LINES, header_lines
from cacheproxy._daemon.server.listener import connection_of
from cacheproxy._daemon.server.native.batch import Batches
from cacheproxy._daemon.server.native.documents import Fields
from cacheproxy._daemon.server.native.listing import answer_listing
from cacheproxy._daemon.server.native.locate import Locator
from cacheproxy._daemon.server.native.manifests import Manifests
from cacheproxy._daemon.server.native.page import page_routes
from cacheproxy._daemon.server.native.requests import Query, checked_job, read_fields
from cacheproxy._daemon.server.native.status import daemon_status
from cacheproxy._daemon.server.native.writes import NativeWrites
from cacheproxy._daemon.server.objects import Objects
from cacheproxy._daemon.server.reply import Reply
from cacheproxy._daemon.server.statuses import (
    MethodNotAllowedError,
    NoSuchRouteError,
    error_headers,
    status_of,
)
from cacheproxy._protocol.errors import CacheProxyError, error_to_json
from cacheproxy._protocol.urls import STORES, parse_prefix, parse_url, percent_decode, shown

# A handler gets the request and the decoded parts of its path. What it returns is sent as JSON,
# unless it is a response.
Handler = Callable[..., Awaitable[object]]

_INSTANCE = "X-Cacheproxy-Instance"
_JOB = istr("X-Cacheproxy-Job")
_OBJECT_PATHS = tuple(f"/{store}/" for store in STORES)
_WRITE_METHODS = ("PUT", "DELETE")
_OBJECT_METHODS = ("GET", "HEAD", *_WRITE_METHODS)
_USER_METADATA = ("x-amz-meta-", "x-goog-meta-")
_MAX_OPENS_AHEAD = 2048


class _Eviction(Fields):
    example = '{"prefix": "s3://bucket/folder/"}'
    prefix: str
    glob: bool = True


class NativeFront:
    probes = frozenset({"/healthz", "/readyz"})

    def __init__(self, context: Context) -> None:
        service = context.service
        self._context = context
        self._lines = header_lines([(_INSTANCE, context.instance)])
        self._stream_lines = self._lines + INERT_LINES
        self._objects = Objects(service, self._describe)
        max_ahead = min(_MAX_OPENS_AHEAD, 2 * context.connections.limit)
        batches = Batches(service, context.bodies, self._stream_lines, max_ahead=max_ahead)
        locator = Locator(service, context.bodies, self._stream_lines)
        manifests = self._manifests = Manifests(service.jobs, context.bodies)
        self._writes = NativeWrites(context)
        self.routes: dict[str, dict[str, Handler]] = {
            "/v1/read": {"POST": batches.answer},
            "/v1/locate": {"POST": locator.answer},
            "/v1/locate/blocks": {"POST": locator.answer_for_blocks},
            "/v1/list": {"GET": self._list},
            "/v1/manifests": {"POST": self._post_manifest},
            "/v1/manifests/<id>": {
                "GET": manifests.get,
                "PATCH": manifests.change,
                "DELETE": manifests.cancel,
            },
            "/v1/manifests/<id>/urls": {"POST": manifests.extend},
            "/v1/jobs/<name>": {"POST": self._hold_job, "DELETE": self._close_job},
            "/v1/expected": {"GET": self._expected},
            "/v1/evict": {"POST": self._evict},
            **self._writes.routes,
            **page_routes(context),
            "/v1/status": {"GET": self._status, "HEAD": self._status},
            "/metrics": {"GET": self._metrics, "HEAD": self._metrics},
            "/healthz": {"GET": self._alive, "HEAD": self._alive},
            "/readyz": {"GET": self._ready, "HEAD": self._ready},
        }
        self._patterns = [
            (re.compile(route.replace("<id>", "([^/]+)").replace("<name>", "(.+)")), methods)
            for route, methods in self.routes.items()
        ]

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.raw_path.partition("?")[0]
        if not path.startswith(_OBJECT_PATHS):
            return await self._route(request, path)
        if request.method not in _OBJECT_METHODS:
            raise MethodNotAllowedError(request.method, _OBJECT_METHODS)
        url = _url_at(path)
        if request.method in _WRITE_METHODS:
            return self._json(await self._writes.answer(request, parse_url(url)))
        job = request.headers.get(_JOB)
        if job is not None:
            job = checked_job(percent_decode(job) or None)
        if reply := self._objects.reply_now(request, url, job):
            sent = await reply.finish()
            if sent.keep_alive and not request.body_exists:
                connection_of(request).shortcut.offer(path, partial(self._answer_again, job))
            return sent
        return await self._objects.answer(request, parse_url(url), job)

    def refuse(self, request: web.BaseRequest, error: CacheProxyError) -> web.StreamResponse:
        response = self._json({"error": error_to_json(error)}, status_of(error))
        response.headers.update({"X-Error-Code": error.code, **error_headers(error)})
        return response

    def _answer_again(self, job: str | None, path: str) -> tuple[bytes, memoryview] | None:
        if self._context.guards.stopping or not path.startswith(_OBJECT_PATHS):
            return None
        try:
            return self._objects.bytes_now(_url_at(path), job)
        except CacheProxyError:
            return None

    async def _route(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        for pattern, methods in self._patterns:
            if found := pattern.fullmatch(path):
                if request.method not in methods:
                    raise MethodNotAllowedError(request.method, methods)
                parts = map(percent_decode, found.groups())
                result = await methods[request.method](request, *parts)
                return result if isinstance(result, web.StreamResponse) else self._json(result)
        raise NoSuchRouteError(
            f"nothing is served at {shown(path)}: objects are at /s3/<bucket>/<key> and "
            "/gs/<bucket>/<key>, and the daemon's state at /v1/status"
        )

    def _describe(self, info: ObjectInfo, is_part: bool) -> str:
        return self._lines + _content_lines(info.headers)

    def _response(self, body: bytes | None, content_type: str, status: int = 200) -> web.Response:
        headers = {
            _INSTANCE: self._context.instance,
            "Content-Type": content_type,
            "Cache-Control": "no-store",
        }
        return web.Response(body=body, status=status, headers=headers)

    def _json(self, value: object, status: int = 200) -> web.Response:
        return self._response(msgspec.json.encode(value) + b"\n", "application/json", status)

    async def _list(self, request: web.BaseRequest) -> web.StreamResponse:
        return await answer_listing(request, self._context.service, self._stream_lines)

    async def _post_manifest(self, request: web.BaseRequest) -> web.Response:
        status = await self._manifests.post(request)
        response = self._json(status, 201)
        response.headers["Location"] = f"/v1/manifests/{status.id}"
        return response

    async def _hold_job(self, request: web.BaseRequest, name: str) -> web.StreamResponse:
        connections = self._context.connections
        displaced = connections.displaced

        def has_left() -> bool:
            # The longest idle connection is displaced first, so any that was may be this one.
            return connections.displaced == displaced

        with (
            self._context.service.jobs.holding(name, has_left) as ended,
            Reply(request, 200, self._stream_lines, None) as reply,
        ):
            await reply.flush()
            connection_of(request).mark_dispensable()
            await ended.wait()
            return await reply.finish()

    async def _expected(self, request: web.BaseRequest) -> dict[str, bool]:
        url, service = parse_url(Query(request, "url")["url"]), self._context.service
        return {"expected": service.jobs.expects(str(service.allow(url)))}

    async def _close_job(self, request: web.BaseRequest, name: str) -> web.Response:
        self._context.service.jobs.close_job(name)
        return web.Response(status=204, headers={_INSTANCE: self._context.instance})

    async def _evict(self, request: web.BaseRequest) -> dict[str, int]:
        fields = await read_fields(request, self._context.bodies, _Eviction)
        url = parse_prefix(fields.prefix)
        objects, size = await self._context.service.evict(url, may_glob=fields.glob)
        return {"objects": objects, "bytes": size}

    async def _status(self, request: web.BaseRequest) -> object:
        return daemon_status(self._context)

    async def _metrics(self, request: web.BaseRequest) -> web.Response:
        encode, content_type = choose_encoder("text/plain")
        return self._response(encode(self._context.registry), content_type)

    async def _alive(self, request: web.BaseRequest) -> web.Response:
        return self._response(b"ok\n", "text/plain")

    async def _ready(self, request: web.BaseRequest) -> web.Response:
        self._context.guards.check_serving()
        return await self._alive(request)


class MonitorFront(NativeFront):
    """For ``--metrics-listen``: what a scraper and a probe need, and no key or object."""

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        paths = sorted({*self.probes, "/metrics"})
        if request.raw_path.partition("?")[0] not in paths:
            raise NoSuchRouteError(
                f"this port serves only {', '.join(paths)}: the rest is on --listen"
            )
        return await super().answer(request)


def _url_at(path: str) -> str:
    return f"{path[1:3]}://{percent_decode(path[4:])}"


@lru_cache(maxsize=256)
def _content_lines(headers: tuple[tuple[str, str], ...]) -> str:
    """What describes the content. Checksums stay behind, since they do not hold for a range."""
    passed = {"Content-Type": "application/octet-stream"}
    for name, value in headers:
        if name in CONTENT_HEADERS or name.startswith(_USER_METADATA):
            passed[CONTENT_HEADERS.get(name, name)] = value
    return header_lines(passed.items())
