"""A worker. Its standard input is a socket to the daemon, and it ends when that closes."""

import asyncio
import os
import signal
import socket
import time
from contextlib import closing, suppress
from typing import cast

import uvloop
from msgspec.structs import replace

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.cache.names import pack
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.memory import MemoryBudget, Urgency
from cacheproxy._daemon.fill.pipeline import open_block, run_fill
from cacheproxy._daemon.fill.workers import messages
from cacheproxy._daemon.fill.workers.messages import FillOrder, Outcome, Report
from cacheproxy._daemon.fill.workers.writer import Writer
from cacheproxy._daemon.heap import calm_the_collector, keep_heap_trimmed
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._daemon.tasks import Tasks, ends_within
from cacheproxy._protocol.urls import parse_url

_MEMORY_PATIENCE_S = 2.0
_GATHER_S = 0.005


class Worker:
    def __init__(self, settings: ServiceSettings, daemon: asyncio.StreamWriter) -> None:
        settings = _impatient(settings)
        folders = [Folder(it, group_access=settings.group_access) for it in settings.cache_dirs]
        self.tasks = Tasks()
        self._daemon = daemon
        self._counters = Counters()
        self._origins = Origins(settings, self._counters, self.tasks)
        # For bytes beyond their order's room, until the daemon has them.
        self._memory = MemoryBudget(settings.fill_memory_bytes)
        self._unsent_bytes = 0
        # They make no folder that has gone: only the daemon knows whether its disk is there.
        files = [BlockFiles(it.blocks, it.folder_mode, it.file_mode) for it in folders]
        self._writers = [Writer(it, self._note_outcomes) for it in files]
        for writer in self._writers:
            self.tasks.keep_running(writer.run)
        self._outcomes: list[Outcome] = []
        self._has_outcomes = asyncio.Event()

    def obey(self, message: ServiceSettings | list[FillOrder]) -> None:
        if isinstance(message, ServiceSettings):
            self._origins.settings.update(_impatient(message))
            self._origins.reconfigure()
        else:
            for order in message:
                self.tasks.spawn(self.carry_out(order))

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
            await ends_within(messages.HEARTBEAT_S, self._has_outcomes.wait())
            await asyncio.sleep(_GATHER_S)

    async def carry_out(self, order: FillOrder) -> None:
        """An order that fails is declined."""
        outcome = Outcome(order.file_id)
        try:
            outcome = await self._fetch(order)
        finally:
            body = outcome.body
            if body is not None and order.disk is not None and len(body) <= order.room_bytes:
                self._writers[order.disk].add(order, outcome)
            else:
                self._note_outcomes([outcome])

    def _note_outcomes(self, outcomes: list[Outcome]) -> None:
        self._outcomes += outcomes
        self._has_outcomes.set()

    async def _fetch(self, order: FillOrder) -> Outcome:
        url, asked_at = AllowedUrl(parse_url(order.url)), time.monotonic()
        client, known = self._origins.client(url), order.known
        if known is None:
            opening = Transfer.begin(client, url)
        else:
            opening = open_block(client, url, known, order.span(known.size))
        with closing(await opening) as transfer:
            latency_s, known = time.monotonic() - asked_at, known or transfer.info
            excess_bytes = max(0, len(span := order.span(known.size)) - order.room_bytes)
            if excess_bytes and not await self._take_memory(excess_bytes):
                return Outcome(order.file_id)
            try:
                result = await run_fill(transfer, known, span, None)
            finally:
                self._unsent_bytes += excess_bytes
        info, body = result.info, cast(bytes, result.body)
        packed = pack(order.tag, order.url, info) if order.tag and len(body) == info.size else None
        return Outcome(order.file_id, info, result.crcs, latency_s, body=body, packed=packed)

    async def _take_memory(self, size: int) -> bool:
        give_up_at = time.monotonic() + _MEMORY_PATIENCE_S
        return await self._memory.take(size, Urgency, lambda: time.monotonic() > give_up_at)


def _impatient(settings: ServiceSettings) -> ServiceSettings:
    deadline_s = messages.WORKERS_SHARE_OF_DEADLINE * settings.read_deadline_s
    return replace(settings, read_deadline_s=deadline_s)


async def _serve() -> None:
    reader, writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=0))
    async for settings in messages.receive(reader, ServiceSettings):
        worker = Worker(settings, writer)
        worker.tasks.spawn(worker.report())
        worker.tasks.spawn(keep_heap_trimmed())
        calm_the_collector()
        message: ServiceSettings | list[FillOrder]
        async for message in messages.receive(reader, ServiceSettings | list[FillOrder]):
            worker.obey(message)
    # At once: the next daemon on this folder must find no file still coming.
    os._exit(0)


if __name__ == "__main__":
    # A terminal's signals are for the daemon, which drains or reloads.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    uvloop.run(_serve())
