"""Direct reads: the daemon says where the files are, and is told afterwards which were read."""

import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from cacheproxy._client.batches import request_for
from cacheproxy._client.blocks import BlockReader
from cacheproxy._client.connections import Answer
from cacheproxy._client.transport import Transport
from cacheproxy._protocol.blockfile import FORMAT
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError, WaitTimeoutError
from cacheproxy._protocol.limits import MAX_LOCATE_REQUEST_BYTES, MAX_LOCATE_URLS
from cacheproxy._protocol.urls import shown

DIRECT_VARIABLE = "CACHEPROXY_DIRECT_READS"

_SWITCH = {
    **dict.fromkeys(("", "1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
# A batch pays one more round trip for its report, which fewer objects do not earn back.
_FEWEST_URLS = 8
_FRUITLESS_GRANTS_TO_REST = 3
_REST_S = 60.0
_SILENCE_S = 10.0


class Grant:
    """One answer of the daemon, for the first ``count`` of the URLs asked for."""

    def __init__(self, fields: dict[str, Any], asked_at: float) -> None:
        self.id: str | None = fields["grant"]
        self.expires_at: float = asked_at + fields["valid_s"]
        self._files: list[list[int] | None] = fields["files"]
        self.count = len(self._files)
        self.tried = 0
        self.failed: list[int] = []
        self._reader = BlockReader.of(fields)
        self.folder = self._reader.folder

    @property
    def was_fruitless(self) -> bool:
        all_failed = len(self.failed) == sum(map(bool, self._files[: self.tried]))
        return all_failed and not self._reader.has_met_the_disk

    def read_next(self, url: str) -> bytes | None:
        """The next object, whose URL this is, or None if it must come over HTTP."""
        index = self.tried
        body = None
        if file := self._files[index]:
            body = self._reader.read(*file[:2])
            if body is None:
                self.failed.append(index)
        self.tried = index + 1
        return body


class Direct:
    """A client's direct reads. Its threads share it, and a race costs at most a request."""

    def __init__(self, transport: Transport, enabled: bool | None) -> None:
        self.transport = transport
        self._enabled = _from_environment() if enabled is None else enabled
        self._fruitless_grants = 0
        # The start of the daemon whose files were of no use, and until when it is not asked.
        self._rest: tuple[str | None, float] = (None, 0.0)
        self._silent_until = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Direct, (self.transport, self._enabled)

    @property
    def is_usable(self) -> bool:
        instance, until = self._rest
        resting = instance == self.transport.instance and time.monotonic() < until
        return self._enabled and not resting

    def read_many(self, urls: Sequence[str], job: str | None) -> list[bytes | None]:
        """Each object's body, or None where it must come over HTTP."""
        bodies: list[bytes | None] = []
        grant = None
        while len(urls) - len(bodies) >= _FEWEST_URLS and self.is_usable:
            wanted = urls[len(bodies) : len(bodies) + MAX_LOCATE_URLS]
            grant = self.locate(wanted, job, grant)
            # No expiry here: the call has begun, and the objects were fresh within it.
            bodies += map(grant.read_next, wanted[: grant.count])
        if (report := self._conclude(grant)) is not None:
            # The connection has only just been used, so it is as good as sure to be open.
            self.transport.tell("/v1/locate", {"report": report})
        return bodies + [None] * (len(urls) - len(bodies))

    def locate(
        self, urls: Sequence[str], job: str | None, used: Grant | None, *, in_order: bool = False
    ) -> Grant:
        """Ask for the next files, and report on the ``used`` grant in the same request."""
        options = {
            "format": FORMAT,
            "job": job,
            "in_order": in_order,
            "report": self._conclude(used),
        }
        _, body = request_for(urls, options, MAX_LOCATE_REQUEST_BYTES)
        asked_at = time.monotonic()
        text = self.transport.fetch("POST", "/v1/locate", Answer.read_rest, body=body)
        return Grant(json.loads(text), asked_at)

    def locate_ahead(
        self, urls: Sequence[str], job: str, used: Grant | None
    ) -> Callable[[], Grant | None]:
        """The same for a run that is not yet due. Call the result once, for the grant if any."""
        report = self._conclude(used)
        options = {"format": FORMAT, "job": job, "in_order": True, "ahead": True, "report": report}
        _, body = request_for(urls, options, MAX_LOCATE_REQUEST_BYTES)
        asked_at, pid = time.monotonic(), os.getpid()
        collect = self.transport.ask_ahead("/v1/locate", body)

        def grant() -> Grant | None:
            if (text := collect()) is not None:
                return Grant(json.loads(text), asked_at)
            if pid == os.getpid():
                self._send_report(report)
            return None

        return grant

    def report(self, used: Grant | None) -> None:
        self._send_report(self._conclude(used))

    def post_if_possible(self, path: str, request: dict[str, Any]) -> None:
        """For a report. The bytes are good without it, and a lost daemon has lost its counts."""
        if time.monotonic() >= self._silent_until:
            try:
                self.transport.call("POST", path, request, patient=False)
            except WaitTimeoutError:
                # Or each file that is closed would wait for a suspended daemon in its turn.
                self._silent_until = time.monotonic() + _SILENCE_S
            except CacheProxyError:
                pass

    def _send_report(self, report: dict[str, Any] | None) -> None:
        if report is not None:
            self.post_if_possible("/v1/locate", {"report": report})

    def note_fruitful(self) -> None:
        self._fruitless_grants = 0

    def note_fruitless(self, folder: str) -> None:
        self._fruitless_grants += 1
        if self._fruitless_grants >= _FRUITLESS_GRANTS_TO_REST or not os.access(folder, os.X_OK):
            self._rest = (self.transport.instance, time.monotonic() + _REST_S)

    def _conclude(self, used: Grant | None) -> dict[str, Any] | None:
        if used is None or used.id is None:
            return None
        if used.failed and used.was_fruitless:
            self.note_fruitless(used.folder)
        else:
            self.note_fruitful()
        return {"grant": used.id, "tried": used.tried, "failed": used.failed}


def _from_environment() -> bool:
    text = os.environ.get(DIRECT_VARIABLE, "")
    if (enabled := _SWITCH.get(text.strip().lower())) is None:
        raise InvalidRequestError(f"{DIRECT_VARIABLE} is {shown(text)}: set it to 0 or 1")
    return enabled
