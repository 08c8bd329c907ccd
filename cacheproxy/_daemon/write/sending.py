"""One request that writes: counted, and timed by its progress. It is never repeated here.

The daemon keeps no copy of a long body, and a write may not be safe to repeat. Every client has
retries of its own.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from cacheproxy._daemon.access import Access
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.origin.streams import BodyStream, RequestBody
from cacheproxy._protocol.errors import CacheProxyError, OriginTimeoutError
from cacheproxy._protocol.urls import ObjectUrl, shown

T = TypeVar("T")

# A body this short is read first, so an origin can send it again with new credentials.
_HELD_BODY_BYTES = 256 * 2**10
# An origin takes minutes to copy or join a large object: this many times a read's deadline.
_SLOW_FACTOR = 20


@dataclass(eq=False)
class Sender:
    origins: Origins
    _access: Access
    _counters: Counters

    def check(self, url: ObjectUrl) -> None:
        """Refuse a write before its body is invited. Each step of a write checks again."""
        self._access.allow(url, "write")

    async def send(
        self, url: ObjectUrl, call: Callable[[], Awaitable[T]], *, slow: bool = False
    ) -> T:
        """Make one request with no body to stream. ``slow`` is for a copy or a join."""
        async with self._request(url, _SLOW_FACTOR if slow else 1):
            return await call()

    async def send_body(
        self,
        url: ObjectUrl,
        call: Callable[[RequestBody], Awaitable[T]],
        chunks: AsyncIterable[bytes],
        size: int | None,
    ) -> T:
        """Make one request with ``chunks`` as its body. If they raise, the origin keeps nothing."""
        if size is None or size > _HELD_BODY_BYTES:
            async with self._request(url, 1) as set_deadline:
                return await call(BodyStream(_timed(chunks, set_deadline), size))
        self.check(url)
        body = b"".join([chunk async for chunk in BodyStream(chunks, size).take()])
        return await self.send(url, partial(call, body))

    @asynccontextmanager
    async def _request(self, url: ObjectUrl, factor: int) -> AsyncIterator[Callable[[bool], None]]:
        def set_deadline(is_on: bool) -> None:
            # The body may still be read after the request has ended.
            if not has_ended and not deadline.expired():
                now = asyncio.get_running_loop().time()
                deadline.reschedule(now + patience_s if is_on else None)

        self.check(url)
        patience_s = self.origins.settings.read_deadline_s * factor
        counters, has_ended = self._counters.origins[url.store], False
        counters.requests["write"] += 1
        counters.in_flight += 1
        try:
            async with asyncio.timeout(patience_s) as deadline:
                yield set_deadline
        except CacheProxyError as error:
            counters.errors[error.code] += 1
            raise
        except TimeoutError:
            counters.errors[OriginTimeoutError.code] += 1
            raise OriginTimeoutError(
                f"the origin made no progress on the write to {shown(str(url))} for "
                f"{patience_s:g} s, and may or may not have it: write it again"
            ) from None
        finally:
            has_ended = True
            counters.in_flight -= 1


async def _timed(
    chunks: AsyncIterable[bytes], set_deadline: Callable[[bool], None]
) -> AsyncIterator[bytes]:
    """The time that the client takes is not held against the origin."""
    set_deadline(False)
    async for chunk in chunks:
        set_deadline(True)
        yield chunk
        set_deadline(False)
    set_deadline(True)
