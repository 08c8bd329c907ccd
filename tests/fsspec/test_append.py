import io
import os
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pandas as pd
import pytest

from cacheproxy import AccessDeniedError, ConflictError
from cacheproxy._client import uploads


def append(fs, path, data, **options):
    with fs.open(path, "ab", **options) as file:
        file.write(data)


def test_it_creates_and_then_extends_the_origins_current_version(fs, bucket, store):
    path = f"{store}/data/log.csv"
    append(fs, path, b"a\n")
    assert fs.cat(path) == b"a\n"
    bucket.put("log.csv", b"newer\n")
    with fs.open(path, "a", newline="") as file:
        assert file.tell() == 6
        file.write("b\r\n")
    assert fs.cat(path) == b"newer\nb\r\n"


def test_pandas_appends_with_one_byte_order_mark(fs):
    for number in (1, 2):
        frame = pd.DataFrame([number])
        frame.to_csv("cacheproxy://s3/data/t", mode="a", header=False, encoding="utf-8-sig")
    assert fs.cat("s3/data/t") == b"\xef\xbb\xbf0,1\n0,2\n"


def test_it_keeps_headers_and_metadata(fs, bucket, store):
    path = f"{store}/data/log"
    fs.pipe(path, b"1", content_type="text/csv", cache_control="no-store", metadata={"a": "1"})
    before = bucket.get("log").headers
    append(fs, path, b"2")
    assert bucket.get("log").headers == before
    assert len(before) == 3


@pytest.mark.parametrize("old", [None, b"old "])
def test_a_write_that_comes_between_is_kept(fs, bucket, store, old):
    if old:
        bucket.put("log", old)
    with ThreadPoolExecutor() as pool, bucket.hold(op="write", times=1) as gate:
        appending = pool.submit(append, fs, f"{store}/data/log", b"ours")
        gate.wait()
        bucket.put("log", b"the other's ")
    appending.result()
    assert fs.cat(f"{store}/data/log") == b"the other's ours"


def test_racing_writers_lose_nothing_on_a_real_store(start_daemon, minio):
    name = minio.new_bucket()
    flags = (f"--s3-endpoint={minio.endpoint}", f"--allow-write=s3://{name}/")
    systems = [
        fsspec.filesystem("cacheproxy", proxy=start_daemon(*flags, signed=True).url) for _ in "ab"
    ]
    lines = [b"%02d\n" % number for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, systems * 8, [f"s3/{name}/log"] * 16, lines))
    stored = minio.client.get_object(Bucket=name, Key="log")["Body"].read()
    assert sorted(io.BytesIO(stored)) == lines


def test_a_write_that_is_sent_twice_is_not_appended_twice(fs, bucket, monkeypatch):
    bucket.put("log", b"old ")
    monkeypatch.setattr(uploads, "_repeat", lambda request, _=None: request() and request())
    with pytest.raises(ConflictError, match="may have these bytes already"):
        append(fs, "s3/data/log", b"ours")
    assert fs.cat("s3/data/log") == b"old ours"


def test_an_object_of_several_parts_is_extended(fs, bucket, store):
    old = os.urandom(uploads.PART_BYTES + 1)
    bucket.put("big", old)
    append(fs, f"{store}/data/big", b"end")
    assert fs.cat(f"{store}/data/big") == old + b"end"


def test_a_transaction_appends_in_order_at_its_end(fs, bucket):
    with fs.transaction:
        fs.pipe("s3/data/log", b"1")
        append(fs, "s3/data/log", b"2")
        append(fs, "s3/data/log", b"3")
        assert not bucket.get("log")
    assert fs.cat("s3/data/log") == b"123"


def test_a_block_that_raises_or_writes_nothing_leaves_the_version(fs, bucket):
    old = bucket.put("log", b"old")
    append(fs, "s3/data/log", b"")
    with pytest.raises(ZeroDivisionError), fs.open("s3/data/log", "ab") as file:
        file.write(b"half") / 0
    assert bucket.get("log") is old


def test_a_refusal_comes_at_the_open_and_is_logged_in_a_transaction(fs, caplog):
    with pytest.raises(AccessDeniedError, match="--allow-write"):
        fs.open("s3/other/log", "ab")
    with pytest.raises(AccessDeniedError), fs.transaction:
        fs.pipe("s3/other/last.ckpt", b"1")
    assert "a file was not stored" in caplog.text


def test_a_file_that_is_never_closed_is_reported(fs, bucket, caplog):
    old = bucket.put("log", b"old")
    fs.open("s3/data/log", "ab").write(b"1")
    assert "never closed" in caplog.text
    assert bucket.get("log") is old
