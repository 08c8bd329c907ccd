"""The one check of what the daemon's credentials may be used for, whatever the front."""

from collections.abc import Iterable
from typing import Literal, NewType

from cacheproxy._protocol.errors import AccessDeniedError
from cacheproxy._protocol.urls import ObjectUrl, parse_prefix, shown

# A URL that has passed the check. Nothing asks an origin for any other.
AllowedUrl = NewType("AllowedUrl", ObjectUrl)
# The last two are about a bucket itself, in which something must be allowed, or writable.
Use = Literal["read", "list", "write", "bucket", "write in bucket"]


class Access:
    def __init__(self, allow: tuple[str, ...], allow_write: tuple[str, ...]) -> None:
        self.set_rules(allow, allow_write)

    def set_rules(self, allow: tuple[str, ...], allow_write: tuple[str, ...]) -> None:
        self._readable = whole_buckets(allow)
        self._writable = whole_buckets(allow_write)
        self._reads_all = not allow
        self._in_bucket = {
            "bucket": self._readable + self._writable,
            "write in bucket": self._writable,
        }

    def allow(self, url: ObjectUrl, use: Use = "read") -> AllowedUrl:
        text = str(url)
        if use in self._in_bucket:
            text = str(url._replace(key=""))
            if any(prefix.startswith(text) for prefix in self._in_bucket[use]):
                return AllowedUrl(url)
            use = "read" if use == "bucket" else "write"
        if refusal := self._refusal(text, use):
            raise AccessDeniedError(refusal)
        return AllowedUrl(url)

    def may_read(self, url: str) -> bool:
        return self._reads_all or not self._refusal(url, "read")

    def may_read_all(self, urls: Iterable[str]) -> bool:
        return self._reads_all or all(map(self.may_read, urls))

    def _refusal(self, url: str, use: Use) -> str | None:
        if self._reads_all and use != "write":
            return None
        flag = "--allow-write" if use == "write" else "--allow"
        if not url.startswith(self._writable if use == "write" else self._readable):
            return (
                f"{shown(url)} is outside the daemon's {flag} prefixes: "
                f"start the daemon with {flag} and a prefix that covers it"
            )
        # A prefix's last segment is partial: "a/." stands for "a/.hidden" too.
        segments = url.rpartition("/")[0] if use == "list" else url
        if "/." in segments and not {".", ".."}.isdisjoint(segments.split("/")):
            return (
                f"{shown(url)} has a '.' or '..' segment, which {flag} refuses, since a server on "
                "the way might collapse it: use another key"
            )
        return None


def whole_buckets(prefixes: tuple[str, ...]) -> tuple[str, ...]:
    """End each bucket's name with a slash, so that ``data`` does not match ``data-private``."""
    return tuple(str(parse_prefix(prefix)) for prefix in prefixes)
