"""Any request to the JSON API of GCS, with a live token if the endpoint may have one."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from cacheproxy._daemon.origin.answer import Answer, Response
from cacheproxy._daemon.origin.endpoints import Endpoint, endpoint_at, locate
from cacheproxy._daemon.origin.gcs.answers import parse_refusal
from cacheproxy._daemon.origin.gcs.credentials import GoogleToken, find_token, named_file
from cacheproxy._daemon.origin.gcs.sdk import Session, find_storage
from cacheproxy._daemon.origin.lookup import Found, Lookup
from cacheproxy._daemon.origin.pages import MAX_PAGE_BYTES
from cacheproxy._daemon.origin.pool import USER_AGENT, Pool, encode_query, read_whole
from cacheproxy._daemon.origin.refusals import (
    MAX_ERROR_BODY_BYTES,
    Refusal,
    explain,
    explain_write,
    no_such_bucket,
    no_such_upload,
    unintelligible,
)
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import AccessDeniedError, CacheProxyError, CredentialsError
from cacheproxy._protocol.urls import ObjectUrl

_MAX_RESOURCE_BYTES = 2**20
_LACKS_SCOPE = ("scope(s) are not authorized", "insufficient authentication scopes")
JSON = "application/json; charset=UTF-8"


class Terms(NamedTuple):
    """What a request says beside its body: its conditions, a customer's key and the like."""

    query: Mapping[str, str] = {}
    # Under lower-case names.
    headers: Mapping[str, str] = {}


class _Server(NamedTuple):
    endpoint: Endpoint
    gets_token: Literal["always", "on request", "never"]


def bucket_path(url: ObjectUrl) -> str:
    return f"/storage/v1/b/{url.bucket}"


def object_path(url: ObjectUrl) -> str:
    return f"{bucket_path(url)}/o/{quote(url.key, safe='')}"


