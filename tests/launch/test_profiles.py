"""AWS profiles that name two stores."""

import json
import os
import stat
import sys
from pathlib import Path

import botocore.session
import pytest

import cacheproxy
from cacheproxy._demo.bucket import SimulatedBucket
from cacheproxy._protocol.aws_profiles import AwsProfiles
from tests.launch.test_env import variables
from tests.support.programs import require_environment
from tests.support.sites import CACHEPROXY

KEYS = "aws_access_key_id = id\naws_secret_access_key = secret\n"
SERVICES = (
    "[services {0}]\ns3 =\n  endpoint_url = {{{0}}}\nsqs =\n  endpoint_url = http://sqs.test\n"
)
# The config file and the credentials file.
LAYOUTS = {
    "direct": (
        f"[default]\nendpoint_url = {{ours}}\n[profile lab]\nendpoint_url = {{lab}}\n{KEYS}",
        "",
    ),
    "services": (
        "[default]\nservices = ours\n[profile lab]\nendpoint_url = {ours}\nservices = lab\n"
        + SERVICES.format("ours")
        + SERVICES.format("lab"),
        f"[lab]\n{KEYS}",
    ),
    "credentials": (
        "[profile lab]\nendpoint_url = {ours}\n",
        f"[default]\nendpoint_url = {{ours}}\n[lab]\nendpoint_url = {{lab}}\n{KEYS}",
    ),
    "services in credentials": (
        SERVICES.format("ours") + SERVICES.format("lab"),
        f"[default]\nservices = ours\n[lab]\nservices = lab\n{KEYS}",
    ),
    "shared services": (
        "[profile default]\nendpoint_url = {ours}/\nservices = both\n"
        "[profile 'lab']\r\nENDPOINT_URL={lab}\r\nservices = both\r\n"
        "[services both]\nsqs =\n  endpoint_url = http://sqs.test\n",
        f"[lab]\n{KEYS}",
    ),
}

BOTH_STORES = """
import os, boto3, s3fs
for profile in (None, "lab"):
    client = boto3.Session(profile_name=profile).client("s3")
    assert client.meta.endpoint_url.startswith("http://127.0.0.1:")
    client.put_object(Bucket="data", Key=f"by-{profile}", Body=b"1")
    print(client.get_object(Bucket="data", Key="a")["Body"].read().decode())
    print(s3fs.S3FileSystem(profile=profile).cat_file("data/a").decode())
print(os.environ["AWS_CONFIG_FILE"])
"""


@pytest.fixture
def lab():
    with SimulatedBucket() as other:
        yield other


@pytest.fixture
def configure(site, bucket, lab, tmp_path):
    del site.env["AWS_ENDPOINT_URL_S3"]

    def write(config, credentials=""):
        for name, text in (("CONFIG", config), ("SHARED_CREDENTIALS", credentials)):
            (tmp_path / name).write_text(text.format(ours=bucket.endpoint, lab=lab.endpoint))
            site.env[f"AWS_{name}_FILE"] = str(tmp_path / name)

    return write


def endpoint_by_botocore(monkeypatch, environment, profile, service="s3"):
    """It makes a client, and no request."""
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {k: v for k, v in environment.items() if v is not None})
        client = botocore.session.Session(profile=profile).create_client(
            service, aws_access_key_id="id", aws_secret_access_key="secret"
        )
    return client.meta.endpoint_url


