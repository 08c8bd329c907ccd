"""This machine's side: the cache's room and disk, and the daemon's CPU."""

import os
import time
from pathlib import Path
from typing import Any

from msgspec import Struct

from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._doctor.devices import IdleSsd, idle_ssd_beside
from cacheproxy._doctor.disk import DiskSpeed, measure_disk, nearest_existing
from cacheproxy._launch.activity import Activity, activity_between
from cacheproxy._launch.peers import Cluster
from cacheproxy._launch.running import Running


class Machine(Struct, kw_only=True):
    cache_dir: str
    cache_bytes: int
    # The most that the cache could be given on its disk. None if that disk is out of our sight.
    room_bytes: int | None
    most_files: int
    disk: DiskSpeed | None
    idle_ssd: IdleSsd | None
    daemon_url: str | None
    # What the daemon did while we watched, before we loaded the machine ourselves.
    daemon: Activity | None
    cluster: Cluster | None = None

    @property
    def nodes(self) -> int:
        """Those that share the cache. Their disks are taken to be like this one."""
        peers = self.cluster["peers"] if self.cluster else []
        return 1 + sum(peer["state"] == "up" for peer in peers)


def examine_machine(
    settings: ServiceSettings, daemon: Running | None, *, its_cache: bool, watch_s: float
) -> Machine:
    """``its_cache`` says to judge the daemon's cache, not the one that ``settings`` describe."""
    activity = None
    if daemon is not None:
        before = daemon.refresh()
        time.sleep(watch_s)
        activity = activity_between(before.status, daemon.refresh().status)
    cache = daemon.status["cache"] if daemon is not None else None
    its_folders = [] if cache is None else _folders_of(cache)
    folders = its_folders if cache and its_cache else list(settings.cache_dirs)
    is_daemons = folders == its_folders
    if is_daemons:
        folders = [folder for folder in folders if not _is_absent(folder)] or folders
    # Its speed stands for all.
    folder = folders[0]
    # A daemon in another container or on another machine names a folder that is not ours.
    is_in_sight = not (is_daemons and daemon and (not daemon.is_local or _is_absent(folder)))

    room_bytes = disk = idle_ssd = None
    if is_in_sight:
        by_file_system = {it.stat().st_dev: it for it in map(nearest_existing, folders)}
        spaces = map(os.statvfs, by_file_system.values())
        held_bytes = cache["used_bytes"] if cache and is_daemons else sum(map(_bytes_in, folders))
        room_bytes = sum(space.f_bavail * space.f_frsize for space in spaces) + held_bytes
        disk = measure_disk(folder)
        if len(folders) == 1:
            idle_ssd = idle_ssd_beside(Path(os.path.realpath(folder)))
    if cache and its_cache:
        cache_bytes = cache["capacity_bytes"]
    else:
        cache_bytes = settings.cache_bytes or int(settings.cache_share * (room_bytes or 0))
    return Machine(
        cache_dir=", ".join(map(str, folders)),
        cache_bytes=cache_bytes if room_bytes is None else min(cache_bytes, room_bytes),
        room_bytes=room_bytes,
        most_files=settings.max_cached_blocks,
        disk=disk,
        idle_ssd=idle_ssd,
        daemon_url=None if daemon is None else daemon.url,
        daemon=activity,
        cluster=None if daemon is None else daemon.status.get("cluster"),
    )


def _folders_of(cache: dict[str, Any]) -> list[Path]:
    """Those that are in use. An older daemon names no disks."""
    well = [disk for disk in cache.get("disks", ()) if disk["state"] == "ok"]
    return [Path(disk["directory"]) for disk in well or [cache]]


def _is_absent(folder: Path) -> bool:
    try:
        folder.stat()
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _bytes_in(folder: Path, budget_s: float = 2.0) -> int:
    """What a stopped daemon's blocks take. A large cache is judged from some of its subfolders."""
    try:
        shards = [shard for shard in folder.glob("blocks-v*/*") if shard.is_dir()]
        deadline, total, seen = time.monotonic() + budget_s, 0, 0
        for shard in shards:
            total += sum(file.stat().st_blocks * 512 for file in shard.iterdir())
            seen += 1
            if time.monotonic() > deadline:
                break
    except OSError:
        return 0
    return total * len(shards) // seen if seen else 0
