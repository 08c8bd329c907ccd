"""Paths that are the cache's own files."""

import json
import mmap
import os
import pathlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy
import pytest

from cacheproxy import AccessDeniedError, Client, IntegrityError, NotFoundError, Path
from cacheproxy._client import copies, shared
from cacheproxy._daemon.read.paths import Paths, _link_all
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.limits import BARE_PATH_S
from tests.faults.dying import hang_up, send
from tests.faults.readers import cache, loaded, metric, noise, put_many
from tests.support.daemons import eventually

LARGE = 2 * BLOCK_BYTES + 1000
SIZES = pytest.mark.parametrize("size", [1000, 2**20, LARGE])
IMMUTABLE = "--immutable=s3://data/"


@pytest.fixture(autouse=True)
def fresh_process():
    yield
    shared._holders.clear()
    copies._copies.remove_all()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--cache-size=20MB", "--allow-write=s3://data/")


@pytest.fixture
def requests(monkeypatch):
    seen, lend = [], Paths.lend
    monkeypatch.setattr(Paths, "lend", lambda self, asked: seen.append(asked) or lend(self, asked))
    return seen


def content(path):
    return pathlib.Path(path).read_bytes()


def links(daemon):
    return sorted(daemon.cache_dir.glob("blocks-v2/links/*"))


def files(daemon):
    daemon.call(daemon.service.cache.settle)
    return sorted(daemon.cache_dir.glob("blocks-v2/??/*.blk"))


def scan(daemon, bucket):
    """Twice the cache."""
    cache(daemon, put_many(bucket, 20, 2 * 2**20, prefix="scan/"))


@pytest.mark.parametrize("size", [0, 1000, BLOCK_BYTES, LARGE])
def test_it_is_the_cached_file_read_only_and_with_the_suffix(daemon, client, put, size):
    url, body = put("a/b.nii.gz", size)
    with client.local_path(url, shared=True) as path, client.local_path(url, shared=True) as again:
        assert (content(path), path[-7:], again) == (body, ".nii.gz", path)
        assert os.stat(path).st_mode & 0o222 == 0
        assert [os.path.samefile(path, file) for file in files(daemon)] == [True]
        assert client.read(url) == body
    assert not links(daemon)
    assert metric(daemon, "origin_fetched_bytes_total") == size
    assert daemon.metrics().reads() == {"hit": 2, "prefetched": 0, "waited": 0, "miss": 1}


@pytest.mark.parametrize("key", ["../../x.a b", "a.\n", "é.ü", "a." + "x" * 300, "%41.%42", "a/."])
def test_a_key_reaches_the_name_only_as_a_plain_suffix(daemon, client, put, key):
    url, body = put(key, 10)
    with client.local_path(url, shared=True) as path:
        assert (content(path), links(daemon)) == (body, [pathlib.Path(path)])
        assert "." not in os.path.basename(path)


def test_the_cache_folder_may_have_any_name(start_daemon, tmp_path, put):
    daemon = start_daemon(cache_dir=tmp_path / os.fsdecode(b"100%41 \xff"))
    url, _ = put("k", 10)
    with Client(daemon.url).local_path(url, shared=True) as path:
        assert links(daemon) == [pathlib.Path(path)]


def test_files_on_several_disks_are_linked_where_they_lie(start_daemon, tmp_path, dataset, put):
    daemon = start_daemon(f"--cache-dir={tmp_path}/second", IMMUTABLE)
    client, bodies = Client(daemon.url), dataset(20, 100_000) | dict([put("set/large", LARGE)])
    client.prefetch(bodies).wait()
    paths = [os.fspath(path) for path in Path("s3://data/set", client=client).iterdir()]
    assert list(map(content, paths)) == list(bodies.values())
    assert {os.stat(path).st_nlink for path in paths} == {2}
    assert len(set(map(os.path.dirname, paths))) == 2


def test_many_who_ask_at_once_share_one_fetch_one_check_and_one_file(
    daemon, client, put, monkeypatch
):
    checked, verify = [], BlockFiles.verify
    monkeypatch.setattr(BlockFiles, "verify", lambda *it: checked.append(it[1]) or verify(*it))
    url, body = put("k.npy", LARGE)
    with ThreadPoolExecutor(8) as threads:
        (path,) = set(threads.map(os.fspath, [Path(url, client=client)] * 8))
    assert (content(path), len(files(daemon))) == (body, 1)
    assert metric(daemon, "origin_fetched_bytes_total") == LARGE
    assert sum(block.length for block in checked) == LARGE


