"""Writes with their options: to replace, to copy and to append."""

import io
import logging
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from cacheproxy._client import uploads
from cacheproxy._client.client import Client
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._client.transfer import COPY_BYTES, guess_type
from cacheproxy._client.writing import ObjectWriter
from cacheproxy._protocol.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    ObjectChangedError,
    PreconditionFailedError,
)
from cacheproxy._protocol.urls import shown
from cacheproxy._protocol.writes import check_header
from cacheproxy.fsspec._options import WriteOptions

log = logging.getLogger("cacheproxy")

# Each round has a winner, so this many appends at the same moment all succeed.
_APPEND_ATTEMPTS = 32
_MAX_APPEND_PAUSE_S = 1.0


class _ExistsError(ConflictError, FileExistsError):
    pass


def already_there(url: str) -> _ExistsError:
    return _ExistsError(f"{shown(url)} already exists: choose another name, or overwrite it")


def headers_of(url: str, options: WriteOptions) -> dict[str, str]:
    """It raises for a value that cannot be stored."""
    return uploads.write_headers(
        url, None, options.metadata, options.overwrite, options.if_match, options.content
    )


def open_writer(client: Client, url: str, options: WriteOptions) -> ObjectWriter:
    headers = headers_of(url, options)
    client.check_write(url)
    return ObjectWriter(uploads.Upload(client._transport, url, headers))


@contextmanager
def writing(client: Client, url: str, options: WriteOptions) -> Iterator[ObjectWriter]:
    try:
        with open_writer(client, url, options) as writer:
            yield writer
    except PreconditionFailedError:
        if options.overwrite:
            raise
        raise already_there(url) from None


def upload(client: Client, url: str, options: WriteOptions, source: BinaryIO) -> ObjectInfo:
    with writing(client, url, _typed(url, options)) as writer:
        writer.expect_size(_bytes_left(source))
        shutil.copyfileobj(source, writer, COPY_BYTES)
    return writer.info


def copy(client: Client, source: str, url: str, options: WriteOptions) -> None:
    with client.open(source, fresh=True) as original:
        if not options.replaces_metadata:
            options = _inheriting(client, source, options)
        upload(client, url, options, original)


def append(client: Client, url: str, options: WriteOptions, addition: BinaryIO) -> None:
    """Store the current version with the rest of ``addition`` after it, or create the object.

    The write is conditional on the version that was read, and starts again if another came first.
    """
    start = addition.tell()
    for attempt in range(_APPEND_ATTEMPTS):
        addition.seek(start)
        if _try_append(client, url, options, addition):
            return
        time.sleep(random.SystemRandom().uniform(0, min(0.01 * 2**attempt, _MAX_APPEND_PAUSE_S)))
    raise ConflictError(
        f"{shown(url)} changed during each of {_APPEND_ATTEMPTS} attempts, so nothing was "
        "appended: give each writer an object of its own"
    )


def _try_append(client: Client, url: str, options: WriteOptions, addition: BinaryIO) -> bool:
    """False if another write came first, and nothing was stored."""
    start = addition.tell()
    is_empty = not addition.read(1)
    addition.seek(start)
    old: BinaryIO
    try:
        old = current = client.open(url, fresh=True)
    except NotFoundError:
        old, old_size, options = io.BytesIO(), 0, options._replace(overwrite=False)
    else:
        old_size, options = current.info.size, options._replace(if_match=current.info.etag)
    try:
        with old:
            if options.overwrite:
                if is_empty:
                    return True
                options = _inheriting(client, url, options)
            with open_writer(client, url, _typed(url, options)) as writer:
                writer.expect_size(old_size + _bytes_left(addition))
                shutil.copyfileobj(old, writer, COPY_BYTES)
                shutil.copyfileobj(addition, writer, COPY_BYTES)
    except ObjectChangedError:
        return False
    except PreconditionFailedError:
        addition.seek(start)
        # A write whose answer was lost is sent again, and then fails its own condition.
        if is_empty or not _may_hold(client, url, old_size, addition):
            return False
        raise ConflictError(
            f"{shown(url)} changed during an append, and may have these bytes already, from this "
            "write or from another: check it before you append them again"
        ) from None
    return True


def _may_hold(client: Client, url: str, offset: int, expected: BinaryIO) -> bool:
    """Whether the current version has the rest of ``expected`` at ``offset``, or never rests."""
    start = expected.tell()
    for _ in range(_APPEND_ATTEMPTS):
        expected.seek(start)
        try:
            with client.open(url, fresh=True) as current:
                current.seek(offset)
                while piece := expected.read(COPY_BYTES):
                    if current.read(len(piece)) != piece:
                        return False
                return True
        except NotFoundError:
            return False
        except ObjectChangedError:
            continue
    return True


def _bytes_left(source: BinaryIO) -> int:
    """Zero for a pipe or a file of /proc, whose size nobody knows."""
    try:
        start, end = source.tell(), source.seek(0, io.SEEK_END)
    except OSError:
        return 0
    source.seek(start)
    return end - start


def _typed(url: str, options: WriteOptions) -> WriteOptions:
    guess = guess_type(url)
    if guess is None:
        return options
    return options._replace(content={"content-type": guess, **options.content})


def _inheriting(client: Client, source: str, options: WriteOptions) -> WriteOptions:
    """With the headers and metadata of ``source``, where the options give no others."""
    content, metadata = uploads.stored_headers(client._transport, source)
    for headers in (content, metadata):
        for name, value in [*headers.items()]:
            try:
                check_header(name, value)
            except InvalidRequestError as error:
                log.warning("a header of %s is not kept: %s", shown(source), error)
                del headers[name]
    return options._replace(
        content={**content, **options.content}, metadata={**metadata, **options.metadata}
    )
