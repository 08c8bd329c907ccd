"""A full, failing or slow disk means slower, never failed. The folder may hold others' files."""

import errno
import os
import sqlite3
import threading

import pytest

from benchmarks.harness.damage import block_files, catalogue_files, damage
from cacheproxy._daemon.store.catalogue import Catalogue
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import StartupError
from cacheproxy._protocol.frames import BODY, FRAME_HEADER
from tests.faults.disks import EVERYTHING, READS, WRITES, sqlite_error
from tests.faults.readers import (
    Reader,
    attempt,
    body_of,
    cache,
    loaded,
    metric,
    outcome,
    post,
    put_many,
    wrong_among,
)
from tests.support.daemons import eventually


def caches_again(daemon, bucket):
    (url,) = put_many(bucket, 1, prefix="probe/")
    eventually(lambda: attempt(daemon, url).headers["X-Cache"] == "hit")
    eventually(lambda: metric(daemon, "disk_healthy") == 1)


def test_reads_go_on_through_a_full_then_a_failing_disk_and_caching_resumes(bucket, daemon, disk):
    warm = put_many(bucket, 3) | put_many(bucket, 1, BLOCK_BYTES + 1, prefix="large/")
    cold = put_many(bucket, 3, prefix="cold/") | put_many(bucket, 1, BLOCK_BYTES + 1, prefix="c/")
    cache(daemon, warm)

    disk.fail(("write",), errno.ENOSPC)
    bucket.reset_counts()
    cache(daemon, warm | cold)
    assert bucket.counts().objects_got == len(cold)
    assert metric(daemon, "disk_healthy") == 0
    errors = metric(daemon, "disk_errors_total")
    assert errors >= 1

    disk.fail(EVERYTHING, errno.EIO)
    cache(daemon, warm | cold)
    assert metric(daemon, "disk_errors_total") > errors

    disk.heal()
    caches_again(daemon, bucket)
    eventually(lambda: len(block_files(daemon.cache_dir)) == metric(daemon, "cache_blocks"))


def test_a_job_reads_on_through_a_full_disk_and_its_warm_up_is_honest(bucket, daemon, disk):
    bodies = put_many(bucket, 40)
    loaded(daemon)
    disk.fail(WRITES, errno.ENOSPC)
    status = outcome(daemon, post(daemon, bodies, warm=True))
    assert status["ready"] == 0
    assert not wrong_among(daemon, bodies)
    assert bucket.count("get") <= 3 * len(bodies)


def test_one_file_that_cannot_be_deleted_does_not_end_caching(bucket, daemon):
    cache(daemon, put_many(bucket, 1))
    (path,) = block_files(daemon.cache_dir)
    path.unlink()
    path.mkdir()
    daemon.request("POST", "/v1/evict", {"prefix": "s3://data/"})
    for _ in range(3):
        daemon.keep_house()
        daemon.call(daemon.service.cache.settle)
    assert metric(daemon, "disk_errors_total") == 1, "each error makes the disk rest"
    caches_again(daemon, bucket)
    path.rmdir()
    daemon.keep_house()


def test_a_shortage_of_descriptors_fails_no_read(bucket, daemon, disk):
    bodies = put_many(bucket, 2) | put_many(bucket, 1, 2 * 2**20, prefix="large/")
    cache(daemon, bodies)
    disk.fail(("open",), errno.EMFILE)
    assert not wrong_among(daemon, bodies)
    assert disk.fired
    assert metric(daemon, "cache_blocks") == len(bodies), "the files are sound"


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("code", [errno.EIO, None], ids=["failing", "cut short"])
def test_a_file_that_fails_in_mid_send_is_made_up_for(bucket, daemon, monkeypatch, batch, code):
    bodies = put_many(bucket, 2, 2**20) | put_many(bucket, 1, BLOCK_BYTES + 1, prefix="large/")
    cache(daemon, bodies)
    sendfile = os.sendfile

    def failing(socket_fd, file_fd, offset, count):
        if offset < 1000:
            return sendfile(socket_fd, file_fd, offset, 1000)
        if code is not None:
            raise OSError(code, os.strerror(code))
        return 0

    monkeypatch.setattr(os, "sendfile", failing)
    if batch:
        frames = [FRAME_HEADER.pack(BODY, len(body)) + body for body in bodies.values()]
        assert daemon.request("POST", "/v1/read", {"urls": list(bodies)}).body == b"".join(frames)
    else:
        assert not wrong_among(daemon, bodies)
    assert metric(daemon, "cache_blocks") == 1


def test_a_catalogue_that_cannot_be_written_fails_no_read_and_catches_up(
    bucket, daemon, monkeypatch
):
    def full(*arguments):
        raise sqlite_error(sqlite3.SQLITE_FULL)

    bodies = put_many(bucket, 5)
    loaded(daemon)
    with monkeypatch.context() as patch:
        patch.setattr(Catalogue, "write", full)
        cache(daemon, bodies)
        eventually(lambda: daemon.keep_house() or metric(daemon, "disk_errors_total"))
        assert not wrong_among(daemon, bodies)
    daemon.restart()
    bucket.reset_counts()
    assert not wrong_among(daemon, bodies)
    assert bucket.sent_bytes() == 0


