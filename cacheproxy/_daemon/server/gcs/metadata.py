"""The metadata of an object, of a bucket, and of the objects in a listing of the JSON API."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from aiohttp import web

from cacheproxy._daemon.model import ListedObject, ListQuery, ObjectInfo
from cacheproxy._daemon.origin.gcs.answers import Document, info_in
from cacheproxy._daemon.origin.gcs.requests import bucket_path, object_path
from cacheproxy._daemon.server.conditions import Conditions
from cacheproxy._daemon.server.gcs.answers import json_response, relinked, resource_of
from cacheproxy._daemon.server.gcs.requests import GcsRequest, Wanted
from cacheproxy._daemon.server.objects import wants_recheck
from cacheproxy._daemon.server.requests import choice, whole_number
from cacheproxy._daemon.server.statuses import OtherVersionError
from cacheproxy._protocol.errors import NotFoundError, PreconditionFailedError
from cacheproxy._protocol.urls import ObjectUrl, make_url

_PAGE_KEYS = 1000
_PLAIN = ("prefix", "delimiter", "pageToken", "maxResults")
_FILTERS = ("startOffset", "endOffset", "matchGlob")
_ON, _OFF = ("true", "1"), ("false", "0")
_SWITCHES = ("versions", "includeTrailingDelimiter", "includeFoldersAsPrefixes")


async def answer_object(request: GcsRequest) -> web.Response:
    url, wanted = request.url, Wanted(request)
    conditions = Conditions.of(request.http.headers, wanted.check)
    if not wanted.key_headers:
        try:
            info = await _live(request, conditions)
            return json_response(resource_of(request.root, url, info), {"ETag": info.etag})
        except (OtherVersionError, NotFoundError):
            if not wanted.selection:
                raise
    origin = request.origin().selecting(wanted.selection, wanted.key_headers)
    look_up = partial(origin.look_up, object_path(url), url, {})
    resource = await request.service.forward(url, "read", lambda _: look_up())
    info = conditions.check(info_in(resource, url))
    return json_response(relinked(request.root, url, resource), {"ETag": info.etag})


async def answer_bucket(request: GcsRequest) -> web.Response:
    request.parameters()
    path = bucket_path(request.url)
    look_up = partial(request.origin().look_up, path, request.url, {"projection": "noAcl"})
    resource = await request.service.forward(request.url, "bucket", lambda _: look_up())
    return json_response({**resource, "selfLink": request.root + path})


async def answer_listing(request: GcsRequest) -> web.Response:
    query = request.parameters(*_PLAIN, *_FILTERS, *_SWITCHES)
    prefix = make_url("gs", request.url.bucket, query.get("prefix", ""))
    asked = whole_number(query.get("maxResults", "0"), "maxResults")
    limit = min(asked or _PAGE_KEYS, _PAGE_KEYS)
    switches = {choice(query[it].lower(), it, *_ON, *_OFF) for it in _SWITCHES if it in query}
    if any(name in query for name in _FILTERS) or switches.intersection(_ON):
        query |= {"prefix": prefix.key, "maxResults": str(limit)}
        fields = await _selective_page(request, prefix, query)
    else:
        page = await request.service.list_page(
            ListQuery(prefix, query.get("delimiter", ""), query.get("pageToken"), limit=limit)
        )
        root = request.root
        items = [resource_of(root, prefix._replace(key=it.key), it.info) for it in page.objects]
        fields = {"nextPageToken": page.next_token, "prefixes": page.prefixes, "items": items}
    return json_response({"kind": "storage#objects", **{n: v for n, v in fields.items() if v}})


async def _selective_page(
    request: GcsRequest, prefix: ObjectUrl, query: Mapping[str, str]
) -> Document:
    """A listing that only GCS has. Each of its options stays within the prefix."""
    asked_at = request.service.clock()
    look_up = partial(request.origin().look_up, f"{bucket_path(prefix)}/o", prefix, query)
    page = await request.service.forward(prefix, "list", lambda _: look_up())
    items, live = [], []
    for resource in page.get("items") or ():
        info = info_in(resource, prefix)
        items.append(relinked(request.root, prefix._replace(key=resource["name"]), resource))
        # Some emulators give a live object the time of year 1.
        if (resource.get("timeDeleted") or "0001").startswith("0001"):
            live.append(ListedObject(resource["name"], info))
    await request.service.learn_listed(prefix, live, asked_at)
    return {**page, "items": items}


async def _live(request: GcsRequest, conditions: Conditions) -> ObjectInfo:
    if not wants_recheck(request.http.headers):
        # If a condition fails, the client may know of a newer version than we do.
        with suppress(PreconditionFailedError):
            return conditions.check(await request.service.stat(request.url, complete=True))
    return conditions.check(await request.service.stat(request.url, fresh=True, complete=True))
