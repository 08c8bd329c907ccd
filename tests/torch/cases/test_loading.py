import gc
import itertools
import pickle
import random

import pytest
import torch
import torchvision
from torch.utils import data
from torchvision import transforms

from cacheproxy import InvalidRequestError
from cacheproxy.torch import DataLoader, ImageFolder, ObjectDataset, PrefetchSampler
from tests.support.daemons import eventually

pytestmark = pytest.mark.filterwarnings("error::cacheproxy.torch.NoManifestWarning")

ORDERS = {
    "shuffled": lambda dataset: {"shuffle": True, "batch_size": 5},
    "unbatched": lambda dataset: {"shuffle": True, "batch_size": None},
    "own generator": lambda dataset: {
        "shuffle": True,
        "batch_size": 5,
        "drop_last": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "with replacement": lambda dataset: {
        "sampler": data.RandomSampler(dataset, True, 70, torch.Generator().manual_seed(1)),
        "batch_size": 8,
    },
    "weighted batches": lambda dataset: {
        "batch_sampler": data.BatchSampler(data.WeightedRandomSampler(range(24), 30), 4, False)
    },
    "distributed": lambda dataset: {
        "sampler": data.DistributedSampler(dataset, 2, 1),
        "batch_size": 4,
    },
    "workers": lambda dataset: {"shuffle": True, "batch_size": 4, "num_workers": 2},
    "persistent workers": lambda dataset: {
        "shuffle": True,
        "batch_size": 4,
        "num_workers": 2,
        "persistent_workers": True,
    },
}


def seeded_run(loader_class, dataset, order):
    """A look at one batch, then two epochs, with the trainer drawing random numbers throughout."""
    torch.manual_seed(0)
    loader = loader_class(dataset, **order(dataset))
    seen = [len(loader)]
    for epoch, steps in enumerate([1, None, None]):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for images, labels in itertools.islice(loader, steps):
            seen += [images.tolist(), torch.as_tensor(labels).tolist(), torch.rand(1).item()]
    return seen


@pytest.mark.parametrize("order", ORDERS)
def test_a_seeded_run_is_the_same_as_on_local_files(root, photos, bucket, order):
    augment = transforms.Compose([transforms.RandomResizedCrop(4), transforms.ToTensor()])
    local = torchvision.datasets.ImageFolder(photos, augment)
    expected = seeded_run(data.DataLoader, local, ORDERS[order])
    assert seeded_run(data.DataLoader, ImageFolder(root, augment), ORDERS[order]) == expected
    assert bucket.counts().most_gets_of_one_object == 1


@pytest.mark.parametrize("order", ORDERS)
def test_each_epoch_s_manifest_is_the_order_that_is_read(urls, posted, order):
    dataset = ObjectDataset(urls, int)
    loader = data.DataLoader(dataset, **ORDERS[order](dataset))
    epochs = [[n for it in loader for n in torch.as_tensor(it).view(-1).tolist()] for _ in "12"]
    assert posted == epochs


def test_the_epoch_is_fetched_ahead_and_the_job_ends_with_its_loader(bucket, daemon, urls):
    loader = DataLoader(ObjectDataset(urls, int), batch_size=2, shuffle=True, num_workers=1)
    batches = iter(loader)
    next(batches)
    assert loader.job.wait().ready == 40
    daemon.settle()
    before = daemon.metrics().reads()
    assert len(list(batches)) == 19
    after = daemon.metrics().reads()
    assert (after["miss"], after["waited"]) == (before["miss"], before["waited"])
    eventually(lambda: daemon.status()["jobs"][0]["reads"] == 40)
    del loader, batches
    gc.collect()
    assert daemon.status()["jobs"] == []


def test_spawned_workers_read_and_count(bucket, urls):
    bucket.delete("n/3")
    dataset = ObjectDataset(urls, int, skip_missing=True)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = DataLoader(dataset, batch_size=8, **options)
    for _ in range(2):
        assert torch.cat(list(loader)).tolist() == [n for n in range(40) if n != 3]
    assert dataset.skipped == 2


def forever(drawn):
    chance = random.Random(0)
    while True:
        drawn.append(chance.randrange(40))
        yield drawn[-1]


def test_an_endless_sampler_is_predicted_a_bounded_way_ahead_and_not_drawn(urls, posted):
    drawn = []
    batches = iter(data.DataLoader(ObjectDataset(urls, int), 10, sampler=forever(drawn)))
    read = [number for batch in itertools.islice(batches, 20) for number in batch.tolist()]
    assert read == drawn == posted[0][:200]
    assert 200 < len(posted[0]) <= 200 + 8192 + 10


@pytest.mark.parametrize("on", ["loader", "sampler"])
@pytest.mark.parametrize("lookahead", [1, 100])
def test_lookahead_draws_that_far_ahead_from_the_sampler_itself(urls, posted, on, lookahead):
    drawn, read, dataset = [], [], ObjectDataset(urls, int)
    if on == "loader":
        loader = DataLoader(dataset, 10, sampler=forever(drawn), lookahead=lookahead)
    else:
        sampler = PrefetchSampler(forever(drawn), dataset, lookahead=lookahead)
        loader = data.DataLoader(dataset, 10, sampler=sampler)
    for batch in itertools.islice(loader, 50):
        read += batch.tolist()
        assert 0.7 * lookahead <= len(drawn) - len(read) <= lookahead + 10
    assert posted == [drawn]
    assert read == list(itertools.islice(forever([]), 500))


def test_prefetch_sampler_gives_the_sampler_itself_with_a_job(urls, posted, daemon):
    dataset = ObjectDataset(urls, int)
    plain, sampler = (data.DistributedSampler(range(40), 2, 0) for _ in "12")
    assert PrefetchSampler(sampler, dataset) is sampler
    assert (sampler.job, plain.job, hasattr(sampler.sampler, "sampler")) == (None, None, False)
    for epoch, loader_class in enumerate([data.DataLoader, DataLoader]):
        sampler.sampler.set_epoch(epoch)
        plain.set_epoch(epoch)
        loader = loader_class(dataset, 4, sampler=sampler)
        assert torch.cat(list(loader)).tolist() == list(plain)
        assert posted[epoch:] == [list(plain)]
    assert pickle.dumps(sampler) == pickle.dumps(plain)
    assert [job["job"] for job in daemon.status()["jobs"]] == [sampler.job.name]
    assert loader.job is sampler.job
    sampler.close()
    assert (sampler.job, daemon.status()["jobs"]) == (None, [])


def test_prefetch_sampler_takes_a_list_and_a_dataset_that_the_loader_s_hides(urls, posted):
    class Doubled(data.Dataset):
        def __getitem__(self, index):
            return 2 * inner[index]

    inner = ObjectDataset(urls, int)
    sampler = PrefetchSampler([5, 3, 9], inner)
    assert next(iter(data.DataLoader(Doubled(), 3, sampler=sampler))).tolist() == [10, 6, 18]
    assert (posted, len(sampler), sampler.job.status().total) == ([[5, 3, 9]], 3, 3)


@pytest.mark.parametrize("lookahead", [None, 100])
def test_a_batch_sampler_may_reuse_its_list_and_fails_in_its_turn(urls, lookahead):
    def refilled():
        batch = []
        for number in range(3):
            batch[:] = [number, number + 10]
            yield batch
        raise RuntimeError("the sampler's own")

    dataset = ObjectDataset(urls, int)
    batches = iter(DataLoader(dataset, batch_sampler=refilled(), lookahead=lookahead))
    assert [next(batches).tolist() for _ in range(3)] == [[0, 10], [1, 11], [2, 12]]
    with pytest.raises(RuntimeError, match="own"):
        next(batches)


def test_wrapped_datasets_are_seen_through(urls, posted):
    class Reversed(data.Dataset):
        def __init__(self, inner):
            self.inner = inner

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return self.inner[-1 - index]

        def sample_urls(self, index):
            return self.inner.sample_urls(-1 - index)

    whole = ObjectDataset(urls, int)
    joined = data.Subset(whole, [7, 3]) + Reversed(ObjectDataset(urls[10:12], int))
    stacked = data.StackDataset(a=joined, b=data.TensorDataset(torch.arange(4)))
    assert next(iter(DataLoader(stacked, 4)))["a"].tolist() == posted[0] == [7, 3, 11, 10]


def test_a_wrapper_may_ask_a_split_for_its_urls(urls, posted):
    class Augmented(data.Dataset):
        def __init__(self, inner):
            self.inner = inner

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return -self.inner[index]

        def sample_urls(self, index):
            return self.inner.sample_urls(index)

    train, _ = data.random_split(ObjectDataset(urls, int), [30, 10])
    assert (-torch.cat(list(data.DataLoader(Augmented(train), 4)))).tolist() == train.indices
    assert posted == [train.indices]


def test_a_sampler_that_serves_two_datasets_or_lies_within_another_is_followed(urls, posted):
    class Pairs:
        def __init__(self, base):
            self.base = base

        def __iter__(self):
            return ({index} for index in self.base)

    low, high = ObjectDataset(urls[:3], int), ObjectDataset(urls[20:23], int)
    sampler = PrefetchSampler(PrefetchSampler(data.SequentialSampler(low), low), high)
    assert torch.cat(list(data.DataLoader(low, batch_sampler=Pairs(sampler)))).tolist() == [0, 1, 2]
    assert (posted, sampler.job.status().total) == ([[0, 1, 2]], 3)
    assert PrefetchSampler(torch.arange(3), low).job is None
    assert not hasattr(torch.Tensor, "job")


@pytest.mark.parametrize("batch_size", [None, 2])
def test_an_index_may_be_a_tuple(urls, posted, batch_size):
    class Scaled(ObjectDataset):
        def __getitem__(self, index):
            return index[1] * int(self._reader.read(urls[index[0]]))

        def sample_urls(self, index):
            return super().sample_urls(index[0])

    loader = data.DataLoader(Scaled(urls), batch_size, sampler=[(7, 2), (3, 10)])
    assert [n for it in loader for n in torch.as_tensor(it).view(-1).tolist()] == [14, 30]
    assert posted == [[7, 3]]


def test_a_dataset_that_names_no_objects():
    assert [it.tolist() for it in DataLoader(range(3), batch_size=2)] == [[0, 1], [2]]
    with pytest.raises(InvalidRequestError, match="sample_urls"):
        PrefetchSampler(range(3), range(3))


def test_prefetch_resumes_after_the_daemon_restarts(bucket, daemon, client, urls):
    loader = DataLoader(ObjectDataset(urls, int), batch_size=2)
    batches = iter(loader)
    assert next(batches).tolist() == [0, 1]
    daemon.restart()
    client.evict("s3://data/")
    assert [next(batches).tolist() for _ in range(2)] == [[2, 3], [4, 5]]
    assert [job["job"] for job in daemon.status()["jobs"]] == [loader.job.name]
    assert loader.job.wait().ready == 40
    assert bucket.count("get", "n/39") >= 1
    assert torch.cat(list(batches)).tolist() == list(range(6, 40))
