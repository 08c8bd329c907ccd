"""Which server is the origin. Nothing here connects to one."""

import os
from urllib.parse import urlsplit

import botocore.config
import botocore.session
import pytest

from cacheproxy._daemon.origin.endpoints import aws_config
from cacheproxy._daemon.origin.registry import endpoint_of
from cacheproxy._daemon.origin.s3 import credentials as aws
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import StartupError

DEFAULTS = OriginSettings()
REAL = {"s3": "https://s3.amazonaws.com", "gs": "https://storage.googleapis.com"}
VARIABLES = {"s3": "AWS_ENDPOINT_URL", "gs": "STORAGE_EMULATOR_HOST"}


def flagged(text):
    return OriginSettings(s3_endpoint=text, gcs_endpoint=text)


def test_a_flag_wins_over_a_variable_and_that_over_the_real_service(store, monkeypatch):
    assert endpoint_of(DEFAULTS, store) == REAL[store]
    monkeypatch.setenv(VARIABLES[store], "http://127.0.0.1:9000")
    assert endpoint_of(DEFAULTS, store) == "http://127.0.0.1:9000"
    assert endpoint_of(flagged("https://store.test"), store) == "https://store.test"


def test_aws_settings_count_in_the_sdks_order(monkeypatch, tmp_path):
    config = tmp_path / "config"
    config.write_text(
        "[default]\nendpoint_url = http://profile.test\n"
        "[profile work]\nendpoint_url = http://profile.test\nservices = mine\n"
        "[services mine]\ns3 =\n  endpoint_url = http://services.test\n"
    )
    for variable, value, expected in [
        ("AWS_CONFIG_FILE", str(config), "http://profile.test"),
        ("AWS_PROFILE", "work", "http://services.test"),
        ("AWS_ENDPOINT_URL", "http://all.test", "http://all.test"),
        ("AWS_ENDPOINT_URL_S3", "http://s3.test", "http://s3.test"),
        ("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true", REAL["s3"]),
    ]:
        monkeypatch.setenv(variable, value)
        assert endpoint_of(DEFAULTS, "s3") == expected


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_the_daemon_never_takes_itself_for_its_origin(store, monkeypatch, host):
    itself = f"http://{host}:8471"
    monkeypatch.setenv(VARIABLES[store], itself)
    assert endpoint_of(DEFAULTS, store) == REAL[store]
    assert endpoint_of(OriginSettings(own_ports=(1234,)), store) == itself
    with pytest.raises(StartupError, match="where this daemon listens"):
        endpoint_of(flagged(itself), store)


def test_the_variable_behind_the_daemons_own_is_used(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:8471")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://store.test")
    assert endpoint_of(DEFAULTS, "s3") == "https://store.test"


def test_one_server_has_one_identity(monkeypatch):
    for text in [
        "https://Store.test:443/",
        " https://store.test\n",
        "https://store.test/storage/v1/",
    ]:
        assert endpoint_of(flagged(text), "gs") == "https://store.test"
    assert endpoint_of(flagged("http://[::1]:9000/base/"), "s3") == "http://[::1]:9000/base"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "localhost:4443")
    assert endpoint_of(DEFAULTS, "gs") == "http://localhost:4443"


@pytest.mark.parametrize(
    "text", ["host:9000", "s3://b", "http://", "http://h:x", "http://u:hunter2@h", "http://h?a=1"]
)
def test_a_malformed_endpoint_is_refused_and_not_repeated(store, text):
    with pytest.raises(StartupError, match="-endpoint is not an endpoint") as caught:
        endpoint_of(flagged(text), store)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("region", "variables"),
    [
        ("eu-west-1", []),
        ("cn-north-1", []),
        ("us-gov-west-1", ["AWS_USE_FIPS_ENDPOINT"]),
        ("us-east-2", ["AWS_USE_DUALSTACK_ENDPOINT"]),
        ("us-east-2", ["AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT"]),
    ],
)
def test_aws_hosts_are_those_that_botocore_picks(monkeypatch, region, variables):
    for variable in variables:
        monkeypatch.setenv(variable, "true")
    profile = aws.find_profile(OriginSettings(s3_region=region)).value
    config = botocore.config.Config(s3={"addressing_style": "virtual"})
    client = botocore.session.get_session().create_client("s3", region, config=config)
    for bucket in ["plain-name", "with.dots", "Legacy_Name"]:
        theirs = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"})
        ours = f"{profile.endpoint_for(bucket, region)}/k"
        assert ours == urlsplit(theirs)._replace(query="").geturl()


def test_a_malformed_region_never_reaches_a_host_name():
    with pytest.raises(StartupError, match="is not a region"):
        aws.find_profile(OriginSettings(s3_region="eu west/1"))


@pytest.mark.parametrize("path", [os.devnull, "/"])
def test_a_config_path_that_is_no_file_counts_as_empty(monkeypatch, path):
    monkeypatch.setenv("AWS_CONFIG_FILE", path)
    assert aws_config() == ({}, {})
