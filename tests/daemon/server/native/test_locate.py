import zlib

import pytest

from cacheproxy._daemon.read import direct
from cacheproxy._protocol import blockfile
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.limits import (
    MAX_LOCATE_REQUEST_BYTES,
    MAX_LOCATE_URLS,
    MAX_REPORTED_STRETCHES,
)
from tests.faults.readers import cache, noise, put_many


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--immutable=s3://data/", "--cache-size=64MB")


def locate(daemon, urls=(), **fields):
    answer = daemon.request("POST", "/v1/locate", {"urls": list(urls), "format": 2, **fields})
    assert answer.status == 200, answer.body
    return answer.json()


def hits(daemon):
    return daemon.metrics().reads()["hit"]


def test_the_answer_names_each_cached_file_and_fetches_nothing(bucket, daemon):
    ((url, body),) = (bodies := put_many(bucket, 1)).items()
    cache(daemon, bodies)
    bucket.reset_counts()
    answer = locate(daemon, ["s3://data/cold", url, "no url"])
    cold, (file_id, length, crc32), malformed = answer["files"]
    path = daemon.cache_dir / "blocks-v2" / blockfile.relative_path(file_id)
    assert answer["folder"] == path.parents[1].as_uri()
    assert (cold, malformed, length, crc32) == (None, None, 1000, zlib.crc32(body))
    assert path.read_bytes() == body
    assert (bucket.count("get"), hits(daemon)) == (0, 0)


def test_a_client_of_format_1_is_sent_to_http(bucket, daemon):
    cache(daemon, bodies := put_many(bucket, 2))
    assert daemon.request("POST", "/v1/locate", {"urls": [*bodies]}).json()["files"] == [None] * 2


def test_a_report_counts_what_was_read_and_only_once(bucket, daemon):
    cache(daemon, bodies := put_many(bucket, 5))
    grant = locate(daemon, ["s3://data/cold", *bodies])["grant"]
    for _ in range(2):
        locate(daemon, report={"grant": grant, "tried": 4, "failed": [2, 99]})
        assert hits(daemon) == 2


def test_grants_that_are_never_reported_do_not_pile_up(bucket, start_daemon, monkeypatch):
    monkeypatch.setattr(direct, "_MOST_UNREPORTED_GRANTS", 2)
    daemon = start_daemon()
    cache(daemon, bodies := put_many(bucket, 1))
    for grant in [locate(daemon, bodies)["grant"] for _ in range(5)]:
        locate(daemon, report={"grant": grant, "tried": 1})
    assert hits(daemon) == 2


def test_a_run_is_of_one_kind_and_a_small_part_of_the_cache(bucket, daemon):
    cache(daemon, bodies := put_many(bucket, 30, 100_000))
    warm, cold = list(bodies), [f"s3://data/cold/{n}" for n in range(12)]

    def run(urls):
        return [bool(file) for file in locate(daemon, urls, in_order=True)["files"]]

    assert run(warm[:3] + cold + warm) == [True] * 3
    assert run(cold + warm) == [False] * 12
    assert 5 < len(run(warm)) < 15


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b'{"urls": ["\xff"]}', 400),
        (b"[" * 100_000, 400),
        ({"urls": "s3://data/a"}, 400),
        ({"url": []}, 400),
        ({"job": ""}, 400),
        ({"report": {"grant": "a", "tried": -1}}, 400),
        ({"urls": ["s3://data/a"] * (MAX_LOCATE_URLS + 1)}, 413),
        ({"urls": ["a" * MAX_LOCATE_REQUEST_BYTES]}, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused(daemon, body, status):
    assert daemon.request("POST", "/v1/locate", body).status == status


@pytest.fixture
def shard(bucket, start_daemon):
    """``shard(**fields)`` asks about a cached object of three blocks."""
    daemon = start_daemon("--immutable=s3://data/")
    stored = bucket.put("shard", body := noise(2 * BLOCK_BYTES + 10))
    cache(daemon, {"s3://data/shard": body})

    def ask(**fields):
        request = {"url": "s3://data/shard", "etag": stored.etag, "format": 2, **fields}
        return daemon.request("POST", "/v1/locate/blocks", request)

    ask.daemon, ask.body = daemon, body
    return ask


def test_blocks_are_named_in_a_row_once_each_has_been_verified(shard):
    lengths = [[file[1] for file in shard(block=n).json()["files"]] for n in (2, 1, 0, 3)]
    assert lengths == [[10], [BLOCK_BYTES, 10], [BLOCK_BYTES, BLOCK_BYTES, 10], []]
    ((file_id, _, _),) = shard(block=2).json()["files"]
    path = shard.daemon.cache_dir / "blocks-v2" / blockfile.relative_path(file_id)
    assert path.read_bytes() == shard.body[-10:]
    assert hits(shard.daemon) == 0


def test_no_block_of_another_version_is_named(shard):
    assert shard(etag='"other"', block=0).json()["files"] == []


def test_a_report_of_stretches_counts_once(shard):
    for _ in range(2):
        assert shard(report={"id": "a", "read": [[0, 10], [20, 25]]}).json() == {}
        assert hits(shard.daemon) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"url": "no url"},
        {"block": -1},
        {"job": ""},
        {"report": {"id": "a", "read": [[0, 1], [5, 5]]}},
        {"report": {"id": "a", "read": [[0, 1], [BLOCK_BYTES - 1, BLOCK_BYTES + 1]]}},
        {"report": {"id": "a", "read": [[0, 1]] * (MAX_REPORTED_STRETCHES + 1)}},
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_for_blocks_is_refused_and_counts_nothing(shard, fields):
    assert (shard(**fields).status, hits(shard.daemon)) == (400, 0)
