"""Objects in the order of an iterable, with the manifest kept ahead of the reader.

There is no thread. Between batches the reader's own call takes more URLs from the iterable, for a
bounded time, and the daemon fetches while the trainer computes.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, Self

from cacheproxy._client.arguments import Entry, checked_entry, each_of, to_wire
from cacheproxy._client.batches import Outcome, read_batch
from cacheproxy._client.direct import Direct
from cacheproxy._client.grants import Grant
from cacheproxy._client.lease import Lease
from cacheproxy._client.manifest import PART_ENTRIES
from cacheproxy._client.transport import Transport
from cacheproxy._protocol.errors import CacheProxyError, NotFoundError
from cacheproxy._protocol.limits import MAX_LOCATE_URLS

LEAD_ENTRIES = 4096
# A list is in memory anyway, and its whole order lets the daemon evict what is needed latest.
_LIST_LEAD_ENTRIES = 2_000_000
_MIN_EXTENSION_ENTRIES = 1024

_FIRST_PULL_S = 0.02
_PULL_S = 0.2

_MAX_BATCH_URLS = 256
_BATCH_BYTES = 32 * 2**20
# A grant that is asked for ahead must outlast two runs.
_QUICK_RUN_S = 0.15


class _Lookahead:
    """The entries that were taken from the iterable and are not yet read."""

    def __init__(self, urls: Iterable[Entry]) -> None:
        self.pending: deque[Entry] = deque()
        # The same, as the caller wrote them.
        self._given: deque[Entry] = deque()
        self.ended = False
        # What the iterable raised, or its first bad entry. It is due after those before it.
        self.failure: Exception | None = None
        self._source = each_of(urls)
        self._lead = _LIST_LEAD_ENTRIES if isinstance(urls, list | tuple) else LEAD_ENTRIES

    def pull(self, budget_s: float) -> list[Entry]:
        """Take more entries if the lead has shrunk, and return them."""
        wanted = min(self._lead - len(self.pending), PART_ENTRIES)
        if self.ended or wanted < _MIN_EXTENSION_ENTRIES:
            return []
        pulled: list[Entry] = []
        deadline = time.monotonic() + budget_s
        try:
            for entry in self._source:
                pulled.append(checked_entry(entry))
                self._given.append(entry)
                if len(pulled) == wanted or time.monotonic() > deadline:
                    break
            else:
                self.ended = True
        except Exception as error:
            self.ended, self.failure = True, error
        self.pending.extend(pulled)
        return pulled

    def pop(self) -> Entry:
        """The next entry, as it was given."""
        self.pending.popleft()
        return self._given.popleft()

    def peek(self, limit: int) -> list[Entry]:
        """The next batch. Most is left for later, so that a slow iterable builds a lead too."""
        share = len(self.pending) if self.ended else -(-len(self.pending) // 4)
        return list(islice(self.pending, min(limit, share)))

    def after(self, count: int, limit: int) -> list[Entry]:
        return list(islice(self.pending, count, count + limit))


class _Ahead(NamedTuple):
    """A request for the files of the run after the present one."""

    position: int
    entries: list[Entry]
    collect: Callable[[], Grant | None]


class _Feed:
    """The reads and the job behind a stream. It does not refer to it, so a drop is seen at once."""

    def __init__(
        self, transport: Transport, direct: Direct, urls: Iterable[Entry], label: str
    ) -> None:
        self.lease = Lease(transport, label)
        self._transport = transport
        self._direct = direct
        self._label = label
        self._lookahead = _Lookahead(urls)
        self._posted = False
        self._position = 0
        self._http_limit = 8
        # Its reads are not reported yet.
        self._grant: Grant | None = None
        self._ahead: _Ahead | None = None
        self._run_began_at = 0.0

    def outcomes(self) -> Generator[tuple[Entry, Outcome], None, None]:
        while batch := self._next_batch():
            if self._direct.is_usable:
                batch = yield from self._from_files(batch)
            if batch:
                self._report()
                yield from self._over_http(batch[: self._http_limit])
        if self._lookahead.failure is not None:
            raise self._lookahead.failure

    def close(self) -> None:
        if self._posted:
            self._report()
            self.lease.close()

    def _from_files(self, batch: list[Entry]) -> Generator[tuple[Entry, bytes], None, list[Entry]]:
        """Read as far as one grant goes. Returns what must then come over HTTP."""
        direct, job = self._direct, self.lease.name
        used, self._grant = self._grant, None
        is_quick = _is_used_up(used) and time.monotonic() - self._run_began_at < _QUICK_RUN_S
        news, load = direct.conclude([used]), bool(used and (used.on_disk or used.loads))
        if (located := self._take_ahead()) is not None:
            batch, grant = located
        else:
            grant, news = direct.locate(batch, job, news, in_order=True, load=load), {}
        self._grant, self._run_began_at = grant, time.monotonic()
        self._keep_alive()
        following = self._lookahead.after(grant.count, MAX_LOCATE_URLS) if is_quick else []
        if following and grant.id and grant.count >= _MAX_BATCH_URLS:
            collect = direct.locate_ahead(following, job, news, load=load)
            self._ahead = _Ahead(self._position + grant.count, following, collect)
        else:
            direct.send(news)
        for entry in batch[: grant.count]:
            if (body := grant.read_next(entry)) is None:
                # The files after it are likely to have met the same fate.
                return [] if grant.on_disk else batch[grant.tried - 1 : grant.count]
            self._position += 1
            yield self._lookahead.pop(), body
            if time.monotonic() > grant.expires_at or not self.lease.owned:
                break
        return []

    def _take_ahead(self) -> tuple[list[Entry], Grant] | None:
        """What was asked for ahead, if it names the next files and still holds."""
        ahead, self._ahead = self._ahead, None
        if ahead is None or (grant := ahead.collect()) is None or grant.id is None:
            return None
        holds = ahead.position == self._position and time.monotonic() < grant.expires_at
        return (ahead.entries, grant) if holds else None

    def _over_http(self, batch: Sequence[Entry]) -> Generator[tuple[Entry, Outcome], None, None]:
        batch_bytes = 0
        with closing(read_batch(self._transport, batch, job=self.lease.name)) as outcomes:
            for outcome in outcomes:
                batch_bytes += len(outcome) if isinstance(outcome, bytes) else 0
                entry = self._lookahead.pop()
                self._position += 1
                self._keep_alive()
                yield entry, outcome
        fitting = _BATCH_BYTES * len(batch) // max(1, batch_bytes)
        self._http_limit = max(1, min(2 * self._http_limit, fitting, _MAX_BATCH_URLS))

    def _next_batch(self) -> list[Entry]:
        if not self.lease.owned:
            # A forked child reads on under a job of its own.
            self._take_ahead()
            self.lease, self._posted, self._grant = Lease(self._transport, self._label), False, None
        pulled = self._lookahead.pull(_PULL_S if self._posted else _FIRST_PULL_S)
        if self._posted:
            self._keep_alive()
            self.lease.extend(map(to_wire, pulled))
        elif self._lookahead.pending:
            self._posted, self._position = True, 0
            self.lease.post(map(to_wire, self._lookahead.pending), paced=True)
        return self._lookahead.peek(
            MAX_LOCATE_URLS if _is_used_up(self._grant) else _MAX_BATCH_URLS
        )

    def _report(self) -> None:
        self._take_ahead()
        used, self._grant = self._grant, None
        if self.lease.owned:
            self._direct.send(self._direct.conclude([used]))

    def _keep_alive(self) -> None:
        if self.lease.owned:
            self.lease.mark_read(self._position)
            self.lease.keep_alive()


def _is_used_up(grant: Grant | None) -> bool:
    """A reader that gets through whole grants is quick enough to feel each round trip."""
    return grant is not None and grant.tried >= _MAX_BATCH_URLS


class Stream(Iterator[tuple[Any, bytes]]):
    """What ``Client.stream`` returns: an iterator of ``(entry, body)``, for one thread at a time.

    Its job ends when it is exhausted, fails, is closed or is dropped.
    """

    skipped: int
    """How many missing objects were left out so far."""

    def __init__(
        self,
        transport: Transport,
        direct: Direct,
        urls: Iterable[Entry],
        *,
        skip_missing: bool,
        label: str,
    ) -> None:
        self.skipped = 0
        self._skip_missing = skip_missing
        self._feed = _Feed(transport, direct, urls, label)
        self._outcomes = self._feed.outcomes()
        weakref.finalize(self, self._feed.close)

    def __next__(self) -> tuple[Any, bytes]:
        try:
            while True:
                entry, outcome = next(self._outcomes)
                if not isinstance(outcome, CacheProxyError):
                    return entry, outcome
                # A missing bucket is a slip in the URL, and no reason to skip a whole dataset.
                if not self._skip_missing or type(outcome) is not NotFoundError:
                    raise outcome
                self.skipped += 1
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop reading, and end the job."""
        self._outcomes.close()
        self._feed.close()
