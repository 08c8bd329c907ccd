"""``cacheproxy.start()``."""

import logging
import os
import threading
from collections.abc import Iterable

from cacheproxy._client.client import Client
from cacheproxy._launch.environment import Redirection, apply, redirect_clients
from cacheproxy._launch.libraries import needing_libraries
from cacheproxy._launch.startup.sitecustomize import redirect_s3torchconnector

log = logging.getLogger("cacheproxy")

Value = str | int | float | bool | os.PathLike[str] | Iterable[str] | None

# Each call reads the environment that the one before has changed.
_one_at_a_time = threading.Lock()
os.register_at_fork(after_in_child=lambda: globals().update(_one_at_a_time=threading.Lock()))


def start(url: str | None = None, *, set_environment: bool = True, **settings: Value) -> Client:
    """Use the running daemon or start one, and return a client of it.

    Any number of processes may call this at once: one starts the daemon, which outlives them all.

    Args:
        url: Where the daemon is, or is to listen. By default ``$CACHEPROXY_URL``, then
            ``http://127.0.0.1:8470``.
        set_environment: Put the variables of ``cacheproxy env`` in ``os.environ``, so that S3 and
            GCS clients that are made from now on, and child processes, use the daemon.
        settings: The flags of ``cacheproxy serve``, such as ``cache_size="100GB"`` or
            ``allow_write=["s3://bucket/checkpoints/"]``. With ``peers="auto"``, call it on every
            node: in a torchrun worker, a Ray task or a Slurm job.

    Raises:
        ConflictError: The running daemon has another origin, identity or access rules.
        StartupError: No daemon could be started.
    """
    with needing_libraries("cacheproxy.start()", "use Client()"):
        from cacheproxy._launch.ensure import ensure_daemon
        from cacheproxy._launch.members import ALONE, announce, awaits_members
        from cacheproxy._launch.requested import RequestedSettings, flags_from_keywords

    with _one_at_a_time:
        requested = RequestedSettings(url, flags_from_keywords(settings), os.environ)
        found = ensure_daemon(requested)
        redirection = (
            redirect_clients(found.daemon, os.environ) if set_environment else Redirection()
        )
        apply(redirection.variables, os.environ)
        if "PYTHONPATH" in redirection.variables:
            # That variable reaches only the processes that start from now on.
            redirect_s3torchconnector()
    if awaits_members(found.daemon) and not announce(found.daemon):
        log.warning("cacheproxy: %s", ALONE)
    if found.started:
        log.info("%s", found.arrival)
    for warning in (*found.warnings, *redirection.warnings):
        log.warning("cacheproxy: %s", warning)
    if not found.daemon.writable:
        log.warning(
            "cacheproxy: read-only: writes to buckets will be refused. To save checkpoints, start "
            'the daemon with allow_write=["s3://bucket/folder/"]'
        )
    return found.daemon.client()
