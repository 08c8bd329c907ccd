"""``cacheproxy prefetch``."""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice

from cacheproxy._cli.options import StoreOnce, add_json_option, add_proxy_option
from cacheproxy._cli.prefetch_progress import Progress, count_of
from cacheproxy._client import contents, listing
from cacheproxy._client.client import Client
from cacheproxy._client.jobs import Job
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._client.progress import ManifestStatus
from cacheproxy._manifests import parse_manifest, read_manifest
from cacheproxy._manifests.source import read_limited
from cacheproxy._protocol.errors import InvalidRequestError, NotFoundError
from cacheproxy._protocol.limits import MAX_CHECKED_URLS, MAX_REPORTED_FAILURES
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import parse_prefix, printable, shown

EXIT_FAILED = 1
EXIT_DOES_NOT_FIT = 3

_LONGEST_POLL_S = 0.25
_SHOWN_FAILURES = 10
_MANIFEST_OPTIONS = ("base", "column", "template", "separator", "url_decode")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 if everything is cached, 1 if an object failed or a prefix matched nothing, "
        "2 for bad arguments or a bad manifest, and 3 if the only fault is that not all of it fits."
    )
    add_source_options(parser)
    only = parser.add_mutually_exclusive_group().add_argument
    only("--dry-run", action="store_true", help="print the URLs in order, and fetch nothing")
    only("--check", action="store_true", help="fetch nothing, and exit with 1 unless all is cached")
    add_proxy_option(parser)
    add_json_option(parser)


def add_source_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PREFIX_OR_GLOB", help="such as 's3://bucket/train/*.jpg'")
    add(
        "--manifest",
        action="append",
        default=[],
        metavar="FILE_OR_URL",
        help="text, CSV, TSV, JSON, JSON Lines, Parquet or an S3 Inventory, gzipped or not; - is "
        "standard input; repeatable",
    )
    add(
        "--base",
        action=StoreOnce,
        metavar="URL",
        help="the folder of relative paths (default: the manifest's own)",
    )
    add(
        "--column",
        action="append",
        metavar="NAME",
        help="the path column, by name or by position from 1 (default: found); repeatable",
    )
    add(
        "--template",
        action="append",
        metavar="TEXT",
        help="in place of --column, a path made of columns, such as 'train/{id}.png'; repeatable",
    )
    add(
        "--separator",
        action=StoreOnce,
        metavar="CHAR",
        help="a character, tab, space or none (default: found)",
    )
    add(
        "--url-decode",
        action=argparse.BooleanOptionalAction,
        help="take %%20 and + in a manifest's paths as escapes (default: only in an S3 Inventory)",
    )
    add("--no-glob", action="store_true", help="take *, ?, [ and { in a prefix literally")


def run(args: argparse.Namespace) -> int:
    check_sources(args, "prefetch")
    started = time.monotonic()
    with Client(args.proxy) as client:
        selection = _Selection(client, args)
        if args.check:
            return _check_cached(client, selection, as_json=args.json)
        if args.dry_run:
            _print_urls(selection.urls(), as_json=args.json)
            _complain(selection.unmatched.values())
            return EXIT_FAILED if selection.unmatched else 0
        with Progress() as progress, client.prefetch(selection.distinct(progress)) as job:
            status = follow(job, selection.size_bytes, progress)
    return report(status, selection.unmatched, time.monotonic() - started, as_json=args.json)


def check_sources(args: argparse.Namespace, verb: str) -> None:
    if not args.patterns and not args.manifest:
        raise InvalidRequestError(f"nothing to {verb}: give a prefix, a glob or --manifest FILE")
    given = [name for name in _MANIFEST_OPTIONS if getattr(args, name) is not None]
    if given and not args.manifest:
        raise InvalidRequestError(
            f"options such as --{given[0].replace('_', '-')} need --manifest FILE"
        )
    for pattern in args.patterns:
        if "://" not in pattern:
            raise InvalidRequestError(
                f"{shown(pattern)} is not a bucket's URL: write s3://bucket/prefix or "
                "gs://bucket/prefix, or for a file that lists objects, --manifest FILE"
            )
        parse_prefix(pattern)


class _Selection:
    """The objects that the arguments name: the prefixes and globs in turn, then the manifests."""

    def __init__(self, client: Client, args: argparse.Namespace) -> None:
        # By pattern: that nothing matches it, or some member of its braces.
        self.unmatched: dict[str, str] = {}
        self._client = client
        self._patterns: list[str] = args.patterns
        self._glob = not args.no_glob
        # All are read first, so that a bad one stops the command before anything is fetched.
        self._named = manifest_urls(client, args)
        self._sizes: dict[str, int] = {}

    @property
    def size_bytes(self) -> int | None:
        """Known once ``distinct`` is used up, unless a manifest adds objects of unknown size."""
        return None if self._named else sum(self._sizes.values())

    def urls(self) -> Iterator[str]:
        return (url for url, _ in self._entries())

    def distinct(self, progress: Progress) -> Iterator[str]:
        for url, size in self._entries():
            if url not in self._sizes:
                self._sizes[url] = size
                progress.listed(len(self._sizes))
                yield url

    def _entries(self) -> Iterator[tuple[str, int]]:
        for pattern in self._patterns:
            entries = listing.scan(
                self._client, pattern, glob=self._glob, recursive=True, strict=True, markers=False
            )
            try:
                yield from ((it.url, it.size) for it in entries if isinstance(it, ObjectInfo))
            except NotFoundError as error:
                if type(error) is not NotFoundError:
                    raise
                self.unmatched[pattern] = str(error)
        for url in self._named:
            yield url, 0


