"""cacheproxy, nginx and rclone as caches of the simulated bucket, each on a loopback port."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import NamedTuple

from benchmarks.harness.rig import child_settings
from benchmarks.peers.readers.messages import BUCKET
from cacheproxy._demo.processes import daemon_process, sealed_environment

AMPLE_BYTES = 32 * 10**9
_START_TIMEOUT_S = 30.0


class Site(NamedTuple):
    """Where a contestant runs."""

    endpoint: str
    folder: Path
    cache_bytes: int = AMPLE_BYTES
    tls_pem: Path | None = None

    @property
    def cache_dir(self) -> Path:
        return self.folder / "cache"

    def environment(self) -> dict[str, str]:
        """Dummy credentials, no look-ups or update checks, and none of the user's settings."""
        inherited = sealed_environment(self.endpoint).items()
        theirs = ("RCLONE_", "LIGHTNING_", "LITDATA_", "FSSPEC_", "XDG_")
        return {
            **{name: value for name, value in inherited if not name.startswith(theirs)},
            **child_settings(self.tls_pem),
            "HOME": str(self.folder),
            "AWS_ENDPOINT_URL": self.endpoint,
            "LITDATA_DISABLE_VERSION_CHECK": "1",
            "DO_NOT_TRACK": "1",
        }


class Server(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def cacheproxy(site: Site, *flags: str) -> Iterator[Server]:
    flags = (f"--cache-size={site.cache_bytes}", "--ttl=1d", *flags)
    env = site.environment()
    with daemon_process(site.cache_dir, site.endpoint, *flags, signed=True, env=env) as daemon:
        yield Server(daemon.url, daemon.pid)


def trusting_cacheproxy(site: Site, *flags: str) -> contextlib.AbstractContextManager[Server]:
    """Like the other caches, it does not ask the origin again when a new job starts."""
    return cacheproxy(site, f"--immutable=s3://{BUCKET}/", *flags)


def with_workers(site: Site) -> contextlib.AbstractContextManager[Server]:
    return trusting_cacheproxy(site, "--fill-workers=2")


@contextlib.contextmanager
def nginx(site: Site) -> Iterator[Server]:
    port = _free_port()
    scheme, _, origin = site.endpoint.partition("://")
    verify = f'proxy_ssl_verify on; proxy_ssl_trusted_certificate "{site.tls_pem}";'
    settings = Template(Path(__file__).with_name("nginx.conf").read_text()).safe_substitute(
        # Started by root, its workers would become a user who cannot enter the folder.
        USER="user root;" if os.geteuid() == 0 else "",
        PORT=port,
        SCHEME=scheme,
        ORIGIN=origin,
        CACHE_BYTES=site.cache_bytes,
        VERIFY=verify if site.tls_pem else "",
    )
    (site.folder / "nginx.conf").write_text(settings)
    command = ["nginx", "-p", f"{site.folder}/", "-c", "nginx.conf", "-e", "stderr"]
    with _serving(command, site, port) as server:
        yield server


@contextlib.contextmanager
def rclone(site: Site) -> Iterator[Server]:
    port = _free_port()
    command = [
        *("rclone", "serve", "http", f":s3:{BUCKET}", f"--baseurl=/{BUCKET}"),
        *(f"--addr=127.0.0.1:{port}", "--read-only"),
        *("--config=", "--s3-provider=Other", f"--s3-endpoint={site.endpoint}"),
        *("--s3-access-key-id=simulated", "--s3-secret-access-key=simulated"),
        "--s3-list-version=2",
        *("--vfs-cache-mode=full", f"--cache-dir={site.cache_dir}"),
        *(f"--vfs-cache-max-size={site.cache_bytes}B", "--vfs-cache-max-age=24h"),
        *("--vfs-fast-fingerprint", "--use-server-modtime", "--dir-cache-time=24h"),
        *("--vfs-read-chunk-streams=16", "--vfs-read-chunk-size=4M"),
        # Its pool of kept connections grows with --transfers.
        *("--transfers=32", "--timeout=1s"),
    ]
    if site.cache_bytes < AMPLE_BYTES:
        command.append("--vfs-cache-poll-interval=1s")
    if site.tls_pem:
        command.append(f"--ca-cert={site.tls_pem}")
    with _serving(command, site, port) as server:
        yield server


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _serving(command: list[str], site: Site, port: int) -> Iterator[Server]:
    log = site.folder / "server.log"
    env = site.environment()
    env.pop("AWS_CA_BUNDLE", None)  # rclone refuses to start with it.
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _is_listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start: {log.read_text()[-2000:]}")
            time.sleep(0.02)
        yield Server(f"http://127.0.0.1:{port}", process.pid)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
