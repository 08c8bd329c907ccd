"""How the doctor reaches a bucket: by the daemon's own origin code, with no daemon."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.registry import open_origin
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._launch.requested import RequestedSettings
from cacheproxy._protocol.errors import OriginTimeoutError, OriginUnavailableError
from cacheproxy._protocol.urls import ObjectUrl, shown

T = TypeVar("T")

ATTEMPTS = 4


def prepare_process(requested: RequestedSettings) -> None:
    # What the origins would log, the report says.
    logging.getLogger("cacheproxy._daemon.origin").addHandler(logging.NullHandler())
    # The origins read the process's variables, and must not find those that lead to a daemon.
    for name in os.environ.keys() - requested.environment.keys():
        del os.environ[name]


@asynccontextmanager
async def opened_origin(settings: OriginSettings, url: ObjectUrl) -> AsyncIterator[Origin]:
    origin = open_origin(settings, url.store)
    try:
        yield origin
    finally:
        await origin.close()


async def in_time(call: Awaitable[T], url: ObjectUrl, timeout_s: float) -> T:
    try:
        async with asyncio.timeout(timeout_s):
            return await call
    except OriginTimeoutError:
        raise
    except TimeoutError:
        raise OriginTimeoutError(
            f"a request for {shown(str(url))} got no answer in time: check the endpoint and the "
            "network"
        ) from None


async def retried(call: Callable[[], Awaitable[T]], url: ObjectUrl, timeout_s: float) -> T:
    """Make a call that is safe to repeat."""
    for attempt in range(ATTEMPTS - 1):
        with suppress(OriginUnavailableError):
            return await in_time(call(), url, timeout_s)
        await asyncio.sleep(0.1 * 2**attempt)
    return await in_time(call(), url, timeout_s)
