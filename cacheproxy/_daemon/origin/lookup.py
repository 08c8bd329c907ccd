"""Slow, rare work that all callers share: reading settings, and finding credentials.

A look-up imports big libraries, reads files and may sign with RSA, so it runs in a thread.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

from cacheproxy._protocol.errors import CacheProxyError, OriginTimeoutError, OriginUnavailableError

T = TypeVar("T")

FAILURE_REMEMBERED_S = 5.0
_OUTAGE_REMEMBERED_S = 1.0
_LOOKUP_TIMEOUT_S = 60.0
# A new pod's metadata server is some seconds late. This is half of the usual --read-deadline.
_METADATA_PATIENCE_S = 15.0
_METADATA_PAUSE_S = 0.5

_log = logging.getLogger(__name__)


class MetadataOutageError(OriginUnavailableError):
    """The machine has a metadata server, which does not answer yet. A search waits for it."""


class Found(NamedTuple, Generic[T]):
    value: T
    lifetime_s: float = math.inf


class Lookup(Generic[T]):
    """A value that is found on first use, and found again before it expires or once refused.

    One search runs at a time, and a caller that is cancelled does not stop it.
    """

    def __init__(
        self,
        subject: str,
        find: Callable[[], Found[T]],
        clock: Callable[[], float] = time.time,
    ) -> None:
        # ``find`` blocks. The clock is the wall's, because tokens age while a VM is suspended.
        self._subject = subject
        self._find = find
        self._clock = clock
        self._value: T | None = None
        self._found_at = self._renew_at = self.expires_at = -math.inf
        self._failure: CacheProxyError | None = None
        self._search_again_at = -math.inf
        self._search: asyncio.Task[None] | None = None
        # False from a refusal until the origin accepts a request.
        self._was_accepted = True

    async def get(self) -> T:
        now = self._clock()
        if now >= self._renew_at:
            search = self._start_search(now)
            if now >= self.expires_at:
                await self._wait_for(search)
        assert self._value is not None
        return self._value

    def at_hand(self) -> T | None:
        """None if ``get`` has something to do."""
        return self._value if self._clock() < self._renew_at else None

    def note_accepted(self) -> None:
        self._was_accepted = True

    async def replace(self, refused: T, *, certain: bool = True) -> bool:
        """Whether there is now another value than ``refused`` to try.

        A replacement that is refused too is not replaced at once, so that a wrong key does not
        cost a search for each request. Nor is a new value that is not ``certain`` to be at fault.
        """
        if self._value == refused:
            now = self._clock()
            is_recent = now - self._found_at < FAILURE_REMEMBERED_S
            may_search = not is_recent or (certain and self._was_accepted)
            if self._search is None and not may_search:
                return False
            await self._wait_for(self._start_search(now))
            self._was_accepted = False
        return self._value != refused

    async def close(self) -> None:
        if self._search is not None:
            self._search.cancel()
            await asyncio.wait([self._search])

    def _start_search(self, now: float) -> asyncio.Task[None] | None:
        if self._search is None and now >= self._search_again_at:
            self._search = asyncio.create_task(self._run_search(now), name=self._subject)
        return self._search

    async def _wait_for(self, search: asyncio.Task[None] | None) -> None:
        if search is not None:
            await asyncio.wait([search])
            if search.cancelled():
                raise OriginUnavailableError("the daemon is stopping: try again once it is back")
        if self._failure is not None:
            # A new one for each caller, or its traceback would grow with every raise.
            raise type(self._failure)(*self._failure.args)

    async def _run_search(self, started_at: float) -> None:
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                found = await self._find_patiently()
        except Exception as error:
            self._remember(error)
        else:
            self._value, self._failure, self._found_at = found.value, None, self._clock()
            lifetime_s = max(found.lifetime_s, 1.0)
            self._renew_at = started_at + lifetime_s - min(lifetime_s / 2, 300)
            self.expires_at = started_at + lifetime_s - min(lifetime_s / 10, 30)
        finally:
            self._search = None

    async def _find_patiently(self) -> Found[T]:
        # Once it has failed, callers are told at once: their own timeouts would hide the cause.
        give_up_at = time.monotonic() + (0 if self._failure else _METADATA_PATIENCE_S)
        while True:
            try:
                return await _in_thread(self._find)
            except MetadataOutageError:
                if time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(_METADATA_PAUSE_S)

    def _remember(self, error: Exception) -> None:
        if isinstance(error, CacheProxyError):
            failure = error
        elif isinstance(error, TimeoutError):
            failure = OriginTimeoutError(
                f"the search for {self._subject} did not end within {_LOOKUP_TIMEOUT_S:g} s: "
                "check that their source answers without a prompt"
            )
        else:
            # Only the type, since a library's message may quote a secret.
            failure = CacheProxyError(
                f"the search for {self._subject} failed with {type(error).__name__}: check them"
            )
        if self._failure is None or self._failure.args != failure.args:
            _log.warning("%s", failure)
        self._failure = failure
        hold_s = _OUTAGE_REMEMBERED_S if failure.retryable else FAILURE_REMEMBERED_S
        self._search_again_at = self._clock() + hold_s


async def _in_thread(work: Callable[[], T]) -> T:
    """Like ``asyncio.to_thread``, but work that hangs holds up neither a pool nor the exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="origin-lookup", daemon=True).start()
    return await asyncio.wrap_future(outcome)
