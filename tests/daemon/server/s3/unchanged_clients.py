"""Ordinary use of each S3 client. Run as ``unchanged_clients.py CLIENT BUCKET``.

Only variables point a client at the daemon. Most read ``given/``, which the test has put there,
and leave LARGE at ``written/large``.
"""

import io
import os
import random
import sys
import tarfile

LARGE = random.Random(1).randbytes(11 * 2**20)
SMALL = {f"given/{name}": name.encode() * 100 for name in ("a b", "c+d", "é")}


def shard() -> bytes:
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number in range(50):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(str(number))
            archive.addfile(member, io.BytesIO(str(number).encode()))
    return file.getvalue()


def use_boto3(bucket):
    import boto3

    s3 = boto3.client("s3")
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix="given/", MaxKeys=2)
    keys = [entry["Key"] for page in pages for entry in page["Contents"]]
    assert {key: s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys} == SMALL
    s3.upload_fileobj(io.BytesIO(LARGE), bucket, "written/large", {"Metadata": {"step": "7"}})
    assert s3.head_object(Bucket=bucket, Key="written/large")["Metadata"] == {"step": "7"}
    s3.download_fileobj(bucket, "written/large", file := io.BytesIO())
    assert file.getvalue() == LARGE
    s3.copy({"Bucket": bucket, "Key": "written/large"}, bucket, "copy")
    s3.put_object(Bucket=bucket, Key="small", Body=b"small")
    assert s3.get_object(Bucket=bucket, Key="small")["Body"].read() == b"small"
    s3.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": "copy"}, {"Key": "small"}]})


def use_s3fs(bucket):
    import s3fs

    fs = s3fs.S3FileSystem()
    assert fs.cat(fs.ls(f"{bucket}/given")) == {f"{bucket}/{k}": v for k, v in SMALL.items()}
    fs.makedirs(f"{bucket}/written", exist_ok=True)
    with fs.open(f"{bucket}/written/large", "wb", block_size=5 * 2**20) as file:
        file.write(LARGE)
    with fs.open(f"{bucket}/written/large") as file:
        file.seek(7_000_000)
        assert file.read() == LARGE[7_000_000:]
    fs.pipe(f"{bucket}/scratch/a", b"a")
    fs.mv(f"{bucket}/scratch/a", f"{bucket}/scratch/b")
    assert fs.cat(f"{bucket}/scratch/b") == b"a"
    fs.rm(f"{bucket}/scratch", recursive=True)


def use_s3fs_versions(bucket):
    import s3fs

    fs, path = s3fs.S3FileSystem(version_aware=True), f"{bucket}/set/a b"
    assert fs.is_bucket_versioned(bucket)
    fs.pipe_file(path, b"old", Tagging="split=train")
    [old] = fs.ls(f"{bucket}/set", detail=True)
    assert fs.get_tags(path) == {"split": "train"}
    fs.pipe_file(path, b"newer")
    assert [version["Size"] for version in fs.object_version_info(path)] == [5, 3]
    assert len(fs.ls(f"{bucket}/set", versions=True, refresh=True)) == 2
    with fs.open(path) as new, fs.open(path, version_id=old["VersionId"]) as file:
        assert (new.read(), file.read()) == (b"newer", b"old")
    fs.rm(path)
    assert not fs.exists(path)
    with fs.open(path, version_id=old["VersionId"]) as file:
        assert file.read() == b"old"
    fs.call_s3("create_multipart_upload", Bucket=bucket, Key="set/crashed")
    assert [upload["Key"] for upload in fs.list_multipart_uploads(bucket)] == ["set/crashed"]
    fs.clear_multipart_uploads(bucket)
    assert fs.list_multipart_uploads(bucket) == []


def use_smart_open(bucket):
    import smart_open

    for key, body in SMALL.items():
        with smart_open.open(f"s3://{bucket}/{key}", "rb") as file:
            assert file.read() == body
    for body in (b"", b"abc", LARGE):
        with smart_open.open(f"s3://{bucket}/written/large", "wb") as file:
            file.write(body)
        with smart_open.open(f"s3://{bucket}/written/large", "rb") as file:
            assert file.read() == body


def use_pyarrow(bucket):
    import pyarrow.dataset
    import pyarrow.fs

    fs = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL_S3"])
    listed = fs.get_file_info(pyarrow.fs.FileSelector(f"{bucket}/given"))
    assert [fs.open_input_file(info.path).read() for info in listed] == list(SMALL.values())
    with fs.open_output_stream(f"{bucket}/written/large") as file:
        file.write(LARGE)
    assert fs.open_input_file(f"{bucket}/written/large").read() == LARGE
    table = pyarrow.table({"n": range(3000), "label": [n % 3 for n in range(3000)]})
    options = {"format": "parquet", "filesystem": fs}
    pyarrow.dataset.write_dataset(
        table, f"{bucket}/table", partitioning=["label"], partitioning_flavor="hive", **options
    )
    read = pyarrow.dataset.dataset(f"{bucket}/table", partitioning="hive", **options).to_table()
    assert read.sort_by("n").to_pydict() == table.to_pydict()
    fs.delete_dir(f"{bucket}/table")


def use_obstore(bucket):
    import obstore.store

    store = obstore.store.S3Store(bucket)
    keys = [entry["path"] for entry in store.list("given").collect()]
    assert {key: bytes(store.get(key).bytes()) for key in keys} == SMALL
    store.put("written/large", LARGE)
    assert bytes(store.get_range("written/large", start=5, end=6_000_000)) == LARGE[5:6_000_000]
    store.put("a", b"a", mode="create")
    try:
        store.put("a", b"again", mode="create")
    except obstore.exceptions.AlreadyExistsError:
        store.rename("a", "b")
    assert bytes(store.get("b").bytes()) == b"a"
    store.delete(["b"])


def use_s3torchconnector(bucket):
    from s3torchconnector import S3Checkpoint, S3MapDataset

    dataset = S3MapDataset.from_prefix(f"s3://{bucket}/given/", region="us-east-1")
    assert {
        item.key: item.read() for item in map(dataset.__getitem__, range(len(dataset)))
    } == SMALL
    checkpoint = S3Checkpoint(region="us-east-1")
    with checkpoint.writer(f"s3://{bucket}/written/large") as file:
        file.write(LARGE)
    with checkpoint.reader(f"s3://{bucket}/written/large") as file:
        assert file.read() == LARGE


def use_webdataset(bucket):
    import webdataset

    urls = f"{os.environ['CACHEPROXY_URL']}/s3/{bucket}/shards/{{0..1}}.tar"
    dataset = webdataset.WebDataset(urls, shardshuffle=False).decode()
    for _ in range(2):
        assert [int(sample["txt"]) for sample in dataset] == [*range(50)] * 2


if __name__ == "__main__":
    globals()[f"use_{sys.argv[1]}"](sys.argv[2])
