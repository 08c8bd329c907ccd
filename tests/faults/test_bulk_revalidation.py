"""Fail the first operation, then the second, and so on until none fires.

One fault never fails a read, changes a byte or leaves anything behind.
"""

import errno
import itertools
import sqlite3
from contextlib import suppress

import pytest

from cacheproxy import Client
from cacheproxy._daemon.store.database import Database
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.disks import EVERYTHING, sqlite_error
from tests.faults.readers import (
    NO_CACHE,
    cache,
    loaded,
    noise,
    outcome,
    post,
    put_many,
    read,
    span,
    wrong_among,
)
from tests.support.daemons import audit, eventually

LARGE = noise(BLOCK_BYTES + 1000)


def tour(bucket, daemon, store, prefix):
    """A fill, a hit, a range, a recheck, a replacement, a prefetch and an eviction."""
    small, large = (bucket.url(prefix + key, store) for key in ("small", "large"))
    bucket.put(prefix + "small", b"first")
    bucket.put(prefix + "large", LARGE)
    assert read(daemon, large, span(BLOCK_BYTES + 1)) == LARGE[BLOCK_BYTES + 1 :]
    for _ in range(2):
        cache(daemon, {small: b"first", large: LARGE})
    assert read(daemon, small, NO_CACHE) == b"first"
    bucket.put(prefix + "small", b"other")
    assert read(daemon, small, NO_CACHE) == b"other"

    planned = put_many(bucket, 2, prefix=prefix + "planned/", store=store)
    with Client(daemon.url) as client:
        assert client.list(bucket.url(prefix + "planned/", store)) == list(planned)
        outcome(daemon, post(daemon, planned, job=prefix))
        assert not wrong_among(daemon, planned)
        daemon.request("DELETE", f"/v1/jobs/{prefix[:-1]}%2F")
        client.evict(bucket.url(prefix, store))


def assert_sound(daemon):
    daemon.settle()
    with suppress(AssertionError):
        eventually(lambda: not daemon.call(audit, daemon.service))
    assert daemon.call(audit, daemon.service) == []


@pytest.mark.parametrize("fault", [503, "reset", "cut"])
def test_no_single_fault_of_the_origin_shows(bucket, daemon, store, fault):
    for nth in itertools.count(1):
        injected = bucket.inject(fault, nth=nth, times=1)
        tour(bucket, daemon, store, f"{nth}/")
        assert_sound(daemon)
        bucket.clear_faults()
        if not injected.fired:
            break
    assert nth > 7


@pytest.mark.parametrize("times", [1, None], ids=["once", "from then on"])
def test_no_fault_of_the_disk_shows(bucket, start_daemon, disk, monkeypatch, times):
    monkeypatch.setattr("cacheproxy._daemon.store.volume._REST_AFTER_ERROR_S", 0)
    monkeypatch.setattr("cacheproxy._daemon.fill.fetcher._LINGER_S", 0.05)
    daemon = start_daemon()
    loaded(daemon)
    for nth in itertools.count(1):
        disk.fail(EVERYTHING, errno.EIO, nth=nth, times=times)
        tour(bucket, daemon, "s3", f"{nth}/")
        disk.heal()
        daemon.keep_house()
        assert_sound(daemon)
        if not disk.fired:
            break
    assert nth > 20


@pytest.mark.parametrize("code", [sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CORRUPT])
def test_no_single_fault_of_the_catalogue_shows(bucket, daemon, monkeypatch, code):
    calls_left = -1

    def failing(method):
        def call(*arguments):
            nonlocal calls_left
            calls_left -= 1
            if calls_left == 0:
                raise sqlite_error(code)
            return method(*arguments)

        return call

    for name in ("open", "transaction", "get", "put"):
        monkeypatch.setattr(Database, name, failing(getattr(Database, name)))
    kept = put_many(bucket, 1, prefix="kept/")
    for nth in itertools.count(1):
        replaced = put_many(bucket, 1, seed=nth)
        calls_left = nth
        assert [read(daemon, *replaced, NO_CACHE)] == list(replaced.values())
        cache(daemon, kept)
        daemon.restart()
        assert not wrong_among(daemon, kept | replaced)
        loaded(daemon)
        has_fired, calls_left = calls_left <= 0, -1
        assert_sound(daemon)
        if not has_fired:
            break
    assert nth > 4
