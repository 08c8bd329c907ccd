"""An open connection for each job, whose closing tells the daemon that this process has ended.

Unlike a process id, that works across containers and hosts. A job that is not held is still
served, and the daemon then goes by its silence. Shared paths are held in the same way.
"""

import atexit
import os
import ssl
from contextlib import suppress

from cacheproxy._client.connections import Connection
from cacheproxy._client.transport import Transport

# Each takes a descriptor, and a job whose handle is dropped keeps its own until it expires.
_MOST_HOLDS = 32

# By the job's path. There is no lock that a fork could inherit: a dict's methods are atomic.
_holds: dict[str, Connection] = {}


def hold(transport: Transport, job_path: str, *, beyond_limit: bool = False) -> None:
    for path, connection in _holds.copy().items():
        if _has_ended(connection):
            release(path)
    is_wanted = job_path not in _holds and (beyond_limit or len(_holds) < _MOST_HOLDS)
    if is_wanted and (opened := transport.post_and_stay(job_path)) is not None:
        _holds[job_path] = opened


def release(job_path: str) -> None:
    if (connection := _holds.pop(job_path, None)) is not None:
        connection.close()


def _has_ended(connection: Connection) -> bool:
    """The daemon sends nothing more until the job is over."""
    with suppress(OSError):
        try:
            if (sock := connection.sock) is not None:
                sock.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            return False
    return True


def _release_all() -> None:
    for path in _holds.copy():
        release(path)


atexit.register(_release_all)
# A worker's copies would keep the jobs of a dead trainer. Closing them leaves the parent's open.
os.register_at_fork(after_in_child=_release_all)
