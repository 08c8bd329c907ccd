"""The daemon's side: starts workers when there is work, and replaces those that die or hang."""

import asyncio
import logging
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.fill.pipeline import FillResult
from cacheproxy._daemon.fill.workers import messages
from cacheproxy._daemon.fill.workers.executor import Executor
from cacheproxy._daemon.fill.workers.messages import FillOrder, Outcome, Report
from cacheproxy._daemon.origin.client import OriginClient
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.peers.cluster import Cluster
from cacheproxy._daemon.store.volumes import Volumes
from cacheproxy._daemon.tasks import Tasks, ends_within
from cacheproxy._protocol.blockfile import BLOCK_BYTES

log = logging.getLogger(__name__)

# Some orders, each with its result or None if it is declined. The callee owns their files.
Ended = list[tuple[FillOrder, FillResult | None]]

_HUNG_AFTER_S = 5.0
_DISK_PATIENCE_S = 1.0
_SHORTEST_REST_S = 0.1
_LONGEST_REST_S = 60.0


@dataclass(slots=True, eq=False)
class _Submission:
    client: OriginClient
    on_end: Callable[[Ended], None]


@dataclass(slots=True, eq=False)
class _Orders:
    """Those that one executor has."""

    send: Callable[[list[FillOrder]], None]
    unsent: list[FillOrder] = field(default_factory=list)
    awaited: dict[int, tuple[FillOrder, _Submission]] = field(default_factory=dict)


@dataclass(slots=True, eq=False, kw_only=True)
class _Worker(_Orders):
    process: asyncio.subprocess.Process
    writer: asyncio.StreamWriter
    heard_at: float = 0.0