def manifest_urls(client: Client, args: argparse.Namespace) -> list[str]:
    options, urls = {option: getattr(args, option) for option in _MANIFEST_OPTIONS}, []
    for name in args.manifest:
        if name == "-":
            content = read_limited(sys.stdin.buffer, name)
            file = parse_manifest(content, name, client=client, **options)
        else:
            file = read_manifest(name, client=client, **options)
        _complain(f"the manifest {shown(name)}: {note}" for note in file.notes)
        urls += file.urls
    return urls


def _check_cached(client: Client, selection: _Selection, *, as_json: bool) -> int:
    """An object that is named twice counts twice, so that memory need not grow."""
    total = absent = size = 0
    urls, first_missing = selection.urls(), list[str]()
    while some := list(islice(urls, MAX_CHECKED_URLS)):
        missing, cached_bytes = contents.missing(client._transport, some)
        total, absent, size = total + len(some), absent + len(missing), size + cached_bytes
        first_missing += missing[: MAX_REPORTED_FAILURES - len(first_missing)]
    is_complete = not (absent or selection.unmatched)
    if as_json:
        fields = {"complete": is_complete, "total": total, "ready": total - absent}
        names = {"missing_urls": first_missing, "unmatched": list(selection.unmatched)}
        print(json.dumps({**fields, "ready_bytes": size, "missing": absent, **names}))
    else:
        print(f"{total - absent:,} of {count_of(total)} cached ({show_size(size)})")
    _complain(selection.unmatched.values())
    if absent:
        _complain([f"{absent:,} missing, first {shown(first_missing[0])}"])
    return 0 if is_complete else EXIT_FAILED


def _print_urls(urls: Iterator[str], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"urls": list(urls)}))
        return
    for url in urls:
        # A key with a line end or a terminal's control code is printed as a JSON string.
        has_controls = not url.isprintable() and any(c < " " or "\x7f" <= c <= "\x9f" for c in url)
        sys.stdout.buffer.write(f"{json.dumps(url) if has_controls else url}\n".encode())


def follow(job: Job, size_bytes: int | None, progress: Progress) -> ManifestStatus:
    pause_s = 0.01
    while (status := job.status()).state == "running":
        progress.fetching(status, size_bytes)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_POLL_S)
    return status


def report(
    status: ManifestStatus,
    unmatched: dict[str, str],
    elapsed_s: float,
    *,
    as_json: bool,
    **more_fields: str,
) -> int:
    too_large = [it for it in status.failures if it.code == "does_not_fit"]
    failures = [it for it in status.failures if it.code != "does_not_fit"]
    # The daemon names only its first failures. If all of those lacked room, so did the rest.
    failed = status.failed - len(too_large) if failures else 0
    left = status.total - status.ready - failed
    is_cancelled = status.state == "cancelled"
    if as_json:
        fields = {
            "complete": status.complete and not unmatched,
            "state": status.state,
            "total": status.total,
            "ready": status.ready,
            "failed": failed,
            "does_not_fit": 0 if is_cancelled else left,
            "ready_bytes": status.ready_bytes,
            "fetched_objects": status.fetched_objects,
            "fetched_bytes": status.fetched_bytes,
            "elapsed_s": round(elapsed_s, 3),
            "failures": [asdict(it) for it in status.failures],
            "unmatched": list(unmatched),
            **more_fields,
        }
        print(json.dumps(fields))
    else:
        print(
            f"{status.ready:,} of {count_of(status.total)} cached "
            f"({show_size(status.ready_bytes)}); fetched {status.fetched_objects:,} "
            f"({show_size(status.fetched_bytes)}) in {elapsed_s:.1f} s"
        )
    _complain(unmatched.values())
    if failed:
        _complain([f"{count_of(failed)} failed:"])
        _complain(f"  {it.url}: {it.message}" for it in failures[:_SHOWN_FAILURES])
    if failed > _SHOWN_FAILURES:
        _complain([f"  and {failed - _SHOWN_FAILURES:,} more; --json lists up to 1,000"])
    if is_cancelled:
        _complain([f"the prefetch was cancelled, with {count_of(left)} to go"])
    elif left:
        _complain(
            [
                f"{count_of(left)} did not fit the cache or the daemon's limit on prefetched "
                "bytes, and will be fetched when read: raise --cache-size, or prefetch less"
            ]
        )
    if failed or unmatched or is_cancelled:
        return EXIT_FAILED
    return EXIT_DOES_NOT_FIT if left else 0


def _complain(lines: Iterable[str]) -> None:
    sys.stdout.flush()
    for line in lines:
        text = printable(line)
        print(text if text.startswith(" ") else f"cacheproxy: {text}", file=sys.stderr)
