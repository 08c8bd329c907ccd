"""Holds fetched bytes against the origin's checksum of the whole object.

A large object arrives block by block in any order, so its CRC is put together from theirs. The
block that completes the set is not finished until the whole has passed, and so neither is any
read of the whole.
"""

import asyncio

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_count, block_length
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.fill.checksums import CRC_NAMES, Checksum, Digest, combined, mismatch
from cacheproxy._daemon.fill.versions import Versions
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.refusals import changed
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import IntegrityError


class Evidence:
    """What is known of a large object's blocks."""

    def __init__(self, cached: CachedObject) -> None:
        # The CRCs of each block seen. One that was on the disk already has none.
        self.crcs: dict[int, dict[str, int]] = {block.index: {} for block in cached.blocks()}
        self.passed = False
        self.failed = False
        self.judging = asyncio.Lock()


class Verifier:
    def __init__(self, cache: CacheIndex, versions: Versions, origins: Origins) -> None:
        self._cache = cache
        self._versions = versions
        self._origins = origins

    def digest_for(self, info: ObjectInfo) -> Digest:
        """What to compute over a block as it arrives."""
        checksum = Checksum.of(info)
        if checksum is None:
            # The answer to a range names no checksum, so which one is needed shows only later.
            return Digest(() if info.complete else CRC_NAMES)
        is_of_use = info.size <= BLOCK_BYTES or checksum.algorithm in CRC_NAMES
        return Digest([checksum.algorithm] if is_of_use else ())

    async def accept(
        self,
        url: AllowedUrl,
        cached: CachedObject,
        info: ObjectInfo,
        index: int,
        digest: Digest,
        body: bytes | bytearray | None,
    ) -> None:
        """Raise ``IntegrityError`` if the block, or with it the whole object, proves wrong."""
        if cached.size > BLOCK_BYTES:
            await self._accept_part(url, cached, index, digest, body)
        elif (checksum := await self._checksum(url, cached, info)) is not None:
            value = digest.value(checksum.algorithm)
            if value is None and body is not None:
                digest = Digest([checksum.algorithm])
                await asyncio.to_thread(digest.update, body)
                value = digest.value(checksum.algorithm)
            if value is not None:
                checksum.check(cached.url, value)

    async def _accept_part(
        self,
        url: AllowedUrl,
        cached: CachedObject,
        index: int,
        digest: Digest,
        body: bytes | bytearray | None,
    ) -> None:
        evidence: Evidence = cached.evidence or Evidence(cached)
        cached.evidence = evidence
        try:
            known = evidence.crcs.setdefault(index, {})
            if any(known.setdefault(name, crc) != crc for name, crc in digest.crcs.items()):
                raise mismatch(cached.url, "those that it sent before")
            async with evidence.judging:
                refuse_if_failed(cached)
                if not evidence.passed and len(evidence.crcs) == block_count(cached.size):
                    evidence.passed = await self._judge(url, cached, evidence, index, body)
        except IntegrityError:
            evidence.failed = True
            self._cache.drop(cached)
            raise

    async def _judge(
        self,
        url: AllowedUrl,
        cached: CachedObject,
        evidence: Evidence,
        last_index: int,
        last_body: bytes | bytearray | None,
    ) -> bool:
        """False if it cannot be told, since a block's CRC is unknown and the block is gone."""
        checksum = await self._checksum(url, cached, cached.info)
        if checksum is None:
            return True
        name, indexes = checksum.algorithm, range(block_count(cached.size))
        whole = Digest([name])
        for index in indexes:
            if name in evidence.crcs[index]:
                continue
            body = last_body if index == last_index else await self._stored(cached, index)
            if body is None:
                del evidence.crcs[index]
                return False
            digest = Digest([name]) if name in CRC_NAMES else whole
            await asyncio.to_thread(digest.update, body)
            evidence.crcs[index] |= digest.crcs
        if name in CRC_NAMES:
            parts = [(evidence.crcs[i][name], block_length(cached.size, i)) for i in indexes]
            checksum.check(cached.url, combined(name, parts))
        else:
            checksum.check(cached.url, whole.value(name) or b"")
        return True

    async def _stored(self, cached: CachedObject, index: int) -> bytearray | None:
        block = cached.block(index)
        return None if block is None else await self._cache.read_block(block)

    async def _checksum(
        self, url: AllowedUrl, cached: CachedObject, info: ObjectInfo
    ) -> Checksum | None:
        if not info.checksums and not info.complete:
            version = info.version
            info = await self._origins.client(url).stat(url)
            if info.version != version:
                raise changed(url)
            self._versions.enrich(cached, info)
        return Checksum.of(info)


def refuse_if_failed(cached: CachedObject) -> None:
    if cached.evidence is not None and cached.evidence.failed:
        raise mismatch(cached.url, "its checksum")
