"""One daemon before several stores: two MinIO servers with different keys, and GCS."""

import asyncio
import io
import json
import os
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import botocore.exceptions
import fsspec
import pytest

from cacheproxy import Client, InvalidRequestError
from cacheproxy._cli import main
from cacheproxy._daemon.origin.identity import identity_of
from cacheproxy._daemon.origin.registry import cache_tag, endpoint_of, located
from cacheproxy._daemon.origin.s3.credentials import find_keys, find_profile
from cacheproxy._daemon.settings import BucketTable, OriginSettings, ServiceSettings
from cacheproxy._demo.bucket import SimulatedBucket
from cacheproxy._doctor.credentials import borrowed_origin
from cacheproxy._launch.requested import RequestedSettings, flags_from_keywords
from cacheproxy._launch.running import Running
from cacheproxy._protocol.errors import CredentialsError, StartupError
from cacheproxy._protocol.urls import parse_url
from tests.daemon.origin.scripted import answer, fetch, json_answer, object_answer
from tests.daemon.origin.test_aws_access import signed_for
from tests.daemon.origin.test_google_access import USER, accepting
from tests.support.daemons import eventually, exchange
from tests.support.real_servers import Minio

KEYS = "aws_access_key_id = {}\naws_secret_access_key = {}\n"


def own(flags=None, **table):
    return OriginSettings(**(flags or {}), table=BucketTable(bucket="s3://lab", **table))


@pytest.fixture
def stores(minio, second_minio, fake_gcs, tmp_path, monkeypatch):
    """Each holds its own name under "key". The first MinIO has a decoy of the second's bucket."""
    buckets = {"cloud": minio, "lab": second_minio, "twin": second_minio, "partner": fake_gcs}
    names = {name: server.new_bucket() for name, server in buckets.items()}
    urls = {name: f"{server.store}://{names[name]}" for name, server in buckets.items()}
    for name, server in buckets.items():
        server.put(names[name], "key", name.encode())
    minio.client.create_bucket(Bucket=names["lab"])
    minio.put(names["lab"], "key", b"decoy")

    (tmp_path / "credentials").write_text("[lab]\n" + KEYS.format(*second_minio.keys))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    at_lab = f'endpoint = "{second_minio.endpoint}"\nprofile = "lab"\n'
    (tmp_path / "buckets.toml").write_text(
        f'[buckets."{urls["lab"]}"]\n{at_lab}[buckets."{urls["twin"]}"]\n{at_lab}'
        f'[buckets."{urls["partner"]}"]\nendpoint = "{fake_gcs.endpoint}"\nanonymous = true\n'
    )
    flags = [f"--s3-endpoint={minio.endpoint}", *(f"--allow-write={it}/" for it in urls.values())]
    table = f"--config={tmp_path / 'buckets.toml'}"
    return SimpleNamespace(names=names, urls=urls, flags=flags, table=table, **urls)


@pytest.fixture
def daemon(start_daemon, stores):
    ports = ("--s3-listen=127.0.0.1:0", "--gcs-listen=127.0.0.1:0")
    return start_daemon(*stores.flags, stores.table, *ports, signed=True)


def held(server, bucket, key):
    return server.client.get_object(Bucket=bucket, Key=key)["Body"].read()


def test_each_bucket_is_read_listed_and_written_at_its_own_store(
    daemon, stores, bucket, minio, second_minio
):
    bucket.put("key", b"other")
    large = os.urandom(17 * 2**20)
    with Client(daemon.url) as client:
        for name, url in stores.urls.items():
            assert client.read(f"{url}/key") == name.encode()
            client.write(f"{url}/new", b"new " + name.encode())
            assert client.list(f"{url}/") == [f"{url}/key", f"{url}/new"]
        assert client.read("gs://data/key") == b"other"
        for url in (stores.lab, stores.partner):
            with client.open(f"{url}/parts", "wb") as file:
                file.write(large)
            client.evict(f"{url}/")
            assert client.read(f"{url}/parts") == large
            assert len(client.list(f"{url}/")) == 3
        client.copy(f"{stores.cloud}/key", f"{stores.lab}/copy")
    assert held(second_minio, stores.names["lab"], "new") == b"new lab"
    assert held(second_minio, stores.names["lab"], "copy") == b"cloud"
    assert minio.client.list_objects_v2(Bucket=stores.names["lab"])["KeyCount"] == 1


