"""The pool: keep-alive, proxies, TLS, and what a network failure is called."""

import asyncio
import base64
import os

import aiohttp
import pytest

from cacheproxy._daemon.origin import client, pool
from cacheproxy._daemon.origin.base import WriteOptions
from cacheproxy._daemon.origin.transport import head_of
from cacheproxy._protocol.errors import OriginRefusedError, OriginUnavailableError
from cacheproxy._protocol.urls import ObjectUrl
from tests.daemon.origin.scripted import CONTINUE, ThenClose, answer, fetch, object_answer, s3_error
from tests.daemon.origin.test_s3_writes import streamed


@pytest.fixture
def closed_port():
    return f"http://{os.environ['GCE_METADATA_HOST']}"


async def test_one_connection_serves_reads_and_refusals_in_turn(store, serve, connect):
    server = await serve(lambda r: answer(500, "no") if "bad" in r.target else object_answer())
    origin = connect(store, server.url)
    for _ in range(3):
        assert await fetch(origin) == b"hello"
        with pytest.raises(OriginUnavailableError):
            await fetch(origin, "bad")
    assert server.connections == 1


async def test_a_hint_before_the_answer_is_passed_over(store, serve, connect):
    server = await serve(b"HTTP/1.1 103 Early Hints\r\n\r\n" + object_answer())
    assert await fetch(connect(store, server.url)) == b"hello"
    assert next(iter(server.requests[0].headers.items())) == ("host", f"127.0.0.1:{server.port}")


@pytest.mark.parametrize("value", ["a\r\nx-more: b", "a\nb", "a\0", "é"])
def test_only_plain_text_is_sent_without_the_sessions_checks(value):
    assert head_of("GET", "/k", "h", {"a": "b"}) == b"GET /k HTTP/1.1\r\nhost: h\r\na: b\r\n\r\n"
    assert head_of("GET", "/k", "h", {"if-match": value}) is None
    assert head_of("GET", f"/{value}", "h", {}) is None


async def test_the_pool_has_no_cap(store, serve, connect):
    together = asyncio.Barrier(150)

    async def once_all_are_here(request):
        if "first" not in request.target:
            await together.wait()
        return object_answer()

    origin = connect(store, (await serve(once_all_are_here)).url)
    await fetch(origin, "first")
    assert await asyncio.gather(*(fetch(origin) for _ in range(150))) == [b"hello"] * 150


URLS = {store: ObjectUrl(store, "data", "key") for store in ("s3", "gs")}
CALLS = {
    "get": lambda origin, store: fetch(origin),
    "stat": lambda origin, store: origin.stat("data", "key"),
    "delete": lambda origin, store: origin.writer.delete(URLS[store]),
}


@pytest.mark.parametrize("call", CALLS)
async def test_a_dropped_connection_is_not_retried_in_silence(store, serve, connect, call):
    server = await serve(object_answer())
    origin = connect(store, server.url)
    await fetch(origin)
    server.script = ThenClose(b"")
    with pytest.raises(OriginUnavailableError, match="closed"):
        await CALLS[call](origin, store)
    assert len(server.requests) == 2


async def test_a_direct_read_needs_no_session(serve, connect, monkeypatch):
    monkeypatch.delattr(aiohttp.ClientSession, "request")
    origin = connect("s3", (await serve(object_answer())).url)
    assert (await fetch(origin), (await origin.stat("data", "key")).size) == (b"hello", 5)


async def test_a_cancelled_request_leaves_no_answer_for_the_next(store, bucket, connect):
    bucket.put("slow", b"slow")
    bucket.put("key", b"right")
    origin = connect(store, bucket.endpoint)
    with bucket.hold(key="slow") as gate:
        slow = asyncio.create_task(fetch(origin, "slow"))
        await gate.arrived(1)
        slow.cancel()
        await asyncio.wait([slow])
    assert await fetch(origin) == b"right"


async def test_an_unreachable_origin_is_named(store, connect, closed_port):
    with pytest.raises(
        OriginUnavailableError, match=f"{closed_port}.*connection refused"
    ) as caught:
        await fetch(connect(store, closed_port))
    assert caught.value.__context__ is None


async def test_a_server_that_speaks_no_http_is_named(store, serve, connect):
    server = await serve(b"220 ready for mail\r\n\r\n")
    with pytest.raises(OriginUnavailableError, match="not HTTP"):
        await fetch(connect(store, server.url))


@pytest.mark.parametrize("status", [301, 302, 307])
@pytest.mark.parametrize("call", CALLS)
async def test_a_redirect_is_never_followed(store, serve, connect, status, call):
    elsewhere = await serve(object_answer())
    server = await serve(answer(status, "", {"Location": f"{elsewhere.url}/data/key"}))
    with pytest.raises(OriginRefusedError, match="follows no redirect"):
        await CALLS[call](connect(store, server.url), store)
    assert elsewhere.requests == []


async def test_traffic_goes_through_the_proxy_unchanged(store, serve, connect, monkeypatch):
    proxy, server = await serve(object_answer()), await serve(answer(500))
    monkeypatch.setenv("HTTP_PROXY", f"user:password@127.0.0.1:{proxy.port}")
    origin = connect(store, server.url)
    await fetch(origin, "a/../b c")
    monkeypatch.delenv("HTTP_PROXY")
    await fetch(origin)

    first, _ = proxy.requests
    assert first.target.startswith(server.url)
    assert ("a/../b%20c" if store == "s3" else "a%2F..%2Fb%20c") in first.target
    assert base64.b64decode(first.headers["proxy-authorization"].split()[1]) == b"user:password"
    assert server.requests == []


