"""S3's XML, which the XML API of GCS has too: results and errors."""

import re
import secrets
from xml.etree import ElementTree

from aiohttp import hdrs, web
from aiohttp.typedefs import LooseHeaders

from cacheproxy._daemon.server.statuses import error_headers, s3_status_of
from cacheproxy._protocol import errors

DECLARATION = b'<?xml version="1.0" encoding="UTF-8"?>\n'
REQUEST_ID = "x-amz-request-id"
_NAMESPACE = ' xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
# A parser would turn a bare carriage return into a line feed, and so name another key.
_NEEDS_ESCAPE = re.compile("[&<>\x00-\x08\x0b-\x1f\ud800-\udfff]")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def as_text(value: str) -> str:
    return _NEEDS_ESCAPE.sub(_escaped, value)


def _escaped(found: re.Match[str]) -> str:
    character = found[0]
    if character >= "\ud800":
        return "\ufffd"
    return _ENTITIES.get(character) or f"&#x{ord(character):x};"


def elements(**fields: str | None) -> str:
    """One element for each field that has a value."""
    return "".join(
        f"<{name}>{as_text(value)}</{name}>" for name, value in fields.items() if value is not None
    )


def document(root: str, inner: str) -> bytes:
    namespace = "" if root == "Error" else _NAMESPACE
    return DECLARATION + f"<{root}{namespace}>{inner}</{root}>".encode()


def xml_response(
    root: str, inner: str, headers: LooseHeaders | None = None, status: int = 200
) -> web.Response:
    body = document(root, inner)
    return web.Response(status=status, body=body, headers=headers, content_type="application/xml")


def inner_xml(element: ElementTree.Element) -> str:
    """The content of a parsed element whose names have no namespace."""
    if not len(element):
        return as_text(element.text or "")
    return "".join(f"<{child.tag}>{inner_xml(child)}</{child.tag}>" for child in element)


def new_request_id() -> str:
    return secrets.token_hex(8).upper()


def error_response(request: web.BaseRequest, error: errors.CacheProxyError) -> web.Response:
    status, code = s3_status_of(error)
    details = {"Resource": request.raw_path.partition("?")[0]}
    if isinstance(error, errors.RangeNotSatisfiableError) and error.size is not None:
        details["RangeRequested"] = request.headers.get(hdrs.RANGE, "")
        details["ActualObjectSize"] = str(error.size)
    # If the origin refused, its own id is the one that its operator can look up.
    headers = {REQUEST_ID: new_request_id(), **error_headers(error)}
    headers |= {name: value for name, value in error.origin_headers if value.isprintable()}
    headers.pop("WWW-Authenticate", None)
    if request.method == "HEAD":
        # Its answer has no body to give the reason in.
        headers["x-amz-error-code"] = code.encode("unicode_escape").decode()
        headers["x-amz-error-message"] = str(error).encode("unicode_escape").decode()
    inner = elements(Code=code, Message=str(error), **details, RequestId=headers[REQUEST_ID])
    response = xml_response("Error", inner, headers, status)
    if hdrs.EXPECT in request.headers:
        # botocore keeps an early answer, and takes it for the next one on that connection too.
        response.force_close()
    return response