@SIZES
@pytest.mark.parametrize("eviction", ["planned", "lru"])
def test_a_held_file_is_not_evicted_until_it_is_let_go(bucket, start_daemon, put, size, eviction):
    daemon = start_daemon("--cache-size=20MB", f"--eviction={eviction}")
    client, (url, _) = Client(daemon.url), put("k", size)
    with client.local_path(url, shared=True) as path:
        scan(daemon, bucket)
        assert os.stat(path).st_nlink == 2
    scan(daemon, bucket)
    assert client.evict(url).objects == 0


@SIZES
@pytest.mark.parametrize("end", ["replaced", "evicted"])
def test_a_mapped_version_stays_and_counts_when_it_leaves_the_cache(daemon, client, put, size, end):
    url, body = put("k", size)
    with client.local_path(url, shared=True) as path:
        mapped = numpy.memmap(path, mode="r")
        new = client.write(url, b"new") and b"new" if end == "replaced" else body
        client.evict(url)
        assert (content(path), files(daemon)) == (body, [])
        assert daemon.status()["cache"]["used_bytes"] > size
        with client.local_path(url, shared=True) as other:
            assert (content(other), other != path) == (new, True)
    client.evict(url)
    assert (mapped.tobytes(), daemon.status()["cache"]["used_bytes"]) == (body, 0)


@SIZES
@pytest.mark.parametrize("write", ["in place", "appended", "mapped"])
def test_a_file_that_is_written_to_leaves_the_cache(start_daemon, put, size, write):
    daemon = start_daemon()
    client, (url, body) = Client(daemon.url), put("k", size)
    with client.local_path(url, shared=True) as path:
        os.chmod(path, 0o600)
        with open(path, "ab" if write == "appended" else "r+b") as file:
            if write == "mapped":
                with mmap.mmap(file.fileno(), 0) as mapped:
                    mapped[-1] ^= 1
            else:
                file.seek(size - 1)
                file.write(bytes([body[-1] ^ 1]))
        with client.local_path(url, shared=True) as second:
            assert content(second) == body
            os.chmod(second, 0o600)
            pathlib.Path(second).write_bytes(b"")
    assert (files(daemon), metric(daemon, "damaged_blocks_total")) == ([], 2)
    assert client.read(url) == body


