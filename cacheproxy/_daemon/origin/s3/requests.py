"""Any signed request to an S3 bucket, sent to the bucket's region with live credentials."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

from cacheproxy._daemon.origin.answer import Answer, Response
from cacheproxy._daemon.origin.endpoints import Endpoint
from cacheproxy._daemon.origin.lookup import Lookup
from cacheproxy._daemon.origin.pages import MAX_PAGE_BYTES
from cacheproxy._daemon.origin.pool import USER_AGENT, Pool, encode_query, read_whole
from cacheproxy._daemon.origin.refusals import (
    MAX_ERROR_BODY_BYTES,
    Refusal,
    explain,
    explain_write,
    no_such_bucket,
)
from cacheproxy._daemon.origin.s3 import sdk, sigv4
from cacheproxy._daemon.origin.s3.answers import (
    PREAMBLE,
    broke_off,
    parse_refusal,
)
from cacheproxy._daemon.origin.s3.credentials import (
    DEFAULT_REGION,
    REGION,
    AwsProfile,
    find_instance_region,
    find_keys,
    find_profile,
)
from cacheproxy._daemon.origin.streams import BodyStream, RequestBody
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import (
    CacheProxyError,
    CredentialsError,
    OriginRefusedError,
    OriginThrottledError,
    OriginUnavailableError,
)
from cacheproxy._protocol.urls import ObjectUrl, shown

_REFUSED_KEYS = frozenset(
    {
        "ExpiredToken",
        "InvalidAccessKeyId",
        "InvalidToken",
        "InvalidTokenId",
        "SignatureDoesNotMatch",
        "TokenRefreshRequired",
    }
)
_READS = ("GET", "HEAD")
_MAX_ROUTES = 4096
# A first request that hangs holds up the others for no longer than this.
_DISCOVERY_WAIT_S = 1.0


@dataclass(slots=True)
class _Route:
    region: str
    endpoint: Lookup[Endpoint]
    # While the bucket's first request is finding out whether the region is right.
    discovery: asyncio.Event | None = None
    # Nothing named the region.
    is_guess: bool = False
    # The origin has answered by this route.
    is_known: bool = False


class S3Requests:
    def __init__(self, settings: OriginSettings) -> None:
        self._settings = settings
        self._profile = Lookup("the AWS settings", partial(find_profile, settings))
        self.keys = Lookup("AWS credentials", partial(find_keys, settings))
        self._instance_region = Lookup("the region", partial(find_instance_region, settings))
        self._client = Lookup("the S3 client", sdk.find_client)
        self._pool: Pool | None = None
        self._routes: dict[str, _Route] = {}

    async def send(
        self,
        method: str,
        url: ObjectUrl,
        headers: Mapping[str, str],
        query: Mapping[str, str] | None = None,
        body: RequestBody | None = None,
    ) -> Response | Refusal:
        """A success with its body unread, which the caller closes, or a refusal.

        An empty key means the bucket itself. Header names are in lower case. The request is
        repeated only for another region or with other credentials, once for each. A streamed
        body that has been read cannot be repeated, so then the caller is told to send it again.
        """
        route = self._routes.get(url.bucket)
        if isinstance(body, BodyStream) and (route is None or not route.is_known):
            # Even a refusal names the bucket's region.
            probe = await self.send("HEAD", url._replace(key=""), {})
            if not isinstance(probe, Refusal):
                probe.close()
            route = self._routes.get(url.bucket)
        discovery = None
        if route is None or route.discovery is not None:
            route, discovery = await self._early_route(url.bucket)
        try:
            return await self._send_by(route, method, url, headers, query, body)
        except OriginUnavailableError as error:
            if route.is_known or not route.is_guess:
                raise
            # The instance may be able to tell by now.
            if await self._instance_region.replace("", certain=False):
                self._routes.pop(url.bucket, None)
            setting = self._settings.table.source("region", "--s3-region")
            raise type(error)(
                f"{error}. A private subnet reaches only its own region: name it with {setting}"
            ) from None
        finally:
            if discovery is not None:
                route.discovery = None
                discovery.set()

    def start_get(self, url: ObjectUrl, headers: Mapping[str, str]) -> Answer | None:
        """The first request of ``send``, if all that it needs is at hand."""
        route, is_anonymous = self._routes.get(url.bucket), self._settings.anonymous
        if route is None or not route.is_known or self._pool is None:
            return None
        endpoint, keys = route.endpoint.at_hand(), None if is_anonymous else self.keys.at_hand()
        if endpoint is None or (keys is None and not is_anonymous):
            return None
        path = f"{endpoint.path}/{quote(url.key)}"
        sent = self._signed(keys, route.region, "GET", endpoint, path, "", headers)
        return self._pool.start_get(endpoint, path, "", sent)

    async def ask(
        self,
        method: str,
        url: ObjectUrl,
        headers: Mapping[str, str],
        query: Mapping[str, str],
        body: RequestBody | None = None,
    ) -> Response:
        """The same, but a refusal is raised."""
        answer = await self.send(method, url, headers, query, body)
        if isinstance(answer, Refusal):
            raise self.explain(answer, url, is_write=method not in _READS)
        return answer

    async def call(
        self, operation: str, url: ObjectUrl, headers: Mapping[str, str], **parameters: Any
    ) -> dict[str, Any]:
        """The result of a method of aiobotocore's client, whose request goes as any other does."""

        async def send(
            method: str, query: dict[str, str], body: bytes | None
        ) -> tuple[Response, bytes]:
            response = await self.ask(method, url, headers, query, body)
            text = PREAMBLE.sub(b"", await read_whole(response, MAX_PAGE_BYTES), count=1)
            if method == "POST" and not text:
                raise broke_off(url)
            return response, text if method == "POST" else b""

        result = await sdk.call(await self._client.get(), operation, url, send, **parameters)
        if isinstance(result, Refusal):
            raise self.explain(result, url, is_write=True)
        return result

    def explain(self, refusal: Refusal, url: ObjectUrl, is_write: bool = False) -> CacheProxyError:
        error = self._explain(refusal, url)
        error.origin_answer, error.origin_headers = (refusal.status, refusal.code), refusal.headers
        return explain_write(refusal, url, error) if is_write else error

    def _explain(self, refusal: Refusal, url: ObjectUrl) -> CacheProxyError:
        code, name = refusal.code, shown(str(url))
        if refusal.status == 404 and (code == "NoSuchBucket" or not url.key):
            return no_such_bucket(url)
        if code in _REFUSED_KEYS:
            return CredentialsError(
                f"the origin refuses the daemon's AWS credentials ({refusal}): renew or correct "
                "them. Those in variables take a restart of the daemon"
            )
        if code == "RequestTimeTooSkewed":
            return OriginRefusedError(
                f"the origin refuses the time of the request ({refusal}): set this machine's clock"
            )
        if code == "InvalidObjectState":
            return OriginRefusedError(f"{name} is archived ({refusal}): restore it first")
        if code in ("SlowDown", "ThrottlingException", "KMS.ThrottlingException"):
            return OriginThrottledError(
                f"the origin is too busy for {name} ({refusal}): try again, with fewer requests"
            )
        if code == "RequestTimeout":
            return OriginUnavailableError(f"the origin gave up on {name} ({refusal}): try again")
        source = self._settings.table.source
        if self._settings.anonymous:
            cure = f"the daemon runs with {source('anonymous')}, so give it credentials instead"
        else:
            cure = "grant the daemon's identity s3:GetObject and s3:ListBucket"
            if not self._settings.requester_pays:
                cure += f", or set {source('requester-pays')} if the bucket needs that"
        return explain(refusal, url, f"{cure}. Without the right to list, a missing key gets this")

    async def close(self) -> None:
        lookups: list[Lookup[Any]] = [
            self._profile,
            self.keys,
            self._instance_region,
            self._client,
        ]
        for lookup in lookups + [route.endpoint for route in self._routes.values()]:
            await lookup.close()
        if self._pool is not None:
            await self._pool.close()

    async def _early_route(self, bucket: str) -> tuple[_Route, asyncio.Event | None]:
        """The first request to a bucket gets an event to set, and those that come with it wait."""
        profile = await self._profile.get()
        if not self._settings.anonymous:
            await self.keys.get()
        # After the keys, whose search waits for a metadata server that is late.
        named = profile.region or await self._instance_region.get()
        if self._pool is None:
            self._pool = Pool(self._settings.connect_timeout_s, profile.tls)

        if (route := self._routes.get(bucket)) is None:
            if len(self._routes) >= _MAX_ROUTES:
                del self._routes[next(iter(self._routes))]
            region = named or DEFAULT_REGION
            endpoint = _endpoint_in(region, bucket, profile)
            route = self._routes[bucket] = _Route(region, endpoint, asyncio.Event(), not named)
            return route, route.discovery
        await route.endpoint.get()
        if route.discovery is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DISCOVERY_WAIT_S):
                    await route.discovery.wait()
            route.discovery = None
        return route, None

    def _signed(
        self,
        keys: sigv4.AwsKeys | None,
        region: str,
        method: str,
        endpoint: Endpoint,
        path: str,
        query: str,
        headers: Mapping[str, str],
    ) -> dict[str, str]:
        sent = {"host": endpoint.authority, **headers}
        if self._settings.requester_pays:
            sent["x-amz-request-payer"] = "requester"
        if keys is not None:
            payload = headers.get("x-amz-content-sha256", sigv4.EMPTY_PAYLOAD)
            sigv4.sign(keys, region, method, path, query, sent, payload, time.time())
        # Unsigned, since a proxy on the way may change them.
        sent["accept-encoding"] = "identity"
        sent["user-agent"] = USER_AGENT
        return sent

    async def _send_by(
        self,
        route: _Route,
        method: str,
        url: ObjectUrl,
        headers: Mapping[str, str],
        query: Mapping[str, str] | None,
        body: RequestBody | None,
    ) -> Response | Refusal:
        assert self._pool is not None
        key_path = f"/{quote(url.key)}" if url.key else ""
        query_text = encode_query(query) if query else ""
        if body is not None and not self._settings.anonymous:
            headers = {"x-amz-content-sha256": sigv4.UNSIGNED_PAYLOAD, **headers}
        may_move = may_renew = True
        while True:
            region, endpoint = route.region, await route.endpoint.get()
            keys = None if self._settings.anonymous else await self.keys.get()
            path = endpoint.path + key_path or "/"
            sent = self._signed(keys, region, method, endpoint, path, query_text, headers)
            if method not in _READS and _is_conditional(headers):
                # After it refuses one, MinIO hangs up unannounced, which would fail the next write.
                sent["connection"] = "close"
            response = await self._pool.send(method, endpoint, path, query_text, sent, body)
            route.is_known = True
            is_unchanged = response.status == 304 and method in _READS and _asks_if_changed(headers)
            if response.status < 300 or is_unchanged:
                self.keys.note_accepted()
                return response

            refusal, named_region = parse_refusal(
                response, await read_whole(response, MAX_ERROR_BODY_BYTES)
            )
            is_elsewhere = named_region != region and REGION.fullmatch(named_region)
            if may_move and is_elsewhere and refusal.status in (301, 302, 307, 400, 403):
                # Only the region's name is taken from the answer, never a host.
                profile = await self._profile.get()
                if route.region != named_region:
                    route.region = named_region
                    route.endpoint = _endpoint_in(named_region, url.bucket, profile)
                may_move = False
                continue
            if keys is None:
                return refusal
            certain = refusal.code in _REFUSED_KEYS
            # The answer to a HEAD has no body to say what is wrong.
            is_suspect = certain or (not refusal.code and refusal.status in (400, 401, 403))
            if not (may_renew and is_suspect and await self.keys.replace(keys, certain=certain)):
                return refusal.without((keys.secret_key, keys.token))
            may_renew = False


def _endpoint_in(region: str, bucket: str, profile: AwsProfile) -> Lookup[Endpoint]:
    return Lookup(f"the host of {bucket}", partial(profile.find_endpoint, bucket, region))


def _asks_if_changed(headers: Mapping[str, str]) -> bool:
    return "if-none-match" in headers or "if-modified-since" in headers


def _is_conditional(headers: Mapping[str, str]) -> bool:
    return any(name.startswith(("if-", "x-amz-copy-source-if-")) for name in headers)
