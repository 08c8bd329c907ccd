"""Real jobs of two nodes, whose daemons find each other by `auto`."""

import json
import os
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from cacheproxy._launch.running import Running
from tests.cluster.nodes import free_urls
from tests.deploy import DEPLOY
from tests.faults.readers import put_many
from tests.support.programs import ROOT, require_environment
from tests.support.sites import Site

PROGRAMS = Path(__file__).with_name("programs")
ON_LOOPBACK = {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    # torch's store would ask the name server what its loopback address is called.
    "RES_OPTIONS": "attempts:0",
}


def free_port() -> str:
    return free_urls(1)[0].rpartition(":")[2]


@pytest.fixture
def second_site(tmp_path, bucket):
    (tmp_path / "second").mkdir()
    site = Site(tmp_path / "second", bucket.endpoint)
    yield site
    for daemon in site.daemons():
        with suppress(psutil.NoSuchProcess):
            daemon.kill()


def assert_trained_on_one_cache(outputs, bodies, bucket, daemon_urls):
    seen = [tuple(pair) for line in outputs for pair in json.loads(line)]
    assert sorted(seen) == sorted(3 * list(enumerate(map(zlib.crc32, bodies.values()))))
    clusters = [Running.at(url).status["cluster"] for url in daemon_urls]
    assert [it["name"] for it in clusters] == daemon_urls
    assert [[peer["url"] for peer in it["peers"]] for it in clusters] == [
        [url] for url in reversed(daemon_urls)
    ]
    assert all(it["fetched_bytes"] for it in clusters)
    # Alone, each node would fetch seven eighths. On a busy machine a peer may be passed over.
    if not any(it["requests"]["failed"] for it in clusters):
        assert bucket.count("get") <= 1.25 * len(bodies)


def test_two_torchrun_nodes_find_each_other(bucket, site, second_site):
    python, bodies, port = require_environment("torch"), put_many(bucket, 48), free_port()
    nodes = [
        each.popen(
            *(python, "-m", "cacheproxy", "run", "--peers=auto", "--"),
            *(python, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
            *(PROGRAMS / "train.py", *bodies),
            env=ON_LOOPBACK,
        )
        for rank, each in enumerate((site, second_site))
    ]
    try:
        printed = [node.communicate(timeout=150) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], printed
    assert all("from peers" in errors for _, errors in printed)
    outputs = [output.splitlines()[-1] for output, _ in printed]
    assert_trained_on_one_cache(outputs, bodies, bucket, [site.url, second_site.url])


def test_two_ray_nodes_find_each_other(bucket, site):
    python, bodies, port = require_environment("torch"), put_many(bucket, 48), free_port()
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        # With no cluster config, Ray asks the clouds' metadata services where it runs.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = {
            **ON_LOOPBACK,
            "HOME": scratch,
            "RAY_TMPDIR": scratch,
            # On Linux too, this keeps the nodes on loopback.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        ran = site.execute(
            python, PROGRAMS / "on_ray.py", site.folder, port, *bodies, env=variables
        )
    assert ran.returncode == 0, ran.stderr[-5000:]
    daemon_urls = [f"http://127.0.0.{node}:{port}" for node in (1, 2)]
    assert_trained_on_one_cache(ran.stdout.splitlines()[-2:], bodies, bucket, daemon_urls)


def test_auto_says_so_when_it_finds_no_engine(site):
    ran = site.cacheproxy("run", "--peers=auto", "--", "true")
    assert (ran.returncode, "found no other node" in ran.stderr) == (0, True), ran.stderr
    ran = site.execute(sys.executable, "-c", "import cacheproxy; cacheproxy.start(peers='auto')")
    assert (ran.returncode, "found no other node" in ran.stderr) == (0, True), ran.stderr


def test_the_slurm_script_gives_a_daemon_the_jobs_nodes(site, start_daemon, tmp_path):
    """Slurm and torchrun are stand-ins here. The script and the daemon are real."""
    stand_ins = {
        "srun": 'exec "$@"',
        "scontrol": "echo 127.0.0.1; echo 127.0.0.2",
        "torchrun": 'echo "$@"',
        "cacheproxy": f'exec {sys.executable} -m cacheproxy "$@"',
    }
    (folder := tmp_path / "bin").mkdir()
    for name, text in stand_ins.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    variables = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path)}
    variables |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    other = start_daemon(f"--listen=127.0.0.2:{site.url.rpartition(':')[2]}").url
    # The second job finds the first one's daemon.
    for hosts, peers in (("127.0.0.[1-2]", [other]), ("127.0.0.1", [])):
        variables["SLURM_JOB_NODELIST"] = hosts
        ran = site.execute("bash", DEPLOY / "slurm" / "train.sbatch", "train.py", env=variables)
        assert "--rdzv-endpoint 127.0.0.1:29400 train.py" in ran.stdout, ran.stderr
        token = tmp_path / ".cacheproxy-token"
        assert token.stat().st_mode & 0o777 == 0o600
        cluster = Running.at(site.url, token.read_text().strip()).status["cluster"]
        assert [peer["url"] for peer in cluster["peers"]] == peers
