"""One daemon: its parts wired together, started, drained and closed in order."""

import asyncio
import logging
import resource
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

import msgspec

from cacheproxy import __version__
from cacheproxy._daemon.config.table import SETTINGS, Settings
from cacheproxy._daemon.origin.endpoints import locate
from cacheproxy._daemon.origin.identity import check_named_credentials, identity_of
from cacheproxy._daemon.origin.registry import endpoint_of, located
from cacheproxy._daemon.peers.cluster import Membership
from cacheproxy._daemon.server.connections import Connections, connection_limit
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.gcs.front import GcsFront
from cacheproxy._daemon.server.guards import CheckToken, Gate, Guards
from cacheproxy._daemon.server.history import History
from cacheproxy._daemon.server.hosts import Hosts
from cacheproxy._daemon.server.listener import Front, Listener
from cacheproxy._daemon.server.native.front import MonitorFront, NativeFront
from cacheproxy._daemon.server.s3.front import S3Front
from cacheproxy._daemon.server.signatures import check_bearer, check_signature
from cacheproxy._daemon.service import CacheService
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.sockets import bind, url_of
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._daemon.tls import Certificate
from cacheproxy._protocol.urls import STORES, printable

log = logging.getLogger(__name__)

# For the handlers of aborted connections to clean up.
_HANDLER_EXIT_S = 5.0


class Port(NamedTuple):
    # Its key among the addresses in the daemon's status.
    name: str
    setting: str
    front: Callable[[Context], Front]
    # None for a port that tells no secret, and so has neither token nor TLS.
    check_token: CheckToken | None
    public: frozenset[str] = frozenset()


PORTS = (
    Port("http", "listen", NativeFront, check_bearer, NativeFront.probes | {"/"}),
    Port("s3", "s3-listen", S3Front, check_signature),
    Port("gcs", "gcs-listen", GcsFront, check_bearer),
    Port("metrics", "metrics-listen", MonitorFront, None, NativeFront.probes),
)


@asynccontextmanager
async def serving(
    settings: Settings, *, clock: Callable[[], float] | None = None
) -> AsyncIterator[Context]:
    """Serve until the context ends, then cut off what is left and save. See ``drain``."""
    async with AsyncExitStack() as stack:
        # Ports come first: a busy one fails before the folder is touched, and clients that
        # connect while the service starts wait in the backlog.
        addresses = {port: getattr(settings, SETTINGS[port.setting].field) for port in PORTS}
        sockets = {
            port: stack.enter_context(bind(f"--{port.setting}", address, settings.socket_mode))
            for port, address in addresses.items()
            if address is not None
        }
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tcp = {port: s for port, s in sockets.items() if s.family != socket.AF_UNIX}
        tls, certificate = {}, None
        if settings.tls_cert is not None:
            certificate = Certificate(settings.tls_cert, settings.tls_key)
            tasks.spawn(certificate.follow_renewals())
            tls = {port: certificate.context for port in tcp if port.check_token}

        own_ports = tuple(bound.getsockname()[1] for bound in tcp.values())
        fixed = await asyncio.to_thread(located, settings.service.with_own_ports(own_ports))
        urls = {port.name: url_of(s, secure=port in tls) for port, s in sockets.items()}
        membership = Membership(
            settings.peers, settings.advertise, urls["http"], settings.tls_cert, settings.token
        )
        service = CacheService(fixed, clock, membership if settings.peers else None)
        origin_access = await asyncio.to_thread(describe_origins, service.settings)
        await service.start()
        stack.push_async_callback(service.close)
        service.join_cluster()

        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        connections = Connections(connection_limit(descriptors))
        context = Context(
            service=service,
            connections=connections,
            guards=Guards(connections, token=settings.token),
            history=History(service.counters),
            version=__version__,
            addresses=urls,
            origin_access=origin_access,
            certificate=certificate,
        )
        tasks.spawn(context.history.record())

        accepting: dict[Listener, asyncio.Server] = {}
        stack.push_async_callback(_close, accepting, connections)
        for port, bound in sockets.items():
            beyond_loopback = port in tcp and not addresses[port].is_loopback
            hosts = Hosts(settings.allow_hosts, beyond_loopback=beyond_loopback)
            gate = Gate(context.guards, hosts, port.check_token, port.public)
            context.guards.gates.append(gate)
            listener = Listener(port.front(context), gate, connections)
            accepting[listener] = await listener.accept(bound.dup(), tls.get(port))
            bound.close()
        yield context


def check(settings: Settings) -> None:
    """Raise what a start would for the files and endpoints that the settings name. It blocks."""
    describe_origins(located(settings.service.with_own_ports(())))
    if settings.tls_cert is not None:
        Certificate(settings.tls_cert, settings.tls_key)


async def drain(context: Context, timeout_s: float) -> None:
    """Refuse new requests, and give those under way some time to end."""
    context.guards.stopping = True
    try:
        async with asyncio.timeout(timeout_s):
            await context.connections.drained()
    except TimeoutError:
        log.warning("cutting off %d answers after %g s", context.connections.busy, timeout_s)


async def _close(accepting: dict[Listener, asyncio.Server], connections: Connections) -> None:
    for server in accepting.values():
        server.close()
    await asyncio.sleep(0)  # A connection is reported one turn after it is accepted.
    connections.abort_all()
    for listener in accepting:
        await listener.shutdown(_HANDLER_EXIT_S)


def describe_origins(settings: ServiceSettings) -> dict[str, Any]:
    """Raises ``StartupError``."""
    access: dict[str, Any] = {"buckets": {}}
    for name, origin in settings.origins().items():
        check_named_credentials(origin.table)
        entry = {
            "endpoint": endpoint_of(origin, name[:2]),
            "identity": identity_of(origin, name[:2]),
        }
        if partition := locate(origin, name[:2]).partition:
            entry["partition"] = partition
        if name in STORES:
            access[name] = entry
        else:
            table = msgspec.to_builtins(origin.table, enc_hook=lambda path: printable(str(path)))
            payer = {key: getattr(origin, key) for key in ("requester_pays", "gcs_billing_project")}
            access["buckets"][name] = {**entry, "table": table, "payer": payer}
    return access
