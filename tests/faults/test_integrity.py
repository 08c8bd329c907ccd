"""Bytes that fail the origin's checksum, or were damaged on the disk, reach no reader."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from benchmarks.harness.damage import DAMAGES, block_files, catalogue_files, damage, flip
from cacheproxy import Client
from cacheproxy._client.batches import read_batch
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.readers import (
    Reader,
    attempt,
    body_of,
    cache,
    is_retryable,
    loaded,
    metric,
    noise,
    outcome,
    post,
    put_many,
    read,
    span,
    wrong_among,
)

SMALL, LARGE = noise(100_000), noise(BLOCK_BYTES + 100_000)


@pytest.mark.parametrize(
    ("store", "checksum", "body"),
    [
        *(("s3", name, SMALL) for name in ("crc32", "crc32c", "crc64nvme", "sha1", "sha256")),
        ("gs", "crc32c", SMALL),
        ("s3", "crc64nvme", LARGE),
        ("gs", "crc32c", LARGE),
        ("s3", "sha256", LARGE),
        ("s3", "crc64nvme", LARGE * 5),
        ("s3", "sha256", LARGE * 5),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else value,
)
def test_a_body_that_fails_the_origins_checksum_is_neither_completed_nor_kept(
    bucket, start_daemon, store, checksum, body
):
    daemon, url = start_daemon(), bucket.url("k", store)
    bucket.put("k", body, checksum=checksum)
    corruption = bucket.inject("corrupt", op="get", times=1)
    answer = attempt(daemon, url)
    assert corruption.fired
    assert answer is None or is_retryable(answer) or body_of(answer) == body
    daemon.settle()
    assert not wrong_among(daemon, {url: body})


@pytest.mark.parametrize("body", [SMALL, LARGE], ids=len)
def test_a_corrupt_prefetch_is_not_served_later(bucket, daemon, store, body):
    url = bucket.url("k", store)
    bucket.put("k", body)
    bucket.inject("corrupt", op="get", times=1)
    outcome(daemon, post(daemon, [url], warm=True))
    daemon.settle()
    daemon.restart()
    assert not wrong_among(daemon, {url: body})


def test_the_checksum_covers_a_body_that_was_resumed(bucket, daemon, store):
    url = bucket.url("k", store)
    bucket.put("k", SMALL)
    bucket.behaviour.connection_bytes_per_s = 2e6
    bucket.inject("cut", op="get", times=1)
    bucket.inject("corrupt", op="get", nth=2, times=1)
    answer = attempt(daemon, url)
    assert answer is None or is_retryable(answer) or body_of(answer) == SMALL
    assert read(daemon, url) == SMALL


def test_an_origin_that_is_always_corrupt_is_named(bucket, daemon, no_retries):
    bucket.put("k", SMALL)
    bucket.inject("corrupt", op="get")
    (failure,) = outcome(daemon, post(daemon, ["s3://data/k"], warm=True))["failures"]
    assert failure["code"] == "integrity"
    assert metric(daemon, "cache_blocks") == 0


def test_a_reader_gets_bytes_while_the_fill_runs(bucket, daemon):
    bucket.put("k", LARGE)
    with bucket.hold(op="get", after_bytes=2 * 2**20):
        reader = Reader(daemon, "s3://data/k")
        reader.take(2**20)
    assert body_of(reader.finish()) == LARGE


def test_an_etag_is_never_taken_for_a_checksum(bucket, daemon):
    bucket.put("k", SMALL, checksum=None, etag=f'"{"0" * 32}"')
    cache(daemon, {"s3://data/k": SMALL})
    assert attempt(daemon, "s3://data/k").headers["X-Cache"] == "hit"


WAYS_TO_READ = {
    "whole": lambda daemon, url, body: read(daemon, url) == body,
    "last bytes": lambda daemon, url, body: read(daemon, url, span(len(body) - 9)) == body[-9:],
    "client": lambda daemon, url, body: _by_client(daemon, url) == body,
}


def _by_client(daemon, url):
    with Client(daemon.url) as client:
        return client.read_many([url])[0]


@pytest.mark.parametrize("size", [5000, 2 * 2**20])
@pytest.mark.parametrize("way", WAYS_TO_READ)
def test_a_damaged_block_is_fetched_again_after_a_start(bucket, daemon, way, size):
    bodies = put_many(bucket, len(DAMAGES) + 2, size)
    for url, body in bodies.items():
        cache(daemon, {url: body})
    daemon.stop()
    *harmed, lost, _ = block_files(daemon.cache_dir)
    for path, kind in zip(harmed, DAMAGES, strict=True):
        damage(path, kind)
    lost.unlink()
    daemon.start()
    bucket.reset_counts()
    assert [url for url in bodies if not WAYS_TO_READ[way](daemon, url, bodies[url])] == []
    assert bucket.counts().objects_got == len(bodies) - 1
    assert metric(daemon, "damaged_blocks_total") >= len(DAMAGES)


def test_a_prefetch_verifies_no_block_that_it_never_read(bucket, daemon):
    bodies = put_many(bucket, 3)
    cache(daemon, bodies)
    daemon.stop()
    for path in block_files(daemon.cache_dir):
        damage(path, "the last bit")
    daemon.start()
    with Client(daemon.url) as client:
        assert dict(client.stream(list(bodies))) == bodies


def test_two_blocks_that_changed_places_are_both_refused(bucket, daemon):
    bodies = put_many(bucket, 2)
    cache(daemon, bodies)
    daemon.stop()
    first, second = block_files(daemon.cache_dir)
    first_bytes = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(first_bytes)
    daemon.start()
    assert not wrong_among(daemon, bodies)


@pytest.mark.parametrize("size", [5000, 2 * 2**20])
@pytest.mark.parametrize("harm", ["torn", "zeroed after the header", "folder removed"])
def test_files_that_are_damaged_or_removed_under_a_running_daemon_fail_no_read(
    bucket, daemon, harm, size
):
    bodies = put_many(bucket, 2, size)
    cache(daemon, bodies)
    cache(daemon, bodies)
    if harm in DAMAGES:
        for path in block_files(daemon.cache_dir):
            damage(path, harm)
    else:
        shutil.rmtree(daemon.cache_dir)
    daemon.keep_house()
    cache(daemon, bodies)
    assert {attempt(daemon, url).headers["X-Cache"] for url in bodies} == {"hit"}


def _rewrite_rows(path, change):
    with closing(sqlite3.connect(path)) as database, database:
        rows = database.execute("SELECT rowid, value FROM Cache").fetchall()
        values = change([value for _, value in rows])
        for (rowid, _), value in zip(rows, values, strict=True):
            database.execute("UPDATE Cache SET value = ? WHERE rowid = ?", (value, rowid))


def _zero_later_pages(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


CATALOGUE_DAMAGES = {
    "deleted": lambda path: path.unlink(),
    "torn": lambda path: damage(path, "torn"),
    "zeroed": lambda path: damage(path, "zeroed"),
    "later pages zeroed": _zero_later_pages,
    "noise": lambda path: path.write_bytes(noise(50_000)),
    "rows shifted": lambda path: _rewrite_rows(path, lambda rows: rows[1:] + rows[:1]),
    "a bit in each row": lambda path: _rewrite_rows(
        path, lambda rows: [flip(row, n % len(row)) for n, row in enumerate(rows)]
    ),
}


@pytest.mark.parametrize("kind", CATALOGUE_DAMAGES)
def test_a_damaged_catalogue_costs_only_fetches(bucket, daemon, kind):
    bodies = put_many(bucket, 60)
    cache(daemon, bodies)
    etags = [attempt(daemon, url).headers["ETag"] for url in bodies]
    daemon.stop()
    CATALOGUE_DAMAGES[kind](catalogue_files(daemon.cache_dir)[0])
    daemon.start()
    answers = [attempt(daemon, url) for url in bodies]
    assert [body_of(answer) for answer in answers] == list(bodies.values())
    assert [answer.headers["ETag"] for answer in answers] == etags

    loaded(daemon)
    cache(daemon, bodies)
    daemon.restart()
    bucket.reset_counts()
    assert not wrong_among(daemon, bodies)
    assert (bucket.sent_bytes(), len(block_files(daemon.cache_dir))) == (0, len(bodies))


def test_what_waits_for_a_paused_reader_is_not_overwritten_by_other_reads(start_daemon, bucket):
    daemon = start_daemon("--immutable=s3://data/")
    bodies = {
        bucket.url(f"k{n}"): bytes([n]) * size for n, size in enumerate([40_000, 200_000] * 4)
    }
    for url, body in bodies.items():
        bucket.put(url.rpartition("/")[2], body)
    urls = list(bodies) * 40
    with Client(daemon.url, direct=False) as client:
        client.prefetch(bodies).wait()
        paused = read_batch(client._transport, urls)
        for url, body in zip(urls, paused, strict=True):
            assert body == bodies[url]
            assert client.read(urls[1]) == bodies[urls[1]]
