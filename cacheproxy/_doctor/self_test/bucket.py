"""The reads that checks make, each with a deadline and retries."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TypeVar

from cacheproxy._daemon.model import ListPage, ListQuery, ObjectInfo
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.origin.gcs.requests import object_path
from cacheproxy._daemon.origin.refusals import Refusal
from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._doctor.origin import retried
from cacheproxy._protocol.errors import NotFoundError
from cacheproxy._protocol.urls import ObjectUrl

T = TypeVar("T")

PAGE_KEYS = 100
_SLOWEST_BYTES_PER_S = 100_000


class Bucket:
    def __init__(self, origin: Origin, prefix: ObjectUrl, timeout_s: float) -> None:
        self.origin = origin
        self.prefix = prefix
        self.timeout_s = timeout_s

    def url(self, key: str) -> ObjectUrl:
        return self.prefix._replace(key=key)

    def timeout_for(self, body_bytes: int) -> float:
        return self.timeout_s + body_bytes / _SLOWEST_BYTES_PER_S

    async def ask(self, call: Callable[[], Awaitable[T]], body_bytes: int = 0) -> T:
        return await retried(call, self.prefix, self.timeout_for(body_bytes))

    async def page(self, query: ListQuery) -> ListPage:
        return await self.ask(lambda: self.origin.list_page(query))

    async def first_page(self, query: ListQuery, most_requests: int = 3) -> ListPage:
        """The first that is not empty, since a store may send a token and nothing else."""
        for _ in range(most_requests):
            page = await self.page(query)
            if page.objects or page.prefixes or page.next_token is None:
                break
            query = query._replace(token=page.next_token)
        return page

    async def stat(self, key: str) -> ObjectInfo:
        return await self.ask(lambda: self.origin.stat(self.url(key)))

    async def exists(self, key: str) -> bool:
        try:
            await self.stat(key)
        except NotFoundError:
            return False
        return True

    async def read(
        self, key: str, start: int = 0, end: int | None = None, version: str | None = None
    ) -> tuple[ObjectInfo, bytes]:
        async def attempt() -> tuple[ObjectInfo, bytes]:
            with closing(await self.origin.get(self.url(key), start, end, version)) as download:
                pieces = []
                while piece := await download.read():
                    pieces.append(piece)
                return download.info, b"".join(pieces)

        return await self.ask(attempt, 0 if end is None else end - start)

    async def status_of_range(self, key: str) -> int:
        """The server's own, for the second byte. ``Origin.get`` hides that a range was ignored."""
        origin, url, headers = self.origin, self.url(key), {"range": "bytes=1-1"}

        async def attempt() -> int:
            if isinstance(origin, GcsOrigin):
                path, zipped = f"/download{object_path(url)}", {"accept-encoding": "gzip"}
                answer = await origin.requests.send("GET", path, headers | zipped, {"alt": "media"})
                if isinstance(answer, Refusal):
                    raise origin.requests.explain(answer, url)
            else:
                answer = await as_s3(origin).requests.ask("GET", url, headers, {})
            answer.close()
            return answer.status

        return await self.ask(attempt)
