"""The body of a request to an origin: bytes, or a stream that is never held whole."""

from collections.abc import AsyncIterable, AsyncIterator

from cacheproxy._protocol.errors import InvalidRequestError, OriginUnavailableError


class BodyStream:
    """It can be sent once. The origin gets the last byte only after the source has ended well.

    So a source that raises at its very end, as on a wrong checksum, still stores nothing.
    """

    def __init__(self, chunks: AsyncIterable[bytes], size: int | None) -> None:
        self.size = size
        # What the source raised. aiohttp would report it as a failure of the network.
        self.failure: Exception | None = None
        self.is_unread = True
        self._chunks = chunks

    def take(self) -> AsyncIterator[bytes]:
        """It stays unread, and may be taken again, until its first piece is asked for."""
        if not self.is_unread:
            raise OriginUnavailableError(
                "the origin asked for this upload again, in another region or with new "
                "credentials, and the daemon keeps no copy: send it again"
            )
        return self._checked()

    async def _checked(self) -> AsyncIterator[bytes]:
        self.is_unread = False
        received, last = 0, b""
        try:
            async for chunk in self._chunks:
                received += len(chunk)
                if self.size is None or received < self.size:
                    yield chunk
                elif received > self.size:
                    break
                elif chunk:
                    last = chunk
            if self.size is not None and received != self.size:
                raise InvalidRequestError(
                    f"the body is {'longer' if received > self.size else 'shorter'} than the "
                    f"{self.size:,} bytes that it was said to have: send it again"
                )
        except Exception as error:
            self.failure = error
            raise
        yield last


RequestBody = bytes | BodyStream
