"""An address of the test's own, and an end to the daemons that are started there."""

import os
import re
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

CACHEPROXY = [sys.executable, "-m", "cacheproxy"]


class Site:
    """A user's shell, whose variables name a free port, a cache folder and the simulated bucket."""

    def __init__(self, folder, endpoint):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.url = f"http://127.0.0.1:{free.getsockname()[1]}"
        self.folder = folder
        self.env = {
            **os.environ,
            "XDG_RUNTIME_DIR": str(folder),
            "CACHEPROXY_URL": self.url,
            "CACHEPROXY_CACHE_DIR": str(folder / "cache"),
            "CACHEPROXY_CACHE_SIZE": "100MB",
            "AWS_ENDPOINT_URL_S3": endpoint,
            "STORAGE_EMULATOR_HOST": endpoint,
        }

    def popen(self, *command, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=self._env(env), text=True, **pipes, **options)

    def execute(self, *command, env=None, **options):
        return subprocess.run(
            command, env=self._env(env), capture_output=True, text=True, **options
        )

    def cacheproxy(self, *arguments, **options):
        return self.execute(*CACHEPROXY, *arguments, **options)

    def daemons(self):
        """The living daemons of this site, known by its own folder in their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_daemon = re.search(r"-m cacheproxy serve\b", " ".join(process.cmdline()))
                if is_daemon and process.environ().get("XDG_RUNTIME_DIR") == str(self.folder):
                    found.append(process)
        return found

    def _env(self, changes):
        return {k: v for k, v in {**self.env, **(changes or {})}.items() if v is not None}


@pytest.fixture
def site(tmp_path, bucket):
    site = Site(tmp_path, bucket.endpoint)
    yield site
    for daemon in site.daemons():
        with suppress(psutil.NoSuchProcess):
            daemon.kill()


@pytest.fixture
def served(site, start_daemon):
    """``served(*flags)``: a daemon that somebody else runs, which the site's shell names."""

    def serve(*flags, **options):
        daemon = start_daemon(
            "--s3-listen=127.0.0.1:0", "--gcs-listen=127.0.0.1:0", *flags, **options
        )
        site.env["CACHEPROXY_URL"] = daemon.url
        return daemon

    return serve
