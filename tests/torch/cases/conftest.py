import pytest

from cacheproxy import Client, Job
from tests.support.photos import make_photo_dataset


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    make_photo_dataset(folder, per_class=4, side_px=24)
    return folder


@pytest.fixture
def client(daemon, monkeypatch):
    monkeypatch.setenv("CACHEPROXY_URL", daemon.url)
    with Client() as client:
        yield client


@pytest.fixture
def root(bucket, client, photos):
    bucket.put_folder(photos, "train/")
    return "gs://data/train"


@pytest.fixture
def urls(bucket, client):
    """Forty objects, each of which holds its own index."""
    return [bucket.url(bucket.put(f"n/{n}", str(n).encode()).key) for n in range(40)]


@pytest.fixture
def posted(monkeypatch) -> list[list[int]]:
    """Each manifest that was posted, as the numbers that end its URLs."""
    epochs: list[list[int]] = [[]]
    extend, next_epoch = Job.extend, Job.next_epoch

    def note(urls):
        epochs[-1].extend(int(url.rpartition("/")[2]) for url in urls)
        return urls

    monkeypatch.setattr(Job, "extend", lambda job, urls: extend(job, note(urls)))
    monkeypatch.setattr(
        Job, "next_epoch", lambda job, urls: epochs.append([]) or next_epoch(job, note(urls))
    )
    return epochs
