"""The paths of the daemon's own files. A process holds them by one connection for each daemon.

Threads share all this with no lock, which a fork could inherit. A race costs at most a request.
"""

import logging
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from cacheproxy._client import holds
from cacheproxy._client.address import Address
from cacheproxy._client.transport import Transport
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.limits import MAX_PATHS_AHEAD, PATH_AHEAD_S
from cacheproxy._protocol.urls import check_url, shown

log = logging.getLogger("cacheproxy")

_FEWEST_AHEAD = 8
_REST_S = 60.0


class _File(NamedTuple):
    url: str
    # The hard link, which is what the caller gets.
    path: str
    # The cache's own name for it, which goes as soon as the version is known to be replaced.
    source: str
    size: int
    seal_ns: int
    owner: int
    current_until: float

    def is_intact(self) -> bool:
        try:
            found = os.stat(self.path)
        except OSError:
            return False
        return (found.st_size, found.st_mtime_ns, found.st_uid) == self[3:6]

    def is_current(self) -> bool:
        is_in_time = time.monotonic() < self.current_until
        return is_in_time and os.access(self.source, os.F_OK) and self.is_intact()


class _Holder:
    def __init__(self) -> None:
        self.route = f"/v1/paths/{secrets.token_hex(12)}"
        # Libraries ask several times for a path that they read once.
        self._last: _File | None = None
        self._last_url = ""
        # By URL, the files that came before they were asked for, and those used since.
        self._ahead: dict[str, _File] = {}
        self._used: list[str] = []
        self._hits = 0
        self._blind_until = 0.0
        self._has_warned = False
        self._reports_at_exit = False

    def bare_path(self, transport: Transport, url: str, siblings: Sequence[str]) -> str | None:
        if (last := self._last) is not None and last.url == url and last.is_current():
            return last.path
        before, self._last_url = self._last_url, url
        if (file := self._ahead.pop(url, None)) is not None and file.is_current():
            self._last = file
            self._used.append(url)
            self._hits += 1
            if not self._ahead:
                self._report(transport)  # The epoch may end here.
            return file.path
        # A loader's worker reads only its own batches of what comes.
        window = min(MAX_PATHS_AHEAD, max(_FEWEST_AHEAD, 2 * self._hits))
        coming = _following(siblings, before, url)[:window]
        asked = {"url": url, "ahead": window, "coming": coming, "used": self._take_used()}
        if not (files := self.ask(transport, asked)):
            return None
        self._last = files[0]
        if files[1:]:
            self._ahead, self._hits = {file.url: file for file in files[1:]}, 0
            self._report_at_exit(transport)
        return files[0].path

    def ask(self, transport: Transport, request: dict[str, Any]) -> list[_File]:
        """The file and any that come ahead, or none if the caller must make a copy."""
        url, asked_at = request["url"], time.monotonic()
        check_url(url)
        if asked_at < self._blind_until:
            return []
        answer = transport.call_slow("POST", self.route, request)
        if not answer["files"]:
            self._warn(url, answer["reason"])
            return []
        owner, first_s = answer["owner"], answer["valid_s"]
        files = [
            _File(
                text, _unquoted(path), _unquoted(source), size, seal_ns, owner, asked_at + valid_s
            )
            for at, (text, path, source, size, seal_ns) in enumerate(answer["files"])
            for valid_s in [PATH_AHEAD_S if at else first_s]
        ]
        if not os.access(files[0].path, os.R_OK):
            self._blind_until = time.monotonic() + _REST_S
            self._warn(url, f"this process cannot read {os.path.dirname(files[0].path)}")
            return []
        if not answer["held"]:
            holds.hold(transport, f"{self.route}/hold", beyond_limit=True)
        if not files[0].is_intact():
            self._warn(url, "its file has just been changed")
            return []
        return files

    def tell(self, transport: Transport, request: dict[str, Any]) -> None:
        """A daemon that is lost has lost its counts and its holds too."""
        with suppress(CacheProxyError):
            transport.call("POST", self.route, request, patient=False)

    def _report(self, transport: Transport) -> None:
        if used := self._take_used():
            self.tell(transport, {"used": used})

    def _take_used(self) -> list[str]:
        used, self._used = self._used, []
        return used[:MAX_PATHS_AHEAD]

    def _report_at_exit(self, transport: Transport) -> None:
        if not self._reports_at_exit:
            # Unlike atexit, this also runs in a loader's worker.
            from multiprocessing.util import Finalize

            self._reports_at_exit = True
            Finalize(None, self._report, [transport], exitpriority=0)

    def _warn(self, url: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "the path of %s, and maybe of others, is a copy, since %s", shown(url), reason
            )


_holders: dict[Address, _Holder] = {}
os.register_at_fork(after_in_child=_holders.clear)


def bare_path(transport: Transport, url: str, siblings: Sequence[str]) -> str | None:
    """For a caller that never says when it is done. ``siblings`` were listed with ``url``."""
    return _holder_of(transport).bare_path(transport, url, siblings)


@contextmanager
def held_path(
    transport: Transport | None,
    request: dict[str, Any],
    private_copy: AbstractContextManager[str],
) -> Iterator[str]:
    """The shared file until the block ends. Failing that, or with no transport, the copy."""
    if transport is not None:
        holder, token, pid = _holder_of(transport), secrets.token_hex(8), os.getpid()
        try:
            if files := holder.ask(transport, {**request, "keep": token}):
                yield files[0].path
                return
        finally:
            if pid == os.getpid():
                holder.tell(transport, {"release": [token]})
    with private_copy as path:
        os.chmod(path, 0o400)
        yield path


def _holder_of(transport: Transport) -> _Holder:
    return _holders.get(transport.address) or _holders.setdefault(transport.address, _Holder())


def _following(siblings: Sequence[str], before: str, url: str) -> Sequence[str]:
    """Only for a reader that goes through them in order."""
    with suppress(ValueError):
        at = siblings.index(url)
        if not at or siblings[at - 1] == before:
            return siblings[at + 1 :]
    return ()


def _unquoted(path: str) -> str:
    return os.fsdecode(unquote_to_bytes(path)) if "%" in path else path
