"""A loopback server that sends exactly the bytes that a test gives it."""

import asyncio
import datetime
import inspect
import json
from contextlib import closing, suppress
from dataclasses import dataclass
from urllib.parse import parse_qsl

VERSION_HEADERS = {"ETag": '"v1"', "x-goog-generation": "1"}
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
VERSIONS = {"s3": '"v1"', "gs": "1"}


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))


class ThenClose(bytes):
    """An answer after which the server closes the connection."""


def answer(status=200, body=b"", headers=None):
    """``Content-Length`` is added, unless it is given or set to None."""
    body = body.encode() if isinstance(body, str) else body
    fields = {"Content-Length": len(body), **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode("utf-8", "surrogateescape") + body


def json_answer(value, status=200):
    return answer(status, json.dumps(value), {"Content-Type": "application/json"})


def object_answer(body=b"hello", status=200, headers=None):
    """One that both stores' origins accept."""
    return answer(status, body, {**VERSION_HEADERS, **(headers or {})})


def s3_error(status, code, message="", headers=None, extra=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message>{extra}</Error>"
    return answer(status, body, headers)


def s3_page(inner="<IsTruncated>false</IsTruncated>"):
    namespace = "http://s3.amazonaws.com/doc/2006-03-01/"
    return answer(200, f'<ListBucketResult xmlns="{namespace}">{inner}</ListBucketResult>')


def in_an_hour():
    return (datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)).isoformat()


class Scripted:
    def __init__(self, script):
        """``script`` is an answer, or a function from a request to one, which may be async."""
        self.script = script
        self.requests: list[Request] = []
        self.connections = 0
        # What it sends to a client that asks before it sends its body.
        self.before_body = lambda request: CONTINUE
        self._handlers = set()

    async def start(self, tls=None):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls, backlog=512)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    async def close(self):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers)

    async def all_closed(self):
        await asyncio.wait(self._handlers)

    async def _serve(self, reader, writer):
        self.connections += 1
        self._handlers.add(asyncio.current_task())
        with closing(writer), suppress(EOFError, OSError, asyncio.CancelledError):
            reply = b""
            while not isinstance(reply, ThenClose):
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
                headers = {n.lower(): v.strip() for n, v in (x.split(":", 1) for x in lines)}
                if "expect" in headers:
                    early = self.before_body(Request(*first.split()[:2], headers, b""))
                    writer.write(early)
                    if isinstance(early, ThenClose):
                        break
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                request = Request(*first.split()[:2], headers, body)
                self.requests.append(request)
                reply = self.script(request) if callable(self.script) else self.script
                reply = await reply if inspect.isawaitable(reply) else reply
                head, gap, rest = reply.partition(b"\r\n\r\n")
                writer.write(head + gap + (b"" if request.method == "HEAD" else rest))


async def body_of(download):
    with closing(download):
        pieces = []
        while piece := await download.read():
            pieces.append(piece)
        return b"".join(pieces)


async def fetch(origin, key="key", bucket="data", **arguments):
    return await body_of(await origin.get(bucket, key, **arguments))
