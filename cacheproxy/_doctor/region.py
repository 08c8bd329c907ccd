"""Where a bucket is, if it will say."""

import asyncio
from contextlib import suppress

from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.origin.gcs.requests import bucket_path
from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl


async def region_of(origin: Origin, url: ObjectUrl, timeout_s: float) -> str | None:
    """None if it does not: the right to read objects does not include this one."""
    region, bucket = None, url._replace(key="")
    with suppress(CacheProxyError, TimeoutError):
        async with asyncio.timeout(timeout_s):
            if isinstance(origin, GcsOrigin):
                region = (await origin.look_up(bucket_path(bucket), bucket, {})).get("location")
            else:
                region = await as_s3(origin).head_bucket(bucket, {})
    return str(region).lower() if region else None
