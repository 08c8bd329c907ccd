"""Who takes part, and each one's processes: a reader, and a server if it has one."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from benchmarks.peers import servers
from benchmarks.peers.costs import Cpu, Family, process_cpu_s
from benchmarks.peers.readers.messages import (
    WIDE_THREADS,
    Dataset,
    Delivered,
    Failed,
    Pass,
    Setup,
    Start,
)
from benchmarks.peers.servers import Server, Site

_ROOT = Path(__file__).parents[2]
_ANSWER_TIMEOUT_S = 120.0


class Contestant(NamedTuple):
    name: str
    label: str
    # A module of ``readers``.
    reader: str
    cache: Literal["none", "capped", "uncapped", "files"]
    server: Callable[[Site], AbstractContextManager[Server]] | None = None
    threads: int = 32
    direct: bool = False
    reads_ranges: bool = True
    program: str | None = None

    @property
    def is_ours(self) -> bool:
        return self.reader == "client"

    @property
    def is_peer(self) -> bool:
        """Local files and the bare loop are limits, which nobody could use in its place."""
        return self.reader not in ("client", "files", "bare")


LOCAL = Contestant("local", "local files", "files", "files")
DIRECT = Contestant(
    "cacheproxy", "cacheproxy", "client", "capped", servers.trusting_cacheproxy, direct=True
)
HTTP = DIRECT._replace(name="cacheproxy-http", label="cacheproxy, HTTP alone", direct=False)
RECHECKING = DIRECT._replace(
    name="cacheproxy-rechecking", label="cacheproxy, rechecking", server=servers.cacheproxy
)
WORKERS = DIRECT._replace(
    name="cacheproxy-workers", label="cacheproxy, 2 fill workers", server=servers.with_workers
)
BARE = Contestant("bare", "bare loop", "bare", "none", threads=512)
NGINX = Contestant("nginx", "nginx", "proxy", "capped", servers.nginx, program="nginx")
# A proxy fetches only what it is asked for, so when it is cold its reader's threads set its pace.
WIDE_NGINX = NGINX._replace(name="nginx-256", label="nginx, 256 threads", threads=WIDE_THREADS)
CONNECTOR = Contestant(
    "s3torchconnector", "s3torchconnector", "connector", "none", threads=WIDE_THREADS
)
CONTESTANTS = (
    LOCAL,
    BARE,
    DIRECT,
    WORKERS,
    HTTP,
    RECHECKING,
    NGINX,
    WIDE_NGINX,
    Contestant("rclone", "rclone", "proxy", "capped", servers.rclone, program="rclone"),
    Contestant("boto3", "boto3", "boto", "none"),
    Contestant("s3fs", "s3fs simplecache", "simplecache", "uncapped"),
    CONNECTOR,
    Contestant("litdata", "LitData", "raw_dataset", "uncapped", reads_ranges=False),
)


class ReaderFailedError(Exception):
    """A contestant gave an error, wrong bytes or no answer."""


class Entrant:
    """A contestant that is running."""

    def __init__(self, contestant: Contestant, site: Site, server: Server | None) -> None:
        self.contestant = contestant
        self.site = site
        self._server = server
        self._log = site.folder / "reader.log"
        ours, theirs = socket.socketpair()
        with theirs, self._log.open("w") as log:
            self._reader = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.readers", contestant.reader],
                cwd=_ROOT,
                env=site.environment(),
                stdin=theirs,
                stdout=log,
                stderr=log,
            )
        self._connection = Connection(ours.detach())
        address = site.endpoint if server is None else server.url
        self._connection.send(Setup(address, site.cache_dir, contestant.threads, contestant.direct))
        self._readers = Family([self._reader.pid])
        self._servers = Family([server.pid] if server else [])
        self.family = Family([self._reader.pid, *([server.pid] if server else [])])

    def cpu(self, bucket_s: float) -> Cpu:
        main_s = process_cpu_s(self._server.pid) if self._server else 0.0
        return Cpu(self._readers.cpu_s(), self._servers.cpu_s(), main_s, bucket_s)

    def tell(self, order: Dataset | Pass) -> None:
        self._send(order)
        self._answer()

    def start(self) -> None:
        self._send(Start())

    def is_reading_at(self, moment: float) -> bool:
        """Wait until that moment of ``time.perf_counter``, or the end of the pass."""
        return not self._connection.poll(max(0.0, moment - time.perf_counter()))

    def finish(self) -> Delivered:
        return self._answer()

    def _send(self, order: Dataset | Pass | Start) -> None:
        # The wait for its answer says why it has ended.
        with contextlib.suppress(OSError):
            self._connection.send(order)

    def _answer(self) -> Delivered | None:
        try:
            if not self._connection.poll(_ANSWER_TIMEOUT_S):
                raise ReaderFailedError(f"no answer in {_ANSWER_TIMEOUT_S:g} s")
            answer = self._connection.recv()
        except (OSError, EOFError):
            log = self._log.read_text().strip()[-200:]
            raise ReaderFailedError(f"the reader has ended: {log}") from None
        if isinstance(answer, Failed):
            raise ReaderFailedError(answer.reason)
        return answer

    def stop(self) -> None:
        self._connection.close()
        reader = psutil.Process(self._reader.pid)
        for process in [*reader.children(recursive=True), reader]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._reader.wait()


@contextlib.contextmanager
def entered(contestant: Contestant, site: Site) -> Iterator[Entrant]:
    site.cache_dir.mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, site.folder)
        server = contestant.server and stack.enter_context(contestant.server(site))
        entrant = Entrant(contestant, site, server)
        stack.callback(entrant.stop)
        yield entrant
