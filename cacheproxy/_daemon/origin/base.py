"""The interface of an origin.

Each call is one attempt, with no deadline but the one for connecting: retries, hedges and the
other deadlines are the service's, which may cancel a call at any point. An origin does follow a
bucket to its region, and renews refused credentials once for all its callers. It raises only
``CacheProxyError``, and only a real 404 becomes ``NotFoundError``.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from cacheproxy._daemon.model import ListPage, ListQuery, ObjectInfo
from cacheproxy._daemon.origin.answer import Answer
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._protocol.urls import ObjectUrl


class Download(Protocol):
    """An answer whose headers have arrived. Its stored bytes come as they are, never unzipped."""

    # The size in here is the whole object's, also for a range.
    info: ObjectInfo

    @property
    def is_at_hand(self) -> bool:
        """Whether enough of the body has arrived that ``read`` does not wait."""

    async def read(self) -> bytes:
        """The next bytes, or none at the end. A cut body raises ``OriginUnavailableError``."""

    def close(self) -> None:
        """Give the connection back, or drop it if the body is unfinished. Safe to repeat."""


class WriteOptions(Struct, frozen=True, kw_only=True):
    # Under lower-case names: content-type, content-encoding, content-language,
    # content-disposition and cache-control.
    headers: tuple[tuple[str, str], ...] = ()
    # The user's own, without the store's prefix.
    metadata: tuple[tuple[str, str], ...] = ()
    # The ``ObjectInfo.version`` that must be current, or ``ABSENT``. None sets no condition.
    if_version: str | None = None


ABSENT = ""


class Written(NamedTuple):
    """The origin's word that it has a new version."""

    # As in ``ObjectInfo``.
    version: str
    etag: str
    # Only if the answer says all that a stat would.
    info: ObjectInfo | None = None


class Upload(NamedTuple):
    """An object that is sent in parts."""

    # All that the origin needs to go on, even after a restart of the daemon. It comes back from
    # a client, so it must not be able to name a host, or an object other than the upload's own.
    id: str
    # False if each part must wait for the one before it.
    parallel: bool = True


class Part(NamedTuple):
    # From 1 to 10,000. All but the last part have a multiple of 256 KiB, and at least 5 MiB.
    number: int
    offset: int
    size: int
    # What ``put_part`` returned. Empty until then.
    tag: str = ""


class OriginWriter(Protocol):
    """Writes in terms that hold for every store. An ``md5`` is base64, for the origin to check.

    A condition that does not hold raises ``PreconditionFailedError``, and an upload that the
    origin does not know raises ``UploadNotFoundError``.
    """

    async def put(
        self, url: ObjectUrl, body: RequestBody, options: WriteOptions, md5: str | None
    ) -> Written:
        """Store a whole object. The body's size is known."""

    async def delete(self, url: ObjectUrl) -> None:
        """It is no error if the object is absent."""

    async def start_upload(self, url: ObjectUrl, options: WriteOptions) -> Upload: ...

    async def put_part(
        self, url: ObjectUrl, upload_id: str, part: Part, body: RequestBody, md5: str | None
    ) -> str:
        """Store a part, and return its tag. It may be sent again. Even the last commits nothing."""

    async def finish_upload(
        self, url: ObjectUrl, upload_id: str, parts: Sequence[Part], options: WriteOptions
    ) -> Written:
        """Join the parts, which are in order. ``options`` are those of the start."""

    async def abort_upload(self, url: ObjectUrl, upload_id: str) -> None:
        """Leave nothing of the upload. It is no error if it is gone already."""


class Origin(Protocol):
    @property
    def writer(self) -> OriginWriter: ...

    def start_get(self, url: ObjectUrl) -> Answer | None:
        """Send the first request of ``get(url)``, if that needs no wait."""

    def info_of_whole(self, answer: Answer, url: ObjectUrl, size: int) -> ObjectInfo | None:
        """Of a 200 to that. None if only ``get`` can tell what its body is."""

    async def get(
        self, url: ObjectUrl, start: int = 0, end: int | None = None, version: str | None = None
    ) -> Download:
        """Start to read at exactly ``start``, even from a server that ignores ranges.

        With the defaults no range is sent. ``end`` may lie past the object's end; a ``start``
        that does raises ``RangeNotSatisfiableError``. If ``version`` is given and is not the
        current one, this raises ``ObjectChangedError``, even if the server ignores conditions.
        """

    async def stat(self, url: ObjectUrl) -> ObjectInfo:
        """The current version, without its body."""

    async def list_page(self, asked: ListQuery) -> ListPage:
        """One page of keys in the order of their UTF-8 bytes."""

    async def close(self) -> None: ...
