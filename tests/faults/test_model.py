"""Random reads, writes, evictions, dead clients, damage and restarts, against a model.

The model knows each key's versions and when each was replaced. A read must give the bytes of one
version that the rules of freshness still allow, and never an older one than the last read gave.
"""

import itertools
import mmap
import os
import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from benchmarks.harness.damage import DAMAGES, block_files, damage
from cacheproxy import Client, NotFoundError
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.page_cache import is_resident
from cacheproxy._protocol.urls import parse_url, path_of
from tests.faults.disks import EVERYTHING, du_bytes
from tests.faults.dying import hang_up, hold, send
from tests.faults.readers import NO_CACHE, Reader, attempt, is_retryable, outcome, post, span
from tests.support.daemons import eventually

TTL_S = 1000
CAP_BYTES = 11 * 10**6
URLS = ("s3://data/a", "s3://data/b", "gs://data/c")
FLAGS = [
    *(f"--ttl={TTL_S}", f"--cache-size={CAP_BYTES}"),
    # No job ends by idling, which would hide one that outlives its client.
    "--job-idle=30d",
    *(f"--allow-write={url}" for url in URLS),
]
# A batch of this many is read in place.
DIRECT_URLS = 8

urls = st.sampled_from(URLS)
sizes = st.sampled_from([0, 10, 300_000, BLOCK_BYTES, BLOCK_BYTES + 10, BLOCK_BYTES + 10])
starts = st.sampled_from([None, None, 0, 5, BLOCK_BYTES - 1, BLOCK_BYTES + 1])


@dataclass
class Version:
    # None is a deletion.
    content: Synthetic | None
    replaced_at: float = inf


