"""A worker. Its standard input is a socket to the daemon, and it ends when that closes."""

import asyncio
import os
import signal
import socket
from contextlib import suppress

import uvloop

from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.fill.workers import messages
from cacheproxy._daemon.fill.workers.executor import Executor
from cacheproxy._daemon.fill.workers.messages import FillOrder, Outcome, Report
from cacheproxy._daemon.heap import calm_the_collector, keep_heap_trimmed
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._daemon.tasks import Tasks, ends_within

_GATHER_S = 0.005


class Worker:
    def __init__(self, settings: ServiceSettings, daemon: asyncio.StreamWriter) -> None:
        folders = [Folder(it, group_access=settings.group_access) for it in settings.cache_dirs]
        self.tasks = Tasks()
        self._daemon = daemon
        self._counters = Counters()
        self._origins = Origins(settings, self._counters, self.tasks)
        self._memory = MemoryBudget(settings.fill_memory_bytes)
        # They make no folder that has gone: only the daemon knows whether its disk is there.
        files = [BlockFiles(it.blocks, it.folder_mode, it.file_mode) for it in folders]
        self._executor = Executor(
            self._origins, files, self._memory, self.tasks, self._note_outcomes
        )
        self._outcomes: list[Outcome] = []
        self._has_outcomes = asyncio.Event()

    def obey(self, message: ServiceSettings | list[FillOrder]) -> None:
        if isinstance(message, ServiceSettings):
            self._origins.settings.update(message)
            self._origins.reconfigure()
        else:
            self._executor.carry_out(message)

    async def report(self) -> None:
        while True:
            counters = self._counters.origins
            messages.send(self._daemon, Report(self._outcomes, counters))
            self._outcomes, sent_bytes = [], self._executor.take_excess_bytes()
            for origin in counters.values():
                origin.restart()
            self._has_outcomes.clear()
            with suppress(ConnectionError):
                await self._daemon.drain()
            self._memory.give_back(sent_bytes)
            await ends_within(messages.HEARTBEAT_S, self._has_outcomes.wait())
            await asyncio.sleep(_GATHER_S)

    def _note_outcomes(self, outcomes: list[Outcome]) -> None:
        self._outcomes += outcomes
        self._has_outcomes.set()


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
