"""An origin's answer, and a GET made on aiohttp's connections and parser without its session.

Building the session's request and response objects costs a sixth of a small object's fill. No
other file uses what aiohttp leaves undocumented: a connection's protocol, its parser, and its
wait for a 100 Continue.
"""

from collections.abc import Mapping

from aiohttp import (
    BaseConnector,
    ClientConnectionError,
    ClientRequest,
    ClientResponse,
    ClientTimeout,
    StreamReader,
)
from aiohttp.connector import Connection
from multidict import CIMultiDictProxy
from yarl import URL

# A connection stops reading at twice this.
READ_BUFFER_BYTES = 128 * 1024
# Each item of an object's user metadata is a header.
MAX_HEADERS = 1024
MAX_FIELD_BYTES = 32 * 1024


def head_of_get(target: str, authority: str, headers: Mapping[str, str]) -> bytes | None:
    """None if the request holds anything but plain text, which the session must judge.

    Header names are in lower case.
    """
    lines = [f"GET {target} HTTP/1.1", *map(": ".join, {"host": authority, **headers}.items())]
    text = "".join(lines)
    if not (text.isascii() and text.isprintable()) or " " in target:
        return None
    return "\r\n".join([*lines, "\r\n"]).encode()


async def bare_get(
    connector: BaseConnector, server: ClientRequest, timeout: ClientTimeout, head: bytes
) -> "_BareResponse":
    """``server`` only says where to connect."""
    connection = await connector.connect(server, [], timeout)
    try:
        protocol, transport = connection.protocol, connection.transport
        if protocol is None or transport is None or transport.is_closing():
            raise ClientConnectionError
        protocol.set_response_params(
            read_until_eof=True,
            auto_decompress=False,
            read_bufsize=READ_BUFFER_BYTES,
            max_field_size=MAX_FIELD_BYTES,
            max_headers=MAX_HEADERS,
        )
        transport.write(head)
        while True:
            message, content = await protocol.read()
            if message.code >= 200 or message.code == 101:
                return _BareResponse(message.code, message.headers, content, server.url, connection)
    except BaseException:
        connection.close()
        raise


def send_body_uninvited(request: ClientRequest) -> None:
    """Stop the wait for a 100 Continue, which aiohttp would keep up for ever."""
    if (invitation := request._continue) is not None and not invitation.done():
        invitation.set_result(True)


class _BareResponse:
    __slots__ = ("_connection", "content", "headers", "status", "url")

    def __init__(
        self,
        status: int,
        headers: CIMultiDictProxy[str],
        content: StreamReader,
        url: URL,
        connection: Connection,
    ) -> None:
        self.status = status
        self.headers = headers
        self.content = content
        self.url = url
        self._connection = connection
        content.on_eof(connection.release)

    @property
    def content_length(self) -> int | None:
        text = self.headers.get("Content-Length")
        return None if text is None else int(text)

    def close(self) -> None:
        """Drop the connection, unless the body has ended."""
        if not self.content.is_eof():
            # Or a reader would wait for ever.
            self.content.set_exception(ClientConnectionError())
            self._connection.close()

    release = close


# Its headers have arrived. At the body's end, the connection goes back to the pool.
Response = ClientResponse | _BareResponse
