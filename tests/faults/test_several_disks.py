"""Several folders under one index. One that fails, hangs or vanishes costs its own entries."""

import asyncio
import errno
import itertools
import os
import shutil
import tempfile
import threading
from pathlib import Path

import pytest

from benchmarks.harness.damage import block_files
from cacheproxy import Client
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.joining import join
from cacheproxy._daemon.store.catalogue import Catalogue
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import StartupError
from tests.daemon.cache.test_migration import write_format_1
from tests.faults.disks import du_bytes
from tests.faults.readers import (
    cache,
    loaded,
    metric,
    noise,
    outcome,
    post,
    put_many,
    read,
    wrong_among,
)
from tests.support.daemons import eventually

FLAGS = "--immutable=s3://data/", "--allow-write=s3://data/"


@pytest.fixture
def start(start_daemon, tmp_path, monkeypatch):
    """``start("ab", *flags)`` serves from the folders a and b, after stopping the last daemon."""
    for name, seconds in (
        ("service._TICK_S", 0.05),
        ("store.volume._STALLED_AFTER_S", 0.5),
        ("store.volume._READ_PATIENCE_S", 0.5),
        ("cache.persistence._STALLED_AFTER_S", 1.0),
        ("cache.storage._OPEN_PATIENCE_S", 1.0),
        ("cache.storage._UPKEEP_PATIENCE_S", 0.5),
    ):
        monkeypatch.setattr(f"cacheproxy._daemon.{name}", seconds)
    daemons = []

    def on(names, *flags):
        for daemon in daemons:
            daemon.stop()
        first, *others = (tmp_path / name / "cache" for name in names)
        others = [f"--cache-dir={it}" for it in others]
        daemons.append(start_daemon(*FLAGS, *others, *flags, cache_dir=first))
        loaded(daemons[-1])
        return daemons[-1]

    return on


@pytest.fixture
def mount(start, tmp_path):
    """The folder b is on another file system, which can be taken from under its path."""
    if not os.path.ismount("/dev/shm"):
        pytest.skip("needs a second file system")

    class Mount:
        def attach(self):
            (tmp_path / "b").rmdir()
            (tmp_path / "b").symlink_to(disk)

        def detach(self):
            (tmp_path / "b").unlink()
            (tmp_path / "b").mkdir()

    with tempfile.TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True) as disk:
        (tmp_path / "b").symlink_to(disk)
        yield Mount()


@pytest.fixture
def trouble(start, tmp_path, monkeypatch):
    """``trouble(kind, *methods)`` has them fail or hang for the folder b, until ``heal``."""
    is_well = threading.Event()

    def path_of(owner):
        return getattr(owner, "root", None) or getattr(owner, "path", 0) or owner.database._folder

    def cause(kind, *methods):
        for owner, name in methods:

            def call(self, *arguments, usual=getattr(owner, name), **options):  # noqa: B008
                if Path(path_of(self)).is_relative_to(tmp_path / "b") and not is_well.is_set():
                    if kind == "fails":
                        raise OSError(errno.EIO, "Input/output error")
                    if False in (options.get("wait"), *arguments[3:]):
                        raise BlockingIOError
                    is_well.wait()
                return usual(self, *arguments, **options)

            monkeypatch.setattr(owner, name, call)

    cause.heal = is_well.set
    yield cause
    is_well.set()


EVERYTHING = [
    *((BlockFiles, name) for name in ("write", "delete", "open", "_read")),
    *((Folder, name) for name in ("open", "is_intact", "room")),
    *((Catalogue, name) for name in ("read", "write", "put_standing")),
]


def disks(daemon, field):
    return [disk[field] for disk in daemon.status()["cache"]["disks"]]


def refetched_bytes(daemon, bucket, bodies):
    bucket.reset_counts()
    cache(daemon, bodies)
    return bucket.sent_bytes()


def replace_all(daemon, bodies):
    new = {url: body[::-1] for url, body in bodies.items()}
    with Client(daemon.url) as client:
        for url, body in new.items():
            client.write(url, body)
    return new


