"""Request bodies: refused before they are sent if too long, and bounded in sum."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from aiohttp import HttpVersion11, hdrs, web
from aiohttp.http import HttpProcessingError

from cacheproxy._daemon.server.listener import connection_of
from cacheproxy._daemon.server.statuses import SilentBodyError
from cacheproxy._protocol.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    LimitExceededError,
)
from cacheproxy._protocol.limits import MAX_BATCH_REQUEST_BYTES, MAX_MANIFEST_REQUEST_BYTES
from cacheproxy._protocol.urls import shown

# The longest manifest never keeps a batch waiting.
HELD_BYTES = MAX_MANIFEST_REQUEST_BYTES + 2 * MAX_BATCH_REQUEST_BYTES
# A body this small takes no more than the connection's own buffer, so it never waits for room.
_UNCOUNTED_BYTES = 256 * 2**10
_ROOM_WAIT_S = 20.0
_SILENCE_S = 15.0
# What is parsed between two turns of the event loop.
_SLICE_BYTES = 16 * 2**10
_UPLOAD_PIECE_BYTES = 256 * 2**10
# An upload's source may be slow, such as a model that is being serialised.
_UPLOAD_SILENCE_S = 60.0


@dataclass(slots=True, eq=False)
class Claim:
    """One body's part of the budget."""

    most_bytes: int
    held_bytes: int = 0

    @property
    def missing_bytes(self) -> int:
        return self.most_bytes - self.held_bytes


class BodyBudget:
    """The bytes of request bodies that the daemon holds at once, charged as they arrive.

    Two bodies that each held half of it could wait for ever. So, as in the banker's algorithm, one
    grows only if there is still an order in which all can reach their greatest length.
    """

    def __init__(self, limit_bytes: int = HELD_BYTES) -> None:
        self.free_bytes = limit_bytes
        self._holders: set[Claim] = set()
        self._released = asyncio.Event()

    @contextmanager
    def claim(self, most_bytes: int) -> Iterator[Claim]:
        claim = Claim(most_bytes)
        try:
            yield claim
        finally:
            if claim.held_bytes:
                self._holders.remove(claim)
                self.free_bytes += claim.held_bytes
                self._released.set()

    async def grow(self, claim: Claim, size: int) -> None:
        """Wait until ``claim`` holds ``size`` bytes in all."""
        try:
            async with asyncio.timeout(_ROOM_WAIT_S):
                while not self._all_can_finish(claim, size):
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            raise DaemonUnavailableError(
                "the daemon is busy with other large requests: try again, or send smaller parts"
            ) from None
        if size:
            self._holders.add(claim)
            self.free_bytes -= size - claim.held_bytes
            claim.held_bytes = size

    def _all_can_finish(self, claim: Claim, size: int) -> bool:
        if claim.missing_bytes <= self.free_bytes:
            return True  # It can finish first.
        free_bytes = self.free_bytes - (size - claim.held_bytes)
        claims = [Claim(claim.most_bytes, size), *self._holders - {claim}]
        for each in sorted(claims, key=lambda each: each.missing_bytes):
            if each.missing_bytes > free_bytes:
                return False
            free_bytes += each.held_bytes
        return True


class Body(ExitStack):
    """A request's body in short slices. It counts against the budget until the context ends."""

    def __init__(
        self, request: web.BaseRequest, budget: BodyBudget, limit_bytes: int, cure: str
    ) -> None:
        super().__init__()
        self._request = request
        self._budget = budget
        self._limit_bytes = limit_bytes
        self._cure = cure

    async def read(self) -> bytes:
        """All of it, for a caller that decodes it at once."""
        with self:
            return b"".join([data async for data in self])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        request = self._request
        encoding = request.headers.get(hdrs.CONTENT_ENCODING, "identity")
        if encoding.lower() != "identity":
            raise InvalidRequestError(f"the body is in {shown(encoding)}: send it uncompressed")
        self._check_length(request.content_length or 0)
        invite_body(request)
        received, claim = 0, None
        while data := await _read(request, _SLICE_BYTES, _SILENCE_S):
            received += len(data)
            self._check_length(received)
            if received > _UNCOUNTED_BYTES:
                most_bytes = request.content_length or self._limit_bytes
                claim = claim or self.enter_context(self._budget.claim(most_bytes))
                await self._budget.grow(claim, received)
            yield data
            if request.content.at_eof():
                return
            await asyncio.sleep(0)

    def _check_length(self, size: int) -> None:
        if size > self._limit_bytes:
            raise LimitExceededError(
                f"the body is longer than the limit of {self._limit_bytes:,} bytes: {self._cure}"
            )


async def stream_body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    """An upload's body as it was sent, a piece at a time. One that ends short raises."""
    invite_body(request)
    while data := await _read(request, _UPLOAD_PIECE_BYTES, _UPLOAD_SILENCE_S):
        yield data


async def _read(request: web.BaseRequest, most_bytes: int, silence_s: float) -> bytes:
    content = request.content
    try:
        if data := content.read_nowait(most_bytes):
            return data
        with connection_of(request).stalled():
            async with asyncio.timeout(silence_s):
                return await content.read(most_bytes)
    except TimeoutError:
        raise SilentBodyError(
            f"no more of the body came for {silence_s:g} s: check its Content-Length"
        ) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequestError("the body's chunks are malformed: send it again") from None
    except ConnectionError:
        raise InvalidRequestError("the connection closed within the body: send it again") from None


def invite_body(request: web.BaseRequest) -> None:
    """Answer ``Expect: 100-continue``. Call it once nothing in the headers is left to refuse."""
    expects = request.headers.get(hdrs.EXPECT, "").lower() == "100-continue"
    wire = connection_of(request).wire
    if expects and request.version >= HttpVersion11 and not wire.is_closing():
        wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
