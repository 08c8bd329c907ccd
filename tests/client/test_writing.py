import gc
import io
import os
import pickle
import random
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cacheproxy import (
    AccessDeniedError,
    Client,
    InvalidRequestError,
    OriginUnavailableError,
    PreconditionFailedError,
)
from cacheproxy._client import uploads

PART = 5 * 2**20
NOISE = random.Random(0).randbytes(2 * PART + 1)


@pytest.fixture(autouse=True)
def small_parts_and_no_pauses(monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", PART)
    monkeypatch.setattr(uploads, "_PAUSES_S", (0, 0))


@pytest.fixture
def url(bucket, store):
    return bucket.url("w/a", store)


def stored(bucket):
    return bucket.get("w/a").content.read()


@pytest.mark.parametrize("size", [0, PART, PART + 1, 2 * PART])
def test_a_file_is_stored_on_close_and_restored_from_the_disk(bucket, writer, url, size):
    with writer.open(url, "wb", content_type="a/b", metadata={"step": "7"}) as file:
        for start in range(0, size, 3_000_000):
            file.write(NOISE[start : min(size, start + 3_000_000)])
        file.flush()
        assert (file.tell(), bucket.get("w/a")) == (size, None)
    assert stored(bucket) == writer.read(url) == NOISE[:size]
    assert (file.info.size, file.info.etag) == (size, writer.stat(url).etag)
    assert bucket.get("w/a").headers["content-type"] == "a/b"
    assert bucket.get("w/a").user_metadata == {"step": "7"}
    assert bucket.sent_bytes() == 0
    assert writer.list(url[:-1]) == [url]


def test_parts_go_side_by_side(bucket, writer, url):
    with ThreadPoolExecutor() as threads:
        # On S3 the first write only starts the upload.
        with bucket.hold(op="write", nth=2 if url.startswith("s3") else 1) as gate:
            writing = threads.submit(writer.write, url, NOISE)
            gate.wait(3)
        writing.result()
    assert stored(bucket) == NOISE


@pytest.mark.parametrize(("mode", "data"), [("wb", b"new"), ("wb", NOISE), ("w", "new")], ids=len)
def test_a_block_that_raises_stores_nothing(bucket, writer, writable, url, mode, data):
    def save():
        with writer.open(url, mode) as file:
            file.write(data)
            raise KeyboardInterrupt

    bucket.put("w/a", b"old")
    with pytest.raises(KeyboardInterrupt):
        save()
    assert writable.service.cache.space.used_bytes == 0
    assert (stored(bucket), writer.list(url[:-1])) == (b"old", [url])
    assert any(call.method == "DELETE" for call in bucket.log) == (data is NOISE)


@pytest.mark.parametrize(("mode", "data"), [("wb", b"new"), ("w", "new")])
def test_a_file_that_is_never_closed_stores_nothing_and_says_so(bucket, writer, caplog, mode, data):
    writer.open(bucket.url("w/a"), mode).write(data)
    gc.collect()
    assert bucket.get("w/a") is None
    assert "never closed" in caplog.text


def test_a_failure_that_is_ignored_still_stores_nothing(bucket, writer):
    file = writer.open(bucket.url("w/a"), "wb")
    bucket.inject(403, op="write", times=1)
    with pytest.raises(AccessDeniedError, match="s3:PutObject"):
        file.write(NOISE)
    with pytest.raises(AccessDeniedError):
        file.close()
    assert (file.closed, bucket.get("w/a")) == (True, None)


@pytest.mark.parametrize("nth", [1, 2, 3, 4])
def test_each_step_of_an_upload_is_tried_again(bucket, writer, url, nth):
    if url.startswith("gs:"):
        nth = min(nth, 3)  # Its upload starts with no request.
    fault = bucket.inject("reset" if nth % 2 else 503, op="write", nth=nth, times=1)
    writer.write(url, NOISE[: PART + 1])
    assert (fault.fired, stored(bucket)) == (1, NOISE[: PART + 1])


def test_an_origin_that_stays_down_is_reported(bucket, writer, url):
    bucket.inject(500, op="write")
    with pytest.raises(OriginUnavailableError):
        writer.write(url, b"new")


def test_a_file_outlasts_a_restart_of_the_daemon(bucket, writer, writable, url):
    with writer.open(url, "wb") as file:
        file.write(NOISE[: PART + 1])
        writable.restart()
        file.write(NOISE[PART + 1 :])
    assert stored(bucket) == writer.read(url) == NOISE


def test_open_names_the_flag_before_anything_is_written(bucket, client):
    for call in (lambda url: client.open(url, "wb"), client.check_write, client.delete):
        with pytest.raises(AccessDeniedError, match="--allow-write"):
            call(bucket.url("w/a"))


@pytest.mark.parametrize("size", [10, PART + 1])
def test_conditions_hold(bucket, writer, url, size):
    first = writer.write(url, NOISE[:size], overwrite=False)
    with pytest.raises(PreconditionFailedError):
        writer.write(url, bytes(size), overwrite=False)
    writer.write(url, NOISE[-size:], if_match=first.etag)
    with pytest.raises(PreconditionFailedError):
        writer.write(url, bytes(size), if_match=first.etag)
    assert (stored(bucket), writer.list(url[:-1])) == (NOISE[-size:], [url])


@pytest.mark.parametrize(
    "options",
    [{"metadata": {"a b": "c"}}, {"metadata": {"a": "b\r\nc: d"}}, {"metadata": {"a": 1}}],
)
def test_metadata_that_is_no_header_is_refused(bucket, writer, options):
    with pytest.raises(InvalidRequestError, match="cannot"):
        writer.open(bucket.url("w/a"), "wb", **options)


def test_odd_keys_stay_distinct(bucket, writer, store):
    keys = [f"w/{it}" for it in ("a b", "a+b", "d/#x", "q?x", "t%20f", "a//b", "é\n", "p/", "p")]
    for key in keys:
        writer.write(bucket.url(key, store), key.encode())
    assert [bucket.get(key).content.read().decode() for key in keys] == keys
    for key in keys:
        writer.delete(bucket.url(key, store))
    assert list(writer.scan(bucket.url("w/", store))) == []


def test_common_libraries_write_to_a_file(bucket, writer):
    url, array = bucket.url("w/a"), np.arange(12).reshape(3, 4)
    for data in (array, array.T, array[:0]):
        assert writer.write(url, data).size == data.nbytes
        assert stored(bucket) == data.tobytes()
    with writer.open(url, "wb") as file:
        np.save(file, array)
    assert np.array_equal(np.load(io.BytesIO(stored(bucket))), array)
    with writer.open(url, "wb") as file:
        pickle.dump(array, file, protocol=5)
    assert np.array_equal(pickle.loads(stored(bucket)), array)
    with writer.open(url, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x", b"zipped")
    assert zipfile.ZipFile(io.BytesIO(stored(bucket))).read("x") == b"zipped"
    with writer.open(url, "wb") as file, tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("x"))
    with tarfile.open(fileobj=io.BytesIO(stored(bucket))) as archive:
        assert archive.getnames() == ["x"]
    with writer.open(url, "w") as file:
        print("é", file=file)
    assert stored(bucket) == "é\n".encode()


def test_a_fork_leaves_the_upload_alone_and_a_save_at_exit_works(bucket, writable):
    script = """if True:
        import atexit, os, sys, cacheproxy
        client, size = cacheproxy.Client(), 17 * 2**20
        with client.open("s3://data/w/a", "wb") as file:
            file.write(bytes(size))
            if not os.fork():
                sys.exit()
            os.wait()
        atexit.register(client.write, "s3://data/w/b", bytes(size))
    """
    environment = {**os.environ, "CACHEPROXY_URL": writable.url}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert stored(bucket) == bucket.get("w/b").content.read() == bytes(17 * 2**20)


def test_checksums_are_the_origins(bucket, writer):
    writer.write(bucket.url("w/a", "gs"), b"123456789")
    assert writer.checksums(bucket.url("w/a", "gs"))["crc32c"] == "4waSgw=="


@pytest.mark.parametrize("name", ["minio", "fake_gcs"])
def test_real_servers_take_the_writes(request, start_daemon, name):
    server = request.getfixturevalue(name)
    folder = f"{server.store}://{server.new_bucket()}/"
    endpoint = f"--{'s3' if name == 'minio' else 'gcs'}-endpoint={server.endpoint}"
    daemon = start_daemon(endpoint, f"--allow-write={folder}", signed=name == "minio")
    with Client(daemon.url) as client:
        for body in (b"", b"small", NOISE):
            url = f"{folder}a+b c/{len(body)}"
            client.write(url, body, overwrite=False)
            fetched = daemon.service.counters.origins[server.store].fetched_bytes
            assert client.read(url) == body
            assert daemon.service.counters.origins[server.store].fetched_bytes == fetched
            client.evict(url)
            assert client.read(url) == body
            client.delete(url)
        assert client.list(folder) == []


def test_a_copy_is_of_the_origins_version_and_never_of_a_stale_one(writer, writable, bucket, put):
    source, old = put("source", 10)
    writer.read(source)
    writable.settle()
    _, new = put("source", 10)
    assert writer.read(source) == old
    writer.copy(source, bucket.url("w/copy"))
    assert writer.read(bucket.url("w/copy"), fresh=True) == new
