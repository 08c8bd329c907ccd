"""The tables of the file that give a bucket settings of its own."""

import re
from pathlib import Path

import pytest

from cacheproxy._daemon.settings import BucketTable
from cacheproxy._protocol.errors import InvalidRequestError
from tests.support.daemons import settings_from

PAGE = Path(__file__).parents[3] / "docs" / "origins.md"
S3, GS = '[buckets."s3://lab"]\n', '[buckets."gs://lab"]\n'


@pytest.fixture
def load(tmp_path):
    def origins(text, *flags):
        (tmp_path / "cacheproxy.toml").write_text(text)
        return settings_from(f"--config={tmp_path / 'cacheproxy.toml'}", *flags).service.origins()

    return origins


def test_what_a_table_leaves_out_comes_from_the_flags(load, tmp_path):
    text = f'{S3}region = "auto"\n[buckets."gs://lab/"]\ncredentials_file = "key.json"\n'
    origins = load(text, "--anonymous", "--requester-pays", "--gcs-billing-project=ours")
    s3, gs = origins["s3://lab"], origins["gs://lab"]
    assert (s3.anonymous, s3.requester_pays, s3.table.region) == (True, True, "auto")
    assert (gs.anonymous, gs.gcs_billing_project) == (False, "ours")
    assert gs.table.credentials_file == tmp_path / "key.json"
    assert origins["s3"].table == origins["gs"].table == BucketTable()


def test_a_table_turns_off_what_a_flag_turns_on(load):
    text = f"{S3}anonymous = false\nrequester-pays = false\n{GS}requester-pays = false\n"
    origins = load(text, "--anonymous", "--requester-pays", "--gcs-billing-project=ours")
    assert (origins["s3://lab"].anonymous, origins["s3://lab"].requester_pays) == (False, False)
    assert origins["gs://lab"].gcs_billing_project is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("buckets = 1", "takes only tables"),
        ('[buckets]\nendpoint = "http://a"', "takes only tables"),
        ('[[buckets]]\nname = "s3://lab"', "takes only tables"),
        ("[buckets.s3://lab]", 'not valid TOML.*buckets."s3://bucket"'),
        ('[bucket."s3://lab"]', 'is a table.*buckets."s3://bucket"'),
        ("[buckets.lab]", "cannot be 'lab': name one whole bucket"),
        ('[buckets."s3://lab/train/"]', "one whole bucket"),
        ('[buckets."s3://lab-*"]', "one whole bucket"),
        ('[buckets."r2://lab"]', "one whole bucket"),
        (f'{S3}[buckets."s3://lab/"]', "there twice"),
        (f'{S3}endpoint-url = "http://a"', "'endpoint-url' in .*s3://lab.*use endpoint, "),
        (f'{S3}cache-size = "1GB"', "above the first table"),
        (f'{S3}secret-key = "hunter2"', "not a setting of that bucket"),
        (f'{GS}profile = "lab"', "'profile' in .*gs://lab.*not a setting"),
        (f'{S3}endpoint = "store.test"', "'endpoint' in .*s3://lab.*write a URL"),
        (f'{S3}endpoint = "http://me:hunter2@store.test"', "no user, password"),
        (f'{S3}addressing = "host"', "auto, path, virtual"),
        (f'{S3}region = "eu west"', "such as eu-west-1"),
        (f'{S3}profile = ""', "name of an AWS profile"),
        (f'{S3}profile = ["a", "b"]', "one value"),
        (f"{S3}profile.name = 1", "one value"),
        (f"{S3}credentials-file = 5", "quotes"),
        (f'{S3}anonymous = "maybe"', "true or false"),
        (f'{S3}anonymous = true\nprofile = "lab"', "anonymous and names credentials"),
        (f"{S3}requester-pays = true\nrequester_pays = true", "twice"),
        (f"{GS}requester-pays = true", "add billing-project"),
        (f'{GS}requester-pays = false\nbilling-project = "a"', "remove requester-pays"),
    ],
)
def test_a_bad_table_is_named_with_the_cure(load, text, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        load(text)
    assert "cacheproxy.toml" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_the_examples_of_the_manual_load(load):
    examples = re.findall(r"```toml\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert len(load("".join(examples))) == 2 + "".join(examples).count("[buckets.") > 5
