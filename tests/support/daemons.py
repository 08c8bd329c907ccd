"""The real daemon in front of the simulated bucket: on a thread, or as a child process."""

import argparse
import asyncio
import http.client
import inspect
import json
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from msgspec.structs import force_setattr

HOST = "127.0.0.1"
PATIENCE_S = 60


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def error(self) -> dict[str, Any]:
        return self.json()["error"]


def exchange(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    body: Any = None,
    headers: Mapping[str, str] | None = None,
) -> Answer:
    """One request. A dict is sent as JSON."""
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    connection.request(method, path, body, dict(headers or {}))
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


def eventually(condition: Callable[[], Any]) -> Any:
    """Poll a condition that no event announces."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def settings_from(*flags: str, environment: Mapping[str, str] | None = None):
    from cacheproxy._daemon.config.sources import add_flags, load_settings

    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_flags(parser)
    return load_settings(parser.parse_args(flags), environment or {})


class Daemon:
    """A daemon with an event loop and a thread of its own, for sync and async tests alike.

    ``service`` and ``context`` belong to that thread: change them through ``call``.
    """

    def __init__(self, cache_dir: Path, flags: list[str], clock: Callable[[], float] | None):
        self.cache_dir = cache_dir
        self.port = 0
        self._flags = flags
        self._clock = clock
        self._thread: threading.Thread | None = None

    def start(self, *flags: str) -> None:
        """Start on the same folder, and after a stop on the same port. ``flags`` add up."""
        self._flags += flags
        settings = settings_from(
            f"--cache-dir={self.cache_dir}", f"--listen={HOST}:{self.port}", *self._flags
        )
        started: Future[None] = Future()
        self._ended: Future[None] = Future()
        thread = threading.Thread(target=self._run, args=(settings, started), daemon=True)
        thread.start()
        started.result(PATIENCE_S)
        self._thread = thread
        self.service = self.context.service
        self.url = self.context.addresses["http"]
        self.port = int(self.url.rpartition(":")[2])

    def stop(self) -> None:
        """Cut off the clients and save. It fails if the daemon leaves a task behind."""
        if self._thread is not None:
            thread, self._thread = self._thread, None
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._ended.result(PATIENCE_S)
            thread.join()

    def restart(self, *flags: str) -> None:
        self.stop()
        self.start(*flags)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function, sync or async, on the daemon's loop."""

        async def run() -> Any:
            result = function(*arguments)
            return await result if inspect.iscoroutine(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(PATIENCE_S)

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_S))

    def socket(self) -> socket.socket:
        return socket.create_connection((HOST, self.port), timeout=PATIENCE_S)

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Answer:
        with self.connect() as connection:
            return exchange(connection, method, path, body, headers)

    def get(self, path: str, headers: Mapping[str, str] | None = None) -> Answer:
        return self.request("GET", path, None, headers)

    def status(self) -> Any:
        return self.get("/v1/status").json()

    def metrics(self):
        """One scrape, with ``total(name, **labels)`` and ``reads()``."""
        from cacheproxy._demo.processes import Metrics

        return Metrics(self.get("/metrics").body.decode())

    def keep_house(self) -> None:
        """One tick's upkeep, now."""
        self.call(self.service._tend_jobs)
        self.call(self.service._storage.keep_house)

    def settle(self) -> None:
        """Wait until no answer and no fill is under way, so what was read is on the disk."""
        eventually(
            lambda: self.call(
                lambda: not (self.context.connections.busy or self.service.usage().fills)
            )
        )

    @contextmanager
    def impatient(self, setting: str = "read_deadline_s", seconds: float = 0.2) -> Iterator[None]:
        """Shorten a timeout around requests that are to fail. A busy machine would fail others."""
        settings = self.service.settings
        usual = getattr(settings, setting)
        force_setattr(settings, setting, seconds)
        try:
            yield
        finally:
            force_setattr(settings, setting, usual)

    def _run(self, settings, started: Future[None]) -> None:
        import uvloop

        try:
            uvloop.run(self._serve(settings, started))
        except BaseException as error:
            (self._ended if started.done() else started).set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self, settings, started: Future[None]) -> None:
        from cacheproxy._daemon.app import serving

        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        async with serving(settings, clock=self._clock) as self.context:
            started.set_result(None)
            await self._stopping.wait()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            _, left = await asyncio.wait(others, timeout=1)
            assert not left, f"the daemon left tasks behind: {left}"
        assert not audit(self.context.service)


