"""Runs an iterator in a forked copy of the process, so that the original stays as it is.

No other copy will do: ``deepcopy`` shares closures, class attributes and global generators with
the original, and cannot copy a running generator.
"""

import fcntl
import os
import random
import select
import signal
import weakref
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

from cacheproxy.torch._isolation import isolate
from cacheproxy.torch._order import Part

# A whole part fits, so the trainer does not wait while one is being written.
_PIPE_BYTES = 2**20


class Forked:
    """A source whose child is killed when it is closed or dropped."""

    def __init__(self, parts: Iterator[Part]) -> None:
        self._reader, writer = Pipe(duplex=False)
        with suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        trainer, random_state = os.getpid(), random.getstate()
        # The child keeps them blocked, so it never runs a handler that saves a checkpoint.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            child = os.fork()
            if child == 0:
                random.setstate(random_state)  # Python reseeds it in a child.
                _send(parts, writer, trainer)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            writer.close()
        self._end_child = weakref.finalize(self, _end, child, trainer)
        self._poll = select.poll()
        self._poll.register(self._reader, select.POLLIN)

    def take(self, wait_s: float) -> Part | None:
        if not self._poll.poll(wait_s * 1000):
            return None
        try:
            part: Part = self._reader.recv()
        except (EOFError, OSError):
            failure = "the copy of the process died, as it does if it writes to shared memory"
            return Part(is_last=True, failure=failure)
        return part

    def close(self) -> None:
        self._end_child()
        self._reader.close()


def _send(parts: Iterator[Part], writer: Connection, trainer: int) -> NoReturn:
    try:
        isolate(writer.fileno(), trainer)
        for part in parts:
            writer.send(part)
    except BaseException as error:
        writer.send(Part(is_last=True, failure=f"the copy of the process raised {error!r}"))
    finally:
        os._exit(0)


def _end(child: int, trainer: int) -> None:
    # A loader's worker inherits this finalizer, but not the child.
    if os.getpid() != trainer:
        return
    with suppress(ChildProcessError, ProcessLookupError):
        # If something else has reaped the child, its id may be another process's by now.
        if os.waitpid(child, os.WNOHANG) == (0, 0):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
