"""gcloud-aio's ``Storage``, which spells and parses the requests about metadata.

It sends through the daemon's pool, in place of a session: with one of aiohttp's it would follow
redirects, read an answer of any length, and turn the key ``..`` into the bucket's URL.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import msgspec

from cacheproxy._daemon.origin.lookup import Found

_ROOT = "gcs:"


def find_storage() -> Found[Any]:
    """This blocks. Each call is given a ``Session`` of its own."""
    from gcloud.aio.storage import Storage

    # For an emulator it asks for no token. The session adds ours, where one may go.
    no_token: Any = object()
    return Found(Storage(token=no_token, api_root=_ROOT, api_is_dev=True))


@dataclass(slots=True)
class _Answer:
    body: bytes
    status: int = 200

    async def read(self) -> bytes:
        return self.body

    async def text(self) -> str:
        return ""

    async def json(self, **_: object) -> Any:
        return msgspec.json.decode(self.body)


@dataclass
class Session:
    # Takes a method, a path, a query and a JSON body. Gives the body of a success, or raises.
    send: Callable[[str, str, Mapping[str, str], bytes | None], Awaitable[bytes]]

    async def _request(self, method: str, url: str, **options: Any) -> _Answer:
        path = url.removeprefix(_ROOT)
        return _Answer(await self.send(method, path, options["params"], options.get("data")))

    get = partialmethod(_request, "GET")
    patch = partialmethod(_request, "PATCH")
    delete = partialmethod(_request, "DELETE")
