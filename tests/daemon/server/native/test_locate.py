import os
import zlib
from functools import partial
from types import SimpleNamespace

import pytest

from cacheproxy._daemon.read import direct
from cacheproxy._protocol import blockfile
from cacheproxy._protocol.blockfile import BLOCK_BYTES, UNCHECKED, VERIFIED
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
    cold, (size, file), malformed = answer["objects"]
    file_id, start, length, folder, offset, crc32, _ = file
    path = daemon.cache_dir / "blocks-v2" / blockfile.relative_path(file_id)
    assert answer["folders"][folder] == path.parents[1].as_uri()
    assert (cold, malformed, start, offset) == (None, None, 0, 0)
    assert (size, length, crc32) == (1000, 1000, zlib.crc32(body))
    assert path.read_bytes() == body
    assert (bucket.count("get"), hits(daemon)) == (0, 0)


def test_a_client_of_format_1_is_sent_to_http(bucket, daemon):
    cache(daemon, bodies := put_many(bucket, 2))
    assert daemon.request("POST", "/v1/locate", {"urls": [*bodies]}).json()["files"] == [None] * 2
    request = {"url": next(iter(bodies)), "etag": '"a"', "block": 0, "job": None, "report": None}
    assert daemon.request("POST", "/v1/locate/blocks", request).json()["files"] == []


def test_a_report_counts_what_was_read_and_only_once(bucket, daemon):
    cache(daemon, bodies := put_many(bucket, 5))
    grant = locate(daemon, ["s3://data/cold", *bodies])["grant"]
    for _ in range(2):
        locate(daemon, reports=[{"grant": grant, "tried": 4, "failed": [2, 99]}])
        assert hits(daemon) == 2


def test_grants_that_are_never_reported_do_not_pile_up(bucket, start_daemon, monkeypatch):
    monkeypatch.setattr(direct, "_MOST_UNREPORTED_GRANTS", 2)
    daemon = start_daemon()
    cache(daemon, bodies := put_many(bucket, 1))
    for grant in [locate(daemon, bodies)["grant"] for _ in range(5)]:
        locate(daemon, reports=[{"grant": grant, "tried": 1}])
    assert hits(daemon) == 2


def test_a_run_is_of_one_kind_and_a_small_part_of_the_cache(bucket, daemon):
    cache(daemon, bodies := put_many(bucket, 30, 100_000))
    warm, cold = list(bodies), [f"s3://data/cold/{n}" for n in range(12)]

    def run(urls):
        return [bool(file) for file in locate(daemon, urls, in_order=True)["objects"]]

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
        ({"reports": [{"grant": "a", "tried": -1}]}, 400),
        ({"urls": [{"url": "s3://data/a", "start": 5, "end": 5}], "format": 2}, 400),
        ({"urls": ["s3://data/a"] * (MAX_LOCATE_URLS + 1)}, 413),
        ({"urls": ["a" * MAX_LOCATE_REQUEST_BYTES]}, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused(daemon, body, status):
    assert daemon.request("POST", "/v1/locate", body).status == status


@pytest.fixture
def shard(bucket, start_daemon):
    """A cached object of three blocks."""
    daemon = start_daemon("--immutable=s3://data/")
    stored = bucket.put("shard", body := noise(2 * BLOCK_BYTES + 10))
    cache(daemon, {"s3://data/shard": body})
    return SimpleNamespace(daemon=daemon, url="s3://data/shard", etag=stored.etag, body=body)


def test_a_lease_names_the_blocks_around_a_range_and_a_report_verifies_them(shard):
    entry = {"url": shard.url, "start": BLOCK_BYTES}
    ask = partial(locate, shard.daemon, [entry], lease=True, etag=shard.etag, user=os.geteuid())
    answer = ask()
    ((size, *files),) = answer["objects"]
    assert size == len(shard.body)
    assert [file[1:3] for file in files] == [[0, 2**22], [2**22, 2**22], [2**23, 10]]
    path = shard.daemon.cache_dir / "blocks-v2" / blockfile.relative_path(files[-1][0])
    assert path.read_bytes() == shard.body[-10:]
    ((_, *files),) = ask(reports=[{"grant": answer["grant"], "checked": [files[1][:2]]}])["objects"]
    assert [file[-1] for file in files] == [UNCHECKED, VERIFIED, UNCHECKED]
    assert hits(shard.daemon) == 0


def test_no_block_of_another_version_is_named(shard):
    assert locate(shard.daemon, [shard.url], lease=True, etag='"other"')["objects"] == [None]


def test_nothing_outside_allow_is_named(shard):
    shard.daemon.restart("--immutable=s3://data/", "--allow=s3://data/other/")
    shard.daemon.call(shard.daemon.service.recovery.loaded.wait)
    for options in ({}, {"in_order": True}, {"lease": True}, {"lease": True, "etag": "*"}):
        for entry in (shard.url, {"url": shard.url, "start": 5}):
            assert locate(shard.daemon, [entry], **options)["objects"] == [None]


def test_a_report_of_ranges_counts_once(shard):
    objects = [[shard.url, shard.etag, None]]
    for _ in range(2):
        locate(
            shard.daemon, ranges={"id": "a", "objects": objects, "read": [[0, 0, 9], [0, 9, 25]]}
        )
        assert hits(shard.daemon) == 2


@pytest.mark.parametrize(
    "read",
    [
        [[0, 0, 1], [0, 5, 5]],
        [[0, 0, 1], [1, 0, 1]],
        [[0, 0, 1], [0, 0, 2**40]],
        [[0, 0, 1]] * (MAX_REPORTED_STRETCHES + 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_report_of_ranges_is_refused_and_counts_nothing(daemon, read):
    ranges = {"id": "a", "objects": [["s3://data/a", '"a"', None]], "read": read}
    answer = daemon.request("POST", "/v1/locate", {"format": 2, "ranges": ranges})
    assert (answer.status, hits(daemon)) == (400, 0)