class Model(RuleBasedStateMachine):
    def __init__(self, bucket, start_daemon, clock, disk, workers):
        super().__init__()
        self.bucket, self.clock, self.disk = bucket, clock, disk
        self.daemon = start_daemon(*FLAGS, f"--fill-workers={workers}", clock=clock)
        self.seeds = itertools.count()
        # For each URL, the versions that a read may still give.
        self.allowed: dict[str, list[Version]] = {url: [] for url in URLS}
        self.jobs: dict[str, float] = {}
        # The connection that holds each trainer's job, and the job's order.
        self.trainers: dict[str, tuple[socket.socket, list[str]]] = {}
        self.paused: list[tuple[Reader, str, list[Version]]] = []

    def teardown(self):
        for reader, _, _ in self.paused:
            reader.close()
        self.heal()
        self.stop()
        shutil.rmtree(self.daemon.cache_dir)

    @initialize(first=st.tuples(sizes, sizes, sizes))
    def fill_the_bucket(self, first):
        for url, size in zip(URLS, first, strict=True):
            self.overwrite(url, size)
            self.read(url, None, False)

    @rule(url=urls, size=sizes | st.none())
    def overwrite(self, url, size):
        version = Version(None if size is None else Synthetic(size, next(self.seeds)))
        if version.content is not None:
            self.bucket.put(url[-1], version.content)
        elif self.bucket.get(url[-1]) is not None:
            self.bucket.delete(url[-1])
        self.note_version(url, version)

    @rule(url=urls, size=sizes | st.none(), if_absent=st.booleans())
    def write(self, url, size, if_absent):
        self.bucket.clear_faults()
        version = Version(None if size is None else Synthetic(size, next(self.seeds)))
        path, exists = path_of(parse_url(url)), self.allowed[url][-1].content is not None
        if version.content is None:
            answer = self.daemon.request("DELETE", path)
        else:
            headers = {"If-None-Match": "*"} if if_absent else {}
            answer = self.daemon.request("PUT", path, version.content.read(), headers)
        if if_absent and exists and version.content is not None:
            assert answer.status == 412
        else:
            assert answer.status == 200
            self.note_version(url, version)
            self.learn(url)

    @rule(url=urls, when=st.sampled_from(["in its body", "after a part", "before the answer"]))
    def kill_a_writer(self, url, when):
        self.bucket.clear_faults()
        size = 5 * 2**20 if when == "after a part" else 300_000
        version = Version(Synthetic(size, next(self.seeds)))
        body = version.content.read()
        if when == "after a part":
            upload = self.daemon.request("POST", "/v1/uploads", {"url": url}).json()["id"]
            path = f"/v1/uploads/{quote(upload, safe='')}?url={url}&part=1&offset=0"
            assert self.daemon.request("PUT", path, body).status == 200
        elif when == "in its body":
            writes = self.bucket.count("write")
            with send(self.daemon, "PUT", path_of(parse_url(url)), body[:-1], size) as writer:
                eventually(lambda: self.bucket.count("write") > writes)
                hang_up(self.daemon, writer)
        else:
            # The bucket drops this request. The test makes it land, once a read has come between.
            self.bucket.inject("reset", op="write", times=1)
            with (
                self.bucket.hold(op="write") as gate,
                send(self.daemon, "PUT", path_of(parse_url(url)), body, size) as writer,
            ):
                gate.wait()
                hang_up(self.daemon, writer)
            self.read(url, None, False)
            self.bucket.put(url[-1], version.content)
            self.note_version(url, version)
            self.learn(url)
        self.read(url, None, False)

    def note_version(self, url, version):
        for earlier in self.allowed[url][-1:]:
            earlier.replaced_at = self.clock()
        self.allowed[url].append(version)
        for _, its_url, versions in self.paused:
            if its_url == url:
                versions.append(version)

    @rule(url=urls, start=starts, fresh=st.booleans())
    def read(self, url, start, fresh):
        if fresh:
            self.learn(url)
        headers = (NO_CACHE if fresh else {}) | ({} if start is None else span(start))
        versions = self.versions_now(url)
        answer = attempt(self.daemon, url, headers)
        if answer is None or is_retryable(answer):
            assert len(versions) > 1 or self.paused, "only a change may fail a read"
            return
        matching = [v for v in versions if _gives(v.content, start, answer.status, answer.body)]
        assert matching, f"{answer.status} with {len(answer.body)} bytes is no allowed version"
        if answer.status in (404, 416):
            assert versions[-1] in matching, "absence and the end are never taken on trust"
            self.learn(url)
        else:
            del versions[: versions.index(matching[0])]

    @rule(batch=st.lists(urls, min_size=1, max_size=4), in_place=st.booleans())
    def read_a_batch(self, batch, in_place):
        if in_place:
            batch = list(itertools.islice(itertools.cycle(batch), DIRECT_URLS))
        versions = {url: self.versions_now(url) for url in batch}
        with Client(self.daemon.url) as client:
            bodies = client.read_many(batch, return_exceptions=True)
        for url, body in zip(batch, bodies, strict=True):
            status = 404 if isinstance(body, NotFoundError) else 200
            assert any(_gives(version.content, None, status, body) for version in versions[url])

    @rule(url=urls)
    def begin_a_read(self, url):
        versions = list(self.versions_now(url))
        reader = Reader(self.daemon, url, slow=True)
        assert reader.response.status in (200, 404, 503)
        self.paused.append((reader, url, versions))

    @precondition(lambda self: self.paused)
    @rule(cancel=st.booleans())
    def end_a_read(self, cancel):
        reader, _, versions = self.paused.pop(0)
        with reader:
            if not cancel and (answer := reader.finish()) and not is_retryable(answer):
                assert any(_gives(v.content, None, answer.status, answer.body) for v in versions)

    @rule(url=urls)
    def evict(self, url):
        assert self.daemon.request("POST", "/v1/evict", {"prefix": url}).status == 200
        self.learn(url)

    @rule(
        job=st.sampled_from("xy"), order=st.lists(urls, min_size=1, max_size=5), warm=st.booleans()
    )
    def prefetch(self, job, order, warm):
        self.jobs.setdefault(job, self.clock())
        post(self.daemon, order, job=job, warm=warm)

    @precondition(lambda self: self.daemon.service.workers.count)
    @rule(order=st.lists(urls, min_size=1, unique=True))
    def prefetch_through_a_worker(self, order):
        """Workers take only unknown objects, of a job that knows the usual size."""
        eventually(lambda: self.daemon.call(self.daemon.service.workers.can_take_orders))
        self.heal()
        self.bucket.put("usual", Synthetic(300_000))
        self.jobs.setdefault("w", self.clock())
        outcome(self.daemon, post(self.daemon, ["s3://data/usual"], job="w", warm=True))
        for url in order:
            self.evict(url)
        post(self.daemon, order, job="w", warm=True)

    @rule(order=st.lists(urls, min_size=1, unique=True), killed=st.booleans())
    def start_a_trainer(self, order, killed):
        """It reads the first of its two epochs."""
        job = f"trainer-{next(self.seeds)}"
        self.jobs[job] = self.clock()
        post(self.daemon, 2 * order, job=job)
        self.trainers[job] = hold(self.daemon, job), order
        for url in order:
            self.read(url, None, True)
        if killed:
            self.kill_a_trainer(10)

    @precondition(lambda self: self.trainers)
    @rule(size=sizes)
    def kill_a_trainer(self, size):
        """What it had not read is then replaced, and read by another once the TTL has passed."""
        job, (holder, order) = self.trainers.popitem()
        hang_up(self.daemon, holder)
        self.jobs.pop(job, None)
        for url in order:
            self.overwrite(url, size)
        self.wait(1.1, order)

    @precondition(lambda self: self.jobs)
    @rule()
    def cancel_a_job(self):
        job, _ = self.jobs.popitem()
        self.daemon.request("DELETE", f"/v1/jobs/{job}")

    @rule(share=st.sampled_from([0.6, 1.1]), then=st.lists(urls, unique=True))
    def wait(self, share, then):
        self.clock.advance(share * TTL_S)
        self.daemon.keep_house()
        for url in then:
            self.read(url, None, False)

    @rule(fault=st.sampled_from([503, "reset", "cut", "ignore_conditions", "ignore_range"]))
    def trouble_the_origin(self, fault):
        self.bucket.inject(fault, times=1)

    @rule(nth=st.integers(1, 4))
    def trouble_the_disk(self, nth):
        self.disk.fail(EVERYTHING, nth=nth, times=1)

    # A write to a file would also change the pages that wait in a paused reader's socket.
    @precondition(lambda self: not self.paused)
    @rule(
        url=urls,
        size=st.sampled_from([300_000, BLOCK_BYTES + 10]),
        kind=st.sampled_from(["flip", "truncate", "delete"]),
        in_place=st.booleans(),
    )
    def damage_the_files(self, url, size, kind, in_place):
        """All of them, among which is one object that was just cached and then verified."""
        if kind == "flip" and "tmpfs" in self.daemon.status()["cache"]["device"]:
            return
        self.overwrite(url, size)
        for fresh in (True, False):
            self.read(url, None, fresh)
            self.daemon.settle()
        for path in block_files(self.daemon.cache_dir):
            # A prefetch may evict it meanwhile.
            with suppress(FileNotFoundError):
                HARMS[kind](path)
        if in_place:
            self.read_a_batch([url], in_place)
        self.read(url, None, False)

    @rule(kind=st.none() | st.sampled_from(list(DAMAGES)))
    def restart(self, kind):
        self.heal()
        self.stop()
        if kind is not None:
            for path in block_files(self.daemon.cache_dir)[::2]:
                damage(path, kind)
        self.daemon.start()

    @invariant()
    def the_folder_is_within_the_cap(self):
        assert du_bytes(self.daemon.cache_dir) <= CAP_BYTES

    def stop(self):
        self.daemon.stop()
        for holder, _ in self.trainers.values():
            holder.close()
        self.trainers.clear()
        self.jobs.clear()

    def heal(self):
        self.bucket.clear_faults()
        self.disk.heal()
        self.daemon.keep_house()

    def learn(self, url):
        del self.allowed[url][:-1]

    def versions_now(self, url):
        horizon = min([self.clock() - TTL_S, *self.jobs.values()])
        versions = self.allowed[url]
        versions[:] = [version for version in versions if version.replaced_at >= horizon]
        return versions


