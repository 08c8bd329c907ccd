"""The requests that write one object: whole, or in parts that are sent concurrently.

The daemon keeps no copy of a body and so cannot repeat a write. That is done here.
"""

import base64
import hashlib
import json
import logging
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from cacheproxy._client.arguments import url_text
from cacheproxy._client.connections import Answer
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._client.transport import Transport
from cacheproxy._client.workers import Workers
from cacheproxy._protocol.errors import (
    CacheProxyError,
    InvalidRequestError,
    LimitExceededError,
    OriginUnavailableError,
)
from cacheproxy._protocol.urls import parse_prefix, parse_url, path_of, shown
from cacheproxy._protocol.writes import (
    CONTENT_HEADERS,
    MAX_BODY_BYTES,
    MAX_PARTS,
    METADATA_PREFIXES,
    check_header,
)

log = logging.getLogger("cacheproxy")

# A multiple of the cache's blocks, so that the daemon keeps each part as it is.
PART_BYTES = 16 * 2**20
# Cloudflare R2 takes only equal parts. An object that outgrows this many has no other way to fit,
# so its parts then double after each run, which reaches 5 TiB.
_EQUAL_PARTS = 8000
_PARTS_PER_SIZE = 150
_PARTS_IN_FLIGHT = 8
_PAUSES_S = (0.1, 0.5, 2.0, 5.0, 10.0)
# An origin may take minutes to join the parts, and the daemon says nothing meanwhile.
_FINISH_TIMEOUT_S = 660.0

_NO_TYPE = "application/octet-stream"


def check_write(transport: Transport, url: str) -> None:
    parse_prefix(url_text(url))
    transport.call("GET", f"/v1/writable?{urlencode({'url': url})}")


def delete(transport: Transport, url: str) -> None:
    _repeat(partial(transport.call, "DELETE", path_of(parse_url(url_text(url)))))


def write_headers(
    url: str,
    content_type: str | None,
    metadata: Mapping[str, str] | None,
    overwrite: bool,
    if_match: str | None,
    content: Mapping[str, str] | None = None,
) -> dict[str, str]:
    prefix = METADATA_PREFIXES[parse_url(url_text(url)).store]
    headers = {"Content-Type": content_type or _NO_TYPE}
    headers |= {name.title(): value for name, value in (content or {}).items()}
    headers |= {f"{prefix}{name}": value for name, value in (metadata or {}).items()}
    if not overwrite:
        headers["If-None-Match"] = "*"
    if if_match is not None:
        if not overwrite:
            raise InvalidRequestError("if_match is for an object that exists: allow overwriting")
        headers["If-Match"] = if_match
    return {name: check_header(name, value) for name, value in headers.items()}


def stored_headers(transport: Transport, url: str) -> tuple[dict[str, str], dict[str, str]]:
    """An object's ``CONTENT_HEADERS`` and its user metadata, as ``write_headers`` takes them."""
    parsed = parse_url(url_text(url))
    prefix = METADATA_PREFIXES[parsed.store]
    fields = transport.fetch("HEAD", path_of(parsed), lambda answer: answer._fields)
    content = {name: fields[name] for name in CONTENT_HEADERS if name in fields}
    if content.get("content-type") in (_NO_TYPE, "binary/octet-stream"):
        del content["content-type"]
    names = [name for name in fields if name.startswith(prefix)]
    return content, {name.removeprefix(prefix): fields[name] for name in names}


class Upload:
    """Nothing shows at the origin before ``finish``."""

    def __init__(self, transport: Transport, url: str, headers: Mapping[str, str]) -> None:
        self.url = url
        self._transport = transport
        self._headers = headers
        self._path: str | None = None
        self._is_parallel = True
        self._workers = Workers(_PARTS_IN_FLIGHT)
        self._aborted = threading.Event()
        self._parts: list[Any] = []
        self._offset = 0
        self._part_bytes = PART_BYTES

    def expect_size(self, size_bytes: int) -> None:
        """Before the first part, make the parts so large that they can stay equal."""
        if not self._parts:
            units = math.ceil(size_bytes / (_EQUAL_PARTS * PART_BYTES))
            self._part_bytes = max(self._part_bytes, units * PART_BYTES)

    @property
    def next_part_bytes(self) -> int:
        doublings = max(0, 1 + (len(self._parts) - _EQUAL_PARTS) // _PARTS_PER_SIZE)
        return min(self._part_bytes << doublings, MAX_BODY_BYTES)

    def send_part(self, body: bytearray) -> None:
        """Return once the part is on its way. ``body`` must not change afterwards."""
        if len(self._parts) == MAX_PARTS:
            raise LimitExceededError(
                f"{shown(self.url)} is past the limit of {self._offset:,} bytes: split it"
            )
        if len(self._parts) == _EQUAL_PARTS:
            log.warning(
                "the parts of %s now grow, which Cloudflare R2 refuses: for that store, call the "
                "file's expect_size() before the first write",
                shown(self.url),
            )
        if self._path is None:
            fields = {"url": self.url, "headers": self._headers}
            started = _repeat(partial(self._transport.call, "POST", "/v1/uploads", fields))
            self._path = f"/v1/uploads/{quote(started['id'], safe='')}"
            self._is_parallel = started["parallel"]
        # Fewer at once as they grow, which bounds the memory.
        in_flight = max(2, _PARTS_IN_FLIGHT * PART_BYTES // self.next_part_bytes)
        self._workers.make_room(in_flight - 1 if self._is_parallel else 0)
        self._parts.append(None)
        self._workers.start(partial(self._put_part, len(self._parts), self._offset, body))
        self._offset += len(body)

    def finish(self, rest: bytearray) -> ObjectInfo:
        if self._path is None:
            fields = self._put(path_of(parse_url(self.url)), self._headers, rest)
        else:
            self.send_part(rest)
            self._workers.make_room(0)
            self._workers.stop()
            payload = {"url": self.url, "headers": self._headers, "parts": self._parts}
            transport = self._transport.with_timeout(_FINISH_TIMEOUT_S)
            fields = _repeat(partial(transport.call, "POST", self._path, payload))
        return ObjectInfo(self.url, fields["size"], fields["etag"], fields["modified_at"] or None)

    def abort(self, *, waiting: bool = True) -> None:
        """It never raises: the failure that led here is the one to report."""
        self._aborted.set()
        # A part that lands after the abort could be kept, and charged for.
        self._workers.stop(waiting=waiting)
        if self._path is not None:
            try:
                path = f"{self._path}?{urlencode({'url': self.url})}"
                self._transport.call("DELETE", path, patient=False)
            except CacheProxyError as error:
                log.warning("the bucket may keep unused parts of %s: %s", shown(self.url), error)

    def _put_part(self, number: int, offset: int, body: bytearray) -> None:
        query = urlencode({"url": self.url, "part": number, "offset": offset})
        headers = {"Content-Type": _NO_TYPE}
        self._parts[number - 1] = self._put(f"{self._path}?{query}", headers, body)

    def _put(self, path: str, headers: Mapping[str, str], body: bytearray) -> Any:
        md5 = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        headers = {**headers, "Content-MD5": md5}
        put = partial(
            self._transport.fetch, "PUT", path, Answer.read_rest, headers=headers, body=body
        )
        return json.loads(_repeat(put, self._aborted))


def _repeat(request: Callable[[], Any], aborted: threading.Event | None = None) -> Any:
    for pause_s in _PAUSES_S:
        try:
            return request()
        except OriginUnavailableError:
            pause = time.sleep if aborted is None else aborted.wait
            if pause(pause_s * random.SystemRandom().uniform(0.5, 1)):
                raise
    return request()
