import base64
import errno
import hashlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from threading import Event
from urllib.parse import quote

import pytest

from cacheproxy._daemon.origin.base import WriteOptions
from cacheproxy._daemon.write.objects import ABANDONED_AFTER_S
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import parse_url
from tests.faults.readers import cache, metric, put_many, read, wrong_among
from tests.support.daemons import eventually

MIB = 2**20
# Under --immutable no recheck can hide a missed invalidation.
FLAGS = [f"--{flag}={it}://data/w/" for flag in ("allow-write", "immutable") for it in ("s3", "gs")]


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(*FLAGS)


@pytest.fixture
def path(store):
    return f"/{store}/data/w/a"


@pytest.fixture
def background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def stored(bucket):
    return bucket.get("w/a").content.read()


def noise(size):
    return random.Random(size).randbytes(size)


def md5_of(body):
    return base64.b64encode(hashlib.md5(body).digest()).decode()


class Upload:
    def __init__(self, daemon, store):
        self.daemon, self.url = daemon, f"{store}://data/w/a"
        started = daemon.request("POST", "/v1/uploads", {"url": self.url}).json()
        self.path = f"/v1/uploads/{quote(started['id'], safe='')}"
        self.parallel = started["parallel"]

    def put(self, number, offset, body):
        query = f"url={self.url}&part={number}&offset={offset}"
        return self.daemon.request("PUT", f"{self.path}?{query}", body).json()

    def finish(self, parts):
        return self.daemon.request("POST", self.path, {"url": self.url, "parts": parts})


@pytest.mark.parametrize("size", [0, 1000, 4 * MIB, 4 * MIB + 1])
def test_a_write_shows_at_once_and_is_read_from_the_disk(bucket, daemon, store, path, size):
    bucket.put("w/a", b"old")
    assert daemon.get(path).body == b"old"
    listing = f"/v1/list?url={store}://data/w/"
    daemon.get(listing)
    body, meta = noise(size), "x-amz-meta-step" if store == "s3" else "x-goog-meta-step"
    headers = {"Content-Type": "text/csv", meta: "7", "Content-MD5": md5_of(body)}
    written = daemon.request("PUT", path, body, headers).json()
    assert stored(bucket) == body
    bucket.reset_counts()
    read = daemon.get(path)
    assert (read.body, read.headers["ETag"], written["size"]) == (body, written["etag"], size)
    assert (read.headers["Content-Type"], read.headers[meta]) == ("text/csv", "7")
    assert bucket.sent_bytes() == 0
    assert f'"size":{size},'.encode() in daemon.get(listing).body


def test_what_was_written_stays_cached_through_a_restart(bucket, daemon, path):
    daemon.request("PUT", path, b"new")
    daemon.restart()
    assert (daemon.get(path).body, bucket.sent_bytes()) == (b"new", 0)


def test_a_delete_shows_at_once_and_may_be_repeated(bucket, daemon, path):
    daemon.request("PUT", path, b"new")
    for _ in range(2):
        assert daemon.request("DELETE", path).status == 200
        assert (daemon.get(path).status, bucket.get("w/a")) == (404, None)


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("PUT", "/s3/data/other", b"x"),
        ("PUT", "/s3/data/w/../other", b"x"),
        ("DELETE", "/gs/data/other", None),
        ("GET", "/v1/writable?url=s3://data/", None),
        ("POST", "/v1/uploads", {"url": "s3://data/other"}),
        ("PUT", "/v1/uploads/x?url=s3://data/other&part=1&offset=0", b"x"),
        ("POST", "/v1/uploads/x", {"url": "s3://data/other", "parts": [{"size": 1, "tag": "t"}]}),
        ("DELETE", "/v1/uploads/x?url=s3://data/other", None),
    ],
)
def test_a_refusal_names_the_flag(bucket, daemon, method, target, body):
    answer = daemon.request(method, target, body)
    assert (answer.status, bucket.count()) == (403, 0)
    assert "--allow-write" in answer.error["message"]


