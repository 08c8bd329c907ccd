"""The client's public methods. Each checks its arguments and hands over to one module."""

import builtins
import io
import logging
import os
import shutil
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, overload

from cacheproxy._client import (
    arguments,
    contents,
    files,
    listing,
    paths,
    transfer,
    unplanned,
    uploads,
)
from cacheproxy._client.address import find_address
from cacheproxy._client.arguments import Entry, WireEntry
from cacheproxy._client.batches import read_batch
from cacheproxy._client.contents import Pin, Source
from cacheproxy._client.direct import Direct
from cacheproxy._client.direct_blocks import DirectRanges
from cacheproxy._client.files import ObjectFile
from cacheproxy._client.jobs import Job, wire_entries
from cacheproxy._client.lease import Lease, Leases
from cacheproxy._client.listing import Folder
from cacheproxy._client.objects import ObjectInfo, RemoteObject
from cacheproxy._client.shared import bare_path, held_path
from cacheproxy._client.stream import Stream
from cacheproxy._client.tokens import find_token
from cacheproxy._client.transfer import Transferred
from cacheproxy._client.transport import Transport
from cacheproxy._client.writing import ObjectWriter, TextWriter
from cacheproxy._protocol.errors import (
    BucketNotFoundError,
    CacheProxyError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
)
from cacheproxy._protocol.globs import is_glob, no_match
from cacheproxy._protocol.urls import parse_prefix, shown

_log = logging.getLogger("cacheproxy")


class Evicted(NamedTuple):
    """What ``Client.evict`` removed."""

    objects: int
    bytes: int


