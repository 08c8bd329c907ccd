"""A worker's writes to one disk. A hop to a thread costs more than one, so they go in batches."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cacheproxy._daemon.fill.workers.messages import FillOrder, Outcome
from cacheproxy._daemon.store.files import BlockFiles

_PATIENCE_S = 1.0
_GATHER_S = 0.003

_Write = tuple[int, str, bytes]


class Writer:
    """An outcome gives up its body once that is written. Otherwise the daemon gets the bytes."""

    def __init__(self, files: BlockFiles, on_end: Callable[[list[Outcome]], None]) -> None:
        self._files = files
        self._on_end = on_end
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[tuple[FillOrder, Outcome]] = []
        self._has_work = asyncio.Event()

    def add(self, order: FillOrder, outcome: Outcome) -> None:
        self._waiting.append((order, outcome))
        self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            await asyncio.sleep(_GATHER_S)
            self._has_work.clear()
            batch, self._waiting = self._waiting, []
            try:
                await self._write(batch)
            finally:
                self._on_end([outcome for _, outcome in batch])

    async def _write(self, batch: list[tuple[FillOrder, Outcome]]) -> None:
        writes = [(order.file_id, order.url, outcome.body or b"") for order, outcome in batch]
        try:
            async with asyncio.timeout(_PATIENCE_S):
                crcs = await asyncio.wrap_future(self._thread.submit(self._write_all, writes))
        except TimeoutError:
            # Slow writes may yet land.
            for order, _ in batch:
                self._thread.submit(self._files.delete, order.file_id)
            return
        for _, outcome in batch:
            if outcome.file_id in crcs:
                outcome.crc32, outcome.body = crcs[outcome.file_id], None

    def _write_all(self, writes: list[_Write]) -> dict[int, int]:
        crcs = {}
        for file_id, url, body in writes:
            with suppress(OSError):
                crcs[file_id] = self._files.write(file_id, url, body).crc32
        return crcs
