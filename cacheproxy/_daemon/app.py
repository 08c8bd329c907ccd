"""One daemon: its parts wired together, started, drained and closed in order."""

import asyncio
import logging
import resource
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from cacheproxy import __version__
from cacheproxy._daemon.config.table import Settings
from cacheproxy._daemon.config.values import Address
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.metrics import register_metrics
from cacheproxy._daemon.origin.identity import identity_of
from cacheproxy._daemon.origin.registry import endpoint_of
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
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._daemon.sockets import bind, url_of
from cacheproxy._daemon.tls import Certificate
from cacheproxy._protocol.urls import STORES

log = logging.getLogger(__name__)


class Port(NamedTuple):
    # Its key among the addresses in the daemon's status.
    name: str
    flag: str
    address: Callable[[Settings], Address | Path | None]
    front: Callable[[Context], Front]
    # None for a port that tells no secret, and so has neither token nor TLS.
    check_token: CheckToken | None
    page: str | None = None


PORTS = (
    Port("http", "--listen", lambda s: s.listen, NativeFront, check_bearer, page="/"),
    Port("s3", "--s3-listen", lambda s: s.s3_listen, S3Front, check_signature),
    Port("gcs", "--gcs-listen", lambda s: s.gcs_listen, GcsFront, check_bearer),
    Port("metrics", "--metrics-listen", lambda s: s.metrics_listen, MonitorFront, None),
)


@asynccontextmanager
async def serving(
    settings: Settings, *, clock: Callable[[], float] | None = None
) -> AsyncIterator[Context]:
    """Serve until the context ends, then cut off what is left and save. See ``drain``."""
    async with AsyncExitStack() as stack:
        # Ports come first: a busy one fails before the folder is touched, and clients that
        # connect while the service starts wait in the backlog.
        sockets = {
            port: stack.enter_context(bind(port.flag, address, settings.socket_mode))
            for port in PORTS
            if (address := port.address(settings)) is not None
        }
        tcp = {port: s for port, s in sockets.items() if s.family != socket.AF_UNIX}
        tls = {}
        if settings.tls_cert is not None:
            certificate = Certificate(settings.tls_cert, settings.tls_key)
            await stack.enter_async_context(in_background(certificate.follow_renewals()))
            tls = {port: certificate.context for port in tcp if port.check_token}

        own_ports = tuple(bound.getsockname()[1] for bound in tcp.values())
        origin = replace(settings.service.origin, own_ports=own_ports)
        service = CacheService(replace(settings.service, origin=origin), Counters(), clock=clock)
        await service.start()
        stack.push_async_callback(service.close)

        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        connections = Connections(connection_limit(descriptors))
        context = Context(
            service=service,
            connections=connections,
            guards=Guards(connections, token=settings.token),
            history=History(service.counters),
            registry=CollectorRegistry(),
            version=__version__,
            addresses={port.name: url_of(s, secure=port in tls) for port, s in sockets.items()},
            origin_access=await asyncio.to_thread(_origin_access, origin),
        )
        register_metrics(context.registry, context)
        await stack.enter_async_context(in_background(context.history.record()))

        listeners: list[Listener] = []
        stack.push_async_callback(_close, listeners, connections)
        for port, bound in sockets.items():
            front = port.front(context)
            gate = _gate(port, settings, context.guards, front)
            listeners.append(Listener(front, gate, connections))
            await listeners[-1].start(bound.dup(), tls.get(port))
            bound.close()
        yield context


async def drain(context: Context, timeout_s: float) -> None:
    """Refuse new requests, and give those under way some time to end."""
    context.guards.stopping = True
    try:
        async with asyncio.timeout(timeout_s):
            await context.connections.drained()
    except TimeoutError:
        log.warning("cutting off %d answers after %g s", context.connections.busy, timeout_s)


async def _close(listeners: list[Listener], connections: Connections) -> None:
    for listener in listeners:
        listener.stop_accepting()
    await asyncio.sleep(0)  # A connection is reported one turn after it is accepted.
    connections.abort_all()
    for listener in listeners:
        await listener.wait_closed()


def _origin_access(origin: OriginSettings) -> dict[str, dict[str, str]]:
    return {
        store: {"endpoint": endpoint_of(origin, store), "identity": identity_of(origin, store)}
        for store in STORES
    }


def _gate(port: Port, settings: Settings, guards: Guards, front: Front) -> Gate:
    address = port.address(settings)
    beyond_loopback = isinstance(address, Address) and not address.is_loopback
    hosts = Hosts(settings.allow_hosts, beyond_loopback=beyond_loopback)
    return Gate(guards, hosts, port.check_token, probes=front.probes, page=port.page)


@asynccontextmanager
async def in_background(work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    """Run ``work`` until the context ends. Unlike a task group, this wraps no error."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
