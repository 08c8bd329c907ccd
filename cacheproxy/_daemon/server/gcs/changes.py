"""The writes that carry no bytes: compose, rewrite, copy, move, a change of metadata, delete."""

from functools import partial
from typing import Any

import msgspec

from cacheproxy._daemon.origin.gcs.answers import Document
from cacheproxy._daemon.origin.gcs.changes import Terms
from cacheproxy._daemon.origin.gcs.requests import object_path
from cacheproxy._daemon.origin.gcs.writes import MAX_SOURCES
from cacheproxy._daemon.server.gcs.origins import gcs_origin
from cacheproxy._daemon.server.gcs.requests import CONDITIONS, CUSTOMER_KEY, GcsRequest
from cacheproxy._daemon.server.gcs.uploads import placed
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import InvalidRequestError, NotFoundError
from cacheproxy._protocol.urls import ObjectUrl, make_url, shown

_COPY_PARAMETERS = (
    *CONDITIONS,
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


async def compose(service: CacheService, request: GcsRequest, url: ObjectUrl) -> Document:
    query = request.parameters(*CONDITIONS, "destinationPredefinedAcl", "kmsKeyName")
    terms = Terms(query, request.headers(CUSTOMER_KEY))
    service.writes.check(url)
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
        service.allow(source)
    composition.destination = placed(composition.destination or {}, url)
    fields = msgspec.to_builtins(composition)
    changed = [url, *sources] if composition.delete_source_objects else [url]
    try:
        return await _send(service, "POST", f"{object_path(url)}/compose", changed, terms, fields)
    except NotFoundError:
        raise _no_source(sources) from None


async def copy(
    service: CacheService,
    request: GcsRequest,
    verb: str,
    source: ObjectUrl,
    url: ObjectUrl,
    fields: Document,
) -> Document:
    """``verb`` is rewriteTo, copyTo or moveTo."""
    terms = Terms(request.parameters(*_COPY_PARAMETERS), request.headers(_COPY_KEYS))
    service.writes.check(url)
    service.allow(source)
    # Any field at all would replace the source's metadata.
    fields = {n: v for n, v in placed(fields, url).items() if n not in ("bucket", "name")}
    target, changed = object_path(url).removeprefix("/storage/v1"), [url]
    if verb == "moveTo":
        target, changed = target.removeprefix(f"/b/{url.bucket}"), [url, source]
    try:
        path = f"{object_path(source)}/{verb}{target}"
        return await _send(service, "POST", path, changed, terms, fields)
    except NotFoundError:
        raise _no_source([source]) from None


async def update(service: CacheService, request: GcsRequest, url: ObjectUrl) -> Document:
    """PATCH changes the fields that it gives, and PUT replaces them all."""
    query = request.parameters(*CONDITIONS, "generation", "predefinedAcl")
    service.writes.check(url)
    terms, fields = Terms(query, request.headers(CUSTOMER_KEY)), placed(await request.fields(), url)
    return await _send(service, request.http.method, object_path(url), [url], terms, fields)


async def delete(service: CacheService, request: GcsRequest, url: ObjectUrl) -> None:
    terms = Terms(request.parameters(*CONDITIONS, "generation"))
    await _send(service, "DELETE", object_path(url), [url], terms, None)


async def _send(
    service: CacheService,
    method: str,
    path: str,
    changed: list[ObjectUrl],
    terms: Terms,
    fields: Document | None,
) -> Document:
    call = partial(gcs_origin(service).changes.call, method, path, changed[0], terms, fields)
    async with service.writes.changing(*changed):
        return await service.writes.send(changed[0], call, slow=method == "POST")


def _no_source(sources: list[ObjectUrl]) -> NotFoundError:
    more = " or another source" if len(sources) > 1 else ""
    return NotFoundError(
        f"{shown(str(sources[0]))}{more} does not exist in that generation, or the target's "
        "bucket does not: check their names"
    )
