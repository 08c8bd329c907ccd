"""One cache on several nodes: bytes that leave the bucket, CPU, and 64 and 512 simulated nodes."""

import contextlib
import shutil
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import (
    Figure,
    Rig,
    Workload,
    argument_parser,
    at_most,
    like_s3,
    realistic_rig,
    report,
    simulated_rig,
)
from benchmarks.harness.cluster_replay import simulate
from cacheproxy import Client
from cacheproxy._demo.bucket import Behaviour
from cacheproxy._demo.processes import DaemonProcess

NODES = 4
EPOCHS = 4
OBJECTS = 4000
OBJECT_BYTES = 110_000
CHECKPOINT_BYTES = 500 * 10**6
CPU_ROUNDS = 3
ORIGIN = Behaviour(latency_s=0.03)


@contextlib.contextmanager
def _daemons(rig: Rig, count: int, members: int, *flags: str) -> Iterator[list[DaemonProcess]]:
    """Each with an empty cache. The first ``members`` of them are the peers of all."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        urls = [f"http://127.0.0.1:{server.getsockname()[1]}" for server in servers]
    peers = [f"--peers={','.join(urls[:members])}"] if members else []
    with contextlib.ExitStack() as stack:
        nodes = []
        for number, url in enumerate(urls):
            folder = rig.scratch / f"node-{number}"
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            own = Rig(rig.bucket, rig.store, folder, rig.tls_pem)
            nodes.append(stack.enter_context(own.daemon(f"--listen={url}", *peers, *flags)))
        for node in nodes if members else ():
            while any(peer["state"] != "up" for peer in node.status()["cluster"]["peers"]):
                time.sleep(0.05)
        yield nodes


def _stream(node: DaemonProcess, workload: Workload, urls: list[str]) -> None:
    with Client(node.url) as client:
        workload.check_all(urls, client.stream(urls))


def epochs() -> Iterator[Figure]:
    with simulated_rig("s3", ORIGIN) as rig, ThreadPoolExecutor(NODES) as pool:
        workload = rig.workload(OBJECTS, OBJECT_BYTES)
        room = f"--cache-size={workload.size_bytes // 3}"
        for name, members, target in (("with", NODES, at_most(1.1)), ("without", 0, None)):
            with _daemons(rig, NODES, members, room) as nodes:
                rig.bucket.reset_counts()
                for order in map(workload.shuffled, range(EPOCHS)):
                    shares = [order[rank::NODES] for rank in range(NODES)]
                    list(pool.map(_stream, nodes, [workload] * NODES, shares))
            times = rig.bucket.counts().sent_bytes / workload.size_bytes
            yield Figure(f"{EPOCHS} epochs {name} peers: datasets fetched", times, "x", target)


def checkpoint() -> Iterator[Figure]:
    with simulated_rig("s3", ORIGIN) as rig, ThreadPoolExecutor(NODES) as pool:
        workload = rig.workload(1, CHECKPOINT_BYTES)

        def restore(node: DaemonProcess) -> None:
            with Client(node.url) as client, client.open(workload.urls[0]) as file:
                workload.check_file(workload.urls[0], file)

        # The first answer is asked for with no end, and dropped after its first block.
        for name, members, target in (("with", NODES, at_most(1.02)), ("without", 0, None)):
            with _daemons(rig, NODES, members, "--cache-size=1GB") as nodes:
                rig.bucket.reset_counts()
                list(pool.map(restore, nodes))
            times = rig.bucket.counts().sent_bytes / CHECKPOINT_BYTES
            yield Figure(f"restore {name} peers: checkpoints fetched", times, "x", target)


def cpu() -> Iterator[Figure]:
    """One node streams a cold epoch from the origin. A second then streams it from the first."""
    flags = ("--cache-size=1GB", "--fill-workers=0", "--immutable=s3://data/")
    costs: dict[str, list[float]] = {"origin": [], "asker": [], "owner": []}
    with realistic_rig(like_s3(ORIGIN.latency_s)) as rig:
        workload = rig.workload(OBJECTS, OBJECT_BYTES)
        for order in map(workload.shuffled, range(CPU_ROUNDS)):
            with _daemons(rig, 2, 1, *flags) as (owner, asker):
                # What is loaded on first use is no cost of an object.
                _stream(asker, workload, order[:200])
                began_s = owner.cpu_s()
                _stream(owner, workload, order[200:])
                costs["origin"].append(owner.cpu_s() - began_s)
                rig.bucket.reset_counts()
                before = asker.cpu_s(), owner.cpu_s()
                _stream(asker, workload, order[:199:-1])
                costs["asker"].append(asker.cpu_s() - before[0])
                costs["owner"].append(owner.cpu_s() - before[1])
                if rig.bucket.counts().sent_bytes:
                    raise RuntimeError("a peer was passed over: measure on an idle machine")
    names = ("from the origin over TLS", "from a peer, at the asker", "from a peer, at the owner")
    for name, spent_s in zip(names, costs.values(), strict=True):
        each_us = statistics.median(spent_s) / (OBJECTS - 200) * 1e6
        yield Figure(f"CPU an object {name}", each_us, "µs")
    ratios = [
        (asker + owner) / origin for origin, asker, owner in zip(*costs.values(), strict=True)
    ]
    yield Figure("CPU, both peers against the origin", statistics.median(ratios), "x", at_most(1))


def simulation() -> Iterator[Figure]:
    for nodes in (64, 512):
        found = simulate(nodes, objects_a_node=1000, epochs=EPOCHS)
        yield Figure(f"{nodes} nodes: fullest share against the mean", found.fullest, "x")
        yield Figure(f"{nodes} nodes: emptiest share against the mean", found.emptiest, "x")
        yield Figure(f"{nodes} nodes: most connections of a node, in and out", found.connections)
        yield Figure(f"{nodes} nodes: manifest traffic an entry", found.manifest_bytes, "B")
        for room, times in found.fetched.items():
            name = f"{nodes} nodes, room for {room:.2f} datasets in all: datasets fetched"
            yield Figure(name, times, "x", at_most(1.1) if room > 1 else None)


def main() -> int:
    parts = {part.__name__: part for part in (epochs, checkpoint, cpu, simulation)}
    parser = argument_parser(__doc__)
    parser.add_argument("--part", choices=parts, help="only this part")
    args = parser.parse_args()
    figures = (it for name, part in parts.items() if args.part in (None, name) for it in part())
    title = (
        f"{NODES} nodes, {OBJECTS:,} objects of {OBJECT_BYTES // 1000} KB, room for a third each"
    )
    return report(title, figures, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