def test_a_request_that_could_be_misread_changes_nothing(bucket, daemon):
    here, part = "/s3/data/w/a", "/v1/uploads/x?url=s3://data/w/a"
    for method, target, body, headers, cure in [
        ("PUT", f"{here}?partNumber=1", b"x", {}, "%3F"),
        ("DELETE", f"{here}?versionId=1", None, {}, "%3F"),
        ("DELETE", here, None, {"If-None-Match": "*"}, "no condition"),
        ("PUT", here, b"x", {"x-amz-copy-source": "data/b"}, "S3 and GCS ports"),
        ("PUT", here, b"x", {"Content-Range": "bytes 1-1/2"}, "does not take"),
        ("PUT", here, b"x", {"If-None-Match": '"tag"'}, "one condition"),
        ("PUT", here, b"x", {"Content-MD5": "abc"}, "base64"),
        ("PUT", here, iter([b"x"]), {}, "Content-Length"),
        ("PUT", here, None, {"Content-Length": str(6 * 2**30)}, "in parts"),
        ("PUT", f"{part}&part=0&offset=0", b"x", {}, "from 1 to 10,000"),
        ("PUT", f"{part}&part=1", b"x", {}, "offset="),
        ("POST", "/v1/uploads", b"\xff[", {}, "send JSON"),
        ("POST", "/v1/uploads/x", {"url": "s3://data/w/a", "parts": []}, {}, "send JSON"),
    ]:
        answer = daemon.request(method, target, body, headers)
        assert answer.status in (400, 413)
        assert cure in answer.error["message"]
    assert bucket.count() == 0


def test_conditions_are_kept(bucket, daemon, path):
    def put(body, name, value):
        return daemon.request("PUT", path, body, {name: value})

    assert put(b"0", "If-Match", '"none"').status == 412
    first = put(b"1", "If-None-Match", "*").json()["etag"]
    assert put(b"2", "If-None-Match", "*").status == 412
    assert put(b"3", "If-Match", first).status == 200
    assert put(b"4", "If-Match", first).status == 412
    assert stored(bucket) == daemon.get(path).body == b"3"


def test_the_origin_decides_a_condition(bucket, daemon, path, background):
    etag = daemon.request("PUT", path, b"first").json()["etag"]
    with bucket.hold(op="write") as gate:
        put = background(daemon.request, "PUT", path, b"ours", {"If-Match": etag})
        gate.wait()
        bucket.put("w/a", b"theirs")
    assert (put.result().status, daemon.get(path).body) == (412, b"theirs")


def test_a_wrong_checksum_leaves_the_old_object(bucket, daemon, path):
    bucket.put("w/a", b"old")
    assert daemon.request("PUT", path, noise(MIB), {"Content-MD5": md5_of(b"")}).status == 400
    assert stored(bucket) == daemon.get(path).body == b"old"


def test_a_cut_body_leaves_the_old_object(bucket, daemon, path):
    bucket.put("w/a", b"old")
    with daemon.socket() as sock:
        head = f"PUT {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {5 * MIB + 1}\r\n\r\n"
        sock.sendall(head.encode() + bytes(5 * MIB))
        eventually(lambda: bucket.count("write"))
    eventually(lambda: not bucket.in_flight)
    assert stored(bucket) == daemon.get(path).body == b"old"


@pytest.mark.parametrize("size", [0, 10, MIB])
def test_a_body_that_fails_after_its_last_byte_stores_nothing(bucket, daemon, store, size):
    async def chunks():
        yield bytes(size)
        raise InvalidRequestError("the trailer is wrong")

    url = parse_url(bucket.url("w/a", store))
    with pytest.raises(InvalidRequestError, match="trailer"):
        daemon.call(daemon.service.object_writes.put, url, chunks(), size, WriteOptions(), None)
    eventually(lambda: not bucket.in_flight)
    assert bucket.get("w/a") is None


def test_the_answer_waits_for_the_origin_and_a_read_meanwhile_does_not_last(
    bucket, daemon, path, background
):
    bucket.put("w/a", b"old")
    with bucket.hold(op="write") as gate:
        put = background(daemon.request, "PUT", path, b"new")
        gate.wait()
        assert daemon.get(path).body == b"old"
        assert not put.done()
    assert (put.result().status, daemon.get(path).body) == (200, b"new")


@pytest.mark.parametrize("held", [{"decided": True}, {"after_bytes": 1000}])
@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_an_older_fill_does_not_undo_a_write(bucket, daemon, path, background, held, method):
    bucket.put("w/a", bytes(5000))
    new = noise(5000) if method == "PUT" else None

    def read():
        answer = daemon.get(path)
        return None if answer.status == 404 else answer.body

    with bucket.hold(op="get", times=1, **held) as gate:
        older = background(read)
        gate.wait()
        assert daemon.request(method, path, new).status == 200
        assert read() == new
    assert older.exception() or older.result() in (bytes(5000), new)
    daemon.settle()
    assert read() == new


def test_of_two_writes_the_origins_last_wins_whichever_is_answered_last(
    bucket, daemon, path, background
):
    with bucket.hold(op="write", times=1, decided=True) as gate:
        first = background(daemon.request, "PUT", path, b"one")
        gate.wait()
        daemon.request("PUT", path, b"two")
    assert first.result().status == 200
    assert stored(bucket) == daemon.get(path).body == b"two"


