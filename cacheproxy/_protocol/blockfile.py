"""Block files, which the daemon writes and a local client may read directly.

A file holds an object's bytes and nothing else. Its id is never used twice and the file is never
rewritten, so the id stands for those bytes of one version from one endpoint.
"""

FORMAT = 2
BLOCK_BYTES = 4 * 2**20

# A lease on an object's files covers at most the stretch between two multiples of this.
LEASE_BYTES = 64 * BLOCK_BYTES

# What a grant says of a file: the client must checksum it, need not, or will not find it in memory.
UNCHECKED, VERIFIED, ON_DISK = range(3)

_DISTINCT_SEALS = 4096


def relative_path(file_id: int) -> str:
    """Where a file lies in the blocks folder. The id's low byte picks the subfolder."""
    name = file_id.to_bytes(8).hex()
    return f"{name[14:]}/{name}.blk"


def seal_ns(file_id: int) -> int:
    """The time of change that a file is given, and that any later write would replace.

    It lies before the daemon's start, on an even second, which every file system can store.
    Neighbours differ, so that one which is copied over another with its times shows too.
    """
    sequence = file_id >> 8
    return (sequence // 2_000_000 - 1 - sequence % _DISTINCT_SEALS) * 2 * 10**9
