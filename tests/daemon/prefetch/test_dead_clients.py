"""What a client held is given up when it ends, and only then."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from cacheproxy import Client
from tests.daemon.prefetch.test_planning import post, put, settled
from tests.support.daemons import eventually

TRAINER = """
import os, sys, cacheproxy
client, urls = cacheproxy.Client(sys.argv[1]), sys.argv[2:]
{}
print(flush=True)
sys.stdin.read()
"""
STREAM = "stream = client.stream(urls); next(stream)"
# The child outlives its parent, until the test closes their input.
FORK = "; os.fork() or (sys.stdin.read(), os._exit(0))"


@contextmanager
def trainer(daemon, urls, code):
    command = [sys.executable, "-c", TRAINER.format(code), daemon.url, *urls]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


@pytest.fixture
def pass_time(start_daemon):
    """Moves the clock of its ``daemon``."""
    ahead_s = 0

    def advance(seconds):
        nonlocal ahead_s
        ahead_s += seconds
        advance.daemon.keep_house()

    advance.daemon = start_daemon("--ttl=1s", clock=lambda: time.time() + ahead_s)
    return advance


def jobs(daemon):
    return [job["job"] for job in daemon.status()["jobs"]]


def is_held(daemon):
    return any(lease.holds for lease in daemon.call(list, daemon.service.jobs._leases.values()))


@pytest.mark.parametrize(
    "code", [STREAM, STREAM + FORK, "job = client.prefetch(urls); job.wait()"], ids=range(3)
)
def test_a_killed_trainers_job_ends_and_keeps_nothing_fresh(bucket, pass_time, code):
    daemon, urls = pass_time.daemon, put(bucket, 100)
    with trainer(daemon, urls, code) as process:
        eventually(lambda: daemon.status()["cache"]["objects"] == 100)
        process.kill()
        eventually(lambda: not jobs(daemon))
    bucket.put("train/00099", b"new")
    pass_time(2)
    assert Client(daemon.url).read(urls[99]) == b"new"


def test_a_killed_trainers_blocks_are_ranked_as_after_a_clean_exit(bucket, daemon):
    urls = put(bucket, 100)
    with trainer(daemon, urls, STREAM) as process:
        eventually(lambda: daemon.status()["cache"]["objects"] == 100)
        process.kill()
    eventually(lambda: not jobs(daemon))
    settled(daemon, post(daemon, urls[::-1]))
    (job,) = daemon.status()["jobs"]
    assert job["cached_bytes"] == 100 * (1000 + 4096)


def test_a_job_outlasts_a_pause_a_forked_worker_and_its_handle(bucket, pass_time):
    daemon, urls = pass_time.daemon, put(bucket, 10)
    with Client(daemon.url) as client:
        job = client.prefetch(urls, paced=True)
        job.wait()
        client.read(urls[0], job=job)
    del job, client
    if not (worker := os.fork()):
        os._exit(0)
    os.waitpid(worker, 0)
    pass_time(600)
    bucket.reset_counts()
    assert daemon.get("/s3/data/train/00001").headers["X-Cache"] == "prefetched"
    assert bucket.count() == 0


def test_a_warm_up_runs_on_after_its_program_and_keeps_nothing_fresh(bucket, pass_time):
    daemon, urls = pass_time.daemon, put(bucket, 100)
    with bucket.hold(op="get"):
        with trainer(daemon, urls, "client.prefetch(urls)"):
            assert is_held(daemon)
        eventually(lambda: not is_held(daemon))
    eventually(lambda: daemon.status()["cache"]["objects"] == 100)
    bucket.put("train/00099", b"new")
    pass_time(2)
    assert Client(daemon.url).read(urls[99]) == b"new"
    daemon.settle()
    pass_time(11)
    assert not jobs(daemon)


def test_a_job_is_held_again_after_a_restart_and_not_after_its_end(bucket, daemon):
    with Client(daemon.url) as client, client.prefetch(put(bucket, 3), paced=True) as job:
        daemon.restart()
        job.status()
        assert is_held(daemon)
    eventually(lambda: daemon.status()["connections"]["open"] == 1)


def test_a_hold_that_is_displaced_does_not_end_its_job(bucket, daemon):
    with Client(daemon.url) as client, client.prefetch(put(bucket, 3), paced=True) as job:
        client.close()
        daemon.context.connections.limit = 1
        eventually(lambda: jobs(daemon) and not is_held(daemon))
        assert jobs(daemon) == [job.name]


@pytest.mark.parametrize(("named", "expected"), [(True, b"new"), (False, b"old")])
def test_a_job_whose_reads_named_it_keeps_nothing_fresh_once_they_stop(
    bucket, pass_time, named, expected
):
    daemon, urls = pass_time.daemon, put(bucket, 4, 0)
    for number in range(4):
        bucket.put(f"train/0000{number}", b"old")
    settled(daemon, post(daemon, urls, job="run"))
    client = Client(daemon.url)
    client.read(urls[0], job="run" if named else None)
    for number in range(4):
        bucket.put(f"train/0000{number}", b"new")
    pass_time(20)
    assert [client.read(url) for url in urls[1:3]] == [expected] * 2
    assert client.read(urls[3], job="run") == b"old"


def test_at_the_limit_a_silent_job_gives_way_and_a_held_one_does_not(
    bucket, pass_time, monkeypatch
):
    monkeypatch.setattr("cacheproxy._daemon.prefetch.jobs.MAX_JOBS", 3)
    monkeypatch.setattr("cacheproxy._daemon.policy.window._FIRST_LEAD", 2)
    daemon, urls = pass_time.daemon, put(bucket, 20)
    with Client(daemon.url).prefetch(urls, paced=True) as held:
        assert held.wait().state == "ahead"
        for name in ("older", "newer"):
            assert settled(daemon, post(daemon, urls, job=name))["state"] == "ahead"
        pass_time(6)
        post(daemon, urls, job="late")
        assert jobs(daemon) == [held.name, "newer", "late"]
