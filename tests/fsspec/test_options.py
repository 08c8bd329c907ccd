import pickle
import re

import fsspec
import pandas as pd
import pytest

from cacheproxy import Client, InvalidRequestError, PreconditionFailedError
from cacheproxy._demo.bucket import SimulatedBucket

pytestmark = pytest.mark.usefixtures("registered")


def write_by_open(fs, path, local, **options):
    with fs.open(path, "wb", **options) as file:
        file.write(b"new")


def write_by_append(fs, path, local, **options):
    with fs.open(path, "a", **options) as file:
        file.write("new")


READS = {
    "open": lambda fs, path, local, **options: fs.open(path, **options),
    "cat": lambda fs, path, local, **options: fs.cat(path, **options),
    "cat_list": lambda fs, path, local, **options: fs.cat([path], **options),
    "cat_file": lambda fs, path, local, **options: fs.cat_file(path, **options),
    "cat_ranges": lambda fs, path, local, **options: fs.cat_ranges(
        [path], 0, 1, on_error="raise", **options
    ),
    "get": lambda fs, path, local, **options: fs.get(path, local, **options),
    "get_file": lambda fs, path, local, **options: fs.get_file(path, local, **options),
    "rm": lambda fs, path, local, **options: fs.rm(path, **options),
    "rm_file": lambda fs, path, local, **options: fs.rm_file(path, **options),
}
LOOK_UPS = {
    name: lambda fs, path, local, name=name, **options: getattr(fs, name)(path, **options)
    for name in ("info", "exists", "modified", "ls", "find", "glob", "du")
}
WRITES = {
    "open": write_by_open,
    "append": write_by_append,
    "touch": lambda fs, path, local, **options: fs.touch(path, **options),
    "pipe": lambda fs, path, local, **options: fs.pipe(path, b"new", **options),
    "pipe_file": lambda fs, path, local, **options: fs.pipe_file(path, data=b"new", **options),
    "put": lambda fs, path, local, **options: fs.put(local, path, **options),
    "put_file": lambda fs, path, local, **options: fs.put_file(local, path, **options),
    "copy": lambda fs, path, local, **options: fs.copy("data/a", path, **options),
    "cp_file": lambda fs, path, local, **options: fs.cp_file("data/a", path, **options),
    "mv": lambda fs, path, local, **options: fs.mv("data/a", path, **options),
}
CALLS = [*READS.values(), *LOOK_UPS.values(), *WRITES.values()]

CONTENT = {
    "content-type": "text/csv",
    "content-encoding": "br",
    "content-language": "fr",
    "content-disposition": "inline",
    "cache-control": "no-store",
}
STORED = {
    "s3": {"Metadata": {"epoch": "3"}}
    | {name.title().replace("-", ""): value for name, value in CONTENT.items()},
    "gs": {
        "metadata": {"epoch": "3"},
        "content_type": "text/csv",
        "fixed_key_metadata": {k.replace("-", "_"): v for k, v in [*CONTENT.items()][1:]},
    },
}


@pytest.fixture
def local(tmp_path, bucket):
    bucket.put("a", b"old")
    (tmp_path / "local").write_bytes(b"new")
    return str(tmp_path / "local")


def stored(bucket, key):
    headers = bucket.get(key).headers
    return {re.sub("x-(amz|goog)-meta-", "", name): value for name, value in headers.items()}


def assert_refused(calls, store, path, local, options, name):
    """Whether the options go to each call or to the file system."""
    for call in calls:
        for for_system, for_call in ((options, {}), ({}, options)):
            with pytest.raises(InvalidRequestError, match=name):
                call(fsspec.filesystem(store, **for_system), path, local, **for_call)


@pytest.mark.parametrize(
    ("store", "options", "name"),
    [
        ("s3", {"version_id": "first"}, "version_id"),
        ("s3", {"s3_additional_kwargs": {"VersionId": "null"}}, "VersionId"),
        ("s3", {"SSECustomerKey": b"k" * 32}, "SSECustomerKey"),
        ("gs", {"generation": 1}, "generation"),
        ("gs", {"versions": True}, "versions"),
    ],
)
def test_every_call_refuses_another_version(bucket, local, store, options, name):
    assert_refused(CALLS, store, "data/b", local, options, f"'{name}'")
    assert bucket.count("write") == bucket.count("get") == 0


