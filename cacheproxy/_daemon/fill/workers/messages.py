"""What the daemon tells a worker: settings, also at a reload, and orders. And what it hears."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

from msgspec import Struct, msgpack

from cacheproxy._daemon.blocks import block_span
from cacheproxy._daemon.cache.names import Packed
from cacheproxy._daemon.counters import OriginCounters
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.settings import ServiceSettings

T = TypeVar("T")

# A worker with orders reports at least this often, so silence means that it hangs.
HEARTBEAT_S = 0.5
# The daemon starts again on what is declined, so a worker gives up early.
WORKERS_SHARE_OF_DEADLINE = 0.25
_LENGTH_BYTES = 4


class FillOrder(Struct, array_like=True, gc=False):
    url: str
    # The most that the file may hold. The daemon keeps so much room and memory for it.
    room_bytes: int
    start: int = 0
    # None asks for the first block of whichever version is current.
    known: ObjectInfo | None = None
    # Of the endpoint, for ``Outcome.packed``.
    tag: str = ""
    # Its owner is to be asked, for a version that it has checked since then.
    peer_since: float | None = None
    file_id: int = 0
    # None if no disk can take the file, and the daemon is to have the bytes.
    disk: int | None = None

    def span(self, size: int) -> range:
        is_first = self.known is None
        return block_span(size, 0) if is_first else range(self.start, self.start + self.room_bytes)


class Outcome(Struct, array_like=True, gc=False):
    file_id: int
    # None if the order is declined.
    info: ObjectInfo | None = None
    crcs: dict[str, int] = {}
    latency_s: float = 0.0
    # Of the file.
    crc32: int = 0
    # The block, if it could not be written.
    body: bytes | None = None
    packed: Packed | None = None
    # Of a peer's check.
    checked_at: float | None = None


class Report(Struct, array_like=True):
    outcomes: list[Outcome]
    # By store, since the last report.
    counters: dict[str, OriginCounters]


def send(writer: asyncio.StreamWriter, message: ServiceSettings | list[FillOrder] | Report) -> None:
    if not writer.is_closing():
        packed = msgpack.encode(message, enc_hook=bytes)
        writer.writelines([len(packed).to_bytes(_LENGTH_BYTES), packed])


async def receive(reader: asyncio.StreamReader, kind: type[T] | UnionType) -> AsyncIterator[T]:
    """Messages until the other side has gone."""
    decode = msgpack.Decoder(kind, dec_hook=_decode_path).decode
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield decode(await reader.readexactly(length))


def _decode_path(kind: type, value: Any) -> Path:
    return Path(value.decode(errors="surrogateescape"))
