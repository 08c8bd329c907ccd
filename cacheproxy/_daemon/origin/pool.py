"""The connections to one origin. A request is made once, exactly as given, and never redirected.

Reads take the lean transport. Writes, and all that goes through a proxy, take an aiohttp session.
"""

import asyncio
import functools
import os
import secrets
import ssl
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Any
from urllib import request as urllib_request
from urllib.parse import quote

import aiohttp
from yarl import URL

from cacheproxy._daemon.origin.answer import Answer, NotHttpError, Response
from cacheproxy._daemon.origin.endpoints import Endpoint
from cacheproxy._daemon.origin.streams import BodyStream, RequestBody
from cacheproxy._daemon.origin.transport import KEEP_ALIVE_S, Transport, head_of
from cacheproxy._protocol.errors import (
    CacheProxyError,
    OriginRefusedError,
    OriginTimeoutError,
    OriginUnavailableError,
)

# Unique to this process, so that a front can know a request that has come round to it again.
USER_AGENT = f"cacheproxy ({secrets.token_hex(8)})"

_NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_NOT_HTTP = (NotHttpError, aiohttp.ClientResponseError, aiohttp.http.HttpProcessingError)

# A connection stops reading at twice this.
_READ_BUFFER_BYTES = 128 * 1024
# Each item of an object's user metadata is a header.
_MAX_HEADERS = 1024
_MAX_FIELD_BYTES = 32 * 1024
# Not every server answers ``Expect: 100-continue``.
_INVITATION_WAIT_S = 1.0