def test_disks_fill_by_their_room_and_each_is_shown(bucket, start, tmp_path, monkeypatch):
    room, free_bytes = Folder.room, {"a": 10**10, "b": 3 * 10**10}

    def own_room(folder):
        name = folder.path.parent.name
        return room(folder)._replace(free_bytes=free_bytes[name], file_system=ord(name))

    monkeypatch.setattr(Folder, "room", own_room)
    daemon = start("ab")
    cache(daemon, put_many(bucket, 40))
    folders = [tmp_path / name / "cache" for name in "ab"]
    assert disks(daemon, "blocks") == [len(block_files(it)) for it in folders] == [10, 30]
    assert disks(daemon, "directory") == list(map(str, folders))
    assert disks(daemon, "state") == ["ok", "ok"]
    used = [metric(daemon, "folder_used_bytes", folder=str(it)) for it in folders]
    assert (used, sum(used)) == (disks(daemon, "used_bytes"), metric(daemon, "cache_used_bytes"))
    assert metric(daemon, "cache_capacity_bytes") == 10**9


def test_the_size_and_the_order_of_eviction_are_for_all_together(bucket, start, tmp_path):
    daemon, kept = start("abc", "--cache-size=4MB"), put_many(bucket, 3, 100_000, prefix="kept/")
    cache(daemon, kept)
    for number in range(8):
        cache(daemon, put_many(bucket, 10, 100_000, prefix=f"{number}/"))
        assert refetched_bytes(daemon, bucket, kept) == 0
        assert sum(du_bytes(tmp_path / name / "cache") for name in "abc") <= 4 * 10**6
    assert min(disks(daemon, "blocks")) >= 7
    daemon = start("cab", "--cache-size=4MB")
    cache(daemon, put_many(bucket, 20, 100_000, prefix="later/"))
    assert refetched_bytes(daemon, bucket, kept) == 0


def test_two_folders_on_one_file_system_share_its_room(start, monkeypatch):
    room = Folder.room
    monkeypatch.setattr(Folder, "room", lambda it: room(it)._replace(free_bytes=10**9))
    assert metric(start("ab", "--cache-size=50%"), "cache_capacity_bytes") == 5 * 10**8
    daemon = start("ab", "--cache-size=5GB", "--min-free=400MB")
    assert 5 * 10**8 < daemon.service.cache.space.limit_bytes <= 6 * 10**8


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_disk_that_others_fill_gives_up_only_its_own_blocks(
    bucket, start, monkeypatch, is_pinned
):
    daemon, room = start("ab", "--min-free=1GB"), Folder.room
    cache(daemon, put_many(bucket, 20))
    if is_pinned:
        Client(daemon.url).pin("s3://data/d/")

    def own_room(folder):
        is_b = folder.path.parent.name == "b"
        return room(folder)._replace(free_bytes=0, file_system=0) if is_b else room(folder)

    monkeypatch.setattr(Folder, "room", own_room)
    eventually(lambda: not disks(daemon, "blocks")[1])
    cache(daemon, put_many(bucket, 5, prefix="new/"))
    assert disks(daemon, "blocks") == [15, 0]


@pytest.mark.parametrize(("names", "short_of"), [("a", "bytes"), ("ac", "bytes"), ("a", "inodes")])
def test_slow_deletions_do_not_have_the_same_room_made_again(
    bucket, start, disk, monkeypatch, names, short_of
):
    daemon, room, size = start(names, "--min-free=1GB"), Folder.room, 25 * 4096
    cache(daemon, put_many(bucket, 20 * len(names), size))

    def room_for_17(folder):
        if folder.path.parent.name != "a":
            return room(folder)
        spare = 17 - len(block_files(folder.path))
        if short_of == "inodes":
            # One is kept back.
            return room(folder)._replace(free_inodes=spare + 1)
        return room(folder)._replace(free_bytes=10**9 + spare * size, file_system=0)

    disk.hold(("unlink",))
    monkeypatch.setattr(Folder, "room", room_for_17)
    assert disk.held.wait(60)
    measured = daemon.service._storage.disks[0]
    for _ in range(5):
        daemon.call(measured.measure)
        daemon.keep_house()
    assert disks(daemon, "blocks")[0] in (16, 17)


