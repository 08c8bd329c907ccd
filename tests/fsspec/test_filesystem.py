import pickle
import subprocess
import sys

import pandas as pd
import pytest
from fsspec.tests import abstract

from cacheproxy import AccessDeniedError, InvalidRequestError, ObjectChangedError

FRAME = pd.DataFrame({"label": ["cat", "é"] * 50, "size": range(100)})


class TestFsspecsOwnSuite(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    abstract.AbstractFixtures,
):
    @pytest.fixture
    def fs(self, fs):
        return fs

    @pytest.fixture
    def fs_path(self):
        return "s3/data/suite"

    @pytest.fixture
    def supports_empty_directories(self):
        return False


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.csv.zip", "t.parquet"])
def test_pandas_writes_and_reads(fs, bucket, store, name):
    url = f"cacheproxy://{store}/data/{name}"
    kind = name.split(".")[1]
    getattr(FRAME, f"to_{kind}")(url, index=False)
    assert bucket.get(name)
    pd.testing.assert_frame_equal(getattr(pd, f"read_{kind}")(url), FRAME)


def test_pandas_reads_a_partitioned_folder(fs):
    FRAME.to_parquet("cacheproxy://s3/data/table", partition_cols=["label"])
    found = pd.read_parquet("cacheproxy://s3/data/table", filters=[("label", "==", "cat")])
    assert list(found["size"]) == list(range(0, 100, 2))


def test_register_takes_over_the_stores_own_urls(fs, bucket):
    bucket.put("a/t.csv", b"n\n1\n2\n")
    script = """
import fsspec, pandas, cacheproxy.fsspec
cacheproxy.fsspec.register()
print(pandas.read_csv("s3://data/a/t.csv").n.sum(), fsspec.filesystem("gcs").glob("gs://data/*/*"))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "3 ['data/a/t.csv']\n"


def test_folders_are_prefixes_and_markers(fs, bucket, store):
    for key in ("a/1", "a/b/2", "a/empty/", "a/", "ab"):
        bucket.put(key, b"" if key.endswith("/") else b"xy")
    root = f"{store}/data"
    assert sorted(fs.ls(root, detail=False)) == [f"{root}/a", f"{root}/ab"]
    assert sorted(fs.ls(f"{store}://data/a", False)) == [
        f"{root}/a/{n}" for n in ("1", "b", "empty")
    ]
    assert fs.find(f"{root}/a") == [f"{root}/a/1", f"{root}/a/b/2"]
    assert (fs.ls(f"{root}/a/empty"), fs.isdir(f"{root}/a/empty"), fs.du(root)) == ([], True, 6)
    fs.rm(f"{root}/a", recursive=True)
    assert fs.find(root, withdirs=True) == [root, f"{root}/ab"]
    with pytest.raises(FileNotFoundError):
        fs.ls(f"{root}/a")


def test_cat_of_several_follows_on_error(fs, bucket):
    bucket.put("a/b/1", b"one")
    paths = ["s3/data/a/b/1", "s3/data/absent"]
    assert (
        fs.cat("s3/data/a", recursive=True) == fs.cat(paths, on_error="omit") == {paths[0]: b"one"}
    )
    assert isinstance(fs.cat(paths, on_error="return")[paths[1]], FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        fs.cat(paths)
    assert pickle.loads(pickle.dumps(fs)).cat_file(paths[0], -2) == b"ne"


@pytest.mark.parametrize("method", ["exists", "isdir", "isfile", "find", "glob", "walk"])
def test_a_refusal_is_not_an_absence(fs, bucket, method):
    bucket.inject(403)
    with pytest.raises(AccessDeniedError):
        list(getattr(fs, method)("s3/data/a/*"))


def test_an_open_file_never_mixes_versions(fs, bucket):
    bucket.put("big", bytes(10**6))
    with fs.open("s3/data/big") as file:
        fs.pipe("s3/data/big", b"x" * 10**6)
        with pytest.raises(ObjectChangedError):
            file.read()


def test_a_transaction_writes_at_its_end_or_not_at_all(fs, bucket):
    def write(key, divisor):
        with fs.transaction:
            fs.pipe(f"s3/data/{key}", b"1")
            assert not bucket.get(key)
            return 1 / divisor

    write("kept", 1)
    with pytest.raises(ZeroDivisionError):
        write("dropped", 0)
    assert fs.find("s3/data") == ["s3/data/kept"]


def test_a_move_onto_itself_loses_nothing(fs, bucket):
    bucket.put("a/1", b"1")
    for same in ("s3://data/a/1", "s3/data/a/"):
        with pytest.raises(InvalidRequestError, match="onto itself"):
            fs.mv("s3/data/a/1", same)
    fs.mv("s3/data/a/1", "gs/data/b")
    assert fs.cat("s3/data/**") == {"s3/data/b": b"1"}


def test_slips_are_named(fs):
    with pytest.raises(InvalidRequestError, match="cacheproxy://s3/bucket/key"):
        fs.open("cacheproxy://data/key")
    with pytest.raises(InvalidRequestError, match="written whole"):
        fs.open("s3/data/key", "r+b")


def test_braces_in_a_key_are_literal(fs, bucket):
    for key in ("s-{0..1}", "s-0", "s-1"):
        bucket.put(f"a/{key}", key.encode())
    path = "s3/data/a/s-{0..1}"
    assert fs.cat(path) == b"s-{0..1}"
    assert fs.glob(path) == fs.glob(f"{path}*") == fs.find(path) == fs.ls(path, False) == [path]
    fs.rm(path)
    assert fs.find("s3/data") == ["s3/data/a/s-0", "s3/data/a/s-1"]


def test_a_file_that_cannot_seek_to_its_end_is_put(fs):
    fs.put_file("/proc/meminfo", "s3://data/meminfo")
    assert fs.cat_file("s3://data/meminfo").startswith(b"MemTotal")
