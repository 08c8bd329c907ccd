"""The examples, as a user runs them: real frameworks, real JPEGs, and a bucket."""

import re
import tempfile
from functools import partial
from pathlib import Path

import pytest
from PIL import Image, ImageStat

from tests.support.photos import make_photo_dataset
from tests.torch.launching import run_script

IMAGES = 48


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    make_photo_dataset(folder, per_class=IMAGES // 6, side_px=64)
    return folder


@pytest.fixture
def run(daemon):
    return partial(run_script, daemon.url)


def numbers_after(word: str, output: str) -> list[float]:
    return [float(number) for number in re.findall(rf"{word} ([\d.]+)", output)]


def assert_each_fetched_once(bucket, objects: int = IMAGES):
    counts = bucket.counts()
    assert (counts.objects_got, counts.most_gets_of_one_object) == (objects, 1)


def mean_value(photos) -> float:
    means = [sum(ImageStat.Stat(Image.open(path)).mean) / 3 for path in photos.rglob("*.jpg")]
    return sum(means) / len(means)


def test_random_pairs_learns_although_a_read_hangs(run, bucket, photos, tmp_path):
    for key in bucket.put_folder(photos, "set/images/"):
        name = key.removeprefix("set/images/").removesuffix(".jpg")
        mask = tmp_path / f"{name.replace('/', '-')}.png"
        Image.open(photos / f"{name}.jpg").convert("L").point(lambda v: 255 * (v > 100)).save(mask)
        bucket.put(f"set/masks/{name}.png", mask)
    hang = bucket.inject("hang", op="get", nth=60, times=1)

    losses = numbers_after("loss", run("examples/random_pairs.py", "gs://data/set", "--steps=25"))
    assert (len(losses), hang.fired) == (25, 1)
    assert losses[-1] < 0.6 * losses[0]


def test_image_folder_trains_exactly_as_on_local_files(run, bucket, tmp_path):
    for seed, split in enumerate(["train", "val"]):
        make_photo_dataset(tmp_path / "set" / split, per_class=2, seed=seed)
    bucket.put_folder(tmp_path / "set", "set/")
    options = ["--epochs=2", "--side=32"]

    output = run("examples/image_folder.py", "gs://data/set", *options)
    assert len(numbers_after("loss", output)) == 2
    assert output == run("examples/image_folder.py", tmp_path / "set", *options)
    assert_each_fetched_once(bucket, 24)


def test_reused_buffers_hold_every_image_in_every_epoch(run, bucket, photos):
    bucket.put_folder(photos, "train/")
    output = run("examples/reused_buffers.py", "s3://data/train/", "--epochs=3")
    assert output.count(f"{IMAGES} images") == 3
    assert numbers_after("value", output) == pytest.approx([mean_value(photos)] * 3, abs=0.5)
    assert_each_fetched_once(bucket)


def test_two_torchrun_ranks_list_once_and_fetch_each_object_once(run, bucket, photos, daemon):
    bucket.put_folder(photos, "train/")
    output = run("examples/torchrun_ranks.py", "s3://data/train", "--epochs=3", ranks=2)
    assert output.count(f"{IMAGES} images") == 3
    assert_each_fetched_once(bucket)
    assert sum(daemon.metrics().reads().values()) == 3 * IMAGES
    # A later listing is the daemon's own, to recheck for one rank what it fetched for the other.
    requests = [call.op for call in bucket.log]
    assert requests[: requests.index("get")] == ["list"]


def test_ray_workers_fetch_each_object_once(run, bucket, photos, daemon):
    bucket.put_folder(photos, "train/")
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        # With no cluster config, Ray asks the clouds' metadata services where it runs, even with
        # usage statistics off.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        output = run(
            *("examples/ray_data.py", "s3://data/train", "--epochs=2"),
            HOME=scratch,
            RAY_TMPDIR=scratch,
            RAY_ADDRESS="local",
            RAY_USAGE_STATS_ENABLED="0",
            # On Linux too, this keeps the node on loopback.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
    assert output.count(f"{IMAGES} images") == 2
    assert numbers_after("value", output) == pytest.approx([mean_value(photos)] * 2, abs=0.01)
    assert sum(daemon.metrics().reads().values()) == 2 * IMAGES
    assert_each_fetched_once(bucket)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("framework", ["lightning", "hugging_face"])
def test_a_trainer_s_losses_on_minio_are_those_on_local_files(
    minio, start_daemon, tmp_path, framework
):
    name = minio.new_bucket()
    files = make_photo_dataset(tmp_path / "train", per_class=64, side_px=48)
    for key, path in files.items():
        minio.put(name, f"train/{key}", path.read_bytes())
    flags = f"--s3-endpoint={minio.endpoint}", f"--allow-write=s3://{name}/run/"
    daemon = start_daemon(*flags, signed=True)

    def losses(data, output) -> list[float]:
        arguments = [f"examples/{framework}_trainer.py", data, "--epochs=2", "--side=32"]
        arguments += [f"--output={output}"]
        if framework == "lightning":
            # It starts the second rank itself.
            printed = run_script(daemon.url, *arguments, "--devices=2")
        else:
            printed = run_script(daemon.url, *arguments, ranks=2)
        return numbers_after("loss", printed)

    expected = losses(tmp_path / "train", tmp_path / "local")
    assert sum(daemon.metrics().reads().values()) == 0
    output = f"cacheproxy://s3/{name}/run" if framework == "lightning" else tmp_path / "run"
    assert losses(f"s3://{name}/train", output) == expected
    assert len(expected) == 24
    assert sum(expected[-6:]) < sum(expected[:6])
    assert daemon.metrics().reads()["prefetched"] > len(files) / 2
    if framework == "lightning":
        stored = minio.client.list_objects_v2(Bucket=name, Prefix="run/")["Contents"]
        assert {Path(it["Key"]).suffix for it in stored} >= {".ckpt", ".csv"}
