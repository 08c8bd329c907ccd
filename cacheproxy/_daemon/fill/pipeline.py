"""The one way that a block is fetched and checksummed, in the daemon or in a worker.

It knows nothing of the index. Its caller writes the block, since the daemon serves the bytes
before it finds room for them, and checks a large object as a whole.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing

from msgspec import Struct

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.cache.names import Packed
from cacheproxy._daemon.fill.checksums import CRC_NAMES, Checksum, Digest
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.client import Failures, OriginClient
from cacheproxy._daemon.origin.refusals import changed
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import IntegrityError

_CORRUPT_RETRIES = 2

# Told the block's memory, and how much of it may be served. That is never all of it.
OnBytes = Callable[[bytearray, int], None]


class FillResult(Struct, gc=False):
    # The most that the answers showed of the version.
    info: ObjectInfo
    # Of the block, by algorithm.
    crcs: dict[str, int]
    body: bytes | bytearray
    # What a worker has written. It then sends no body.
    file: StoredFile | None = None
    # From a worker: ``info`` as the index keeps it, if the file is all of the object.
    packed: Packed | None = None
    # If an order was answered by a peer: when that had checked the version.
    checked_at: float | None = None


async def open_block(
    client: OriginClient,
    url: AllowedUrl,
    known: ObjectInfo,
    span: range,
    after: Failures | None = None,
) -> Transfer:
    return await Transfer.begin(client, url, span.start, span.stop, known, after)


async def run_fill(
    transfer: Transfer, known: ObjectInfo, span: range, on_bytes: OnBytes | None, retries: int = 0
) -> FillResult:
    """Take a block from ``transfer``, which stands at its start and stays open."""
    try:
        return await _receive(transfer, known, span, on_bytes)
    except IntegrityError:
        # Nothing of a small object is served before it is verified, so it can start again.
        if known.size > BLOCK_BYTES or retries == _CORRUPT_RETRIES:
            raise
    transfer.client.counters.retries += 1
    with closing(await open_block(transfer.client, transfer.url, known, span)) as again:
        return await run_fill(again, known, span, on_bytes, retries + 1)


def digest_for(info: ObjectInfo) -> Digest:
    """What to compute over a block as it arrives."""
    checksum = Checksum.of(info)
    if checksum is None:
        # The answer to a range names no checksum, so which one is needed shows only later.
        return Digest(() if info.complete else CRC_NAMES)
    is_of_use = info.size <= BLOCK_BYTES or checksum.algorithm in CRC_NAMES
    return Digest([checksum.algorithm] if is_of_use else ())


def is_sound(url: str, info: ObjectInfo, body: bytes) -> bool:
    """Of a small object that has come whole, in an answer with all its checksums."""
    if (checksum := Checksum.of(info)) is None:
        return True
    digest = Digest([checksum.algorithm])
    digest.update(body)
    try:
        checksum.check(url, digest.value(checksum.algorithm) or b"")
    except IntegrityError:
        return False
    return True


def fullest(answer: ObjectInfo, known: ObjectInfo) -> ObjectInfo:
    return answer if answer.checksums or answer.complete else known


async def with_checksums(client: OriginClient, url: AllowedUrl, info: ObjectInfo) -> ObjectInfo:
    """The same version with its checksums, if it has any."""
    if info.checksums or info.complete:
        return info
    stated = await client.stat(url)
    if stated.version != info.version:
        raise changed(url)
    return stated


async def verify_small(
    transfer: Transfer, info: ObjectInfo, digest: Digest, body: bytes | bytearray | None
) -> ObjectInfo:
    """Hold an object of one block against the origin's checksum."""
    info = await with_checksums(transfer.client, transfer.url, info)
    if (checksum := Checksum.of(info)) is not None:
        if digest.value(checksum.algorithm) is None and body is not None:
            digest = Digest([checksum.algorithm])
            await asyncio.to_thread(digest.update, body)
        if (value := digest.value(checksum.algorithm)) is not None:
            checksum.check(str(transfer.url), value)
    return info


async def _receive(
    transfer: Transfer, known: ObjectInfo, span: range, on_bytes: OnBytes | None
) -> FillResult:
    info, length = fullest(transfer.info, known), len(span)
    digest = digest_for(info)
    # A small object most often arrives in one piece, which then needs no copy.
    body: bytes | bytearray = await transfer.read(length) if length else b""
    digest.update(body)
    if (filled := len(body)) < length:
        first, body = body, bytearray(length)
        # A bytearray would copy each piece twice.
        room = memoryview(body)
        room[:filled] = first
        while filled < length:
            if on_bytes is not None:
                on_bytes(body, filled if info.size > BLOCK_BYTES else 0)
            piece = await transfer.read(length - filled)
            digest.update(piece)
            room[filled : filled + len(piece)] = piece
            filled += len(piece)
    if info.size <= BLOCK_BYTES:
        info = await verify_small(transfer, info, digest, body)
    return FillResult(info, digest.crcs, body)
