import io
import os
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

from cacheproxy import Client, InvalidRequestError, NotFoundError, ObjectChangedError
from cacheproxy._demo.bucket import Synthetic

MIB = 2**20


@pytest.mark.parametrize("size", [0, 1000, 256 * 1024, 256 * 1024 + 1, 5 * MIB])
def test_a_file_acts_as_a_local_one(client, put, size):
    url, body = put("a", size)
    rng, local = random.Random(size), io.BytesIO(body)
    with client.open(url) as remote:
        for _ in range(200):
            length = rng.choice([0, 1, 100, 40_000, 300_000])
            method, *arguments = rng.choice(
                [
                    *[("read", length)] * 4,
                    ("readline",),
                    ("seek", rng.randint(0, size + 10)),
                    ("seek", -rng.randint(0, min(size, 400_000)), os.SEEK_END),
                    ("seek", length, os.SEEK_CUR),
                    ("read", -1 if rng.random() < 0.2 else 7),
                ]
            )
            assert getattr(remote, method)(*arguments) == getattr(local, method)(*arguments)
            assert remote.tell() == local.tell()
        with pytest.raises(OSError, match="before the start"):
            remote.seek(-size - 1, os.SEEK_END)
    with pytest.raises(ValueError, match="closed"):
        remote.read()


def test_a_small_file_costs_one_request(relayed, relay, put):
    url, body = put("a", 110_000)
    with relayed.open(url) as file:
        assert file.read(16) + file.read() == body
    assert len(relay.requests) == 1


@pytest.mark.parametrize("size", [0, 1000, 3 * MIB])
@pytest.mark.parametrize("checksum", ["crc32c", None])
def test_a_cold_small_file_costs_the_origin_one_request(client, bucket, store, size, checksum):
    body = random.Random(size).randbytes(size)
    bucket.put("a", body, checksum=checksum)
    with client.open(bucket.url("a", store)) as file:
        assert file.read() == body
    assert bucket.count() == 1


@pytest.mark.parametrize("server", ["minio", "fake_gcs"])
def test_so_it_does_on_a_real_server(request, start_daemon, server):
    origin = request.getfixturevalue(server)
    name, flag = origin.new_bucket(), "s3" if origin.store == "s3" else "gcs"
    origin.put(name, "a", b"body")
    daemon = start_daemon(f"--{flag}-endpoint={origin.endpoint}", signed=origin.store == "s3")
    with Client(daemon.url) as client, client.open(f"{origin.store}://{name}/a") as file:
        assert file.read() == b"body"
    assert daemon.metrics().total("cacheproxy_origin_requests_total") == 1
    # That one answer has brought the checksum.
    assert daemon.service.cache.get(file.info.url).info.checksums


def test_a_cold_file_is_held_against_the_origins_checksum(client, bucket, store):
    bucket.put("a", bytes(1000))
    corruption = bucket.inject("corrupt", op="get", times=1)
    with client.open(bucket.url("a", store)) as file:
        assert (file.read(), corruption.fired) == (bytes(1000), 1)


def test_opening_a_huge_object_does_not_download_it(client, daemon, bucket, store):
    bucket.put("huge", Synthetic(1024 * MIB, 1), checksum=None)
    with client.open(bucket.url("huge", store)) as file:
        file.read(16)
    daemon.settle()
    # One block, and what the sockets held when the daemon hung up.
    assert (bucket.count(), bucket.counts().sent_bytes < 32 * MIB) == (1, True)
    assert client.evict(bucket.url("huge", store)) == (1, 4 * MIB)


def test_after_one_large_object_its_neighbours_cost_only_their_first_block(client, daemon, bucket):
    for name in "ab":
        bucket.put(f"shards/{name}", Synthetic(64 * MIB, 1), checksum=None)
    client.open(bucket.url("shards/a")).close()
    client.open(bucket.url("shards/b")).close()
    assert [call.headers.get("Range") for call in bucket.log] == [None, f"bytes=0-{4 * MIB - 1}"]


