"""MinIO and fake-gcs-server on loopback, each started once for the session.

Objects are put with botocore and plain HTTP, so nothing here depends on the code under test.
"""

import base64
import json
import os
import socket
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import botocore.config
import botocore.session
import pytest

from tests.support.programs import require_program

_START_TIMEOUT_S = 60
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Minio:
    """It checks signatures. By default its keys are the dummy ones of every test's environment."""

    store = "s3"

    def __init__(self, endpoint: str, keys: tuple[str, str]) -> None:
        self.endpoint, self.keys = endpoint, keys
        session = botocore.session.get_session()
        session.set_credentials(*keys)
        self.client = session.create_client(
            "s3", endpoint_url=endpoint, config=botocore.config.Config(proxies={})
        )

    def new_bucket(self, *, versioned: bool = False) -> str:
        name = _new_name()
        self.client.create_bucket(Bucket=name)
        if versioned:
            enabled = {"Status": "Enabled"}
            self.client.put_bucket_versioning(Bucket=name, VersioningConfiguration=enabled)
        return name

    def put(self, bucket, key, body, *, content_type=None, content_encoding=None, metadata=None):
        given = {
            "ContentType": content_type,
            "ContentEncoding": content_encoding,
            "Metadata": metadata,
        }
        extra = {name: value for name, value in given.items() if value}
        self.client.put_object(Bucket=bucket, Key=key, Body=body, **extra)

    def delete(self, bucket, key):
        self.client.delete_object(Bucket=bucket, Key=key)


class FakeGcs:
    """It accepts any token, and ignores the conditions of a download."""

    store = "gs"

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint

    def new_bucket(self) -> str:
        name = _new_name()
        self._send("POST", "/storage/v1/b", json.dumps({"name": name}).encode())
        return name

    def put(self, bucket, key, body, *, content_type=None, content_encoding=None, metadata=None):
        content_type = content_type or "application/octet-stream"
        resource = {
            "name": key,
            "contentType": content_type,
            "contentEncoding": content_encoding,
            "metadata": metadata,
        }
        boundary = base64.b32encode(os.urandom(20))
        parts = [("application/json", json.dumps(resource).encode()), (content_type, body)]
        upload = b"".join(
            b"--%b\r\nContent-Type: %b\r\n\r\n%b\r\n" % (boundary, kind.encode(), part)
            for kind, part in parts
        )
        self._send(
            "POST",
            f"/upload/storage/v1/b/{bucket}/o?uploadType=multipart",
            upload + b"--%b--\r\n" % boundary,
            f'multipart/related; boundary="{boundary.decode()}"',
        )

    def delete(self, bucket, key):
        self._send("DELETE", f"/storage/v1/b/{bucket}/o/{quote(key, safe='')}")

    def _send(self, method, path, body=None, content_type="application/json"):
        request = urllib.request.Request(
            self.endpoint + path, body, {"Content-Type": content_type}, method=method
        )
        _direct.open(request, timeout=60).close()


@pytest.fixture(scope="session")
def minio(tmp_path_factory) -> Iterator[Minio]:
    keys = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    yield from _minio(tmp_path_factory.mktemp("minio"), keys)


@pytest.fixture(scope="session")
def second_minio(tmp_path_factory) -> Iterator[Minio]:
    """It refuses the keys in the environment."""
    yield from _minio(tmp_path_factory.mktemp("minio"), ("second", "second-secret"))


def _minio(folder: Path, keys: tuple[str, str]) -> Iterator[Minio]:
    program = require_program("minio")
    address = f"127.0.0.1:{_free_port()}"
    command = [program, "server", folder / "data", "--address", address]
    settings = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": keys[0],
        "MINIO_ROOT_PASSWORD": keys[1],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    with _serving(command, settings, folder, f"http://{address}/minio/health/cluster"):
        server = Minio(f"http://{address}", keys)
        yield server
        server.client.close()


@pytest.fixture(scope="session")
def fake_gcs(tmp_path_factory) -> Iterator[FakeGcs]:
    program, folder = require_program("fake-gcs-server"), tmp_path_factory.mktemp("fake-gcs")
    port = _free_port()
    address = f"127.0.0.1:{port}"
    command = [program, "-scheme", "http", "-host", "127.0.0.1", "-port", str(port)]
    command += ["-backend", "memory", "-public-host", address, "-data", folder / "none"]
    command += ["-external-url", f"http://{address}", "-log-level", "error"]
    with _serving(command, {}, folder, f"http://{address}/storage/v1/b"):
        yield FakeGcs(f"http://{address}")


def _new_name() -> str:
    return f"bucket-{uuid.uuid4().hex[:12]}"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _serving(command: list, settings: dict[str, str], folder: Path, health_url: str):
    log = folder / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=settings, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _answers(health_url):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{log.read_text()}", pytrace=False)
            time.sleep(0.02)
        yield
    finally:
        process.kill()
        process.wait()


def _answers(url: str) -> bool:
    try:
        _direct.open(url, timeout=5).close()
    except OSError:
        return False
    return True
