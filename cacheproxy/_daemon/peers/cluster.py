"""This node among its peers: who is there, who owns a block, and what to ask of that owner.

Blocks are placed among the members that this node can reach. A slow one keeps its share, which
comes from the origin meanwhile. Nodes need not agree: an owner declines what is not its own.
"""

import asyncio
import logging
import os
import secrets
import ssl
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.counters import PeerCounters
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.client import OriginClient
from cacheproxy._daemon.peers import members, messages
from cacheproxy._daemon.peers.link import Link
from cacheproxy._daemon.peers.messages import Hello
from cacheproxy._daemon.peers.transfer import PeerTransfer
from cacheproxy._daemon.policy.freshness import LONG_AGO, Freshness
from cacheproxy._daemon.policy.news import News
from cacheproxy._daemon.policy.placement import Placement
from cacheproxy._daemon.status import ClusterStatus, PeerStatus
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.access import origin_name
from cacheproxy._protocol.endpoints import is_loopback
from cacheproxy._protocol.errors import ConflictError, InvalidRequestError, StartupError

log = logging.getLogger(__name__)

_LOOK_UP_EVERY_S = 5.0
# Among the sources of a key, beside the peers' URLs.
_ORIGIN = "origin"


class Membership(NamedTuple):
    # As in ``--peers``: URLs, or one ``dns:NAME:PORT``, or ``auto``.
    peers: tuple[str, ...]
    advertise: str | None
    # Where this daemon listens.
    url: str
    tls_cert: Path | None
    token: str | None


