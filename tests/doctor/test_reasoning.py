"""From given measurements to estimates and findings."""

import pytest
from msgspec.structs import replace

from cacheproxy._doctor.disk import DiskSpeed, measure_disk
from cacheproxy._doctor.estimates import estimate
from cacheproxy._doctor.findings import (
    bottleneck_among,
    bucket_findings,
    dataset_findings,
    machine_findings,
)
from cacheproxy._doctor.machine import Machine
from cacheproxy._doctor.probe import Speeds, Step
from cacheproxy._doctor.survey import Dataset
from cacheproxy._launch.activity import activity_between

DATASET = Dataset(
    objects=10**6,
    bytes=10**11,
    median_bytes=10**5,
    largest_bytes=10**5,
    storage_classes={"STANDARD": 10**6},
    listing_s=10,
    listing_requests=1000,
)
MACHINE = Machine(
    cache_dir="/cache",
    cache_bytes=200 * 10**9,
    room_bytes=400 * 10**9,
    most_files=4 * 10**6,
    disk=DiskSpeed(write_bytes_per_s=1e9, read_bytes_per_s=1e9, seek_s=0.0001),
    idle_ssd=None,
    daemon_url=None,
    daemon=None,
)


def step(in_flight, reads_per_s, cpu_share=0.1):
    return Step(
        in_flight=in_flight,
        reads_per_s=reads_per_s,
        bytes_per_s=reads_per_s * 1e5,
        first_byte_s=0.1,
        throttled_share=0,
        cpu_share=cpu_share,
    )


def speeds(*steps, tiny=None):
    return Speeds(latency_s=0.1, steps=[*steps], tiny_reads=tiny, requests=9, bytes=9, failures={})


SCALING = speeds(step(1, 10), step(4, 40), step(16, 160), step(64, 640), step(256, 2000))


def test_an_epoch_is_estimated_with_and_without_the_cache():
    found = estimate("s3", DATASET, SCALING, MACHINE, readers=8)
    epochs = found.without_cache, found.first_epoch, found.later_epochs
    assert [epoch.seconds for epoch in epochs] == pytest.approx([12_500, 500, 200])
    assert [epoch.usd for epoch in epochs] == pytest.approx([0.4, 0.4, 0])
    assert [epoch.cross_region_usd for epoch in epochs] == pytest.approx([2, 2, 0])
    assert [epoch.transfer_usd for epoch in epochs] == pytest.approx([9, 9, 0])
    assert [finding.kind for finding in bucket_findings(SCALING, found, None)] == ["round_trips"]


def test_a_far_bucket_is_given_no_cap_on_prefetches():
    far = replace(SCALING, latency_s=0.4)
    (found,) = bucket_findings(far, estimate("s3", DATASET, far, MACHINE, 4), "ap-south-1")
    assert "far away (in ap-south-1)" in found.problem
    assert not found.flags


def test_what_does_not_fit_is_paid_for_in_every_epoch_at_its_classs_price():
    dataset = replace(DATASET, storage_classes={"COLDLINE": 10**6})
    needed = estimate("gs", dataset, SCALING, MACHINE, 4).needed_bytes
    found = estimate("gs", dataset, SCALING, replace(MACHINE, cache_bytes=needed // 4), 4)
    assert (found.first_epoch.usd, found.later_epochs.usd) == pytest.approx((12, 9))
    assert found.later_epochs.seconds == pytest.approx(375)


def test_large_objects_take_as_long_as_their_bytes():
    dataset = replace(DATASET, objects=100, largest_bytes=10**9, storage_classes={"STANDARD": 100})
    assert estimate("s3", dataset, SCALING, MACHINE, 4).first_epoch.seconds == pytest.approx(500)


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({"cache_bytes": 10**10}, ("--cache-size=109GB",)),
        ({"cache_bytes": 10**10, "room_bytes": 5 * 10**10}, ("--cache-size=90%",)),
        ({"most_files": 1000}, ("--max-blocks=1050000",)),
    ],
)
def test_the_cure_for_a_dataset_that_does_not_fit_is_one_that_the_disk_allows(changes, flags):
    machine = replace(MACHINE, **changes)
    (found,) = dataset_findings(DATASET, estimate("s3", DATASET, SCALING, machine, 4), machine)
    assert (found.kind, found.flags) == ("does_not_fit", flags)


@pytest.mark.parametrize(
    ("cpu_share", "tiny_reads_per_s", "expected"),
    [(0.1, 160, ["narrow_link"]), (0.1, 42, ["request_rate"]), (0.9, 160, ["cpu"])],
)
def test_a_ceiling_is_blamed_on_the_link_only_if_bytes_are_the_limit(
    cpu_share, tiny_reads_per_s, expected
):
    capped = speeds(
        step(1, 10), step(4, 38), step(16, 40, cpu_share), tiny=step(16, tiny_reads_per_s)
    )
    found = bucket_findings(capped, estimate("s3", DATASET, capped, MACHINE, 4), None)
    assert [finding.kind for finding in found] == expected


@pytest.mark.parametrize(
    ("used_s", "waited_s", "cure"),
    [(0.3, 0.1, None), (0.95, 0, "--fill-workers"), (0.3, 0.6, "fewer loader workers")],
)
def test_a_daemon_that_is_busy_or_crowded_out_is_short_of_cpu(daemon, used_s, waited_s, cure):
    before = daemon.status() | {"uptime_s": 10, "cpu": {"used_s": 0, "waited_s": 0}}
    after = before | {"uptime_s": 11, "cpu": {"used_s": used_s, "waited_s": waited_s}}
    found = list(machine_findings(replace(MACHINE, daemon=activity_between(before, after))))
    assert [(f.kind, cure in f.cure) for f in found] == ([("daemon_cpu", True)] if cure else [])


@pytest.mark.parametrize(("readers", "expected"), [(4, "round_trips"), (32, "narrow_link")])
def test_a_link_is_the_bottleneck_only_for_a_loader_that_comes_near_filling_it(readers, expected):
    capped = speeds(*SCALING.steps[:4], step(256, 700), tiny=step(256, 2500))
    estimates = estimate("s3", DATASET, capped, MACHINE, readers)
    found = list(bucket_findings(capped, estimates, None))
    assert bottleneck_among(found, estimates).kind == expected


def test_a_spinning_disk_is_slow():
    disk = DiskSpeed(write_bytes_per_s=1.5e8, read_bytes_per_s=1.5e8, seek_s=0.008)
    assert [finding.kind for finding in machine_findings(replace(MACHINE, disk=disk))] == [
        "slow_disk"
    ]


def test_measuring_the_disk_leaves_nothing_on_it(tmp_path):
    assert measure_disk(tmp_path / "not" / "yet").read_bytes_per_s > 0
    assert not list(tmp_path.iterdir())
