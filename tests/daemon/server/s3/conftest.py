from typing import NamedTuple

import pytest

from tests.daemon.server.s3.wire import Port
from tests.support.daemons import Daemon

LISTEN = "--s3-listen=127.0.0.1:0"


class InFrontOfMinio(NamedTuple):
    daemon: Daemon
    # The same bucket, through the daemon and directly.
    proxied: Port
    direct: Port


@pytest.fixture
def open_port(start_daemon):
    """``open_port(*flags)`` starts a daemon on the simulated bucket, and gives its S3 port."""

    def start(*flags: str, **options) -> Port:
        daemon = start_daemon(LISTEN, *flags, **options)
        port = Port(daemon.context.addresses["s3"], "data")
        port.daemon = daemon
        return port

    return start


@pytest.fixture
def s3(open_port) -> Port:
    return open_port("--allow-write=s3://data/")


@pytest.fixture
def start_on_minio(start_daemon, minio):
    """In front of a new bucket, of which these prefixes may be read and written."""

    def start(readable=None, writable="", *, versioned=False, immutable=None) -> InFrontOfMinio:
        name = minio.new_bucket(versioned=versioned)
        prefixes = {"--allow": readable, "--allow-write": writable, "--immutable": immutable}
        flags = [f"{flag}=s3://{name}/{key}" for flag, key in prefixes.items() if key is not None]
        daemon = start_daemon(LISTEN, f"--s3-endpoint={minio.endpoint}", *flags, signed=True)
        return InFrontOfMinio(
            daemon, Port(daemon.context.addresses["s3"], name), Port(minio.endpoint, name)
        )

    return start


@pytest.fixture
def real(start_on_minio) -> InFrontOfMinio:
    return start_on_minio()
