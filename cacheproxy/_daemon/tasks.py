"""The owner of work that belongs to no single request, and so outlives any reader."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable, Coroutine
from copy import copy
from typing import Any, TypeVar

from cacheproxy._protocol.errors import CacheProxyError, DaemonUnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

_RESTART_S = 1.0


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def keep_running(self, service: Callable[[], Awaitable[None]], every_s: float = 0.0) -> None:
        """For a loop, or for upkeep, that the daemon needs: one fault of ours must not end it."""
        self.spawn(_restarting(service, every_s))

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        while self._running:
            for task in self._running:
                # A task that is cancelled before its first step would skip its own clean-up.
                loop.call_soon(task.cancel)
            await asyncio.wait(self._running, timeout=0.05)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and is_out_of_memory(error):
            log.warning("a background task ran out of memory")
        elif error is not None and not isinstance(error, CacheProxyError):
            log.error("a background task failed", exc_info=error)


async def _restarting(service: Callable[[], Awaitable[None]], pause_s: float) -> None:
    while True:
        await asyncio.sleep(pause_s)
        try:
            await service()
        except Exception:
            log.exception("a background task failed, and starts again")
            await asyncio.sleep(_RESTART_S)


async def ends_within(patience_s: float | None, work: Awaitable[object]) -> bool:
    """If it does not, it is cancelled."""
    try:
        async with asyncio.timeout(patience_s):
            await work
    except TimeoutError:
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return str(error) == "can't start new thread"  # There is no room for its stack.
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def shareable(error: BaseException) -> CacheProxyError:
    """What those who wait for a failed task are told. A copy holds on to no frames."""
    if isinstance(error, CacheProxyError):
        return copy(error)
    if isinstance(error, asyncio.CancelledError):
        return DaemonUnavailableError("the daemon is stopping: try again once it has restarted")
    if is_out_of_memory(error):
        return DaemonUnavailableError(
            "the daemon is out of memory: try again, and lower --fill-memory or raise its limit"
        )
    return CacheProxyError("the daemon failed while fetching: see its log")
