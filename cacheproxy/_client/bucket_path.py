"""``cacheproxy.Path``: an object or a folder of a bucket, with pathlib's methods."""

import errno
import os
import pathlib
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache, total_ordering
from itertools import islice
from typing import IO, Any, Self, TypeVar

from cacheproxy._client import copies, path_globs
from cacheproxy._client.address import URL_VARIABLE
from cacheproxy._client.arguments import InBucket, url_or_path
from cacheproxy._client.client import Client
from cacheproxy._client.listing import Folder
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._client.path_globs import Listed
from cacheproxy._client.tokens import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE
from cacheproxy._protocol.errors import AccessDeniedError, BucketNotFoundError, NotFoundError
from cacheproxy._protocol.limits import MAX_PATHS_AHEAD
from cacheproxy._protocol.urls import parse_prefix, shown

Segment = str | os.PathLike[str]
P = TypeVar("P", bound="Path")

_SCHEME = re.compile(r"[A-Za-z][\w+.-]*://")


@total_ordering
class Path(InBucket):
    """An object or a folder at an ``s3://`` or ``gs://`` URL. Other text gives a ``pathlib.Path``.

    ``str(path)`` is the URL. ``os.fspath(path)`` is a read-only local file of the object's present
    version. Like ``os.DirEntry``, a path from a listing keeps the ``stat`` that the listing gave.

    Args:
        client: By default one for ``$CACHEPROXY_URL``, as it is when the path is used.
    """

    __slots__ = ("_client", "_listed", "_siblings", "_url")

    _client: Client | None
    _listed: Listed | None
    # The URLs that were listed around it.
    _siblings: Sequence[str]
    # With no slash at the end.
    _url: str

    def __new__(cls, *segments: Segment, client: Client | None = None) -> Self:
        first = url_or_path(segments[0]) if segments else ""
        if not _SCHEME.match(first):
            return pathlib.Path(*segments)  # type: ignore[return-value]
        parse_prefix(first)
        copies.remove_at_exit()
        if isinstance(given := segments[0], Path):
            path = _make(cls, first, client or given._client, given._listed)
        else:
            path = _make(cls, first.removesuffix("/"), client, None)
        return path.joinpath(*segments[1:]) if segments[1:] else path

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, (type(self), self._url, self._client, self._listed)

    def __str__(self) -> str:
        return self._url

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._url!r})"

    def __fspath__(self) -> str:
        try:
            if not isinstance(self._listed, Folder) and self.name:
                client, url = self.client, self._url
                return client._bare_path(url, self._siblings) or copies.read_only_file(client, url)
        except (NotFoundError, AccessDeniedError):
            if not self._is_surely_a_folder():
                raise
        cause = "a folder of a bucket has no local path: use its glob() or iterdir()"
        raise IsADirectoryError(errno.EISDIR, cause, self._url)

    def __hash__(self) -> int:
        return hash(self._url)

    def __eq__(self, other: object) -> bool:
        return self._url == other._url if isinstance(other, Path) else NotImplemented

    def __lt__(self, other: "Path") -> bool:
        if not isinstance(other, Path):
            return NotImplemented
        # Name by name as pathlib does, so that a sample has the index that it has on a disk.
        return self._url.split("/") < other._url.split("/")

    def __truediv__(self, segment: Segment) -> Self:
        return self.joinpath(segment) if isinstance(segment, str | os.PathLike) else NotImplemented

    @property
    def client(self) -> Client:
        variables = URL_VARIABLE, TOKEN_VARIABLE, TOKEN_FILE_VARIABLE
        return self._client or _shared_client(*map(os.environ.get, variables))

    @property
    def parts(self) -> tuple[str, ...]:
        """The bucket's URL, and then the names."""
        store, _, bucket, *names = self._url.split("/")
        return f"{store}//{bucket}", *names

    @property
    def name(self) -> str:
        return self._url.rpartition("/")[2] if self._url.count("/") > 2 else ""

    @property
    def stem(self) -> str:
        return pathlib.PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return pathlib.PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return pathlib.PurePosixPath(self.name).suffixes

    @property
    def parent(self) -> Self:
        return self._at(self._url.rpartition("/")[0]) if self._url.count("/") > 2 else self

    @property
    def parents(self) -> tuple[Self, ...]:
        return () if (parent := self.parent) is self else (parent, *parent.parents)

    def joinpath(self, *segments: Segment) -> Self:
        """``.`` and ``..`` mean what they do on a disk, and ``/`` at the start is the bucket."""
        parts = list(self.parts)
        for text in map(url_or_path, segments):
            if _SCHEME.match(text):
                parts = list(Path(text).parts)
                continue
            if text.startswith("/"):
                del parts[1:]
            for name in text.split("/"):
                if name == "..":
                    del parts[max(1, len(parts) - 1) :]
                elif name not in ("", "."):
                    parts.append(name)
        return self._at("/".join(parts))

    def with_name(self, name: str) -> Self:
        return self.parent / pathlib.PurePosixPath(self.name).with_name(name)

    def with_stem(self, stem: str) -> Self:
        return self.with_name(stem + self.suffix)

    def with_suffix(self, suffix: str) -> Self:
        return self.parent / pathlib.PurePosixPath(self.name).with_suffix(suffix)

    def is_relative_to(self, other: Segment) -> bool:
        return f"{self._url}/".startswith(url_or_path(other).removesuffix("/") + "/")

    def relative_to(self, other: Segment) -> pathlib.PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{shown(self._url)} is not within {shown(url_or_path(other))}")
        return pathlib.PurePosixPath(self._url[len(url_or_path(other)) :].lstrip("/"))

    def match(self, pattern: str) -> bool:
        """From the right, unless the pattern starts with a slash, which stands for the bucket."""
        return pathlib.PurePosixPath("/", *self.parts[1:]).match(pattern)

    def resolve(self, strict: bool = False) -> Self:
        if strict:
            self.stat()
        return self

    def absolute(self) -> Self:
        return self

    expanduser = absolute

    def exists(self) -> bool:
        """It always asks. A missing bucket raises, as does any other failure."""
        return self._look_up() is not None

    def is_file(self) -> bool:
        return isinstance(self._listed or self._look_up(), ObjectInfo)

    def is_dir(self) -> bool:
        if self._listed is not None:
            return isinstance(self._listed, Folder)
        with closing(self.client.scan(f"{self._url}/", glob=False, recursive=False)) as entries:
            return next(entries, None) is not None or self.parent is self

    def stat(self) -> os.stat_result:
        """The mode, the size and the times. A folder's are zero."""
        found = self._listed or self._look_up()
        if found is None:
            raise NotFoundError(f"{shown(self._url)} does not exist: check the key")
        mode, size, at = stat.S_IFDIR | 0o555, 0, 0.0
        if isinstance(found, ObjectInfo):
            mode, size, at = stat.S_IFREG | 0o444, found.size, found.modified_at or 0.0
        times = {f"st_{it}time": at for it in "amc"}
        times |= {f"{name}_ns": round(at * 1e6) * 1000 for name in times}
        return os.stat_result((mode, 0, 0, 1, 0, 0, size, *[int(at)] * 3), times)

    def iterdir(self) -> Iterator[Self]:
        is_empty = True
        for path in self.glob("*"):
            is_empty = False
            yield path
        if is_empty and not self.is_dir():
            self.stat()
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), self._url)

    def glob(self, pattern: str) -> Iterator[Self]:
        """The objects and folders that match, by pathlib's rules."""
        found = path_globs.glob(self.client, f"{self._url}/", pattern)
        return self._paths_of(found)

    def rglob(self, pattern: str) -> Iterator[Self]:
        return self.glob(f"**/{pattern}")

    def open(
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """As ``Client.open``: a file that is written becomes the object on ``close``."""
        if "r" not in mode:
            self._listed = None
        if "b" not in mode:
            encoding = encoding or "utf-8"
        options = {"encoding": encoding, "errors": errors, "newline": newline}
        file: IO[Any] = self.client.open(self._url, mode, **options)  # type: ignore[call-overload]
        return file

    def read_bytes(self) -> bytes:
        return self.client.read(self._url)

    def read_text(
        self, encoding: str | None = None, errors: str | None = None, newline: str | None = None
    ) -> str:
        with self.open("r", -1, encoding, errors, newline) as file:
            return str(file.read())

    def write_bytes(self, data: Any) -> int:
        with self.open("wb") as file:
            return file.write(data)

    def write_text(
        self,
        data: str,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> int:
        with self.open("w", -1, encoding, errors, newline) as file:
            return file.write(data)

    def unlink(self, missing_ok: bool = False) -> None:
        self._listed = None
        if not missing_ok:
            self.client.stat(self._url, fresh=True)
        self.client.delete(self._url)

    def mkdir(self, mode: int = 0o777, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder exists once it has an object, so this only checks that one may be written."""
        self.client.check_write(f"{self._url}/")

    def _at(self, url: str, listed: Listed | None = None) -> Self:
        return _make(type(self), url, self._client, listed)

    def _paths_of(self, found: Iterator[Listed]) -> Iterator[Self]:
        # The first come at once, for a caller that wants only a few.
        count = 1
        while entries := list(islice(found, count)):
            paths = [self._at(entry.url.removesuffix("/"), entry) for entry in entries]
            siblings = [path._url for path in paths]
            for path in paths:
                path._siblings = siblings
            yield from paths
            count = min(2 * count, MAX_PATHS_AHEAD)

    def _look_up(self) -> Listed | None:
        if self.parent is self:
            return Folder(f"{self._url}/") if self.is_dir() else None
        try:
            return self.client.stat(self._url)
        except BucketNotFoundError:
            raise
        except (NotFoundError, AccessDeniedError) as error:
            # The right to read under train/ does not cover the key train.
            if self._is_surely_a_folder():
                return Folder(f"{self._url}/")
            if isinstance(error, AccessDeniedError):
                raise
        return None

    def _is_surely_a_folder(self) -> bool:
        with suppress(AccessDeniedError):  # A role may read and not list.
            return self._at(self._url).is_dir()
        return False


def _make(kind: type[P], url: str, client: Client | None, listed: Listed | None) -> P:
    path = object.__new__(kind)
    path._url, path._client, path._listed, path._siblings = url, client, listed, ()
    return path


@lru_cache(maxsize=4)
def _shared_client(*variables: str | None) -> Client:
    """So that a path that is made for one read needs no new connection."""
    return Client()
