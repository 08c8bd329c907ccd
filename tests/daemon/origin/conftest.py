import pytest

from cacheproxy._daemon.model import ListQuery
from cacheproxy._daemon.origin.registry import open_origins
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.urls import ObjectUrl
from tests.daemon.origin.scripted import Scripted


class ByName:
    """An origin whose calls take a bucket and a key, so that one test serves both stores."""

    def __init__(self, origin, store):
        self._origin, self._store = origin, store

    def __getattr__(self, name):
        return getattr(self._origin, name)

    def get(self, bucket, key, **options):
        return self._origin.get(ObjectUrl(self._store, bucket, key), **options)

    def stat(self, bucket, key):
        return self._origin.stat(ObjectUrl(self._store, bucket, key))

    def list_page(self, bucket, prefix, **options):
        return self._origin.list_page(ListQuery(ObjectUrl(self._store, bucket, prefix), **options))


@pytest.fixture
async def serve():
    """``await serve(script)`` starts a scripted server."""
    servers = []

    async def start(script, tls=None):
        servers.append(Scripted(script))
        await servers[-1].start(tls)
        return servers[-1]

    yield start
    for server in servers:
        await server.close()


@pytest.fixture
async def connect():
    """``connect(store, endpoint, **settings)`` opens an origin."""
    origins = []

    def open_origin(store, endpoint, **settings):
        given = OriginSettings(s3_endpoint=endpoint, gcs_endpoint=endpoint, **settings)
        origins.append(open_origins(given)[store])
        return ByName(origins[-1], store)

    yield open_origin
    for origin in origins:
        await origin.close()


@pytest.fixture(params=["s3", "gs"])
def store(request):
    return request.param