@pytest.mark.parametrize(
    ("store", "suffix"), [("s3", "?versionId=first"), ("gs", "#17"), ("gs", "?generation=17")]
)
def test_a_version_in_a_path_is_refused(local, store, suffix):
    fs = fsspec.filesystem(store, version_aware=True)
    for call in CALLS:
        with pytest.raises(InvalidRequestError, match="current version"):
            call(fs, f"data/a{suffix}", local)
    with pytest.raises(InvalidRequestError, match="current version"):
        pd.read_csv(f"{store}://data/a{suffix}")
    assert fs.cat("data/a") == b"old"


def test_a_key_that_only_looks_like_a_version_is_read(bucket, fs):
    bucket.put("track#1", b"song")
    assert fsspec.filesystem("gs").cat("data/track#1") == fs.cat("gs/data/track#1") == b"song"


def test_a_condition_on_a_read_or_a_delete_is_refused(bucket, local):
    for call in READS.values():
        with pytest.raises(InvalidRequestError, match="'if_generation_match'"):
            call(fsspec.filesystem("gs"), "data/a", local, if_generation_match=5)
    assert bucket.get("a")


@pytest.mark.parametrize("way", ["call", "constructor", "transaction"])
def test_every_write_stores_headers_and_metadata(bucket, local, store, way):
    options = {"s3_additional_kwargs": STORED["s3"]} if store == "s3" else STORED["gs"]
    for name, write in WRITES.items():
        fs = fsspec.filesystem(store, **options if way == "constructor" else {})
        if way == "transaction":
            fs.start_transaction()
        write(fs, f"data/{name}.txt", local, **{} if way == "constructor" else STORED[store])
        if way == "transaction":
            fs.end_transaction()
        assert stored(bucket, f"{name}.txt") == CONTENT | {"epoch": "3"}, name


def test_a_real_store_keeps_them(start_daemon, minio):
    name = minio.new_bucket()
    flags = (f"--s3-endpoint={minio.endpoint}", f"--allow-write=s3://{name}/")
    fs = fsspec.filesystem("s3", proxy=start_daemon(*flags, signed=True).url)
    fs.pipe_file(f"{name}/a", b"1", **STORED["s3"])
    fs.mv(f"{name}/a", f"{name}/b")
    assert STORED["s3"].items() <= minio.client.head_object(Bucket=name, Key="b").items()


def test_a_copy_keeps_its_sources_unless_told_to_replace_them(fs, bucket):
    fs.pipe("s3/data/a", b"1", **STORED["s3"])
    fs.copy("s3/data/a", "gs/data/b")
    assert stored(bucket, "b") == stored(bucket, "a")
    fs.copy("s3/data/a", "s3/data/c.png", MetadataDirective="REPLACE", Metadata={"new": "1"})
    assert stored(bucket, "c.png") == {"content-type": "image/png", "new": "1"}


@pytest.mark.parametrize(
    ("store", "options", "name"),
    [
        ("s3", {"acl": "public-read"}, "acl"),
        ("s3", {"s3_additional_kwargs": {"ServerSideEncryption": "AES256"}}, "ServerSideEnc"),
        ("s3", {"StorageClass": "GLACIER", "Tagging": "a=b"}, "'StorageClass', 'Tagging'"),
        ("s3", {"Metadata": {"epoch": 3}}, "epoch"),
        ("s3", {"ContentType": "a\r\nX: y"}, "Content-Type"),
        ("gs", {"kms_key_name": "key"}, "kms_key_name"),
        ("gs", {"fixed_key_metadata": {"custom_time": "2030-01-01T00:00:00Z"}}, "custom_time"),
        ("gs", {"metadata": {"Epoch": "3"}}, "Epoch"),
    ],
)
def test_what_cannot_be_stored_stops_writes_and_no_read(bucket, local, store, options, name):
    assert_refused(WRITES.values(), store, "data/b", local, options, name)
    assert bucket.count("write") == 0
    assert fsspec.filesystem(store, **options).cat("data/a") == b"old"


