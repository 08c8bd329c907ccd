"""Conditional requests, in the order of RFC 9110, section 13.2.2. No I/O."""

import re
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from multidict import CIMultiDictProxy

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.server.statuses import NotModifiedError
from cacheproxy._protocol.errors import PreconditionFailedError
from cacheproxy._protocol.ranges import ByteRange
from cacheproxy._protocol.urls import shown

# S3 takes a tag without its quotes too, and its clients count on that.
_TAG = re.compile(r'(W/)?(?:"([^"]*)"|([^\s,"]+))')

# A front's own condition. It raises unless the version may be served.
Check = Callable[[ObjectInfo], None]


class Conditions(NamedTuple):
    match: str | None = None
    none_match: str | None = None
    modified_since: float | None = None
    unmodified_since: float | None = None
    if_range: str | None = None
    own: Check | None = None

    @classmethod
    def of(cls, headers: CIMultiDictProxy[str], own: Check | None = None) -> "Conditions":
        return cls(
            ",".join(headers.getall("If-Match", ())) or None,
            ",".join(headers.getall("If-None-Match", ())) or None,
            _seconds(headers.get("If-Modified-Since")),
            _seconds(headers.get("If-Unmodified-Since")),
            headers.get("If-Range"),
            own,
        )

    def check(self, info: ObjectInfo) -> ObjectInfo:
        """The version, if the request may go ahead on it."""
        if self.own is not None:
            self.own(info)
        if self.match is not None:
            if not _lists(self.match, info.etag, strong=True):
                raise PreconditionFailedError(
                    f"the object's ETag is {shown(info.etag)}, not {shown(self.match)}: "
                    "read it again from the start"
                )
        elif self.unmodified_since is not None and int(info.modified_at) > self.unmodified_since:
            raise PreconditionFailedError(
                "the object was modified after If-Unmodified-Since: read it again from the start"
            )
        if self.none_match is not None:
            if _lists(self.none_match, info.etag, strong=False):
                raise NotModifiedError(info)
        elif self.modified_since is not None and 0 < int(info.modified_at) <= self.modified_since:
            raise NotModifiedError(info)
        return info

    def allow_range(self, info: ObjectInfo) -> bool:
        """False if the client holds part of another version, and so needs the whole."""
        if self.if_range is None:
            return True
        if self.if_range == info.etag:
            return not self.if_range.startswith("W/")
        return bool(info.modified_at) and _seconds(self.if_range) == int(info.modified_at)

    def part(self, byte_range: ByteRange | None, info: ObjectInfo) -> tuple[int, int] | None:
        """The start and end of what to send, or None for the whole."""
        return byte_range.within(info.size) if byte_range and self.allow_range(info) else None


def _lists(header: str, etag: str, *, strong: bool) -> bool:
    if header.strip() == "*":
        return True
    if strong and etag.startswith("W/"):
        return False
    own = etag.removeprefix("W/").strip('"')
    return any(
        (quoted or bare) == own and not (strong and weak)
        for weak, quoted, bare in _TAG.findall(header)
    )


def _seconds(date: str | None) -> float | None:
    """A date that cannot be read is ignored, as the RFC says."""
    if date is None:
        return None
    try:
        moment = parsedate_to_datetime(date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
