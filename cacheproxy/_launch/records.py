"""What this user keeps about the daemons that it starts: locks, logs, and which they are."""

import fcntl
import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cacheproxy._protocol.errors import StartupError


class Records:
    """Those of one address."""

    def __init__(self, url: str) -> None:
        name = hashlib.sha256(os.fsencode(url)).hexdigest()[:12]
        folder = private_folder()
        self.log = folder / f"{name}.log"
        self._lock = folder / f"{name}.lock"

    @contextmanager
    def locked(self, timeout_s: float) -> Iterator[None]:
        """The system frees the lock if its holder dies."""
        deadline = time.monotonic() + timeout_s
        with self._lock.open("ab") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise StartupError(
                            f"another process has been starting the daemon for {timeout_s:g} s: "
                            f"see {self.log}, and whether that process is suspended"
                        ) from None
                    time.sleep(0.02)
            try:
                yield
            finally:
                # Closing would not be enough if another thread had forked meanwhile.
                fcntl.flock(file, fcntl.LOCK_UN)


def note_started(pid: int, arguments: Sequence[str]) -> None:
    """Remember that we started this process, and forget those that have ended."""
    folder = private_folder()
    for note in folder.glob("*.started"):
        if note.name != _note_name(int(note.name.partition("-")[0])):
            note.unlink(missing_ok=True)
    if name := _note_name(pid):
        (folder / name).write_bytes(b"\0".join(map(os.fsencode, arguments)))


def arguments_of(pid: int) -> list[str] | None:
    """The flags of a living daemon that this user's ``run`` or ``start`` began. Else None."""
    name = _note_name(pid)
    with suppress(FileNotFoundError):
        if name is not None:
            return os.fsdecode((private_folder() / name).read_bytes()).split("\0")
    return None


def _note_name(pid: int) -> str | None:
    """With the time of its birth, since pids are used again. None once it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    # In a container whose first process reaps nobody, it stays as a zombie.
    return None if state == b"Z" else f"{pid}-{int(fields[18])}.started"


def private_folder() -> Path:
    """Not in the home folder, which the machines of a cluster often share."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    is_usable = os.path.isabs(runtime) and os.access(runtime, os.W_OK | os.X_OK)
    try:
        folder = Path(runtime if is_usable else tempfile.gettempdir(), f"cacheproxy-{os.geteuid()}")
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise StartupError(
            f"there is nowhere to keep the daemon's log ({error.strerror}): "
            "set XDG_RUNTIME_DIR to a folder that this user can write to"
        ) from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise StartupError(
            f"{folder} is not this user's private folder: remove it, or set XDG_RUNTIME_DIR"
        )
    return folder
