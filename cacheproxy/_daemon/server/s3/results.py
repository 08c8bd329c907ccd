"""The origin's answer to a write, which for a copy or a join may take minutes."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from cacheproxy._daemon.origin.s3.writes import Acknowledgement, Headers, Result
from cacheproxy._daemon.server.headers import INERT_LINES, header_lines
from cacheproxy._daemon.server.reply import Reply
from cacheproxy._daemon.server.s3.documents import (
    DECLARATION,
    document,
    elements,
    inner_xml,
    xml_response,
)
from cacheproxy._daemon.server.statuses import s3_status_of
from cacheproxy._protocol.errors import CacheProxyError

OnWait = Callable[[Headers], Awaitable[None]]


async def answer_slowly(
    request: web.BaseRequest, work: Callable[[OnWait], Awaitable[Result]]
) -> web.StreamResponse:
    """Pass on the origin's signs of life, so that the client's own timeout does not fire.

    The first one commits us to a 200. As on S3, a failure after it is told in the body.
    """
    reply: Reply | None = None

    async def on_wait(headers: Headers) -> None:
        nonlocal reply
        if reply is None:
            lines = header_lines(_own(headers)) + "Content-Type: application/xml\r\n" + INERT_LINES
            reply = Reply(request, 200, lines, None)
            reply.add(DECLARATION)
        reply.add(b" ")
        await reply.flush()

    try:
        result = await work(on_wait)
    except CacheProxyError as error:
        if reply is None:
            raise
        body = document("Error", elements(Code=s3_status_of(error)[1], Message=str(error)))
    else:
        if reply is None:
            return answer_with(result)
        body = document(result.document.tag, inner_xml(result.document))
    reply.add(body.removeprefix(DECLARATION))
    return await reply.finish()


def answer_with(result: Result) -> web.Response:
    return xml_response(result.document.tag, inner_xml(result.document), _own(result.headers))


def acknowledged(done: Acknowledgement, status: int = 200) -> web.Response:
    etag = [("ETag", done.etag)] if done.etag else []
    return web.Response(status=status, headers=_own(done.headers) + etag)


def _own(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name.startswith("x-amz-")]
