"""The metadata of an object and of a bucket."""

from aiohttp import hdrs, web

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.gcs.answers import Document, info_in
from cacheproxy._daemon.origin.gcs.requests import bucket_path, object_path
from cacheproxy._daemon.server.conditions import Conditions
from cacheproxy._daemon.server.gcs.origins import look_up
from cacheproxy._daemon.server.gcs.refusals import NotModifiedError
from cacheproxy._daemon.server.gcs.requests import GcsRequest
from cacheproxy._daemon.server.gcs.resources import json_response, relinked, resource_of
from cacheproxy._daemon.server.gcs.versions import OtherGenerationError, Wanted
from cacheproxy._daemon.server.objects import wants_recheck
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import NotFoundError, PreconditionFailedError
from cacheproxy._protocol.urls import ObjectUrl


async def answer_object(service: CacheService, request: GcsRequest, url: ObjectUrl) -> web.Response:
    wanted = Wanted.of(request)
    conditions = Conditions.of(request.http.headers, wanted.check)
    if not wanted.key_headers:
        try:
            info = await _live(service, url, conditions, wants_recheck(request.http.headers))
            return _response(resource_of(request.root, url, info), info, conditions)
        except (OtherGenerationError, NotFoundError):
            if not wanted.selection:
                raise
    resource = await look_up(service, object_path(url), url, "read", {}, wanted)
    info = info_in(resource, url)
    conditions.check(info)
    return _response(relinked(request.root, url, resource), info, conditions)


async def answer_bucket(
    service: CacheService, request: GcsRequest, bucket: ObjectUrl
) -> web.Response:
    request.parameters()
    path = bucket_path(bucket)
    resource = await look_up(service, path, bucket, "bucket", {"projection": "noAcl"})
    return json_response({**resource, "selfLink": request.root + path})


async def _live(
    service: CacheService, url: ObjectUrl, conditions: Conditions, fresh: bool
) -> ObjectInfo:
    info = await service.stat(url, fresh=fresh, complete=True)
    try:
        conditions.check(info)
    except PreconditionFailedError:
        if fresh:
            raise
        # The client may know of a newer version than we do.
        return await _live(service, url, conditions, True)
    return info


def _response(resource: Document, info: ObjectInfo, conditions: Conditions) -> web.Response:
    if conditions.not_modified(info):
        raise NotModifiedError
    response = json_response(resource)
    response.headers[hdrs.ETAG] = info.etag
    return response
