"""What a GCS request names and asks for, and the origin as that request selects it."""

from collections.abc import Collection
from typing import cast

import msgspec

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.gcs.answers import KEY_HASH, Document
from cacheproxy._daemon.origin.gcs.changes import Terms
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.server.requests import StoreRequest, whole_number
from cacheproxy._daemon.server.statuses import NotModifiedError, OtherVersionError, not_implemented
from cacheproxy._protocol.errors import InvalidRequestError, PreconditionFailedError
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
# With the right to write, a client does not get the right to publish.
_ACLS = ("predefinedAcl", "destinationPredefinedAcl")
_PRIVATE_ACLS = ("", "private", "projectPrivate", "bucketOwnerRead", "bucketOwnerFullControl")
# An answer has all its fields and no access list whatever these say, and who pays is a setting.
_IGNORED = frozenset(
    {"alt", "fields", "prettyPrint", "projection", "quotaUser", "userIp", "userProject"}
)


class GcsRequest(StoreRequest):
    """A request in the terms of the JSON API, into which one of the XML API is translated."""

    def parameters(self, *known: str) -> dict[str, str]:
        """Those of the known parameters that have a value. Any other refuses the request."""
        self.allow(_IGNORED.union(known))
        for name in _ACLS:
            if self.query.get(name, "") not in _PRIVATE_ACLS:
                raise not_implemented(f"the access list {shown(self.query[name], 60)}")
        return {name: value for name, value in self.query.items() if value and name in known}

    def terms(self, *known: str, headers: Collection[str] = CUSTOMER_KEY) -> Terms:
        """Of a write, which always takes the conditions."""
        return Terms(self.parameters(*CONDITIONS, *known), self.headers(headers))

    async def fields(self) -> Document:
        """The JSON object that is the body, if there is a body."""
        return parse_fields(await self.body(MAX_FIELDS_BYTES, "send less metadata").read())

    def origin(self) -> GcsOrigin:
        """For what the cache cannot answer."""
        return cast(GcsOrigin, self.service.origin(self.url))


class Wanted:
    """Which generation a read wants, and on what conditions."""

    def __init__(self, request: GcsRequest) -> None:
        given = request.parameters("generation", *CONDITIONS)
        self.numbers = {name: str(whole_number(text, name)) for name, text in given.items()}
        self.key_headers = request.headers(CUSTOMER_KEY)
        generation = self.numbers.get("generation", "0")
        # The query that names the generation, if one is named.
        self.selection = {} if generation == "0" else {"generation": generation}

    def check(self, info: ObjectInfo) -> None:
        """Raise unless the request may have this version."""
        numbers = self.numbers
        if not numbers:
            return
        if self.selection.get("generation", info.version) != info.version:
            raise OtherVersionError(
                f"the origin has generation {info.version} in place of {numbers['generation']}"
            )
        actual = {
            "Generation": info.version,
            "Metageneration": dict(info.headers).get("x-goog-metageneration", "1"),
        }
        for name, number in actual.items():
            if (asked := numbers.get(f"if{name}Match", number)) != number:
                raise PreconditionFailedError(
                    f"the object's {name.lower()} is {number}, not {asked}: look it up again"
                )
        if any(numbers.get(f"if{name}NotMatch") == number for name, number in actual.items()):
            raise NotModifiedError(info)


def parse_fields(text: bytes) -> Document:
    try:
        return msgspec.json.decode(text.strip() or b"{}", type=Document | None) or {}
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"the metadata is not a JSON object ({shown(str(error), 80)}): send one in UTF-8"
        ) from None
