"""The one check of what the daemon's credentials may be used for, whatever the front."""

from collections.abc import Iterable

from cacheproxy._protocol.errors import AccessDeniedError
from cacheproxy._protocol.urls import ObjectUrl, parse_prefix, shown


class Access:
    def __init__(self, allow: tuple[str, ...], allow_write: tuple[str, ...]) -> None:
        self._readable = whole_buckets(allow)
        self._writable = whole_buckets(allow_write)

    def may_read(self, url: str) -> bool:
        readable = self._readable
        return not readable or (url.startswith(readable) and not _has_dot_segment(url))

    def may_read_all(self, urls: Iterable[str]) -> bool:
        return not self._readable or all(map(self.may_read, urls))

    def check_read(self, url: ObjectUrl) -> None:
        if self._readable:
            _check(str(url), self._readable, "--allow")

    def check_list(self, prefix: ObjectUrl) -> None:
        # A prefix's last segment is partial: "a/." stands for "a/.hidden" too.
        if self._readable:
            _check(str(prefix), self._readable, "--allow", last_is_partial=True)

    def check_bucket(self, url: ObjectUrl) -> None:
        """For questions about a bucket itself, in which something must be allowed."""
        root = str(url._replace(key=""))
        if not any(prefix.startswith(root) for prefix in self._readable + self._writable):
            self.check_list(url._replace(key=""))

    def check_write(self, url: ObjectUrl) -> None:
        _check(str(url), self._writable, "--allow-write")


def whole_buckets(prefixes: tuple[str, ...]) -> tuple[str, ...]:
    """End each bucket's name with a slash, so that ``data`` does not match ``data-private``."""
    return tuple(str(parse_prefix(prefix)) for prefix in prefixes)


def _check(url: str, allowed: tuple[str, ...], flag: str, *, last_is_partial: bool = False) -> None:
    if not url.startswith(allowed):
        raise AccessDeniedError(
            f"{shown(url)} is outside the daemon's {flag} prefixes: "
            f"start the daemon with {flag} and a prefix that covers it"
        )
    if _has_dot_segment(url.rpartition("/")[0] if last_is_partial else url):
        raise AccessDeniedError(
            f"{shown(url)} has a '.' or '..' segment, which {flag} refuses, since a server on "
            "the way might collapse it: use another key"
        )


def _has_dot_segment(url: str) -> bool:
    return "/." in url and not {".", ".."}.isdisjoint(url.split("/"))
