"""A request to the native API: its query, its job, a short JSON body, and its answer."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import msgspec
from aiohttp import web

from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.headers import INERT_LINES
from cacheproxy._daemon.server.native.documents import MAX_PART_BYTES, T, Utf8
from cacheproxy._daemon.server.reply import Reply
from cacheproxy._daemon.server.requests import Request, choice, parse_query
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError, error_to_json
from cacheproxy._protocol.limits import MAX_JOB_NAME_CHARS
from cacheproxy._protocol.urls import shown

INSTANCE = "X-Cacheproxy-Instance"

_HEARTBEAT_S = 2.0


class Query(dict[str, str]):
    """To index it refuses a request that lacks the parameter."""

    def __missing__(self, name: str) -> str:
        raise InvalidRequestError(f"the query lacks {name}=: add it, percent-encoded")

    def is_true(self, name: str, default: str) -> bool:
        return choice(self.get(name, default), name, "true", "false") == "true"


class NativeRequest(Request):
    def query(self, *known: str) -> Query:
        query = Query(parse_query(self.http.raw_path.partition("?")[2]))
        for name in query:
            if name not in known:
                raise InvalidRequestError(
                    f"{shown(name)} is not a parameter of this route: use {', '.join(known)}, "
                    "and percent-encode any '&' in a value"
                )
        return query

    async def fields(self, kind: type[T], limit_bytes: int = MAX_PART_BYTES) -> T:
        """Decode a body that has no list of URLs."""
        text = await self.body(limit_bytes, kind.cure).read()
        return kind.decode(Utf8().convert(text, final=True))

    def stream(self, lines: str = "", on_long_pause: Callable[[], None] | None = None) -> Reply:
        """An answer of unknown length."""
        lines = reply_lines(self.context) + lines
        return Reply(self.http, 200, lines, None, on_long_pause=on_long_pause)

    async def patiently(self, work: Coroutine[Any, Any, object]) -> web.StreamResponse:
        """Answer with JSON that may take longer than a client waits in silence.

        A slow answer begins with line ends, and then has any error in its body.
        """
        task = asyncio.create_task(work)
        try:
            if (await asyncio.wait([task], timeout=_HEARTBEAT_S))[0]:
                return json_response(task.result())
            with self.stream("Content-Type: application/json\r\n") as reply:
                while not task.done():
                    reply.add(b"\n")
                    await reply.flush()
                    await asyncio.wait([task], timeout=_HEARTBEAT_S)
                try:
                    result = task.result()
                except CacheProxyError as error:
                    result = {"error": error_to_json(error)}
                reply.add(msgspec.json.encode(result))
                return await reply.finish()
        finally:
            if task.cancel():
                await asyncio.wait([task])

    def departure(self) -> Callable[[], bool]:
        """Tells later whether it was the client that closed this connection."""
        connections = self.context.connections
        displaced = connections.displaced
        # The longest idle connection is displaced first, so any that was may be this one.
        return lambda: connections.displaced == displaced


def checked_job(name: str | None) -> str | None:
    if name is not None and not 0 < len(name) <= MAX_JOB_NAME_CHARS:
        raise InvalidRequestError(
            f"the job's name has {len(name)} characters: use 1 to {MAX_JOB_NAME_CHARS}"
        )
    return name


def reply_lines(context: Context) -> str:
    """For a ``Reply``. The front adds the same to any other answer."""
    return f"{INSTANCE}: {context.instance}\r\n{INERT_LINES}"


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] = {}
) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
