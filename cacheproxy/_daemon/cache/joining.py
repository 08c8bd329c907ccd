"""Makes one file of a large object's blocks, so that it can be linked and mapped.

Each block's own file goes as soon as it is copied, so the disk has the object once. The joined
file gets its row when it is whole. One that a crash cut short is an orphan.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from cacheproxy._daemon.blocks import Block, CachedObject, block_count
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.store.files import DamagedBlockError
from cacheproxy._daemon.store.volume import Volume
from cacheproxy._daemon.tasks import ends_within

# Has a block cached if it is missing, as far as that can be done, and starts on the next ones.
Fetch = Callable[[int], Awaitable[None]]

_TRIES_A_BLOCK = 3
_DISK_PATIENCE_S = 5.0


async def join(cache: CacheIndex, cached: CachedObject, fetch: Fetch) -> bool:
    """Once at a time for an object. False if it was replaced, has no room, or the disk fails."""
    volume = cache.volume.choose(cached.size) or cache.volume.choose(0) or cache.volume[0]
    file_id, first = volume.new_id(), None
    try:
        for index in range(block_count(cached.size)):
            if (found := await _verified(cache, cached, index, fetch)) is None:
                break
            block, body = found
            if not await _append(cache, volume, file_id, block, body):
                break
            volume.space.give_back(block.url, block.length)
            if not cache.holds(block) or (first and not cache.holds(first)):
                break
            stretch = cache.move_to_joined(cached, block, file_id, volume.number)
            first = first or stretch
    finally:
        if first is None:
            volume.discard(file_id)
        elif not cached.is_joined and cache.holds(first):
            cache.drop_block(first)
    return cached.is_joined


async def _verified(
    cache: CacheIndex, cached: CachedObject, index: int, fetch: Fetch
) -> tuple[Block, bytearray] | None:
    for _ in range(_TRIES_A_BLOCK):
        if not cache.is_current(cached):
            break
        await fetch(index)
        if (block := cached.block(index)) is None:
            continue
        try:
            return block, await cache.volume.read(block)
        except (OSError, DamagedBlockError) as error:
            cache.note_unreadable(block, error)
    return None


async def _append(
    cache: CacheIndex, volume: Volume, file_id: int, block: Block, body: bytearray
) -> bool:
    """If it succeeds, the copy's room has been taken."""
    is_written = False
    charge = volume.space.charge(block.url, block.length)
    if not (volume.takes_writes and cache.make_room(charge, Priority(), on=volume)):
        return False
    volume.space.take(block.url, block.length)
    try:
        # The room may be that of files which have yet to be unlinked.
        if await ends_within(_DISK_PATIENCE_S, cache.volume.settle()) and volume.takes_writes:
            await volume.on_a_thread(partial(volume.files.append, file_id, block.start, body))
            is_written = True
    except FileNotFoundError:
        pass  # The object was dropped meanwhile.
    except OSError as error:
        volume.note_error(error)
    finally:
        if not is_written:
            volume.space.give_back(block.url, block.length)
    return is_written