def test_conditions_of_a_write_hold(fs, local):
    for condition in ({"IfNoneMatch": "*"}, {"if_generation_match": 0}, {"mode": "create"}):
        with pytest.raises(FileExistsError):
            fs.pipe_file("gs/data/a", b"new", **condition)
        with pytest.raises(FileExistsError), fs.transaction:
            fs.put_file(local, "gs/data/a", **condition)
    with pytest.raises(InvalidRequestError, match="if_generation_match"):
        fs.pipe("gs/data/a", b"new", if_generation_match=5)
    with pytest.raises(PreconditionFailedError):
        fs.pipe("s3/data/a", b"new", IfMatch='"other"')
    fs.pipe("s3/data/a", b"new", IfMatch=fs.ukey("s3/data/a"))
    assert fs.cat("s3/data/a") == b"new"


def test_prefix_and_refresh_are_honoured(fs, bucket):
    for key in ("d/ab", "d/ac/1", "d/b"):
        bucket.put(key, b"1")
    assert fs.find("s3/data/d", prefix="a") == ["s3/data/d/ab", "s3/data/d/ac/1"]
    assert fs.find("s3/data/d", maxdepth=1, prefix="a") == ["s3/data/d/ab"]
    assert fs.ls("s3/data/d", False, prefix="b") == ["s3/data/d/b"]
    fs.cat("s3/data/d/b")
    bucket.put("d/b", b"22")
    assert fs.info("s3/data/d/b", refresh=True)["size"] == 2


def test_credentials_and_tuning_are_ignored_at_no_cost(local, store, monkeypatch):
    monkeypatch.delattr(Client, "status")
    fs = fsspec.filesystem(
        store,
        anon=True,
        token="anon",
        profile="absent",
        timeout=None,
        endpoint_url=None,
        encoding="utf-8",
        client_kwargs={"region_name": "eu-west-1"},
        s3_additional_kwargs={"RequestPayer": "requester"},
    )
    tuning = {"acl": False, "version_id": None, "block_size": 2**20, "cache_type": "none"}
    write_by_open(fs, "data/b", local, consistency="md5", **tuning)
    assert fs.cat_file("data/b", max_concurrency=4, **tuning) == b"new"


def test_another_endpoint_is_refused_with_both_names(bucket, local, store):
    with SimulatedBucket() as other:
        both = f"{other.endpoint}.*{bucket.endpoint}"
        assert_refused(CALLS, store, "data/b", local, {"endpoint_url": other.endpoint}, both)
        options = {"client_kwargs": {"endpoint_url": other.endpoint.replace("//", "//me:secret@")}}
        for url in (f"{store}://data/a", f"cacheproxy://{store}/data/a"):
            with pytest.raises(InvalidRequestError, match=both):
                pickle.loads(pickle.dumps(fsspec.open(url, **options))).open()
        assert not other.log
    assert bucket.count("write") == bucket.count("get") == 0


def test_the_daemons_store_and_its_own_ports_are_accepted(daemon, bucket, local, store):
    own = (daemon.url, daemon.context.addresses["s3"])
    for endpoint in (
        f"{bucket.endpoint}/",
        bucket.endpoint.replace("127.0.0.1", "LOCALHOST"),
        *own,
    ):
        assert fsspec.filesystem(store, endpoint_url=endpoint).cat("data/a") == b"old"


def test_the_endpoint_is_checked_again_after_a_restart(daemon, bucket, local, monkeypatch):
    fs = fsspec.filesystem("s3", endpoint_url=bucket.endpoint)
    assert fs.cat("data/a") == b"old"
    daemon.restart()
    file = fs.open("data/b", "wb")
    file.write(b"new")
    with monkeypatch.context() as patch:
        patch.setattr(fs.client._transport, "check_status", lambda _: pytest.fail("asked again"))
        assert fs.cat("data/a") == b"old"
    with SimulatedBucket() as other:
        daemon.restart(f"--s3-endpoint={other.endpoint}")
        for call in (file.close, lambda: fs.pipe_file("data/a", b"new"), lambda: fs.cat("data/a")):
            with pytest.raises(
                InvalidRequestError, match=f"serves s3://data from .*{other.endpoint}"
            ):
                call()
        assert not other.log


def test_a_profile_names_its_store(bucket, local, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with SimulatedBucket() as other:
        (tmp_path / "config").write_text(
            f"[profile same]\nendpoint_url = {bucket.endpoint}\n"
            f"[profile lab]\nendpoint_url = {other.endpoint}\n"
        )
        assert fsspec.filesystem("s3", profile="same").cat("data/a") == b"old"
        with pytest.raises(InvalidRequestError, match=f"'lab'.*{other.endpoint}"):
            fsspec.filesystem("s3", profile="lab").cat("data/a")
