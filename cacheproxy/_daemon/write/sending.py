"""One request that writes: counted, and timed by its progress. It is never repeated here.

The daemon keeps no copy of a long body, and a write may not be safe to repeat. Every client has
retries of its own.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import TypeVar

from cacheproxy._daemon.counters import OriginCounters
from cacheproxy._daemon.origin.streams import BodyStream, RequestBody
from cacheproxy._protocol.errors import CacheProxyError, OriginTimeoutError
from cacheproxy._protocol.urls import ObjectUrl, shown

T = TypeVar("T")

# A body this short is read first, so an origin can send it again with new credentials.
_HELD_BODY_BYTES = 256 * 2**10


class Sending:
    def __init__(self, url: ObjectUrl, counters: OriginCounters, patience_s: float) -> None:
        self._url = url
        self._counters = counters
        self._patience_s = patience_s
        self._deadline: asyncio.Timeout | None = None

    async def body(self, chunks: AsyncIterable[bytes], size: int | None) -> RequestBody:
        stream = BodyStream(self._timed(chunks), size)
        if size is None or size > _HELD_BODY_BYTES:
            return stream
        return b"".join([chunk async for chunk in stream.take()])

    async def run(self, call: Callable[[], Awaitable[T]]) -> T:
        counters = self._counters
        counters.requests["write"] += 1
        counters.in_flight += 1
        try:
            async with asyncio.timeout(self._patience_s) as self._deadline:
                return await call()
        except CacheProxyError as error:
            counters.errors[error.code] += 1
            raise
        except TimeoutError:
            counters.errors[OriginTimeoutError.code] += 1
            raise OriginTimeoutError(
                f"the origin made no progress on the write to {shown(str(self._url))} for "
                f"{self._patience_s:g} s, and may or may not have it: write it again"
            ) from None
        finally:
            self._deadline = None
            counters.in_flight -= 1

    async def _timed(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """The time that the client takes is not held against the origin."""
        self._allow(None)
        async for chunk in chunks:
            self._allow(self._patience_s)
            yield chunk
            self._allow(None)
        self._allow(self._patience_s)

    def _allow(self, seconds: float | None) -> None:
        if self._deadline is not None and not self._deadline.expired():
            now = asyncio.get_running_loop().time()
            self._deadline.reschedule(None if seconds is None else now + seconds)
