"""An answer that goes to a client as the origin gave it, and into no cache."""

import re

from cacheproxy._daemon.origin.metadata import quoted_etag
from cacheproxy._daemon.origin.pool import NETWORK_ERRORS
from cacheproxy._daemon.origin.response import Response
from cacheproxy._daemon.origin.s3.answers import passed_headers
from cacheproxy._protocol.errors import (
    OriginUnavailableError,
)
from cacheproxy._protocol.urls import ObjectUrl, shown

_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,20})-([0-9]{1,20})/[0-9]+")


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
            return await self._response.content.readany()
        except NETWORK_ERRORS:
            raise OriginUnavailableError(
                f"the origin broke off its answer about {shown(str(self._url))}: try again"
            ) from None

    def close(self) -> None:
        self._response.close()
