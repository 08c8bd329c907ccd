"""How many blocks of a large object to fetch ahead of its reader."""

from cacheproxy._daemon.blocks import block_count
from cacheproxy._protocol.blockfile import BLOCK_BYTES

_FIRST_BLOCKS_AHEAD = 3
_SEQUENTIAL_AFTER_BYTES = 2**20
_MOST_RUNS = 1024


class Runs:
    """Finds sequential readers among separate range requests, several to an object too."""

    def __init__(self) -> None:
        # Apart, so that a flood of random reads pushes out no long run.
        self._short: dict[tuple[str, int], int] = {}
        self._long: dict[tuple[str, int], int] = {}

    def note(self, url: str, start: int, end: int) -> int:
        """Note a read, and give the bytes that were read in sequence just before it."""
        earlier_bytes = self._long.pop((url, start), 0) or self._short.pop((url, start), 0)
        run_bytes = earlier_bytes + end - start
        runs = self._long if run_bytes >= _SEQUENTIAL_AFTER_BYTES else self._short
        runs[url, end] = run_bytes
        if len(runs) > _MOST_RUNS:
            del runs[next(iter(runs))]
        return earlier_bytes


def blocks_ahead(
    position: int, read: range, size: int, earlier_bytes: int, room_bytes: int
) -> range:
    """The blocks to have under way while a read of these bytes is at ``position``."""
    index = position // BLOCK_BYTES
    run_blocks = (earlier_bytes + position - read.start) // BLOCK_BYTES
    most = room_bytes // BLOCK_BYTES
    stop = min(block_count(read.stop), index + 1 + min(most, _FIRST_BLOCKS_AHEAD + 3 * run_blocks))
    if earlier_bytes >= _SEQUENTIAL_AFTER_BYTES:
        stop = max(stop, min(block_count(size), index + 1 + min(most, 1 + 2 * run_blocks)))
    return range(index + 1, stop)