@SIZES
def test_decay_on_the_disk_is_found_before_a_path_is_given(daemon, client, put, size):
    url, body = put("k", size)
    with client.local_path(url, shared=True):
        (file,) = files(daemon)
    daemon.stop()
    before = file.stat()
    file.chmod(0o600)
    file.write_bytes(body[:-1] + bytes([body[-1] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    daemon.start()
    with client.local_path(url, shared=True) as path:
        assert (content(path), os.stat(path).st_nlink) == (body, 2)


def test_an_object_that_is_replaced_while_it_is_gathered_gives_the_new_version(daemon, client, put):
    url, _ = put("k", LARGE)
    client.read(url, 0, 10)
    daemon.settle()
    _, new = put("k", LARGE)
    with client.local_path(url, shared=True) as path:
        assert (content(path), files(daemon)[0].samefile(path)) == (new, True)


@pytest.mark.parametrize(("others", "is_shared"), [(0, True), (8, False)])
def test_a_pinned_object_is_joined_only_with_room_to_spare(
    bucket, daemon, client, put, others, is_shared
):
    url, body = put("d/large", LARGE)
    put_many(bucket, others, 2**20)
    client.pin("s3://data/d/")
    with client.local_path(url, shared=True) as path:
        assert (content(path), os.stat(path).st_nlink == 2) == (body, is_shared)
    scan(daemon, bucket)
    assert client.pins()[0].complete


def test_a_killed_holder_lets_go(daemon, put):
    script = """if True:
        import cacheproxy, os, sys
        client = cacheproxy.Client(sys.argv[1])
        with client.local_path("s3://data/a", shared=True):
            print(os.fspath(cacheproxy.Path("s3://data/b", client=client)), flush=True)
            sys.stdin.read()
    """
    put("a", LARGE), put("b", 10)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, daemon.url], **pipes) as child:
        assert child.stdout.readline()
        assert len(links(daemon)) == metric(daemon, "held_paths") == 2
        child.kill()
    eventually(lambda: not links(daemon))


def test_a_client_that_dies_while_its_link_is_made_leaves_none(daemon, put, monkeypatch):
    url, body = put("k", 1000)
    cache(daemon, {url: body})
    has_begun, may_link, results = threading.Event(), threading.Event(), []

    def late(*arguments):
        has_begun.set()
        may_link.wait()
        results.append(_link_all(*arguments))
        return results[0]

    monkeypatch.setattr("cacheproxy._daemon.read.paths._link_all", late)
    asked = json.dumps({"url": url}).encode()
    dying = send(daemon, "POST", "/v1/paths/holder", asked, len(asked))
    assert has_begun.wait(60)
    hang_up(daemon, dying)
    daemon.call(daemon.service.paths.loans.settle)
    may_link.set()
    eventually(lambda: results)
    assert links(daemon) == []


def test_links_that_a_crash_left_go_at_the_next_start(spawn_daemon, tmp_path, put):
    first, (url, body) = spawn_daemon(), put("k.bin", LARGE)
    path = pathlib.Path(Path(url, client=Client(first.url)))
    (foreign := path.with_name("notes.txt")).touch()
    first.kill()
    assert content(path) == body
    loaded(spawn_daemon())
    eventually(lambda: list(path.parent.iterdir()) == [foreign])


def test_a_bare_path_lasts_its_time_and_then_while_it_is_recent(start_daemon, dataset, monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.read.loans.RECENT_PATHS", 2)
    now = [time.time()]
    daemon = start_daemon(clock=lambda: now[0])
    client = Client(daemon.url)
    paths = [os.fspath(Path(url, client=client)) for url in dataset(5)]
    for passed_s, count in ((BARE_PATH_S, 5), (10**6, 2)):
        now[0] += passed_s
        daemon.keep_house()
        daemon.call(daemon.service.paths.loans.settle)
        assert [path for path in paths if os.path.exists(path)] == paths[-count:]


@pytest.mark.parametrize("order", ["listing", "manifest"])
def test_a_warm_dataset_needs_few_requests_and_each_read_counts_once(
    start_daemon, dataset, requests, order
):
    daemon, bodies = start_daemon(IMMUTABLE), dataset(300)
    client = Client(daemon.url)
    client.prefetch(bodies).wait()
    paths = sorted(Path("s3://data/set", client=client).glob("*"))
    with ExitStack() as stack:
        if order == "manifest":
            paths.reverse()
            job = stack.enter_context(client.prefetch(paths, paced=True))
        for path in paths:
            assert content(path) == content(path) == bodies[str(path)]
        assert order == "listing" or job.status().read == 300
    assert len(requests) < 30
    assert sum(daemon.metrics().reads().values()) == 300


def test_a_path_that_came_ahead_is_not_given_once_its_object_is_replaced(writer, requests):
    for name in "abc":
        writer.write(f"s3://data/w/{name}", b"old")
    with writer.prefetch([f"s3://data/w/{name}" for name in "abc"]) as job:
        job.wait()
        a, b, c = (Path("s3://data/w", name, client=writer) for name in "abc")
        assert (content(a), content(b), len(requests)) == (b"old", b"old", 1)
        for path in (b, c):
            path.write_bytes(b"new")
            assert content(path) == b"new"


@pytest.mark.parametrize("obstacle", ["too large", "others are held", "unseen", "switched off"])
def test_what_cannot_be_shared_is_a_copy(daemon, put, monkeypatch, caplog, tmp_path, obstacle):
    url, body = put("k.bin", 20 * 2**20 if obstacle == "too large" else LARGE)
    client = Client(daemon.url, direct=obstacle != "switched off")
    if obstacle == "unseen":
        monkeypatch.setattr(shared, "_unquoted", lambda path: f"{tmp_path}/another host/{path}")
    with ExitStack() as stack:
        if obstacle == "others are held":
            stack.enter_context(client.local_path(put("other", LARGE)[0], shared=True))
        with client.local_path(url, shared=True) as path:
            assert (content(path), path[-4:], os.stat(path).st_nlink) == (body, ".bin", 1)
            assert os.stat(path).st_mode & 0o222 == 0
        assert not os.path.exists(path)
        assert content(Path(url, client=client)) == body
    assert caplog.text.count("is a copy") == (obstacle != "switched off")


def test_bare_paths_leave_half_of_the_cache(daemon, client, dataset):
    bodies = dataset(30, 2**20)
    assert all(content(Path(url, client=client)) == body for url, body in bodies.items())
    assert 8 <= len(links(daemon)) <= 10


def test_a_plain_local_path_is_still_a_writable_copy(daemon, client, put):
    url, body = put("k", 10)
    with client.local_path(url) as path:
        pathlib.Path(path).write_bytes(b"mine")
    assert (client.read(url), links(daemon)) == (body, [])


@pytest.mark.parametrize("is_slow", [False, True])
def test_failures_keep_their_types(bucket, start_daemon, monkeypatch, is_slow):
    if is_slow:
        monkeypatch.setattr("cacheproxy._daemon.server.native.requests._HEARTBEAT_S", 1e-4)
    daemon = start_daemon("--allow=s3://data/a/")
    bucket.put("a/bad", noise(LARGE), checksum="crc32c")
    bucket.inject("corrupt", op="get")
    errors = {"a/absent": NotFoundError, "b": AccessDeniedError, "a/bad": IntegrityError}
    for key, error in errors.items():
        with pytest.raises(error), Client(daemon.url).local_path(bucket.url(key), shared=True):
            pass
    assert files(daemon) == []