def test_small_sequential_reads_share_requests(relayed, relay, put):
    url, body = put("a", 12 * MIB)
    with relayed.open(url) as file:
        assert b"".join(iter(lambda: file.read(4096), b"")) == body
    assert relay.count("GET") <= 6
    assert relay.count("POST /v1/locate") <= 12
    assert relay.answered_bytes < 1.01 * len(body)


def test_tiny_random_reads_move_few_bytes(relayed, relay, put):
    url, body = put("a", 12 * MIB)
    with relayed.open(url) as file:
        file.read(2 * MIB)
        relay.answered_bytes = 0
        for position in random.Random(0).sample(range(len(body)), 50):
            file.seek(position)
            assert file.read(8) == body[position : position + 8]
    assert relay.answered_bytes < 50 * 40_000


@pytest.mark.parametrize("new_size", [MIB, 10, None])
def test_a_file_raises_rather_than_mix_versions(client, bucket, put, new_size):
    url, old = put("a", MIB)
    with client.open(url) as file:
        assert file.read(10) == old[:10]
        if new_size is None:
            bucket.delete("a")
        else:
            put("a", new_size)
        client.evict(url)
        file.seek(MIB // 2)
        for length in (10, -1):
            with pytest.raises(ObjectChangedError, match="open it again"):
                file.read(length)


@pytest.mark.parametrize("saved", ["é,1\nb,2\n", "\ufeffé,1\r\nb,2\r\n"])
def test_text_reads_the_same_however_it_was_saved(client, bucket, saved):
    bucket.put("a", saved.encode())
    bucket.put("wide", "é".encode("utf-16"))
    with client.open(bucket.url("a"), "r") as file:
        assert list(file) == ["é,1\n", "b,2\n"]
    with client.open(bucket.url("wide"), "rt", encoding="utf-16") as file:
        assert file.read() == "é"


def test_open_fails_at_once(client, bucket):
    with pytest.raises(NotFoundError):
        client.open(bucket.url("absent"))
    with pytest.raises(InvalidRequestError, match="use 'rb', 'r', 'wb'"):
        client.open(bucket.url("a"), "r+b")
    with pytest.raises(InvalidRequestError, match="for text"):
        client.open(bucket.url("a"), encoding="utf-8")


def test_zipfile_and_numpy_read_from_a_file(client, bucket):
    array, saved, archive = np.arange(100_000), io.BytesIO(), io.BytesIO()
    np.save(saved, array)
    np.savez(archive, x=array)
    bucket.put("a.npy", saved.getvalue())
    bucket.put("a.npz", archive.getvalue())
    with client.open(bucket.url("a.npy")) as file:
        assert np.array_equal(np.load(file), array)
    with client.open(bucket.url("a.npz")) as file:
        assert zipfile.ZipFile(file).read("x.npy") == saved.getvalue()


@pytest.mark.parametrize(
    ("key", "suffixes"),
    [("d/a.tar.gz", [".tar", ".gz"]), ("v1.0/plain", []), ("a." + "x" * 300, []), ("a.$(b)", [])],
)
def test_local_path_is_a_copy_that_keeps_a_plain_suffix(client, put, tmp_path, key, suffixes):
    url, body = put(key, 2 * MIB + 1)
    with client.local_path(url, folder=tmp_path) as name:
        path = Path(name)
        assert (path.parent, path.suffixes, path.read_bytes()) == (tmp_path, suffixes, body)
    assert not path.exists()


def test_local_path_leaves_nothing_after_a_failure(client, bucket, put, tmp_path):
    folder = tmp_path / "copies"
    folder.mkdir()
    with pytest.raises(NotFoundError), client.local_path(bucket.url("absent"), folder=folder):
        pytest.fail("there is nothing to copy")
    with pytest.raises(KeyError), client.local_path(put("a", 0)[0], folder=folder):
        raise KeyError
    assert list(folder.iterdir()) == []
