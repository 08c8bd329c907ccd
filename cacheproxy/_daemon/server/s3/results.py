"""The answer to a write that may take the origin minutes, such as a copy."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from cacheproxy._daemon.origin.s3.writes import Headers, Result
from cacheproxy._daemon.server.headers import PAGE_GUARD_LINES, header_lines
from cacheproxy._daemon.server.reply import Reply
from cacheproxy._daemon.server.s3.documents import (
    DECLARATION,
    code_of,
    document,
    error_xml,
    inner_xml,
)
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
            reply = Reply(request, 200, _lines(headers), None)
            reply.add(DECLARATION)
        reply.add(b" ")
        await reply.flush()

    try:
        result = await work(on_wait)
    except CacheProxyError as error:
        if reply is None:
            raise
        body = error_xml(code_of(error)[1], str(error))
    else:
        if reply is None:
            return await answer_with(request, result)
        body = _body(result)
    reply.add(body.removeprefix(DECLARATION))
    return await reply.finish()


async def answer_with(request: web.BaseRequest, result: Result) -> web.StreamResponse:
    body = _body(result)
    reply = Reply(request, 200, _lines(result.headers), len(body))
    reply.add(body)
    return await reply.finish()


def _body(result: Result) -> bytes:
    return document(result.document.tag, inner_xml(result.document))


def _lines(headers: Headers) -> str:
    own = [(name, value) for name, value in headers if name.startswith("x-amz-")]
    return header_lines(own) + "Content-Type: application/xml\r\n" + PAGE_GUARD_LINES
