"""A large object whose checksum cannot be put together from those of its blocks."""

import errno
import threading
import time

import pytest

from cacheproxy import Client
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.support.daemons import eventually

CONTENT = Synthetic(5 * BLOCK_BYTES, 1)


def read_in_block(daemon, index):
    start = index * BLOCK_BYTES + 9
    return daemon.get("/s3/data/k", {"Range": f"bytes={start}-{start}"})


@pytest.mark.parametrize("algorithm", ["sha256", "sha1"])
def test_it_is_checked_while_its_blocks_still_wait_for_the_disk(
    daemon, bucket, monkeypatch, algorithm
):
    bucket.put("k", CONTENT, checksum=algorithm)
    bucket.inject("corrupt", op="get", times=1, after_bytes=100)
    read_in_block(daemon, 0)
    daemon.settle()
    files, may_write = daemon.service.cache.volume[0].files, threading.Event()
    write = files.write
    monkeypatch.setattr(files, "write", lambda *it: may_write.wait() and write(*it))
    monkeypatch.setattr("cacheproxy._daemon.store.volume._STALLED_AFTER_S", 60)
    with Client(daemon.url) as client, client.prefetch([bucket.url("k")]) as job:
        try:
            eventually(lambda: job.status().failed)
        finally:
            may_write.set()
        assert [failure.code for failure in job.status().failures] == ["integrity"]
    assert CONTENT.matches(daemon.get("/s3/data/k").body)


def test_it_does_not_become_whole_while_the_disk_keeps_the_verdict_back(
    daemon, bucket, monkeypatch
):
    def no_descriptor(file, wait):
        raise OSError(errno.EMFILE, "too many open files")

    bucket.put("k", CONTENT, checksum="sha256")
    bucket.inject("corrupt", op="get", times=1, after_bytes=100)
    with monkeypatch.context() as patch:
        patch.setattr(daemon.service.cache.volume[0].files, "read_whole", no_descriptor)
        patch.setattr("cacheproxy._daemon.fill.fetcher._LINGER_S", 0)
        for index in reversed(range(5)):
            assert read_in_block(daemon, index).status == 206
            daemon.settle()
    assert daemon.service.usage().blocks == 4
    eventually(lambda: not daemon.service.memory.used_bytes)
    with Client(daemon.url) as client, client.prefetch([bucket.url("k")]) as job:
        assert [failure.code for failure in job.wait(60).failures] == ["integrity"]


def test_a_fill_that_ends_does_not_undo_newer_headers(daemon, bucket):
    def content_type(headers=None):
        return daemon.request("HEAD", "/s3/data/k", None, headers).headers["Content-Type"]

    bucket.put("k", CONTENT, headers={"content-type": "text/old"})
    assert content_type() == "text/old"
    with bucket.hold(op="get", times=1, after_bytes=1_000_000):
        read_in_block(daemon, 1)
        new = {"content-type": "text/new"}
        bucket.put("k", CONTENT, headers=new, modified_at=time.time() - 50)
        assert content_type({"Cache-Control": "no-cache"}) == "text/new"
    daemon.settle()
    assert content_type() == "text/new"
