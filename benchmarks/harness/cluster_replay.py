"""Many nodes under a global shuffle, on the real placement, shares and eviction, with no I/O.

All manifests are cut and encoded. Eviction is replayed on a sample of the nodes, from the emptiest
to the fullest. They are asked for all of their share, as if no other node kept a copy.
"""

import random
from collections import Counter, defaultdict
from typing import NamedTuple

from benchmarks.harness.replay import OBJECT_BYTES, Replay
from cacheproxy._daemon.peers.messages import Batch, Share, Withdraw
from cacheproxy._daemon.policy.copies import Copies
from cacheproxy._daemon.policy.placement import Placement
from cacheproxy._daemon.policy.plan import Job
from cacheproxy._daemon.policy.shares import Use, merge, split

# Of all nodes together, in datasets.
ROOMS = (4 / 3, 1 / 2)
_SAMPLED_NODES = 5


class Outcome(NamedTuple):
    # Shares, against the mean.
    fullest: float
    emptiest: float
    # Of the busiest node: the owners that it asks, and the nodes that ask it.
    connections: int
    # For each entry of a manifest.
    manifest_bytes: float
    # By room, in datasets.
    fetched: dict[float, float]


class _Node(Replay):
    def __init__(self, name: str, placement: Placement, capacity: int) -> None:
        super().__init__(capacity)
        self.from_origin = 0
        self._owns = lambda url, start=0: placement.owner(url, start) == name
        self.eviction.copies = Copies(self._owns)

    def run_epoch(self, number: int, own: list[str], asked: list[str]) -> None:
        job, for_peers = self.post("own", own), self.post(f"round {number}", asked)
        for_peers.is_for_peers = True
        # Both go at a steady pace through the epoch.
        reads = [(at / len(own), url, job) for at, url in enumerate(own)]
        reads += [(at / len(asked), url, for_peers) for at, url in enumerate(asked)]
        for _, url, whose in sorted(reads, key=lambda read: read[0]):
            self.read(url, whose)
        for plan in list(for_peers.plans):
            plan.retire()
        self.eviction.close_job(for_peers)

    def _add(self, url: str, job: Job | None, *, prefetched: bool) -> None:
        self.from_origin += self._owns(url)
        super()._add(url, job, prefetched=prefetched)


def simulate(nodes: int, *, objects_a_node: int, epochs: int) -> Outcome:
    members = [f"http://10.0.{number // 256}.{number % 256}:8470" for number in range(nodes)]
    urls = [f"s3://my-bucket/train/{number:08}.jpg" for number in range(nodes * objects_a_node)]
    placement = Placement(members)
    owned = Counter(map(placement.owner, urls))
    by_share = sorted(members, key=owned.__getitem__)
    sample = [by_share[at * (nodes - 1) // (_SAMPLED_NODES - 1)] for at in range(_SAMPLED_NODES)]
    replays = {
        room: {name: _Node(name, placement, int(room * objects_a_node)) for name in sample}
        for room in ROOMS
    }
    links: set[tuple[str, str]] = set()
    sent_bytes = 0
    for epoch in range(epochs):
        order = random.Random(epoch).sample(urls, len(urls))
        manifests = {name: order[rank::nodes] for rank, name in enumerate(members)}
        told: dict[str, list[list[Use]]] = defaultdict(list)
        for name, manifest in manifests.items():
            for owner, share in split(enumerate(manifest), placement, OBJECT_BYTES).items():
                if owner != name:
                    told[owner].append(share)
                    links.add((name, owner))
                    sent_bytes += _encoded_bytes(epoch, share)
        for name in sample:
            for each in replays.values():
                each[name].run_epoch(epoch, manifests[name], list(map(str, merge(told[name]))))
    sampled = sum(owned[name] for name in sample)
    return Outcome(
        fullest=max(owned.values()) / objects_a_node,
        emptiest=min(owned.values()) / objects_a_node,
        connections=max(Counter(end for link in links for end in link).values()),
        manifest_bytes=sent_bytes / (epochs * len(urls)),
        fetched={
            room: sum(node.from_origin for node in each.values()) / sampled
            for room, each in replays.items()
        },
    )


def _encoded_bytes(number: int, share: list[Use]) -> int:
    batch = Batch()
    for message in (
        Share(number, 1.0, share, False),
        Share(number, 1.0, [], True),
        Withdraw(number),
    ):
        batch.add(message)
    return len(batch.seal())