def _flip_on_the_disk(path: Path) -> None:
    """The last bit. The size and the time of change stay, and its page leaves memory."""
    with path.open("r+b", buffering=0) as file:
        fd, before = file.fileno(), path.stat()
        if (last := before.st_size - 1) < 0:
            return
        os.pwrite(fd, bytes([os.pread(fd, 1, last)[0] ^ 1]), last)
        os.utime(fd, ns=(before.st_atime_ns, before.st_mtime_ns))
        os.fsync(fd)
        eventually(
            lambda: (
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED) or not is_resident(fd, last, 1)
            )
        )
        # The other pages come back, with no read-ahead.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        file.read(last - last % mmap.PAGESIZE)


HARMS = {
    "flip": _flip_on_the_disk,
    "truncate": lambda path: os.truncate(path, path.stat().st_size // 2),
    "delete": Path.unlink,
}


def _gives(content: Synthetic | None, start: int | None, status: int, body: object) -> bool:
    if content is None:
        return status == 404
    if start is not None and start >= content.size:
        return status == 416
    return status == (200 if start is None else 206) and body == content.read(start or 0)


@pytest.mark.parametrize(("workers", "share"), [(0, 0.4), (1, 0.16)])
def test_every_read_is_one_version_that_the_rules_allow(
    bucket, start_daemon, clock, disk, workers, share
):
    run_state_machine_as_test(
        lambda: Model(bucket, start_daemon, clock, disk, workers),
        settings=settings(
            max_examples=int(share * settings().max_examples), stateful_step_count=30
        ),
    )