def test_a_write_that_lands_after_its_failure_shows_at_once(bucket, daemon, store, path):
    bucket.put("w/a", b"old")
    bucket.inject("reset", op="write")
    assert daemon.request("PUT", path, b"newer").error["retryable"]
    assert daemon.get(path).body == b"old"
    listing = f"/v1/list?url={store}://data/w/"
    daemon.get(listing)
    daemon.settle()
    bucket.put("w/a", b"newer")
    assert daemon.get(path).body == b"newer"
    assert b'"size":5,' in daemon.get(listing).body


def test_a_silent_origin_times_out(bucket, start_daemon, path):
    daemon = start_daemon(*FLAGS, "--read-deadline=0.2s")
    bucket.inject("hang", op="write")
    assert daemon.request("PUT", path, noise(MIB)).error["code"] == "origin_timeout"


def test_a_write_needs_no_room_and_no_working_disk(bucket, start_daemon, path, monkeypatch):
    daemon, body = start_daemon(*FLAGS, "--cache-size=10MB"), noise(13 * MIB)
    assert daemon.request("PUT", path, body).status == 200
    assert stored(bucket) == daemon.get(path).body == body

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(daemon.service.cache.volume[0].files, "write", fail)
    assert daemon.request("PUT", path, b"new").status == 200
    assert stored(bucket) == daemon.get(path).body == b"new"


def test_a_write_needs_no_right_to_read(bucket, daemon, path):
    bucket.inject(403, op="stat")
    assert (daemon.request("PUT", path, b"new").status, stored(bucket)) == (200, b"new")


def test_unaligned_parts_out_of_order_stay_cached(bucket, daemon, store, path):
    body, upload = noise(11 * MIB + 7), Upload(daemon, store)
    order = (2, 0, 1) if upload.parallel else (0, 1, 2)
    sent = {n: upload.put(n + 1, n * 5 * MIB, body[n * 5 * MIB :][: 5 * MIB]) for n in order}
    assert daemon.get(path).status == 404
    assert upload.finish([sent[n] for n in range(3)]).json()["size"] == len(body)
    assert stored(bucket) == daemon.get(path).body == body
    assert bucket.sent_bytes() == 0


def test_an_upload_outlasts_a_restart(bucket, daemon, store, path):
    body, upload = noise(6 * MIB), Upload(daemon, store)
    first = upload.put(1, 0, body[: 5 * MIB])
    daemon.restart()
    assert upload.finish([first, upload.put(2, 5 * MIB, body[5 * MIB :])]).status == 200
    assert stored(bucket) == daemon.get(path).body == body


def test_an_abandoned_upload_expires(bucket, start_daemon, store):
    now = [time.time()]
    daemon = start_daemon(*FLAGS, clock=lambda: now[0])
    upload = Upload(daemon, store)
    part = upload.put(1, 0, noise(5 * MIB))
    assert daemon.service.cache.space.used_bytes > 5 * MIB
    now[0] += ABANDONED_AFTER_S + 1
    daemon.keep_house()
    assert daemon.service.cache.space.used_bytes == 0
    eventually(lambda: any(it.method == "DELETE" and it.status for it in bucket.log))
    assert upload.finish([part]).error["code"] == "upload_not_found"


@pytest.mark.parametrize("restarts", [False, True])
def test_a_refused_write_keeps_the_cached_bytes(bucket, daemon, path, restarts):
    bucket.put("w/a", b"old")
    daemon.get(path)
    daemon.settle()
    assert daemon.request("PUT", path, b"new", {"If-None-Match": "*"}).status == 412
    if restarts:
        daemon.restart()
    bucket.reset_counts()
    assert (daemon.get(path).body, bucket.sent_bytes()) == (b"old", 0)


def test_a_kill_during_a_write_leaves_no_trusted_old_version(bucket, spawn_daemon):
    bucket.put("w/a", b"old")
    daemon = spawn_daemon(*FLAGS)
    assert read(daemon, "s3://data/w/a") == b"old"
    eventually(lambda: metric(daemon, "cache_blocks"))
    connection = HTTPConnection(daemon.url.removeprefix("http://"))
    with bucket.hold(op="write", decided=True) as gate, closing(connection):
        connection.request("PUT", "/s3/data/w/a", b"new")
        gate.wait()
        daemon.kill()
    assert read(spawn_daemon(*FLAGS), "s3://data/w/a") == b"new"


