import sys
from unittest.mock import patch

import fsspec
import pytest

import cacheproxy.fsspec


@pytest.fixture
def daemon(start_daemon, monkeypatch):
    daemon = start_daemon(
        "--allow-write=s3://data/", "--allow-write=gs://data/", "--s3-listen=127.0.0.1:0"
    )
    monkeypatch.setenv("CACHEPROXY_URL", daemon.url)
    return daemon


@pytest.fixture
def fs(daemon):
    return fsspec.filesystem("cacheproxy")


@pytest.fixture
def registered(daemon):
    """``register()``, for this test alone."""
    # fsspec has no public way to take a protocol back.
    with patch.dict(sys.modules["fsspec.registry"]._registry):
        cacheproxy.fsspec.register()
        yield
