"""The doctor against the simulated bucket. The tests assert its verdicts, and no speed."""

import shutil

import pytest

from cacheproxy._cli import main
from cacheproxy._demo.bucket import Behaviour, Synthetic
from cacheproxy._doctor.probe import CONCURRENCIES, Prober, Step

TROUBLES = {"far", "throttled", "narrow_link", "does_not_fit"}


def fill(bucket, count, size, prefix="train/", **options):
    for n in range(count):
        bucket.put(f"{prefix}{n}", Synthetic(size, n), **options)


def kinds(diagnosis):
    return {finding["kind"] for finding in diagnosis["findings"]}


@pytest.mark.parametrize(
    ("trouble", "store", "behaviour", "flags", "setting"),
    [
        ("far", "gs", Behaviour(latency_s=0.2), [], None),
        ("throttled", "s3", Behaviour(latency_s=0.02, throttle_above=6), [], "--prefetch-requests"),
        ("throttled", "gs", Behaviour(latency_s=0.02, throttle_above=6), [], "--prefetch-requests"),
        (
            "narrow_link",
            "s3",
            Behaviour(latency_s=0.02, total_bytes_per_s=1e5),
            ["--read-time=2"],
            "--prefetch-requests",
        ),
        ("does_not_fit", "s3", Behaviour(latency_s=0.02), ["--cache-size=1MB"], "--cache-size"),
        (None, "s3", Behaviour(latency_s=0.02), [], None),
    ],
)
def test_it_tells_the_troubles_apart(
    doctor, bucket, monkeypatch, trouble, store, behaviour, flags, setting
):
    # With hundreds in flight, the simulated bucket on a busy machine is a narrow link itself.
    monkeypatch.setattr("cacheproxy._doctor.probe.CONCURRENCIES", CONCURRENCIES[:3])
    fill(bucket, 200, 10_000)
    bucket.behaviour = behaviour
    code, report = doctor(bucket.url("train/", store), *flags)
    (found,) = report["urls"]
    assert (code, kinds(found) & TROUBLES) == (0, {trouble} - {None}), found
    if trouble:
        assert found["bottleneck"] == found["findings"][0]["kind"] == trouble
    if setting:
        assert found["settings"][0].startswith(f"{setting}=")
    assert (found["dataset"]["objects"], found["dataset"]["bytes"]) == (200, 2_000_000)
    assert found["speeds"]["latency_s"] >= 0.9 * behaviour.latency_s


def test_one_hiccup_is_not_taken_for_a_narrow_link(doctor, bucket, monkeypatch):
    steps = []

    async def step(prober, in_flight, duration_s, most_bytes):
        steps.append(in_flight)
        rate = 10.0 * (1 if len(steps) == 2 else in_flight)
        return Step(
            in_flight=in_flight,
            reads_per_s=rate,
            bytes_per_s=rate * min(most_bytes, 10_000),
            first_byte_s=0.1,
            throttled_share=0.0,
            cpu_share=0.1,
        )

    fill(bucket, 20, 10_000)
    monkeypatch.setattr(Prober, "_step", step)
    (found,) = doctor(bucket.url("train/"))[1]["urls"]
    assert "narrow_link" not in kinds(found)
    assert steps[-1] == CONCURRENCIES[-1]


def test_it_says_why_one_of_two_datasets_is_slower(doctor, bucket):
    fill(bucket, 50, 1000, "small/")
    fill(bucket, 1500, 4000, "large/", headers={"x-goog-storage-class": "COLDLINE"})
    bucket.put("large/", b"")
    bucket.behaviour = Behaviour(latency_s=0.01, region="europe-west4")
    code, text = doctor("s3://data/small/", "gs://data/large/", text=True)
    assert code == 0
    for words in [
        "region europe-west4 objects 50, 50 kB in all",
        "region europe-west4 objects 1,500, 6 MB in all",
        "cold storage class COLDLINE holds 1,500 objects",
        "an epoch of gs://data/large/ takes",
        "its objects are 4.0x as large (4 kB against 1 kB)",
        "it has 30.0x as many objects",
        "it is stored as COLDLINE",
    ]:
        assert words in text


