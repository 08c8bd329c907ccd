"""The one daemon at an address: the running one if it is what was asked for, or else a new one."""

import os
from typing import NamedTuple

from cacheproxy._launch.environment import is_applied
from cacheproxy._launch.records import Records, arguments_of
from cacheproxy._launch.requested import RequestedSettings
from cacheproxy._launch.running import Running
from cacheproxy._launch.spawn import START_TIMEOUT_S, spawn_daemon
from cacheproxy._protocol.errors import ConflictError, StartupError


class Found(NamedTuple):
    daemon: Running
    started: bool
    # One line on which daemon this is.
    arrival: str
    warnings: list[str]


def ensure_daemon(requested: RequestedSettings) -> Found:
    records = Records(requested.url or f"any port for {os.getpid()}")
    with records.locked(2 * START_TIMEOUT_S):
        daemon = requested.find_daemon()
        if daemon is None:
            try:
                return _start(requested, records)
            except StartupError:
                # Another user, or a container on the same network, may have won the port.
                if (daemon := requested.find_daemon()) is None:
                    raise
    return _reuse(daemon, requested)


def _start(requested: RequestedSettings, records: Records) -> Found:
    url = spawn_daemon(requested.serve_arguments(), requested.environment, records.log)
    daemon = Running.at(requested.url or url, requested.settings.token)
    arrival = (
        f"started a daemon at {daemon.url} (pid {daemon.pid}, log {records.log}); "
        f"it stays until `{daemon.command('stop')}`"
    )
    return Found(daemon, True, arrival, [])


def _reuse(daemon: Running, requested: RequestedSettings) -> Found:
    its_arguments = arguments_of(daemon.pid) if daemon.is_local else None
    # Somebody chose the settings of a daemon that `serve` runs, and those of the one that this
    # process is already pointed at. One left by an earlier job was chosen for that job alone.
    is_left_over = its_arguments is not None and not is_applied(daemon, os.environ)
    stop = "Stop it" if its_arguments is None else f"Stop it with `{daemon.command('stop')}`"
    if differences := requested.differences(daemon, strict=is_left_over):
        raise ConflictError(
            f"the daemon at {daemon.url} (pid {daemon.pid}) is not the one asked for: "
            f"{'; '.join(map(str, differences))}. {stop}, or start a second with --proxy and "
            "--cache-dir of its own, or take it as it is with the variables of "
            f"`{daemon.command('env')}`"
        )
    new = {*requested.serve_arguments()} - {*(its_arguments or ())}
    names = {argument.partition("=")[0].replace("--no-", "--", 1) for argument in new}
    warnings = []
    if ignored := [flag for flag in requested.unchecked_flags() if flag in names]:
        warnings.append(
            f"the daemon was already running, and keeps its own {', '.join(ignored)}. "
            f"{stop} first, for yours to apply"
        )
    return Found(daemon, False, f"using the daemon at {daemon.url} (pid {daemon.pid})", warnings)
