"""What the routes share: a request's query, job and short JSON body, and the answer's headers."""

from collections.abc import Mapping

import msgspec
from aiohttp import web

from cacheproxy._daemon.server.bodies import Body
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.headers import INERT_LINES
from cacheproxy._daemon.server.native.documents import MAX_PART_BYTES, T, Utf8
from cacheproxy._daemon.server.requests import parse_query
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_JOB_NAME_CHARS
from cacheproxy._protocol.urls import shown

INSTANCE = "X-Cacheproxy-Instance"


class Query(dict[str, str]):
    """To index it refuses a request that lacks the parameter."""

    def __init__(self, request: web.BaseRequest, *known: str) -> None:
        super().__init__(parse_query(request.raw_path.partition("?")[2]))
        for name in self:
            if name not in known:
                raise InvalidRequestError(
                    f"{shown(name)} is not a parameter of this route: use {', '.join(known)}, "
                    "and percent-encode any '&' in a value"
                )

    def __missing__(self, name: str) -> str:
        raise InvalidRequestError(f"the query lacks {name}=: add it, percent-encoded")

    def is_true(self, name: str, default: str) -> bool:
        if (value := self.get(name, default)) not in ("true", "false"):
            raise InvalidRequestError(f"{name}={shown(value)} is not a choice: use true or false")
        return value == "true"


def checked_job(name: str | None) -> str | None:
    if name is not None and not 0 < len(name) <= MAX_JOB_NAME_CHARS:
        raise InvalidRequestError(
            f"the job's name has {len(name)} characters: use 1 to {MAX_JOB_NAME_CHARS}"
        )
    return name


async def read_fields(
    context: Context, request: web.BaseRequest, fields: type[T], limit_bytes: int = MAX_PART_BYTES
) -> T:
    """Decode a body that has no list of URLs."""
    text = await Body(request, context.bodies, limit_bytes, fields.cure).read()
    return fields.decode(Utf8().convert(text, final=True))


def reply_lines(context: Context) -> str:
    """For a ``Reply``. The front adds the same to any other answer."""
    return f"{INSTANCE}: {context.instance}\r\n{INERT_LINES}"


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] = {}
) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
