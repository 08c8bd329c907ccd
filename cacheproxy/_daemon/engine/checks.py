"""Finds the version that a read may have, asking the origin only if it must.

A check of an object whose bytes are missing is the GET itself, so a miss costs one request.
"""

import asyncio
import time
from collections.abc import Callable, Container, Coroutine
from copy import copy
from typing import Any, NamedTuple

from cacheproxy._daemon.blocks import Block, CachedObject, block_count
from cacheproxy._daemon.counters import ReadResult
from cacheproxy._daemon.engine.cache import Cache
from cacheproxy._daemon.engine.fills import Fill, Fills, Terms
from cacheproxy._daemon.engine.listings import Sweeps
from cacheproxy._daemon.engine.recovery import Recovery
from cacheproxy._daemon.engine.requests import Requests
from cacheproxy._daemon.engine.tasks import Tasks, shareable
from cacheproxy._daemon.engine.transfer import Transfer
from cacheproxy._daemon.engine.versions import ABSENT, UNKNOWN, Question, Versions
from cacheproxy._daemon.objects import ObjectInfo
from cacheproxy._daemon.policy.freshness import is_fresh
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    NotFoundError,
    ObjectChangedError,
    OriginTimeoutError,
    RangeNotSatisfiableError,
)
from cacheproxy._protocol.urls import ObjectUrl, shown

_MOST_ASKS = 3
# For the daemon's own attempt, after a worker has spent the deadline on a slow body.
_LEAST_SHARE_OF_DEADLINE = 0.25
# Up to this length, an object that proves large goes on in the answer that has begun.
_MOST_BLOCKS_IN_ONE_ANSWER = 4


class Want(NamedTuple):
    """The block that is needed first."""

    block: int
    # All of the object is needed, and it is likely to be small.
    at_once: bool
    terms: Terms
    # Only its start is needed, but that is likely to be all of it.
    may_be_all: bool = False


class Found(NamedTuple):
    cached: CachedObject
    # How a GET for it came about, if there was one.
    fetch: ReadResult | None = None


