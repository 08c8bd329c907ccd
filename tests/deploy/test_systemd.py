import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from cacheproxy import Client
from cacheproxy._daemon.notify import Supervisor
from tests.deploy import DEPLOY
from tests.support.daemons import PATIENCE_S, settings_from
from tests.support.programs import require_program

UNIT = DEPLOY / "systemd" / "cacheproxy.service"
FOLDER_UNIT = UNIT.with_name("cacheproxy-folder.service")
DROP_IN = UNIT.with_name("local-ssd.conf")


def values(unit, key):
    return re.findall(rf"(?m)^{key}=(.*)$", unit.read_text())


def analyze(*arguments):
    command = [require_program("systemd-analyze"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def manager():
    """The socket that systemd would listen on."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.settimeout(PATIENCE_S)
        yield listener


def test_the_units_verify(tmp_path):
    # systemd looks for the program, so the unit is given this environment's.
    unit = tmp_path / UNIT.name
    unit.write_text(
        UNIT.read_text().replace("/opt/cacheproxy/bin", str(Path(sys.executable).parent))
    )
    (tmp_path / f"{UNIT.name}.d").mkdir()
    shutil.copy(DROP_IN, tmp_path / f"{UNIT.name}.d")
    verified = analyze("verify", unit, shutil.copy(FOLDER_UNIT, tmp_path))
    assert (verified.returncode, verified.stdout) == (0, "")
    assert "cacheproxy" not in verified.stderr


def test_the_folder_is_made_before_each_start_once_the_wiped_ssd_is_mounted(tmp_path):
    assert values(DROP_IN, "Requires") == values(DROP_IN, "After") == [FOLDER_UNIT.name]
    assert not values(FOLDER_UNIT, "RemainAfterExit")
    ssd = tmp_path / "ssd"
    # The SSD is mounted after the first look, which hides whatever was made before.
    programs = {
        "mountpoint": f"test $2 = {ssd} -a -e {ssd}/mounted",
        "sleep": f"rm -rf {ssd}; mkdir {ssd}; touch {ssd}/mounted",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    for command in values(FOLDER_UNIT, "ExecStart"):
        ours = command.replace("/mnt/ssd", str(ssd)).replace(
            "-o cacheproxy -g cacheproxy", f"-o {os.getuid()} -g {os.getgid()}"
        )
        subprocess.run(shlex.split(ours), env={"PATH": f"{tmp_path}:{os.defpath}"}, check=True)

    [folder] = values(DROP_IN, "ReadWritePaths")
    assert (ssd / "mounted").exists()
    assert (ssd / Path(folder).relative_to("/mnt/ssd")).stat().st_mode & 0o777 == 0o750
    assert f'cache-dir = "{folder}"' in UNIT.with_suffix(".toml").read_text()


class InstanceMetadata(BaseHTTPRequestHandler):
    def do_GET(self):
        keys = {"AccessKeyId": "of-the-vm", "SecretAccessKey": "s", "Token": "t"}
        answers = {
            "trainer": json.dumps({**keys, "Expiration": "2099-01-01T00:00:00Z"}),
            "region": "us-east-1",
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answers.get(self.path.rpartition("/")[2], "trainer").encode())

    do_PUT = do_GET


def test_the_daemon_is_ready_before_the_metadata_server_and_uses_it_later(
    manager, spawn_daemon, bucket, tmp_path
):
    bucket.put("a", b"body")
    manager.bind(str(tmp_path / "notify"))
    with HTTPServer(("127.0.0.1", 0), InstanceMetadata, bind_and_activate=False) as metadata:
        # It refuses connections until it is activated.
        metadata.server_bind()
        env = {
            "NOTIFY_SOCKET": manager.getsockname(),
            "AWS_ACCESS_KEY_ID": "",
            "AWS_SECRET_ACCESS_KEY": "",
            "AWS_EC2_METADATA_DISABLED": "false",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{metadata.server_port}",
        }
        daemon = spawn_daemon(signed=True, env=env)
        assert manager.recv(4096).startswith(b"READY=1")

        metadata.server_activate()
        threading.Thread(target=metadata.serve_forever, args=[0.01], daemon=True).start()
        with Client(daemon.url) as client:
            body = client.read(bucket.url("a", "s3"))
        metadata.shutdown()
    assert body == b"body"
    assert "Credential=of-the-vm/" in bucket.log[-1].headers["Authorization"]


def test_the_units_exposure_is_at_most_2_5():
    report = analyze("security", "--offline=true", UNIT).stdout
    assert float(re.search(r"Overall exposure level for \S+: ([\d.]+)", report)[1]) <= 2.5


def test_the_sample_config_holds_as_it_is_and_with_every_line_turned_on(tmp_path):
    sample = DEPLOY / "systemd" / "cacheproxy.toml"
    environment = {"CACHE_DIRECTORY": "/var/cache/cacheproxy"}
    settings = settings_from(f"--config={sample}", environment=environment)
    assert settings.service.cache_dirs == (Path("/var/cache/cacheproxy"),)

    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^#(?=\w)", "", sample.read_text()))
    settings = settings_from(f"--config={tmp_path / 'all.toml'}", environment=environment)
    assert settings.service.cache_dirs == (Path("/mnt/ssd/cacheproxy"),)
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


def test_the_units_reload_applies_a_good_file_and_fails_on_a_bad_one(
    manager, spawn_daemon, tmp_path
):
    manager.bind(str(tmp_path / "notify"))
    (config := tmp_path / "cacheproxy.toml").touch()
    daemon = spawn_daemon(f"--config={config}", env={"NOTIFY_SOCKET": manager.getsockname()})
    assert manager.recv(4096).startswith(b"READY=1")

    def reloads(text):
        config.write_text(text)
        commands = [
            command.replace("/opt/cacheproxy/bin", str(Path(sys.executable).parent))
            .replace("/etc/cacheproxy", str(tmp_path))
            .replace("$MAINPID", str(daemon.pid))
            for command in values(UNIT, "ExecReload")
        ]
        return all(subprocess.run(shlex.split(it)).returncode == 0 for it in commands)

    assert (reloads("ttl = []"), reloads("ttl = 5")) == (False, True)
    assert manager.recv(4096).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
    assert manager.recv(4096) == b"READY=1\nSTATUS=reloaded, and changed ttl"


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