def test_a_write_in_doubt_keeps_only_the_listings_of_its_key_from_the_cache(
    bucket, daemon, store, path
):
    bucket.put("w/other/a", b"x")
    bucket.inject("reset", op="write")
    assert daemon.request("PUT", path, b"new").error["retryable"]
    for prefix, requests in [("w/other/", 1), ("w/", 2)]:
        bucket.reset_counts()
        for _ in range(2):
            assert daemon.get(f"/v1/list?url={store}://data/{prefix}").status == 200
        assert bucket.count("list") == requests


def test_a_delete_does_not_wait_for_another_keys_hung_fill(bucket, daemon, path, monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.cache.index._SETTLE_PATIENCE_S", 3600)
    monkeypatch.setattr("cacheproxy._daemon.write.writer._CATALOGUE_PATIENCE_S", 3600)
    bucket.put("w/a", b"old")
    bucket.put("other", b"x")
    files, is_held, is_well = daemon.service.cache.volume[0].files, Event(), Event()
    write = files.write
    monkeypatch.setattr(files, "write", lambda *it: (is_held.set(), is_well.wait(), write(*it))[-1])
    try:
        daemon.get("/s3/data/other")
        assert is_held.wait(60)
        assert daemon.request("DELETE", path).status == 200
    finally:
        is_well.set()
    assert daemon.get(path).status == 404


def test_an_idle_upload_gives_way_to_reads_and_can_still_be_finished(bucket, start_daemon, store):
    now = [time.time()]
    daemon = start_daemon(*FLAGS, "--cache-size=16MB", clock=lambda: now[0])
    body, upload, dataset = noise(10 * MIB), Upload(daemon, store), put_many(bucket, 10, MIB)
    parts = [upload.put(n + 1, n * 5 * MIB, body[n * 5 * MIB :][: 5 * MIB]) for n in range(2)]
    now[0] += 60
    daemon.keep_house()
    assert daemon.service.cache.space.used_bytes > 10 * MIB, "nobody needs the room yet"
    for _ in range(3):
        bucket.reset_counts()
        cache(daemon, dataset)
        daemon.keep_house()
    assert bucket.sent_bytes() == 0
    assert upload.finish(parts).status == 200
    assert stored(bucket) == read(daemon, upload.url) == body


def test_an_idle_upload_gives_way_to_another_write(bucket, start_daemon, store):
    now = [time.time()]
    daemon = start_daemon(*FLAGS, "--cache-size=16MB", clock=lambda: now[0])
    Upload(daemon, store).put(1, 0, noise(10 * MIB))
    now[0] += 60
    assert daemon.request("PUT", f"/{store}/data/w/b", noise(8 * MIB)).status == 200
    assert (read(daemon, f"{store}://data/w/b"), bucket.sent_bytes()) == (noise(8 * MIB), 0)


@pytest.mark.parametrize("held", ["part", "finish"])
def test_an_upload_with_a_request_under_way_is_not_idle(bucket, start_daemon, background, held):
    now = [time.time()]
    daemon = start_daemon(*FLAGS, "--cache-size=16MB", clock=lambda: now[0])
    body, upload = noise(6 * MIB), Upload(daemon, "s3")
    parts = [upload.put(1, 0, body[: 5 * MIB])]

    def last_part():
        parts.append(upload.put(2, 5 * MIB, body[5 * MIB :]))

    if held == "finish":
        last_part()
    with bucket.hold(op="write") as gate:
        done = background(last_part) if held == "part" else background(upload.finish, parts)
        gate.wait()
        now[0] += 60
        assert not wrong_among(daemon, put_many(bucket, 15, MIB))
        eventually(lambda: daemon.service.counters.evicted_blocks)
        daemon.keep_house()
    assert (done.result() or upload.finish(parts)).status == 200
    assert (read(daemon, upload.url), bucket.sent_bytes("w/a")) == (body, 0)


def test_the_old_versions_file_is_gone_before_the_answer(bucket, daemon, monkeypatch, background):
    """A client that holds a grant would read it in place."""
    monkeypatch.setattr("cacheproxy._daemon.write.writer.LEASE_S", 0)
    (url,) = bodies = put_many(bucket, 1, prefix="w/")
    cache(daemon, bodies)
    files, is_held, is_well = daemon.service.cache.volume[0].files, Event(), Event()
    delete = files.delete
    monkeypatch.setattr(files, "delete", lambda it: (is_held.set(), is_well.wait(), delete(it)))
    try:
        answer = background(daemon.request, "DELETE", url.replace("s3://", "/s3/"))
        assert is_held.wait(60)
        daemon.call(daemon.service.cache.persistence.flush)
        daemon.status()
        assert not answer.done()
    finally:
        is_well.set()
    assert answer.result().status == 200
