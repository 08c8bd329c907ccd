import ssl

import pytest

from benchmarks.harness.certificate import write_loopback_pem
from cacheproxy._daemon.model import ListQuery
from cacheproxy._daemon.origin.registry import open_origin
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.urls import ObjectUrl
from tests.daemon.origin.scripted import Scripted, in_an_hour, json_answer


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

    def open_one(store, endpoint, **settings):
        given = OriginSettings(s3_endpoint=endpoint, gcs_endpoint=endpoint, **settings)
        origins.append(open_origin(given, store))
        return ByName(origins[-1], store)

    yield open_one
    for origin in origins:
        await origin.close()


@pytest.fixture
def certified(tmp_path):
    """A server's TLS context, and the file of its self-signed certificate."""
    path = write_loopback_pem(tmp_path / "server.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context, path


@pytest.fixture(params=["s3", "gs"])
def store(request):
    return request.param


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def config(no_keys, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.fixture
async def role(no_keys, serve, monkeypatch):
    """A container's credentials service, which gives KEY1, then KEY2."""

    def issue(request):
        n = len(server.requests)
        keys = {
            "AccessKeyId": f"KEY{n}",
            "SecretAccessKey": "secret",
            "Token": f"session-token-{n}",
        }
        return json_answer({**keys, "Expiration": in_an_hour()})

    server = await serve(issue)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", server.url)
    return server
