import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheproxy._daemon.read.stream import Read
from cacheproxy._daemon.server import reply
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol import frames
from cacheproxy._protocol.limits import MAX_BATCH_URLS
from tests.support.daemons import eventually


def unpack(data):
    """Each whole frame's body, or its error's code."""
    found, offset = [], 0
    while offset + frames.FRAME_HEADER.size <= len(data):
        kind, length = frames.FRAME_HEADER.unpack_from(data, offset)
        offset += frames.FRAME_HEADER.size + length
        if offset <= len(data):
            payload = data[offset - length : offset]
            found.append(payload if kind == frames.BODY else json.loads(payload)["code"])
    return found


def not_in_memory(*_):
    raise BlockingIOError


def read(daemon, urls, **options):
    answer = daemon.request("POST", "/v1/read", {"urls": urls, **options})
    assert (answer.status, answer.headers["Content-Type"]) == (200, frames.CONTENT_TYPE)
    return unpack(answer.body)


def test_each_url_gets_its_own_frame_in_order(bucket, daemon, store):
    large = Synthetic(9 * 2**20, 1).read(0, 9 * 2**20)
    bodies = {"a%20b": b"literal", "empty": b"", "large": large, "medium": large[:300_000]}
    for key, body in bodies.items():
        bucket.put(key, body)
    urls = [*(bucket.url(key, store) for key in [*bodies, "absent", "a%20b"]), "no url"]
    for _ in range(3):
        assert read(daemon, urls) == [*bodies.values(), "not_found", b"literal", "invalid_request"]
        daemon.settle()
    assert sum(daemon.metrics().reads().values()) == 15
    assert read(daemon, []) == []


def test_two_hundred_misses_are_in_flight_together(bucket, daemon, store):
    keys = [str(number) for number in range(200)]
    urls = [bucket.url(bucket.put(key, key.encode()).key, store) for key in keys]
    with ThreadPoolExecutor() as pool, bucket.hold(op="get") as gate:
        batch = pool.submit(read, daemon, urls)
        eventually(lambda: len({call.key for call in bucket.log}) == 200)
        gate.release()
    assert batch.result() == [key.encode() for key in keys]
    assert daemon.metrics().reads()["miss"] == 200


def test_fresh_rechecks(bucket, daemon):
    urls = [bucket.url(bucket.put("k", b"old").key)]
    read(daemon, urls)
    daemon.settle()
    bucket.put("k", b"new")
    assert read(daemon, urls) == [b"old"]
    assert read(daemon, urls, fresh=True) == [b"new"]


def test_a_failure_in_mid_body_keeps_the_frames_before_it(bucket, daemon, no_retries):
    bucket.put("first", b"whole")
    bucket.put("big", Synthetic(9 * 2**20, 1))
    bucket.inject("cut", key="big", after_bytes=8 * 2**20, times=1)
    bucket.inject(503, key="big", nth=2)
    with pytest.raises(http.client.IncompleteRead) as cut:
        read(daemon, [bucket.url("first"), bucket.url("big")])
    assert unpack(cut.value.partial) == [b"whole"]


def test_a_paused_client_holds_one_read_and_can_resume(bucket, daemon, monkeypatch):
    monkeypatch.setattr(reply, "_LONG_PAUSE_S", 0.01)
    opened, closed, real_open = [], set(), daemon.service.open

    async def recording_open(*arguments, **options):
        opened.append(await real_open(*arguments, **options))
        return opened[-1]

    real_close = Read.close
    monkeypatch.setattr(daemon.service, "open", recording_open)
    monkeypatch.setattr(Read, "close", lambda self: (closed.add(id(self)), real_close(self))[1])
    contents = [Synthetic(100_000, seed) for seed in range(300)]
    urls = [bucket.url(bucket.put(str(n), content).key) for n, content in enumerate(contents)]
    with daemon.connect() as connection:
        connection.request("POST", "/v1/read", json.dumps({"urls": urls}))
        response = connection.getresponse()
        eventually(lambda: len(opened) > 1 and len(opened) - len(closed) <= 1)
        assert daemon.context.connections.busy == 1
        assert unpack(response.read()) == [content.read(0, 100_000) for content in contents]
    daemon.settle()
    assert len(closed) == len(opened)


def test_a_client_that_leaves_leaves_nothing_open(bucket, daemon):
    urls = [bucket.url(bucket.put(str(number), b"x").key) for number in range(50)]
    with bucket.hold(key="0") as gate:
        with daemon.connect() as connection:
            connection.request("POST", "/v1/read", json.dumps({"urls": urls}))
            gate.wait(1)
        eventually(lambda: not daemon.context.connections.busy)
    daemon.settle()
    assert daemon.status()["cache"]["fill_memory_bytes"] == 0
    assert read(daemon, urls) == [b"x"] * 50


def test_a_batch_past_the_limit_is_refused(bucket, daemon):
    answer = daemon.request("POST", "/v1/read", {"urls": ["s3://data/k"] * (MAX_BATCH_URLS + 1)})
    assert (answer.status, answer.error["code"], bucket.count()) == (413, "limit_exceeded", 0)


def test_files_that_left_the_page_cache_are_asked_of_the_disk_together(
    start_daemon, bucket, monkeypatch
):
    daemon, hints = start_daemon("--immutable=s3://data/"), []
    bodies = [b"body %d" % number for number in range(300)]
    for number, body in enumerate(bodies):
        bucket.put(f"k{number}", body)
    urls = [bucket.url(f"k{number}") for number in range(300)]
    read(daemon, urls)
    daemon.settle()

    files = daemon.service.cache.volume[0].files
    bring_in = files.bring_in
    monkeypatch.setattr(files, "bring_in", lambda ids: hints.append(len(ids)) or bring_in(ids))
    assert (read(daemon, urls), hints) == (bodies, [])
    monkeypatch.setattr("cacheproxy._daemon.store.files.read_nowait", not_in_memory)
    assert read(daemon, urls) == bodies
    assert eventually(lambda: sum(hints) >= 256)
    assert hints[0] == 256 / 4


def test_a_hint_that_hangs_holds_up_no_batch(start_daemon, bucket, monkeypatch):
    daemon, is_well = start_daemon("--immutable=s3://data/"), threading.Event()
    urls = [bucket.url(key) for key in "ab"]
    for key in "ab":
        bucket.put(key, b"body")
    read(daemon, urls)
    daemon.settle()
    disk = daemon.service.cache.volume[0]
    monkeypatch.setattr(disk.files, "bring_in", lambda file_ids: is_well.wait())
    monkeypatch.setattr("cacheproxy._daemon.store.files.read_nowait", not_in_memory)
    try:
        for _ in range(3):
            assert read(daemon, urls) == [b"body"] * 2
        assert (disk.is_healthy, bucket.count("get")) == (True, 2)
    finally:
        is_well.set()
