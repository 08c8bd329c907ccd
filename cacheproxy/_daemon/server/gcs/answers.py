"""Objects and failures as GCS describes them. Every link leads back to the daemon."""

import re
from base64 import b64decode
from collections.abc import Iterable, Mapping
from functools import lru_cache
from urllib.parse import unquote

import msgspec
from aiohttp import web

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.gcs.answers import (
    COMPONENT_COUNT,
    FIELD_OF_HEADER,
    KEY_HASH,
    USER_METADATA,
    Document,
)
from cacheproxy._daemon.origin.gcs.requests import object_path
from cacheproxy._daemon.origin.metadata import Headers
from cacheproxy._daemon.server.headers import header_lines, iso_date
from cacheproxy._daemon.server.s3.documents import elements, error_response, xml_response
from cacheproxy._daemon.server.statuses import UnauthenticatedError, error_headers, gcs_status_of
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl

FIELD_OF_CHECKSUM = {"crc32c": "crc32c", "md5": "md5Hash"}

_ENCODED_WORD = re.compile(r"=\?UTF-8\?B\?((?:[\w+/]{4})*(?:[\w+/]{3}=|[\w+/]{2}==)?)\?=", re.ASCII)
# Every other path is a bucket and a key of the XML API.
JSON_PATHS = tuple(f"{api}/storage/v1" for api in ("", "/download", "/upload", "/batch"))
_REASONS = {
    400: "invalid",
    401: "authError",
    403: "forbidden",
    404: "notFound",
    408: "requestTimeout",
    409: "conflict",
    410: "gone",
    412: "conditionNotMet",
    416: "requestedRangeNotSatisfiable",
    429: "rateLimitExceeded",
    501: "notImplemented",
}


def json_response(
    document: Document, headers: Mapping[str, str] = {}, status: int = 200
) -> web.Response:
    own = {"Content-Type": "application/json; charset=UTF-8", "Cache-Control": "no-store"}
    return web.Response(
        status=status, body=msgspec.json.encode(document), headers={**own, **headers}
    )


def refusal(request: web.BaseRequest, error: CacheProxyError) -> web.Response:
    status = gcs_status_of(error)
    if status == 304:
        return web.Response(status=status)
    if not request.raw_path.startswith(JSON_PATHS):
        if not isinstance(error, UnauthenticatedError):
            return error_response(request, error)
        inner = elements(Code="AuthenticationRequired", Message=str(error))
        return xml_response("Error", inner, error_headers(error), status)
    reason = _REASONS.get(status, "backendError" if status >= 500 else "invalid")
    message = str(error).encode(errors="replace").decode()
    detail = {"message": message, "domain": "global", "reason": reason}
    document = {"error": {"code": status, "message": message, "errors": [detail]}}
    return json_response(document, error_headers(error), status)


def resource_of(root: str, url: ObjectUrl, info: ObjectInfo) -> Document:
    modified = iso_date(int(info.modified_at))
    return {
        "kind": "storage#object",
        "id": f"{url.bucket}/{url.key}/{info.version}",
        **_links(root, url, info.version),
        "name": url.key,
        "bucket": url.bucket,
        "generation": info.version,
        "size": str(info.size),
        "etag": info.etag.strip('"'),
        "timeCreated": modified,
        "updated": modified,
        **{FIELD_OF_CHECKSUM[name]: value for name, value in info.checksums},
        **_described_fields(info.headers),
    }


def relinked(root: str, url: ObjectUrl, resource: Document) -> Document:
    """The origin's own description of an object."""
    fields = {**resource, **_links(root, url, resource.get("generation"))}
    # A client would send it back with its next change, which would then be refused.
    fields.pop("acl", None)
    return fields


def resource_response(root: str, url: ObjectUrl, resource: Document) -> web.Response:
    return json_response(relinked(root, url, resource))


def download_lines(info: ObjectInfo, partial: bool, *, unzipped: bool = False) -> str:
    lines = (
        f"{_described_lines(info.headers, unzipped)}x-goog-generation: {info.version}\r\n"
        f"x-goog-stored-content-length: {info.size}\r\n"
    )
    if partial or not info.checksums:
        return lines
    return lines + header_lines(hash_header(info.checksums).items())


def hash_header(checksums: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {"x-goog-hash": ",".join(map("=".join, checksums))}


def _links(root: str, url: ObjectUrl, generation: object) -> dict[str, str]:
    path = object_path(url)
    return {
        "selfLink": root + path,
        "mediaLink": f"{root}/download{path}?generation={generation}&alt=media",
    }


@lru_cache(maxsize=256)
def _described_fields(headers: Headers) -> Document:
    fields: Document = {}
    for name, spelled in headers:
        value = _as_given(spelled)
        if name in FIELD_OF_HEADER:
            fields[FIELD_OF_HEADER[name]] = value
        elif name.startswith(USER_METADATA):
            fields.setdefault("metadata", {})[unquote(name.removeprefix(USER_METADATA))] = value
        elif name == COMPONENT_COUNT:
            fields["componentCount"] = int(value)
        elif name == KEY_HASH:
            fields["customerEncryption"] = {"encryptionAlgorithm": "AES256", "keySha256": value}
    return fields


def _as_given(value: str) -> str:
    """The cache holds a value that is unfit for a header as an encoded word, and no other."""
    if found := _ENCODED_WORD.fullmatch(value):
        decoded = b64decode(found[1]).decode(errors="replace")
        if not decoded.isprintable():
            return decoded
    return value


@lru_cache(maxsize=256)
def _described_lines(headers: Headers, unzipped: bool) -> str:
    passed = {"content-type": "application/octet-stream", **dict(headers)}
    passed["x-goog-stored-content-encoding"] = passed.get("content-encoding", "identity")
    if "content-encoding" in passed:
        passed["Vary"] = "Accept-Encoding"
    if unzipped:
        del passed["content-encoding"]
        # By this a client knows that the checksums are of other bytes than it gets.
        passed["x-guploader-response-body-transformations"] = "gunzipped"
        passed["Warning"] = "214 UploadServer gunzipped"
    return header_lines(passed.items())
