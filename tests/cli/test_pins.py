"""Pins, and the commands that tell what is cached."""

import json
import shutil

import pytest

from cacheproxy import Client, DoesNotFitError, InvalidRequestError, NotFoundError
from cacheproxy._cli import main
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.readers import cache, metric, noise, put_many, read, span, wrong_among
from tests.support.daemons import eventually

MB = 10**6


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--cache-size=12MB")


@pytest.fixture
def client(daemon):
    with Client(daemon.url) as client:
        yield client


@pytest.fixture
def command(daemon, capsys):
    """Gives the exit code, the output and the errors."""

    def run(*arguments):
        code = main([*map(str, arguments), "--proxy", daemon.url])
        out, errors = capsys.readouterr()
        is_json = "--json" in arguments
        return code, [json.loads(it) for it in out.splitlines()] if is_json else out, errors

    return run


def scan(daemon, bucket, times=1):
    cache(daemon, put_many(bucket, 12 * times, MB, prefix="scan/"))


@pytest.mark.parametrize("eviction", ["planned", "lru"])
def test_a_pinned_dataset_is_whole_after_a_long_scan_and_a_restart(bucket, start_daemon, eviction):
    daemon = start_daemon("--cache-size=12MB", f"--eviction={eviction}")
    bodies = put_many(bucket, 50, 20_000) | put_many(bucket, 1, BLOCK_BYTES + 1, prefix="d/large")
    client, size = Client(daemon.url), sum(map(len, bodies.values()))
    scan(daemon, bucket)
    pin = client.pin("s3://data/d/")
    assert (pin.name, pin.objects, pin.cached_bytes, pin.complete) == (
        "s3://data/d/",
        51,
        size,
        True,
    )
    scan(daemon, bucket, 10)
    daemon.restart()
    with client.prefetch([*bodies, *client.list("s3://data/scan/")], paced=True):
        scan(daemon, bucket)
    bucket.reset_counts()
    assert not wrong_among(daemon, bodies)
    assert (bucket.counts().sent_bytes, client.pins()) == (0, [pin])
    assert (metric(daemon, "pins"), metric(daemon, "pinned_bytes")) == (1, size)

    assert client.unpin("s3://data/d/") == pin
    scan(daemon, bucket)
    daemon.restart()
    assert (client.pins(), client.evict("s3://data/d/").objects) == ([], 0)


