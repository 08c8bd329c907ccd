"""A peer in trouble costs a moment and some traffic to the origin, and never a read."""

import os
import signal

import pytest

from cacheproxy._daemon.peers import messages
from cacheproxy._daemon.policy.placement import STRIPE_BYTES, Placement
from cacheproxy._demo.bucket import Behaviour, Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.client.relay import Relay
from tests.cluster.nodes import all_up, cluster_of, flags_of, free_urls, key_in, put_owned, states
from tests.faults.readers import Reader, attempt, is_retryable, metric, put_many, read, wrong_among
from tests.support.daemons import eventually


@pytest.fixture
def processes(spawn_daemon, tmp_path):
    """Two daemons, and what starts the second again."""
    members = free_urls(2)

    def spawn(at):
        flags = flags_of(members[at], members)
        return spawn_daemon(*flags, "--fill-workers=0", cache_dir=tmp_path / str(at))

    all_up(nodes := [spawn(0), spawn(1)])
    return *nodes, lambda: spawn(1)


def test_a_frozen_or_killed_peer_is_waited_for_once_and_taken_back(bucket, processes):
    node, owner, restart = processes

    def read_some(prefix):
        assert not wrong_among(node, put_owned(bucket, owner, (node, owner), 10, prefix=prefix))
        return cluster_of(node)["requests"]

    os.kill(owner.pid, signal.SIGSTOP)
    try:
        assert read_some("frozen/") == {"answered": 0, "declined": 0, "failed": 1}
        assert states(node) == {owner.url: "slow"}
    finally:
        os.kill(owner.pid, signal.SIGCONT)
    eventually(lambda: states(node) == {owner.url: "up"})
    assert read_some("thawed/")["answered"] == 10

    owner.kill()
    assert read_some("killed/")["answered"] == 10
    assert states(node) == {owner.url: "down"}
    all_up([node, restart()])
    assert read_some("restarted/")["answered"] == 20


@pytest.mark.parametrize("silently", [False, True])
def test_a_body_that_is_cut_off_is_finished_from_the_origin(
    bucket, start_daemon, patience, silently
):
    patience(0.5)
    own, hidden = free_urls(2)
    relay = Relay(hidden)
    try:
        members = [own, relay.url]
        relay.cut(messages.ROUTE, after_bytes=2**20, silently=silently, times=2)
        start_daemon(*flags_of(hidden, members), f"--advertise={relay.url}")
        node = start_daemon(*flags_of(own, members))
        eventually(lambda: states(node) == {relay.url: "up"})
        bodies = put_owned(bucket, relay.url, members, size=3 * 2**20)
        assert not wrong_among(node, bodies)
        from_peer = metric(node, "peer_fetched_bytes_total")
        assert 0 < from_peer < 2**20
        assert from_peer + metric(node, "origin_fetched_bytes_total") == 3 * 2**20
    finally:
        relay.close()


def test_an_owner_that_is_cut_off_from_the_origin_fails_no_read(bucket, start_cluster, patience):
    node, owner = nodes = start_cluster(
        2, own={1: ["--first-byte-timeout=1h", "--read-deadline=1h"]}
    )
    [(url, body)] = put_owned(bucket, owner, nodes).items()
    patience(0.5)
    with bucket.hold(op="get", times=1):
        assert read(node, url) == body
    assert metric(node, "origin_fetched_bytes_total") == len(body)


def test_an_owner_that_waits_for_a_slow_origin_is_not_passed_over(bucket, start_cluster, patience):
    node, owner = nodes = start_cluster(2)
    bodies = put_owned(bucket, owner, nodes, size=10**6)
    bucket.behaviour = Behaviour(connection_bytes_per_s=500_000)
    patience(1.0)
    assert not wrong_among(node, bodies)
    assert bucket.count("get") == 1


def test_a_daemon_that_does_not_share_is_done_without(bucket, start_daemon):
    other, [own] = start_daemon(), free_urls(1)
    node = start_daemon(*flags_of(own, [own, other.url]))
    assert not wrong_among(node, put_many(bucket, 10))
    [peer] = eventually(lambda: [it for it in cluster_of(node)["peers"] if it["state"] == "down"])
    assert "earlier release" in peer["cause"]


def test_a_dead_members_share_is_fetched_once_more_and_no_other(bucket, start_cluster):
    *living, dead = nodes = start_cluster(3)
    bodies, placement = put_many(bucket, 60), Placement(node.url for node in nodes)
    for node in nodes:
        own = {url: body for url, body in bodies.items() if placement.owner(url) == node.url}
        assert not wrong_among(node, own)
    dead.stop()
    bucket.reset_counts()
    for node in living:
        eventually(lambda: states(node)[dead.url] == "down")  # noqa: B023
    for node in living:
        assert not wrong_among(node, bodies)
    fetched = [bucket.url(call.key) for call in bucket.log if call.op == "get"]
    assert sorted(fetched) == [url for url in bodies if placement.owner(url) == dead.url]


def test_nodes_that_each_take_the_other_for_the_owner_pass_nothing_on(bucket, start_daemon):
    one, other = free_urls(2)
    nodes = [start_daemon(*flags_of(one, [other])), start_daemon(*flags_of(other, [one]))]
    all_up(nodes)
    bodies = put_many(bucket, 5)
    for node in nodes:
        assert not wrong_among(node, bodies)
        assert cluster_of(node)["requests"] == {"answered": 0, "declined": 5, "failed": 0}


def test_bytes_that_are_damaged_on_the_way_are_not_served(bucket, start_cluster, monkeypatch):
    node, owner = nodes = start_cluster(2)
    [url] = put_owned(bucket, owner, nodes)
    # The origin has no checksum that would tell.
    bucket.put(key_in(url), body := bytes(5000), checksum=None)
    seal = messages.Batch.seal

    def seal_and_damage(batch):
        packed = seal(batch)
        packed[len(packed) // 2] ^= len(packed) > len(body)
        return packed

    monkeypatch.setattr(messages.Batch, "seal", seal_and_damage)
    assert read(node, url) == body
    assert cluster_of(node)["requests"]["failed"] == 1


def test_a_wrong_block_at_its_owner_fails_one_read_as_it_would_alone(bucket, start_cluster):
    node, owner = nodes = start_cluster(2)
    [url] = put_owned(bucket, owner, nodes)
    bucket.put(key_in(url), content := Synthetic(STRIPE_BYTES + 10))
    bucket.inject("corrupt", op="get", times=1)
    # With one block the owner has nothing to hold against the checksum.
    Reader(owner, url, {"Range": f"bytes=9-{BLOCK_BYTES - 1}"}).finish()
    answer = attempt(node, url)
    assert answer is None or is_retryable(answer)
    assert read(node, url) == content.read()


def test_an_owner_keeps_no_peer_waiting_for_a_slow_listing(bucket, start_cluster, patience, clock):
    node, owner = nodes = start_cluster(2, clock=clock)
    bodies = put_owned(bucket, owner, nodes, 64)
    assert not wrong_among(owner, bodies)
    clock.advance(61)
    patience(1.5)
    bucket.reset_counts()
    with bucket.hold(op="list"):
        assert not wrong_among(node, bodies)
        assert (bucket.count("list") > 0, bucket.count("get")) == (True, 0)
