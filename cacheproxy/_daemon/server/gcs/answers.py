"""Answers of the JSON API, and each failure as the clients of GCS expect it."""

from collections.abc import Mapping

import msgspec
from aiohttp import web

from cacheproxy._daemon.origin.gcs.answers import Document
from cacheproxy._daemon.server.s3.documents import elements, error_response, xml_response
from cacheproxy._daemon.server.statuses import UnauthenticatedError, error_headers, gcs_status_of
from cacheproxy._protocol.errors import CacheProxyError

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


def json_refusal(error: CacheProxyError) -> web.Response:
    status = gcs_status_of(error)
    if status == 304:
        return web.Response(status=status)
    reason = _REASONS.get(status, "backendError" if status >= 500 else "invalid")
    message = str(error).encode(errors="replace").decode()
    detail = {"message": message, "domain": "global", "reason": reason}
    document = {"error": {"code": status, "message": message, "errors": [detail]}}
    return json_response(document, error_headers(error), status)


def xml_refusal(request: web.BaseRequest, error: CacheProxyError) -> web.Response:
    if isinstance(error, UnauthenticatedError):
        inner = elements(Code="AuthenticationRequired", Message=str(error))
        return xml_response("Error", inner, error_headers(error), 401)
    return error_response(request, error)
