"""The peers' benchmark counts only right bytes, and its rates and accelerator add up."""

import math

import pytest
from google_crc32c import value as crc32c

from benchmarks.harness import like_s3, realistic_rig
from benchmarks.harness.rig import child_settings
from benchmarks.peers.readers import bare, files
from benchmarks.peers.readers.accelerator import QUEUED_BATCHES, Accelerator
from benchmarks.peers.readers.messages import Dataset, Delivered, Item, Pass, Setup, Step
from cacheproxy._demo.bucket import Fault
from cacheproxy._demo.processes import sealed_environment


@pytest.mark.parametrize(("count", "size"), [(150, 1000), (2, 17 * 2**20)])
def test_the_bare_loop_signs_retries_stores_and_checks(count, size, tmp_path, monkeypatch):
    with realistic_rig(like_s3(latency_s=0)) as rig:
        keys = {k: v for k, v in sealed_environment("").items() if k.startswith("AWS_")}
        for name, value in (keys | child_settings(rig.tls_pem)).items():
            monkeypatch.setenv(name, value)
        bodies = [content.read() for content in rig.workload(count, size).contents.values()]
        work = Pass([Item(n, 0, size, crc32c(body)) for n, body in enumerate(bodies)], math.inf)
        reader = bare.Reader(Setup(rig.bucket.endpoint, tmp_path, 1, False))
        reader.open(Dataset("train/", count, size))
        rig.bucket.set_faults(Fault(kind="cut", times=1), Fault(kind=503, nth=2, times=1))
        assert reader.deliver(work).read_bytes == count * size
        assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == sorted(bodies)
        counts = rig.bucket.counts()
        assert counts.signed == counts.requests["get"]
        assert counts.faults == {"cut": 1, "503": 1}

        rig.bucket.set_faults(Fault(kind="corrupt", nth=2, times=1))
        with pytest.raises(ValueError, match="wrong bytes"):
            reader.deliver(work)


def test_a_reader_fails_on_wrong_bytes(tmp_path):
    dataset = Dataset("", 1, 4)
    (tmp_path / dataset.key(0)).write_bytes(b"body")
    reader = files.Reader(Setup("", tmp_path, 1, False))
    reader.open(dataset)
    assert reader.deliver(Pass([Item(0, 0, 4, crc32c(b"body"))], math.inf)).read_bytes == 4
    with pytest.raises(ValueError, match="wrong bytes"):
        reader.deliver(Pass([Item(0, 0, 4, crc32c(b"bode"))], math.inf))


def test_the_steady_rate_leaves_out_the_start_and_is_fair_to_bursts():
    # Nothing for 4 s, and then 100 objects each second. The pass stops at a burst's first.
    ends_s = [float(second) for second in range(4, 20) for _ in range(100)] + [20.0]
    delivered = Delivered(0, 4.0, ends_s, [])
    assert delivered.steady_per_s == 100
    assert delivered.per_s == pytest.approx(80, abs=0.1)


def busy_share(gaps_s):
    accelerator, now = Accelerator(Step(samples=2, compute_s=1.0)), 0.0
    for gap_s in gaps_s:
        now = accelerator.take(now + gap_s)
    return accelerator.busy_share()


def test_an_accelerator_idles_only_when_its_queue_runs_dry():
    assert busy_share([30] + [0.1] * 199) == 1
    assert busy_share([1] * 200) == pytest.approx(0.5, abs=0.01)
    assert busy_share([0] * 100 + [QUEUED_BATCHES] + [0] * 99) == 1
    assert busy_share([0] * 100 + [QUEUED_BATCHES + 25] + [0] * 99) == 0.8
