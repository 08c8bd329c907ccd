"""Finds the version that a read may have, asking the origin only if it must.

A check of an object whose bytes are missing is the GET itself, so a miss costs one request.
"""

import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject, block_count, block_length, block_span, overlap
from cacheproxy._daemon.cache.index import CacheIndex, Reservation
from cacheproxy._daemon.cache.recovery import Recovery
from cacheproxy._daemon.counters import ReadResult
from cacheproxy._daemon.fill.fetcher import Fetcher
from cacheproxy._daemon.fill.fill import Fill
from cacheproxy._daemon.fill.listings import BulkRevalidation
from cacheproxy._daemon.fill.pipeline import FillResult
from cacheproxy._daemon.fill.revalidator import ABSENT, PendingCheck, Revalidator
from cacheproxy._daemon.fill.workers.messages import FillOrder
from cacheproxy._daemon.fill.workers.pool import Ended
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.client import OriginClient
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.policy.freshness import LONG_AGO
from cacheproxy._daemon.tasks import Tasks, ends_within, shareable
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    NotFoundError,
    ObjectChangedError,
    OriginTimeoutError,
    RangeNotSatisfiableError,
)
from cacheproxy._protocol.urls import shown

_MOST_ASKS = 3
# For the daemon's own attempt, after a worker has spent the deadline on a slow body.
_LEAST_SHARE_OF_DEADLINE = 0.25
# Up to this length, an object that proves large goes on in the answer that has begun.
_MOST_BLOCKS_IN_ONE_ANSWER = 4


class Answered(NamedTuple):
    """What has come of some first fetches."""

    # Of the objects that are cached whole.
    sizes: list[int]
    # The others, which the daemon must go on with, and how much was fetched of each.
    unfinished: dict[str, int | None]
    # Of one of them.
    info: ObjectInfo | None


class Need(NamedTuple):
    """What is needed first: these bytes, within one block. They may pass the object's end."""

    span: range
    # All of the object is needed, and it is likely to be small.
    at_once: bool
    reservation: Reservation
    # Only its start is needed, but that is likely to be all of it.
    may_be_all: bool = False

    @property
    def bounds(self) -> tuple[int, int | None]:
        # The answer to a range has no checksum, which would cost a small object a second request.
        # If the object proves large, the answer is dropped after the wanted blocks.
        return self.span.start, None if self.at_once or self.may_be_all else self.span.stop


class Found(NamedTuple):
    cached: CachedObject
    # How a GET for it came about, if there was one.
    fetch: ReadResult | None = None


