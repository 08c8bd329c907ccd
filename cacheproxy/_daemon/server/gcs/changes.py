"""The writes that carry no bytes: compose, rewrite, copy, move, a change of metadata, delete."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from cacheproxy._daemon.origin.gcs.answers import Document
from cacheproxy._daemon.origin.gcs.changes import Terms
from cacheproxy._daemon.origin.gcs.requests import object_path
from cacheproxy._daemon.origin.gcs.writes import MAX_SOURCES
from cacheproxy._daemon.origin.refusals import copying
from cacheproxy._daemon.server.gcs.answers import json_response, relinked, resource_response
from cacheproxy._daemon.server.gcs.requests import CONDITIONS, CUSTOMER_KEY, GcsRequest
from cacheproxy._daemon.server.gcs.uploads import placed
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, make_url, shown

_COPY_PARAMETERS = (
    *(name.replace("if", "ifSource", 1) for name in CONDITIONS),
    *("sourceGeneration", "destinationKmsKeyName", "destinationPredefinedAcl"),
    *("rewriteToken", "maxBytesRewrittenPerCall"),
)
_COPY_KEYS = (
    *CUSTOMER_KEY,
    *(name.replace("x-goog-", "x-goog-copy-source-") for name in CUSTOMER_KEY),
)


# A field that is not known here could name an object that nobody has checked.
class _Source(msgspec.Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    name: str
    generation: int | str | None = None
    object_preconditions: dict[str, int | str | None] | None = None


class _Composition(msgspec.Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    source_objects: list[_Source]
    destination: dict[str, Any] | None = None
    delete_source_objects: bool | None = None
    kind: str | None = None


async def compose(request: GcsRequest) -> web.Response:
    url, terms = request.url, request.terms("destinationPredefinedAcl", "kmsKeyName")
    request.service.writes.check(url)
    try:
        composition = msgspec.convert(await request.fields(), _Composition)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(
            f"the compose request is malformed ({shown(str(error))}): correct it"
        ) from None
    if not 0 < (count := len(composition.source_objects)) <= MAX_SOURCES:
        raise InvalidRequestError(f"a compose of {count} objects: name 1 to {MAX_SOURCES}")
    sources = [make_url("gs", url.bucket, source.name) for source in composition.source_objects]
    for source in sources:
        request.service.allow(source)
    composition.destination = placed(composition.destination or {}, url)
    path, fields = f"{object_path(url)}/compose", msgspec.to_builtins(composition)
    changed = [url, *sources] if composition.delete_source_objects else [url]
    resource = await _send(request, path, changed, terms, fields, sources)
    return resource_response(request.root, url, resource)


async def answer_copy(verb: str, request: GcsRequest, *target: str) -> web.Response:
    """``verb`` is rewriteTo, copyTo or moveTo. A move names no second bucket."""
    source = request.url
    url = make_url("gs", source.bucket, *target) if verb == "moveTo" else make_url("gs", *target)
    answer = await copy(request, verb, source, url, await request.fields())
    if verb != "rewriteTo":
        return resource_response(request.root, url, answer)
    if isinstance(answer.get("resource"), dict):
        answer["resource"] = relinked(request.root, url, answer["resource"])
    return json_response(answer)


async def copy(
    request: GcsRequest, verb: str, source: ObjectUrl, url: ObjectUrl, fields: Document
) -> Document:
    terms = request.terms(*_COPY_PARAMETERS, headers=_COPY_KEYS)
    request.service.writes.check(url)
    request.service.allow_copy(source, url)
    # Any field at all would replace the source's metadata.
    fields = {n: v for n, v in placed(fields, url).items() if n not in ("bucket", "name")}
    target, changed = object_path(url).removeprefix("/storage/v1"), [url]
    if verb == "moveTo":
        target, changed = target.removeprefix(f"/b/{url.bucket}"), [url, source]
    path = f"{object_path(source)}/{verb}{target}"
    return await _send(request, path, changed, terms, fields, [source])


async def update(request: GcsRequest) -> web.Response:
    """PATCH changes the fields that it gives, and PUT replaces them all."""
    url, terms = request.url, request.terms("generation", "predefinedAcl")
    request.service.writes.check(url)
    fields = placed(await request.fields(), url)
    resource = await _send(request, object_path(url), [url], terms, fields)
    return resource_response(request.root, url, resource)


async def delete(request: GcsRequest) -> web.Response:
    url, terms = request.url, request.terms("generation", headers=())
    await _send(request, object_path(url), [url], terms, None)
    return web.Response(status=204)


async def _send(
    request: GcsRequest,
    path: str,
    changed: list[ObjectUrl],
    terms: Terms,
    fields: Document | None,
    sources: Sequence[ObjectUrl] = (),
) -> Document:
    method = "POST" if sources else request.http.method
    call = partial(request.origin().changes.call, method, path, changed[0], terms, fields)
    async with request.service.writes.changing(*changed):
        with copying(sources, changed[0]):
            return await request.service.writes.send(changed[0], call, slow=bool(sources))
