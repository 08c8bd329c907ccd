"""Cut answers, stalls and restarts."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cacheproxy import Client, DaemonUnavailableError, OriginUnavailableError, WaitTimeoutError
from cacheproxy._demo.processes import daemon_process

SIZE = 600_000


def by_read(client, url):
    return client.read(url)


def by_readinto(client, url):
    buffer = bytearray(SIZE)
    return buffer[: client.readinto(url, buffer)]


def by_open(client, url):
    with client.open(url) as file:
        return file.read(SIZE)


def by_local_path(client, url):
    with client.local_path(url) as path:
        return Path(path).read_bytes()


def by_read_many(client, url):
    return client.read_many([url])[0]


every_way = pytest.mark.parametrize(
    "read", [by_read, by_readinto, by_open, by_local_path, by_read_many]
)


def test_requests_share_one_connection_even_after_errors(relayed, relay, bucket, put):
    url, _ = put("a", SIZE)
    for read in (by_read, by_readinto, by_open, by_local_path, by_read_many):
        read(relayed, url)
    assert not relayed.exists(bucket.url("absent"))
    assert relayed.read(url, SIZE) == b""
    assert relayed.list(url) == [url]
    assert relay.connections == 1
    assert len(list(relayed.stream([url, url]))) == 2
    # The other held the stream's job.
    assert relay.connections == 2


@every_way
@pytest.mark.parametrize("after_bytes", [0, 5, 30, 100_000])
def test_a_cut_answer_is_asked_for_again(relayed, relay, put, read, after_bytes):
    url, body = put("a", SIZE)
    relayed.stat(url)
    relay.cut("/", after_bytes=after_bytes, times=2)
    assert read(relayed, url) == body


def test_a_head_that_is_cut_at_any_byte_is_not_believed(relayed, relay, put):
    url, _ = put("a", SIZE)
    info = relayed.stat(url)
    for position in range(relay.answered_bytes):
        relay.cut("/", after_bytes=position)
        assert relayed.stat(url) == info, position


@every_way
def test_a_replacement_during_a_cut_never_mixes_versions(client, relayed, relay, bucket, put, read):
    url, _ = put("a", SIZE)
    relay.on_cut = lambda: (bucket.put("a", b"new"), client.evict(url))
    relay.cut("/", after_bytes=100_000)
    assert read(relayed, url) == b"new"


@every_way
def test_endless_cuts_are_an_error_and_never_a_short_body(relayed, relay, put, read):
    url, _ = put("a", SIZE)
    relay.cut("/", after_bytes=100_000, times=100)
    with pytest.raises(OriginUnavailableError, match="broke off"):
        read(relayed, url)


def test_bytes_that_failed_the_origins_checksum_are_not_kept(client, bucket, put):
    url, body = put("a", 3 * 2**20)
    fault = bucket.inject("corrupt", op="get", times=1)
    assert client.read(url) == body
    assert fault.fired == 1


@every_way
@pytest.mark.parametrize("after_bytes", [0, 100_000])
def test_silence_times_out(client, relay, put, read, after_bytes):
    url, _ = put("a", SIZE)
    client.read(url)
    relay.cut("/", after_bytes=after_bytes, silently=True)
    with pytest.raises(WaitTimeoutError, match=r"sent nothing for 0\.1 s"):
        read(Client(relay.url, timeout=0.1), url)


def test_a_read_rides_out_a_crash_and_gives_up_after_the_stated_time(bucket, put, tmp_path):
    url, body = put("a", SIZE)
    with ThreadPoolExecutor(1) as pool:
        with daemon_process(tmp_path, bucket.endpoint) as first:
            client, hasty = Client(first.url), Client(first.url, reconnect_timeout=0.05)
            hasty.status()
            with bucket.hold(op="get", after_bytes=SIZE // 2) as gate:
                client.status()
                reading = pool.submit(client.read, url)
                gate.wait(1)
                first.kill()
        with pytest.raises(DaemonUnavailableError, match=r"unavailable for 0\.05 s"):
            hasty.read(url)
        same_port = f"--listen={first.url.removeprefix('http://')}"
        with daemon_process(tmp_path, bucket.endpoint, same_port):
            assert reading.result() == body
            assert hasty.read(url) == body


def test_a_proxy_may_spell_the_head_in_any_case():
    head = b"HTTP/1.1 200 OK\r\nx-cacheproxy-instance: a\r\nTRANSFER-ENCODING: Chunked\r\n"

    def answer_once(server):
        with server.accept()[0] as peer:
            peer.recv(2**16)
            peer.sendall(head + b"Connection: Close\r\n\r\n2\r\n{}\r\n0\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
        threads.submit(answer_once, server)
        with Client(f"http://127.0.0.1:{server.getsockname()[1]}") as client:
            assert client.status() == {}
            assert client._transport._pool.take() is None
