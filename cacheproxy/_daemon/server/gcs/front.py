"""The routes. Paths are matched raw, since a slash in an object's name is escaped there."""

import re
from collections.abc import Awaitable, Callable

from aiohttp import web

from cacheproxy._daemon.origin.gcs.answers import Document
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.gcs import changes
from cacheproxy._daemon.server.gcs.downloads import Downloads
from cacheproxy._daemon.server.gcs.listing import answer_listing
from cacheproxy._daemon.server.gcs.metadata import answer_bucket, answer_object
from cacheproxy._daemon.server.gcs.refusals import json_refusal, xml_refusal
from cacheproxy._daemon.server.gcs.requests import GcsRequest
from cacheproxy._daemon.server.gcs.resources import json_response, relinked
from cacheproxy._daemon.server.gcs.resumable import Sessions
from cacheproxy._daemon.server.gcs.uploads import multipart_upload, simple_upload
from cacheproxy._daemon.server.gcs.xml_api import XmlApi
from cacheproxy._daemon.server.s3.documents import not_implemented
from cacheproxy._daemon.server.s3.requests import parse_query
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, make_url, percent_decode, shown

# A handler gets the request, the bucket or object that the path begins with, and the path's
# other parts, decoded.
Handler = Callable[..., Awaitable[web.StreamResponse]]

# Every other path is a bucket and a key of the XML API.
_JSON_PATHS = tuple(f"{api}/storage/v1" for api in ("", "/download", "/upload", "/batch"))
_OBJECT = "/storage/v1/b/<bucket>/o/<key>"


class GcsFront:
    probes: frozenset[str] = frozenset()

    def __init__(self, context: Context) -> None:
        service = self._service = context.service
        self._bodies = context.bodies
        self._downloads = Downloads(service)
        self._sessions = Sessions(service)
        self._xml = XmlApi(service, self._downloads)
        self.routes: dict[str, dict[str, Handler]] = {
            f"/download{_OBJECT}": dict.fromkeys(("GET", "HEAD"), self._downloads.answer),
            _OBJECT: {
                **dict.fromkeys(("GET", "HEAD"), self._get),
                **dict.fromkeys(("PATCH", "PUT"), self._update),
                "DELETE": self._delete,
            },
            "/storage/v1/b/<bucket>/o": {"GET": self._list},
            "/storage/v1/b/<bucket>": {"GET": self._bucket},
            "/upload/storage/v1/b/<bucket>/o": dict.fromkeys(
                ("POST", "PUT", "DELETE"), self._upload
            ),
            f"{_OBJECT}/compose": {"POST": self._compose},
            f"{_OBJECT}/rewriteTo/b/<bucket>/o/<key>": {"POST": self._rewrite},
            f"{_OBJECT}/copyTo/b/<bucket>/o/<key>": {"POST": self._copy},
            f"{_OBJECT}/moveTo/o/<key>": {"POST": self._move},
        }
        self._patterns = [(_pattern(route), methods) for route, methods in self.routes.items()]

    async def answer(self, http: web.BaseRequest) -> web.StreamResponse:
        path, _, query = http.raw_path.partition("?")
        request = GcsRequest(http, parse_query(query), self._bodies)
        if "X-HTTP-Method-Override" in http.headers:
            raise not_implemented("the header X-HTTP-Method-Override")
        if not path.startswith(_JSON_PATHS):
            return await self._xml.answer(request, path)
        for pattern, methods in self._patterns:
            if http.method in methods and (found := pattern.fullmatch(path)):
                bucket, *parts = map(percent_decode, found.groups())
                url = make_url("gs", bucket, parts[0] if parts else "")
                return await methods[http.method](request, url, *parts[1:])
        raise not_implemented(f"{http.method} {shown(path)}")

    def refuse(self, request: web.BaseRequest, error: CacheProxyError) -> web.StreamResponse:
        if request.raw_path.startswith(_JSON_PATHS):
            return json_refusal(error)
        return xml_refusal(request, error)

    async def _get(self, request: GcsRequest, url: ObjectUrl) -> web.StreamResponse:
        if request.query.get("alt") == "media":
            return await self._downloads.answer(request, url)
        return await answer_object(self._service, request, url)

    async def _list(self, request: GcsRequest, bucket: ObjectUrl) -> web.Response:
        return await answer_listing(self._service, request, bucket)

    async def _bucket(self, request: GcsRequest, bucket: ObjectUrl) -> web.Response:
        return await answer_bucket(self._service, request, bucket)

    async def _upload(self, request: GcsRequest, bucket: ObjectUrl) -> web.Response:
        if request.query.get("upload_id"):
            return await self._sessions.go_on(request, bucket)
        kind = request.query.get("uploadType", "media")
        if request.http.method != "POST" or kind not in ("media", "multipart", "resumable"):
            raise InvalidRequestError(
                "this starts no upload: POST with an uploadType of media, multipart or resumable"
            )
        if kind == "resumable":
            return await self._sessions.start(request, bucket)
        upload = simple_upload if kind == "media" else multipart_upload
        return _resource(request, *await upload(self._service, request, bucket))

    async def _update(self, request: GcsRequest, url: ObjectUrl) -> web.Response:
        return _resource(request, url, await changes.update(self._service, request, url))

    async def _delete(self, request: GcsRequest, url: ObjectUrl) -> web.Response:
        await changes.delete(self._service, request, url)
        return web.Response(status=204)

    async def _compose(self, request: GcsRequest, url: ObjectUrl) -> web.Response:
        return _resource(request, url, await changes.compose(self._service, request, url))

    async def _rewrite(self, request: GcsRequest, source: ObjectUrl, *target: str) -> web.Response:
        url = make_url("gs", *target)
        progress = await changes.copy(
            self._service, request, "rewriteTo", source, url, await request.fields()
        )
        if isinstance(progress.get("resource"), dict):
            progress["resource"] = relinked(request.root, url, progress["resource"])
        return json_response(progress)

    async def _copy(self, request: GcsRequest, source: ObjectUrl, *target: str) -> web.Response:
        url = make_url("gs", *target)
        resource = await changes.copy(
            self._service, request, "copyTo", source, url, await request.fields()
        )
        return _resource(request, url, resource)

    async def _move(self, request: GcsRequest, source: ObjectUrl, key: str) -> web.Response:
        url = make_url("gs", source.bucket, key)
        resource = await changes.copy(
            self._service, request, "moveTo", source, url, await request.fields()
        )
        return _resource(request, url, resource)


def _pattern(route: str) -> re.Pattern[str]:
    ending = "" if route.endswith("<key>") else "/?"
    return re.compile(re.sub("<[a-z]+>", "([^/]+)", route) + ending)


def _resource(request: GcsRequest, url: ObjectUrl, resource: Document) -> web.Response:
    return json_response(relinked(request.root, url, resource))