def test_the_s3_port_reaches_each_store_and_copies_only_within_one(daemon, stores, second_minio):
    cloud, lab, twin = (stores.names[name] for name in ("cloud", "lab", "twin"))
    port = Minio(daemon.context.addresses["s3"], ("any", "any"))
    with closing(port.client) as s3:
        assert [held(port, name, "key") for name in (cloud, lab)] == [b"cloud", b"lab"]
        s3.head_bucket(Bucket=twin)
        s3.put_object(Bucket=lab, Key="put", Body=io.BytesIO(b"put"))
        s3.copy_object(Bucket=twin, Key="copy", CopySource=f"{lab}/put")
        assert held(second_minio, twin, "copy") == b"put"
        s3.delete_objects(Bucket=lab, Delete={"Objects": [{"Key": "put"}]})
        assert second_minio.client.list_objects_v2(Bucket=lab)["KeyCount"] == 1

        # The first MinIO would copy its decoy.
        target = {"Bucket": cloud, "Key": "copy"}
        part = {"UploadId": s3.create_multipart_upload(**target)["UploadId"], "PartNumber": 1}
        for copy, more in ((s3.copy_object, {}), (s3.upload_part_copy, part)):
            with pytest.raises(botocore.exceptions.ClientError, match=f"{lab} and .*{cloud} have"):
                copy(**target, **more, CopySource=f"{lab}/key")


def test_the_gcs_port_reaches_each_store_and_copies_only_within_one(daemon, stores):
    name, address = stores.names["partner"], urlsplit(daemon.context.addresses["gcs"]).netloc
    with closing(HTTPConnection(address)) as port:
        assert exchange(port, "GET", f"/storage/v1/b/{name}").json()["name"] == name
        within, across = (
            exchange(port, "POST", f"/storage/v1/b/{source}/o/key/rewriteTo/b/{name}/o/copy")
            for source in (name, "data")
        )
    assert within.status == 200
    assert "different origins" in across.error["message"]


def test_a_table_sets_aside_what_was_cached_of_its_own_bucket_alone(start_daemon, stores):
    def read(name):
        answer = daemon.get(f"/s3/{stores.names[name]}/key")
        daemon.settle()
        return answer.body, answer.headers["X-Cache"]

    daemon = start_daemon(
        *stores.flags, *(f"--immutable={it}/" for it in stores.urls.values()), signed=True
    )
    assert [read("cloud"), read("lab")] == [(b"cloud", "miss"), (b"decoy", "miss")]
    daemon.restart(stores.table)
    assert [read("cloud"), read("lab")] == [(b"cloud", "hit"), (b"lab", "miss")]
    daemon.restart(f"--config={os.devnull}")
    assert read("lab")[0] == b"decoy"


def test_the_daemon_and_its_workers_keep_the_endpoint_of_the_start(start_daemon, bucket, tmp_path):
    profile = "[default]\nendpoint_url = {}\n" + KEYS.format("LAB", "secret")
    (tmp_path / "buckets.toml").write_text('[buckets."s3://data"]\ncredentials-file = "keys"\n')
    with SimulatedBucket() as lab:
        (tmp_path / "keys").write_text(profile.format(lab.endpoint))
        for number in range(100):
            lab.put(str(number), bytes(5000))
        urls = [lab.url(str(number)) for number in range(100)]
        daemon = start_daemon(f"--config={tmp_path / 'buckets.toml'}", "--fill-workers=1")
        (tmp_path / "keys").write_text(profile.format(bucket.endpoint))
        with Client(daemon.url) as client, client.prefetch(urls[:64]) as job:
            assert job.wait(60).complete
            eventually(lambda: daemon.service.workers.ready)
            job.extend(urls[64:])
            assert job.wait(60).complete
        assert len({call.headers["User-Agent"] for call in lab.log}) == 2
        assert all("Credential=LAB/" in call.headers["Authorization"] for call in lab.log)
    assert bucket.count() == 0


def test_the_usual_origin_stays_where_it_was_at_the_start(config):
    profile = "[default]\nendpoint_url = {}\n"
    config.write_text(profile.format("http://first.test"))
    service = located(ServiceSettings(cache_dirs=(config.parent,)))
    config.write_text(profile.format("http://other.test"))
    assert str(find_profile(service.origins()["s3"]).value.endpoint) == "http://first.test"


def test_status_the_doctor_and_fsspec_know_the_tables(daemon, stores, minio, second_minio, capsys):
    assert main(["status", f"--proxy={daemon.url}"]) == 0
    assert f"{stores.lab} from {second_minio.endpoint}, as profile 'lab'" in capsys.readouterr().out

    assert (
        main(["doctor", f"--proxy={daemon.url}", "--json", "--read-time=0.1", f"{stores.lab}/"])
        == 0
    )
    (found,) = json.loads(capsys.readouterr().out)["urls"]
    assert (found["endpoint"], found["dataset"]["bytes"]) == (second_minio.endpoint, len("lab"))
    assert found["identity"].startswith("profile 'lab'")

    at_lab = fsspec.filesystem("cacheproxy", proxy=daemon.url, endpoint_url=second_minio.endpoint)
    assert at_lab.cat_file(f"{stores.lab}/key") == b"lab"
    with pytest.raises(InvalidRequestError, match=f"serves {stores.cloud} from .*{minio.endpoint}"):
        at_lab.cat_file(f"{stores.cloud}/key")
    at_cloud = fsspec.filesystem("cacheproxy", proxy=daemon.url, endpoint_url=minio.endpoint)
    with pytest.raises(InvalidRequestError, match=f"serves {stores.lab} from"):
        at_cloud.cat_file(f"{stores.lab}/key")