async def test_no_proxy_exempts_the_origin(store, serve, connect, monkeypatch, closed_port):
    monkeypatch.setenv("http_proxy", closed_port)
    monkeypatch.setenv("NO_PROXY", "example.test, 127.0.0.1")
    assert await fetch(connect(store, (await serve(object_answer())).url)) == b"hello"


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_proxys_password_stays_out_of_errors(connect, monkeypatch, closed_port, scheme):
    monkeypatch.setenv("HTTP_PROXY", closed_port.replace("http://", f"{scheme}://user:hunter2@"))
    with pytest.raises((OriginUnavailableError, OriginRefusedError), match="HTTP_PROXY") as caught:
        await fetch(connect("s3", closed_port))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("store", "host"),
    [("s3", "data.s3.us-east-1.amazonaws.com"), ("gs", "storage.googleapis.com")],
)
async def test_the_real_services_are_asked_for_over_tls(store, host, serve, connect, monkeypatch):
    # The proxy refuses the tunnel, so nothing leaves this machine.
    proxy = await serve(answer(403))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    with pytest.raises(OriginRefusedError, match="through the proxy"):
        await fetch(connect(store, None, anonymous=True))
    assert [(r.method, r.target) for r in proxy.requests] == [("CONNECT", f"{host}:443")]


async def test_an_untrusted_certificate_is_refused(store, serve, connect, certified):
    server = await serve(object_answer(), certified[0])
    with pytest.raises(OriginRefusedError, match="SSL_CERT_FILE"):
        await fetch(connect(store, server.url, anonymous=True))
    assert server.requests == []


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
async def test_the_bundle_of_boto3_is_trusted(serve, connect, certified, monkeypatch, variable):
    monkeypatch.setenv(variable, str(certified[1]))
    server = await serve(object_answer(), certified[0])
    assert await fetch(connect("s3", server.url)) == b"hello"


async def test_a_closed_origin_says_so(store, serve, connect):
    origin = connect(store, (await serve(object_answer())).url)
    await fetch(origin)
    await origin.close()
    with pytest.raises(OriginUnavailableError, match="stopping"):
        await fetch(origin)


@pytest.fixture
async def uploading(store, serve, connect):
    """A server that has a kept connection, and a call that streams a body to it."""
    server = await serve(object_answer('{"generation": "1"}'))
    origin = connect(store, server.url)
    await origin.writer.put(URLS[store], b"first", WriteOptions(), None)
    server.requests.clear()
    return server, lambda: origin.writer.put(
        URLS[store], streamed(b"weights"), WriteOptions(), None
    )


@pytest.mark.parametrize("first", [ThenClose(b""), ThenClose(answer(417))], ids=["stale", "417"])
async def test_a_streamed_body_outlasts_a_first_try_that_never_took_it(
    uploading, monkeypatch, first
):
    monkeypatch.setattr(pool, "_INVITATION_WAIT_S", 600)
    server, upload = uploading
    answers = iter([first, CONTINUE])
    server.before_body = lambda request: next(answers)
    await upload()
    assert [request.body.count(b"weights") for request in server.requests] == [1]
    assert server.connections == 2


async def test_a_server_that_never_invites_the_body_gets_it_all_the_same(uploading, monkeypatch):
    """If this hangs after an upgrade of aiohttp, mend ``_Uninvited`` in ``origin/pool.py``."""
    monkeypatch.setattr(pool, "_INVITATION_WAIT_S", 0.01)
    server, upload = uploading
    server.before_body = lambda request: b""
    await upload()
    assert server.requests[0].headers["expect"] == "100-continue"


async def test_a_body_that_has_been_read_is_not_sent_again(uploading):
    server, upload = uploading
    server.script = ThenClose(b"")
    with pytest.raises(OriginUnavailableError, match="closed"):
        await upload()
    assert len(server.requests) == 1


async def test_a_connection_that_is_owed_a_body_is_not_used_again(uploading, monkeypatch):
    monkeypatch.setattr(pool, "_INVITATION_WAIT_S", 600)
    server, upload = uploading
    server.before_body = lambda request: s3_error(500, "InternalError")
    with pytest.raises(OriginUnavailableError, match="500"):
        await upload()
    server.before_body = lambda request: CONTINUE
    await upload()
    assert (len(server.requests), server.connections) == (1, 2)


async def test_an_idle_connection_is_given_up_before_s3_drops_it(serve, connect, monkeypatch):
    server = await serve(object_answer())
    origin = connect("s3", server.url)
    for now, connections in ((0, 1), (3, 1), (7.9, 2)):
        monkeypatch.setattr("cacheproxy._daemon.origin.transport.monotonic", lambda now=now: now)
        await fetch(origin)
        assert server.connections == connections


@pytest.mark.parametrize("is_announced", [True, False])
async def test_a_connection_that_ends_after_100_requests_costs_no_error_or_pause(
    serve, start_daemon, monkeypatch, is_announced
):
    def hundredth_is_last(request):
        if len(server.requests) % 100:
            return object_answer(headers={"x-amz-checksum-crc32": "NhCmhg=="})
        # Unannounced, the end meets a request that is already on its way.
        headers = {"x-amz-checksum-crc32": "NhCmhg==", "Connection": "close"}
        return ThenClose(object_answer(headers=headers) if is_announced else b"")

    monkeypatch.setattr(client, "backoff_s", lambda *_: pytest.fail("it paused"))
    server = await serve(hundredth_is_last)
    daemon = start_daemon(f"--s3-endpoint={server.url}")
    bodies = await asyncio.to_thread(lambda: {daemon.get(f"/s3/data/{n}").body for n in range(210)})
    assert (bodies, server.connections) == ({b"hello"}, 3)
    counters = daemon.status()["origins"]["s3"]
    assert counters["retries"] == sum(counters["errors"].values()) == (0 if is_announced else 2)
