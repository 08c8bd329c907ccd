"""Cuts a forked child off from all that it shares with the trainer, and from the outside.

The child runs the user's sampler, and perhaps their dataset. This keeps ordinary code from having
an effect. It is no defence against code that means to have one.
"""

import ctypes
import faulthandler
import fcntl
import gc
import mmap
import os
import resource
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_PR_SET_DUMPABLE = 4
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_REFUSED_EVENTS = frozenset(
    [f"socket.{name}" for name in ("bind", "connect", "getaddrinfo", "sendmsg", "sendto")]
    + [f"os.{name}" for name in ("exec", "fork", "kill", "killpg", "posix_spawn", "system")]
    + [f"os.{name}" for name in ("link", "mkdir", "remove", "rename", "rmdir", "symlink")]
    + [f"os.{name}" for name in ("chmod", "chown", "truncate", "utime")]
    + ["subprocess.Popen"]
)

_libc = ctypes.CDLL(None, use_errno=True)

# Set in the child.
isolated = threading.Event()


def isolate(kept_descriptor: int, trainer: int) -> None:
    # The trainer's garbage has finalizers, which delete its temporary files.
    gc.freeze()
    # The threads of torch's pool did not come along.
    torch.set_num_threads(1)
    _detach_descriptors(kept_descriptor)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    sys.dont_write_bytecode = True
    _protect_shared_memory()
    # This also stops C code, which no audit hook sees.
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    threading.Thread(target=_exit_with, args=(trainer,), daemon=True).start()
    sys.addaudithook(_refuse_effects)
    isolated.set()


def _detach_descriptors(kept: int) -> None:
    """A file's offset is shared with the trainer, and so is a socket."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {kept, null}:
        try:
            mode = os.fstat(descriptor).st_mode
        except OSError:
            continue  # That of the listing itself.
        is_readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        substitute = null
        if is_readable and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            with suppress(OSError):
                substitute = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(substitute, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(substitute, descriptor)
        if substitute != null:
            os.close(substitute)


def _protect_shared_memory() -> None:
    """A write there would reach the trainer. Now it ends the child, with no dump."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _ = line.split(maxsplit=2)
        if permissions[1:2] + permissions[3:] == b"ws":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ):
                raise OSError(ctypes.get_errno(), "cannot protect shared memory")
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The limit does not hold where dumps are piped to a program.
    _libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))


def _exit_with(trainer: int) -> None:
    """A trainer that is killed cannot end its child."""
    pause = threading.Event()
    while os.getppid() == trainer:
        pause.wait(1)
    os._exit(0)


def _refuse_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _REFUSED_EVENTS or (
        event == "open" and arguments[2] & _WRITE_FLAGS and arguments[0] != os.devnull
    ):
        raise PermissionError(f"{event} is refused while cacheproxy looks ahead")