class Client:
    """Reads and writes ``s3://`` and ``gs://`` objects through a cacheproxy daemon.

    One client may be shared by threads, inherited by a fork and pickled.

    Args:
        url: The daemon. By default ``$CACHEPROXY_URL``, then ``http://127.0.0.1:8470``.
        token: The daemon's token. By default ``$CACHEPROXY_TOKEN``, then the text of the file
            ``$CACHEPROXY_TOKEN_FILE``.
        timeout: Seconds for which the daemon may send nothing. Keep it above the daemon's own
            deadline for the origin, whose error says more.
        reconnect_timeout: Seconds to wait for a daemon that has answered before to come back.
        direct: Whether to read the daemon's files in place where that is possible and quicker.
            By default it is on, unless ``$CACHEPROXY_DIRECT_READS`` is 0.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float = 60.0,
        reconnect_timeout: float = 60.0,
        direct: bool | None = None,
    ) -> None:
        self._transport = Transport(
            find_address(url),
            arguments.seconds("timeout", timeout),
            arguments.seconds("reconnect_timeout", reconnect_timeout, zero_allowed=True),
            token=find_token(token),
        )
        self._direct = Direct(self._transport, direct)
        self._ranges = DirectRanges(self._direct)
        self._leases = Leases()

    def __repr__(self) -> str:
        return f"Client({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        """The daemon's address."""
        return str(self._transport.address)

    def close(self) -> None:
        """Close the idle connections. Jobs run on, and a later call connects again."""
        self._ranges.report()
        self._transport.close()

    def read(
        self,
        url: str,
        start: int | None = None,
        end: int | None = None,
        *,
        fresh: bool = False,
        job: Job | str | None = None,
    ) -> bytes:
        """The object's ``body[start:end]``, by Python's rules for a slice.

        So ``read(url, -8)`` is the last 8 bytes, and a range past the end gives ``b""``. ``fresh``
        makes the daemon ask the origin whether its copy is current. ``job`` may be a job's name.
        """
        name = self._before_read(job, [url])
        body = None
        if start is None and end is None:
            body = self._read_whole(url, fresh, name)
        elif not fresh and (bounds := arguments.forward_range(url, start, end)):
            body = self._ranges.read(url, *bounds, name)
        if body is None:
            body = self._remote(url, fresh, name).read(start, end)
        self._after_read(name, url)
        return body

    def readinto(
        self,
        url: str,
        buffer: Any,
        start: int | None = None,
        end: int | None = None,
        *,
        fresh: bool = False,
        job: Job | str | None = None,
    ) -> int:
        """Like ``read``, but straight into the front of ``buffer``. Returns the count of bytes.

        Any writable, contiguous buffer will do. One that is too small raises and stays untouched.
        After any other error its contents are undefined.
        """
        with arguments.writable_bytes(buffer) as view:
            name = self._before_read(job, [url])
            length = None
            if not fresh and (bounds := arguments.forward_range(url, start, end)):
                length = self._ranges.readinto(url, view, *bounds, name)
            if length is None:
                length = self._remote(url, fresh, name).readinto(view, start, end)
        self._after_read(name, url)
        return length

    @overload
    def read_many(
        self,
        urls: Iterable[Entry],
        *,
        fresh: bool = False,
        job: Job | str | None = None,
        return_exceptions: Literal[False] = False,
    ) -> builtins.list[bytes]: ...

    @overload
    def read_many(
        self,
        urls: Iterable[Entry],
        *,
        fresh: bool = False,
        job: Job | str | None = None,
        return_exceptions: bool,
    ) -> builtins.list[bytes | CacheProxyError]: ...

    def read_many(
        self,
        urls: Iterable[Entry],
        *,
        fresh: bool = False,
        job: Job | str | None = None,
        return_exceptions: bool = False,
    ) -> builtins.list[Any]:
        """The body of each URL or ``(url, start, end)``, in order. Misses are fetched concurrently.

        The first failure raises, or with ``return_exceptions`` each stands in its body's place.
        """
        batch = arguments.batch_entries(urls)
        if not batch:
            return []
        name = self._before_read(job, batch)
        bodies: builtins.list[bytes | CacheProxyError | None] = [None] * len(batch)
        if fresh:
            self._ranges.forget()
        else:
            bodies[:] = self._direct.read_many(batch, name)
        places = [place for place, body in enumerate(bodies) if body is None]
        rest = [batch[place] for place in places]
        with closing(read_batch(self._transport, rest, fresh=fresh, job=name)) as outcomes:
            for place, outcome in zip(places, outcomes, strict=True):
                if not return_exceptions and isinstance(outcome, CacheProxyError):
                    raise outcome
                bodies[place] = outcome
        self._after_read(name, arguments.to_wire(batch[-1]))
        return bodies

    def stat(self, url: str, *, fresh: bool = False) -> ObjectInfo:
        """The object's size, ETag and time of change."""
        return self._remote(url, fresh).stat()

    def checksums(self, url: str, *, fresh: bool = False) -> dict[str, str]:
        """Those that the origin keeps of the whole object, in base64, by algorithm. Maybe none."""
        return self._remote(url, fresh).checksums()

    def exists(self, url: str, *, fresh: bool = False) -> bool:
        """False only if the origin says that the object is absent. Other failures raise."""
        try:
            self.stat(url, fresh=fresh)
        except BucketNotFoundError:
            raise
        except NotFoundError:
            return False
        return True

    @overload
    def open(
        self,
        url: str,
        mode: Literal["rb"] = "rb",
        *,
        fresh: bool = False,
        job: Job | str | None = None,
    ) -> ObjectFile: ...

    @overload
    def open(
        self,
        url: str,
        mode: Literal["r", "rt"],
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        fresh: bool = False,
        job: Job | str | None = None,
    ) -> io.TextIOWrapper: ...

    @overload
    def open(
        self,
        url: str,
        mode: Literal["wb", "xb"],
        *,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        if_match: str | None = None,
    ) -> ObjectWriter: ...

    @overload
    def open(
        self,
        url: str,
        mode: Literal["w", "wt", "x", "xt"],
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        if_match: str | None = None,
    ) -> io.TextIOWrapper: ...

    def open(
        self,
        url: str,
        mode: str = "rb",
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        fresh: bool = False,
        job: Job | str | None = None,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        if_match: str | None = None,
    ) -> ObjectFile | ObjectWriter | io.TextIOWrapper:
        """A seekable file of the object's present version, or a file that replaces it on close.

        Nothing is stored if the ``with`` block raises. Mode ``x`` stores only a new object, and
        ``if_match`` replaces only the version with that ETag. Text is UTF-8 unless you say.
        ``metadata`` must be printable ASCII. ``ObjectFile`` and ``ObjectWriter`` have the rest.
        """
        if mode in ("rb", "wb", "xb") and (encoding, errors, newline) != (None, None, None):
            raise InvalidRequestError("encoding, errors and newline are for text: drop the 'b'")
        if mode in ("wb", "xb", "w", "wt", "x", "xt"):
            headers = uploads.write_headers(url, content_type, metadata, "w" in mode, if_match)
            self.check_write(url)
            writer = ObjectWriter(uploads.Upload(self._transport, url, headers))
            return writer if "b" in mode else TextWriter(writer, encoding, errors, newline)
        if (content_type, metadata, if_match) != (None, None, None):
            raise InvalidRequestError("content_type, metadata and if_match are for mode 'wb'")
        name = self._before_read(job, [url])
        remote = self._remote(url, fresh, name)
        file = files.open_file(remote, self._direct, mode, encoding, errors, newline)
        self._after_read(name, url)
        return file

    def write(
        self,
        url: str,
        data: Any,
        *,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        overwrite: bool = True,
        if_match: str | None = None,
    ) -> ObjectInfo:
        """Store bytes, or any other buffer, and return once the origin has them."""
        mode: Literal["wb", "xb"] = "wb" if overwrite else "xb"
        with self.open(
            url, mode, content_type=content_type, metadata=metadata, if_match=if_match
        ) as file:
            file.write(data)
        return file.info

    def delete(self, url: str) -> None:
        """Delete one object at the origin. It is no error if it is absent."""
        uploads.delete(self._transport, url)

    def check_write(self, url: str) -> None:
        """Raise unless the daemon's ``--allow-write`` covers this object or prefix."""
        uploads.check_write(self._transport, url)

    def copy(self, source: str, url: str) -> ObjectInfo:
        """Copy the origin's current bytes, also between stores. They pass through this process.

        The metadata is not copied.
        """
        with (
            self.open(source, fresh=True) as original,
            self.open(url, "wb", content_type=transfer.guess_type(url)) as file,
        ):
            file.expect_size(original.info.size)
            shutil.copyfileobj(original, file, transfer.COPY_BYTES)
        return file.info

    def upload_file(
        self,
        path: str | os.PathLike[str],
        url: str,
        *,
        overwrite: bool = True,
        if_match: str | None = None,
    ) -> ObjectInfo:
        """Store one file as ``url``, with a content type that suits the key's suffix."""
        mode: Literal["wb", "xb"] = "wb" if overwrite else "xb"
        content_type = transfer.guess_type(arguments.url_text(url))
        with (
            open(path, "rb") as original,
            self.open(url, mode, content_type=content_type, if_match=if_match) as file,
        ):
            file.expect_size(os.fstat(original.fileno()).st_size)
            shutil.copyfileobj(original, file, transfer.COPY_BYTES)
        return file.info

    def download_file(
        self,
        url: str,
        path: str | os.PathLike[str],
        *,
        fresh: bool = False,
        job: Job | str | None = None,
    ) -> ObjectInfo:
        """Save one object as ``path``, which appears whole or not at all."""
        remote = self._remote(url, fresh, self._before_read(job, [url]))
        with paths.replacing(path) as file:
            return remote.copy_to(file)

    def upload(self, path: str | os.PathLike[str], url: str) -> Transferred:
        """Store a file, or everything in a folder under the prefix ``url``.

        A file keeps its name if ``url`` ends in a slash. Links are followed, and sockets and pipes
        are skipped. A broken link, or a name that cannot be a key, stops it before anything is
        sent. Any later failure stops the rest.
        """
        return transfer.upload(self, Path(path), url)

    def download(self, url: str, path: str | os.PathLike[str]) -> Transferred:
        """Save an object, or all that a folder or glob holds. No key can lead out of ``path``.

        An object keeps its name if ``path`` is a folder or ends in a slash. Keys that cannot be
        files there are left out, and once the rest is copied, ``InvalidRequestError`` counts them.
        """
        return transfer.download(self, url, path)

    def local_path(
        self,
        url: str,
        *,
        shared: bool = False,
        folder: str | os.PathLike[str] | None = None,
        fresh: bool = False,
        job: Job | str | None = None,
    ) -> AbstractContextManager[str]:
        """A context manager that gives the path of a temporary copy, with the key's suffix.

        With ``shared`` it is the cached file itself, read-only, and held until the block ends.
        Where that cannot be had it is a read-only copy.
        """
        url, name = arguments.url_text(url), self._before_read(job, [url])
        copy = files.temporary_copy(self._remote(url, fresh, name), url, folder)
        if not shared:
            return copy
        transport = self._transport if self._direct.is_enabled else None
        return held_path(transport, {"url": url, "fresh": bool(fresh), "job": name}, copy)

    def list(
        self, prefix_or_glob: str, *, glob: bool = True, strict: bool = False
    ) -> builtins.list[str]:
        """The URLs under a prefix, or that match a glob, in key order.

        The empty objects that consoles make to stand for folders are left out. If nothing matches,
        or only some members of the braces do, it logs a warning, or with ``strict`` raises
        ``NotFoundError``. With ``glob=False`` the text is a plain prefix, and nothing is logged.
        """
        parse_prefix(arguments.url_text(prefix_or_glob))
        entries = listing.scan(
            self, prefix_or_glob, glob=glob, recursive=True, strict=strict, markers=False
        )
        return [entry.url for entry in entries]

    def scan(
        self,
        prefix_or_glob: str,
        *,
        glob: bool = True,
        recursive: bool = True,
        strict: bool = False,
    ) -> Generator[ObjectInfo | Folder, None, None]:
        """A listing as it arrives, with sizes. Unless ``recursive``, one level and its folders.

        ``glob`` and ``strict`` are as for ``list``. The warning or error follows the last entry.
        """
        parse_prefix(arguments.url_text(prefix_or_glob))
        return listing.scan(
            self, prefix_or_glob, glob=glob, recursive=recursive, strict=strict, markers=True
        )

    def prefetch(
        self, urls: Iterable[Entry], *, paced: bool = False, label: str = "prefetch"
    ) -> Job:
        """Start a job that fetches ``urls`` in order, and return without waiting for a fetch.

        An entry is a URL or ``(url, start, end)``. By default all that fits is fetched. A
        ``paced`` job keeps ahead of its reader instead. ``label`` begins the job's unique name.
        """
        entries = wire_entries(urls)
        self._ranges.forget()
        lease = Lease(self._transport, label)
        try:
            lease.post(entries, paced=paced)
        except BaseException:
            lease.close()
            raise
        self._leases.add(lease)
        return Job(self._transport, lease.name, lease.newest.id, paced, lease)

    def stream(
        self, urls: Iterable[Entry], *, skip_missing: bool = False, label: str = "stream"
    ) -> Stream:
        """Iterate over ``(entry, body)`` in order, with prefetch. ``urls`` may be endless.

        An entry is a URL or ``(url, start, end)``, and comes back as it was given. One body is held
        at a time. An error ends the stream, after the objects before it. ``skip_missing`` leaves
        out absent objects instead, but an absent bucket still raises.
        """
        return Stream(self._transport, self._direct, urls, skip_missing=skip_missing, label=label)

    def evict(self, prefix: str, *, glob: bool = True, strict: bool = False) -> Evicted:
        """Drop the objects under a prefix, or that match a glob, from the cache.

        The origin is not asked. A pinned object stays, and is rechecked at its next read.
        ``glob`` and ``strict`` are as for ``list``.
        """
        parse_prefix(arguments.url_text(prefix))
        request = {"prefix": prefix} if glob else {"prefix": prefix, "glob": False}
        fields = self._transport.call_slow("POST", "/v1/evict", request)
        if "pinned" in fields:
            _log.warning("%d of the objects stay, since they are pinned", fields["pinned"])
        elif not fields["objects"]:
            shortfall = no_match(prefix, as_glob=glob and is_glob(prefix), what="cached object")
            listing.report(shortfall, glob=glob, strict=strict)
        return Evicted(fields["objects"], fields["bytes"])

    def pin(
        self, prefix_or_glob_or_urls: Source, name: str | None = None, *, glob: bool = True
    ) -> Pin:
        """Fetch the objects that are there now, and keep them from eviction, also after a restart.

        It replaces any pin of that ``name``, which by default is the prefix or glob. One that
        cannot fit raises ``DoesNotFitError`` before anything is fetched or evicted. Objects that
        fail log a warning, and leave ``complete`` false.
        """
        default_name, patterns, urls = contents.named(prefix_or_glob_or_urls)
        name = default_name if name is None else name
        job = contents.start_pin(self._transport, name, patterns, urls, glob=glob)
        job.wait()
        contents.end_warm_up(self._transport, job)
        for pin in self.pins():
            if pin.name == name:
                return pin
        raise ConflictError(f"the pin {shown(name)} was ended meanwhile: pin it again")

    def unpin(self, name: Source) -> Pin:
        """End a pin, given by its name or as it was to ``pin``. Its objects stay until evicted."""
        return contents.unpin(self._transport, contents.named(name)[0])

    def pins(self) -> builtins.list[Pin]:
        """The pins by name, each with how much of it is cached."""
        return contents.pins(self._transport)

    def status(self) -> dict[str, Any]:
        """The daemon's ``/v1/status``: its cache, reads, origins and jobs."""
        self._ranges.report()
        status: dict[str, Any] = self._transport.call("GET", "/v1/status")
        return status

    def _remote(self, url: str, fresh: bool, job: str | None = None) -> RemoteObject:
        if fresh:
            # The file of a version that proves replaced goes a moment after the answer.
            self._ranges.forget()
        return RemoteObject(self._transport, url, fresh=fresh, job=job)

    def _read_whole(self, url: str, fresh: bool, job: str | None) -> bytes:
        remote, body = self._remote(url, fresh, job), None
        if self._direct.expects_large and not fresh:
            (body,) = self._direct.read([url], job)
        if body is None:
            body = remote.read(None, None)
        self._direct.note_size(len(body))
        return body

    def _bare_path(self, url: str, siblings: Sequence[str]) -> str | None:
        """For a ``Path``. None if it must make a copy."""
        if not self._direct.is_enabled:
            return None
        self._before_read(None, [url])
        return bare_path(self._transport, url, siblings)

    def _before_read(self, job: Job | str | None, entries: Sequence[Entry]) -> str | None:
        """The job's name. If the trainer has paused, the job may have expired meanwhile."""
        self._leases.keep_alive()
        unplanned.watch.note_reads(self._transport, entries)
        if job is None:
            return None
        return job.name if isinstance(job, Job) else arguments.job_name(job)

    def _after_read(self, job: str | None, entry: WireEntry) -> None:
        """The read may have met a new daemon, which should start to prefetch now."""
        self._leases.note_read(job, entry)
        self._leases.keep_alive()
