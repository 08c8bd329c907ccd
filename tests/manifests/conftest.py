import pytest

from cacheproxy import Client
from cacheproxy._manifests import parse_manifest


@pytest.fixture(autouse=True)
def no_default_daemon(monkeypatch, tmp_path):
    monkeypatch.setenv("CACHEPROXY_URL", f"unix://{tmp_path}/absent")


@pytest.fixture
def checked(bucket, daemon):
    """Reads a manifest beside a bucket that holds these keys under ``set/``."""
    with Client(daemon.url) as client:

        def read(content, keys=(), **options):
            for key in keys:
                bucket.put(f"set/{key}", b"x")
            content = content.encode() if isinstance(content, str) else content
            options = {"base": "s3://data/set/", **options}
            return parse_manifest(content, "list", client=client, **options)

        yield read
