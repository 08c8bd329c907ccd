"""Idle, paused and vanishing clients cost nobody else anything."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from cacheproxy._daemon.server import connections
from cacheproxy._demo.bucket import Synthetic
from tests.support.daemons import PATIENCE_S, eventually, exchange

BIG = Synthetic(24 * 2**20, 3)


@pytest.fixture
def warm(bucket, daemon):
    bucket.put("big", BIG)
    bucket.put("small", b"small")
    for key in ("big", "big", "small"):
        daemon.get(f"/s3/data/{key}")
        daemon.settle()
    eventually(lambda: not len(daemon.context.connections))
    return daemon


def paused_reader(daemon):
    client = daemon.socket()
    client.sendall(b"GET /s3/data/big HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
    assert client.recv(1024, socket.MSG_PEEK).startswith(b"HTTP/1.1 200")
    return client


def rest_of(client):
    with client.makefile("rb") as stream:
        return stream.read()


@pytest.mark.parametrize(("descriptors", "limit"), [(1024, 128), (20_000, 2952), (2**20, 16_384)])
def test_the_budget_follows_the_descriptor_limit(descriptors, limit):
    assert connections.connection_limit(descriptors) == limit


def test_the_longest_idle_connection_gives_way(warm):
    warm.context.connections.limit = 2
    with warm.connect() as older, warm.connect() as newer:
        for connection in (newer, older, newer):
            exchange(connection, "GET", "/s3/data/small")
        assert warm.get("/s3/data/small").body == b"small"
        assert older.sock.recv(1) == b""
        assert exchange(newer, "GET", "/s3/data/small").body == b"small"


def test_a_paused_reader_gives_way_when_nobody_is_idle(warm, monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE_S", 0)
    warm.context.connections.limit = 1
    with paused_reader(warm) as client:
        eventually(lambda: warm.get("/s3/data/small").body == b"small")
        assert len(rest_of(client)) < BIG.size


def test_a_newcomer_is_refused_when_everyone_is_at_work(bucket, warm):
    bucket.put("slow", b"slow")
    warm.context.connections.limit = 1
    with ThreadPoolExecutor() as pool, bucket.hold(key="slow") as gate:
        slow = pool.submit(warm.get, "/s3/data/slow")
        gate.wait(1)
        refused, probe = warm.get("/s3/data/small"), warm.get("/healthz")
    assert (refused.status, refused.error["code"], probe.status) == (503, "daemon_unavailable", 200)
    assert slow.result().body == b"slow"


def test_paused_readers_hold_no_thread_and_can_resume(warm, monkeypatch):
    senders, sendfile = set(), os.sendfile

    def recording(*arguments):
        senders.add(threading.current_thread().name.partition("_")[0])
        return sendfile(*arguments)

    monkeypatch.setattr(os, "sendfile", recording)
    with ExitStack() as stack:
        paused = [stack.enter_context(paused_reader(warm)) for _ in range(40)]
        assert warm.get("/s3/data/big").body == BIG.read(0, BIG.size)
        assert rest_of(paused[0]).partition(b"\r\n\r\n")[2] == BIG.read(0, BIG.size)
    assert senders == {"cacheproxy-sendfile"}


def test_no_descriptor_is_closed_under_a_running_sendfile(warm, monkeypatch):
    entered, resume, same = threading.Event(), threading.Event(), []

    def slow_disk(socket_fd, file_fd, offset, count):
        before = [os.fstat(fd).st_ino for fd in (socket_fd, file_fd)]
        entered.set()
        assert resume.wait(PATIENCE_S)
        same.append(before == [os.fstat(fd).st_ino for fd in (socket_fd, file_fd)])
        raise BrokenPipeError

    monkeypatch.setattr(os, "sendfile", slow_disk)
    with paused_reader(warm):
        assert entered.wait(PATIENCE_S)
    eventually(lambda: not len(warm.context.connections))
    assert warm.get("/s3/data/small").body == b"small"
    resume.set()
    warm.settle()
    assert same == [True]


def test_aborted_reads_give_their_descriptors_back(warm):
    before = psutil.Process().num_fds()
    for _ in range(200):
        paused_reader(warm).close()
    warm.settle()
    eventually(lambda: psutil.Process().num_fds() <= before)


def test_pipelined_and_old_requests_are_answered_in_order(warm):
    with warm.socket() as client:
        client.sendall(
            b"GET /s3/data/small HTTP/1.1\r\nHost: localhost\r\n\r\n"
            b"HEAD /s3/data/big HTTP/1.1\r\nHost: localhost\r\n\r\n"
            b"GET /v1/list?url=s3://data/none HTTP/1.0\r\n\r\n"
        )
        answers = rest_of(client).split(b"HTTP/1.1 200 OK\r\n")[1:]
    bodies = [answer.partition(b"\r\n\r\n")[2] for answer in answers]
    assert bodies == [b"small", b"", b'{"end":true}\n']
