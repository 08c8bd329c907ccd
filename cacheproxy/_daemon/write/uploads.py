"""The spools of uploads that take several requests.

The origin holds the upload itself. One that is unknown here, as after a restart, goes on all the
same, and only less of it stays cached.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile

from cacheproxy._daemon.write.spool import Spool, SpoolRoom
from cacheproxy._protocol.urls import ObjectUrl

# An upload with no request for this long gives its disk space to whoever needs it.
_EVICTABLE_AFTER_S = 5.0
# After this long it is forgotten.
SPOOL_IDLE_S = 15 * 60.0
_MAX_UPLOADS = 10_000


@dataclass(slots=True)
class _Upload:
    # The bytes of an upload that comes in order.
    session: Spool
    # By number: the origin's tag for the part, and its bytes.
    parts: dict[int, tuple[str, Spool]] = field(default_factory=dict)
    largest_part_bytes: int = 0
    used_at: float = 0.0
    requests: int = 0

    def spools(self) -> list[Spool]:
        return [self.session, *(spool for _, spool in self.parts.values())]


class Uploads:
    def __init__(self, room: SpoolRoom, clock: Callable[[], float]) -> None:
        self._room = room
        self._clock = clock
        # The least recently used comes first.
        self._uploads: dict[tuple[ObjectUrl, str], _Upload] = {}
        # Those that may hold files and have no request under way, in the same order.
        self._idle: dict[tuple[ObjectUrl, str], _Upload] = {}
        self._changing: Counter[ObjectUrl] = Counter()
        room.on_shortage = self.evict_idle

    @contextmanager
    def new_part(
        self, url: ObjectUrl, upload_id: str, number: int, size: int, offset: int | None = None
    ) -> Iterator[Spool]:
        """A spool for one attempt at a part."""
        with self._request(url, upload_id) as upload:
            upload.largest_part_bytes = max(upload.largest_part_bytes, size)
            if offset is None:
                # Nearly every client makes all parts but the last of one size.
                offset = (number - 1) * upload.largest_part_bytes
            with closing(Spool(self._room, str(url), offset)) as spool:
                yield spool

    def keep_part(
        self, url: ObjectUrl, upload_id: str, number: int, tag: str, spool: Spool
    ) -> None:
        """The origin has taken the part, and calls it ``tag``."""
        parts = self._use(url, upload_id).parts
        if number in parts:
            parts[number][1].close()
        kept = Spool(self._room, str(url))
        kept.take_from(spool)
        parts[number] = tag.strip('"'), kept

    def join(self, url: ObjectUrl, upload_id: str, parts: Iterable[tuple[int, str]]) -> Spool:
        """End an upload that the origin has joined from these numbers and tags.

        The result stops at the first part that did not pass through here, whose size is unknown.
        """
        held = self._use(url, upload_id).parts
        joined = Spool(self._room, str(url))
        for number, tag in parts:
            if number not in held or held[number][0] != tag.strip('"'):
                break
            joined.take_from(held.pop(number)[1])
        self.drop(url, upload_id)
        return joined

    @contextmanager
    def session(self, url: ObjectUrl, upload_id: str) -> Iterator[Spool]:
        """For one request of an upload that comes in order: the spool of all its bytes so far."""
        with self._request(url, upload_id) as upload:
            try:
                yield upload.session
            finally:
                upload.session.pause()

    def drop(self, url: ObjectUrl, upload_id: str) -> None:
        self._idle.pop((url, upload_id), None)
        if (upload := self._uploads.pop((url, upload_id), None)) is not None:
            for spool in upload.spools():
                spool.close()

    def evict_idle(self) -> None:
        """Their writers have most likely died. One that comes back can still finish."""
        used_by = self._clock() - _EVICTABLE_AFTER_S
        for key, _ in list(takewhile(lambda it: it[1].used_at <= used_by, self._idle.items())):
            if key[0] not in self._changing:
                for spool in self._idle.pop(key).spools():
                    spool.evict()

    @contextmanager
    def finishing(self, urls: tuple[ObjectUrl, ...]) -> Iterator[None]:
        """Around a request that may end uploads to these. The origin can take minutes."""
        self._changing.update(urls)
        try:
            yield
        finally:
            self._changing -= Counter(urls)

    def expire(self, idle_s: float = SPOOL_IDLE_S) -> None:
        used_by = self._clock() - idle_s
        for key in [key for key, upload in self._uploads.items() if upload.used_at <= used_by]:
            self.drop(*key)

    @contextmanager
    def _request(self, url: ObjectUrl, upload_id: str) -> Iterator[_Upload]:
        upload = self._use(url, upload_id)
        upload.requests += 1
        self._idle.pop((url, upload_id), None)
        try:
            yield upload
        finally:
            upload.requests -= 1
            if self._uploads.get((url, upload_id)) is upload:
                self._use(url, upload_id)
                if not upload.requests:
                    self._idle[url, upload_id] = upload
            else:
                upload.session.close()

    def _use(self, url: ObjectUrl, upload_id: str) -> _Upload:
        upload = self._uploads.pop((url, upload_id), None) or _Upload(Spool(self._room, str(url)))
        if len(self._uploads) >= _MAX_UPLOADS:
            self.drop(*next(iter(self._uploads)))
        upload.used_at = self._clock()
        self._uploads[url, upload_id] = upload
        return upload