@pytest.mark.parametrize(("location", "is_billed"), [("US", True), ("US-CENTRAL1", False)])
def test_no_vm_reads_a_multi_region_bucket_for_free(doctor, bucket, location, is_billed):
    fill(bucket, 10, 1000)
    bucket.behaviour = Behaviour(region=location, page_size=5)
    bucket.inject("hang", op="list", nth=2)
    flags = "--list-time=0.05", "--read-time=0.1", "--objects=1000000000"
    _, text = doctor("gs://data/train/", *flags, text=True)
    # A thousand million reads cost $400, and their 1,000 GB cost $20 or $120 to move.
    assert f"{'-' if is_billed else '$400.00'} $420.00 $520.00" in text
    assert ("in the multi-region US, so even a VM" in text) == is_billed


def test_it_judges_the_running_daemons_origin_cache_and_rules(doctor, bucket, start_daemon):
    fill(bucket, 30, 100_000)
    daemon = start_daemon("--cache-size=1MB", "--allow=s3://data/other/")
    _, report = doctor("s3://data/train/", daemon=daemon)
    (found,) = report["urls"]
    assert (found["endpoint"], found["identity"]) == (bucket.endpoint, "anonymous")
    assert report["machine"]["cache_dir"] == str(daemon.cache_dir)
    assert {"does_not_fit", "daemon_access"} <= kinds(found)
    assert sum(daemon.status()["reads"].values()) == 0


def test_an_unfinished_listing_is_said_to_be_and_can_be_scaled(doctor, bucket):
    fill(bucket, 20, 1000)
    bucket.behaviour = Behaviour(page_size=10)
    bucket.inject("hang", op="list", nth=2)
    _, report = doctor("s3://data/train/", "--list-time=0.05", "--read-time=0.1")
    assert report["urls"][0]["dataset"]["objects"] == 10
    assert "partly_listed" in kinds(report["urls"][0])

    bucket.clear_faults()
    bucket.inject("hang", op="list", nth=2)
    _, report = doctor("s3://data/train/", "--list-time=0.05", "--read-time=0.1", "--objects=5000")
    assert report["urls"][0]["dataset"]["bytes"] == 5_000_000


def test_a_role_that_may_not_list_can_name_one_object(doctor, bucket):
    bucket.put("empty", b"")
    bucket.behaviour = Behaviour(deny_listing=True)
    code, text = doctor("s3://data/train/", text=True)
    assert (code, "give the URL of one object" in text) == (1, True)
    code, report = doctor("s3://data/empty", "--read-time=0.1")
    assert (code, report["urls"][0]["dataset"]["objects"]) == (0, 1)


def test_refused_and_missing_credentials_are_diagnosed(doctor, bucket, monkeypatch):
    fill(bucket, 1, 10)
    bucket.inject(403, code="InvalidAccessKeyId")
    code, report = doctor("s3://data/")
    assert (code, report["urls"][0]["bottleneck"]) == (1, "credentials")
    assert "testing" not in report["urls"][0]["identity"]

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    code, text = doctor("s3://data/", text=True)
    assert (code, "found no AWS credentials" in text, "--anonymous" in text) == (1, True, True)


def test_what_cannot_be_read_is_explained_and_keys_stay_text(doctor, bucket):
    fill(bucket, 2, 10, "old/", headers={"x-amz-storage-class": "DEEP_ARCHIVE"})
    code, text = doctor("s3://data/old/", "s3://data/\x1b]0;none/", text=True)
    assert code == 1
    assert "are archived (DEEP_ARCHIVE): restore them" in text
    assert "there is no object under" in text
    assert "\x1b" not in text


def test_a_pattern_that_finds_too_little_is_explained(doctor, bucket):
    bucket.put("s-1", b"1")
    code, text = doctor("s3://data/s-{1..2}", "s3://data/*.tar", text=True)
    assert (code, "1 of the 2 members" in text, "read as a glob" in text) == (1, True, True)


@pytest.mark.parametrize("urls", [["data/train"], ["s3://a/", "s3://b/", "s3://c/"]])
def test_bad_urls_are_bad_usage(urls, capsys):
    assert main(["doctor", *urls]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_two_cache_folders_on_one_disk_have_its_room_once(doctor, bucket, monkeypatch, tmp_path):
    monkeypatch.setattr("cacheproxy._doctor.probe.CONCURRENCIES", CONCURRENCIES[:1])
    fill(bucket, 10, 1000)
    code, report = doctor(bucket.url("train/"), *(f"--cache-dir={tmp_path}/{it}" for it in "ab"))
    assert (code, f"{tmp_path}/a, {tmp_path}/b" in report["machine"]["cache_dir"]) == (0, True)
    free_bytes = shutil.disk_usage(tmp_path).free
    assert report["machine"]["room_bytes"] == pytest.approx(free_bytes, rel=0.2)
