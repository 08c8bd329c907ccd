"""One reader's own stream of a block, for when neither the disk nor the memory can hold it."""

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_length
from cacheproxy._daemon.fill.checksums import Digest
from cacheproxy._daemon.fill.fetcher import Fetcher
from cacheproxy._daemon.fill.pipeline import digest_for, fullest, verify_small
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError


class Passthrough:
    def __init__(
        self, fetcher: Fetcher, url: AllowedUrl, cached: CachedObject, wanted: range, verified: bool
    ) -> None:
        """``wanted`` lies within one block. To be verified, the block is read from its start."""
        self._fetcher = fetcher
        self._url = url
        self._cached = cached
        self._wanted = wanted
        self._index, offset = divmod(wanted.start, BLOCK_BYTES)
        self._position = wanted.start - offset if verified else wanted.start
        self._transfer: Transfer | None = None
        self._digest: Digest | None = None

    async def read(self, most: int) -> bytes:
        try:
            self._transfer = self._transfer or await self._open()
            while to_skip := max(0, self._wanted.start - self._position):
                await self._take(self._transfer, to_skip)
            return await self._take(self._transfer, most)
        except CacheProxyError as error:
            raise self._fetcher.note_failure(self._url, self._cached, error) from None

    def close(self) -> None:
        if self._transfer is not None:
            self._transfer.close()

    async def _open(self) -> Transfer:
        start, end, known = self._position, self._wanted.stop, self._cached.info
        client = self._fetcher.origins.client(self._url)
        transfer = await Transfer.begin(client, self._url, start, end, known)
        transfer.info = fullest(transfer.info, known)
        if end - start == block_length(known.size, self._index):
            self._digest = digest_for(transfer.info)
        return transfer

    async def _take(self, transfer: Transfer, most: int) -> bytes:
        piece = await transfer.read(min(most, self._wanted.stop - self._position))
        self._position += len(piece)
        if self._digest is not None:
            self._digest.update(piece)
            if self._position == self._wanted.stop:
                await self._verify(transfer, self._digest)
        return piece

    async def _verify(self, transfer: Transfer, digest: Digest) -> None:
        if self._cached.size <= BLOCK_BYTES:
            await verify_small(transfer, transfer.info, digest, None)
        else:
            await self._fetcher.verifier.accept(self._url, self._cached, self._index, digest.crcs)
