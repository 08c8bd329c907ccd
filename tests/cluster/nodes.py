"""Daemons that share one cache, and keys with a chosen owner."""

import itertools
import socket
import threading
from contextlib import contextmanager

import msgspec

from cacheproxy._daemon.policy.placement import Placement
from tests.faults.readers import noise
from tests.support.daemons import HOST, PATIENCE_S, eventually


def free_urls(count: int, scheme: str = "http") -> list[str]:
    servers = [socket.create_server((HOST, 0)) for _ in range(count)]
    urls = [f"{scheme}://{HOST}:{server.getsockname()[1]}" for server in servers]
    for server in servers:
        server.close()
    return urls


def flags_of(url: str, members: list[str]) -> list[str]:
    return [f"--listen={url.partition('//')[2]}", f"--peers={','.join(members)}"]


def cluster_of(node) -> dict:
    """The node may be a process. One on a thread may have a token or TLS."""
    if not hasattr(node, "service"):
        return node.status()["cluster"]
    return node.call(lambda: msgspec.to_builtins(node.service.cluster.status()))


def states(node) -> dict[str, str]:
    return {peer["url"]: peer["state"] for peer in cluster_of(node)["peers"]}


def all_up(nodes) -> None:
    for node in nodes:
        others = {other.url: "up" for other in nodes if other is not node}
        eventually(lambda: others.items() <= states(node).items())  # noqa: B023


def keys_of(owner: str, members: list[str], prefix: str = "k/", store: str = "s3"):
    """Without end."""
    placement = Placement(members)
    keys = (f"{prefix}{number}" for number in itertools.count())
    return (key for key in keys if placement.owner(f"{store}://data/{key}") == owner)


def put_owned(bucket, owner, nodes, count=1, size=1000, prefix="k/", store="s3"):
    """New objects by URL. The owner and the nodes may be URLs."""
    owner, *members = (getattr(it, "url", it) for it in (owner, *nodes))
    bodies = {}
    for seed, key in enumerate(itertools.islice(keys_of(owner, members, prefix, store), count)):
        bucket.put(key, body := noise(size, seed))
        bodies[bucket.url(key, store)] = body
    return bodies


def key_in(url: str) -> str:
    return url.split("/", 3)[3]


@contextmanager
def frozen(node):
    """Its loop stands still, and its sockets stay open."""
    stopped, thawed = threading.Event(), threading.Event()
    node._loop.call_soon_threadsafe(lambda: (stopped.set(), thawed.wait(PATIENCE_S)))
    stopped.wait(PATIENCE_S)
    try:
        yield
    finally:
        thawed.set()