def test_each_profile_reads_and_writes_its_own_store_under_run(site, configure, bucket, lab):
    configure(*LAYOUTS["credentials"])
    bucket.put("a", b"ours")
    lab.put("a", b"lab's")
    command = [str(require_environment("clients")), "-c", BOTH_STORES]
    run = ["run", "--allow-write=s3://data/", "--"]
    # The inner run must find the same daemon behind the outer one's copy.
    done = site.cacheproxy(*run, *CACHEPROXY, *run, *command)
    assert done.returncode == 0, done.stderr
    *bodies, copy = done.stdout.splitlines()
    assert bodies == ["ours", "ours", "lab's", "lab's"]
    assert [bool(s.get(f"by-{p}")) for s in (bucket, lab) for p in (None, "lab")] == [1, 0, 0, 1]
    assert {call.headers["User-Agent"].split()[0] for call in bucket.log} == {"cacheproxy"}
    assert f"uncached: 'lab' ('{lab.endpoint}')." in done.stderr
    assert not list(Path(copy).parent.glob("*aws-config*"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_s3_of_the_daemons_store_is_redirected(site, served, configure, monkeypatch, layout):
    front = served().context.addresses["s3"]
    configure(*LAYOUTS[layout])
    before, after = site.env, site.env | variables(site)
    for profile in ("default", "lab"):
        by_us = AwsProfiles(before).s3_endpoints(profile)[0]
        assert by_us == endpoint_by_botocore(monkeypatch, before, profile)
        expected = front if profile == "default" else by_us
        assert endpoint_by_botocore(monkeypatch, after, profile) == expected
        sqs = [endpoint_by_botocore(monkeypatch, env, profile, "sqs") for env in (before, after)]
        assert sqs[0] == sqs[1]
    assert stat.S_IMODE(os.stat(after["AWS_CONFIG_FILE"]).st_mode) == 0o600


@pytest.mark.parametrize(
    ("config", "stays"),
    [
        ("[profile ours]\nendpoint_url = {ours}\n", True),
        ("[profile ours]\nendpoint_url = {ours}\n[default]\nendpoint_url = {ours}\n", True),
        ("[profile ours]\nendpoint_url = {ours}\n[profile plain]\nregion = eu-west-1\n", False),
    ],
)
def test_the_variable_stays_unless_a_profile_means_another_store(
    site, served, configure, config, stays
):
    served()
    configure(config)
    done = site.cacheproxy("env", "--json", env={"AWS_PROFILE": "ours"})
    changed = {"AWS_ENDPOINT_URL_S3", "AWS_CONFIG_FILE"} & json.loads(done.stdout).keys()
    assert changed == {"AWS_ENDPOINT_URL_S3" if stays else "AWS_CONFIG_FILE"}
    assert ("'plain' (AWS)" in done.stderr) != stays


@pytest.mark.parametrize("default", ["", "[default]\nendpoint_url = {ours}\n"])
def test_a_profile_with_no_endpoint_is_cached_if_the_chosen_one_has_none(
    site, served, configure, monkeypatch, default
):
    front = served().context.addresses["s3"]
    configure(default + "[profile lab]\nendpoint_url = {lab}\n", f"[two words]\n{KEYS}")
    endpoint = endpoint_by_botocore(monkeypatch, site.env | variables(site), "two words")
    assert endpoint == ("https://s3.amazonaws.com" if default else front)


@pytest.mark.parametrize(
    "name", [None, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"]
)
def test_the_users_own_variables_still_outrank_profiles_also_the_second_time(
    site, served, configure, bucket, name
):
    served()
    configure(*LAYOUTS["direct"])
    if name:
        site.env[name] = "true" if "IGNORE" in name else bucket.endpoint
    once = site.env | variables(site)
    assert ("AWS_ENDPOINT_URL_S3" in once) == bool(name)
    assert once | variables(site, env=once) == once


def test_a_shell_follows_the_config_as_it_changes(site, served, configure):
    served()
    configure("")
    first = site.env | variables(site, "--all-of-aws")
    configure(*LAYOUTS["direct"])
    second = first | variables(site, env=first)
    assert second["AWS_ENDPOINT_URL_S3"] is second["AWS_ENDPOINT_URL"] is None
    configure("")
    third = second | variables(site, env=second)
    assert third["AWS_CONFIG_FILE"] == site.env["AWS_CONFIG_FILE"]
    assert third["AWS_ENDPOINT_URL_S3"] == first["AWS_ENDPOINT_URL_S3"]


def test_what_would_reach_the_wrong_store_is_refused(site, served, configure):
    served()
    configure(*LAYOUTS["direct"])
    done = site.cacheproxy("env", "--all-of-aws")
    assert (done.returncode, done.stdout, "profile 'lab'" in done.stderr) == (1, "", True)
    configure("endpoint_url = {lab}\nhunter2")
    done = site.cacheproxy("env")
    assert (done.returncode, "CONFIG cannot be parsed" in done.stderr) == (1, True)
    assert "hunter2" not in done.stderr


def test_start_and_a_bare_env_make_the_same_copy(site, served, configure):
    served()
    configure(*LAYOUTS["direct"])
    script = "import cacheproxy, os; cacheproxy.start(); print(os.environ['AWS_CONFIG_FILE'])"
    started = site.execute(sys.executable, "-c", script)
    assert "uncached: 'lab'" in started.stderr
    env = {"PYTHONPATH": str(Path(cacheproxy.__file__).parents[1])}
    bare = site.execute(sys.executable, "-S", "-m", "cacheproxy", "env", "--json", env=env)
    assert json.loads(bare.stdout)["AWS_CONFIG_FILE"] == started.stdout.strip()
    assert Path(started.stdout.strip()).is_file()


def test_a_variable_that_names_another_store_is_not_replaced_in_silence(site, served, bucket, lab):
    served()
    done = site.cacheproxy("env", env={"AWS_ENDPOINT_URL_S3": lab.endpoint})
    assert f"'{lab.endpoint}', but S3 clients will now reach {bucket.endpoint}" in done.stderr
