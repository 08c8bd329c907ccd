"""Which server is the origin. Nothing here connects to one."""

import os

import pytest

from cacheproxy._daemon.origin.endpoints import AwsConfig
from cacheproxy._daemon.origin.registry import endpoint_of
from cacheproxy._daemon.origin.s3.credentials import find_profile
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import InvalidRequestError, OriginRefusedError, StartupError
from cacheproxy._protocol.urls import parse_url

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
    ("region", "forms", "host"),
    [
        ("us-east-1", [], "s3.us-east-1.amazonaws.com"),
        ("cn-north-1", [], "s3.cn-north-1.amazonaws.com.cn"),
        ("us-gov-west-1", ["FIPS"], "s3-fips.us-gov-west-1.amazonaws.com"),
        ("us-east-2", ["DUALSTACK"], "s3.dualstack.us-east-2.amazonaws.com"),
        ("us-east-2", ["FIPS", "DUALSTACK"], "s3-fips.dualstack.us-east-2.amazonaws.com"),
    ],
)
def test_a_bucket_on_aws_is_in_the_host_name_if_it_fits(monkeypatch, region, forms, host):
    # The trainer's, which is passed over.
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:8471")
    for form in forms:
        monkeypatch.setenv(f"AWS_USE_{form}_ENDPOINT", "true")
    find = find_profile(OriginSettings(s3_region=region)).value.find_endpoint
    assert str(find("plain-name", region).value) == f"https://plain-name.{host}"
    for bucket in ["with.dots", "Legacy_Name"]:
        assert str(find(bucket, region).value) == f"https://{host}/{bucket}"


@pytest.mark.parametrize(
    ("bucket", "region", "cause"),
    [("a--usw2-az1--x-s3", "us-west-2", "directory bucket"), ("data", "a_b", "check the region")],
)
def test_a_bucket_with_no_host_on_aws_is_refused(bucket, region, cause):
    with pytest.raises(OriginRefusedError, match=cause):
        find_profile(DEFAULTS).value.find_endpoint(bucket, region)


def test_an_access_points_arn_is_refused_by_name():
    with pytest.raises(InvalidRequestError, match=r"is an ARN.*alias of the access point"):
        parse_url("s3://arn:aws:s3:us-west-2:123456789012:accesspoint/train/key")


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("use_accelerate_endpoint = true", "https://data.s3-accelerate.amazonaws.com"),
        ("addressing_style = path", "https://s3.eu-west-1.amazonaws.com/data"),
    ],
)
def test_the_profiles_s3_section_shapes_the_host_on_aws(monkeypatch, tmp_path, line, start):
    (tmp_path / "config").write_text(f"[default]\ns3 =\n  {line}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert str(find_profile(DEFAULTS).value.find_endpoint("data", "eu-west-1").value) == start


def test_a_malformed_region_never_reaches_a_host_name():
    with pytest.raises(StartupError, match="is not a region"):
        find_profile(OriginSettings(s3_region="eu west/1"))


@pytest.mark.parametrize("path", [os.devnull, "/"])
def test_a_config_path_that_is_no_file_counts_as_empty(monkeypatch, path):
    monkeypatch.setenv("AWS_CONFIG_FILE", path)
    assert AwsConfig(None).get("ca_bundle") == ""