def test_run_notices_a_changed_table_and_the_doctor_who_pays(start_daemon, tmp_path):
    def requested(**keywords):
        return RequestedSettings(running.url, flags_from_keywords(keywords), os.environ)

    def differences(text, **keywords):
        table.write_text(text)
        found = requested(config=table, **keywords).differences(running, strict=False)
        return [str(it) for it in found]

    table = tmp_path / "buckets.toml"
    text = (
        '[buckets."s3://lab"]\nrequester-pays = true\naddressing = "path"\nregion = "one"\n'
        'endpoint = "https://s3.amazonaws.com"\n'
        '[buckets."gs://lab"]\nbilling-project = "ours"\n'
    )
    table.write_text(text)
    running = Running.at(start_daemon(f"--config={table}").url)
    assert differences(text) == differences('[buckets."s3://lab"]') == []
    for old, new, subject in [
        ("true", "false", "s3://lab requester-pays"),
        ('"path"', '"virtual"', "s3://lab addressing"),
        ('"one"', '"two"', "s3://lab region"),
        ('"ours"', '"theirs"', "gs://lab billing-project"),
    ]:
        assert differences(text.replace(old, new)) == [f"its {subject} is {old}, not {new}"]
    assert 'its s3://lab partition is unset, not "cn"' in differences(text.replace("one", "cn-n-1"))
    assert differences("", s3_region="cn-north-1") == []

    s3, gs = (
        borrowed_origin(requested(), running, parse_url(f"{it}://lab/k")) for it in ("s3", "gs")
    )
    assert (s3.requester_pays, gs.gcs_billing_project) == (True, "ours")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('profile = "typo"', "profile in .*s3://lab.* is 'typo'"),
        ('credentials-file = "typo"', "credentials-file in .*s3://lab.*not a file"),
        ('credentials-file = "keys"\nprofile = "lab"', "s3://lab.* has no profile 'lab'"),
        ('credentials-file = "keys"', "s3://lab.* has no profile 'default'"),
    ],
)
def test_credentials_that_are_not_there_stop_the_daemon(
    start_daemon, config, tmp_path, line, words
):
    config.write_text("[default]\n[profile lab]\n")
    (tmp_path / "keys").write_text("[other]\n")
    (tmp_path / "buckets.toml").write_text(f'[buckets."s3://lab"]\n{line}\n')
    with pytest.raises(StartupError, match=words):
        start_daemon(f"--config={tmp_path / 'buckets.toml'}")


def test_named_credentials_win_over_the_environments(config, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "VARIABLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_PROFILE", "other")
    config.write_text(
        "[default]\nrole_arn = arn\nsource_profile = lab\n"
        f"[profile other]\n[profile lab]\n{KEYS.format('PROFILE', 'secret')}"
    )
    file = tmp_path / "keys"
    file.write_text(f"[default]\n{KEYS.format('FILE', 's')}[lab]\n{KEYS.format('BOTH', 's')}")
    cases = {
        "VARIABLE": own(region="auto"),
        "PROFILE": own(profile="lab"),
        "FILE": own(credentials_file=file),
        "BOTH": own(credentials_file=file, profile="lab"),
    }
    assert [find_keys(settings).value.access_key for settings in cases.values()] == [*cases]
    assert len({identity_of(settings, "s3") for settings in cases.values()}) == len(cases)


@pytest.mark.parametrize("name", ["empty", "removed"])
async def test_a_named_profile_never_falls_back(config, role, serve, connect, monkeypatch, name):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "VARIABLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    config.write_text(f"[default]\n{KEYS.format('DEFAULT', 's')}[profile empty]\nregion = auto\n")
    server = await serve(object_answer())
    with pytest.raises(CredentialsError, match=f"{name}.*s3://lab|s3://lab.*{name}"):
        await fetch(connect("s3", server.url, table=own(profile=name).table))
    assert server.requests == role.requests == []


