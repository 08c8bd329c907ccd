"""The routes. Paths are matched raw, since a slash in an object's name is escaped there."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.gcs import changes, metadata, uploads, xml_api
from cacheproxy._daemon.server.gcs.answers import JSON_PATHS, refusal
from cacheproxy._daemon.server.gcs.downloads import download
from cacheproxy._daemon.server.gcs.requests import GcsRequest
from cacheproxy._daemon.server.gcs.resumable import Sessions
from cacheproxy._daemon.server.requests import parse_query
from cacheproxy._daemon.server.statuses import not_implemented
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError
from cacheproxy._protocol.urls import make_url, percent_decode, shown

# A handler gets the request, and the parts of its path after the first bucket and key, decoded.
Handler = Callable[..., Awaitable[web.StreamResponse]]

_BUCKET = "/storage/v1/b/<bucket>"
_OBJECT = f"{_BUCKET}/o/<key>"
_TARGET = "/b/<bucket>/o/<key>"


class GcsFront:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sessions = Sessions()
        self.routes: dict[str, dict[str, Handler]] = {
            f"/download{_OBJECT}": {"GET": download, "HEAD": download},
            _OBJECT: {
                **dict.fromkeys(("GET", "HEAD"), _get),
                **dict.fromkeys(("PATCH", "PUT"), changes.update),
                "DELETE": changes.delete,
            },
            f"{_BUCKET}/o": {"GET": metadata.answer_listing},
            _BUCKET: {"GET": metadata.answer_bucket},
            f"/upload{_BUCKET}/o": dict.fromkeys(("POST", "PUT", "DELETE"), self._upload),
            f"{_OBJECT}/compose": {"POST": changes.compose},
            f"{_OBJECT}/rewriteTo{_TARGET}": {"POST": partial(changes.answer_copy, "rewriteTo")},
            f"{_OBJECT}/copyTo{_TARGET}": {"POST": partial(changes.answer_copy, "copyTo")},
            f"{_OBJECT}/moveTo/o/<key>": {"POST": partial(changes.answer_copy, "moveTo")},
        }
        self._patterns = [(_pattern(route), methods) for route, methods in self.routes.items()]

    async def answer(self, http: web.BaseRequest) -> web.StreamResponse:
        path, _, raw_query = http.raw_path.partition("?")
        query = parse_query(raw_query)
        if "X-HTTP-Method-Override" in http.headers:
            raise not_implemented("the header X-HTTP-Method-Override")
        if not path.startswith(JSON_PATHS):
            return await xml_api.answer(self._context, http, path, query)
        for pattern, methods in self._patterns:
            if http.method in methods and (found := pattern.fullmatch(path)):
                bucket, *parts = map(percent_decode, found.groups())
                url = make_url("gs", bucket, parts[0] if parts else "")
                request = GcsRequest(self._context, http, url, query)
                return await methods[http.method](request, *parts[1:])
        raise not_implemented(f"{http.method} {shown(path)}")

    def refuse(self, request: web.BaseRequest, error: CacheProxyError) -> web.StreamResponse:
        return refusal(request, error)

    async def _upload(self, request: GcsRequest) -> web.Response:
        if request.query.get("upload_id"):
            return await self._sessions.go_on(request)
        kind = request.query.get("uploadType", "media")
        if request.http.method != "POST" or kind not in ("media", "multipart", "resumable"):
            raise InvalidRequestError(
                "this starts no upload: POST with an uploadType of media, multipart or resumable"
            )
        if kind == "resumable":
            return await self._sessions.start(request)
        upload = uploads.simple_upload if kind == "media" else uploads.multipart_upload
        return await upload(request)


async def _get(request: GcsRequest) -> web.StreamResponse:
    answer = download if request.query.get("alt") == "media" else metadata.answer_object
    return await answer(request)


def _pattern(route: str) -> re.Pattern[str]:
    ending = "" if route.endswith("<key>") else "/?"
    return re.compile(re.sub("<[a-z]+>", "([^/]+)", route) + ending)
