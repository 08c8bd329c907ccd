"""Real clients, unchanged, against the daemon in front of MinIO."""

import os
import subprocess

import pytest

from tests.daemon.server.s3 import unchanged_clients
from tests.daemon.server.s3.unchanged_clients import LARGE, SMALL, shard
from tests.daemon.server.s3.wire import texts
from tests.support.programs import require_environment, require_program

ENVIRONMENTS = {
    **dict.fromkeys(("boto3", "s3fs", "smart_open", "pyarrow", "obstore"), "clients"),
    **dict.fromkeys(("s3torchconnector", "webdataset"), "torch"),
}


def run(client: str, real) -> None:
    endpoint_variable = "AWS_ENDPOINT_URL" + ("" if client == "s3torchconnector" else "_S3")
    variables = {
        endpoint_variable: real.proxied.endpoint,
        "AWS_ALLOW_HTTP": "true",
        # The daemon signs with its own.
        "AWS_SECRET_ACCESS_KEY": "not the origin's",
        "CACHEPROXY_URL": real.daemon.url,
    }
    python = require_environment(ENVIRONMENTS[client.removesuffix("_versions")])
    command = [python, unchanged_clients.__file__, client, real.proxied.bucket]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def fetched_bytes(real) -> int:
    return real.daemon.service.counters.origins["s3"].fetched_bytes


@pytest.mark.parametrize("client", [name for name in ENVIRONMENTS if name != "webdataset"])
def test_a_client_lists_reads_writes_and_restores(real, client):
    for key, body in SMALL.items():
        real.direct.put(key, body)
    run(client, real)
    assert real.direct.get("written/large").body == LARGE
    left = texts(real.direct.get(), "Contents", "Key")
    assert [key for key in left if not key.endswith("/")] == [*SMALL, "written/large"]
    # Reading back what it wrote cost the origin nothing. A moved object is fetched: one byte.
    assert 0 <= fetched_bytes(real) - sum(map(len, SMALL.values())) <= 1


def test_version_aware_s3fs_lists_and_reads_versions_within_one_prefix(start_on_minio):
    real = start_on_minio("set", "set", versioned=True)
    real.direct.start_upload("private")
    run("s3fs_versions", real)
    assert texts(real.direct.get(uploads="", prefix="private"), "Upload", "Key") == ["private"]


def test_rclone_syncs_copies_and_cleans_up_within_one_prefix(start_on_minio, tmp_path):
    program, real = require_program("rclone"), start_on_minio("runs/", "runs/", versioned=True)
    remote, local = f"remote:{real.proxied.bucket}/runs/", tmp_path / "local"
    settings = {"TYPE": "s3", "PROVIDER": "Minio", "ENDPOINT": real.proxied.endpoint}
    settings |= {"ACCESS_KEY_ID": "any", "SECRET_ACCESS_KEY": "any"}
    settings |= {"UPLOAD_CUTOFF": "5M", "COPY_CUTOFF": "5M"}
    variables = {f"RCLONE_CONFIG_REMOTE_{name}": value for name, value in settings.items()}

    def rclone(*arguments) -> bytes:
        command = [program, "--config=", "--retries=1", "--low-level-retries=1", *arguments]
        done = subprocess.run(command, env=variables | {"HOME": tmp_path}, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    local.mkdir()
    (local / "one a+b").write_bytes(b"old")
    rclone("copy", local / "one a+b", remote)
    assert real.direct.get("runs/one a+b").body == b"old"
    (local / "one a+b").write_bytes(b"newer")
    (local / "large").write_bytes(LARGE)
    rclone("sync", local, remote)
    rclone("check", "--download", local, remote)
    rclone("moveto", f"{remote}large", f"{remote}moved")
    assert real.direct.get("runs/moved").body == LARGE
    assert rclone("cat", "--s3-versions", "--include=one*", remote) in (b"newerold", b"oldnewer")
    rclone("purge", remote)
    assert texts(real.direct.get(versions=""), "*", "Key") == []


def test_webdataset_reads_plain_urls_and_fetches_each_shard_once(real):
    require_program("curl", "install curl, with which WebDataset reads URLs")
    for number in range(2):
        real.direct.put(f"shards/{number}.tar", shard())
    run("webdataset", real)
    assert fetched_bytes(real) == 2 * len(shard())