class Workers:
    def __init__(self, origins: Origins, volume: Volumes, memory: MemoryBudget) -> None:
        self.count = origins.settings.fill_workers
        self.ready: list[_Worker] = []
        self._origins = origins
        self._volume = volume
        self._memory = memory
        self._tasks = Tasks()
        self._has_started = False
        # What all workers together may hold beyond their orders' room. A block must still fit.
        self._excess_bytes = max(0, min(memory.limit_bytes // 8, memory.limit_bytes - BLOCK_BYTES))
        self._has_orders = asyncio.Event()
        # The daemon's own, for as long as no worker is ready.
        self._own: _Orders | None = None
        self._executor: Executor | None = None
        self._tasks.keep_running(self._dispatch)

    def can_take_orders(self) -> bool:
        """The first to ask starts the workers."""
        if self.count and not self._has_started:
            self._has_started = True
            self._memory.set_aside(self._excess_bytes)
            for _ in range(self.count):
                self._tasks.keep_running(self._keep_one)
        return bool(self.ready)

    def submit(
        self,
        client: OriginClient,
        orders: list[FillOrder],
        on_end: Callable[[Ended], None],
        peers: Cluster | None = None,
    ) -> None:
        """The caller holds their room, on the disk and in the budget for memory.

        Orders for ``peers`` stay in the daemon.
        """
        worker = (
            min(self.ready, key=_load)
            if self.ready and not peers
            else self._own or self._start_own()
        )
        if peers is not None and self._executor is not None:
            self._executor.cluster = peers
        submission, room_bytes = _Submission(client, on_end), sum(it.room_bytes for it in orders)
        if (volume := self._volume.choose(room_bytes)) is not None:
            volume.space.reserved_bytes += room_bytes
        for order in orders:
            if volume is None:
                order.file_id = self._volume.ids.new(1)
            else:
                order.file_id, order.disk = volume.new_id(), volume.number
            worker.awaited[order.file_id] = order, submission
        worker.unsent += orders
        client.counters.in_flight += 0 if worker is self._own else len(orders)
        self._has_orders.set()

    def reconfigure(self) -> None:
        for worker in self.ready:
            self._send_settings(worker)

    def keep_house(self) -> None:
        for worker in self.ready:
            if worker.awaited and time.monotonic() - worker.heard_at > _HUNG_AFTER_S:
                worker.writer.transport.abort()

    async def close(self) -> None:
        self._has_started = True
        if self._executor is not None:
            self._executor.is_closed = True
        await self._tasks.close()
        if self._own is not None:
            self._give_up(self._own)

    def _start_own(self) -> _Orders:
        def conclude(outcomes: list[Outcome]) -> None:
            self._memory.give_back(executor.take_excess_bytes())
            self._conclude(own, outcomes)

        executor = Executor(self._origins, self._volume.files, self._memory, self._tasks, conclude)
        self._executor = executor
        own = self._own = _Orders(executor.carry_out)
        return own

    async def _dispatch(self) -> None:
        while True:
            await self._has_orders.wait()
            self._has_orders.clear()
            batches = [
                (worker, worker.unsent)
                for worker in (*self.ready, self._own)
                if worker and worker.unsent
            ]
            for worker, _ in batches:
                worker.unsent = []
            # The orders were promised the room of files that may still be there.
            has_room = not self._volume.has_deletions_pending
            has_room = has_room or await ends_within(_DISK_PATIENCE_S, self._volume.settle())
            for worker, orders in batches:
                if has_room:
                    worker.send(orders)
                elif worker in self.ready or worker is self._own:
                    self._conclude(worker, [Outcome(order.file_id) for order in orders])

    async def _keep_one(self) -> None:
        rest_s = _SHORTEST_REST_S
        while True:
            began_at = time.monotonic()
            try:
                log.warning("a fill worker ended with status %s", await self._run_one())
            except OSError as error:
                log.warning("cannot start a fill worker: %s", error)
            had_a_life = time.monotonic() - began_at > _LONGEST_REST_S
            rest_s = _SHORTEST_REST_S if had_a_life else min(2 * rest_s, _LONGEST_REST_S)
            await asyncio.sleep(rest_s)

    async def _run_one(self) -> int | None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                # -P keeps the working folder off the path for imports.
                process = await asyncio.create_subprocess_exec(
                    sys.executable, "-P", "-m", __package__, stdin=theirs.fileno()
                )
            worker: _Worker | None = None
            try:
                reader, writer = await asyncio.open_unix_connection(sock=ours.dup())
                worker = _Worker(partial(messages.send, writer), process=process, writer=writer)
                self._send_settings(worker)
                async for report in messages.receive(reader, Report):
                    self._take(worker, report)
            finally:
                await self._end(process, worker)
        return process.returncode

    def _send_settings(self, worker: _Worker) -> None:
        share_bytes = self._excess_bytes // self.count
        messages.send(worker.writer, replace(self._origins.settings, fill_memory_bytes=share_bytes))

    def _take(self, worker: _Worker, report: Report) -> None:
        if not worker.heard_at:
            self._send_settings(worker)  # They may have changed while it started.
            self.ready.append(worker)
        worker.heard_at = time.monotonic()
        self._origins.add_counters(report.counters)
        self._conclude(worker, report.outcomes)

    def _conclude(self, worker: _Orders, outcomes: list[Outcome]) -> None:
        ended: defaultdict[_Submission, Ended] = defaultdict(list)
        latencies_s: defaultdict[OriginClient, list[float]] = defaultdict(list)
        for outcome in outcomes:
            order, submission = worker.awaited.pop(outcome.file_id)
            ended[submission].append((order, self._result(order, outcome)))
            # The daemon's own requests have been counted as they went.
            if outcome.info is not None and worker is not self._own:
                latencies_s[submission.client].append(outcome.latency_s)
        for client, some in latencies_s.items():
            client.note_successes("get", some)
        for submission, results in ended.items():
            submission.client.counters.in_flight -= 0 if worker is self._own else len(results)
            submission.on_end(results)

    def _result(self, order: FillOrder, outcome: Outcome) -> FillResult | None:
        info, body = outcome.info, outcome.body
        if order.disk is not None:
            space = self._volume[order.disk].space
            space.reserved_bytes -= order.room_bytes
            if info is not None and body is None:
                length = info.size if outcome.packed else len(order.span(info.size))
                space.take(order.url, length)
                self._volume[order.disk].note_write()
                file = StoredFile(order.file_id, order.url, length, outcome.crc32, order.disk)
                return FillResult(info, outcome.crcs, b"", file, outcome.packed, outcome.checked_at)
        return (
            None
            if info is None
            else FillResult(info, outcome.crcs, body or b"", checked_at=outcome.checked_at)
        )

    async def _end(self, process: asyncio.subprocess.Process, worker: _Worker | None) -> None:
        if worker in self.ready:
            self.ready.remove(worker)
        with suppress(ProcessLookupError):
            process.kill()
        try:
            await ends_within(_HUNG_AFTER_S, process.wait())
        finally:
            if worker is not None:
                worker.writer.transport.abort()
                self._give_up(worker)

    def _give_up(self, worker: _Orders) -> None:
        for order, _ in worker.awaited.values():
            if order.disk is not None:
                # It may have written the file.
                file = StoredFile(order.file_id, order.url, order.room_bytes, 0, order.disk)
                self._volume[file.disk].space.take(file.url, file.length)
                self._volume.delete(file)
        self._conclude(worker, [Outcome(file_id) for file_id in worker.awaited])


def _load(worker: _Orders) -> int:
    return len(worker.awaited)
