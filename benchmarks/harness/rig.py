"""A simulated bucket, a cache folder, daemons on the two, and a stopwatch over them all."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import cacheproxy
from benchmarks.harness.certificate import write_loopback_pem
from benchmarks.harness.workload import Workload
from cacheproxy._demo import plain_http
from cacheproxy._demo.bucket import Behaviour, Counts
from cacheproxy._demo.processes import (
    BucketProcess,
    DaemonProcess,
    bucket_process,
    daemon_process,
    sealed_environment,
)


def like_s3(latency_s: float = 0.1, connection_bytes_per_s: float | None = None) -> Behaviour:
    """It checks signatures, and closes connections as S3 is reported to."""
    return Behaviour(
        latency_s=latency_s,
        connection_bytes_per_s=connection_bytes_per_s,
        secret_key=sealed_environment("")["AWS_SECRET_ACCESS_KEY"],
        requests_per_connection=100,
        idle_timeout_s=5,
    )


def child_settings(tls_pem: Path | None) -> dict[str, str]:
    """For a process that trusts the bucket, and runs the same cacheproxy as this one does."""
    code = [str(Path(cacheproxy.__file__).parents[1]), os.getenv("PYTHONPATH")]
    trust = ("SSL_CERT_FILE", "AWS_CA_BUNDLE") if tls_pem else ()
    return {"PYTHONPATH": os.pathsep.join(filter(None, code)), **dict.fromkeys(trust, str(tls_pem))}


class Measured(NamedTuple):
    """What one piece of work cost."""

    elapsed_s: float
    daemon_cpu_s: float
    # Near ``elapsed_s``, it means that the simulated bucket was itself the limit.
    bucket_cpu_s: float
    origin: Counts
    # By result.
    reads: dict[str, int]


class Rig:
    def __init__(
        self, bucket: BucketProcess, store: str, scratch: Path, tls_pem: Path | None = None
    ) -> None:
        self.tls_pem = tls_pem
        self.bucket = bucket
        self.store = store
        self.scratch = scratch
        self.cache_dir = scratch / "cache"

    def workload(self, count: int, size_bytes: int, prefix: str = "train/") -> Workload:
        return Workload(self.bucket, self.store, count, size_bytes, prefix)

    def daemon(
        self, *flags: str, env: Mapping[str, str] | None = None
    ) -> AbstractContextManager[DaemonProcess]:
        """A daemon on the rig's cache folder, so a second one is a restart.

        It signs its requests to S3, since real use pays for that.
        """
        env = {**child_settings(self.tls_pem), **(env or {})}
        return daemon_process(
            self.cache_dir, self.bucket.endpoint, *flags, signed=self.store == "s3", env=env
        )

    def measure(self, daemon: DaemonProcess, work: Callable[[], object]) -> Measured:
        self.bucket.reset_counts()
        reads = daemon.metrics().reads()
        daemon_cpu_s, bucket_cpu_s = daemon.cpu_s(), self.bucket.cpu_s()
        started = time.perf_counter()
        work()
        return Measured(
            elapsed_s=time.perf_counter() - started,
            daemon_cpu_s=daemon.cpu_s() - daemon_cpu_s,
            bucket_cpu_s=self.bucket.cpu_s() - bucket_cpu_s,
            origin=self.bucket.counts(),
            reads={result: n - reads[result] for result, n in daemon.metrics().reads().items()},
        )

    def direct_s_each(self, workload: Workload, sample: int = 30) -> float:
        """The time for an object when the bucket is read one at a time, from a sample."""
        urls = workload.shuffled(0)[:sample]
        started = time.perf_counter()
        workload.check_all(urls, plain_http.from_bucket(self.bucket.endpoint, urls))
        return (time.perf_counter() - started) / len(urls)


@contextlib.contextmanager
def simulated_rig(
    store: str, behaviour: Behaviour | None = None, *, seed: int = 0, tls_pem: Path | None = None
) -> Iterator[Rig]:
    """An empty bucket and an empty cache. Set TMPDIR to choose the cache's disk."""
    with (
        tempfile.TemporaryDirectory(prefix="cacheproxy-benchmark-") as scratch,
        bucket_process(behaviour, seed=seed, tls_pem=tls_pem) as bucket,
    ):
        yield Rig(bucket, store, Path(scratch), tls_pem)


@contextlib.contextmanager
def realistic_rig(behaviour: Behaviour | None = None) -> Iterator[Rig]:
    """A rig whose bucket speaks TLS, and by default is ``like_s3``."""
    with tempfile.TemporaryDirectory(prefix="cacheproxy-certificate-") as folder:
        tls_pem = write_loopback_pem(Path(folder, "bucket.pem"))
        with simulated_rig("s3", behaviour or like_s3(), tls_pem=tls_pem) as rig:
            yield rig
