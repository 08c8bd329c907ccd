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
    python = require_environment(ENVIRONMENTS[client])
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


def test_webdataset_reads_plain_urls_and_fetches_each_shard_once(real):
    require_program("curl", "install curl, with which WebDataset reads URLs")
    for number in range(2):
        real.direct.put(f"shards/{number}.tar", shard())
    run("webdataset", real)
    assert fetched_bytes(real) == 2 * len(shard())
