"""One reader's own stream of a block, for when neither the disk nor the memory can hold it."""

from typing import Self

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_length
from cacheproxy._daemon.fill.fetcher import Fetcher
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError


class Passthrough:
    def __init__(
        self,
        fills: Fetcher,
        url: AllowedUrl,
        cached: CachedObject,
        transfer: Transfer,
        stretch: range,
        first_wanted: int,
    ) -> None:
        self._fills = fills
        self._url = url
        self._cached = cached
        self._transfer = transfer
        self._left = len(stretch)
        self._to_skip = first_wanted - stretch.start
        self._index = stretch.start // BLOCK_BYTES
        is_whole_block = len(stretch) == block_length(cached.size, self._index)
        self._digest = fills.verifier.digest_for(transfer.info) if is_whole_block else None

    @classmethod
    async def open(
        cls, fills: Fetcher, url: AllowedUrl, cached: CachedObject, wanted: range, *, verified: bool
    ) -> Self:
        """``wanted`` lies within one block. To be verified, the block is read from its start."""
        start = wanted.start - wanted.start % BLOCK_BYTES if verified else wanted.start
        try:
            transfer = await fills.open_transfer(url, cached, start, wanted.stop)
        except CacheProxyError as error:
            raise fills.note_failure(url, cached, error) from None
        return cls(fills, url, cached, transfer, range(start, wanted.stop), wanted.start)

    async def read(self, most: int) -> bytes:
        try:
            while self._to_skip:
                self._to_skip -= len(await self._take(self._to_skip))
            return await self._take(most)
        except CacheProxyError as error:
            raise self._fills.note_failure(self._url, self._cached, error) from None

    def close(self) -> None:
        self._transfer.close()

    async def _take(self, most: int) -> bytes:
        piece = await self._transfer.read(min(most, self._left))
        self._left -= len(piece)
        if self._digest is not None:
            self._digest.update(piece)
            if not self._left:
                await self._fills.verifier.accept(
                    self._url, self._cached, self._transfer.info, self._index, self._digest, None
                )
        return piece