def test_writes_that_hang_hold_up_no_reader(bucket, start_daemon, disk, monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.fill.fetcher._MEMORY_PATIENCE_S", 0.3)
    monkeypatch.setattr("cacheproxy._daemon.store.volume._STALLED_AFTER_S", 0.3)
    daemon, warm = start_daemon("--fill-memory=16MiB"), put_many(bucket, 3)
    cache(daemon, warm)
    disk.hold(WRITES)
    # Twice the memory for fills, so the bytes cannot all wait for the disk.
    cold = put_many(bucket, 32, 2**20, prefix="cold/")
    assert not wrong_among(daemon, cold | warm)
    assert disk.held.is_set()
    disk.heal()
    caches_again(daemon, bucket)


def test_a_read_that_hangs_on_the_disk_holds_up_no_other(bucket, daemon, disk):
    warm = put_many(bucket, 1)
    cache(daemon, warm)
    disk.hold(READS)
    with Reader(daemon, *warm) as slow:
        assert disk.held.wait(10)
        assert not wrong_among(daemon, put_many(bucket, 5, prefix="cold/"))
        assert daemon.get("/healthz").status == 200
        disk.heal()
        assert [body_of(slow.finish())] == list(warm.values())


def test_a_read_that_hangs_on_the_disk_goes_to_the_origin(bucket, daemon, disk, monkeypatch):
    warm = put_many(bucket, 20) | put_many(bucket, 1, 2**20, prefix="large/")
    cache(daemon, warm)
    monkeypatch.setattr("cacheproxy._daemon.store.volume._READ_PATIENCE_S", 0.02)
    disk.hold(READS)
    assert not wrong_among(daemon, warm)
    assert (metric(daemon, "disk_healthy"), metric(daemon, "cache_blocks")) == (0, len(warm))
    disk.heal()
    eventually(lambda: metric(daemon, "disk_healthy"))


def test_the_floor_of_free_space_is_left_to_the_disks_other_users(
    bucket, start_daemon, monkeypatch
):
    daemon, bodies = start_daemon("--min-free=1GB"), put_many(bucket, 10, 100_000)
    cache(daemon, bodies)
    room = Folder.room
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "room", lambda self: room(self)._replace(free_bytes=10**6))
        eventually(lambda: daemon.keep_house() or not block_files(daemon.cache_dir))
        cache(daemon, bodies)
        assert not block_files(daemon.cache_dir)
    daemon.keep_house()
    caches_again(daemon, bucket)


def test_a_second_daemon_is_refused_the_folder_and_harms_nothing(bucket, daemon, start_daemon):
    bodies = put_many(bucket, 3)
    cache(daemon, bodies)
    with pytest.raises(StartupError, match=r"another cacheproxy .* --cache-dir"):
        start_daemon(cache_dir=daemon.cache_dir)
    assert {attempt(daemon, url).headers["X-Cache"] for url in bodies} == {"hit"}


def test_a_strangers_files_outlast_eviction_and_recovery(bucket, start_daemon, tmp_path):
    daemon = start_daemon("--cache-size=1MB")
    cache(daemon, put_many(bucket, 1))
    daemon.stop()
    (block,), (catalogue, *_) = block_files(daemon.cache_dir), catalogue_files(daemon.cache_dir)
    strangers = [
        daemon.cache_dir / "thesis.tex",
        daemon.cache_dir / block.name,
        block.parent.parent / "notes.txt",
        block.with_name("notes.blk"),
        block.with_name(f"{block.name}.backup"),
        block.parent / "mine" / block.name,
        catalogue.with_name("notes.db"),
        tmp_path / "linked",
    ]
    for path in strangers:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    link = block.with_name(f"{1:014x}{block.parent.name}.blk")
    link.symlink_to(strangers[-1])

    damage(catalogue, "zeroed")
    daemon.start()
    loaded(daemon)
    cache(daemon, put_many(bucket, 30, 100_000))
    daemon.request("POST", "/v1/evict", {"prefix": "s3://data/"})
    daemon.stop()
    assert not block.exists(), "the daemon's own orphan goes"
    assert {path.read_text() for path in (*strangers, link)} == {"mine"}


def test_idle_jobs_expire_while_the_measuring_of_the_disk_hangs(
    bucket, start_daemon, clock, monkeypatch
):
    monkeypatch.setattr("cacheproxy._daemon.service._TICK_S", 0.01)
    daemon, room = start_daemon(clock=clock), Folder.room
    hangs, is_well = threading.Event(), threading.Event()
    loaded(daemon)
    outcome(daemon, post(daemon, put_many(bucket, 1), job="idle"))
    monkeypatch.setattr(Folder, "room", lambda self: hangs.set() or (is_well.wait() and room(self)))
    try:
        assert hangs.wait(10)
        assert daemon.status()["jobs"]
        clock.advance(3600)
        eventually(lambda: not daemon.status()["jobs"])
    finally:
        is_well.set()
