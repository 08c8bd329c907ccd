"""Prefetches that fill workers carry out, with no task for each in the daemon.

Only the usual case ends here: a small object that the daemon knew nothing of, and that nothing
contradicted meanwhile. Any other is handed back, with its bytes if they are sound.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import takewhile

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import CachedObject
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.recovery import Recovery
from cacheproxy._daemon.fill.fetcher import Fetcher, Reservation
from cacheproxy._daemon.fill.versions import PendingCheck, Versions
from cacheproxy._daemon.fill.workers.messages import Outcome
from cacheproxy._daemon.fill.workers.pool import Workers
from cacheproxy._daemon.model import Entry, ObjectInfo
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.prefetch.manifest import Lease, Manifest, Prefetch
from cacheproxy._daemon.prefetch.runner import Runner
from cacheproxy._daemon.store.files import StoredFile
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.urls import ObjectUrl, parse_url


@dataclass(slots=True)
class _Run:
    """Entries in a row, from one bucket."""

    lease: Lease
    manifest: Manifest
    first: AllowedUrl
    priority: Priority
    reserved_bytes_each: int


@dataclass(slots=True)
class _Errand:
    run: _Run
    position: int
    text: str
    check: PendingCheck


@dataclass(slots=True)
class _Unwritten:
    """An object that outgrew its reservation, or that the worker could not write."""

    info: ObjectInfo
    body: bytes

    async def read(self, most: int) -> bytes:
        piece, self.body = self.body[:most], self.body[most:]
        return piece

    def close(self) -> None:
        self.body = b""


class Errands:
    def __init__(
        self,
        runner: Runner,
        cache: CacheIndex,
        recovery: Recovery,
        versions: Versions,
        fills: Fetcher,
        origins: Origins,
        tasks: Tasks,
        clock: Callable[[], float],
        in_doubt: Container[str],
    ) -> None:
        self.workers = Workers(origins, cache.volume, self._take)
        self._runner = runner
        self._cache = cache
        self._recovery = recovery
        self._versions = versions
        self._fills = fills
        self._origins = origins
        self._tasks = tasks
        self._clock = clock
        self._in_doubt = in_doubt

    def suitable(self, entries: list[Entry], first: ObjectUrl) -> list[str]:
        """The first of the entries, as far as a worker can take them."""
        if self._recovery.is_loading:
            return []
        bucket, seen = f"{first.store}://{first.bucket}/", set()
        objects, pending = self._cache.objects, self._versions.pending

        def is_suitable(text: str) -> bool:
            is_known = text in objects or text in pending or text in seen
            seen.add(text)
            return not is_known and text not in self._in_doubt and text.startswith(bucket)

        whole = takewhile(lambda entry: isinstance(entry, str), entries)
        return list(takewhile(is_suitable, map(str, whole)))

    def start(
        self,
        lease: Lease,
        manifest: Manifest,
        position: int,
        texts: list[str],
        reservation: Reservation,
        room_bytes: int,
    ) -> None:
        """``terms`` are those of each entry, and room for ``room_bytes`` each has been made."""
        run = _Run(
            lease,
            manifest,
            AllowedUrl(parse_url(texts[0])),
            reservation.priority,
            reservation.reserved_bytes,
        )
        self._count(run, len(texts))
        errands, now = [], self._clock()
        for at, text in enumerate(texts, position):
            check = PendingCheck(now, wants_body=True)
            self._versions.pending[text] = [check]
            errands.append((text, _Errand(run, at, text, check)))
        self.workers.order(errands, room_bytes)

    def _count(self, run: _Run, requests: int) -> None:
        size = requests * run.reserved_bytes_each
        self._cache.space.reserved_bytes += size
        run.lease.job.lead_bytes += size
        self._runner.count(run.lease, run.manifest, run.first, requests, size)
        self._origins.client(run.first).counters.in_flight += requests

    def _take(self, errand: _Errand, outcome: Outcome) -> None:
        run, text, check, info = errand.run, errand.text, errand.check, outcome.info
        self._count(run, -1)
        self._runner.on_end((0 if info is None else info.size) - run.reserved_bytes_each)
        self._versions.withdraw(text, check)
        check.announce()
        if info is None:
            self._hand_back(errand)
            return
        self._origins.client(run.first).note_success("get", outcome.latency_s)
        run.manifest.fetched_bytes += info.size
        if check.conflicts <= {info.version}:
            check.cached = self._versions.learn(text, info, check.asked_at)
        cached = check.cached
        if cached is not None and not self._fills.is_missing(cached, 0):
            cached = None
        if outcome.body is None:
            self._take_file(errand, cached, StoredFile(outcome.file_id, text, info.size))
            return
        self._hand_back(errand, was_fetched=True)
        if cached is not None:
            fills = self._fills.expect(cached, range(1), Reservation(run.priority, ahead=True))
            source = _Unwritten(info, outcome.body)
            self._tasks.spawn(self._fills.run(AllowedUrl(parse_url(text)), fills, source))

    def _take_file(self, errand: _Errand, cached: CachedObject | None, file: StoredFile) -> None:
        """``cached`` is the version that lacks this file, if there is one."""
        run, lease = errand.run, errand.run.lease
        self._cache.space.take(file.url, file.length)
        lease.job.fetched_bytes += file.length
        if cached is None:
            self._cache.volume.delete(file)
            self._hand_back(errand)
            return
        self._fills.index(cached, 0, file, True, lease.job, None)
        lease.job.note_sizes([file.length])
        run.manifest.note_ready(file.length, was_fetched=True)
        lease.fetches += 1
        lease.renewed_at = self._clock()
        self._runner.judge_latency(lease, run.first, cached)

    def _hand_back(self, errand: _Errand, *, was_fetched: bool = False) -> None:
        run, text = errand.run, errand.text
        if not run.manifest.is_cancelled:
            prefetch = Prefetch(
                errand.position, text, AllowedUrl(parse_url(text)), was_fetched=was_fetched
            )
            reservation = Reservation(run.priority, ahead=True)
            self._runner.start_entry(run.lease, run.manifest, prefetch, text, reservation)
