import asyncio
import http.client
import json

import pytest

from cacheproxy._daemon.server import bodies
from cacheproxy._daemon.server.native import documents, manifests
from cacheproxy._protocol.limits import MAX_MANIFEST_REQUEST_BYTES
from tests.support.daemons import eventually, exchange


def post(daemon, urls, **fields):
    answer = daemon.request("POST", "/v1/manifests", {"urls": urls, **fields})
    assert answer.status == 201, answer.body
    return answer.headers["Location"]


def announce(client, length):
    client.sendall(
        b"POST /v1/manifests HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
        b"Content-Length: %d\r\n\r\n" % length
    )


def test_a_manifest_is_prefetched_and_reports_each_failure(bucket, start_daemon, store):
    daemon = start_daemon(f"--allow={store}://data/ok/")
    for key, body in {"ok/a%20b": b"x", "ok/empty": b"", "ok/part": b"12345", "no": b"x"}.items():
        bucket.put(key, body)
    urls = [bucket.url(key, store) for key in ("ok/a%20b", "ok/empty", "ok/absent", "no")]
    path = post(daemon, [*urls, {"url": bucket.url("ok/part", store), "start": 1, "end": 3}])

    status = daemon.get(f"{path}?wait=30").json()
    assert (status["state"], status["total"], status["ready"]) == ("done", 5, 3)
    failures = {failure["url"]: failure["code"] for failure in status["failures"]}
    assert failures == {urls[2]: "not_found", urls[3]: "access_denied"}
    assert daemon.get(f"/{store}/data/ok/a%2520b").headers["X-Cache"] == "prefetched"


def test_a_manifest_is_extended_warmed_and_cancelled(bucket, daemon):
    url = bucket.url(bucket.put("k", b"x").key)
    path = post(daemon, [], id="first", job="run/1 猫")
    assert post(daemon, [], id="first", job="run/1 猫") == path == "/v1/manifests/first"
    for _ in range(2):
        assert daemon.request("POST", f"{path}/urls", {"urls": [url], "at": 0}).json()["total"] == 1
    assert daemon.request("POST", f"{path}/urls", {"urls": [url], "at": 5}).status == 409
    assert daemon.request("PATCH", path, {"warm": False}).status == 400
    assert daemon.request("PATCH", path, {"warm": True}).status == 200
    assert daemon.get(f"{path}?wait=nan").status == 400
    assert daemon.request("DELETE", path).json()["state"] == "cancelled"

    post(daemon, [url], job="run/1 猫")
    assert daemon.request("DELETE", "/v1/jobs/run%2F1%20%E7%8C%AB").status == 204
    assert daemon.status()["jobs"] == []
    assert daemon.get("/v1/manifests/unknown").error["code"] == "manifest_not_found"


def test_a_bad_manifest_changes_nothing(bucket, daemon):
    urls = ["s3://data/k"] * 30_000
    answer = daemon.request("POST", "/v1/manifests", {"urls": [*urls, "k"]})
    assert (answer.status, answer.error["message"][:12]) == (400, "urls[30000]:")
    for fields in ({"id": "a/b"}, {"job": ""}, {"job": "j" * 201}, {"warm": "yes"}, {"ttl": 1}):
        assert daemon.request("POST", "/v1/manifests", {"urls": urls, **fields}).status == 400
    zipped = daemon.request("POST", "/v1/manifests", b"\x1f\x8b", {"Content-Encoding": "gzip"})
    assert "uncompressed" in zipped.error["message"]
    assert (daemon.status()["jobs"], bucket.count()) == ([], 0)

    path = post(daemon, [])
    assert daemon.request("POST", f"{path}/urls", {"urls": [*urls, "k"]}).status == 400
    assert daemon.get(path).json()["total"] == 0
    assert daemon.context.bodies.free_bytes == bodies.HELD_BYTES


def test_a_body_past_the_limit_is_refused_before_it_is_sent(daemon):
    with daemon.socket() as client:
        announce(client, MAX_MANIFEST_REQUEST_BYTES + 1)
        answer = client.recv(4096)
    assert answer.startswith(b"HTTP/1.1 413")
    assert b"Connection: close" in answer


def test_a_chunked_body_is_held_to_the_same_limit(daemon, monkeypatch):
    monkeypatch.setattr(manifests, "MAX_MANIFEST_REQUEST_BYTES", 2**20)

    def chunks(count):
        yield b'\xef\xbb\xbf{"urls": ['
        yield from [b" " * 2**16] * count
        yield b"]}"

    assert daemon.request("POST", "/v1/manifests", chunks(15)).status == 201
    assert daemon.request("POST", "/v1/manifests", chunks(17)).status == 413


def test_a_body_that_stops_coming_is_given_up(daemon, monkeypatch):
    monkeypatch.setattr(bodies, "_SILENCE_S", 0.01)
    answer = daemon.request("POST", "/v1/manifests", b'{"urls', {"Content-Length": "1000000"})
    assert (answer.status, daemon.context.bodies.free_bytes) == (400, bodies.HELD_BYTES)


def test_the_loop_turns_between_short_runs_of_a_long_manifest(bucket, daemon, monkeypatch):
    turns, seen, check = [0], [], documents.check_entries

    def count_turns():
        turns[0] += 1
        if sum(size for _, size in seen) < 50_000:
            asyncio.get_running_loop().call_soon(count_turns)

    def recording(run):
        seen.append((turns[0], len(run.items)))
        check(run)

    monkeypatch.setattr(documents, "check_entries", recording)
    daemon.call(count_turns)
    with bucket.hold():
        post(daemon, [f"s3://data/{number:020}" for number in range(50_000)])
    assert len({turn for turn, _ in seen}) == len(seen)
    assert max(size for _, size in seen) < 1000


def test_a_post_is_completed_even_if_its_client_leaves(daemon, monkeypatch):
    entered, resume, entries = [], asyncio.Event(), manifests.entries_in

    async def held(runs):
        async for part in entries(runs):
            yield part
            entered.append(True)
            await resume.wait()

    monkeypatch.setattr(manifests, "entries_in", held)
    body = {"id": "whole", "urls": ["s3://data/k"] * 5000}
    with daemon.connect() as connection:
        connection.request("POST", "/v1/manifests", json.dumps(body))
        eventually(lambda: entered)
    eventually(lambda: not len(daemon.context.connections))
    daemon.call(resume.set)
    eventually(lambda: not daemon.context.connections.busy)
    assert daemon.get("/v1/manifests/whole").json()["total"] == 5000


def test_a_long_poll_gives_way_like_an_idle_connection(bucket, daemon):
    with bucket.hold(), daemon.connect() as poll:
        path = post(daemon, [bucket.url(bucket.put("k", b"x").key)])
        exchange(poll, "GET", path)
        poll.request("GET", f"{path}?wait=30")
        eventually(lambda: len(daemon.context.connections) == 1)
        daemon.context.connections.limit = 1
        assert daemon.get("/v1/status").status == 200
        with pytest.raises((http.client.RemoteDisconnected, ConnectionResetError)):
            poll.getresponse()
