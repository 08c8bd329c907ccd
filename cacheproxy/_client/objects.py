"""Reads of one object, by GET and HEAD."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import BinaryIO, TypeVar
from urllib.parse import quote, urlencode

from cacheproxy._client.arguments import offset, url_text
from cacheproxy._client.connections import Answer
from cacheproxy._client.transport import Transport
from cacheproxy._protocol.errors import (
    CacheProxyError,
    InvalidRequestError,
    NotFoundError,
    ObjectChangedError,
    PreconditionFailedError,
    RangeNotSatisfiableError,
)
from cacheproxy._protocol.ranges import ByteRange
from cacheproxy._protocol.urls import parse_url, path_of, shown

T = TypeVar("T")

_COPY_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    """One version of an object."""

    url: str
    size: int
    etag: str
    """As HTTP writes it, with its quotes."""
    modified_at: float | None
    """Seconds since the Unix epoch."""


class RemoteObject:
    """An object behind the daemon, and whose reads of it these are."""

    def __init__(
        self, transport: Transport, url: str, *, fresh: bool = False, job: str | None = None
    ) -> None:
        self._path = path_of(parse_url(url_text(url)))
        self.url = url
        self._transport = transport
        self.fresh = fresh
        self.job = job

    def stat(self) -> ObjectInfo:
        try:
            return self._transport.fetch("HEAD", self._path, self._info, headers=self._headers())
        except CacheProxyError as error:
            if type(error) is NotFoundError:
                raise NotFoundError(f"{shown(self.url)} does not exist: check the key") from None
            if error.retryable:
                raise type(error)(f"cannot look up {shown(self.url)}: {error}") from None
            refusal = error
        # The answer to a HEAD has no room for the cause and the cure, and that to a GET has.
        with suppress(RangeNotSatisfiableError):
            self.get(ByteRange(0, 1), Answer.read_rest)
        raise refusal

    def read(self, start: int | None, end: int | None) -> bytes:
        return self._get_slice(start, end, Answer.read_rest) or b""

    def readinto(self, view: memoryview, start: int | None, end: int | None) -> int:
        return self._get_slice(start, end, lambda answer: self._fill(answer, view)) or 0

    def copy_to(self, file: BinaryIO) -> ObjectInfo:
        def copy(answer: Answer) -> ObjectInfo:
            file.seek(0)
            file.truncate()
            length = answer.length or 0
            buffer = memoryview(bytearray(min(length, _COPY_BYTES)))
            for position in range(0, length, _COPY_BYTES):
                piece = buffer[: length - position]
                answer.fill(piece)
                file.write(piece)
            return self._info(answer)

        return self.get(None, copy)

    def checksums(self) -> dict[str, str]:
        query = urlencode({"url": self.url, "fresh": "true" if self.fresh else "false"})
        return dict(self._transport.call("GET", f"/v1/checksums?{query}")["checksums"])

    def read_head(self, length: int) -> tuple[ObjectInfo, bytes]:
        """The current version and its first bytes, in one round trip."""
        try:
            return self.get(ByteRange(0, length), lambda it: (self._info(it), it.read_rest()))
        except RangeNotSatisfiableError:
            return self.stat(), b""

    def get(
        self, byte_range: ByteRange | None, consume: Callable[[Answer], T], etag: str | None = None
    ) -> T:
        """Consume the object or a range. With ``etag``, the range lies within that version."""
        headers = self._headers()
        if byte_range is not None:
            headers["Range"] = byte_range.header()
        if etag is not None:
            headers["If-Match"] = etag
            # The request that chose the version has made the recheck.
            headers.pop("Cache-Control", None)

        def checked(answer: Answer) -> T:
            if etag is not None and answer.header("ETag") != etag:
                raise PreconditionFailedError
            if answer.length is None or answer.status != (200 if byte_range is None else 206):
                raise CacheProxyError(
                    f"the daemon's answer for {shown(self.url)} is not the range that was asked "
                    "for: use the same release for the client and the daemon"
                )
            return consume(answer)

        try:
            return self._transport.fetch("GET", self._path, checked, headers=headers)
        except (PreconditionFailedError, RangeNotSatisfiableError, NotFoundError):
            if etag is None:
                raise
            raise ObjectChangedError(
                f"{shown(self.url)} was replaced or deleted while it was being read: open it "
                "again for the new version"
            ) from None

    def _get_slice(
        self, start: int | None, end: int | None, consume: Callable[[Answer], T]
    ) -> T | None:
        """Consume ``body[start:end]``. None if that is empty."""
        start = 0 if start is None else offset(start)
        end = None if end is None else offset(end)
        if end is None and start == 0:
            return self.get(None, consume)
        if end is None or 0 <= start < end:
            try:
                byte_range = ByteRange(None, -start) if start < 0 else ByteRange(start, end)
                return self.get(byte_range, consume)
            except RangeNotSatisfiableError:
                return None
        # HTTP has no way to write this slice. An empty one must still find the object.
        info = self.stat()
        start, end, _ = slice(start, end).indices(info.size)
        return self.get(ByteRange(start, end), consume, info.etag) if start < end else None

    def _fill(self, answer: Answer, view: memoryview) -> int:
        length = answer.length or 0
        if length > len(view):
            raise InvalidRequestError(
                f"the buffer has {len(view)} bytes, and this read of {shown(self.url)} needs "
                f"{length}: pass a larger buffer, or a range with start= and end="
            )
        with view[:length] as target:
            answer.fill(target)
        return length

    def _headers(self) -> dict[str, str]:
        headers = {}
        if self.fresh:
            headers["Cache-Control"] = "no-cache"
        if self.job is not None:
            headers["X-Cacheproxy-Job"] = quote(self.job, safe="")
        return headers

    def _info(self, answer: Answer) -> ObjectInfo:
        size = answer.header("Content-Range", "").rpartition("/")[2]
        modified = parsedate_tz(answer.header("Last-Modified"))
        return ObjectInfo(
            self.url,
            int(size or answer.header("Content-Length", "0")),
            answer.header("ETag", ""),
            None if modified is None else float(mktime_tz(modified)),
        )
