"""What every request must pass before a front sees it. Which objects it may touch is the
service's decision."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from aiohttp import hdrs, web

from cacheproxy._daemon.origin.pool import USER_AGENT
from cacheproxy._daemon.server.connections import Connections
from cacheproxy._daemon.server.hosts import FETCH_SITE, Hosts, follows_a_link, from_another_site
from cacheproxy._daemon.server.statuses import LoopError, UnauthenticatedError
from cacheproxy._protocol.errors import AccessDeniedError, DaemonUnavailableError
from cacheproxy._protocol.urls import shown

log = logging.getLogger(__name__)

Guard = Literal["host", "cross_site", "token"]
# Raises ``UnauthenticatedError`` unless the request proves that its sender has the token.
CheckToken = Callable[[web.BaseRequest, bytes], None]


class Guards:
    """What the gates of one daemon share."""

    def __init__(self, connections: Connections, *, token: str | None) -> None:
        self.stopping = False
        self.connections = connections
        self.token = None if token is None else token.encode()
        self.refusals: dict[Guard, int] = {"host": 0, "cross_site": 0, "token": 0}
        self.gates: list[Gate] = []
        # A connection that passed the guards of an earlier generation must pass them again.
        self.generation = 0

    def reconfigure(self, token: str | None, allowed_hosts: tuple[str, ...]) -> None:
        self.token = None if token is None else token.encode()
        self.generation += 1
        for gate in self.gates:
            gate.allow_hosts(allowed_hosts)

    def check_serving(self) -> None:
        if self.stopping:
            raise DaemonUnavailableError("the daemon is stopping: try again once it has restarted")


@dataclass(slots=True)
class Gate:
    """The guards of one port. A cached read passes here, so the usual case is a few look-ups."""

    guards: Guards
    hosts: Hosts
    check_token: CheckToken | None
    # These paths tell only of health, or hold no data. They need no token, and answer while the
    # daemon stops.
    public: frozenset[str]
    _last_host: str | None = None

    def allow_hosts(self, allowed: tuple[str, ...]) -> None:
        self.hosts = Hosts(allowed, beyond_loopback=self.hosts.beyond_loopback)
        self._last_host = None

    def check(self, request: web.BaseRequest) -> None:
        """Raise the refusal, if any."""
        headers = request.headers
        # Only a browser can be misled, and a browser always sends a Host.
        if (host := headers.get(hdrs.HOST)) != self._last_host and host is not None:
            if host not in self.hosts:
                refusal = AccessDeniedError(
                    f"this daemon does not answer to the host {shown(host, 80)}: use localhost or "
                    "the address that it listens on, or start it with --allow-host NAME"
                )
                raise self._noted("host", request, refusal)
            self._last_host = host
        if FETCH_SITE in headers or hdrs.ORIGIN in headers or hdrs.REFERER in headers:
            self._check_site(request)
        if request.raw_path in self.public:
            return
        if self.guards.token is not None and self.check_token is not None:
            try:
                self.check_token(request, self.guards.token)
            except UnauthenticatedError as error:
                raise self._noted("token", request, error) from None
        if headers.get(hdrs.USER_AGENT) == USER_AGENT:
            raise LoopError(
                "the daemon's origin leads back to the daemon: point --s3-endpoint and "
                "--gcs-endpoint at the real store"
            )
        self.guards.check_serving()
        self.guards.connections.check_room()

    def _check_site(self, request: web.BaseRequest) -> None:
        headers, is_page = request.headers, request.raw_path == "/" and "/" in self.public
        if from_another_site(headers) and not (is_page and follows_a_link(headers)):
            refusal = AccessDeniedError(
                "a page on another site made this request, and the daemon serves none: "
                "use a client, or type the address into the browser"
            )
            raise self._noted("cross_site", request, refusal)

    def _noted(self, guard: Guard, request: web.BaseRequest, error: Exception) -> Exception:
        self.guards.refusals[guard] += 1
        peer = request.remote or "a Unix socket"
        log.warning("refused a request from %s: %s", peer, error, extra={"guard": guard})
        return error