class Cluster:
    def __init__(
        self,
        membership: Membership,
        endpoints: Mapping[str, str],
        freshness: Freshness,
        counters: PeerCounters,
        clock: Callable[[], float],
    ) -> None:
        """This blocks."""
        self.counters = counters
        # What hangs up on each peer that has connected to this node.
        self.callers: set[Callable[[], None]] = set()
        self.links: dict[str, Link] = {}
        # This daemon's entry among the members. It is told, or finds itself at one of their URLs.
        self.name = membership.advertise
        self._news = News()
        # Counts the changes of the placement and of the connections.
        self.changes = 0
        self._membership = membership
        self._endpoints = endpoints
        self._network = _this_network()
        self._stores = self._name_stores()
        self._freshness = freshness
        self._clock = clock
        self._started_at = clock()
        self._instance = secrets.token_hex(8)
        self._listed: set[str] = set()
        self._placement: Placement | None = None
        self._running: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._scheme = urlsplit(membership.url).scheme
        self._certified_name: str | None = None
        self._tls = ssl.create_default_context()
        if membership.tls_cert is not None:
            # So that one self-signed certificate can serve a whole cluster.
            self._tls.load_verify_locations(membership.tls_cert)

    def start(self) -> None:
        """Raises ``StartupError``."""
        (first, *_), port = self._membership.peers, urlsplit(self._membership.url).port or 0
        urls: Iterable[str] = self._membership.peers
        if first == "auto":
            # Under torchrun and Ray the launcher tells us, through ``set_members``.
            urls = [
                members.url_at(self._scheme, it, port) for it in members.slurm_hosts(os.environ)
            ]
        elif first.startswith("dns:"):
            urls, (_, self._certified_name, number) = (), first.split(":")
            self._tasks.spawn(self._follow_dns(self._certified_name, int(number)))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls),
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_never_redirected],
        )
        try:
            self._list(urls)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None

    async def close(self) -> None:
        await self._tasks.close()
        await self._session.close()

    def reconfigure(self, token: str | None, tls_cert: Path | None) -> None:
        """After a reload. What was agreed under another token or other endpoints holds no more."""
        if tls_cert is not None:
            # The next certificate may be trusted by no other means. The caller has just loaded it.
            with suppress(OSError):
                self._tls.load_verify_locations(tls_cert)
        if (token, stores := self._name_stores()) != (self._membership.token, self._stores):
            self._membership, self._stores = self._membership._replace(token=token), stores
            for hang_up in list(self.callers):
                hang_up()
            listed = self._listed
            self._list(listed & {self.name})
            self._list(listed)

    def set_members(self, urls: Iterable[str]) -> None:
        if self._membership.peers != ("auto",):
            raise ConflictError("this daemon has its members from --peers: start it with auto")
        self._list(urls)

    @property
    def placement(self) -> Placement:
        if self._placement is None:
            # A daemon may be listed under two addresses.
            reached = {
                link.greeting.instance if link.greeting else url: url
                for url, link in sorted(self.links.items(), reverse=True)
                if link.state != "down"
            }
            own = [self.name] if self.name in self._listed else []
            self._placement = Placement([*reached.values(), *own] or [""])
        return self._placement

    def owns(self, url: str, start: int = 0) -> bool:
        return self.placement.owner(url, start) not in self.links

    def has_same_store(self, other: Hello, url: str) -> bool:
        ours, theirs = self._stores, other.stores
        return theirs == ours or (
            theirs.get(origin_name(theirs, url)) == ours.get(origin_name(ours, url), "")
        )

    async def check(
        self, client: OriginClient, url: AllowedUrl, start: int, end: int | None, since: float
    ) -> PeerTransfer | None:
        """The current version from the owner, by a check since then. None is for the origin."""
        text = str(url)
        if (link := self._link_for(text, start)) is None:
            return None
        # What we learned before a restart is not among the news.
        since = since if self._freshness.is_immutable(text) else max(since, self._started_at)
        self.note_source(text, link.url)
        since, asked_at = max(since, self._news.latest_at(text)), self._clock()
        transfer = PeerTransfer(link, client, url, start, end)
        # Whatever the owner's clock says, any check at all is within twice our time.
        if not await transfer.open(None, asked_at - since if since > LONG_AGO else 2 * asked_at):
            return None
        transfer.checked_at = max(since, asked_at - transfer.age_s)
        self.note_source(text, link.url)
        return transfer

    async def fetch(
        self, client: OriginClient, url: AllowedUrl, known: ObjectInfo, span: range
    ) -> PeerTransfer | None:
        """Bytes of one version from their owner. None is for the origin."""
        if (link := self._link_for(str(url), span.start)) is None:
            return None
        transfer = PeerTransfer(link, client, url, span.start, span.stop)
        return transfer if await transfer.open(known) else None

    def is_immutable(self, url: str) -> bool:
        return self._freshness.is_immutable(url)

    def note_source(self, url: str, source: str = _ORIGIN) -> None:
        """Of an answer about a key's current version."""
        if not self._freshness.is_immutable(url):
            self._news.note_source(url, source, self._clock())

    def note_news(self, url: str | None) -> None:
        if url is None:
            self._news.note_of_all(self._clock())
        else:
            self._news.note(url, self._clock())

    def note_listed(self, urls: Iterable[str]) -> None:
        """A client has seen their versions."""
        for url in filterfalse(self._freshness.is_immutable, urls):
            self.note_news(url)

    def note_spoiled(self, url: str) -> None:
        """No owner has all the blocks of a large object, so none can tell that one is wrong."""
        for link in self.links.values():
            link.tell(messages.Spoiled(url))

    def note_greeting(self, hello: Hello) -> None:
        """A daemon has connected to this one, so it is there again."""
        if (link := self.links.get(hello.name or "")) is not None:
            link.try_again.set()

    def status(self) -> ClusterStatus:
        peers = [
            PeerStatus(url, link.state, link.cause, self._other_stores(link.greeting))
            for url, link in sorted(self.links.items())
        ]
        return ClusterStatus(
            members_from=",".join(self._membership.peers),
            advertise=self._membership.advertise,
            name=self.name if self.name in self._listed else None,
            peers=peers,
            requests=self.counters.requests,
            fetched_bytes=self.counters.fetched_bytes,
            served_bytes=self.counters.served_bytes,
        )

    def hello(self) -> Hello:
        return Hello(self._instance, self.name, self._stores)

    async def connect(self, url: str) -> aiohttp.ClientWebSocketResponse:
        # A daemon answers to this name wherever it listens. The check is meant for browsers.
        headers = {"Host": "localhost"}
        if (token := self._membership.token) is not None:
            headers["Authorization"] = f"Bearer {token}"
        return await self._session.ws_connect(
            url + messages.ROUTE,
            headers=headers,
            protocols=[messages.PROTOCOL],
            heartbeat=messages.KEEP_ALIVE_S,
            max_msg_size=messages.MAX_BATCH_BYTES,
            timeout=aiohttp.ClientWSTimeout(ws_close=messages.TICK_S),
            server_hostname=self._certified_name if url.startswith("https:") else None,
        )

    def _link_for(self, url: str, start: int) -> Link | None:
        link = self.links.get(self.placement.owner(url, start))
        if link is None or not link.takes_requests:
            return None
        return link if link.greeting is None or self.has_same_store(link.greeting, url) else None

    def _name_stores(self) -> dict[str, str]:
        """A store on loopback is another one on each machine, and in each container's network."""
        return {
            name: f"{url} in {self._network}" if is_loopback(urlsplit(url).hostname) else url
            for name, url in self._endpoints.items()
        }

    def _other_stores(self, other: Hello | None) -> list[str]:
        names = sorted({*self._stores, *other.stores}) if other else []
        return [name for name in names if other and not self.has_same_store(other, f"{name}/")]

    def _list(self, urls: Iterable[str]) -> None:
        listed = set(urls)
        is_hidden = is_loopback(urlsplit(self._membership.url).hostname)
        for url in listed if len(listed) > 1 else ():
            if is_hidden and not is_loopback(urlsplit(url).hostname):
                raise InvalidRequestError(
                    f"the peer {url} could not reach a daemon on loopback: give all daemons one "
                    "--token-file, and leave out --listen or make it 0.0.0.0:PORT"
                )
        if listed == self._listed:
            return
        self._listed = listed
        if self.name not in listed:
            own = self._membership.url if self._membership.url in listed else None
            self.name = self._membership.advertise or own
        for url in self.links.keys() - listed:
            self._unlink(url)
        for url in listed - self.links.keys() - {self.name}:
            self.links[url] = Link(url, self, self._note_reach)
            self._running[url] = self._tasks.spawn(self.links[url].run())
        self._place_again()

    def _unlink(self, url: str) -> None:
        del self.links[url]
        self._running.pop(url).cancel()

    def _note_reach(self, link: Link) -> None:
        if link.greeting and link.greeting.instance == self._instance and link.url in self.links:
            self._unlink(link.url)
            self.name = min(self.name or link.url, link.url)
            for other in self.links.values():
                other.tell(self.hello())
        self._place_again()

    def _place_again(self) -> None:
        self._placement = None
        self.changes += 1

    async def _follow_dns(self, name: str, port: int) -> None:
        trouble = ""
        while True:
            try:
                hosts = await members.addresses_of(name, port)
                self._list(members.url_at(self._scheme, host, port) for host in hosts)
                trouble = ""
            except (OSError, InvalidRequestError) as error:
                if trouble != (trouble := str(error)):
                    log.warning(
                        "cannot take the members from %s, and keeps its own: %s", name, error
                    )
            await asyncio.sleep(_LOOK_UP_EVERY_S)


async def _never_redirected(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise aiohttp.ClientConnectionError
    return response


def _this_network() -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{os.readlink('/proc/self/ns/net')} of {boot}"
    return os.uname().nodename
