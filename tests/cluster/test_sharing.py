"""A byte leaves the bucket once, whichever nodes read it."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from cacheproxy import Client
from cacheproxy._daemon.policy.placement import STRIPE_BYTES
from cacheproxy._demo.bucket import Behaviour, Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.client.relay import Relay
from tests.cluster.nodes import cluster_of, put_owned
from tests.faults.readers import attempt, metric, post, put_many, read, span, wrong_among
from tests.support.daemons import eventually


def rounds(node) -> list[dict]:
    return [job for job in node.status()["jobs"] if job["job"].startswith("peers-")]


@pytest.mark.parametrize("size", [0, 1000, 300_000, BLOCK_BYTES + 10])
def test_what_three_nodes_read_leaves_the_bucket_once(bucket, start_cluster, store, size):
    nodes = start_cluster(3)
    bodies = put_many(bucket, 3 if size > BLOCK_BYTES else 12, size, store=store)
    for node in nodes:
        assert not wrong_among(node, bodies)
    assert bucket.sent_bytes() == size * len(bodies)
    assert bucket.count("get") == len(bodies)
    for name in ("peer_fetched_bytes_total", "peer_served_bytes_total"):
        assert sum(metric(node, name) for node in nodes) == 2 * size * len(bodies)
    # A peer's request is no client's read.
    assert [sum(node.metrics().reads().values()) for node in nodes] == [len(bodies)] * 3


def test_a_checkpoint_that_all_restore_at_once_leaves_the_bucket_once(bucket, start_cluster):
    nodes, content = start_cluster(4), Synthetic(3 * STRIPE_BYTES + 5)
    bucket.put("checkpoint", content)
    bucket.behaviour = Behaviour(latency_s=0.02)

    def restore(node):
        with Client(node.url) as client, client.open("s3://data/checkpoint") as file:
            return file.read() == content.read()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(restore, nodes))
    # The first answer is dropped after one block, as without peers.
    assert sum(metric(it, "origin_fetched_bytes_total") for it in nodes) < 1.01 * content.size
    ranges = [call.headers.get("Range") for call in bucket.log if call.op == "get"]
    assert len(ranges) == len(set(ranges))


def test_ranges_stats_and_absent_keys_are_as_without_peers(bucket, start_cluster, store):
    node, owner = nodes = start_cluster(2)
    [(url, body)] = put_owned(bucket, owner, nodes, size=BLOCK_BYTES + 99, store=store).items()
    path = url.replace(":/", "", 1)
    assert node.request("HEAD", f"/{path}").headers["Content-Length"] == str(len(body))
    assert bucket.count("get") == 0
    assert read(node, url, span(BLOCK_BYTES - 3, BLOCK_BYTES + 3)) == body[BLOCK_BYTES - 3 :][:6]
    assert read(node, url, {"Range": "bytes=-8"}) == body[-8:]
    assert attempt(node, url, span(2 * BLOCK_BYTES)).status == 416
    assert metric(node, "origin_fetched_bytes_total") == 0
    assert {attempt(node, f"{store}://data/absent-{n}").status for n in range(8)} == {404}


def test_an_owner_prefetches_its_share_of_another_nodes_manifest(bucket, start_cluster):
    # The node itself may fetch only the first object.
    node, owner = nodes = start_cluster(2, own={0: ["--prefetch-job-bytes=1"]})
    bodies = put_owned(bucket, owner, nodes, 40)
    post(node, bodies, job="train")
    eventually(lambda: metric(owner, "cache_objects") == len(bodies))
    assert metric(node, "cache_objects") < 5

    assert not wrong_among(node, bodies)
    assert bucket.count("get") == len(bodies)
    node.request("DELETE", "/v1/jobs/train")
    eventually(lambda: not rounds(owner))


def test_the_shares_of_several_nodes_are_one_job_that_their_reads_move_on(bucket, start_cluster):
    held_back = ["--prefetch-job-bytes=1"]
    *askers, owner = nodes = start_cluster(3, own={0: held_back, 1: held_back})
    orders = [put_owned(bucket, owner, nodes, 20, prefix=prefix) for prefix in ("a/", "b/")]
    owner.service.rounds.quiet_s = 60
    for node, order in zip(askers, orders, strict=True):
        post(node, order, job="train")
    eventually(lambda: owner.call(lambda: len(owner.service.rounds._gathered)) == 2)
    owner.service.rounds.quiet_s = 0
    eventually(lambda: [job["manifests"][0]["ready"] for job in rounds(owner)] == [38])

    for node, order in zip(askers, orders, strict=True):
        assert not wrong_among(node, dict(list(order.items())[:11]))
    assert [job["reads"] for job in rounds(owner)] == [20]
    for node in askers:
        node.stop()
    eventually(lambda: not rounds(owner))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_room_is_the_sum_of_the_disks(bucket, start_cluster, workers):
    """Each of three nodes has room for half of the dataset."""
    nodes = start_cluster(3, "--cache-size=12MB", f"--fill-workers={workers}")
    bodies = put_many(bucket, 360, 64_000)
    for node in nodes if workers else ():
        eventually(partial(node.call, node.service.workers.can_take_orders))

    def train(rank):
        with Client(nodes[rank].url) as client:
            return all(bodies[url] == body for url, body in client.stream(order[rank::3]))

    for epoch in range(3):
        order = random.Random(epoch).sample(sorted(bodies), len(bodies))
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(train, range(3)))
    assert bucket.sent_bytes() <= 1.1 * sum(map(len, bodies.values()))
    assert all(metric(node, "evicted_blocks_total") for node in nodes)


def test_copies_of_others_blocks_make_way_for_a_nodes_own_unless_pinned(bucket, start_cluster):
    node, other = nodes = start_cluster(2, "--cache-size=4MB")
    own = put_owned(bucket, node, nodes, 20, 100_000, "own/")
    assert not wrong_among(node, own)
    pinned = put_owned(bucket, other, nodes, 3, 100_000, "pinned/")
    assert not wrong_among(node, pinned)
    with Client(node.url) as client:
        client.pin("s3://data/pinned/")
    assert not wrong_among(node, pinned | put_owned(bucket, other, nodes, 60, 100_000))
    other.stop()
    bucket.reset_counts()
    assert not wrong_among(node, own | pinned)
    assert bucket.count("get") == 0


def test_a_copy_stays_while_there_is_room_and_is_read_in_place(bucket, start_cluster):
    node, owner = nodes = start_cluster(2)
    bodies = put_owned(bucket, owner, nodes, 16)
    assert not wrong_among(node, bodies)
    node.settle()
    with closing(Relay(node.url)) as relay, Client(relay.url) as client:
        assert client.read_many(list(bodies)) == list(bodies.values())
        assert relay.count("POST /v1/read") == 0
    assert cluster_of(node)["requests"] == {"answered": 16, "declined": 0, "failed": 0}


def test_a_range_of_a_manifest_costs_its_owner_an_extent_and_no_block(bucket, start_cluster):
    node, owner = nodes = start_cluster(2)
    [(url, body)] = put_owned(bucket, owner, nodes, size=3 * BLOCK_BYTES).items()
    ranges = [(url, start, start + 5000) for start in (BLOCK_BYTES + 7, 2 * BLOCK_BYTES + 9)]
    with Client(node.url) as client:
        assert [part for _, part in client.stream(ranges)] == [body[a:b] for _, a, b in ranges]
    assert bucket.sent_bytes() == metric(owner, "peer_served_bytes_total") == 10_000


def test_a_long_job_takes_its_peers_objects_as_orders_and_sees_every_change(
    bucket, start_cluster, monkeypatch
):
    monkeypatch.setattr("cacheproxy._daemon.prefetch.runner._FETCHES_BEFORE_OWN_ORDERS", 1)
    first, second = start_cluster(2)
    old = put_many(bucket, 200)
    assert not wrong_among(first, old)
    bodies = old | put_many(bucket, 100, seed=1000)
    bucket.reset_counts()
    assert bodies != old
    with Client(second.url) as client:
        assert dict(client.stream(list(bodies))) == bodies
    assert bucket.count("get") == 100
    assert second.service.workers._executor.cluster is not None
