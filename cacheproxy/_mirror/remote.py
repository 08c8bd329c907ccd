"""A folder in a bucket."""

from cacheproxy._client.client import Client
from cacheproxy._client.listing import by_name
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._protocol.urls import parse_prefix


def folder_url(url: str) -> str:
    """``url`` with a slash at its end, so that ``logs`` does not also mean ``logs-old``."""
    return str(parse_prefix(url)).removesuffix("/") + "/"


def objects_under(client: Client, prefix: str) -> dict[str, ObjectInfo]:
    """By relative key, without the empty objects that stand for folders."""
    return by_name(client.scan(prefix, glob=False), prefix)