@dataclass(eq=False)
class Finder:
    _cache: CacheIndex
    _recovery: Recovery
    _revalidator: Revalidator
    _fetcher: Fetcher
    _bulk: BulkRevalidation
    _origins: Origins
    _tasks: Tasks
    _clock: Callable[[], float]

    async def find(
        self,
        url: AllowedUrl,
        text: str,
        need: Need | None,
        job_began_at: float | None = None,
        *,
        recheck: bool = False,
        is_for_peer: bool = False,
    ) -> Found:
        arrived_at = self._clock()
        if self._recovery.is_loading:
            await self._recovery.look_up([text])
        recheck = recheck or text in self._revalidator.in_doubt
        if recheck:
            not_before = arrived_at
        elif (cached := self._revalidator.lookup(text, arrived_at, job_began_at)) is not None:
            return Found(cached)
        else:
            not_before = job_began_at or arrived_at - self._origins.settings.ttl_s
            if self._has_what_is_wanted(text, need) and text not in self._revalidator.pending:
                await self._bulk.wait_for(url, is_for_peer=is_for_peer)
                if (cached := self._revalidator.lookup(text, arrived_at, job_began_at)) is not None:
                    return Found(cached)
        fetch: ReadResult | None = None
        deadline_s, began_at = self._origins.settings.read_deadline_s, time.monotonic()
        patience_s: float | None = None
        while True:
            check = self._revalidator.to_share(
                text, not_before, may_be_older=not recheck, is_for_peer=is_for_peer
            )
            is_own = check is None
            if check is None:
                check, work = self._ask(url, text, need)
                if self._fetcher.cluster is not None and not is_for_peer:
                    check.peer_since = self._peer_since(text, need, not_before, recheck)
                if need is not None and need.reservation.ahead and need.at_once:
                    # No client can cancel a prefetch, so it needs no second task.
                    await work
                else:
                    self._tasks.spawn(work)
            if not (check.has_ended or await ends_within(patience_s, check.ended())):
                raise OriginTimeoutError(
                    f"the origin did not deliver {shown(text)} in time: try again, or raise "
                    "--read-deadline"
                )
            if check.cached is not None:
                if check.wants_body:
                    fetch = "miss" if is_own else "waited"
                # A contradicted answer is only for those who were waiting when it was asked.
                needed_since = not_before if check.cached.checked_at else arrived_at
                if check.is_aged and not recheck:
                    # A peer's check holds for just as long as one of our own would have.
                    if self._revalidator.lookup(text, arrived_at, job_began_at) is check.cached:
                        return Found(check.cached, fetch)
                    not_before, recheck = arrived_at, True
                elif check.asked_at >= needed_since:
                    return Found(check.cached, fetch)
            elif check.error is not None:
                is_final = is_own or check.asked_at >= arrived_at
                if is_final or not isinstance(check.error, NotFoundError):
                    raise copy(check.error)
                # The object may have been created since that check was sent.
                not_before, recheck = arrived_at, True
            else:
                # A worker gave it up. The next request has a whole deadline, and this reader not.
                left_s = began_at + deadline_s - time.monotonic()
                patience_s = max(left_s, _LEAST_SHARE_OF_DEADLINE * deadline_s)

    async def complete_info(self, url: AllowedUrl, text: str, known: ObjectInfo) -> ObjectInfo:
        """All that a stat shows, of ``known``'s version or a later one."""
        if url.store == "gs":
            # Its listings show it all, and its clients ask this before every read.
            await self._bulk.wait_for(url)
            cached = self._cache.get(text)
            if cached and (info := cached.info).complete and info.version == known.version:
                return info
        return (await self.find(url, text, None, recheck=True)).cached.info

    def ask_unless_asked(self, url: AllowedUrl, text: str) -> None:
        """Recheck in the background."""
        if text not in self._revalidator.pending:
            self._tasks.spawn(self._ask(url, text, None)[1])

    @property
    def is_loading(self) -> bool:
        return self._recovery.is_loading

    def is_unknown(self, text: str) -> bool:
        """Whether nothing is cached, under way or in doubt for the key."""
        return not (
            text in self._cache
            or text in self._revalidator.pending
            or text in self._revalidator.in_doubt
            or self._recovery.is_loading
        )

    def submit(
        self,
        client: OriginClient,
        texts: list[str],
        room_bytes: int,
        use_of: Callable[[str], Priority],
        on_ending: Callable[[int], None],
        on_end: Callable[[Answered], None],
        from_peers_since: float | None = None,
    ) -> None:
        """Have a worker get the versions and first blocks of unknown keys of one bucket.

        There is no task for them here. As some end, ``on_ending`` is told their number, so that it
        gives back their room and memory, and then ``on_end`` what came of them.
        """
        revalidator, asked_at = self._revalidator, self._clock()
        checks = {text: revalidator.begin(text, asked_at, wants_body=True) for text in texts}
        tag, cluster = self._cache.names.tag_of(texts[0]), self._fetcher.cluster
        orders = [FillOrder(text, room_bytes, tag=tag) for text in texts]
        for order in orders if cluster and from_peers_since is not None else ():
            since = self._peer_since(order.url, None, from_peers_since or 0.0, recheck=False)
            order.peer_since = checks[order.url].peer_since = since

        def conclude(ended: Ended) -> None:
            on_ending(len(ended))
            sizes, unfinished, info, now = [], dict[str, int | None](), None, self._clock()
            for order, result in ended:
                text = order.url
                if result is None:
                    revalidator.conclude(text, checks[text], None)
                    unfinished[text] = None
                    continue
                info = result.info
                if (checked_at := result.checked_at) is not None:
                    checks[text].asked_at, checks[text].is_aged = checked_at, checked_at < asked_at
                elif cluster is not None:
                    cluster.note_source(text)
                if self._take(text, checks[text], result, use_of(text), now):
                    sizes.append(info.size)
                else:
                    unfinished[text] = block_length(info.size, 0)
            on_end(Answered(sizes, unfinished, info))

        peers = None if from_peers_since is None else cluster
        self._fetcher.workers.submit(client, orders, conclude, peers)

    def _take(
        self, text: str, check: PendingCheck, result: FillResult, use: Priority, now: float
    ) -> bool:
        """A worker's answer. True if that is all of the object, and is cached."""
        file, packed, revalidator = result.file, result.packed, self._revalidator
        if (
            file is not None
            and packed is not None
            and revalidator.is_undisturbed(text, check)
            and self._cache.commit_new(file, packed, check.asked_at, use, now)
        ):
            revalidator.conclude(text, check, None)
            return True
        revalidator.conclude(text, check, result.info)
        return self._fetcher.take(check.cached, result, use)

    def _ask(
        self, url: AllowedUrl, text: str, need: Need | None
    ) -> tuple[PendingCheck, Coroutine[Any, Any, None]]:
        """A new check, and the work that answers it."""
        if self._has_what_is_wanted(text, need):
            need = None
        check = self._revalidator.begin(text, self._clock(), wants_body=need is not None)
        return check, self._run(url, text, check, need)

    def _peer_since(
        self, text: str, need: Need | None, not_before: float, recheck: bool
    ) -> float | None:
        cluster, cached = self._fetcher.cluster, self._cache.get(text)
        start = 0 if need is None else need.span.start
        if cluster is None or cluster.owns(text, start):
            return None
        since = LONG_AGO if cluster.is_immutable(text) and not recheck else not_before
        return since if cached is None else max(since, cached.checked_at)

    def _has_what_is_wanted(self, text: str, need: Need | None) -> bool:
        cached = self._cache.get(text)
        if cached is None or need is None or need.span.start >= max(1, cached.size):
            return cached is not None
        return not self._fetcher.is_missing(cached, overlap(need.span, range(cached.size)))

    async def _run(
        self, url: AllowedUrl, text: str, check: PendingCheck, need: Need | None
    ) -> None:
        transfer = None
        fills: list[Fill] = []
        try:
            info, transfer = await self._answer(url, check, need)
            self._revalidator.conclude(text, check, info)
            # If it keeps changing, those who asked get this version, and nobody else does.
            cached = check.cached or CachedObject(text, info, 0.0)
            check.cached, check.wants_body = cached, transfer is not None
            if transfer is not None and need is not None:
                fills = self._fetcher.expect(cached, _spans(need, info.size), need.reservation)
        except BaseException as error:
            self._revalidator.conclude(text, check, None)
            check.error = shareable(error)
            if isinstance(error, NotFoundError):
                self._revalidator.observe_absent(text)
            elif isinstance(error, AccessDeniedError) and (known := self._cache.get(text)):
                self._revalidator.distrust(known)
            raise
        finally:
            if transfer is not None and not fills:
                transfer.close()
        if fills:
            await self._fetcher.run(url, fills, transfer)

    async def _answer(
        self, url: AllowedUrl, check: PendingCheck, need: Need | None
    ) -> tuple[ObjectInfo, Transfer | None]:
        """Ask until nothing that was seen meanwhile contradicts the answer."""
        for asks_left in range(_MOST_ASKS - 1, -1, -1):
            try:
                info, transfer = await self._request(url, check, need)
            except NotFoundError:
                if not asks_left or check.conflicts <= {ABSENT}:
                    raise
            except ObjectChangedError:
                if not asks_left:
                    raise
            else:
                if not asks_left or check.conflicts <= {info.version}:
                    break
                if transfer is not None:
                    transfer.close()
            check.asked_at, check.peer_since, check.is_aged = self._clock(), None, False
            check.conflicts.clear()
        return info, transfer

    async def _request(
        self, url: AllowedUrl, check: PendingCheck, need: Need | None
    ) -> tuple[ObjectInfo, Transfer | None]:
        client, cluster = self._origins.client(url), self._fetcher.cluster
        if cluster is None:
            return await _from_origin(client, url, need)
        start, end = (0, 0) if need is None else need.bounds
        since = check.peer_since
        if since is None or not (peer := await cluster.check(client, url, start, end, since)):
            try:
                return await _from_origin(client, url, need)
            finally:
                cluster.note_source(str(url))
        check.asked_at, check.is_aged = peer.checked_at, peer.checked_at < check.asked_at
        if need is not None and start < max(1, peer.info.size):
            return peer.info, peer
        peer.close()
        return peer.info, None


async def _from_origin(
    client: OriginClient, url: AllowedUrl, need: Need | None
) -> tuple[ObjectInfo, Transfer | None]:
    if need is not None:
        with suppress(RangeNotSatisfiableError):
            transfer = await Transfer.begin(client, url, *need.bounds)
            return transfer.info, transfer
    return await client.stat(url), None


def _spans(need: Need, size: int) -> list[range]:
    """What is taken from the answer to a request for ``need``."""
    if need.at_once and block_count(size) <= _MOST_BLOCKS_IN_ONE_ANSWER:
        return [block_span(size, index) for index in range(block_count(size))]
    span = overlap(need.span, range(size))
    # A small object is only ever cached whole.
    return [span] if size > BLOCK_BYTES or len(span) == size else []
