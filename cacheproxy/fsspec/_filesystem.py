"""The file system: fsspec's methods, each as calls of the client.

It keeps no listings and no bytes of its own, so it is exactly as fresh as the daemon. Only a
real "not found" makes a path absent: fsspec's defaults would say the same of a stopped daemon.
"""

import os
from collections.abc import Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from glob import has_magic
from typing import Any, ClassVar

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.utils import isfilelike, stringify_path

from cacheproxy._client.client import Client
from cacheproxy._client.listing import Folder
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._protocol.errors import (
    BucketNotFoundError,
    CacheProxyError,
    InvalidRequestError,
    NotFoundError,
)
from cacheproxy._protocol.urls import STORES, parse_prefix, shown
from cacheproxy.fsspec import _writes
from cacheproxy.fsspec._endpoints import EndpointCheck
from cacheproxy.fsspec._options import Options, WriteOptions
from cacheproxy.fsspec._staging import StagedFile

_Info = dict[str, Any]


class CacheProxyFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Objects through a daemon. A path is ``s3/bucket/key``, or the object's own URL.

    Args:
        proxy: The daemon. By default ``$CACHEPROXY_URL``, then ``http://127.0.0.1:8470``.
        timeout, reconnect_timeout: As for ``Client``.
        options: Those of s3fs and gcsfs, which each call takes too. One that changes which bytes
            are read, or what is stored, is honoured or refused by name.
    """

    protocol: ClassVar[str | tuple[str, ...]] = "cacheproxy"
    # An instance is cheap, and a kept one would miss a later change of $CACHEPROXY_URL.
    cachable = False
    _defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()

    def __init__(
        self,
        proxy: str | None = None,
        *,
        timeout: float | None = 60.0,
        reconnect_timeout: float = 60.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        # None is the default of gcsfs.
        timeout = 60.0 if timeout is None else timeout
        self.client = Client(proxy, timeout=timeout, reconnect_timeout=reconnect_timeout)
        self._options = Options().adding(dict(self._defaults)).adding(options)
        self._endpoints = EndpointCheck(self.client)

    # Names

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        text = stringify_path(path).removeprefix("cacheproxy://")
        store, separator, rest = text.partition("://")
        return (f"{store}/{rest}" if separator and store in STORES else text).rstrip("/")

    def _object_url(self, path: str) -> str:
        store, _, rest = self._strip_protocol(path).partition("/")
        if store not in STORES or not rest:
            raise InvalidRequestError(
                f"{shown(path)} names no bucket: write cacheproxy://s3/bucket/key or "
                "cacheproxy://gs/bucket/key"
            )
        return f"{store}://{rest}"

    def _url(self, path: str, options: Mapping[str, Any] | None = None) -> str:
        """Every request's URL comes from here, so that none goes out with its options unchecked."""
        url, merged = self._object_url(path), self._options.adding(options or {})
        merged.check(url)
        self._endpoints.check("/".join(url.split("/", 3)[:3]), merged)
        return url

    def _url_to_read(self, path: str, options: Mapping[str, Any]) -> str:
        url = self._url(path, options)
        self._options.adding(options).check_unconditional(url)
        return url

    def _url_to_write(
        self, path: str, options: Mapping[str, Any], *, overwrite: bool = True
    ) -> tuple[str, WriteOptions]:
        url = self._url(path, options)
        return url, self._options.adding(options).for_write(url, overwrite=overwrite)

    def _describe(self, entry: ObjectInfo | Folder) -> _Info:
        name = self._strip_protocol(entry.url)
        if isinstance(entry, Folder) or entry.url.endswith("/"):
            return _directory(name)
        details = {"size": entry.size, "etag": entry.etag, "mtime": entry.modified_at}
        return {"name": name, "type": "file", **details}

    # Look-ups

    def info(self, path: str, *, refresh: bool = False, **options: Any) -> _Info:
        url = self._url(path, options)
        is_bucket = not parse_prefix(url).key
        if not is_bucket:
            with suppress(NotFoundError):
                return self._describe(self.client.stat(url, fresh=refresh))
        with closing(self.client.scan(f"{url}/", glob=False, recursive=False)) as entries:
            if next(entries, None) or is_bucket:
                return _directory(self._strip_protocol(path))
        raise NotFoundError(f"{shown(url)} is neither an object nor a folder: check the path")

    def ls(self, path: str, detail: bool = True, *, prefix: str = "", **options: Any) -> list[Any]:
        own_name = self._strip_protocol(path)
        start = f"{self._url(path, options)}/{prefix or ''}"
        entries = self.client.scan(start, glob=False, recursive=False)
        found = [info for info in map(self._describe, entries) if info["name"] != own_name]
        if not found and (info := self.info(path))["type"] == "file":
            found = [info]
        return found if detail else [info["name"] for info in found]

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        *,
        prefix: str = "",
        **options: Any,
    ) -> Any:
        """With no ``maxdepth`` it is one listing, and not one for each folder."""
        root, url = self._strip_protocol(path), self._url(path, options)
        found: dict[str, _Info] = {}
        if maxdepth is not None:
            for name, info in super().find(path, maxdepth, withdirs, True, **options).items():
                if not prefix or name.startswith(f"{root}/{prefix}"):
                    found[name] = info
            return found if detail else [*found]
        with suppress(NotFoundError):
            for entry in self.client.scan(f"{url}/{prefix or ''}", glob=False):
                info = self._describe(entry)
                if withdirs or info["type"] == "file":
                    found[info["name"]] = info
                parent = info["name"].rpartition("/")[0]
                while withdirs and len(parent) >= len(root) and parent not in found:
                    found[parent] = _directory(parent)
                    parent = parent.rpartition("/")[0]
            if not found and (info := self.info(path))["type"] == "file":
                found[root] = info
        return dict(sorted(found.items())) if detail else sorted(found)

    def walk(self, path: str, *args: Any, on_error: Any = "omit", **options: Any) -> Any:
        handler = _omit_if_absent if on_error == "omit" else on_error
        return super().walk(path, *args, on_error=handler, **options)

    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        # The "?" before a version would pass for a wildcard, which matches nothing.
        self._options.adding(options).check(self._object_url(path))
        return super().glob(path, maxdepth, **options)

    def exists(self, path: str, **options: Any) -> bool:
        return self._type(path, **options) is not None

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: str) -> bool:
        url = self._url(path)
        with suppress(BucketNotFoundError):  # As in s3fs and gcsfs, and as ``exists`` has it.
            return bool(parse_prefix(url).key) and self.client.exists(url)
        return False

    def modified(self, path: str, *, refresh: bool = False, **options: Any) -> datetime:
        info = self.client.stat(self._url(path, options), fresh=refresh)
        return datetime.fromtimestamp(info.modified_at or 0, UTC)

    def ukey(self, path: str) -> str:
        return self.client.stat(self._url(path)).etag

    def _type(self, path: str, **options: Any) -> str | None:
        try:
            return str(self.info(path, **options)["type"])
        except NotFoundError:
            return None

    # Reads

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        return self.client.read(self._url_to_read(path, options), start, end)

    def cat_ranges(
        self,
        paths: list[str],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **options: Any,
    ) -> Any:
        # Older releases of fsspec drop the options, and would read another version than was asked.
        for path in paths if options else ():
            self._url_to_read(path, options)
        return super().cat_ranges(paths, starts, ends, max_gap, on_error, **options)

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        """Several whole objects take one round trip, and their misses are fetched at once."""
        if options or not (recursive or isinstance(path, list) or has_magic(stringify_path(path))):
            return super().cat(path, recursive, on_error, **options)
        paths = self.expand_path(path, recursive=recursive)
        urls = [self._url_to_read(name, options) for name in paths]
        outcomes = self.client.read_many(urls, return_exceptions=True)
        bodies = {}
        for name, outcome in zip(paths, outcomes, strict=True):
            if isinstance(outcome, CacheProxyError):
                is_no_object = isinstance(outcome, NotFoundError | InvalidRequestError)
                if on_error == "omit" or (is_no_object and self.isdir(name)):
                    continue
                if on_error == "raise":
                    raise outcome
            bodies[name] = outcome
        return bodies

    def get_file(
        self, rpath: str, lpath: Any = None, callback: Any = DEFAULT_CALLBACK, **options: Any
    ) -> None:
        if lpath is None or isfilelike(lpath) or options.get("outfile") or self.isdir(rpath):
            super().get_file(rpath, lpath, callback, **options)
        else:
            _tell(callback, self.client.download_file(self._url_to_read(rpath, options), lpath))

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **options: Any) -> Any:
        file: Any
        if mode == "rb":
            file = self.client.open(self._url_to_read(path, options))
            file.size, file.details = file.info.size, self._describe(file.info)
        elif mode == "ab":
            file = self._open_to_append(*self._url_to_write(path, options), autocommit)
        elif mode in ("wb", "xb"):
            url, wanted = self._url_to_write(path, options, overwrite=mode == "wb")
            file = self._open_to_write(url, wanted, autocommit)
        else:
            raise InvalidRequestError(
                f"cannot open an object in mode {mode!r}: it is read or written whole, so use "
                "'r', 'w', 'x' or 'a'"
            )
        file.fs, file.path = self, path
        return file

    # Writes

    def pipe_file(
        self, path: str, value: Any = None, mode: str = "overwrite", **options: Any
    ) -> None:
        # s3fs and gcsfs name it so.
        value = options.pop("data", value)
        if self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb", **options) as file:
                file.write(value)
        else:
            url, wanted = self._url_to_write(path, options, overwrite=mode != "create")
            with _writes.writing(self.client, url, wanted) as writer:
                writer.write(value)

    def put_file(
        self,
        lpath: str,
        rpath: str,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        if self._intrans:
            condition = {"IfNoneMatch": "*"} if mode == "create" else {}
            super().put_file(lpath, rpath, callback, **options | condition)
        elif not os.path.isdir(lpath):
            url, wanted = self._url_to_write(rpath, options, overwrite=mode != "create")
            with open(lpath, "rb") as source:
                _tell(callback, _writes.upload(self.client, url, wanted, source))

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        source = self._url(path1, options)
        url, wanted = self._url_to_write(path2, options)
        # A move is a copy and a delete, so to let this pass would lose the object.
        if source == url:
            raise InvalidRequestError(f"cannot copy or move {shown(path1)} onto itself")
        if not self.isdir(path1):
            _writes.copy(self.client, source, url, wanted)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """fsspec's own drops the options."""
        if path1 != path2:
            self.copy(path1, path2, recursive, maxdepth, **options | {"on_error": "raise"})
            self.rm(path1, recursive, maxdepth)

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> None:
        for name in reversed(self.expand_path(path, recursive, maxdepth)):
            self.rm_file(name, **options)

    def rm_file(self, path: str, **options: Any) -> None:
        url = self._url(path, options)
        # The file system's own conditions are for its writes.
        Options().adding(options).check_unconditional(url)
        if self.isfile(path):
            self.client.delete(url)
        elif parse_prefix(url).key:
            self.client.delete(f"{url}/")  # The empty object that a console makes for a folder.

    def _open_to_write(self, url: str, wanted: WriteOptions, autocommit: bool) -> Any:
        if not wanted.overwrite and self.client.exists(url, fresh=True):
            raise _writes.already_there(url)
        if autocommit:
            return _writes.open_writer(self.client, url, wanted)
        # A bad value fails now, before the transaction has stored other files.
        _writes.headers_of(url, wanted)
        return StagedFile(url, partial(_writes.upload, self.client, url, wanted), autocommit=False)

    def _open_to_append(self, url: str, wanted: WriteOptions, autocommit: bool) -> StagedFile:
        if wanted.if_match is not None or not wanted.overwrite:
            raise InvalidRequestError(
                "an append sets its own condition: leave out IfMatch, IfNoneMatch and "
                "if_generation_match"
            )
        _writes.headers_of(url, wanted)
        self.client.check_write(url)
        size = 0
        with suppress(NotFoundError):
            size = self.client.stat(url, fresh=True).size
        store = partial(_writes.append, self.client, url, wanted)
        return StagedFile(url, store, autocommit=autocommit, start=size)


def _directory(name: str) -> _Info:
    return {"name": name, "type": "directory", "size": 0}


def _omit_if_absent(error: OSError) -> None:
    if not isinstance(error, NotFoundError):
        raise error


def _tell(callback: Any, moved: ObjectInfo) -> None:
    # None is the default of gcsfs.
    if callback is not None:
        callback.set_size(moved.size)
        callback.relative_update(moved.size)