def test_adding_or_removing_a_disk_keeps_the_others_bytes(bucket, start):
    first = put_many(bucket, 10) | put_many(bucket, 1, 2 * BLOCK_BYTES + 1, prefix="large/")
    cache(start("a"), first)
    daemon, second = start("ba"), put_many(bucket, 10, prefix="second/")
    assert (refetched_bytes(daemon, bucket, first), bucket.count()) == (0, 0)
    cache(daemon, second)
    assert disks(daemon, "blocks") == [10, 13]
    assert (refetched_bytes(start("a"), bucket, first), bucket.count()) == (0, 0)
    assert refetched_bytes(start("ab"), bucket, first | second) == 0
    assert bucket.count(), "b was away, so its objects are checked"
    assert (refetched_bytes(start("ab"), bucket, first | second), bucket.count()) == (0, 0)


@pytest.mark.parametrize("kind", ["vanishes", "fails", "hangs"])
def test_a_disk_lost_in_mid_epoch_fails_no_read(bucket, start, mount, trouble, tmp_path, kind):
    daemon = start("ab", "--fill-memory=16MiB", "--cache-size=50%")
    bodies = put_many(bucket, 60) | put_many(bucket, 2, 3 * BLOCK_BYTES, prefix="large/")
    cache(daemon, bodies)
    own_files = set(block_files(tmp_path / "a/cache"))
    assert min(disks(daemon, "blocks")) > 0
    # More than the memory for fills, which must not stay with the lost disk.
    bodies |= put_many(bucket, 24, 2**20, prefix="cold/")
    with Client(daemon.url) as client:
        for count, (url, body) in enumerate(client.stream(list(bodies))):
            if count == 10:
                daemon.call(mount.detach) if kind == "vanishes" else trouble(kind, *EVERYTHING)
            assert body == bodies[url]
    bodies |= put_many(bucket, 24, 2**20, prefix="later/")
    cache(daemon, bodies)
    eventually(lambda: disks(daemon, "state")[1] != "ok")
    assert outcome(daemon, post(daemon, bodies, warm=True))["ready"] == len(bodies)
    assert refetched_bytes(daemon, bucket, bodies) == 0
    assert own_files < set(block_files(tmp_path / "a/cache"))
    assert (disks(daemon, "state")[0], metric(daemon, "disk_healthy")) == ("ok", 0)
    assert kind != "vanishes" or not os.listdir(tmp_path / "b")
    assert refetched_bytes(start("a"), bucket, bodies) == 0


def test_a_lost_disk_costs_the_others_no_block_while_its_own_are_dropped(
    bucket, start, mount, monkeypatch
):
    room, drop_disk, may_drop = Folder.room, CacheIndex.drop_disk, asyncio.Event()

    async def as_slowly_as_millions(*arguments):
        await may_drop.wait()
        await drop_disk(*arguments)

    monkeypatch.setattr(Folder, "room", lambda it: room(it)._replace(free_bytes=8 * 10**6))
    monkeypatch.setattr(CacheIndex, "drop_disk", as_slowly_as_millions)
    daemon = start("ab", "--cache-size=50%")
    cache(daemon, put_many(bucket, 50, 100_000))
    assert disks(daemon, "blocks") == [25, 25]
    daemon.call(mount.detach)
    eventually(lambda: disks(daemon, "state") == ["ok", "missing"])
    daemon.keep_house()
    cache(daemon, put_many(bucket, 1, prefix="new/"))
    daemon.call(may_drop.set)
    eventually(lambda: not disks(daemon, "blocks")[1])
    assert disks(daemon, "blocks") == [26, 0]