def test_a_table_outranks_its_profile_and_that_the_flags(config):
    config.write_text(
        "[default]\nendpoint_url = http://default.test\n[profile aws]\n"
        "[profile lab]\nendpoint_url = http://lab.test\nregion = of-lab\n"
    )
    file = config.with_name("keys")
    file.write_text("[default]\n[lab]\nendpoint_url = http://file.test\nregion = of-file\n")
    flags = {"s3_endpoint": "http://flag.test", "s3_region": "of-flag"}
    for settings, endpoint, region in [
        (own(flags, profile="lab", endpoint="http://own.test", region="own"), "own.test", "own"),
        (own(flags, profile="lab"), "lab.test", "of-lab"),
        (own(flags, profile="aws"), "flag.test", "of-flag"),
        (own(), "default.test", "us-east-1"),
        (own(profile="aws"), "s3.amazonaws.com", ""),
        (own(flags, endpoint="https://s3.amazonaws.com"), "s3.amazonaws.com", ""),
        (own(flags, credentials_file=file, profile="lab"), "file.test", "of-file"),
        (own(flags, credentials_file=file), "flag.test", "of-flag"),
    ]:
        assert endpoint_of(settings, "s3").endswith(f"://{endpoint}")
        assert find_profile(settings).value.region == region
    on_aws = find_profile(own(flags, endpoint="https://s3.amazonaws.com")).value
    assert on_aws.find_endpoint("lab", "eu-west-1").value.authority.startswith("lab.s3.eu-west-1.")


def test_each_partition_of_aws_has_a_cache_tag_of_its_own():
    def tags(*regions, **table):
        return {cache_tag(own({"s3_region": it}, **table), "s3") for it in regions}

    assert tags(None, "us-east-1", "eu-west-1") == {"https://s3.amazonaws.com"}
    assert len(tags("us-east-1", "cn-north-1", "us-gov-west-1", "eusc-de-east-1")) == 4
    assert tags("cn-north-1") == tags("cn-northwest-1")
    assert tags("cn-north-1", endpoint="http://own.test") == {"http://own.test"}


@pytest.mark.parametrize("asked", ["profile", "sts", "usual"])
async def test_a_tables_token_goes_to_no_other_store(config, serve, monkeypatch, tmp_path, asked):
    servers = {name: await serve(answer(400)) for name in ("profile", "sts", "usual")}
    (tmp_path / "token").write_text("identity-token")
    config.write_text(
        f"[profile lab]\nendpoint_url = {servers['profile'].url}\n"
        "role_arn = arn:aws:iam::123456789012:role/lab\n"
        f"web_identity_token_file = {tmp_path / 'token'}\n"
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", servers["usual"].url)
    if asked == "sts":
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", servers["sts"].url)
    endpoint = servers["usual"].url if asked == "usual" else None
    with pytest.raises(CredentialsError):
        await asyncio.to_thread(find_keys, own(profile="lab", endpoint=endpoint))
    assert [name for name, server in servers.items() if server.requests] == [asked]


async def test_a_google_file_serves_its_own_bucket_alone(serve, connect, tmp_path, monkeypatch):
    for name in ("usual", "partner"):
        issuer = await serve(json_answer({"access_token": name, "expires_in": 1800}))
        (tmp_path / name).write_text(json.dumps({**USER, "token_uri": issuer.url}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "usual"))
    usual, partner = await serve(accepting("usual")), await serve(accepting("partner"))
    table = BucketTable(endpoint=partner.url, credentials_file=tmp_path / "partner")
    await fetch(connect("gs", usual.url, table=table))
    await fetch(connect("gs", usual.url))
    assert len(usual.requests) == len(partner.requests) == 1


@pytest.mark.parametrize("source", ["table", "flag", "profile", None])
async def test_a_bucket_goes_in_the_host_name_if_asked(
    serve, connect, monkeypatch, tmp_path, source
):
    # The server is the proxy too, so that no name is looked up.
    server = await serve(object_answer())
    monkeypatch.setenv("HTTP_PROXY", server.url)
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    if source == "profile":
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    settings = {
        "table": {"table": BucketTable(addressing="virtual", region="US-EAST-04A")},
        "flag": {"s3_addressing": "virtual"},
    }
    await fetch(connect("s3", "http://store.test:81", **settings.get(source, {})))
    (request,) = server.requests
    host, path = ("data.store.test:81", "/key") if source else ("store.test:81", "/data/key")
    assert (request.headers["host"], request.target) == (host, f"http://{host}{path}")
    assert signed_for(request)[1] == ("US-EAST-04A" if source == "table" else "us-east-1")


def test_an_address_has_no_host_name_to_put_a_bucket_in():
    profile = find_profile(own(endpoint="http://127.0.0.1:9000", addressing="virtual")).value
    assert str(profile.find_endpoint("data", "auto").value) == "http://127.0.0.1:9000/data"
