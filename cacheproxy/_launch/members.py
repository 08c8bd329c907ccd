"""For ``--peers auto``: takes the members from torchrun, Ray or Slurm, and tells the daemon.

Run as a module, it does so for the daemon at ``CACHEPROXY_URL``, and needs no library of that.
"""

import os
import socket
import sys
from datetime import timedelta
from urllib.parse import urlsplit

from cacheproxy._daemon.peers.members import slurm_hosts, url_at
from cacheproxy._launch.running import Running
from cacheproxy._protocol.endpoints import is_loopback
from cacheproxy._protocol.errors import CacheProxyError, StartupError

ALONE = (
    "--peers auto found no other node, so nothing is shared. It looks to torchrun, to Slurm, and "
    "in cacheproxy.start() to Ray"
)
_PATIENCE = timedelta(minutes=5)


def awaits_members(daemon: Running) -> bool:
    return bool((daemon.status.get("cluster") or {}).get("members_from") == "auto")


def announce(daemon: Running, *, by_slurm_only: bool = False) -> bool:
    """False if no engine names the members."""
    listening = urlsplit(daemon.status["addresses"]["http"])
    if "TORCHELASTIC_RUN_ID" in os.environ and not by_slurm_only:
        urls = _exchanged(daemon.status["cluster"]["advertise"] or _own_url(listening.geturl()))
    else:
        hosts = _ray_hosts() or slurm_hosts(os.environ)
        urls = [url_at(listening.scheme, host, listening.port or 0) for host in hosts]
    if urls:
        with daemon.client() as client:
            client._transport.call("PUT", "/v1/peers", {"members": urls})
    return bool(urls)


def _ray_hosts() -> list[str]:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return []
    return [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]


def _own_url(listening: str) -> str:
    """At the address by which this node reaches torchrun's first."""
    parts, first = urlsplit(listening), os.environ["MASTER_ADDR"]
    if parts.hostname not in ("0.0.0.0", "::"):
        return listening
    try:
        wanted = socket.AF_INET if parts.hostname == "0.0.0.0" else socket.AF_UNSPEC
        family, kind, *_, address = socket.getaddrinfo(first, 1, wanted, socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This picks a route, and sends nothing.
            host = probe.getsockname()[0]
    except OSError as error:
        raise StartupError(f"there is no route to {first} ({error}): give --advertise") from None
    # On the first node itself, its name may stand for loopback.
    return url_at(parts.scheme, first if is_loopback(host) else host, parts.port or 0)


def _exchanged(own_url: str) -> list[str]:
    """torchrun tells a node no other's address, so each leaves its URL in the run's store."""
    from torch import distributed

    variables = os.environ
    if variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise StartupError("this torchrun shares no store with its workers: give --peers the URLs")
    # Not by restart, which each node counts for itself. An old entry only costs fetches.
    nodes = int(variables["GROUP_WORLD_SIZE"])
    names = [f"cacheproxy/peers/{nodes}/{node}" for node in range(nodes)]
    try:
        host, port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        store = distributed.TCPStore(host, port, is_master=False, timeout=_PATIENCE)
        store.set(names[int(variables["GROUP_RANK"])], own_url)
        return [store.get(name).decode() for name in names]
    except RuntimeError as error:
        raise StartupError(
            f"not all of torchrun's nodes named their daemons ({error}): give --peers auto on each"
        ) from None


if __name__ == "__main__":
    try:
        announce(Running.at(None))
    except CacheProxyError as failure:
        sys.exit(f"cacheproxy: {failure}")
