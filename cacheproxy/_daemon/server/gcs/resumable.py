"""Resumable uploads. The origin holds the session, so one outlasts a restart of the daemon."""

import re
from collections.abc import AsyncIterable
from functools import partial
from typing import NamedTuple

from aiohttp import hdrs, web
from cachetools import LRUCache

from cacheproxy._daemon.origin.gcs.answers import Document, info_in
from cacheproxy._daemon.origin.gcs.changes import CANCELLED, INCOMPLETE, Terms, upload_path
from cacheproxy._daemon.origin.pool import encode_query
from cacheproxy._daemon.server.bodies import stream_body
from cacheproxy._daemon.server.gcs import uploads
from cacheproxy._daemon.server.gcs.answers import resource_response
from cacheproxy._daemon.server.gcs.requests import CONDITIONS, CUSTOMER_KEY, GcsRequest
from cacheproxy._daemon.server.gcs.uploads import UPLOAD_PARAMETERS, Checksums, declared_checksums
from cacheproxy._daemon.write.spool import Spool
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, make_url, shown

_SESSION_PARAMETERS = (*CONDITIONS, *UPLOAD_PARAMETERS, "upload_id")
_START_HEADERS = ("x-upload-content-length", "x-upload-content-type")
_CHUNK_HEADERS = ("content-range", "content-type", "x-goog-hash")
# In a session's address: its bytes are under a customer's key, which a chunk need not repeat.
_UNCACHED = "uncached"
_CONTENT_RANGE = re.compile(r"bytes (?:\*|([0-9]{1,19})-([0-9]{1,19}|\*|-1))/([0-9]{1,19}|\*)")
# Past this many sessions, the oldest leaves its checksums to the origin alone.
_MAX_CHECKED = 10_000


class _Chunk(NamedTuple):
    # None if the request only asks how much the origin has.
    offset: int | None
    size: int | None
    is_last: bool

    @classmethod
    def of(cls, http: web.BaseRequest) -> "_Chunk":
        length = http.content_length if http.body_exists else 0
        text = http.headers.get(hdrs.CONTENT_RANGE, "bytes 0-*/*")
        if found := _CONTENT_RANGE.fullmatch(text):
            first, last, total = found.groups()
            if first is None:
                chunk = cls(None if total == "*" else int(total), 0, total != "*")
            elif last == "*":
                chunk = cls(int(first), length, True)
            else:
                end = int(last) + 1
                chunk = cls(int(first), end - int(first), total != "*" and end >= int(total))
            if length in (None, chunk.size) and (chunk.size or 0) >= 0:
                return chunk
        raise InvalidRequestError(
            f"the Content-Range {shown(text, 80)} does not describe this body: "
            "write bytes FIRST-LAST/TOTAL, with * for what is not known"
        )


class Sessions:
    def __init__(self) -> None:
        # Of the bytes that the origin has, for each session all of whose bytes passed here.
        self._checksums: LRUCache[tuple[ObjectUrl, str], Checksums] = LRUCache(_MAX_CHECKED)

    async def start(self, request: GcsRequest) -> web.Response:
        terms = uploads.upload_terms(request, headers=_START_HEADERS)
        fields = uploads.described(terms, terms.headers.get("x-upload-content-type"))
        fields |= await request.fields()
        url = uploads.named_object(request, fields)
        checksums = Checksums(declared_checksums(request, fields))
        start = partial(request.origin().changes.start_session, url, terms)
        given = await request.service.writes.send(url, partial(start, uploads.placed(fields, url)))
        self._checksums[url, given["upload_id"]] = checksums
        query = {name: value for name, value in given.items() if name in _SESSION_PARAMETERS}
        query |= {"uploadType": "resumable", "name": url.key}
        if request.headers(CUSTOMER_KEY):
            query[_UNCACHED] = "true"
        location = f"{request.root}{upload_path(url)}?{encode_query(query)}"
        return web.Response(headers={hdrs.LOCATION: location})

    async def go_on(self, request: GcsRequest) -> web.Response:
        """Take a chunk, say how much has arrived, or cancel."""
        is_marked = bool(request.query.pop(_UNCACHED, ""))
        terms = uploads.upload_terms(request, "upload_id", headers=_CHUNK_HEADERS)
        url, upload_id = uploads.named_object(request, {}), terms.query["upload_id"]
        writes = request.service.writes
        writes.check(url)
        if request.http.method == "DELETE":
            self._end(request, url, upload_id)
            cancel = request.origin().changes.cancel_session
            await writes.send(url, partial(cancel, url, terms))
            return web.Response(status=CANCELLED, reason="Client Closed Request")

        with writes.uploads.session(url, upload_id) as spool:
            may_cache = not (is_marked or request.headers(CUSTOMER_KEY))
            result = await self._take(request, url, terms, spool, may_cache)
        if isinstance(result, int):
            return _incomplete(request, result)
        self._end(request, url, upload_id)
        return resource_response(request.root, url, result)

    async def _take(
        self, request: GcsRequest, url: ObjectUrl, terms: Terms, spool: Spool, may_cache: bool
    ) -> Document | int:
        writes, upload_id = request.service.writes, terms.query["upload_id"]
        chunk = _Chunk.of(request.http)
        pieces: AsyncIterable[bytes] = stream_body(request.http)
        checksums = self._checksums.get((url, upload_id))
        if checksums is not None and chunk.offset in (None, checksums.size):
            checksums = checksums.continued(declared_checksums(request, {}))
            pieces = checksums.passing(pieces, is_last=chunk.is_last)
        else:
            checksums = None
        if may_cache and chunk.offset is not None and chunk.size != 0:
            pieces = spool.tee(pieces, chunk.offset)
        send_chunk = partial(request.origin().changes.send_chunk, url, terms)

        if chunk.is_last:
            async with writes.changing(url) as change:
                result = await writes.send_body(url, send_chunk, pieces, chunk.size)
                if not isinstance(result, int) and _object_of(result, url) == url:
                    info = info_in(result, url)
                    is_ours = checksums is None or checksums.describe(info)
                    if may_cache and is_ours and info.size == spool.size:
                        change.take_from(spool)
                        # Without the info: a finished session repeats its answer for days.
                        change.keep(info.version)
                    return result
        else:
            result = await writes.send_body(url, send_chunk, pieces, chunk.size)

        if isinstance(result, int):
            spool.truncate(result)
            if checksums is not None and checksums.size == result:
                self._checksums[url, upload_id] = checksums
        else:
            # An earlier request finished it, or the session is for another object than it says.
            await writes.note_change(_object_of(result, url))
        return result

    def _end(self, request: GcsRequest, url: ObjectUrl, upload_id: str) -> None:
        self._checksums.pop((url, upload_id), None)
        request.service.writes.uploads.drop(url, upload_id)


def _object_of(resource: Document, url: ObjectUrl) -> ObjectUrl:
    return make_url("gs", str(resource.get("bucket") or url.bucket), str(resource.get("name")))


def _incomplete(request: GcsRequest, held_bytes: int) -> web.Response:
    headers = {"Range": f"bytes=0-{held_bytes - 1}"} if held_bytes else {}
    if "X-GUploader-No-308" in request.http.headers:
        # For the clients that would take a 308 for a redirect.
        return web.Response(headers={**headers, "X-Http-Status-Code-Override": str(INCOMPLETE)})
    return web.Response(status=INCOMPLETE, reason="Resume Incomplete", headers=headers)
