"""What a GCS request names and asks for. No I/O.

Each operation lists the parameters that it knows, and any other is refused: to drop it would
change the request's meaning, and to pass it on would lend the daemon's token to it unchecked.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec
from aiohttp import web

from cacheproxy._daemon.origin.gcs.answers import KEY_HASH, Document
from cacheproxy._daemon.server.bodies import Body, BodyBudget
from cacheproxy._daemon.server.s3.documents import not_implemented
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

# GCS allows 8 KiB of custom metadata, and a compose names at most 32 objects.
MAX_FIELDS_BYTES = 256 * 2**10
CUSTOMER_KEY = ("x-goog-encryption-algorithm", "x-goog-encryption-key", KEY_HASH)
CONDITIONS = (
    "ifGenerationMatch",
    "ifGenerationNotMatch",
    "ifMetagenerationMatch",
    "ifMetagenerationNotMatch",
)
# The starts of the headers and parameters about the client's own signature or software.
FOR_US = (
    *("x-goog-algorithm", "x-goog-api-", "x-goog-content-sha256", "x-goog-credential"),
    *("x-goog-date", "x-goog-expires", "x-goog-gcs-idempotency-token", "x-goog-project-id"),
    *("x-goog-signature", "x-goog-signedheaders", "x-goog-user-project"),
)
# With the right to write, a client does not get the right to publish.
_ACLS = ("predefinedAcl", "destinationPredefinedAcl")
_PRIVATE_ACLS = ("", "private", "projectPrivate", "bucketOwnerRead", "bucketOwnerFullControl")
# An answer has all its fields and no access list whatever these say, and who pays is a setting.
_IGNORED = frozenset(
    {"alt", "fields", "prettyPrint", "projection", "quotaUser", "userIp", "userProject"}
)


class GcsRequest(NamedTuple):
    """A request in the terms of the JSON API, into which one of the XML API is translated."""

    http: web.BaseRequest
    query: Mapping[str, str]
    bodies: BodyBudget

    @property
    def root(self) -> str:
        """The daemon's URL as this client knows it, for the links that lead back here."""
        return f"{self.http.scheme}://{self.http.host}"

    def parameters(self, *known: str) -> dict[str, str]:
        """Those of the known parameters that have a value. Any other refuses the request."""
        for name in self.query:
            if name not in known and name not in _IGNORED:
                raise not_implemented(f"{self.http.method} with the parameter {shown(name, 60)}")
            if name in _ACLS and self.query[name] not in _PRIVATE_ACLS:
                raise not_implemented(f"the access list {shown(self.query[name], 60)}")
        return {name: value for name, value in self.query.items() if value and name in known}

    def headers(self, names: Collection[str]) -> dict[str, str]:
        """Those of the headers with these lower-case names that are there, fit to be sent on."""
        given = self.http.headers
        found = {name: ",".join(given.getall(name)) for name in names if name in given}
        for name, value in found.items():
            if not value.isprintable():
                raise InvalidRequestError(
                    f"the header {shown(name, 60)} is not printable UTF-8: encode its value"
                )
        return found

    async def fields(self) -> Document:
        """The JSON object that is the body, if there is a body."""
        with Body(self.http, self.bodies, MAX_FIELDS_BYTES, "send less metadata") as body:
            return parse_fields(b"".join([data async for data in body]))


def parse_fields(text: bytes) -> Document:
    try:
        return msgspec.json.decode(text.strip() or b"{}", type=Document | None) or {}
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"the metadata is not a JSON object ({shown(str(error), 80)}): send one in UTF-8"
        ) from None


def is_set(parameters: Mapping[str, str], name: str) -> bool:
    value = parameters.get(name, "false").lower()
    if value not in ("true", "false", "1", "0"):
        raise InvalidRequestError(f"{name} is {shown(value, 40)}: use true or false")
    return value in ("true", "1")
