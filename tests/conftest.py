"""What every test can count on: a hermetic environment, uvloop and repeatable Hypothesis runs."""

from __future__ import annotations

import atexit
import os
import re
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import pytest
import uvloop
from hypothesis import HealthCheck, settings

_USER_SETTING = re.compile(
    r"(AWS|BOTO|S3|GOOGLE|GCLOUD|GCE|GCS|GCSFS|CLOUDSDK|FSSPEC|MINIO|CACHEPROXY|WATCHDOG)_.*"
    r"|SLURM_.*"
    r"|.*_EMULATOR_(HOST|ENDPOINT)|(HTTP|HTTPS|ALL|NO)_PROXY"
    r"|NOTIFY_SOCKET|JOURNAL_STREAM|CACHE_DIRECTORY|FORCE_COLOR",
    re.IGNORECASE,
)


def _seal_environment() -> socket.socket:
    """Keep the user's credentials, settings and cache from the tests and their children."""
    for name in [name for name in os.environ if _USER_SETTING.fullmatch(name)]:
        del os.environ[name]
    # Environments are installed uncompiled: with this set, each child would compile all of torch.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    # A shell starts background jobs with SIGINT ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    # Bound but not listening: connections are refused at once, and nobody else can take the port.
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    nowhere = f"127.0.0.1:{closed.getsockname()[1]}"

    home = Path(tempfile.mkdtemp(prefix="cacheproxy-tests-"))
    owner = os.getpid()
    # A forked child that exits normally runs this too, and must leave the folder alone.
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(home, ignore_errors=True))

    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=str(home / "aws-config"),
        AWS_SHARED_CREDENTIALS_FILE=str(home / "aws-credentials"),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://{nowhere}",
        BOTO_CONFIG=str(home / "boto"),
        CLOUDSDK_CONFIG=str(home / "gcloud"),
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=nowhere,
        GCE_METADATA_ROOT=nowhere,
        GCE_METADATA_IP=nowhere,
        FSSPEC_CONFIG_DIR=str(home / "fsspec"),
        XDG_CACHE_HOME=str(home / "cache"),
        XDG_CONFIG_HOME=str(home / "config"),
        XDG_STATE_HOME=str(home / "state"),
        XDG_RUNTIME_DIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        HF_HOME=str(home / "huggingface"),
        HF_HUB_OFFLINE="1",
    )
    return closed


def _fixture_modules() -> list[str]:
    return [
        f"tests.support.{path.stem}"
        for path in sorted(Path(__file__).with_name("support").glob("*.py"))
        if re.search(r"^@[\w.]*fixture\b", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]


# At import, not in a fixture: gcloud-aio-auth reads the metadata host when it is imported.
_closed_port = _seal_environment()

pytest_plugins = _fixture_modules()
pytest.register_assert_rewrite("tests.support", "tests.faults.readers")

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False
)
settings.load_profile("quick")


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


def pytest_unconfigure():
    _closed_port.close()
