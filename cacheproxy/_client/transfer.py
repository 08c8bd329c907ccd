"""Copies of files and folders: to a bucket, from one, and between two."""

import mimetypes
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from cacheproxy._client.arguments import url_text
from cacheproxy._client.jobs import Job
from cacheproxy._client.listing import Folder, Lister, by_name, glob_matches
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._client.paths import files_under, path_within
from cacheproxy._client.uploads import PART_BYTES
from cacheproxy._client.workers import Workers
from cacheproxy._protocol.errors import AccessDeniedError, InvalidRequestError, NotFoundError
from cacheproxy._protocol.urls import parse_prefix, parse_url, shown

COPY_BYTES = 4 * 2**20
_THREADS = 16


class Transferred(NamedTuple):
    """What an upload or a download has copied."""

    objects: int
    bytes: int


class Copier(Lister, Protocol):
    """What a transfer needs of a ``Client``."""

    def scan(
        self, prefix: str, /, *, glob: bool, recursive: bool = True
    ) -> Iterable[ObjectInfo | Folder]: ...

    def prefetch(self, urls: Iterable[str], *, paced: bool, label: str) -> Job: ...

    def check_write(self, url: str) -> None: ...

    def copy(self, source: str, url: str) -> ObjectInfo: ...

    def upload_file(self, path: Path, url: str) -> ObjectInfo: ...

    def download_file(
        self, url: str, path: str | os.PathLike[str], *, job: str | None = None
    ) -> ObjectInfo: ...


class _Selection(NamedTuple):
    # By their names within the folder. That of a glob ends before its first wildcard.
    objects: dict[str, ObjectInfo]
    shortfall: str | None = None

    def check_complete(self) -> None:
        if self.shortfall is not None:
            raise NotFoundError(f"{self.shortfall}; the others were copied")


# The size that is expected, and the call that copies the object or leaves it out.
_Copy = tuple[int, Callable[[], ObjectInfo | None]]


def guess_type(url: str) -> str | None:
    """By the key's suffix. ``.tar.gz`` is no tar file until it is unzipped."""
    content_type, encoding = mimetypes.guess_type(f"/{url.rpartition('/')[2]}")
    return None if encoding else content_type


def upload(client: Copier, path: Path, url: str) -> Transferred:
    if not path.is_dir():
        return Transferred(1, client.upload_file(path, _named(url, path.name)).size)
    folder = _as_folder(url)
    copies: list[_Copy] = []
    # Every name is checked before the first byte goes.
    for file in files_under(path):
        target = str(parse_url(folder + file.relative_to(path).as_posix()))
        copies.append((file.stat().st_size, partial(client.upload_file, file, target)))
    client.check_write(folder)
    return _run(copies)


def download(client: Copier, url: str, path: str | os.PathLike[str]) -> Transferred:
    if (selection := _select(client, url)) is None:
        if os.path.isdir(path) or os.fspath(path).endswith("/"):
            path = path_within(path, url.rpartition("/")[2])
        return Transferred(1, client.download_file(url, path).size)
    found = selection.objects
    folders = {name[: slash.start()] for name in found for slash in re.finditer("/", name)}
    refusals: list[InvalidRequestError] = []
    urls = [info.url for info in found.values()]

    def fetch(name: str, job: str) -> ObjectInfo | None:
        try:
            if name in folders:
                raise InvalidRequestError(
                    f"{shown(name)} is both an object and a folder: copy that object by itself"
                )
            return client.download_file(found[name].url, path_within(path, name), job=job)
        except InvalidRequestError as error:
            refusals.append(error)
            return None

    with client.prefetch(urls, paced=True, label="download") as job:
        done = _run((info.size, partial(fetch, name, job.name)) for name, info in found.items())
    if refusals:
        raise InvalidRequestError(
            f"left out {len(refusals):,} of {len(found):,} objects, and copied the rest. "
            f"For one, {min(map(str, refusals))}"
        )
    selection.check_complete()
    return done


def copy(client: Copier, source: str, url: str) -> Transferred:
    """Between buckets: one object, or all that ``download`` would take."""
    if (selection := _select(client, source)) is None:
        return Transferred(1, client.copy(source, _named(url, source.rpartition("/")[2])).size)
    folder = _as_folder(url)
    client.check_write(folder)
    done = _run(
        (info.size, partial(client.copy, info.url, folder + name))
        for name, info in selection.objects.items()
    )
    selection.check_complete()
    return done


def is_object(client: Copier, url: str) -> bool:
    """An object of that very name comes before a folder."""
    key = parse_prefix(url_text(url)).key
    try:
        return bool(key) and not key.endswith("/") and client.exists(url)
    except AccessDeniedError:
        # The right to read "train/" does not cover an object "train".
        if any(client.scan(f"{url}/", glob=False, recursive=False)):
            return False
        raise


def _select(client: Copier, url: str) -> _Selection | None:
    """What a glob or a folder holds. None if ``url`` is one object."""
    folder = _as_folder(url)
    if (matches := glob_matches(client, url)) is not None:
        if matches.is_empty:
            raise NotFoundError(matches.no_match())
        return _Selection(by_name(matches, matches.glob_folder), matches.shortfall)
    if is_object(client, url):
        return None
    if entries := list(client.scan(folder, glob=False)):
        return _Selection(by_name(entries, folder))
    raise NotFoundError(f"there is no object at or under {shown(url)}: check the URL")


def _run(copies: Iterable[_Copy]) -> Transferred:
    """Small objects go side by side. A large one has parts that do, so it goes alone."""
    sizes: list[int] = []

    def note(call: Callable[[], ObjectInfo | None]) -> None:
        if (info := call()) is not None:
            sizes.append(info.size)

    with Workers(_THREADS) as workers:
        for size, call in copies:
            workers.make_room(_THREADS - 1)
            if size > PART_BYTES:
                note(call)
            else:
                workers.start(partial(note, call))
        workers.make_room(0)
    return Transferred(len(sizes), sum(sizes))


def _as_folder(url: str) -> str:
    text = str(parse_prefix(url_text(url)))
    return text if text.endswith("/") else f"{text}/"


def _named(url: str, name: str) -> str:
    """``url``, or if that is a folder, the object ``name`` in it."""
    text = str(parse_prefix(url_text(url)))
    return text + name if text.endswith("/") else text
