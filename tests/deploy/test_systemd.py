import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from cacheproxy._daemon.notify import Supervisor
from tests.deploy import DEPLOY
from tests.support.daemons import PATIENCE_S, settings_from
from tests.support.programs import require_program

UNIT = DEPLOY / "systemd" / "cacheproxy.service"


def analyze(*arguments):
    command = [require_program("systemd-analyze"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def manager():
    """The socket that systemd would listen on."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.settimeout(PATIENCE_S)
        yield listener


def test_the_unit_verifies(tmp_path):
    # systemd looks for the program, so the unit is given this environment's.
    unit = tmp_path / UNIT.name
    unit.write_text(
        UNIT.read_text().replace("/opt/cacheproxy/bin", str(Path(sys.executable).parent))
    )
    verified = analyze("verify", unit)
    assert (verified.returncode, verified.stdout) == (0, "")
    assert UNIT.name not in verified.stderr


def test_the_units_exposure_is_at_most_2_5():
    report = analyze("security", "--offline=true", UNIT).stdout
    assert float(re.search(r"Overall exposure level for \S+: ([\d.]+)", report)[1]) <= 2.5


def test_the_sample_config_holds_as_it_is_and_with_every_line_turned_on(tmp_path):
    sample = DEPLOY / "systemd" / "cacheproxy.toml"
    environment = {"CACHE_DIRECTORY": "/var/cache/cacheproxy"}
    settings = settings_from(f"--config={sample}", environment=environment)
    assert settings.service.cache_dir == Path("/var/cache/cacheproxy")

    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^#(?=\w)", "", sample.read_text()))
    settings = settings_from(f"--config={tmp_path / 'all.toml'}", environment=environment)
    assert settings.service.cache_dir == Path("/mnt/ssd/cacheproxy")
    assert (settings.listen.parent, settings.socket_mode) == (Path("/run/cacheproxy"), 0o660)


def test_the_daemon_says_ready_feeds_the_watchdog_and_says_stopping(
    manager, spawn_daemon, tmp_path
):
    manager.bind(str(tmp_path / "notify"))
    daemon = spawn_daemon(env={"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "600000"})

    def next_news():
        while (message := manager.recv(4096).decode()) == "WATCHDOG=1":
            pass
        return message.split("\n")

    assert next_news() == ["READY=1", f"STATUS=listening on {daemon.url}"]
    assert [manager.recv(4096) for _ in range(2)] == [b"WATCHDOG=1"] * 2
    os.kill(daemon.pid, signal.SIGTERM)
    assert next_news()[0] == "STOPPING=1"


async def test_an_abstract_socket_works_and_anothers_watchdog_is_not_fed(manager):
    manager.bind("")  # The kernel picks an abstract name.
    environment = {
        "NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(),
        "WATCHDOG_USEC": "1000",
        "WATCHDOG_PID": str(os.getpid() + 1),
    }
    supervisor = Supervisor(environment)
    await supervisor.feed_watchdog()
    supervisor.ready("well")
    assert manager.recv(4096) == b"READY=1\nSTATUS=well"
    assert not environment


def test_a_manager_that_has_gone_costs_only_a_warning(tmp_path, caplog):
    Supervisor({"NOTIFY_SOCKET": str(tmp_path / "gone")}).ready("well")
    assert "cannot send READY=1" in caplog.text
