"""An fsspec file system over the client: ``cacheproxy://s3/bucket/key`` and ``.../gs/...``."""

from cacheproxy.fsspec._filesystem import CacheProxyFileSystem
from cacheproxy.fsspec._stand_ins import register

__all__ = ["CacheProxyFileSystem", "register"]