@pytest.mark.parametrize("size", [20_000, MB, 5 * MB])
def test_a_pin_that_only_just_fits_a_full_cache_is_fetched_whole(bucket, daemon, client, size):
    scan(daemon, bucket)
    space = daemon.service.cache.space
    put_many(bucket, space.limit_bytes // space.charge("s3://data/d/00000", size), size)
    assert client.pin("s3://data/d/").complete


def test_a_pin_outlasts_a_kill(bucket, spawn_daemon):
    daemon = spawn_daemon()
    put_many(bucket, 3)
    Client(daemon.url).pin("s3://data/d/*", "train")
    daemon.kill()
    assert [(it.name, it.objects) for it in Client(spawn_daemon().url).pins()] == [("train", 3)]


@pytest.mark.parametrize("as_urls", [False, True])
def test_one_that_cannot_fit_changes_nothing(bucket, daemon, client, command, as_urls):
    put_many(bucket, 5, MB, prefix="first/")
    client.pin("s3://data/first/")
    cache(daemon, put_many(bucket, 5, MB, prefix="other/"))
    urls = list(put_many(bucket, 8, MB))
    bucket.reset_counts()
    with pytest.raises(DoesNotFitError, match=r"of 8MB needs.*other pins take 5.*cache's 11"):
        client.pin(urls if as_urls else "s3://data/d/")
    code, _, errors = command("pin", "s3://data/d/")
    assert (code, "--cache-size" in errors) == (3, True)
    assert (bucket.count("get"), metric(daemon, "evicted_blocks_total")) == (0, 0)
    assert len(client.pins()) == 1


def test_pins_that_overlap_count_an_object_once_and_keep_it_until_the_last(bucket, daemon, client):
    urls = list(put_many(bucket, 8, MB))
    client.pin("s3://data/d/")
    assert client.pin([*urls[:6], urls[0], (urls[1], 0, 5)]).objects == 6
    client.unpin("s3://data/d/")
    scan(daemon, bucket)
    assert ([it.complete for it in client.pins()], metric(daemon, "pinned_bytes")) == (
        [True],
        6 * MB,
    )
    client.unpin(urls[:6])
    assert metric(daemon, "pinned_bytes") == 0


def test_a_pinned_object_is_rechecked_and_its_new_version_kept(bucket, daemon, client):
    (url,) = put_many(bucket, 1)
    client.pin([url])
    bucket.put("d/00000", b"new")
    assert client.evict(url).objects == 0
    assert client.read(url) == b"new"
    scan(daemon, bucket)
    assert [(it.complete, it.cached_bytes) for it in client.pins()] == [(True, 3)]


def test_a_cache_that_shrinks_evicts_pinned_objects_last(bucket, daemon, client, caplog):
    put_many(bucket, 8, MB)
    client.pin("s3://data/d/")
    cache(daemon, put_many(bucket, 2, MB, prefix="other/"))
    daemon.restart("--cache-size=6MB")
    eventually(lambda: not metric(daemon, "cache_loading") and client.pins()[0].cached_objects == 5)
    assert daemon.status()["cache"]["objects"] == 5
    assert "pins no longer fit" in caplog.text


def test_a_pin_is_written_again_if_the_folder_is_removed(bucket, daemon, client):
    put_many(bucket, 2)
    client.pin("s3://data/d/")
    shutil.rmtree(daemon.cache_dir)
    eventually((daemon.cache_dir / "pins-v2").exists)
    daemon.restart()
    assert [(it.objects, it.complete) for it in client.pins()] == [(2, False)]


def test_any_one_disk_has_the_pins_and_an_old_one_brings_none_back(bucket, start_daemon, tmp_path):
    def pins_on(folder, *others, change=lambda client: None):
        daemon = start_daemon(*(f"--cache-dir={it}" for it in others), cache_dir=folder)
        change(client := Client(daemon.url))
        names = [pin.name for pin in client.pins()]
        daemon.stop()
        return names

    put_many(bucket, 4)
    one, other = tmp_path / "one", tmp_path / "other"
    assert pins_on(one, other, change=lambda it: it.pin("s3://data/d/", "train")) == ["train"]
    assert pins_on(one) == pins_on(other) == ["train"]
    assert pins_on(other, change=lambda it: it.unpin("train")) == pins_on(one, other) == []


def test_a_damaged_pin_is_reported(bucket, daemon, client, caplog):
    put_many(bucket, 2)
    client.pin("s3://data/d/")
    file = daemon.cache_dir / "pins-v2"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    daemon.restart()
    assert (client.pins(), "is lost" in caplog.text) == ([], True)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("s3://data/absent/", NotFoundError),
        ("s3://data/{d,absent}/*", NotFoundError),
        (["s3://data/d/00000", "s3://data/absent"], NotFoundError),
        ([], InvalidRequestError),
        ("data/d/", InvalidRequestError),
    ],
)
def test_a_source_that_is_not_all_there_makes_no_pin(bucket, client, source, error):
    put_many(bucket, 1)
    with pytest.raises(error):
        client.pin(source)
    assert client.pins() == []


