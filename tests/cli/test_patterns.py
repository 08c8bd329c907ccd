"""A pattern selects the same objects in every call and command."""

import json
import logging

import pytest

from cacheproxy import Client, InvalidRequestError, LimitExceededError, NotFoundError
from cacheproxy._cli import main

WARNING = ("cacheproxy", logging.WARNING)
SHARDS = ["s-000.tar", "s-001.tar", "s-002.tar"]
KEYS = [
    *SHARDS,
    *("s-003.tar", "s-000.tar.idx", "s-{000..002}.tar.idx"),
    *("img/a/1.png", "img/a/2.jpg", "img/b/3.png", "img/c/d/4.png"),
    *("run[1]/x", "run[1]/y", "run1/x", "f[1]", "f1", "{p,q}", "p", "g[1].txt"),
]


@pytest.fixture
def client(bucket, daemon):
    for key in KEYS:
        bucket.put(key, key.encode())
    with Client(daemon.url) as client:
        yield client


@pytest.fixture
def command(client, capsys, caplog):
    """Gives the exit code, and the lines of both outputs."""

    def command(name, *arguments):
        caplog.clear()
        code = main([name, "--proxy", client.url, *map(str, arguments)])
        assert not warnings_in(caplog)
        out, err = capsys.readouterr()
        return code, out.splitlines(), err.splitlines()

    return command


def warnings_in(caplog):
    return [it.message for it in caplog.records if (it.name, it.levelno) == WARNING]


def keys_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return sorted(path.read_text() for path in files)


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("s-{000..002}.tar", SHARDS),
        ("s-{001..002}.*", SHARDS[1:]),
        ("img/*/*.png", ["img/a/1.png", "img/b/3.png"]),
        ("img/{b,c}/", ["img/b/3.png", "img/c/d/4.png"]),
        ("img/a/*.{png,gif}", ["img/a/1.png"]),
        ("run[1]", ["run[1]/x", "run[1]/y"]),
        ("run[1]/[x]", ["run[1]/x"]),
        ("run[12]/x", ["run1/x"]),
        ("f[1]", ["f[1]"]),
        ("{p,q}", ["{p,q}"]),
    ],
)
def test_every_call_selects_the_same(client, command, bucket, caplog, tmp_path, pattern, keys):
    url, urls = bucket.url(pattern), list(map(bucket.url, keys))
    assert client.list(url) == [entry.url for entry in client.scan(url)] == urls
    assert not warnings_in(caplog)
    assert command("ls", url) == command("prefetch", "--dry-run", url) == (0, urls, [])
    assert command("cp", "-r", url, f"{tmp_path}/copy/")[0] == 0
    assert keys_in(tmp_path / "copy") == keys
    if keys != [pattern]:
        assert command("mirror", url, tmp_path / "mirror")[0] == 0
        assert keys_in(tmp_path / "mirror") == keys

    client.read_many(map(bucket.url, KEYS))
    bucket.reset_counts()
    code, (out,), _ = command("evict", "--json", url)
    assert (code, json.loads(out)["objects"], bucket.count()) == (0, len(keys), 0)
    client.read_many(urls)
    assert bucket.count("get") == len(keys)


def test_a_copy_is_named_from_the_folder_before_the_first_wildcard(client, bucket, tmp_path):
    client.download(bucket.url("run[1]/*"), tmp_path / "to")
    client.download(bucket.url("img/{a,b}/*.png"), tmp_path / "to")
    for name in ("x", "y", "a/1.png", "b/3.png"):
        assert (tmp_path / "to" / name).is_file()


def test_a_glob_without_a_match_may_be_the_start_of_a_key(client, bucket, store):
    url = bucket.url("g[1].txt", store)
    assert client.list(bucket.url("g[1]", store)) == [url]
    client.read(url)
    assert client.evict(bucket.url("g[1]", store)).objects == 1


def test_one_level_is_listed_only_of_what_exists_as_written(client, bucket, command, tmp_path):
    assert len(list(client.scan(bucket.url("run[1]/"), recursive=False))) == 2
    with pytest.raises(InvalidRequestError, match="is a glob"):
        next(client.scan(bucket.url("img/{a,b}/"), recursive=False))
    assert "add -r" in command("cp", bucket.url("run[1]"), tmp_path)[2][0]
    assert "read as a glob" in command("cp", bucket.url("img/*"), "-")[2][0]