def audit(service) -> list[str]:
    """What is amiss, for a service that has nothing to do."""
    cache, space, usage = service.cache, service.cache.space, service.usage()
    blocks = [cache.table.block(slot) for slot, it in enumerate(cache.table.file_ids) if it]
    files = [*blocks, *(file for volume in cache.volume for file in volume.undeleted)]
    places = cache.eviction.places(1)
    charged_bytes = sum(
        cache.volume[file.disk].space.charge(file.url, file.length) for file in files
    )
    surplus = {
        "checks and fills": usage.fills,
        "bytes of memory": usage.fill_memory_bytes,
        "reserved bytes": space.reserved_bytes,
        "open files": sum(volume.open_counts.total() for volume in cache.volume),
        "bytes reserved on a disk": sum(volume.space.reserved_bytes for volume in cache.volume),
        "waiting readers": service.counters.blocked.waiting,
        "miscounted blocks": cache.blocks - len(blocks),
        "unranked blocks": sum(places[block.slot] < 0 for block in blocks),
        "blocks that cannot be found": sum(it not in cache.blocks_of(it.url) for it in blocks),
    }
    if not usage.loading and usage.disk_healthy:
        surplus["files outside the index"] = space.files - len(files)
        surplus["bytes outside the index"] = space.used_bytes - charged_bytes
    return [f"{count} {what}" for what, count in surplus.items() if count]


class _Faults(logging.Handler):
    """Collects what was logged with a traceback, or by a loop about a lost exception."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.seen: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info or record.name == "asyncio":
            self.seen.append(self.format(record))


@pytest.fixture
def start_daemon(bucket, tmp_path, request, monkeypatch) -> Iterator[Callable[..., Daemon]]:
    """``start_daemon(*flags, cache_dir=, clock=, signed=)``. A logged traceback fails the test."""
    if "faults" not in request.path.parts:
        # Many tests count requests, and a busy machine would add hedges to them.
        for name in ("_SHORTEST_HEDGE_DELAY_S", "_UNINFORMED_HEDGE_DELAY_S"):
            monkeypatch.setattr(f"cacheproxy._daemon.policy.timing.{name}", 3.0)
    faults = _Faults()
    daemons: list[Daemon] = []

    def start(*flags: str, cache_dir=None, clock=None, signed=False) -> Daemon:
        usual = [
            *("--s3-listen=off", "--gcs-listen=off", "--cache-size=1GB", "--min-free=0"),
            *(f"--s3-endpoint={bucket.endpoint}", f"--gcs-endpoint={bucket.endpoint}"),
            "--no-anonymous" if signed else "--anonymous",
        ]
        daemon = Daemon(cache_dir or tmp_path / f"cache-{len(daemons)}", [*usual, *flags], clock)
        daemons.append(daemon)
        stack.callback(daemon.stop)
        daemon.start()
        return daemon

    with ExitStack() as stack:
        logging.getLogger().addHandler(faults)
        stack.callback(logging.getLogger().removeHandler, faults)
        yield start
    assert not faults.seen, "\n".join(faults.seen)


@pytest.fixture
def no_retries(monkeypatch) -> None:
    """A daemon on a thread gives up where it would pause, so no deadline needs to be short."""
    monkeypatch.setattr("cacheproxy._daemon.origin.client.backoff_s", lambda *_: math.inf)


@pytest.fixture
def daemon(start_daemon) -> Daemon:
    return start_daemon()


@pytest.fixture
def spawn_daemon(bucket, tmp_path) -> Iterator[Callable[..., Any]]:
    """``spawn_daemon(*flags, cache_dir=, signed=, env=)`` runs ``cacheproxy serve``."""
    from cacheproxy._demo.processes import daemon_process

    with ExitStack() as stack:

        def spawn(*flags: str, cache_dir=None, **options):
            folder = cache_dir or tmp_path / "cache"
            return stack.enter_context(daemon_process(folder, bucket.endpoint, *flags, **options))

        yield spawn


@pytest.fixture(params=["s3", "gs"])
def store(request) -> str:
    return request.param
