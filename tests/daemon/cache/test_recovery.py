"""What a start brings back, and what it serves before it has."""

import asyncio
import shutil
import threading

import pytest

from cacheproxy import Client
from cacheproxy._daemon.cache import persistence
from cacheproxy._daemon.cache.persistence import Persistence
from cacheproxy._daemon.cache.recovery import DiskRecovery
from cacheproxy._daemon.status import Evicted
from cacheproxy._daemon.store.catalogue import Catalogue
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.urls import parse_url
from tests.faults.readers import NO_CACHE, cache, loaded, put_many


def results(daemon, keys):
    found = []
    for key in keys:
        found.append(daemon.get(f"/s3/data/{key}").headers["X-Cache"])
        daemon.settle()
    return found


def test_the_order_of_eviction_outlasts_a_restart(bucket, start_daemon):
    daemon = start_daemon("--max-blocks=4")
    for key in "abcdef":
        bucket.put(key, Synthetic(100, ord(key)))
    results(daemon, "abcdba")
    daemon.call(daemon.service.recovery.loaded.wait)
    daemon.restart()
    daemon.call(daemon.service.recovery.loaded.wait)
    assert results(daemon, "efab") == ["miss", "miss", "hit", "hit"]


def test_a_restart_with_no_read_keeps_the_order_too(bucket, start_daemon):
    daemon = start_daemon("--max-blocks=4")
    for key in "abcde":
        bucket.put(key, b"body")
    for keys in ("abcda", "", "b", ""):
        loaded(daemon)
        results(daemon, keys)
        loaded(daemon)
        daemon.restart()
    loaded(daemon)
    assert results(daemon, "edabc") == ["miss", "hit", "hit", "hit", "miss"]


@pytest.fixture
def paused(daemon, monkeypatch):
    """Restarts the daemon. Only the shards that a request needs load until the event is set."""

    def restart(*flags):
        may_load, load = asyncio.Event(), DiskRecovery.load

        async def late(*arguments):
            monkeypatch.setattr(DiskRecovery, "load", load)
            await may_load.wait()
            await load(*arguments)

        loaded(daemon)
        monkeypatch.setattr(DiskRecovery, "load", late)
        daemon.restart("--immutable=s3://data/", "--allow-write=s3://data/", *flags)
        return may_load

    return restart


def test_reads_hit_and_fill_while_the_index_loads(bucket, daemon, paused):
    for key in ("old", "new", "other"):
        bucket.put(key, b"body")
    results(daemon, ["old", "other"])
    may_load = paused()
    assert results(daemon, ["old", "new"]) == ["hit", "miss"]
    assert (daemon.service.usage().loading, daemon.service.usage().blocks) == (True, 2)
    daemon.call(may_load.set)
    loaded(daemon)
    assert results(daemon, ["old", "new", "other"]) == ["hit"] * 3


def test_a_write_while_the_index_loads_outlasts_a_kill(
    bucket, daemon, paused, start_daemon, tmp_path
):
    bucket.put("k", b"old")
    results(daemon, "k")
    paused()
    assert daemon.request("DELETE", "/s3/data/k").status == 200
    killed = shutil.copytree(daemon.cache_dir, tmp_path / "killed")
    for each in daemon, start_daemon("--immutable=s3://data/", cache_dir=killed):
        assert each.request("HEAD", "/s3/data/k").status == 404


def test_rows_that_have_yet_to_load_cost_no_pin_its_room(bucket, daemon, paused):
    pinned, client = put_many(bucket, 2, 10**6), Client(daemon.url)
    client.pin("s3://data/d/")
    cache(daemon, put_many(bucket, 8, 10**6, prefix="other/"))
    may_load = paused("--cache-size=6MB")
    cache(daemon, pinned)
    daemon.keep_house()
    daemon.call(may_load.set)
    loaded(daemon)
    daemon.keep_house()
    assert (client.pins()[0].complete, daemon.service.usage().objects) == (True, 5)


def test_a_catalogue_that_hangs_at_the_start_holds_up_no_read(bucket, daemon, monkeypatch):
    bucket.put("k", b"old")
    is_well, read = threading.Event(), Catalogue.read
    monkeypatch.setattr(persistence, "_STALLED_AFTER_S", 0.05)
    results(daemon, "k")
    monkeypatch.setattr(Catalogue, "read", lambda *it: is_well.wait() and read(*it))
    loaded(daemon)
    bucket.put("k", b"new")
    daemon.restart("--immutable=s3://data/")
    try:
        assert daemon.get("/s3/data/k").body == b"new"
    finally:
        is_well.set()
    for _ in range(2):
        loaded(daemon)
        daemon.settle()
        assert (daemon.get("/s3/data/k").body, daemon.service.usage().blocks) == (b"new", 1)
        daemon.restart()


@pytest.mark.parametrize("pattern", ["s3://data/a/", "s3://data/a/*", "s3://data/{a,c}/"])
def test_evict_finds_its_rows_while_the_index_loads(bucket, daemon, paused, pattern):
    keys = ["a/1", "a/2", "a/3", "a0", "b/1"]
    for key in keys:
        bucket.put(key, b"body")
    results(daemon, keys)
    may_load = paused()
    assert daemon.call(daemon.service.contents.evict, parse_url(pattern)) == Evicted(3, 12)
    assert daemon.status()["cache"]["loading"]
    daemon.call(may_load.set)
    loaded(daemon)
    assert results(daemon, keys) == ["miss"] * 3 + ["hit"] * 2


@pytest.mark.parametrize("size", [10, BLOCK_BYTES + 10])
def test_a_row_whose_removal_was_lost_yields_to_the_later_one(bucket, daemon, monkeypatch, size):
    with monkeypatch.context() as patch:
        patch.setattr(Persistence, "note_removal", lambda *_: None)
        patch.setattr(BlockFiles, "delete", lambda *_: None)
        for seed in (1, 2):
            bucket.put("k", content := Synthetic(size, seed))
            daemon.get("/s3/data/k", NO_CACHE)
            daemon.settle()
            daemon.call(daemon.service.cache.settle)
    daemon.restart("--immutable=s3://data/")
    loaded(daemon)
    assert content.matches(daemon.get("/s3/data/k").body)
    assert daemon.service.usage().blocks == 1 + size // BLOCK_BYTES


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_large_object_is_checked_whole_after_a_restart_with_no_block_read_again(
    bucket, daemon, monkeypatch, store, is_sound
):
    bucket.put("k", content := Synthetic(4 * BLOCK_BYTES, 1))
    path = f"/{store}/data/k"
    for index in (2, 1, 0):
        if index == 1 and not is_sound:
            bucket.inject("corrupt", times=1)
        daemon.get(path, {"Range": f"bytes={index * BLOCK_BYTES + 9}-{index * BLOCK_BYTES + 9}"})
        daemon.settle()
    assert daemon.service.usage().blocks == 3
    daemon.restart()
    read_again, volume = [], daemon.service.cache.volume[0]
    monkeypatch.setattr(volume.files, "read_whole", lambda file, wait: read_again.append(file))
    answer = daemon.get(path, {"Range": "bytes=-8"})
    if is_sound:
        assert answer.body == content.read()[-8:]
    else:
        assert answer.error["code"] == "integrity"
    assert not read_again