class Checks:
    def __init__(
        self,
        cache: Cache,
        recovery: Recovery,
        versions: Versions,
        fills: Fills,
        sweeps: Sweeps,
        requests: Requests,
        tasks: Tasks,
        clock: Callable[[], float],
        in_doubt: Container[str],
    ) -> None:
        self._cache = cache
        self._recovery = recovery
        self._versions = versions
        self._fills = fills
        self._sweeps = sweeps
        self._requests = requests
        self._tasks = tasks
        self._clock = clock
        self._in_doubt = in_doubt

    def fresh(self, text: str, now: float, job_began_at: float | None) -> CachedObject | None:
        """The cached version, if it may be served as it is."""
        cached = self._cache.objects.get(text)
        if cached is None or not is_fresh(cached, now, job_began_at) or text in self._in_doubt:
            return None
        return cached

    def fresh_blocks(
        self, urls: list[str], now: float, job_began_at: float | None
    ) -> list[Block | None]:
        """For each URL, the one block of a version that may be served as it is, or None."""
        in_doubt = self._in_doubt
        return [
            cached.block(0)
            if cached is not None
            and cached.size <= BLOCK_BYTES
            and is_fresh(cached, now, job_began_at)
            and cached.url not in in_doubt
            else None
            for cached in map(self._cache.objects.get, urls)
        ]

    async def find(
        self,
        url: ObjectUrl,
        text: str,
        want: Want | None,
        *,
        job_began_at: float | None = None,
        recheck: bool = False,
    ) -> Found:
        arrived_at = self._clock()
        if self._recovery.is_loading:
            await self._recovery.look_up([text])
        recheck = recheck or text in self._in_doubt
        if recheck:
            not_before = arrived_at
        elif (cached := self.fresh(text, arrived_at, job_began_at)) is not None:
            return Found(cached)
        else:
            not_before = job_began_at or arrived_at - self._requests.settings.ttl_s
            if self._has_what_is_wanted(text, want) and text not in self._versions.questions:
                await self._sweeps.wait_for(url)
                if (cached := self.fresh(text, arrived_at, job_began_at)) is not None:
                    return Found(cached)
        fetch: ReadResult | None = None
        deadline_s, began_at = self._requests.settings.read_deadline_s, time.monotonic()
        patience_s: float | None = None
        while True:
            question = self._shared(text, not_before, may_be_older=not recheck)
            is_own = question is None
            if question is None:
                question, work = self._ask(url, text, want)
                if want is not None and want.terms.ahead and want.at_once:
                    # No client can cancel a prefetch, so it needs no second task.
                    await work
                else:
                    self._tasks.spawn(work)
            await (question.wait() if patience_s is None else _wait(question, text, patience_s))
            if question.cached is not None:
                if question.wants_body:
                    fetch = "miss" if is_own else "waited"
                # A contradicted answer is only for those who were waiting when it was asked.
                needed_since = not_before if question.cached.checked_at else arrived_at
                if question.asked_at >= needed_since:
                    return Found(question.cached, fetch)
            elif question.error is not None:
                is_final = is_own or question.asked_at >= arrived_at
                if is_final or not isinstance(question.error, NotFoundError):
                    raise copy(question.error)
                # The object may have been created since that question was sent.
                not_before, recheck = arrived_at, True
            else:
                # A worker gave it up. The next request has a whole deadline, and this reader not.
                left_s = began_at + deadline_s - time.monotonic()
                patience_s = max(left_s, _LEAST_SHARE_OF_DEADLINE * deadline_s)

    async def complete_info(self, url: ObjectUrl, text: str, known: ObjectInfo) -> ObjectInfo:
        """All that a stat shows, of ``known``'s version or a later one."""
        if url.store == "gs":
            # Its listings show it all, and its clients ask this before every read.
            await self._sweeps.wait_for(url)
            cached = self._cache.objects.get(text)
            if cached and (info := cached.info).complete and info.version == known.version:
                return info
        return (await self.find(url, text, None, recheck=True)).cached.info

    def ask_unless_asked(self, url: ObjectUrl, text: str) -> None:
        """Recheck in the background."""
        if text not in self._versions.questions:
            self._tasks.spawn(self._ask(url, text, None)[1])

    def _ask(
        self, url: ObjectUrl, text: str, want: Want | None
    ) -> tuple[Question, Coroutine[Any, Any, None]]:
        """A new question, and the work that answers it."""
        if self._has_what_is_wanted(text, want):
            want = None
        question = Question(self._clock(), wants_body=want is not None)
        self._versions.questions.setdefault(text, []).append(question)
        return question, self._run(url, text, question, want)

    def _has_what_is_wanted(self, text: str, want: Want | None) -> bool:
        cached = self._cache.objects.get(text)
        if cached is None:
            return False
        if want is None or want.block >= block_count(cached.size):
            return True
        return not self._fills.is_missing(cached, want.block)

    def _shared(self, text: str, not_before: float, *, may_be_older: bool) -> Question | None:
        for question in reversed(self._versions.questions.get(text, ())):
            # An older GET still brings the bytes, which a cheaper question can then confirm.
            is_of_use = question.asked_at >= not_before or (may_be_older and question.wants_body)
            # A GET that is contradicted asks again, which is cheaper than a second one now.
            is_doomed = UNKNOWN in question.rivals if question.wants_body else question.rivals
            if is_of_use and not is_doomed:
                return question
        return None

    async def _run(self, url: ObjectUrl, text: str, question: Question, want: Want | None) -> None:
        transfer = None
        fills: list[Fill] = []
        try:
            info, transfer = await self._answer(url, question, want)
            self._versions.withdraw(text, question)
            if question.rivals <= {info.version}:
                cached = self._versions.learn(text, info, question.asked_at)
            else:
                # It keeps changing. Those who asked get this version, and nobody else does.
                cached = CachedObject.of(text, info, 0.0, 0.0)
            question.cached, question.wants_body = cached, transfer is not None
            if transfer is not None and want is not None:
                count = block_count(cached.size)
                goes_on = want.at_once and count <= _MOST_BLOCKS_IN_ONE_ANSWER
                indexes = range(count) if goes_on else range(want.block, want.block + 1)
                fills = self._fills.expect(cached, indexes, want.terms)
        except BaseException as error:
            self._versions.withdraw(text, question)
            question.error = shareable(error)
            if isinstance(error, NotFoundError):
                self._versions.learn_absent(text)
            elif isinstance(error, AccessDeniedError) and (known := self._cache.objects.get(text)):
                self._versions.distrust(known)
            raise
        finally:
            question.announce()
            if transfer is not None and not fills:
                transfer.close()
        if fills:
            await self._fills.run(url, fills, transfer)

    async def _answer(
        self, url: ObjectUrl, question: Question, want: Want | None
    ) -> tuple[ObjectInfo, Transfer | None]:
        """Ask until nothing that was seen meanwhile contradicts the answer."""
        for asks_left in range(_MOST_ASKS - 1, -1, -1):
            try:
                info, transfer = await self._request(url, want)
            except NotFoundError:
                if not asks_left or question.rivals <= {ABSENT}:
                    raise
            except ObjectChangedError:
                if not asks_left:
                    raise
            else:
                if not asks_left or question.rivals <= {info.version}:
                    break
                if transfer is not None:
                    transfer.close()
            question.asked_at = self._clock()
            question.rivals.clear()
        return info, transfer

    async def _request(
        self, url: ObjectUrl, want: Want | None
    ) -> tuple[ObjectInfo, Transfer | None]:
        if want is not None:
            start = want.block * BLOCK_BYTES
            # The answer to a range has no checksum, which would cost a small object a second
            # request. If the object proves large, the answer is dropped after the wanted blocks.
            end = None if want.at_once or want.may_be_all else start + BLOCK_BYTES
            try:
                transfer = await Transfer.begin(self._requests, url, start, end)
            except RangeNotSatisfiableError:
                pass
            else:
                return transfer.info, transfer
        return await self._requests.ask(url, "stat", lambda o: o.stat(url.bucket, url.key)), None


async def _wait(question: Question, text: str, patience_s: float) -> None:
    try:
        async with asyncio.timeout(patience_s):
            await question.wait()
    except TimeoutError:
        raise OriginTimeoutError(
            f"the origin did not deliver {shown(text)} in time: try again, or raise --read-deadline"
        ) from None
