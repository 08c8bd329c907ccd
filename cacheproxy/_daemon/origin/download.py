"""An object's body, cut to exactly the bytes that were asked for, whatever the server sent."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.answer import Response
from cacheproxy._daemon.origin.base import Download, Origin
from cacheproxy._daemon.origin.refusals import Refusal, changed, past_the_end
from cacheproxy._protocol.errors import CacheProxyError, IntegrityError, OriginUnavailableError
from cacheproxy._protocol.urls import ObjectUrl, shown

_CONTENT_RANGE = re.compile(r"bytes[ =]([0-9]{1,20})-([0-9]{1,20})/(?:([0-9]{1,20})|\*)")


# Takes the answer, the object, its size, and whether the answer holds all of it.
InfoParser = Callable[[Response, ObjectUrl, int, bool], ObjectInfo]


async def open_download(
    origin: Origin,
    response: Response,
    parse_info: InfoParser,
    url: ObjectUrl,
    start: int,
    end: int | None,
    version: str | None,
) -> Download:
    """Check a successful answer against its request, and close it if it fails."""
    try:
        sent_start, sent_end, size = _extent_of(response, url)
        if size is None:
            size = await _size_by_stat(origin, url, parse_info(response, url, 0, False).version)
        info = parse_info(response, url, size, sent_start == 0 and sent_end in (None, size))
        if version is not None and version != info.version:
            raise changed(url)
        if start >= size and (start or end is not None):
            raise past_the_end(url, start, size)
        if sent_start > start:
            raise _garbled(url, f"bytes from {sent_start}, when asked for those from {start}")
    except BaseException:
        response.close()
        raise
    end = size if end is None else min(end, size)
    return _Body(response, url, info, start - sent_start, end - start, end < size)


def _extent_of(response: Response, url: ObjectUrl) -> tuple[int, int | None, int | None]:
    """The start and end of an answer's bytes, and the object's size. None if it does not say."""
    length = response.content_length
    text = response.headers.get("Content-Range")
    if text is None and response.status == 200:
        return 0, length, length
    if match := _CONTENT_RANGE.fullmatch(text or ""):
        start, end, size = int(match[1]), int(match[2]) + 1, int(match[3]) if match[3] else None
        if start <= end and length in (None, end - start) and (size is None or end <= size):
            return start, end, size
    raise _garbled(url, "a Content-Range that does not describe its body")


async def _size_by_stat(origin: Origin, url: ObjectUrl, version: str) -> int:
    """For an answer that has no length: without one, a cut body could pass for a whole one."""
    info = await origin.stat(url)
    if info.version != version:
        raise changed(url)
    return info.size


async def range_failure(
    origin: Origin, refusal: Refusal, url: ObjectUrl, start: int, version: str | None
) -> CacheProxyError:
    """A 416 may be about a shorter version, if the server ignores conditions."""
    size = refusal.object_size
    if version is not None and refusal.version not in ("", version):
        return changed(url)
    if version is not None and not refusal.version:
        size = await _size_by_stat(origin, url, version)
    elif size is None and start == 0:
        size = 0
    return past_the_end(url, start, size)


@dataclass(slots=True)
class _Body:
    _response: Response
    _url: ObjectUrl
    info: ObjectInfo
    _to_skip: int
    _remaining: int
    _may_have_more: bool

    @property
    def is_at_hand(self) -> bool:
        return self._response.is_at_hand

    async def read(self) -> bytes:
        while self._remaining > 0:
            try:
                piece = await self._response.read()
            except OSError:
                piece = b""
            if not piece:
                raise OriginUnavailableError(
                    f"the origin broke off {shown(str(self._url))} with {self._remaining} bytes "
                    "to go: try again"
                )
            if self._to_skip:
                piece, self._to_skip = piece[self._to_skip :], max(0, self._to_skip - len(piece))
            if len(piece) > self._remaining:
                if not self._may_have_more:
                    raise _garbled(self._url, "more bytes than the object has")
                piece = piece[: self._remaining]
            if piece:
                self._remaining -= len(piece)
                return piece
        return b""

    def close(self) -> None:
        self._response.close()


def _garbled(url: ObjectUrl, what: str) -> IntegrityError:
    return IntegrityError(
        f"for {shown(str(url))} the origin sent {what}: check the endpoint and any proxy"
    )
