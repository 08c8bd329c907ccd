"""Running a training script in the torch environment, on loopback alone."""

import os
import socket
import subprocess

from tests.support.programs import ROOT, require_environment


def run_script(daemon_url: str, *arguments, ranks: int | None = None, **variables) -> str:
    """Its output. It must succeed, and be prefetched."""
    command = [require_environment("torch")]
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    env = {
        **os.environ,
        "CACHEPROXY_URL": daemon_url,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        # torch's store would ask the name server what its loopback address is called.
        "RES_OPTIONS": "attempts:0",
        **variables,
    }
    command += map(str, arguments)
    ran = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-5000:]
    assert "NoManifestWarning" not in ran.stderr
    return ran.stdout
