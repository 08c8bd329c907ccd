"""The daemon as a process: its limits, its log, its signals and what it prints."""

import asyncio
import logging
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import uvloop

from cacheproxy._daemon.app import drain, serving
from cacheproxy._daemon.config.table import Settings
from cacheproxy._daemon.heap import calm_the_collector, keep_heap_trimmed
from cacheproxy._daemon.logs import log_to_stderr
from cacheproxy._daemon.notify import Supervisor
from cacheproxy._daemon.reload import Reloader
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import printable

log = logging.getLogger(__name__)

# More than the budgets can use. Some systems report a hard limit that they would not grant.
_ENOUGH_DESCRIPTORS = 131_072
_THREAD_PATIENCE_S = 2.0
_DISK_THREADS = tuple(f"cacheproxy-{job}_" for job in ("write", "read", "hint", "catalogue"))
_SERVES = {"http": "listening", "s3": "s3 protocol", "gcs": "gcs protocol", "metrics": "metrics"}


def run_daemon(settings: Settings, read_again: Callable[[], Settings]) -> None:
    """Serve until SIGTERM or SIGINT. A second one skips the drain, but not the save."""
    log_to_stderr(settings.log_level, settings.log_format, settings.token)
    _raise_descriptor_limit()
    try:
        uvloop.run(_serve(settings, read_again))
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _leave_hung_threads()


def _leave_hung_threads() -> None:
    """Python would wait for ever for a thread that a disk holds."""
    give_up_at = time.monotonic() + _THREAD_PATIENCE_S
    for thread in threading.enumerate():
        if thread.name.startswith(_DISK_THREADS):
            thread.join(max(0, give_up_at - time.monotonic()))
            if thread.is_alive():
                log.warning("stopping without %s, which waits for a disk", thread.name)
                logging.shutdown()
                os._exit(0)


async def _serve(settings: Settings, read_again: Callable[[], Settings]) -> None:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    # The command line has held it back until now.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    supervisor = Supervisor(os.environ)
    tasks = Tasks()
    tasks.spawn(supervisor.feed_watchdog())
    tasks.spawn(keep_heap_trimmed())
    async with serving(settings) as context:
        calm_the_collector()
        _announce(context, settings)
        supervisor.ready(f"listening on {context.addresses['http']}")
        reloader = Reloader(context, settings, read_again)
        reloading = tasks.spawn(_reload_on(hangup, reloader, supervisor))
        log.info("stopping on %s", (await signals.get()).name)
        reloading.cancel()
        supervisor.stopping()
        async with asyncio.TaskGroup() as group:
            draining = group.create_task(drain(context, reloader.settings.drain_s))
            impatience = group.create_task(signals.get())
            await asyncio.wait([draining, impatience], return_when=asyncio.FIRST_COMPLETED)
            draining.cancel()
            impatience.cancel()
    await tasks.close()


async def _reload_on(hangup: asyncio.Event, reloader: Reloader, supervisor: Supervisor) -> None:
    """A signal during the start or a reload leads to one more, since the file may be newer."""
    while await hangup.wait():
        hangup.clear()
        supervisor.reloading()
        supervisor.ready(printable(await reloader.reload()))


def _announce(context: Context, settings: Settings) -> None:
    usage = context.service.usage()
    places = " and ".join(f"{disk.directory} on {disk.device}" for disk in usage.disks)
    lines = [
        *(f"{_SERVES[name]} on {url}" for name, url in context.addresses.items()),
        f"caching in {places}, up to {show_size(usage.capacity_bytes)}",
    ]
    if settings.log_format == "json":
        for line in lines:
            log.info("%s", line)
    else:
        print("\n".join(lines), file=sys.stderr, flush=True)
    if settings.beyond_loopback() and settings.tls_cert is None:
        log.warning("the token and the objects cross the network unencrypted: give --tls-cert")


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    goal = _ENOUGH_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_DESCRIPTORS)
    if soft < goal:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (goal, hard))