class Pool:
    """It has no cap on connections: the service limits the requests in flight."""

    def __init__(self, connect_timeout_s: float, tls: ssl.SSLContext | None = None) -> None:
        self._connect_timeout_s = connect_timeout_s
        self._proxy_for = functools.lru_cache(maxsize=256)(_proxy_for)
        self._transport = Transport(connect_timeout_s, tls)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=tls or True
            ),
            timeout=aiohttp.ClientTimeout(total=None, connect=connect_timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
            max_headers=_MAX_HEADERS,
            max_field_size=_MAX_FIELD_BYTES,
            middlewares=[_send_once],
            response_class=_Uninvited,
        )

    async def send(
        self,
        method: str,
        endpoint: Endpoint,
        path: str,
        query: str,
        headers: Mapping[str, str],
        body: RequestBody | None = None,
    ) -> Response:
        """Return once the answer's headers are here. ``path`` and ``query`` are encoded already.

        What a streamed body raises drops the connection, and is raised here as it is.
        """
        if self._transport.is_closed:
            raise OriginUnavailableError("the daemon is stopping: try again once it is back")
        proxy = self._proxy_for(endpoint)
        stream = body if isinstance(body, BodyStream) else None
        head = None
        if method in ("GET", "HEAD") and proxy is None and body is None:
            target = f"{path}?{query}" if query else path
            head = head_of(method, target, endpoint.authority, headers)
        try:
            if head is not None:
                return await self._transport.send(method, endpoint, head)
            if stream is not None and stream.size is not None:
                headers = {**headers, "content-length": str(stream.size)}
            request = functools.partial(
                self._session.request,
                method,
                _url_of(endpoint, path, query),
                headers=headers,
                proxy=proxy,
                allow_redirects=False,
                # The origin would store aiohttp's guess as the object's type.
                skip_auto_headers=None if method in ("GET", "HEAD") else ("Content-Type",),
            )
            sending = request(data=body) if stream is None else _stream(request, stream)
            return _SessionResponse(await sending)
        except _NETWORK_ERRORS as error:
            cause = error.args[0] if isinstance(error, _DroppedError) else error
            failure = (stream and stream.failure) or self._explain(cause, endpoint, proxy)
        # Raised out here to have no context: aiohttp's errors hold the request's headers.
        raise failure

    def start_get(
        self, endpoint: Endpoint, path: str, query: str, headers: Mapping[str, str]
    ) -> Answer | None:
        """None if that takes more than an idle connection, which a proxied endpoint never has."""
        head = head_of("GET", f"{path}?{query}" if query else path, endpoint.authority, headers)
        return None if head is None else self._transport.start_get(endpoint, head)

    async def close(self) -> None:
        await self._transport.close()
        await self._session.close()

    def _explain(self, error: Exception, endpoint: Endpoint, proxy: URL | None) -> CacheProxyError:
        if isinstance(error, CacheProxyError):
            return error
        place, check = str(endpoint), "check the endpoint and the network"
        if proxy is not None:
            place += f" through the proxy {proxy.host_port_subcomponent}"
            check = "check the endpoint, HTTP_PROXY, HTTPS_PROXY and NO_PROXY"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            error = error.certificate_error
        if isinstance(error, ssl.CertificateError):
            reason = getattr(error, "verify_message", "it is not valid")
            return OriginRefusedError(
                f"the certificate of {place} is not trusted ({reason}): check the endpoint, or "
                "set SSL_CERT_FILE, or for S3 AWS_CA_BUNDLE, to the certificate of your authority"
            )
        if isinstance(error, TimeoutError):
            return OriginTimeoutError(
                f"no connection to {place} within {self._connect_timeout_s:g} s: {check}"
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            kind = OriginUnavailableError if error.status >= 500 else OriginRefusedError
            return kind(f"cannot reach {place}, which answers {error.status}: {check}")
        return OriginUnavailableError(f"cannot reach {place} ({_reason(error)}): {check}")


class _DroppedError(aiohttp.ClientError):
    """Hides from the session an error after which it would send the request again, in silence."""


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _DroppedError(error) from None


class _Uninvited(aiohttp.ClientResponse):
    """Ends the wait for a 100 Continue, which aiohttp would keep up for ever."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if (invitation := options.get("continue100")) is not None:
            asyncio.get_running_loop().call_later(_INVITATION_WAIT_S, self._go_on, invitation)

    def _go_on(self, invitation: asyncio.Future[bool]) -> None:
        if not (self.status or invitation.done()):
            invitation.set_result(True)


class _SessionResponse:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers = response.headers
        self.content_length = response.content_length
        self.server = str(response.url.origin())
        self.close = response.close
        self._content = response.content

    @property
    def is_at_hand(self) -> bool:
        return self._content.is_eof()

    async def read(self) -> bytes:
        try:
            return await self._content.readany()
        # The last comes after a connection has died for lack of memory.
        except (*_NETWORK_ERRORS, RuntimeError):
            raise ConnectionError from None


async def _stream(
    request: Callable[..., Awaitable[aiohttp.ClientResponse]], body: BodyStream
) -> aiohttp.ClientResponse:
    """Ask before a body that cannot be sent again, so that a stale connection does not cost it."""
    try:
        response = await request(data=body.take(), expect100=True)
    except _DroppedError:
        if not body.is_unread:
            raise
        response = await request(data=body.take(), expect100=True)
    if response.status == HTTPStatus.EXPECTATION_FAILED and body.is_unread:
        response.close()
        return await request(data=body.take())
    return response


def encode_query(query: Mapping[str, str]) -> str:
    """Sorted and with no plus for a space, as a signature needs it."""
    pairs = sorted([(quote(name, safe=""), quote(value, safe="")) for name, value in query.items()])
    return "&".join([f"{name}={value}" for name, value in pairs])


async def read_whole(response: Response, limit_bytes: int) -> bytes:
    """The body of an answer that is not an object, such as a listing or an error."""
    pieces, size = [], 0
    try:
        while size <= limit_bytes and (piece := await response.read()):
            pieces.append(piece)
            size += len(piece)
    except OSError:
        raise OriginUnavailableError(f"{response.server} broke off its answer: try again") from None
    finally:
        response.close()
    if size > limit_bytes:
        raise OriginRefusedError(
            f"{response.server} sent over {limit_bytes} bytes where a short answer was due: "
            "check that the endpoint is an object store"
        )
    return b"".join(pieces)


def _url_of(endpoint: Endpoint, path: str, query: str) -> URL:
    scheme, authority = endpoint.scheme, endpoint.authority
    return URL.build(
        scheme=scheme, authority=authority, path=path, query_string=query, encoded=True
    )


def _proxy_for(endpoint: Endpoint) -> URL | None:
    proxies = urllib_request.getproxies_environment()
    text = proxies.get(endpoint.scheme)
    if not text or urllib_request.proxy_bypass(endpoint.authority):
        return None
    try:
        proxy = URL(text if "://" in text else f"http://{text}")
        if proxy.scheme in ("http", "https") and proxy.host_port_subcomponent:
            return proxy
    except ValueError:
        pass
    raise OriginRefusedError(
        f"{endpoint.scheme.upper()}_PROXY does not name an HTTP proxy: write http://host:port, "
        "and start the daemon again"
    )


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the host name does not resolve"
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
        return "TLS failed; does it speak plain HTTP?"
    if isinstance(error, _NOT_HTTP):
        return "its answer is not HTTP"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the connection was closed"
