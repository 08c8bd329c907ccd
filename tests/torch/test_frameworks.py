"""torch, torchdata, Accelerate, Lightning and Hugging Face's Trainer, each on two ranks."""

import json
from collections import Counter

import pytest

from cacheproxy import Client
from cacheproxy._demo.bucket import Behaviour, SimulatedBucket
from cacheproxy._demo.processes import daemon_process
from tests.torch.framework_cases import BATCH, CASES, EPOCH_STEPS, SAMPLES
from tests.torch.launching import run_script

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By case, each rank's result; and the log that Lightning wrote to the bucket."""
    folder = tmp_path_factory.mktemp("frameworks")
    (folder / "files").mkdir()
    with SimulatedBucket() as bucket:
        bucket.behaviour = Behaviour(latency_s=0.02)
        for number in range(SAMPLES):
            (folder / f"files/{number}").write_text(str(number))
            for case in CASES:
                for copy in (0, 1):
                    bucket.put(f"{case}/{copy}/{number}", str(number).encode())
        flag = "--allow-write=s3://data/runs/"
        with daemon_process(folder / "cache", bucket.endpoint, flag) as daemon:
            run_script(daemon.url, "-m", "tests.torch.frameworks", folder, ranks=2)
            log = "lightning_logs/version_0/metrics.csv"
            logs = (
                (folder / "lightning/False" / log).read_bytes(),
                Client(daemon.url).read(f"s3://data/runs/shuffle-False/{log}"),
            )
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]
    return {"logs": logs, **{case: [rank[case] for rank in ranks] for case in CASES}}


def numbers_read(ranks, steps: slice) -> Counter:
    return Counter(n for rank in ranks for batch, *_ in rank["bucket"][steps] for n in batch)


@pytest.mark.parametrize("case", CASES)
def test_each_rank_s_samples_order_and_draws_are_those_on_local_files(results, case):
    for rank in results[case]:
        assert "error" not in rank, rank["error"]
        assert len(rank["local"]) >= EPOCH_STEPS - 1
        assert rank["bucket"] == rank["local"]


@pytest.mark.parametrize("case", CASES)
def test_under_a_tenth_of_the_cold_reads_are_misses(results, case):
    assert [rank["warnings"] for rank in results[case]] == [[], []]
    reads = results[case][0]["reads"]
    cold = reads["miss"] + reads["waited"] + reads["prefetched"]
    assert cold >= 0.9 * SAMPLES
    assert reads["miss"] < 0.1 * cold


@pytest.mark.parametrize(
    ("case", "steps"),
    [
        ("lightning-sampler", slice(-EPOCH_STEPS, None)),
        ("accelerate", slice(EPOCH_STEPS)),
        ("stateful", slice(None)),
        ("trainer", slice(EPOCH_STEPS)),
    ],
)
def test_an_epoch_has_each_sample_once(results, case, steps):
    assert numbers_read(results[case], steps) == Counter(range(SAMPLES))


def test_a_batch_that_is_all_absent_is_dropped_under_prepare(results):
    read = numbers_read(results["accelerate-skipping"], slice(None))
    assert read == Counter(range(2 * BATCH, SAMPLES))


def test_lightning_s_log_in_the_bucket_is_that_on_the_disk(results):
    on_disk, in_bucket = results["logs"]
    assert in_bucket == on_disk
    assert on_disk.count(b"\n") > EPOCH_STEPS
