"""The connections to one origin. A request is made once, exactly as given, and never redirected."""

import asyncio
import functools
import os
import secrets
import ssl
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from urllib import request as urllib_request
from urllib.parse import quote

import aiohttp
from yarl import URL

from cacheproxy._daemon.origin.endpoints import Endpoint
from cacheproxy._daemon.origin.response import (
    MAX_FIELD_BYTES,
    MAX_HEADERS,
    READ_BUFFER_BYTES,
    Response,
    bare_get,
    head_of_get,
    send_body_uninvited,
)
from cacheproxy._daemon.origin.streams import BodyStream, RequestBody
from cacheproxy._protocol.errors import (
    CacheProxyError,
    OriginRefusedError,
    OriginTimeoutError,
    OriginUnavailableError,
)

# Unique to this process, so that a front can know a request that has come round to it again.
USER_AGENT = f"cacheproxy ({secrets.token_hex(8)})"

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

# S3 drops an idle connection after 5 to 20 s. Closing first avoids a request on a dying one.
KEEP_ALIVE_S = 4.0
# Not every server answers ``Expect: 100-continue``.
_INVITATION_WAIT_S = 1.0


class Pool:
    """It has no cap on connections: the service limits the requests in flight."""

    def __init__(self, connect_timeout_s: float, tls: ssl.SSLContext | None = None) -> None:
        self._connect_timeout_s = connect_timeout_s
        self._proxy_for = functools.lru_cache(maxsize=256)(_proxy_for)
        self._server_at = functools.lru_cache(maxsize=256)(self._new_server)
        self._timeout = aiohttp.ClientTimeout(total=None, connect=connect_timeout_s)
        self._connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=tls or True
        )
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=READ_BUFFER_BYTES,
            max_headers=MAX_HEADERS,
            max_field_size=MAX_FIELD_BYTES,
            middlewares=[_send_once],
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
        if self._session.closed:
            raise OriginUnavailableError("the daemon is stopping: try again once it is back")
        proxy = self._proxy_for(endpoint)
        stream = body if isinstance(body, BodyStream) else None
        head = None
        if method == "GET" and proxy is None and body is None:
            head = head_of_get(f"{path}?{query}" if query else path, endpoint.authority, headers)
        try:
            if head is not None:
                server = self._server_at(endpoint)
                return await bare_get(self._connector, server, self._timeout, head)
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
            return await (request(data=body) if stream is None else _stream(request, stream))
        except NETWORK_ERRORS as error:
            cause = error.args[0] if isinstance(error, _DroppedError) else error
            failure = (stream and stream.failure) or self._explain(cause, endpoint, proxy)
        # Raised out here to have no context: aiohttp's errors hold the request's headers.
        raise failure

    async def close(self) -> None:
        await self._session.close()

    def _new_server(self, endpoint: Endpoint) -> aiohttp.ClientRequest:
        loop, url = asyncio.get_running_loop(), _url_of(endpoint, "/", "")
        return aiohttp.ClientRequest("GET", url, loop=loop, session=self._session)

    def _explain(self, error: Exception, endpoint: Endpoint, proxy: URL | None) -> CacheProxyError:
        place, check = str(endpoint), "check the endpoint and the network"
        if proxy is not None:
            place += f" through the proxy {proxy.host_port_subcomponent}"
            check = "check the endpoint, HTTP_PROXY, HTTPS_PROXY and NO_PROXY"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            reason = getattr(error.certificate_error, "verify_message", "it is not valid")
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
    timer = asyncio.get_running_loop().call_later(_INVITATION_WAIT_S, send_body_uninvited, request)
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _DroppedError(error) from None
    finally:
        timer.cancel()


async def _stream(request: Callable[..., Awaitable[Response]], body: BodyStream) -> Response:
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
        while size <= limit_bytes and (piece := await response.content.readany()):
            pieces.append(piece)
            size += len(piece)
    except NETWORK_ERRORS:
        raise OriginUnavailableError(
            f"{response.url.origin()} broke off its answer: try again"
        ) from None
    finally:
        response.close()
    if size > limit_bytes:
        raise OriginRefusedError(
            f"{response.url.origin()} sent over {limit_bytes} bytes where a short answer was due: "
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
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
        return "its answer is not HTTP"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the connection was closed"