@pytest.mark.parametrize(
    ("pattern", "reading"),
    [
        ("img/*.png", "a glob over whole keys"),
        ("img/{a,b}", "a glob whose braces name whole keys"),
        ("img/*/", "a glob for folder markers"),
        ("absent/", "a plain prefix"),
        ("{img/a,run1}/", "a plain prefix; braces do not nest or hold a /"),
    ],
)
def test_no_match_says_how_it_was_read(client, command, bucket, caplog, tmp_path, pattern, reading):
    url, is_prefix = bucket.url(pattern), "prefix" in reading
    assert (client.list(url, glob=False), client.evict(url, glob=False)) == ([], (0, 0))
    assert not warnings_in(caplog)
    assert (client.list(url), list(client.scan(url)), client.evict(url)) == ([], [], (0, 0))
    assert [f"read as {reading}" in warning for warning in warnings_in(caplog)] == [True] * 3
    with pytest.raises(NotFoundError, match=reading):
        client.list(url, strict=True)
    for name, *rest in (["ls"], ["evict"], ["cp", tmp_path], ["mirror", tmp_path / "mirror"]):
        code, _, (line,) = command(name, url, *rest)
        assert code == (0 if name == "evict" and is_prefix else 1)
        assert reading in line or (is_prefix and rest)


def test_absent_members_of_a_range_are_named(client, command, bucket, caplog, tmp_path):
    url, keys = bucket.url("s-{002..005}.tar"), ["s-002.tar", "s-003.tar"]
    assert client.list(url) == list(map(bucket.url, keys))
    (warning,) = warnings_in(caplog)
    assert "2 of the 4" in warning
    assert warning.endswith("'004', '005'")
    for name, *rest in (["ls"], ["cp", tmp_path / "copy"], ["mirror", tmp_path / "mirror"]):
        code, _, (line,) = command(name, url, *rest)
        assert (code, warning in line) == (1, True)
    assert keys_in(tmp_path / "copy") == keys_in(tmp_path / "mirror") == keys


def test_a_range_past_the_limit_is_refused(client, bucket):
    for call in (client.list, client.evict):
        with pytest.raises(LimitExceededError, match="1,000,000"):
            call(bucket.url("s-{0..99999999999}.tar"))


@pytest.mark.usefixtures("client")
def test_braces_need_no_right_beyond_their_members(bucket, start_daemon, tmp_path):
    daemon = start_daemon("--allow=s3://data/img/a/", "--allow=s3://data/img/b/")
    with Client(daemon.url) as client:
        assert client.download(bucket.url("img/{a,b}/"), tmp_path / "to").objects == 3


def test_an_object_with_a_wildcard_in_its_name_needs_no_right_to_list(client, bucket, tmp_path):
    bucket.inject(403, op="list")
    assert client.download(bucket.url("f[1]"), tmp_path / "f").objects == 1


@pytest.mark.parametrize("server", ["minio", "fake_gcs"])
def test_a_real_server_takes_the_look_ups_of_a_pattern_as_written(request, start_daemon, server):
    origin = request.getfixturevalue(server)
    name, flag = origin.new_bucket(), "s3" if origin.store == "s3" else "gcs"
    for key in KEYS:
        origin.put(name, key, b"1")
    daemon = start_daemon(f"--{flag}-endpoint={origin.endpoint}", signed=origin.store == "s3")
    root = f"{origin.store}://{name}/"
    with Client(daemon.url) as client:
        assert client.list(root + "s-{000..002}.tar") == [root + key for key in SHARDS]
        assert client.list(root + "*/{a..b}/*.jpg") == [root + "img/a/2.jpg"]
        assert client.list(root + "run[1]/*") == [root + "run[1]/x", root + "run[1]/y"]


def test_prefetch_names_the_absent_members_of_a_range_once_and_fails(command):
    code, out, err = command("prefetch", "--dry-run", "s3://data/s-{002..005}.tar")
    assert (code, out) == (1, ["s3://data/s-002.tar", "s3://data/s-003.tar"])
    assert ["004" in line for line in err] == [True]
