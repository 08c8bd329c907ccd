"""Holds a large object against the origin's checksum of the whole.

It arrives block by block in any order, so its CRC is put together from theirs. The block that
completes the set is not finished until the whole has passed, and so neither is any read of it.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import (
    Block,
    CachedObject,
    Evidence,
    StoredFile,
    block_count,
    block_length,
)
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.fill.checksums import CRC_NAMES, Checksum, Digest, combined, mismatch
from cacheproxy._daemon.fill.pipeline import with_checksums
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.store.files import DamagedBlockError
from cacheproxy._protocol.errors import IntegrityError

# Where a block is. One that was streamed to its reader, or has been evicted, is nowhere.
Held = StoredFile | bytes | bytearray | None


@dataclass(eq=False)
class Verifier:
    _cache: CacheIndex
    _revalidator: Revalidator
    _origins: Origins
    # Gives a block that has arrived, whether it is committed yet or not.
    _held: Callable[[CachedObject, int], Held]

    def __post_init__(self) -> None:
        self._judging: WeakValueDictionary[CachedObject, asyncio.Lock] = WeakValueDictionary()

    async def accept(
        self, url: AllowedUrl, cached: CachedObject, index: int, crcs: dict[str, int]
    ) -> bool:
        """Whether the block may be cached. An object never becomes whole without a verdict.

        Raises ``IntegrityError`` if the block, or with it the whole object, proves wrong.
        """
        evidence = cached.evidence or Evidence(
            {stored.index: {} for stored in cached.whole_blocks()}
        )
        cached.evidence = evidence
        try:
            async with self._judging.setdefault(cached, asyncio.Lock()):
                refuse_if_failed(cached)
                known = evidence.crcs.setdefault(index, {})
                if any(known.setdefault(name, crc) != crc for name, crc in crcs.items()):
                    raise mismatch(cached.url, "those that it sent before")
                if not evidence.passed and len(evidence.crcs) == block_count(cached.size):
                    evidence.passed = await self._judge(url, cached, evidence)
                    return evidence.passed or len(evidence.crcs) < block_count(cached.size)
        except IntegrityError:
            evidence.failed = True
            self._cache.drop(cached)
            raise
        return True

    async def _judge(self, url: AllowedUrl, cached: CachedObject, evidence: Evidence) -> bool:
        """False if it cannot be told, since a block's CRC is unknown and it cannot be read."""
        info = await with_checksums(self._origins.client(url), url, cached.info)
        checksum = Checksum.of(self._revalidator.enrich(cached, info))
        if checksum is None:
            return True
        name, indexes = checksum.algorithm, range(block_count(cached.size))
        whole = Digest([name])
        for index in indexes:
            if name in evidence.crcs[index]:
                continue
            body = await self._bytes_of(self._held(cached, index))
            # A join may have moved it meanwhile.
            if (body := body or await self._bytes_of(self._held(cached, index))) is None:
                if self._held(cached, index) is None:
                    del evidence.crcs[index]  # Its next fetch brings the verdict.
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

    async def _bytes_of(self, held: Held) -> bytes | bytearray | None:
        if not isinstance(held, StoredFile):
            return held
        try:
            return await self._cache.volume.read(held)
        except (OSError, DamagedBlockError) as error:
            if isinstance(held, Block):
                self._cache.note_unreadable(held, error)
            return None


def refuse_if_failed(cached: CachedObject) -> None:
    if cached.evidence is not None and cached.evidence.failed:
        raise mismatch(cached.url, "its checksum")
