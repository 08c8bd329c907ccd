"""``cacheproxy cp``."""

import argparse
import json
import os
import shutil
import sys

from cacheproxy._cli.options import add_json_option, add_proxy_option
from cacheproxy._client import transfer
from cacheproxy._client.client import Client
from cacheproxy._client.listing import is_read_as_glob
from cacheproxy._client.transfer import COPY_BYTES, Transferred
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError, NotFoundError
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import parse_prefix, shown

_STANDARD_STREAM = "-"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A folder's contents go into DESTINATION. Each file or object appears whole or not at "
        "all. Writing to a bucket needs a daemon that was started with --allow-write."
    )
    parser.add_argument(
        "source", metavar="SOURCE", help="a path, a URL, a quoted glob, or - for standard input"
    )
    parser.add_argument(
        "destination", metavar="DESTINATION", help="a path, a URL, or - for standard output"
    )
    parser.add_argument("-r", "-R", "--recursive", action="store_true", help="copy a folder")
    add_proxy_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    source, destination = args.source, args.destination
    if "://" not in source and "://" not in destination:
        raise InvalidRequestError("neither side is in a bucket: write s3://... or gs://... for one")
    for side in (source, destination):
        if "://" in side:
            parse_prefix(side)
        elif not side:
            raise InvalidRequestError("a path is empty: write . for the current folder")
    try:
        with Client(args.proxy) as client:
            if destination == _STANDARD_STREAM:
                if is_read_as_glob(client, source):
                    raise InvalidRequestError(
                        f"{shown(source)} was read as a glob, and standard output takes one "
                        "object: name one, or copy to a folder"
                    )
                with client.open(source) as file:
                    shutil.copyfileobj(file, sys.stdout.buffer, COPY_BYTES)
                return 0
            if not args.recursive:
                _refuse_folder(client, source)
            done = _copy(client, source, destination)
    except (CacheProxyError, BrokenPipeError):
        raise
    except OSError as error:
        path = error.filename or (destination if "://" in source else source)
        raise CacheProxyError(f"cannot copy {shown(str(path))}: {error.strerror}") from None
    if args.json:
        print(json.dumps(done._asdict()))
    else:
        noun = "object" if done.objects == 1 else "objects"
        print(f"copied {done.objects:,} {noun} ({show_size(done.bytes)})")
    return 0


def _refuse_folder(client: Client, source: str) -> None:
    if "://" not in source:
        if source == _STANDARD_STREAM or not os.path.isdir(source):
            return
    elif is_read_as_glob(client, source) or transfer.is_object(client, source):
        return
    elif not any(client.scan(f"{source.removesuffix('/')}/", glob=False, recursive=False)):
        raise NotFoundError(f"{shown(source)} does not exist: check the bucket and the key")
    raise InvalidRequestError(f"{shown(source)} is a folder: add -r to copy all that is in it")


def _copy(client: Client, source: str, destination: str) -> Transferred:
    if source == _STANDARD_STREAM:
        if destination.endswith("/"):
            raise InvalidRequestError("standard input has no name: add one to the URL")
        with client.open(destination, "wb", content_type=transfer.guess_type(destination)) as file:
            shutil.copyfileobj(sys.stdin.buffer, file, COPY_BYTES)
        return Transferred(1, file.info.size)
    if "://" not in source:
        return client.upload(source, destination)
    if "://" not in destination:
        return client.download(source, destination)
    return transfer.copy(client, source, destination)
