"""A daemon that is running, as its status describes it."""

import errno
import shlex
import time
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import urlsplit

from cacheproxy._client.address import DEFAULT_URL, find_address
from cacheproxy._client.client import Client
from cacheproxy._launch.activity import Status
from cacheproxy._protocol.access import access_of
from cacheproxy._protocol.endpoints import is_loopback
from cacheproxy._protocol.errors import DaemonUnavailableError

_TIMEOUT_S = 30.0
_NOBODY_LISTENS = (errno.ECONNREFUSED, errno.ENOENT)


@dataclass(frozen=True)
class Running:
    url: str
    # None leaves it to the client's variables.
    token: str | None = field(repr=False)
    status: Status

    @classmethod
    def at(cls, url: str | None, token: str | None = None) -> Self:
        with Client(url, token=token, timeout=_TIMEOUT_S, reconnect_timeout=1.5) as client:
            return cls(client.url, token, client._transport.call("GET", "/v1/status"))

    @classmethod
    def find(cls, url: str, token: str | None) -> Self | None:
        """None if nothing listens there, or once a daemon that was stopping has gone."""
        deadline = time.monotonic() + _TIMEOUT_S
        while is_listening(url):
            with Client(url, token=token, timeout=_TIMEOUT_S, reconnect_timeout=0) as client:
                try:
                    return cls(client.url, token, client._transport.call("GET", "/v1/status"))
                except DaemonUnavailableError:
                    is_ours = client._transport.instance is not None
                    if (not is_ours and is_listening(url)) or time.monotonic() > deadline:
                        raise
            time.sleep(0.1)
        return None

    def refresh(self) -> Self:
        return replace(self, status=self.at(self.url, self.token).status)

    def client(self) -> Client:
        return Client(self.url, token=self.token)

    def command(self, name: str) -> str:
        """The command line that means this daemon."""
        proxy = [] if self.url == DEFAULT_URL else ["--proxy", self.url]
        return shlex.join(["cacheproxy", name, *proxy])

    @property
    def instance(self) -> str:
        return str(self.status["instance"])

    @property
    def pid(self) -> int:
        return int(self.status["pid"])

    @property
    def needs_token(self) -> bool:
        return bool(self.status["access"]["token"])

    @property
    def readable(self) -> tuple[str, ...]:
        """Empty for everything."""
        return tuple(self.status["access"]["allow"])

    @property
    def writable(self) -> tuple[str, ...]:
        return tuple(self.status["access"]["allow_write"])

    @property
    def buckets(self) -> dict[str, dict[str, Any]]:
        """Those with settings of their own, by URL. The first release has none."""
        return dict(self.status["access"].get("buckets", {}))

    def origin(self, name: str) -> str:
        """``name`` is a store, or the URL of a bucket."""
        return str(access_of(self.status, name)["endpoint"])

    def identity(self, name: str) -> str:
        return str(access_of(self.status, name)["identity"])

    @property
    def is_local(self) -> bool:
        return not self.url.startswith("http") or is_loopback(urlsplit(self.url).hostname)

    def front(self, name: str) -> str | None:
        """Where a client reaches the "s3" or "gcs" protocol. None unless that is on a TCP port."""
        url: str = self.status["addresses"].get(name, "")
        if not url.startswith("http"):
            return None
        parts = urlsplit(url)
        is_everywhere = parts.hostname in ("0.0.0.0", "::")
        if not self.url.startswith("http"):
            loopback = "[::1]" if parts.hostname == "::" else "127.0.0.1"
            return f"{parts.scheme}://{loopback}:{parts.port}" if is_everywhere else url
        if (
            is_everywhere
            or url.rpartition(":")[0] == self.status["addresses"]["http"].rpartition(":")[0]
        ):
            # By the name that reached the daemon, which its certificate and its Host check know.
            return f"{self.url.rpartition(':')[0]}:{parts.port}"
        return url if self.is_local or not is_loopback(parts.hostname) else None


def is_listening(url: str) -> bool:
    """Any failure but a plain refusal counts as yes, and is left for a request to explain."""
    try:
        find_address(url).connect(2.0, 2.0).close()
    except OSError as error:
        return error.errno not in _NOBODY_LISTENS
    return True
