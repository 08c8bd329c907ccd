"""A worker. Its standard input is a socket to the daemon, and it ends when that closes."""

import asyncio
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import uvloop
from msgspec.structs import replace

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.collector import calm_the_collector
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.checksums import Checksum, Digest
from cacheproxy._daemon.fill.memory import MemoryBudget, Urgency
from cacheproxy._daemon.fill.workers import messages
from cacheproxy._daemon.fill.workers.messages import Instruction, Order, Outcome, Report
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.store.files import BlockFiles, StoredFile
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import parse_url

# The daemon starts again on what is declined, so a worker gives up early.
_SHARE_OF_DEADLINE = 0.25
_WRITE_PATIENCE_S = 1.0
_MEMORY_PATIENCE_S = 2.0
_GATHER_S = 0.005


class Worker:
    def __init__(self, settings: ServiceSettings, daemon: asyncio.StreamWriter) -> None:
        settings = replace(settings, read_deadline_s=_SHARE_OF_DEADLINE * settings.read_deadline_s)
        folder = Folder(settings.cache_dir, group_access=settings.group_access)
        self.tasks = Tasks()
        self._daemon = daemon
        self._counters = Counters()
        self._origins = Origins(settings, self._counters, self.tasks)
        # For objects that outgrow their order's room, until the daemon has them.
        self._memory = MemoryBudget(settings.fill_memory_bytes)
        self._unsent_bytes = 0
        self._files = BlockFiles(folder.blocks, folder.folder_mode, folder.file_mode)
        self._writer = ThreadPoolExecutor(1)
        self._outcomes: list[Outcome] = []
        self._has_outcomes = asyncio.Event()

    async def report(self) -> None:
        while True:
            counters = self._counters.origins
            messages.send(self._daemon, Report(self._outcomes, counters))
            self._outcomes, sent_bytes, self._unsent_bytes = [], self._unsent_bytes, 0
            for origin in counters.values():
                origin.restart()
            self._has_outcomes.clear()
            with suppress(ConnectionError):
                await self._daemon.drain()
            self._memory.give_back(sent_bytes)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_outcomes.wait(), messages.HEARTBEAT_S)
            await asyncio.sleep(_GATHER_S)

    async def carry_out(self, order: Order) -> None:
        outcome = Outcome(order.file_id)
        try:
            outcome = await self._fetch(order)
        except CacheProxyError:
            pass
        finally:
            self._outcomes.append(outcome)
            self._has_outcomes.set()

    async def _fetch(self, order: Order) -> Outcome:
        asked_at = time.monotonic()
        url = AllowedUrl(parse_url(order.url))
        with closing(await Transfer.begin(self._origins.client(url), url)) as transfer:
            info, latency_s = transfer.info, time.monotonic() - asked_at
            if info.size > BLOCK_BYTES:
                return Outcome(order.file_id)
            if info.size > order.room_bytes:
                body = await self._outgrown_body(order, transfer)
                return Outcome(order.file_id, None if body is None else info, latency_s, body)
            body = await _verified_body(order.url, transfer)
            is_written = await self._write(order, body)
        return Outcome(order.file_id, info, latency_s, None if is_written else body)

    async def _outgrown_body(self, order: Order, transfer: Transfer) -> bytes | None:
        size, give_up_at = transfer.info.size, time.monotonic() + _MEMORY_PATIENCE_S
        if not await self._memory.take(size, Urgency, lambda: time.monotonic() > give_up_at):
            return None
        try:
            body = await _verified_body(order.url, transfer)
        except BaseException:
            self._memory.give_back(size)
            raise
        self._unsent_bytes += size
        return body

    async def _write(self, order: Order, body: bytes) -> bool:
        file = StoredFile(order.file_id, order.url, len(body))
        try:
            async with asyncio.timeout(_WRITE_PATIENCE_S):
                await asyncio.wrap_future(self._writer.submit(self._files.write, file, body))
        except OSError:
            # A slow write may yet land.
            self._writer.submit(self._files.delete, file.file_id)
            return False
        return True


async def _verified_body(url: str, transfer: Transfer) -> bytes:
    pieces, left = [], transfer.info.size
    while left:
        pieces.append(await transfer.read(left))
        left -= len(pieces[-1])
    body = b"".join(pieces)
    if (checksum := Checksum.of(transfer.info)) is not None:
        digest = Digest([checksum.algorithm])
        digest.update(body)
        checksum.check(url, digest.value(checksum.algorithm) or b"")
    return body


async def _serve() -> None:
    reader, writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=0))
    async for instruction in messages.receive(reader, Instruction):
        if instruction.settings is not None:
            worker = Worker(instruction.settings, writer)
            worker.tasks.spawn(worker.report())
            calm_the_collector()
        for order in instruction.orders:
            worker.tasks.spawn(worker.carry_out(order))
    # At once: the next daemon on this folder must find no file still coming.
    os._exit(0)


if __name__ == "__main__":
    # A terminal's signals are for the daemon, which drains first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    uvloop.run(_serve())
