import json
import shlex
import sys
from pathlib import Path

import pytest

import cacheproxy
from cacheproxy._cli import main
from tests.support.programs import require_environment
from tests.support.sites import CACHEPROXY

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}

# Each client is made only once its variable is known to be set, so none can reach a real service.
UNCHANGED_CLIENTS = """
import os
for name in ("AWS_ENDPOINT_URL_S3", "STORAGE_EMULATOR_HOST", "GOOGLE_BASE_URL",
             "CLOUD_STORAGE_EMULATOR_ENDPOINT"):
    assert os.environ[name].startswith("http://127.0.0.1:")
import boto3, gcsfs, obstore, pyarrow.fs, s3fs, smart_open
from google.cloud import storage

def by_pyarrow(url):
    system, path = pyarrow.fs.FileSystem.from_uri(url)
    return system.open_input_stream(path).read()

for body in (
    boto3.client("s3").get_object(Bucket="data", Key="a")["Body"].read(),
    s3fs.S3FileSystem().cat_file("data/a"),
    smart_open.open("s3://data/a", "rb").read(),
    bytes(obstore.store.from_url("s3://data").get("a").bytes()),
    by_pyarrow("s3://data/a?region=us-east-1"),
    storage.Client().bucket("data").blob("a").download_as_bytes(),
    gcsfs.GCSFileSystem().cat_file("data/a"),
    bytes(obstore.store.from_url("gs://data").get("a").bytes()),
    by_pyarrow("gs://anonymous@data/a"),
):
    print(body.decode(), flush=True)
os._exit(0)
"""


def variables(site, *arguments, env=None):
    done = site.cacheproxy("env", "--json", *arguments, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def evaluated(script):
    return f'eval "$({shlex.join([*CACHEPROXY, "env"])})" && {script}'


def test_unchanged_clients_read_through_the_daemon_and_not_through_a_proxy(site, served, bucket):
    daemon = served()
    bucket.put("a", b"body")
    command = shlex.join([str(require_environment("clients")), "-c", UNCHANGED_CLIENTS])
    # A request that went to the proxy or straight to the bucket would show in the bucket's log.
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "HTTPS_PROXY"), bucket.endpoint)
    done = site.execute("sh", "-c", evaluated(command), env=NO_KEYS | proxies)
    assert done.stdout == "body\n" * 9, done.stderr
    assert sum(daemon.status()["reads"].values()) >= 9
    assert {call.headers["User-Agent"].split()[0] for call in bucket.log} == {"cacheproxy"}


def test_no_proxy_keeps_its_entries_as_text(site, served):
    served()
    env = {"NO_PROXY": ".corp, $(id)'x", "no_proxy": "db,.corp"}
    done = site.execute("sh", "-c", evaluated('echo "$NO_PROXY $no_proxy"'), env=env)
    assert done.stdout.split() == [".corp,$(id)'x,db,127.0.0.1"] * 2


def test_real_credentials_and_other_aws_services_are_left_alone(site, served):
    daemon = served()
    assert not {"AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL"} & variables(site).keys()
    everything = variables(site, "--all-of-aws")
    assert everything["AWS_ENDPOINT_URL"] == everything["S3_ENDPOINT"]
    assert everything["S3_ENDPOINT"] == daemon.context.addresses["s3"]


def test_a_token_becomes_the_secret_key_of_s3_clients(site, served, tmp_path):
    (tmp_path / "token").write_text("sixteen-letters-or-more\n")
    served(f"--token-file={tmp_path / 'token'}")
    env = {"CACHEPROXY_TOKEN_FILE": str(tmp_path / "token"), "AWS_SESSION_TOKEN": "old"}
    found = variables(site, env=env)
    assert found["AWS_SECRET_ACCESS_KEY"] == "sixteen-letters-or-more"
    assert found["AWS_SESSION_TOKEN"] is None


@pytest.mark.parametrize(
    ("form", "line"),
    [
        ("sh", "export CACHEPROXY_URL={}"),
        ("fish", "set -gx CACHEPROXY_URL '{}';"),
        ("plain", "CACHEPROXY_URL={}"),
    ],
)
def test_a_port_that_is_off_is_left_out_with_a_warning(daemon, capsys, form, line):
    assert main(["env", f"--proxy={daemon.url}", f"--format={form}"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[0] == line.format(daemon.url)
    assert "ENDPOINT" not in out
    assert "S3 clients will go past it" in err


def test_without_a_daemon_there_is_nothing_to_evaluate(site):
    done = site.cacheproxy("env")
    assert (done.returncode, done.stdout) == (1, "")
    assert "no cacheproxy daemon answers" in done.stderr


def test_an_install_without_the_daemons_libraries_has_env_and_explains_run(site, served):
    served()
    # Without site-packages, only the checkout and the standard library can be imported.
    bare = [sys.executable, "-S", "-m", "cacheproxy"]
    env = {"PYTHONPATH": str(Path(cacheproxy.__file__).parents[1])}
    assert "AWS_ENDPOINT_URL_S3" in site.execute(*bare, "env", env=env).stdout
    done = site.execute(*bare, "run", "--", "true", env=env)
    assert (done.returncode, "without --no-deps" in done.stderr) == (1, True)
