"""Ranges that a manifest names, of objects far larger than they are."""

import random

import pytest

from cacheproxy import Client
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.readers import loaded, outcome, post, read, span

SHARD = Synthetic(40 * BLOCK_BYTES + 12_345, 1)
URL = "s3://data/shard"


@pytest.fixture
def daemon(bucket, start_daemon):
    bucket.put("shard", SHARD)
    return start_daemon("--immutable=s3://data/")


def scattered(count, length=4096, url=URL):
    starts = random.Random(0).sample(range(SHARD.size - length), count)
    return [(url, start, start + length) for start in starts]


def stream(daemon, entries):
    with Client(daemon.url) as client:
        found = [
            (entry, SHARD.matches(body, entry[1]), len(body))
            for entry, body in client.stream(entries)
        ]
    assert found == [(entry, True, entry[2] - entry[1]) for entry in entries]


@pytest.mark.parametrize("workers", [0, 1])
def test_scattered_ranges_cost_little_more_than_their_bytes_and_only_once(
    bucket, start_daemon, store, workers
):
    bucket.put("shard", SHARD)
    daemon = start_daemon(f"--immutable={store}://data/", f"--fill-workers={workers}")
    url, edge = f"{store}://data/shard", 7 * BLOCK_BYTES
    entries = [
        *scattered(300, url=url),
        (url, edge - 5, edge + 5),
        (url, SHARD.size - 9, SHARD.size),
    ]
    stream(daemon, entries)
    assert bucket.sent_bytes() < 1.5 * 300 * 4096
    daemon.settle()
    daemon.restart()
    bucket.reset_counts()
    stream(daemon, entries[::-1])
    assert bucket.count() == 0


def test_dense_ranges_merge_into_whole_blocks_in_any_order(bucket, daemon):
    entries = [(URL, start, start + 4096) for start in range(0, 2 * BLOCK_BYTES, 4096)]
    random.Random(0).shuffle(entries)
    outcome(
        daemon,
        post(daemon, [dict(zip(("url", "start", "end"), it, strict=True)) for it in entries]),
    )
    stream(daemon, entries[:50])
    assert (bucket.count("get"), bucket.sent_bytes()) == (2, 2 * BLOCK_BYTES)


def test_a_short_row_of_ranges_is_one_request(bucket, daemon):
    stream(daemon, [(URL, start, start + 1000) for start in range(10**7, 10**7 + 50_000, 1024)])
    assert bucket.count("get") == 1
    assert bucket.sent_bytes() < 60_000


def test_a_whole_block_takes_the_place_of_its_extents(bucket, daemon):
    stream(daemon, [(URL, start, start + 100) for start in (10, 10**6, 2 * 10**6, 5 * 10**6)])
    daemon.settle()
    assert daemon.status()["cache"]["blocks"] == 4
    assert SHARD.matches(read(daemon, URL, span(50, 200)), 50)
    daemon.settle()
    assert daemon.status()["cache"]["blocks"] == 2


def test_extents_of_a_replaced_version_are_not_served(bucket, start_daemon):
    bucket.put("shard", Synthetic(SHARD.size, 2))
    daemon = start_daemon()
    with Client(daemon.url) as client, client.prefetch(entries := scattered(20)) as job:
        assert job.wait().complete
    bucket.put("shard", SHARD)
    daemon.restart()
    loaded(daemon)
    stream(daemon, entries)


def test_extents_that_are_read_make_room_for_those_to_come(bucket, start_daemon):
    bucket.put("shard", SHARD)
    stream(start_daemon("--cache-size=3MB"), scattered(400, 16_384))
    assert bucket.sent_bytes() < 2 * 400 * 16_384


def test_a_small_object_is_still_fetched_whole_and_held_against_its_checksum(bucket, daemon):
    bucket.put("small", content := Synthetic(10**6, 3))
    bucket.inject("corrupt", times=2)
    with Client(daemon.url) as client:
        ((_, body),) = client.stream([("s3://data/small", 5000, 6000)])
    assert content.matches(body, 5000)
    daemon.settle()
    bucket.reset_counts()
    assert content.matches(read(daemon, "s3://data/small"))
    assert bucket.count("get") == 0
