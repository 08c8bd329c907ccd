"""Real clients, pointed at the daemon by their variables alone, in front of fake-gcs-server."""

import gzip
import os
import subprocess

import pytest

from tests.daemon.server.gcs import client_programs
from tests.daemon.server.gcs.api import Api
from tests.daemon.server.gcs.client_programs import LARGE, SEED
from tests.support.programs import require_environment


@pytest.mark.parametrize(
    "client", ["google_cloud_storage", "gcsfs", "pyarrow", "obstore", "smart_open"]
)
def test_an_unchanged_client_reads_and_writes_through_the_cache(start_on_fake, fake_gcs, client):
    python, api = require_environment("clients"), start_on_fake()
    fake_gcs.put(api.bucket, "seed/plain", SEED)
    fake_gcs.put(api.bucket, "seed/zipped", gzip.compress(SEED), content_encoding="gzip")
    settings = {
        "STORAGE_EMULATOR_HOST": api.root,
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": api.root,
        "GOOGLE_BASE_URL": api.root,
        "GOOGLE_SKIP_SIGNATURE": "true",
        # obstore signs its writes whatever the above says.
        "GOOGLE_BEARER_TOKEN": "unused",
        "GOOGLE_ALLOW_HTTP": "true",
    }
    run = subprocess.run(
        [python, "-P", client_programs.__file__, client, api.bucket],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    assert Api(fake_gcs.endpoint, api.bucket).get("out/large").body == LARGE
    # What the client wrote, it read back from the cache.
    counters = api.daemon.service.counters
    assert counters.read_bytes["hit"] >= len(LARGE)
    assert len(SEED) <= counters.origins["gs"].fetched_bytes < 3 * len(SEED)
