"""What a request names and asks for, as far as the protocols agree.

Each operation lists the parameters and headers that it knows. Any other is refused: to drop it
would change the request's meaning, and to pass it on would lend the daemon's credentials to what
nobody checked.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TypeVar
from urllib.parse import parse_qsl

from aiohttp import web
from msgspec import Struct

from cacheproxy._daemon.server.bodies import Body
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.headers import is_token
from cacheproxy._daemon.server.statuses import not_implemented
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, percent_decode, shown
from cacheproxy._protocol.writes import MAX_PARTS


class Request(Struct):
    """What a handler gets."""

    context: Context
    http: web.BaseRequest

    @property
    def service(self) -> CacheService:
        return self.context.service

    def body(self, limit_bytes: int, cure: str) -> Body:
        return Body(self.http, self.context.bodies, limit_bytes, cure)


class StoreRequest(Request):
    """A request in a store's own protocol."""

    # With an empty key, the bucket itself.
    url: ObjectUrl
    query: dict[str, str]
    # S3's own headers, under lower-case names. A presigned URL may carry them in its query.
    amz: dict[str, str] = {}

    @property
    def root(self) -> str:
        """The daemon's URL as this client knows it, for the links that lead back here."""
        return f"{self.http.scheme}://{self.http.host}"

    def allow(self, parameters: Collection[str] = (), amz: Collection[str] = ()) -> None:
        """Refuse the request if it has any other parameter or ``x-amz-*`` header."""
        for name in self.query:
            if name not in parameters:
                raise not_implemented(f"{self.http.method} with the parameter {shown(name, 60)}")
        for name in self.amz:
            if name not in amz:
                raise not_implemented(f"the header {shown(name, 60)} on this request")

    def headers(self, names: Collection[str]) -> dict[str, str]:
        """Those of the headers with these lower-case names that are there, fit to be sent on."""
        found = {name: value for name, value in self.amz.items() if name in names}
        for name in names:
            if not name.startswith("x-amz-") and name in self.http.headers:
                found[name] = ",".join(self.http.headers.getall(name))
        for name, value in found.items():
            if not (value.replace("\t", " ").isprintable() and is_token(name)):
                raise InvalidRequestError(
                    f"the header {shown(name, 60)} is not printable UTF-8: encode its value"
                )
        return found


R = TypeVar("R", bound=StoreRequest)
Handler = Callable[[R], Awaitable[web.StreamResponse]]
# By method and target, then by the parameters or headers that mark each operation.
Operations = Mapping[tuple[str, str], Mapping[tuple[str, ...], Handler[R]]]


def dispatch(operations: Operations[R], request: R) -> Awaitable[web.StreamResponse]:
    """Take the first operation whose marks are all in the request.

    It then refuses any argument that it does not know, so ``?acl`` is never a plain PUT.
    """
    method, target = request.http.method, "object" if request.url.key else "bucket"
    given = {*request.query, *request.amz}
    for marks, handler in operations.get((method, target), {}).items():
        if given.issuperset(marks):
            return handler(request)
    raise not_implemented(f"this {method} request for the {target}")


def parse_query(raw_query: str) -> dict[str, str]:
    if not raw_query:
        return {}
    try:
        raw_query.encode()
        return dict(parse_qsl(raw_query, keep_blank_values=True, errors="strict"))
    except UnicodeError:
        raise InvalidRequestError(
            "the query does not decode to UTF-8: percent-encode each value's UTF-8 bytes"
        ) from None


def whole_number(text: str, name: str, within: range | None = None) -> int:
    is_number = text.isascii() and text.isdecimal() and len(text) <= 18
    if not is_number or (within is not None and int(text) not in within):
        bounds = "" if within is None else f" from {within[0]} to {within[-1]:,}"
        raise InvalidRequestError(f"{name} is {shown(text, 40)}: give a whole number{bounds}")
    return int(text)


def choice(text: str, name: str, *words: str) -> str:
    if text not in words:
        cure = " or ".join(word or "no value" for word in words)
        raise InvalidRequestError(f"{name}={shown(text, 40)} is not a choice: use {cure}")
    return text


def part_number(text: str) -> int:
    return whole_number(text.strip(), "the part number", range(1, MAX_PARTS + 1))


def endpoint_path(raw_path: str) -> str:
    """Decoded, and without its first slash."""
    if not raw_path.startswith("/"):
        raise InvalidRequestError("the daemon is an endpoint, not an HTTP proxy: set NO_PROXY")
    return percent_decode(raw_path[1:])
