"""Header lines as text, each ending in CRLF. What an origin said can never add a line."""

import re
from collections.abc import Iterable
from functools import lru_cache
from time import gmtime, strftime
from wsgiref.handlers import format_date_time

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.metadata import Headers
from cacheproxy._protocol import writes

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
# Controls, and the surrogates that do not stand for a raw byte.
_NOT_TEXT = re.compile("[\x00-\x08\x0a-\x1f\x7f\ud800-\udc7f\udd00-\udfff]")

# Neither an object's content nor a key in a message may run as a page on the daemon's own origin.
INERT_HEADERS = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}
INERT_LINES = "".join(f"{name}: {value}\r\n" for name, value in INERT_HEADERS.items())
OBJECT_LINES = "Accept-Ranges: bytes\r\n" + INERT_LINES
# What describes an object's content, from its lower-case name to its usual one.
CONTENT_HEADERS = {name: name.title() for name in (*writes.CONTENT_HEADERS, "expires")}


def header_lines(headers: Iterable[tuple[str, str]]) -> str:
    return "".join(f"{name}: {_as_text(value)}\r\n" for name, value in headers if is_token(name))


@lru_cache(maxsize=256)
def content_lines(headers: Headers, default_type: str, prefixes: str | tuple[str, ...]) -> str:
    """Those of an object's headers that describe its content, or have one of the prefixes."""
    passed = {"Content-Type": default_type}
    for name, value in headers:
        if name in CONTENT_HEADERS or name.startswith(prefixes):
            passed[CONTENT_HEADERS.get(name, name)] = value
    return header_lines(passed.items())


def is_token(name: str) -> bool:
    """Whether this can be a header's name."""
    return _TOKEN.fullmatch(name) is not None


def version_lines(info: ObjectInfo) -> str:
    """What every front says of a version."""
    etag = f"ETag: {_as_text(info.etag)}\r\n" if info.etag else ""
    if not info.modified_at:
        return etag + OBJECT_LINES
    return f"{etag}Last-Modified: {http_date(int(info.modified_at))}\r\n{OBJECT_LINES}"


@lru_cache(maxsize=4096)
def http_date(seconds: int) -> str:
    return format_date_time(seconds)


@lru_cache(maxsize=1024)
def iso_date(seconds: int) -> str:
    return strftime("%Y-%m-%dT%H:%M:%S.000Z", gmtime(seconds))


def _as_text(value: str) -> str:
    return value if value.isprintable() else _NOT_TEXT.sub(" ", value)
