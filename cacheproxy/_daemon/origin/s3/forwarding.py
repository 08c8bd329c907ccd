"""An answer that goes to a client as the origin gave it, and into no cache."""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from xml.etree.ElementTree import Element

from cacheproxy._daemon.origin.answer import Response
from cacheproxy._daemon.origin.metadata import quoted_etag
from cacheproxy._daemon.origin.pages import MAX_PAGE_BYTES
from cacheproxy._daemon.origin.refusals import unintelligible
from cacheproxy._daemon.origin.s3.answers import PREAMBLE, parse_document, passed_headers
from cacheproxy._protocol.errors import OriginUnavailableError
from cacheproxy._protocol.urls import ObjectUrl, shown

_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,20})-([0-9]{1,20})/[0-9]+")
# The other headers describe the object's content, which a document is not.
_KEPT = ("x-amz-", "etag", "last-modified")


class PassedDocument(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes
    # Its names have no namespace.
    root: Element


class PassedAnswer:
    def __init__(self, response: Response, url: ObjectUrl) -> None:
        self._response = response
        self._url = url
        self.status = response.status
        self.headers = passed_headers(response)
        self.etag = quoted_etag(response.headers.get("ETag", ""))
        self.length = response.content_length
        if response.status == 304:
            self.length = 0

    def extent(self) -> tuple[int, int] | None:
        """The start and end in the object of the bytes that it describes, if it says."""
        if found := _CONTENT_RANGE.fullmatch(self._response.headers.get("Content-Range", "")):
            return int(found[1]), int(found[2]) + 1
        return None

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        try:
            return await self._response.read()
        except OSError:
            raise OriginUnavailableError(
                f"the origin broke off its answer about {shown(str(self._url))}: try again"
            ) from None

    async def read_xml(
        self,
        root_name: str,
        on_wait: Callable[[list[tuple[str, str]]], Awaitable[None]] | None = None,
    ) -> bytes:
        """All of the body. ``on_wait`` is told of the blanks that come before its root."""
        text = bytearray()
        while piece := await self.read():
            text += piece
            if len(text) > MAX_PAGE_BYTES:
                raise unintelligible(self._url, f"an endless {root_name}")
            if on_wait is not None and piece.isspace() and PREAMBLE.fullmatch(text):
                await on_wait(self.headers)
        return bytes(text)

    async def read_document(self, root_name: str) -> PassedDocument:
        body, root = b"", Element(root_name)
        if self.status != 304:
            body = await self.read_xml(root_name)
            root = await parse_document(body, root_name, self._url)
        if root.tag == "Error":
            raise unintelligible(self._url, f"an Error in place of a {root_name}")
        headers = [(name, value) for name, value in self.headers if name.lower().startswith(_KEPT)]
        return PassedDocument(self.status, headers, body, root)

    def close(self) -> None:
        self._response.close()
