import pytest

from cacheproxy._daemon.origin.registry import open_origins
from cacheproxy._daemon.settings import OriginSettings
from tests.daemon.origin.scripted import Scripted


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
        return origins[-1]

    yield open_origin
    for origin in origins:
        await origin.close()


@pytest.fixture(params=["s3", "gs"])
def store(request):
    return request.param
