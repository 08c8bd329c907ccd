"""Direct reads: the daemon says where the files are, and is told afterwards which were read."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cacheproxy._client.arguments import Entry, to_wire
from cacheproxy._client.batches import request_for
from cacheproxy._client.connections import Answer
from cacheproxy._client.grants import Grant
from cacheproxy._client.transport import Transport
from cacheproxy._protocol.blockfile import BLOCK_BYTES, FORMAT
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError, WaitTimeoutError
from cacheproxy._protocol.limits import MAX_LOCATE_REQUEST_BYTES, MAX_LOCATE_URLS
from cacheproxy._protocol.urls import shown

log = logging.getLogger("cacheproxy")

DIRECT_VARIABLE = "CACHEPROXY_DIRECT_READS"

_PATH = "/v1/locate"
_SWITCH = {
    **dict.fromkeys(("", "1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
# A batch pays one more round trip for its report, which fewer objects do not earn back.
_FEWEST_URLS = 8
_FRUITLESS_GRANTS_TO_REST = 3
_REST_S = 60.0
_READS_NEAR_A_LARGE_ONE = 8
_SILENCE_S = 10.0


class Direct:
    """A client's direct reads. Its threads share it, and a race costs at most a request."""

    def __init__(self, transport: Transport, enabled: bool | None) -> None:
        self.transport = transport
        self._enabled = _from_environment() if enabled is None else enabled
        self._fruitless_grants = 0
        # The start of the daemon whose files were of no use, and until when it is not asked.
        self._rest: tuple[str | None, float] = (None, 0.0)
        self._silent_until = 0.0
        # The last batch came from the disk, so the next is likely to.
        self._is_on_disk = False
        self._reads_to_locate = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Direct, (self.transport, self._enabled)

    @property
    def is_enabled(self) -> bool:
        return self._enabled

    @property
    def is_usable(self) -> bool:
        instance, until = self._rest
        resting = instance == self.transport.instance and time.monotonic() < until
        return self._enabled and not resting

    @property
    def expects_large(self) -> bool:
        """Alone, only a large object earns back the requests for its files."""
        return self._reads_to_locate > 0 and self.is_usable

    def note_size(self, size: int) -> None:
        """Of an object that was opened, or read alone."""
        is_large = size > BLOCK_BYTES
        self._reads_to_locate = _READS_NEAR_A_LARGE_ONE if is_large else self._reads_to_locate - 1

    def read_many(self, entries: Sequence[Entry], job: str | None) -> list[bytes | None]:
        """Each entry's body, or None where it must come over HTTP."""
        return self.read(entries, job) if len(entries) >= _FEWEST_URLS else [None] * len(entries)

    def read(self, entries: Sequence[Entry], job: str | None) -> list[bytes | None]:
        """The same, however few they are."""
        bodies: list[bytes | None] = []
        grant, on_disk = None, []
        while len(bodies) < len(entries) and self.is_usable:
            wanted = entries[len(bodies) : len(bodies) + MAX_LOCATE_URLS]
            grant = self.locate(wanted, job, self.conclude([grant]), load=self._is_on_disk)
            first = len(bodies)
            # No expiry here: the call has begun, and the objects were fresh within it.
            bodies += map(grant.read_next, wanted[: grant.count])
            on_disk += [first + place for place in grant.on_disk]
        while on_disk and self.is_usable:
            wanted = [entries[place] for place in on_disk[:MAX_LOCATE_URLS]]
            grant = self.locate(wanted, job, self.conclude([grant]), load=True)
            for place in on_disk[: grant.count]:
                bodies[place] = grant.read_next(entries[place])
            del on_disk[: grant.count]
        if grant is not None:
            self._is_on_disk = grant.loads > 0 and 2 * grant.count > min(
                len(entries), MAX_LOCATE_URLS
            )
            # The connection has only just been used, so it is as good as sure to be open.
            self.send(self.conclude([grant]), waits=bool(grant.reader.unsound))
        return bodies + [None] * (len(entries) - len(bodies))

    def locate(
        self, entries: Sequence[Entry], job: str | None, news: dict[str, Any], **options: Any
    ) -> Grant:
        """Ask for the next files, and give the ``news`` of earlier ones in the same request."""
        body, asked_at = _request(entries, job, news | options), time.monotonic()
        text = self.transport.fetch("POST", _PATH, Answer.read_rest, body=body)
        return Grant(json.loads(text), asked_at, may_load=options.get("load", False))

    def locate_ahead(
        self, entries: Sequence[Entry], job: str, news: dict[str, Any], *, load: bool
    ) -> Callable[[], Grant | None]:
        """The same for a run that is not yet due. Call the result once, for the grant if any."""
        body = _request(entries, job, {**news, "in_order": True, "ahead": True, "load": load})
        asked_at, pid = time.monotonic(), os.getpid()
        collect = self.transport.ask_ahead(_PATH, body)

        def grant() -> Grant | None:
            if (text := collect()) is not None:
                return Grant(json.loads(text), asked_at, may_load=load)
            if pid == os.getpid():
                self.send(news)
            return None

        return grant

    def conclude(self, used: Iterable[Grant | None]) -> dict[str, Any]:
        """What the daemon is to be told of these grants."""
        reports = []
        for grant in filter(None, used):
            if grant.has_hung:
                log.warning("the cache's disk hangs, so reads go through the daemon for a minute")
                self._start_rest()
            if grant.reader.has_read:
                self._fruitless_grants = 0
            elif len(grant.failed) > len(grant.on_disk):
                self.note_fruitless(grant)
            if grant.id is not None:
                reports.append(grant.report())
        return {"reports": reports} if reports else {}

    def send(self, news: dict[str, Any], *, waits: bool = True) -> None:
        """The bytes are good without it, and a lost daemon has lost its counts."""
        if not news or time.monotonic() < self._silent_until:
            return
        if not waits:
            self.transport.tell(_PATH, {**news, "format": FORMAT})
            return
        try:
            self.transport.call("POST", _PATH, {**news, "format": FORMAT}, patient=False)
        except WaitTimeoutError:
            # Or each file that is closed would wait for a suspended daemon in its turn.
            self._silent_until = time.monotonic() + _SILENCE_S
        except CacheProxyError:
            pass

    def note_fruitless(self, grant: Grant) -> None:
        """None of its files could be read."""
        self._fruitless_grants += 1
        is_in_reach = any(os.access(folder, os.X_OK) for folder in grant.reader.folders)
        if self._fruitless_grants >= _FRUITLESS_GRANTS_TO_REST or not is_in_reach:
            self._start_rest()

    def _start_rest(self) -> None:
        self._rest = (self.transport.instance, time.monotonic() + _REST_S)


def _request(entries: Sequence[Entry], job: str | None, options: dict[str, Any]) -> bytes:
    options = {"format": FORMAT, "user": os.geteuid(), "job": job, **options}
    wired = [entry if type(entry) is str else to_wire(entry) for entry in entries]
    return request_for(wired, options, MAX_LOCATE_REQUEST_BYTES)[1]


def _from_environment() -> bool:
    text = os.environ.get(DIRECT_VARIABLE, "")
    if (enabled := _SWITCH.get(text.strip().lower())) is None:
        raise InvalidRequestError(f"{DIRECT_VARIABLE} is {shown(text)}: set it to 0 or 1")
    return enabled
