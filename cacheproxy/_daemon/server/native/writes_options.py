"""What the headers of a write ask for."""

import base64
import re
from collections.abc import Iterable

from aiohttp import hdrs, web

from cacheproxy._daemon.origin.base import ABSENT, WriteOptions
from cacheproxy._daemon.write.objects import ObjectWriter
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.urls import ObjectUrl, shown
from cacheproxy._protocol.writes import (
    CONTENT_HEADERS,
    MAX_BODY_BYTES,
    METADATA_PREFIXES,
    check_header,
)

# To ignore one of these would store something other than what the client meant.
_NOT_IMPLEMENTED = re.compile(r"x-amz-.*|x-goog-.*|content-range|if-unmodified-since")


async def write_options(
    writes: ObjectWriter, url: ObjectUrl, headers: Iterable[tuple[str, str]]
) -> WriteOptions:
    stored: dict[str, str] = {}
    metadata: dict[str, str] = {}
    conditions: dict[str, str] = {}
    prefix = METADATA_PREFIXES[url.store]
    for given, value in headers:
        name = given.lower()
        if name in CONTENT_HEADERS:
            stored[name] = check_header(name, value)
        elif name.startswith(prefix) and name != prefix:
            metadata[name.removeprefix(prefix)] = check_header(name, value)
        elif name in ("if-match", "if-none-match"):
            conditions[name] = value.strip()
        elif _NOT_IMPLEMENTED.fullmatch(name):
            raise InvalidRequestError(
                f"this route does not take the header {shown(given)}: metadata begins with "
                f"{prefix}, and the S3 and GCS ports take the stores' own options"
            )
    if len(conditions) > 1 or conditions.get("if-none-match", "*") != "*":
        raise InvalidRequestError(
            "a write takes one condition: If-Match with an ETag, or If-None-Match: *"
        )
    version = ABSENT if conditions else None
    if "if-match" in conditions:
        version = await writes.version_with(url, conditions["if-match"])
    return WriteOptions(
        headers=tuple(stored.items()), metadata=tuple(metadata.items()), if_version=version
    )


def body_size(request: web.BaseRequest) -> int:
    size = request.content_length
    if size is None:
        raise InvalidRequestError("a write needs a Content-Length: send one, or upload in parts")
    if size > MAX_BODY_BYTES:
        raise LimitExceededError(
            f"the body has {size:,} bytes, and the limit is {MAX_BODY_BYTES:,}: upload it in parts"
        )
    return size


def body_md5(request: web.BaseRequest) -> str | None:
    md5 = request.headers.get(hdrs.CONTENT_MD5)
    try:
        if md5 is None or len(base64.b64decode(md5, validate=True)) == 16:
            return md5
    except ValueError:
        pass
    raise InvalidRequestError(
        f"{shown(str(md5))} is no Content-MD5: send the digest's 16 bytes in base64"
    )