def test_the_commands_pin_list_and_unpin(bucket, daemon, command, tmp_path):
    put_many(bucket, 3)
    (manifest := tmp_path / "list.txt").write_text("\n".join(put_many(bucket, 2, prefix="e/")))
    sources = "s3://data/d/", "--manifest", manifest
    code, (report,), _ = command("pin", *sources, "--json")
    assert (code, report["complete"], report["ready"]) == (0, True, 5)
    assert command("pin", "s3://data/e/", "--name", "val")[0] == 0
    assert "val: 2 of 2 objects cached" in command("pin")[1]
    assert "; 5 kB pinned" in command("status", "--interval=0.01")[1]
    assert command("unpin", *sources)[0] == 0
    assert [it["name"] for it in command("pin", "--json")[1][0]["pins"]] == ["val"]
    code, _, errors = command("unpin", "vall")
    assert (code, "no pin 'vall'" in errors, daemon.status()["jobs"]) == (1, True, [])


@pytest.fixture
def mixed(bucket, daemon, client):
    """Three pinned objects, two others, and the first block of a large one."""
    put_many(bucket, 3, 100, prefix="set/train/")
    client.pin("s3://data/set/train/")
    cache(
        daemon, put_many(bucket, 1, 10, prefix="set/val/") | put_many(bucket, 1, 1, prefix="set2")
    )
    bucket.put("set/large", noise(2 * BLOCK_BYTES))
    read(daemon, "s3://data/set/large", span(5, 10))
    daemon.settle()
    bucket.reset_counts()


def test_du_counts_by_folder_without_the_bucket(bucket, daemon, mixed, command):
    daemon.restart()
    (usage,) = command("du", "s3://data/set", "--json")[1]
    assert (usage["objects"], usage["bytes"], usage["pinned_bytes"]) == (5, BLOCK_BYTES + 310, 300)
    assert [list(it.values()) for it in usage["folders"]] == [
        ["s3://data/set/train/", 3, 300, 3, 300],
        ["s3://data/set/val/", 1, 10, 0, 0],
    ]
    (usage,) = command("du", "--json")[1]
    assert [(it["prefix"], it["objects"]) for it in usage["folders"]] == [("s3://data/", 6)]
    assert command("du", "s3://data/")[1].splitlines()[1].split()[::2] == [
        "5",
        "3",
        "s3://data/set/",
    ]
    assert bucket.count() == 0


def test_ls_lists_what_is_cached_and_may_be_read(bucket, daemon, mixed, command):
    lines = command("ls", "--cached", "s3://data/set", "--json")[1]
    assert list(lines[0].values()) == ["s3://data/set/large", 2 * BLOCK_BYTES, BLOCK_BYTES, False]
    assert [line["pinned"] for line in lines] == [False, True, True, True, False]
    assert command("ls", "--cached", "s3://data/*/v*/*")[1] == "s3://data/set/val/00000\n"
    assert " 50% " in command("ls", "--cached", "-l")[1]
    daemon.restart("--allow=s3://data/set2")
    assert (command("ls", "--cached")[1], bucket.count()) == ("s3://data/set200000\n", 0)
    assert command("ls")[0] == 2


def test_a_check_tells_by_its_exit_code_and_fetches_nothing(bucket, daemon, mixed, command):
    assert command("prefetch", "--check", "s3://data/set/train/")[0] == 0
    bucket.put("set/val/00000", b"replaced")
    code, (report,), _ = command("prefetch", "--check", "s3://data/set/", "--json")
    assert (code, report["total"], report["ready"], report["ready_bytes"]) == (1, 5, 3, 300)
    assert report["missing_urls"] == ["s3://data/set/large", "s3://data/set/val/00000"]
    assert command("prefetch", "--check", "s3://data/absent/")[0] == 1
    assert bucket.count("get") == 0


def test_evicting_all_leaves_the_pins(daemon, mixed, command):
    daemon.restart()
    code, (report,), errors = command("evict", "--all", "--json")
    assert (code, report) == (0, {"objects": 3, "bytes": BLOCK_BYTES + 11})
    assert "3 pinned objects stay" in errors
    assert len(list(daemon.cache_dir.glob("blocks-v2/??/*"))) == 3
    for body in ({}, {"all": True, "prefix": "s3://data/"}):
        assert daemon.request("POST", "/v1/evict", body).status == 400
