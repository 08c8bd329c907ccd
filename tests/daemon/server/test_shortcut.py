"""Repeated GETs on one connection skip the parser, and nobody can tell."""

import http.client

import pytest

from cacheproxy._daemon.server.objects import Objects
from tests.support.daemons import eventually, exchange


@pytest.fixture
def warm(bucket, start_daemon, monkeypatch):
    """A daemon that holds a, b and c, and counts its shortcuts."""
    daemon = start_daemon()
    for key in ("a", "b", "c"):
        bucket.put(key, key.encode() * 3)
        daemon.get(f"/s3/data/{key}")
    daemon.settle()
    daemon.shortcuts, bytes_now = [], Objects.bytes_now

    def counting(objects, url, job):
        answer = bytes_now(objects, url, job)
        daemon.shortcuts += [url] * (answer is not None)
        return answer

    monkeypatch.setattr(Objects, "bytes_now", counting)
    return daemon


def head(path, lines=b""):
    return b"GET %b HTTP/1.1\r\nHost: localhost\r\n%b\r\n" % (path, lines)


def read_body(file):
    file.readline()
    return file.read(int(http.client.parse_headers(file)["Content-Length"]))


def test_the_answer_is_the_same_and_is_counted(warm):
    with warm.connect() as connection:
        usual, short = (exchange(connection, "GET", "/s3/data/a") for _ in range(2))
        assert exchange(connection, "GET", "/s3/data/%62").body == b"bbb"
    del usual.headers["Date"], short.headers["Date"]
    assert (short.body, short.headers.items()) == (usual.body, usual.headers.items())
    assert warm.shortcuts == ["s3://data/a", "s3://data/b"]
    assert warm.status()["reads"]["hit"] == 3


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/s3/data/b", {"Range": "bytes=0-0"}, 206),
        ("/s3/data/b", {"Host": "elsewhere.invalid"}, 403),
        ("/s3/data/b?query", {}, 200),
        ("/s3/data/absent", {}, 404),
        ("/s3/data/%FF", {}, 400),
        ("/v1/status", {}, 200),
    ],
)
def test_what_differs_takes_the_usual_way(warm, path, headers, status):
    with warm.connect() as connection:
        exchange(connection, "GET", "/s3/data/a")
        assert exchange(connection, "GET", path, None, headers).status == status
    assert warm.shortcuts == []


def test_allow_and_a_stop_still_hold(warm):
    warm.restart("--allow=s3://data/a")
    with warm.connect() as connection:
        statuses = [exchange(connection, "GET", f"/s3/data/{key}").status for key in "aaabaa"]
        warm.context.guards.stopping = True
        statuses.append(exchange(connection, "GET", "/s3/data/a").status)
    assert statuses == [200, 200, 200, 403, 200, 200, 503]
    assert len(warm.shortcuts) >= 2


def test_pipelined_requests_are_answered_in_order(warm, bucket):
    bucket.put("slow", b"slow")
    with warm.socket() as wire, wire.makefile("rb") as file:
        wire.sendall(head(b"/s3/data/a"))
        assert read_body(file) == b"aaa"
        with bucket.hold(key="slow") as gate:
            wire.sendall(head(b"/s3/data/b") + head(b"/s3/data/slow"))
            gate.wait()
            wire.sendall(head(b"/s3/data/c"))
            warm.status()
        assert [read_body(file) for _ in range(3)] == [b"bbb", b"slow", b"ccc"]
    assert warm.shortcuts == []


@pytest.mark.parametrize("size", [0, 300_000])
def test_it_resumes_after_a_request_with_a_body(warm, size):
    with warm.connect() as connection:
        exchange(connection, "POST", "/v1/read", b'{"urls": [%b]}' % (b" " * size))
        bodies = [exchange(connection, "GET", f"/s3/data/{key}").body for key in "abc"]
    assert bodies == [b"aaa", b"bbb", b"ccc"]
    assert warm.shortcuts == ["s3://data/b", "s3://data/c"]


def test_a_body_that_looks_like_a_request_is_not_taken_for_one(warm):
    inner = head(b"/s3/data/b")
    with warm.socket() as wire, wire.makefile("rb") as file:
        wire.sendall(head(b"/s3/data/a"))
        assert read_body(file) == b"aaa"
        wire.sendall(
            b"POST /v1/read HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(inner)
        )
        eventually(lambda: warm.context.connections.busy)
        wire.sendall(inner)
        assert b"invalid_request" in read_body(file)
    assert warm.shortcuts == []
