"""A cloud machine's metadata server, asked directly and never through a proxy. It all blocks."""

from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from cacheproxy._daemon.origin.lookup import MetadataOutageError

_FIRMWARE_VENDOR = Path("/sys/class/dmi/id/bios_vendor")
_MAX_ANSWER_BYTES = 2**16


class MetadataServer(NamedTuple):
    url: str
    # On a machine with this maker's firmware, the server is late if it cannot be reached.
    vendor: str | None
    timeout_s: float

    def ask(self, method: str, path: str, headers: dict[str, str]) -> str | None:
        """Empty if it has no such thing. None if there is no server, as on a laptop."""
        is_connected = False
        try:
            connection = HTTPConnection(urlsplit(self.url).netloc, timeout=self.timeout_s)
            with closing(connection):
                connection.connect()
                is_connected = True
                connection.request(method, path, headers=headers)
                response = connection.getresponse()
                body = response.read(_MAX_ANSWER_BYTES)
        except (OSError, HTTPException, ValueError) as error:
            if is_connected or self._is_expected():
                raise self.outage("does not answer") from error
            return None
        if is_outage(response.status):
            raise self.outage(f"answers {response.status}")
        return body.decode(errors="replace") if response.status == 200 else ""

    def outage(self, cause: str) -> MetadataOutageError:
        return MetadataOutageError(
            f"the daemon has no credentials, since the metadata server at {self.url} {cause}: "
            "try again, or give the daemon credentials of its own"
        )

    def _is_expected(self) -> bool:
        with suppress(OSError, ValueError):
            return self.vendor is not None and self.vendor in _FIRMWARE_VENDOR.read_text()
        return False


def is_outage(status: int) -> bool:
    return status == 429 or status >= 500
