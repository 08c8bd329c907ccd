"""The demo's run: the same files, read in shuffled epochs in four ways, checked and timed."""

import contextlib
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from cacheproxy import Client
from cacheproxy._demo import plain_http
from cacheproxy._demo.bucket import Behaviour
from cacheproxy._demo.dataset import MAX_DATASET_BYTES, Dataset, scan
from cacheproxy._demo.images import write_jpegs
from cacheproxy._demo.processes import BucketProcess, DaemonProcess, bucket_process, daemon_process
from cacheproxy._protocol.errors import (
    CacheProxyError,
    IntegrityError,
    InvalidRequestError,
    StartupError,
)
from cacheproxy._protocol.urls import shown

TITLES = {
    "direct": "Bucket, one at a time",
    "cold": "cacheproxy, cold",
    "warm": "cacheproxy, warm",
    "local": "Local files",
}

# Direct reading gets about this long: a whole epoch of it would take minutes.
_DIRECT_S = 4.0
# Beyond the bytes themselves: the catalogue, and each file's header and last disk block.
_CACHE_SPARE_BYTES = 128 * 10**6
_CACHE_SPARE_BYTES_EACH = 16 * 1024

_Reader = Callable[[list[str]], Iterable[tuple[str, bytes]]]


class Options(Struct, frozen=True, kw_only=True):
    folder: Path | None
    objects: int
    image_bytes: int
    latency_s: float
    store: str


class Epoch(Struct, kw_only=True):
    # Fewer than the dataset has if this is a sample. Every one was equal to its original.
    objects_read: int
    measured_s: float
    # For the whole dataset: scaled up from a sample, and otherwise as measured.
    epoch_s: float
    bucket_requests: int
    bucket_bytes: int
    # By result, from the daemon's /metrics. All zero if the daemon took no part.
    reads: dict[str, int]


class Report(Struct, kw_only=True):
    simulated: bool = True
    store: str
    latency_s: float
    objects: int
    size_bytes: int
    epochs: dict[str, Epoch]


class Display(Protocol):
    def introduce(self, options: Options, dataset: Dataset) -> None: ...

    def step(self, title: str, total: int | None) -> AbstractContextManager[Callable[[], None]]:
        """Show a step while it runs. Its value is to be called for each of ``total`` parts."""


def run_demo(options: Options, display: Display) -> Report:
    try:
        return _run(options, display)
    except (CacheProxyError, BrokenPipeError):
        raise
    except OSError as error:
        raise StartupError(
            f"the demo cannot go on ({error}): check that the files that it serves stay readable, "
            "and that TMPDIR is writable and has room"
        ) from None


def _run(options: Options, display: Display) -> Report:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cacheproxy-demo-")))
        dataset = scan(options.folder or _generate(scratch, options, display), options.objects)
        _require_room(scratch, dataset.size_bytes)
        display.introduce(options, dataset)
        spare_bytes = _CACHE_SPARE_BYTES + _CACHE_SPARE_BYTES_EACH * len(dataset.paths)
        cache_size = f"--cache-size={(2 * dataset.size_bytes + spare_bytes) // 10**6}MB"
        with display.step("Start the bucket and daemon", None):
            bucket = stack.enter_context(bucket_process(Behaviour(latency_s=options.latency_s)))
            bucket.put_files(dataset.paths)
            # Each epoch here is a job of its own, for exact counts, and a new job would recheck
            # every object. A trainer's epochs share a job, so its later ones recheck nothing.
            immutable = f"--immutable={bucket.url(store=options.store)}"
            daemon = stack.enter_context(
                daemon_process(scratch / "cache", bucket.endpoint, cache_size, immutable)
            )
        originals = {bucket.url(key, options.store): path for key, path in dataset.paths.items()}
        timer = _EpochTimer(originals, bucket, daemon, display)
        sample = max(1, int(_DIRECT_S / max(options.latency_s, 0.001)))

        def through_daemon(urls: list[str]) -> Generator[tuple[str, bytes]]:
            with Client(daemon.url) as client:
                yield from client.stream(urls)

        readers: dict[str, _Reader] = {
            "direct": lambda urls: plain_http.from_bucket(bucket.endpoint, urls),
            "cold": through_daemon,
            "warm": through_daemon,
            "local": lambda urls: ((url, originals[url].read_bytes()) for url in urls),
        }
        return Report(
            store=options.store,
            latency_s=options.latency_s,
            objects=len(originals),
            size_bytes=dataset.size_bytes,
            epochs={
                name: timer.measure(name, reader, sample if name == "direct" else None)
                for name, reader in readers.items()
            },
        )


def _generate(scratch: Path, options: Options, display: Display) -> Path:
    size_bytes = options.objects * options.image_bytes
    if size_bytes > MAX_DATASET_BYTES:
        raise InvalidRequestError(
            f"that is {size_bytes / 1e6:,.0f} MB of images, and the demo takes at most "
            f"{MAX_DATASET_BYTES / 1e6:,.0f} MB: lower --objects or --image-size"
        )
    # Once for the images, and once for the cache.
    _require_room(scratch, 2 * size_bytes)
    folder = scratch / "images"
    written = write_jpegs(folder, options.objects, options.image_bytes)
    with (
        display.step("Generate JPEG files", options.objects) as advance,
        contextlib.closing(written),
    ):
        for _ in written:
            advance()
    return folder


def _require_room(scratch: Path, size_bytes: int) -> None:
    free_bytes = shutil.disk_usage(scratch).free
    if free_bytes < size_bytes + _CACHE_SPARE_BYTES:
        raise StartupError(
            f"the demo needs {(size_bytes + _CACHE_SPARE_BYTES) / 1e6:,.0f} MB in "
            f"{shown(str(scratch.parent))}, which has {free_bytes / 1e6:,.0f} MB free: "
            "lower --objects, or set TMPDIR to a folder with more room"
        )


class _EpochTimer:
    def __init__(
        self,
        originals: dict[str, Path],
        bucket: BucketProcess,
        daemon: DaemonProcess,
        display: Display,
    ) -> None:
        self._originals = originals
        self._bucket = bucket
        self._daemon = daemon
        self._display = display

    def measure(self, name: str, reader: _Reader, sample: int | None) -> Epoch:
        urls = random.Random(name).sample(list(self._originals), len(self._originals))[:sample]
        self._bucket.reset_counts()
        before = self._daemon.metrics().reads()
        with self._display.step(TITLES[name], len(urls)) as advance:
            started = time.perf_counter()
            for url, (_, body) in zip(urls, reader(urls), strict=True):
                check_body(body, self._originals[url])
                advance()
            measured_s = time.perf_counter() - started
        counts = self._bucket.counts()
        return Epoch(
            objects_read=len(urls),
            measured_s=measured_s,
            epoch_s=measured_s * len(self._originals) / len(urls),
            bucket_requests=sum(counts.requests.values()),
            bucket_bytes=counts.sent_bytes,
            reads={
                result: count - before[result]
                for result, count in self._daemon.metrics().reads().items()
            },
        )


def check_body(body: bytes, original: Path) -> None:
    if body != original.read_bytes():
        raise IntegrityError(
            f"what was read differs from {shown(str(original))}: if that file is being changed, "
            "try a folder that is not; otherwise this is a fault in cacheproxy"
        )
