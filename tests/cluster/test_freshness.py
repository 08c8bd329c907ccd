"""Staleness has the same bounds across the hop."""

import pytest

from tests.cluster.nodes import key_in, put_owned
from tests.faults.readers import NO_CACHE, attempt, metric, outcome, post, read
from tests.support.daemons import eventually

WRITABLE = "--allow-write=s3://data/"


@pytest.fixture
def outdated(bucket, start_cluster, clock):
    """``outdated(count, *flags, own=)``: the last node owns and has a URL's old version."""

    def start(count, *flags, **options):
        nodes = start_cluster(count, *flags, clock=clock, **options)
        [(url, old)] = put_owned(bucket, nodes[-1], nodes).items()
        assert read(nodes[-1], url) == old
        nodes[-1].settle()
        bucket.put(key_in(url), b"new")
        return nodes, url, old

    return start


def test_staleness_does_not_add_up_over_the_hop(outdated, clock):
    (node, _), url, old = outdated(2, "--ttl=100")
    clock.advance(60)
    assert read(node, url) == old
    clock.advance(41)
    assert read(node, url) == b"new"


@pytest.mark.parametrize("lax", ["--ttl=1d", "--immutable=s3://data/"])
def test_the_asking_nodes_bounds_hold_whatever_the_owners_are(outdated, clock, lax):
    (node, _), url, _ = outdated(2, "--ttl=100", own={1: [lax]})
    clock.advance(101)
    assert read(node, url) == b"new"


def test_an_immutable_object_is_not_rechecked_for_a_peer(outdated, bucket, clock):
    (node, _), url, old = outdated(2, "--immutable=s3://data/")
    clock.advance(10**6)
    bucket.down()
    assert read(node, url) == old


def test_a_young_object_is_trusted_for_a_tenth_of_its_age_on_any_node(bucket, start_cluster, clock):
    node, owner = nodes = start_cluster(2, "--ttl=1000", clock=clock)
    [url] = put_owned(bucket, owner, nodes)
    bucket.put(key_in(url), b"old", modified_at=clock() - 100)
    assert read(owner, url) == b"old"
    bucket.put(key_in(url), b"new")
    clock.advance(11)
    assert read(node, url) == b"new"


def test_a_new_job_sees_every_change_whatever_the_owner_has(outdated):
    (node, _), url, _ = outdated(2)
    outcome(node, post(node, [url], job="run"))
    assert read(node, url) == b"new"
    assert metric(node, "origin_fetched_bytes_total") == 0


def test_a_peers_job_keeps_nothing_fresh_for_the_owners_clients(bucket, start_cluster, clock):
    node, owner = nodes = start_cluster(2, own={0: ["--prefetch-job-bytes=1"]}, clock=clock)
    *_, url = bodies = put_owned(bucket, owner, nodes, 8)
    post(node, bodies, job="run")
    eventually(lambda: metric(owner, "cache_objects") == len(bodies))
    bucket.put(key_in(url), b"new")
    clock.advance(61)
    assert read(owner, url) == b"new"


def test_a_write_is_seen_at_once_on_its_node_and_within_the_ttl_on_others(outdated, clock):
    (writer, other, _), url, old = outdated(3, WRITABLE)
    assert writer.request("PUT", f"/s3/data/{key_in(url)}", b"written").status == 200
    assert read(other, url) == old
    assert read(writer, url) == b"written"
    clock.advance(61)
    assert read(other, url) == b"written"


@pytest.mark.parametrize("lesson", ["no-cache", "evict", "listing", "restart"])
def test_a_peer_never_undoes_what_a_node_has_learned(outdated, lesson):
    (node, owner), url, _ = outdated(2)
    if lesson == "no-cache":
        assert read(node, url, NO_CACHE) == b"new"
    elif lesson == "evict":
        node.request("POST", "/v1/evict", {"prefix": "s3://data/"})
    elif lesson == "listing":
        assert key_in(url).encode() in node.get("/v1/list?url=s3://data/k/").body
    else:
        node.restart()
    assert read(node, url) == b"new"
    assert metric(owner, "peer_served_bytes_total") == 3


def test_a_deletion_through_a_node_stays_seen_there(outdated):
    (node, _), url, _ = outdated(2, WRITABLE)
    assert node.request("DELETE", f"/s3/data/{key_in(url)}").status == 200
    assert attempt(node, url).status == 404
