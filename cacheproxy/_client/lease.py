"""Keeps a job alive in the daemon: posts its manifests again after a restart or an expiry.

Only the process that made a lease acts on it. A forked copy never takes the lock, which it may
have inherited in the locked state.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from urllib.parse import quote

from cacheproxy._client.arguments import WireEntry, job_name
from cacheproxy._client.holds import hold, release
from cacheproxy._client.manifest import PART_ENTRIES, Manifest
from cacheproxy._client.progress import ManifestStatus
from cacheproxy._client.transport import Transport
from cacheproxy._protocol.errors import CacheProxyError, ConflictError, ManifestNotFoundError
from cacheproxy._protocol.limits import MAX_JOB_NAME_CHARS

CHECK_INTERVAL_S = 2.0

_MAX_LOSSES = 5
_MAX_LABEL_CHARS = MAX_JOB_NAME_CHARS - 20


class Lease:
    """A job's name and its manifests, one for each epoch that is not yet read."""

    def __init__(self, transport: Transport, label: str) -> None:
        # Not from `random`, whose seeded state belongs to the trainer and is equal on all ranks.
        self.name = f"{job_name(label, _MAX_LABEL_CHARS)}-{os.urandom(6).hex()}"
        self.closed = False
        # The last read made for this job since the daemon last told us the reader's position.
        self.last_read: WireEntry | None = None
        self._transport = transport
        self._path = f"/v1/jobs/{quote(self.name, safe='')}"
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._manifests: list[Manifest] = []
        self._checked_at = time.monotonic()
        self._instance = transport.instance

    @property
    def owned(self) -> bool:
        return self._pid == os.getpid()

    @property
    def newest(self) -> Manifest:
        return self._manifests[-1]

    def post(self, entries: Iterator[WireEntry], *, paced: bool) -> None:
        """Post the next epoch."""
        first_part = list(islice(entries, PART_ENTRIES))
        with self._lock:
            self._require_open()
            # Lost epochs go first: the daemon takes the order of posting for that of reading.
            self._recovering(self._poll_live, patient=True)
            manifest = Manifest(self._transport, self.name, paced=paced)
            manifest.add(first_part)
            manifest.send(patient=True)
            self._manifests = [*(older for older in self._manifests if older.live), manifest]
            self._instance = self._instance or self._transport.instance
            hold(self._transport, self._path)
        self.extend(entries)

    def extend(self, entries: Iterator[WireEntry]) -> None:
        """Append to the newest epoch. The caller's iterator runs outside the lock."""
        while part := list(islice(entries, PART_ENTRIES)):
            with self._lock:
                self._require_open()
                self.newest.add(part)
                self._recovering(self.newest.send, patient=True)

    def status(self) -> ManifestStatus:
        """The newest epoch's progress."""
        with self._lock:
            if not self.closed:
                self._recovering(self._poll_all, patient=True)
            status = self.newest.status
        assert status is not None
        return replace(status, state="cancelled") if self.closed else status

    def mark_read(self, position: int) -> None:
        """For a reader that knows its exact position in the newest epoch."""
        with self._lock:
            self.newest.mark_read(position)

    def keep_alive(self) -> None:
        """Check now and then that the daemon still has the job. Cheap, and never raises."""
        now = time.monotonic()
        restarted = self._instance != self._transport.instance
        if not restarted and now < self._checked_at + CHECK_INTERVAL_S:
            return
        if self.closed or not self.owned or not self._lock.acquire(blocking=False):
            return
        try:
            # Reads work without the manifest, and report an absent daemon themselves.
            with suppress(CacheProxyError):
                self._recovering(self._poll_live, patient=False)
        finally:
            self._checked_at, self._instance = time.monotonic(), self._transport.instance
            self._lock.release()

    def close(self) -> None:
        """End the job. It takes no lock, since the garbage collector may be the caller."""
        if self.owned and not self.closed:
            self.closed = True
            self._delete_job()

    def _delete_job(self) -> None:
        # A daemon that is gone has forgotten the job, and one that is busy lets it expire.
        with suppress(CacheProxyError):
            self._transport.call("DELETE", self._path, patient=False)
        release(self._path)

    def _require_open(self) -> None:
        if self.closed:
            raise ConflictError(f"the job {self.name!r} was cancelled: call client.prefetch again")

    def _poll_live(self, *, patient: bool) -> None:
        if any(manifest.live for manifest in self._manifests):
            self._poll_all(patient=patient)

    def _poll_all(self, *, patient: bool) -> None:
        """Learn the reader's position, and forget the epochs that it has left behind."""
        kept = [self.newest]
        status = self.newest.poll(patient=patient)
        for older in reversed(self._manifests[:-1]):
            if status.read:
                break
            # The newest is there, so the job was not lost: the daemon is done with this epoch.
            with suppress(ManifestNotFoundError):
                status = older.poll(patient=patient)
                kept.insert(0, older)
        self._manifests = kept
        self.last_read = None

    def _recovering(self, action: Callable[..., None], *, patient: bool) -> None:
        """Do ``action``, and post the job again if the daemon turns out to have lost it."""
        for losses in range(_MAX_LOSSES):
            try:
                # Also finishes a posting that an earlier failure left half done.
                for manifest in self._manifests:
                    manifest.send(patient=patient)
                action(patient=patient)
                if losses:
                    hold(self._transport, self._path)
                break
            except ManifestNotFoundError:
                if losses == _MAX_LOSSES - 1:
                    raise
                if self.closed or not self._mark_lost():
                    break
        if self.closed:
            # Another thread closed the job meanwhile, and our post may have come after that.
            self._delete_job()

    def _mark_lost(self) -> bool:
        """Prepare to post again. False if nothing is left to post."""
        live = [manifest for manifest in self._manifests if manifest.live]
        if not live:
            return False
        entry, self.last_read = self.last_read, None
        if entry is not None:
            live[0].mark_read_through(entry)
        self._manifests = live if self.newest in live else [*live, self.newest]
        for manifest in self._manifests:
            manifest.mark_lost()
        return True


class Leases:
    """A client's live jobs. One whose handle is dropped runs on, but is not posted again."""

    def __init__(self) -> None:
        self._by_name: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[type["Leases"], tuple[()]]:
        return Leases, ()

    def add(self, lease: Lease) -> None:
        self._by_name[lease.name] = lease

    def note_read(self, job: str | None, entry: WireEntry) -> None:
        if job is not None and (lease := self._by_name.get(job)):
            lease.last_read = entry

    def keep_alive(self) -> None:
        # valuerefs() is a copy, so other threads may add jobs meanwhile.
        for reference in self._by_name.valuerefs():
            if lease := reference():
                lease.keep_alive()
