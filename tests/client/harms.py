"""What can happen to a block's file behind the daemon's back."""

import os
from pathlib import Path

from benchmarks.harness.damage import DAMAGES, damage

HARMS = [*DAMAGES, "grown", "removed", "swapped"]


def do_harm(path: Path, harm: str, another: tuple[bytes, os.stat_result]) -> None:
    """A file that has grown keeps its time of change. One that is swapped gets the other's."""
    times = path.stat()
    if harm in DAMAGES:
        damage(path, harm)
    elif harm == "removed":
        path.unlink()
    else:
        content, times = another if harm == "swapped" else (path.read_bytes() + b"x", times)
        path.write_bytes(content)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