def test_a_mount_that_comes_back_is_used_again_and_serves_nothing_old(
    bucket, start, mount, tmp_path
):
    daemon, bodies = start("ab"), put_many(bucket, 10)
    cache(daemon, bodies)
    daemon.call(mount.detach)
    eventually(lambda: disks(daemon, "state") == ["ok", "missing"])
    bodies = replace_all(daemon, bodies)
    daemon.call(mount.attach)
    eventually(lambda: disks(daemon, "state") == ["ok", "ok"])
    bodies |= put_many(bucket, 10, prefix="new/")
    cache(daemon, bodies)
    assert disks(daemon, "blocks")[1] > 0
    assert refetched_bytes(start("ab"), bucket, bodies) == 0
    assert sum(len(block_files(tmp_path / it / "cache")) for it in "ab") == len(bodies)


def test_a_mount_that_is_missing_at_the_start_is_waited_for(bucket, start, mount, tmp_path):
    daemon, bodies = start("ab", "--cache-size=50%"), put_many(bucket, 40)
    cache(daemon, bodies)
    daemon.stop()
    mount.detach()
    for _ in range(2):
        daemon = start("ba")
        daemon.keep_house()
        assert (disks(daemon, "state"), os.listdir(tmp_path / "b")) == (["missing", "ok"], [])
    daemon.call(mount.attach)
    eventually(lambda: disks(daemon, "state") == ["ok", "ok"])
    assert refetched_bytes(daemon, bucket, bodies) == 0


@pytest.mark.parametrize("kind", ["fails", "hangs"])
@pytest.mark.parametrize("methods", [EVERYTHING, [(Catalogue, "read")]], ids=["opening", "loading"])
def test_a_disk_in_trouble_at_the_start_holds_up_no_other(bucket, start, trouble, kind, methods):
    old, new = put_many(bucket, 10), put_many(bucket, 10, prefix="new/")
    cache(start("ab"), old)
    start("c")
    trouble(kind, *methods)
    daemon = start("ba")
    assert refetched_bytes(daemon, bucket, old | new) == 15 * 1000
    assert refetched_bytes(daemon, bucket, old | new) == 0
    old = replace_all(daemon, old)
    daemon.request("POST", "/v1/evict", {"prefix": "s3://data/d/"})
    trouble.heal()
    seeds = itertools.count()

    def is_well_after_a_write():
        cache(daemon, put_many(bucket, 1, prefix=f"probe/{next(seeds)}/"))
        return disks(daemon, "state") == ["ok", "ok"]

    eventually(is_well_after_a_write)
    eventually(lambda: not any(it.is_loading for it in daemon.service.recovery.disks))
    assert not wrong_among(daemon, old | new)


@pytest.mark.parametrize("how", ["left out", "fails", "hangs"])
def test_a_disk_that_missed_a_write_serves_no_old_version(bucket, start, trouble, how):
    daemon, untouched = start("ab"), put_many(bucket, 6, prefix="untouched/")
    bodies = put_many(bucket, 6) | put_many(bucket, 1, 4 * BLOCK_BYTES, prefix="large/")
    cache(daemon, untouched | bodies)
    daemon.call(daemon.service.cache.settle)
    if how == "left out":
        daemon = start("a")
    else:
        trouble(how, (BlockFiles, "delete"), (Catalogue, "write"), (Catalogue, "put_standing"))
    bodies = replace_all(daemon, bodies)
    # So that only b knows these keys, by their old versions.
    daemon.request("POST", "/v1/evict", {"prefix": "s3://data/d/"})
    daemon.stop()
    folder = daemon.cache_dir.parents[1]
    shutil.copytree(folder / "b", folder / "c")
    daemon = start("ca")
    assert not wrong_among(daemon, bodies)
    assert refetched_bytes(daemon, bucket, untouched) == 0


