"""The garbage collector's and the allocator's settings, for a process that runs for weeks."""

import asyncio
import ctypes
import gc
import platform

# Hundreds of requests are alive at once. By default each is traced again and again, which took a
# tenth of a fill's time.
_YOUNG_OBJECTS = 50_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_TRIM_EVERY_S = 10.0


def calm_the_collector() -> None:
    # Modules and wiring live for ever, so no collection need look at them again.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 2, 2)


async def keep_heap_trimmed() -> None:
    """glibc keeps freed blocks of 4 MiB, in a heap for each thread, so memory would creep up."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)
    # Between trims a block's memory is used again, since fresh pages cost more than decrypting.
    libc.mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
    while True:
        await asyncio.sleep(_TRIM_EVERY_S)
        await asyncio.to_thread(libc.malloc_trim, 0)