class GcsRequests:
    def __init__(self, settings: OriginSettings) -> None:
        self._settings = settings
        self._server = Lookup("the GCS settings", lambda: Found(_find_server(settings)))
        self.token = Lookup(
            "Google credentials", lambda: find_token(settings.table.credentials_file)
        )
        self._storage = Lookup("the GCS client", find_storage)
        self._pool: Pool | None = None
        self.sends_token = False

    async def send(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        query: Mapping[str, str],
        body: RequestBody | None = None,
        *,
        accepting: int = 200,
    ) -> Response | Refusal:
        """A success with its body unread, which the caller closes, or a refusal.

        ``path`` is encoded already. Header names are in lower case. The request is repeated only
        with another token, and only once. ``accepting`` is a status that counts as a success.
        """
        endpoint, gets_token = await self._server.get()
        if self._pool is None:
            self._pool = Pool(self._settings.connect_timeout_s)
            self.sends_token = gets_token == "always"
        path, query_text = endpoint.path + path, self._encoded(query)
        may_renew = gets_token != "never"
        while True:
            token = await self.token.get() if self.sends_token else None
            sent = _with_token(token, headers)
            response = await self._pool.send(method, endpoint, path, query_text, sent, body)
            if response.status < 300 or response.status == accepting:
                self.token.note_accepted()
                return response

            refusal = parse_refusal(response, await read_whole(response, MAX_ERROR_BODY_BYTES))
            if token is not None:
                refusal = refusal.without([token.value])
            if refusal.status != 401 or not may_renew:
                return refusal
            if token is None:
                await self.token.get()
                self.sends_token = True
            elif not await self.token.replace(token):
                return refusal
            may_renew = False

    def start_get(
        self, path: str, headers: Mapping[str, str], query: Mapping[str, str]
    ) -> Answer | None:
        """The first request of ``send``, if all that it needs is at hand."""
        server, token = self._server.at_hand(), self.token.at_hand() if self.sends_token else None
        if server is None or self._pool is None or (self.sends_token and token is None):
            return None
        endpoint, sent = server[0], _with_token(token, headers)
        return self._pool.start_get(endpoint, endpoint.path + path, self._encoded(query), sent)

    def _encoded(self, query: Mapping[str, str]) -> str:
        project = self._settings.gcs_billing_project
        return encode_query({**query, "userProject": project} if project else query)

    async def ask(
        self,
        method: str,
        path: str,
        url: ObjectUrl,
        terms: Terms,
        body: RequestBody | None = None,
        accepting: int = 200,
    ) -> tuple[Response, bytes]:
        """The same for a short answer, which is read whole. A refusal is raised."""
        answer = await self.send(
            method, path, terms.headers, terms.query, body, accepting=accepting
        )
        is_of_bucket = path.removeprefix("/upload").removeprefix(bucket_path(url)) in ("", "/o")
        if not isinstance(answer, Refusal):
            limit_bytes = MAX_PAGE_BYTES if is_of_bucket else _MAX_RESOURCE_BYTES
            return answer, await read_whole(answer, limit_bytes)
        if answer.status == 404 and is_of_bucket:
            raise no_such_upload(url) if "upload_id" in terms.query else no_such_bucket(url)
        error = self.explain(answer, url)
        raise error if method == "GET" else explain_write(answer, url, error)

    async def call(self, operation: str, url: ObjectUrl, terms: Terms, *arguments: Any) -> Any:
        """The result of a method of gcloud-aio's ``Storage``, which takes the bucket first."""

        async def send(
            method: str, path: str, query: Mapping[str, str], body: bytes | None
        ) -> bytes:
            headers = terms.headers if body is None else {**terms.headers, "content-type": JSON}
            sent = Terms({**query, **terms.query}, headers)
            return (await self.ask(method, path, url, sent, body))[1]

        method = getattr(await self._storage.get(), operation)
        try:
            return await method(url.bucket, *arguments, session=Session(send))
        except CacheProxyError:
            raise
        except (ValueError, RecursionError):
            raise unintelligible(url, "something other than JSON") from None

    def explain(self, refusal: Refusal, url: ObjectUrl) -> CacheProxyError:
        message, source = refusal.message.lower(), self._settings.table.source
        if refusal.status == 404 and "bucket does not exist" in message:
            return no_such_bucket(url)
        if refusal.status == 400 and ("requester pays" in message or "user project" in message):
            setting = source("billing-project", "--gcs-billing-project")
            return AccessDeniedError(
                f"gs://{url.bucket} needs a project to bill ({refusal}): name one that the "
                f"daemon's identity may use, with {setting}"
            )
        if refusal.status == 403 and any(words in message for words in _LACKS_SCOPE):
            return CredentialsError(
                f"the daemon's Google token lacks the scope for this ({refusal}), which no role "
                "makes up for. A VM's default scopes only read: stop the VM and give it the scope "
                "cloud-platform or storage-rw, or give the daemon a credentials file"
            )
        if refusal.status == 401 and self.sends_token:
            return CredentialsError(
                f"the origin refuses the daemon's Google credentials ({refusal}): renew them, "
                "for example with `gcloud auth application-default login`"
            )
        if self._settings.anonymous:
            cure = f"the daemon runs with {source('anonymous')}, so give it credentials instead"
        elif not self.sends_token:
            setting = source("endpoint", "--gcs-endpoint")
            cure = f"the daemon sent no token; to send one, give it an https:// {setting}"
        else:
            cure = "grant the daemon's identity the role Storage Object Viewer on the bucket"
        return explain(refusal, url, cure)

    async def close(self) -> None:
        for lookup in (self._server, self.token, self._storage):
            await lookup.close()
        if self._pool is not None:
            await self._pool.close()


def _find_server(settings: OriginSettings) -> _Server:
    """Whoever sees a token can use it, so none goes to an emulator or over a network in clear."""
    location = locate(settings, "gs")
    endpoint = endpoint_at(location)
    assert endpoint is not None
    if settings.anonymous or location.is_emulator:
        return _Server(endpoint, "never")
    if endpoint.scheme == "https":
        return _Server(endpoint, "always")
    if not endpoint.is_loopback:
        return _Server(endpoint, "never")
    return _Server(
        endpoint, "always" if named_file(settings.table.credentials_file) else "on request"
    )


def _with_token(token: GoogleToken | None, headers: Mapping[str, str]) -> dict[str, str]:
    sent = {"accept-encoding": "identity", "user-agent": USER_AGENT, **headers}
    if token is not None:
        sent["authorization"] = f"Bearer {token.value}"
    return sent
