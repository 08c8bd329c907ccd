"""Each guide's commands, run as written against MinIO."""

import os
import re
import socket
import sys
from pathlib import Path

import pytest

from tests.support.photos import make_photo_dataset
from tests.support.programs import ROOT, require_environment, require_program

GUIDES = ROOT / "docs" / "guides"
# Guide: the environment that it needs, and what its output must show, in order.
OUTCOMES = {
    "checkpoints": ("torch", ["starting at step 0", "starting at step 100"]),
    "from-a-mount": (None, ["24 files", "24 objects"]),
    "larger-than-disk": ("torch", ["objects    24,", "later epochs", "step 3: loss", "val/"]),
    "managed-job": (None, ["24 objects, "]),
    "own-dataset": ("torch", ["24 images"]),
    "pytorch": ("torch", ["missing_key", "step 3: loss", "hit rate", ".jpg", "trainer"]),
    "several-nodes": ("torch", ["epoch 1: 24 images", "from peers"]),
    "slow": (None, ["not reading", 'result="miss"', "Bottleneck"]),
    "tensorflow": ("tensorflow", ["Epoch 2/2"]),
}


@pytest.fixture(scope="module")
def photos(minio, tmp_path_factory):
    files = make_photo_dataset(tmp_path_factory.mktemp("photos"), per_class=4)
    minio.client.create_bucket(Bucket="my-bucket")
    for key, path in files.items():
        minio.put("my-bucket", f"train/{key}", path.read_bytes())
    minio.put("my-bucket", "val/1.jpg", path.read_bytes())
    rows = [f"train/{key},{key.partition('/')[0]}" for key in files]
    minio.put("my-bucket", "train.csv", "\n".join(["path,label", *rows]).encode())


def test_every_guide_is_run():
    assert sorted(page.stem for page in GUIDES.glob("*.md")) == sorted(OUTCOMES)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("guide", OUTCOMES)
def test_a_guide_works_as_written(guide, photos, minio, site):
    environment, outcomes = OUTCOMES[guide]
    python = require_environment(environment) if environment else Path(sys.executable)
    with socket.create_server(("127.0.0.1", 0)) as free:
        site.env["PET_MASTER_PORT"] = str(free.getsockname()[1])
    site.env.update(
        AWS_ENDPOINT_URL_S3=minio.endpoint,
        PATH=f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        PET_LOCAL_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        # torch's store would ask the name server what its loopback address is called.
        RES_OPTIONS="attempts:0",
    )
    (site.folder / "examples").symlink_to(ROOT / "examples")
    commands = []
    if guide == "slow":
        require_program("curl", "install curl")
        # Its reader's daemon runs already.
        commands.append("cacheproxy run -- true\n")
    page = (GUIDES / f"{guide}.md").read_text(encoding="utf-8")
    for language, text in re.findall(r"^```(sh|python)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            (site.folder / re.match(r"# (\S+)\n", text)[1]).write_text(text)
        else:
            commands.append(text)

    ran = site.execute("bash", "-ec", "exec 2>&1\n" + "".join(commands), cwd=site.folder)

    assert ran.returncode == 0, ran.stdout[-5000:]
    assert re.search(".*".join(map(re.escape, outcomes)), ran.stdout, re.DOTALL), ran.stdout
    assert "NoManifestWarning" not in ran.stdout
