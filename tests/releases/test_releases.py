"""Each folder here is a release, named for its commit. What worked with it works today."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cacheproxy import Client
from cacheproxy._demo.processes import daemon_process
from tests.cluster.nodes import cluster_of, flags_of, free_urls
from tests.support.daemons import eventually
from tests.support.programs import ROOT, require_environment

HERE = Path(__file__).parent
# Oldest first.
RELEASES = ["c85d2d2", "29419cc"]
SIZES = {"empty": 0, "small": 1000, "medium": 300_000, "large": 9 * 2**20, "é +%?": 10}

OLD_CLIENT = """
import sys, cacheproxy
assert cacheproxy.__file__.startswith(sys.argv[1])
client = cacheproxy.Client(sys.argv[2])
urls = client.list("s3://data/set/*")
assert client.prefetch(urls).wait().complete
for _ in range(2):
    bodies = client.read_many(urls * 2)[: len(urls)]
    assert list(client.stream(urls)) == list(zip(urls, bodies))
    for url, body in zip(urls, bodies):
        assert client.read(url) == client.open(url).read() == body
        assert (client.read(url, 5, 9), client.stat(url).size) == (body[5:9], len(body))
client.write("s3://data/out/all", b"".join(bodies))
assert client.evict("s3://data/set/").objects == len(urls)
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory) -> Path:
    """A folder with its package."""
    folder = tmp_path_factory.mktemp(request.param)
    command = ["git", "archive", request.param, "cacheproxy"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the commit {request.param}: run git fetch --unshallow")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def bodies(bucket) -> dict[str, bytes]:
    bodies = {f"set/{name}": os.urandom(size) for name, size in sorted(SIZES.items())}
    for key, body in bodies.items():
        bucket.put(key, body)
    return bodies


@pytest.mark.parametrize("part", ["core", "fsspec", "torch", "tensorflow"])
def test_no_released_name_argument_flag_route_or_metric_is_gone(part):
    python = require_environment(part) if part in ("torch", "tensorflow") else sys.executable
    ran = subprocess.run([python, "-P", HERE / "surface.py", part], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert {path.parent.name for path in HERE.glob(f"*/{part}.txt")} == set(RELEASES)
    today, released = set(ran.stdout.splitlines()), set()
    for name in RELEASES:
        changes = set((HERE / name / f"{part}.txt").read_text().splitlines())
        released = {it for it in released | changes if it[0] != "-" and f"-{it}" not in changes}
        assert [fact for fact in released - today if " requires " not in fact] == []
        newly_required = [fact for fact in today - released if " requires " in fact]
        assert [fact for fact in newly_required if fact.split()[0] in released] == []


def test_a_released_client_works_with_today_s_daemon(release, bucket, bodies, start_daemon):
    daemon = start_daemon("--allow-write=s3://data/out/")
    command = [sys.executable, "-P", "-c", OLD_CLIENT, release, daemon.url]
    env = {**os.environ, "PYTHONPATH": str(release)}
    ran = subprocess.run(command, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert bucket.get("out/all").content.read() == b"".join(bodies.values())


def test_a_released_daemon_s_folder_opens_with_no_byte_fetched_again(
    release, bucket, bodies, tmp_path
):
    urls = [f"{store}://data/{key}" for store in ("s3", "gs") for key in bodies]
    expected = 2 * list(bodies.values())
    place = tmp_path / "cache", bucket.endpoint, "--immutable=s3://data/", "--immutable=gs://data/"
    with daemon_process(*place, env={"PYTHONPATH": str(release)}) as daemon:
        assert Client(daemon.url).prefetch(urls).wait().complete
    bucket.reset_counts()
    with daemon_process(*place) as daemon:
        assert Client(daemon.url).read_many(urls) == expected
    assert bucket.count() == 0


def test_a_released_daemon_among_the_peers_fails_no_read(
    release, bucket, bodies, start_daemon, tmp_path
):
    [own] = free_urls(1)
    with daemon_process(tmp_path / "old", bucket.endpoint, env={"PYTHONPATH": str(release)}) as old:
        daemon = start_daemon(*flags_of(own, [own, old.url]))
        assert Client(daemon.url).read_many(map(bucket.url, bodies)) == list(bodies.values())
        assert "earlier release" in eventually(lambda: cluster_of(daemon)["peers"][0]["cause"])
