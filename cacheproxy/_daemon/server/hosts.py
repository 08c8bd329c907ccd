"""Which names the daemon answers to, and which requests a foreign web page made.

A page can point its own name at 127.0.0.1 (DNS rebinding), but its requests then carry that name.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable

from aiohttp import hdrs
from multidict import CIMultiDictProxy, istr

FETCH_SITE = istr("Sec-Fetch-Site")

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]{0,5})?")
_AUTHORITY = re.compile(r"https?://([^/]*)")


class Hosts:
    def __init__(self, allowed: Iterable[str], *, beyond_loopback: bool) -> None:
        """``allowed`` holds names, addresses, and patterns such as ``*.example.com``."""
        names = {"localhost", "*.localhost", *allowed}
        if beyond_loopback:
            names.add(socket.gethostname().lower())
        self._names = names
        self._suffixes = tuple(name[1:] for name in names if name.startswith("*."))
        self.beyond_loopback = beyond_loopback

    def __contains__(self, header: str) -> bool:
        found = _HOST.fullmatch(header.lower())
        if found is None:
            return False
        name = found[1] or found[2]
        if name in self._names or name.endswith(self._suffixes):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        # 0.0.0.0 and ::ffff:127.0.0.1 reach loopback too, but a browser does not tell them which
        # site is asking.
        return self.beyond_loopback or (
            address.is_loopback and not getattr(address, "ipv4_mapped", None)
        )


def from_another_site(headers: CIMultiDictProxy[str]) -> bool:
    """Whether a browser says that a page other than the daemon's own made this request."""
    if (site := headers.get(FETCH_SITE)) is not None and site not in ("same-origin", "none"):
        return True
    page = headers.get(hdrs.ORIGIN, headers.get(hdrs.REFERER))
    if page is None:
        return False
    authority = _AUTHORITY.match(page.lower())
    return authority is None or authority[1] != headers.get(hdrs.HOST, "").lower()


def follows_a_link(headers: CIMultiDictProxy[str]) -> bool:
    """Whether the answer goes to the user's own window, where the other site cannot read it."""
    return headers.get("Sec-Fetch-Dest", "document") == "document" and hdrs.ORIGIN not in headers
