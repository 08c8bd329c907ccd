"""What a start brings back, and what it serves before it has."""

import threading

import pytest

from cacheproxy._daemon.cache import recovery
from cacheproxy._daemon.store.catalogue import Catalogue
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.urls import parse_url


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


def test_reads_hit_and_fill_while_the_index_loads(bucket, daemon, monkeypatch):
    bucket.put("old", b"old")
    bucket.put("new", b"new")
    results(daemon, ["old"])
    rows, may_load = Catalogue.rows, threading.Event()

    def slow_rows(catalogue):
        while not may_load.is_set():
            yield b"0123456789abcdefs3://data/filler", None
        yield from rows(catalogue)

    monkeypatch.setattr(Catalogue, "rows", slow_rows)
    daemon.call(daemon.service.recovery.loaded.wait)
    daemon.restart()
    try:
        assert results(daemon, ["old", "new"]) == ["hit", "miss"]
        assert daemon.status()["cache"]["loading"]
    finally:
        may_load.set()
    daemon.call(daemon.service.recovery.loaded.wait)
    assert results(daemon, ["old", "new"]) == ["hit", "hit"]
    assert daemon.status()["cache"]["blocks"] == 2


def test_a_catalogue_that_hangs_at_the_start_holds_up_no_read(bucket, daemon, monkeypatch):
    bucket.put("k", b"body")
    is_well = threading.Event()
    monkeypatch.setattr(recovery, "_LOOK_UP_PATIENCE_S", 0.05)
    results(daemon, "k")
    monkeypatch.setattr(Catalogue, "get", lambda *_: is_well.wait() and None)
    daemon.call(daemon.service.recovery.loaded.wait)
    daemon.restart()
    try:
        assert daemon.get("/s3/data/k").body == b"body"
    finally:
        is_well.set()


@pytest.mark.parametrize("pattern", ["s3://data/a/", "s3://data/a/*", "s3://data/{a,c}/"])
def test_evict_waits_only_for_its_own_rows_while_the_index_loads(
    bucket, daemon, monkeypatch, pattern
):
    keys = ["a/1", "a/2", "a/3", "a0", "b/1"]
    for key in keys:
        bucket.put(key, b"body")
    results(daemon, keys)
    rows, may_load = Catalogue.rows, threading.Event()

    def slow_rows(catalogue):
        # These are read before the eviction, and must not undo it.
        early = list(rows(catalogue))
        while not may_load.is_set():
            yield b"0123456789abcdefs3://data/filler", None
        yield from early

    monkeypatch.setattr(
        Catalogue, "rows", lambda it, prefix=b"": rows(it, prefix) if prefix else slow_rows(it)
    )
    monkeypatch.setattr("cacheproxy._daemon.store.catalogue._ROWS_A_QUERY", 2)
    daemon.call(daemon.service.recovery.loaded.wait)
    daemon.restart()
    try:
        assert daemon.call(daemon.service.evict, parse_url(pattern)) == (3, 12)
        assert daemon.status()["cache"]["loading"]
    finally:
        may_load.set()
    daemon.call(daemon.service.recovery.loaded.wait)
    assert results(daemon, keys) == ["miss"] * 3 + ["hit"] * 2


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
    read_again, volume = [], daemon.service.cache.volume
    monkeypatch.setattr(volume.files, "read_whole", lambda file, wait: read_again.append(file))
    answer = daemon.get(path, {"Range": "bytes=-8"})
    if is_sound:
        assert answer.body == content.read()[-8:]
    else:
        assert answer.error["code"] == "integrity"
    assert not read_again