def test_a_late_disk_that_knows_better_has_the_others_checked(bucket, start, trouble):
    bodies = put_many(bucket, 4)
    cache(start("a"), bodies)
    start("ab")
    daemon = start("b")
    bodies = replace_all(daemon, bodies)
    daemon.request("POST", "/v1/evict", {"prefix": "s3://data/"})
    daemon.stop()
    trouble("fails", (Folder, "open"))
    daemon = start("ab")
    trouble.heal()
    eventually(lambda: not wrong_among(daemon, bodies))


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_folders_with_a_version_each_serve_the_current_one(bucket, start, tmp_path, order):
    same = put_many(bucket, 2, prefix="same/") | put_many(bucket, 1, BLOCK_BYTES + 1, prefix="s/")
    for seed, name in enumerate("ab"):
        bodies = put_many(bucket, 3, seed=10 * seed)
        bodies |= put_many(bucket, 1, 2 * BLOCK_BYTES, prefix="large/", seed=seed)
        bodies |= put_many(bucket, 1, 9 + seed * BLOCK_BYTES, prefix="grown/")
        cache(start(name), same | bodies)
    daemon = start(order)
    assert refetched_bytes(daemon, bucket, same) == 0
    cache(daemon, bodies)
    daemon.call(daemon.service.cache.settle)
    assert sum(len(block_files(tmp_path / it / "cache")) for it in "ab") == 11


def test_each_folder_of_format_1_migrates(bucket, start, tmp_path):
    bodies = write_format_1(bucket, tmp_path / "a/cache", {"both": 9, "a": BLOCK_BYTES + 1})
    bodies |= write_format_1(bucket, tmp_path / "b/cache", {"b": 10, "both": 11})
    daemon = start("ab")
    assert read(daemon, bucket.url("both")) == bodies.pop(bucket.url("both")) == noise(11, 1)
    assert refetched_bytes(daemon, bucket, bodies) == 0
    assert not list(tmp_path.glob("?/cache/*-v1"))
    assert min(disks(daemon, "blocks")) > 0


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_blocks_of_two_disks_are_joined_on_one_and_outrank_loose_copies(bucket, start, order):
    async def no_fetch(index):
        pass

    def join_it(daemon):
        index = daemon.service.cache
        assert daemon.call(lambda: join(index, index.get(*bodies), no_fetch))

    bodies = put_many(bucket, 1, 3 * BLOCK_BYTES)
    cache(daemon := start("ac"), bodies)
    assert min(disks(daemon, "blocks")) > 0
    join_it(daemon)
    assert sorted(disks(daemon, "blocks")) == [0, 3]
    cache(start("bd"), bodies)
    daemon = start(order + "cd")
    assert refetched_bytes(daemon, bucket, bodies) == 0
    assert sorted(disks(daemon, "blocks")) == [0, 0, 0, 3]


def test_workers_write_to_the_disk_that_their_order_names(bucket, start, tmp_path):
    daemon, bodies = start("ab", "--fill-workers=1"), put_many(bucket, 64)
    outcome(daemon, post(daemon, bodies, job="j", warm=True))
    eventually(lambda: daemon.service.workers.ready)
    for volume in daemon.service.cache.volume:
        volume.files.write = None
    bodies |= put_many(bucket, 64, prefix="more/")
    assert outcome(daemon, post(daemon, bodies, job="j", warm=True))["ready"] == 128
    assert disks(daemon, "blocks") == [len(block_files(tmp_path / it / "cache")) for it in "ab"]
    assert min(disks(daemon, "blocks")) > 50
    assert refetched_bytes(daemon, bucket, bodies) == 0


def test_a_start_fails_only_with_no_usable_folder_or_another_daemons(start, start_daemon, tmp_path):
    (tmp_path / "b").write_text("not a folder")
    with pytest.raises(StartupError, match="cannot write"):
        start("b")
    daemon = start("ba")
    assert disks(daemon, "state") == ["missing", "ok"]
    with pytest.raises(StartupError, match="another cacheproxy"):
        start_daemon(f"--cache-dir={tmp_path}/a/cache", cache_dir=tmp_path / "c/cache")
    assert disks(start("c"), "state") == ["ok"]


def test_the_process_stops_while_a_disk_holds_a_thread(bucket, spawn_daemon, tmp_path):
    bodies = write_format_1(bucket, tmp_path / "b", {"k": 9})
    (path,) = block_files(tmp_path / "b")
    path.unlink()
    os.mkfifo(path)
    daemon = spawn_daemon(f"--cache-dir={tmp_path}/b")
    assert not wrong_among(daemon, bodies)
    assert disks(daemon, "state") == ["ok", "hung"]
    assert daemon.stop() == 0
