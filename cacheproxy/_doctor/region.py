"""Where a bucket is, if it will say."""

import asyncio
import json

from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.origin.pool import read_whole
from cacheproxy._daemon.origin.refusals import Refusal
from cacheproxy._daemon.origin.s3.origin import S3Origin
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl

_MAX_RESOURCE_BYTES = 2**20


async def region_of(origin: Origin, url: ObjectUrl, timeout_s: float) -> str | None:
    """None if it does not: the right to read objects does not include this one."""
    region = None
    try:
        async with asyncio.timeout(timeout_s):
            if isinstance(origin, S3Origin):
                answer = await origin.requests.send("HEAD", url._replace(key=""), {})
                if not isinstance(answer, Refusal):
                    answer.release()
                    region = answer.headers.get("x-amz-bucket-region")
            elif isinstance(origin, GcsOrigin):
                answer = await origin.requests.send("GET", f"/storage/v1/b/{url.bucket}", {}, {})
                if not isinstance(answer, Refusal):
                    region = json.loads(await read_whole(answer, _MAX_RESOURCE_BYTES))["location"]
    except (CacheProxyError, TimeoutError, ValueError, LookupError, TypeError):
        return None
    return str(region).lower() if region else None
