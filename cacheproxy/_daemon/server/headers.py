"""Header lines as text, each ending in CRLF. What an origin said can never add a line."""

import re
from collections.abc import Iterable
from functools import lru_cache
from wsgiref.handlers import format_date_time

from cacheproxy._daemon.model import ObjectInfo

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
# Controls, and the surrogates that do not stand for a raw byte.
_NOT_TEXT = re.compile("[\x00-\x08\x0a-\x1f\x7f\ud800-\udc7f\udd00-\udfff]")

# An object's content must never run as a page on the daemon's own origin.
PAGE_GUARD_LINES = "X-Content-Type-Options: nosniff\r\nContent-Security-Policy: sandbox\r\n"
OBJECT_LINES = "Accept-Ranges: bytes\r\n" + PAGE_GUARD_LINES


def header_lines(headers: Iterable[tuple[str, str]]) -> str:
    return "".join(f"{name}: {_as_text(value)}\r\n" for name, value in headers if is_token(name))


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


def _as_text(value: str) -> str:
    return value if value.isprintable() else _NOT_TEXT.sub(" ", value)
