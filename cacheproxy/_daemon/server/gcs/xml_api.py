"""The XML API, translated into the terms of the JSON API, which is all that the origin speaks."""

from aiohttp import web

from cacheproxy._daemon.server.gcs.downloads import Downloads
from cacheproxy._daemon.server.gcs.metadata import answer_bucket
from cacheproxy._daemon.server.gcs.requests import FOR_US, GcsRequest
from cacheproxy._daemon.server.gcs.xml_writes import PARAMETER_OF_HEADER, answer_write
from cacheproxy._daemon.server.s3 import listing
from cacheproxy._daemon.server.s3.documents import not_implemented
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, make_url, percent_decode

_OLD_SIGNATURE = ("GoogleAccessId", "Expires", "Signature")


class XmlApi:
    def __init__(self, service: CacheService, downloads: Downloads) -> None:
        self._service = service
        self._downloads = downloads

    async def answer(self, given: GcsRequest, path: str) -> web.StreamResponse:
        method, url, request = given.http.method, _url_at(path), _translated(given)
        if url.key and method in ("GET", "HEAD"):
            return await self._downloads.answer(request, url)
        if url.key:
            return await answer_write(self._service, request, url)
        if method == "GET":
            query = request.parameters(*listing.PARAMETERS)
            return await listing.answer_listing(self._service, url, query)
        if method == "HEAD":
            await answer_bucket(self._service, request, url)
            return web.Response()
        raise not_implemented(f"{method} on a bucket")


def _url_at(path: str) -> ObjectUrl:
    if not path.startswith("/"):
        raise InvalidRequestError("the daemon is an endpoint, not an HTTP proxy: set NO_PROXY")
    if path == "/":
        raise not_implemented("the listing of buckets")
    bucket, _, key = percent_decode(path[1:]).partition("/")
    return make_url("gs", bucket, key)


def _translated(request: GcsRequest) -> GcsRequest:
    query = {
        name: value
        for name, value in request.query.items()
        if name not in _OLD_SIGNATURE and not name.lower().startswith(FOR_US)
    }
    for name, value in request.headers(PARAMETER_OF_HEADER).items():
        query[PARAMETER_OF_HEADER[name]] = value
    return request._replace(query=query)
