"""``cacheproxy run``."""

import argparse
import dataclasses
import json
import os
import shutil
import sys
from contextlib import ExitStack, suppress

from cacheproxy._cli.options import add_all_of_aws_option, add_json_option, add_proxy_option, note
from cacheproxy._launch.activity import Activity, activity_between
from cacheproxy._launch.command import run_command
from cacheproxy._launch.environment import apply, for_torchrun, redirect_clients
from cacheproxy._launch.libraries import needing_libraries
from cacheproxy._launch.members import ALONE, announce, awaits_members
from cacheproxy._launch.running import Running
from cacheproxy._launch.words import count, duration, size
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError
from cacheproxy._protocol.urls import shown

# As a shell gives them.
_EXIT_CANNOT_RUN = 126
_EXIT_NOT_FOUND = 127


def configure(parser: argparse.ArgumentParser) -> None:
    add_proxy_option(parser)
    add_all_of_aws_option(parser)
    add_json_option(parser)
    with needing_libraries("cacheproxy run", 'use eval "$(cacheproxy env)"'):
        from cacheproxy._daemon.config.sources import add_flags

    add_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command and its arguments")
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.epilog = (
        "The options of `cacheproxy serve` are for the daemon, if one has to be started. It stays "
        "after the command, until `cacheproxy stop`. The summary goes to standard error. If the "
        "command never ran, the exit code is 127 (not found), 126 (not executable), 2 (a bad "
        "option) or 1 (no suitable daemon)."
    )


def run(args: argparse.Namespace) -> int:
    from cacheproxy._launch.ensure import ensure_daemon
    from cacheproxy._launch.requested import RequestedSettings

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InvalidRequestError("say what to run: cacheproxy run -- python train.py")
    # Before a daemon is started for nothing.
    if not shutil.which(command[0]) and not ("/" in command[0] and os.path.exists(command[0])):
        note(f"there is no command {shown(command[0])}: check its name and PATH")
        return _EXIT_NOT_FOUND

    found = ensure_daemon(RequestedSettings(args.proxy, args, os.environ))
    daemon = found.daemon
    environment = dict(os.environ)
    redirection = redirect_clients(
        daemon, environment, all_of_aws=args.all_of_aws, is_temporary=True
    )
    apply(redirection.variables, environment)
    if awaits_members(daemon):
        # A daemon that an earlier job left has that job's members.
        announce(daemon, by_slurm_only=True)
        apply(for_torchrun(environment), environment)
    with ExitStack() as cleanup:
        if redirection.config_copy is not None:
            cleanup.callback(redirection.config_copy.unlink, missing_ok=True)
        for line in (found.arrival, *found.warnings, *redirection.warnings, _write_rules(daemon)):
            note(line)
        try:
            code = run_command(command, environment)
        except OSError as error:
            note(f"cannot run {shown(command[0])}: {error.strerror}")
            return _EXIT_CANNOT_RUN
    # The terminal may have gone with the command, and its exit code matters more.
    with suppress(OSError):
        _summarise(daemon, as_json=args.json)
    return code


def _write_rules(daemon: Running) -> str:
    if daemon.writable:
        return f"writes are allowed under {', '.join(daemon.writable)}"
    return (
        "read-only: writes to buckets will be refused. To save checkpoints, add "
        "--allow-write s3://bucket/folder/"
    )


def _summarise(daemon: Running, *, as_json: bool) -> None:
    try:
        after = daemon.refresh()
    except CacheProxyError:
        note(f"no summary: the daemon at {daemon.url} no longer answers")
        return
    activity = activity_between(daemon.status, after.status)
    if as_json:
        fields = {**dataclasses.asdict(activity), "hit_rate": activity.hit_rate}
        print(json.dumps(fields), file=sys.stderr)
    else:
        since = "" if after.instance == daemon.instance else "since the daemon restarted: "
        note(since + _summary(activity))
        if awaits_members(after) and not after.status["cluster"]["peers"]:
            note(ALONE)


def _summary(activity: Activity) -> str:
    if activity.hit_rate is None:
        if activity.fetched_bytes:
            return f"{size(activity.fetched_bytes)} fetched into the cache, and nothing read"
        return "the command read nothing through the cache"
    prefetched = f" ({activity.prefetched:,} prefetched)" if activity.prefetched else ""
    from_peers = f"{size(activity.peer_bytes)} from peers, " if activity.peer_bytes else ""
    return (
        f"{count(activity.reads, 'read')}, hit rate {activity.hit_rate:.1%}{prefetched}, "
        f"{size(activity.saved_bytes)} saved, {size(activity.fetched_bytes)} fetched, "
        f"{from_peers}waited {duration(activity.waited_s)}"
    )
