"""Samplers of every kind: the run is never changed, and a failed prediction warns once."""

import itertools
import logging
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils import data
from torch.utils.data import dataloader

from cacheproxy.torch import DataLoader, NoManifestWarning, ObjectDataset, _hook, _prediction
from tests.support.daemons import eventually

pytestmark = pytest.mark.filterwarnings("error::cacheproxy.torch.NoManifestWarning")


class Drawn(data.Sampler):
    """Forty indices, each from a call of ``draw``."""

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 40

    def __iter__(self):
        return (self.draw() for _ in range(40))


def from_a_closure(folder):
    chance = random.Random(3)
    return lambda: chance.randrange(40)


def from_a_class_attribute(folder):
    class Shared:
        counter = itertools.count()

    return lambda: 7 * next(Shared.counter) % 40


def from_a_file(folder):
    (folder / "order").write_bytes(bytes(3 * n % 40 for n in range(80)))
    descriptor = os.open(folder / "order", os.O_RDONLY)
    return lambda: os.read(descriptor, 1)[0]


def with_a_lock_and_a_log(folder):
    lock, log, draw = threading.Lock(), logging.Logger("draws"), from_a_closure(folder)
    log.addHandler(logging.FileHandler(folder / "log"))

    def logged():
        with lock:
            log.warning("%s", number := draw())
        return number

    return logged


def from_a_shared_counter(folder):
    counter = multiprocessing.RawValue("i")

    def count():
        counter.value += 3
        return counter.value % 40

    return count


def from_a_socket(folder):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(bytes(3 * n % 40 for n in range(80)))
    return lambda: ours.recv(1)[0]


def saving_its_place(folder):
    draw = from_a_closure(folder)

    def saved():
        with (folder / "place").open("a") as file:
            print(number := draw(), file=file)
        return number

    return saved


PREDICTED = {
    "closure": from_a_closure,
    "class attribute": from_a_class_attribute,
    "file": from_a_file,
    "lock and log": with_a_lock_and_a_log,
    "global random": lambda folder: lambda: random.randrange(40),
    "global numpy": lambda folder: lambda: numpy.random.randint(40),
}
UNPREDICTED = {
    "the step's generator": (lambda _: lambda: torch.randint(40, ()), "generator of its own"),
    "shared memory": (from_a_shared_counter, "shared memory"),
    "socket": (from_a_socket, "looking ahead raised"),
    "saved place": (saving_its_place, "open is refused"),
}


def run(dataset, make_draw, folder):
    """Two epochs: the samples, the step's random draws, and the files that were left."""
    folder.mkdir()
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    loader = data.DataLoader(dataset, 4, sampler=Drawn(make_draw(folder)))
    steps = [(batch.tolist(), torch.rand(1).item()) for _ in "12" for batch in loader]
    return steps, random.random(), {path.name: path.read_bytes() for path in folder.iterdir()}


def children() -> set[str]:
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


@pytest.mark.parametrize("kind", PREDICTED)
def test_an_odd_sampler_is_predicted_and_unchanged(urls, posted, tmp_path, kind):
    expected = run(range(40), PREDICTED[kind], tmp_path / "local")
    assert run(ObjectDataset(urls, int), PREDICTED[kind], tmp_path / "bucket") == expected
    read = [number for batch, _ in expected[0] for number in batch]
    assert posted == [read[:40], read[40:]]


@pytest.mark.parametrize("kind", UNPREDICTED)
def test_a_sampler_that_cannot_be_predicted_is_unchanged_and_warns_once(
    urls, daemon, tmp_path, kind
):
    make_draw, cause = UNPREDICTED[kind]
    expected = run(range(40), make_draw, tmp_path / "local")
    with pytest.warns(NoManifestWarning, match=cause) as caught:
        assert run(ObjectDataset(urls, int), make_draw, tmp_path / "bucket") == expected
    assert len([it for it in caught if it.category is NoManifestWarning]) == 1
    assert daemon.status()["jobs"] == []


def test_a_prediction_that_held_for_a_while_is_made_again(urls, posted):
    def passes():
        while True:
            yield from torch.randperm(40).tolist()

    torch.manual_seed(0)
    loader = data.DataLoader(ObjectDataset(urls, int), sampler=passes())
    with pytest.warns(NoManifestWarning, match="global random generator"):
        read = [(batch.item(), torch.rand(1))[0] for batch in itertools.islice(loader, 120)]
    # Each later pass begins with a surprise, and is predicted from its second sample on.
    assert [order[:39] for order in posted] == [read[:39], read[41:80], read[81:]]


def test_a_copy_that_hangs_is_waited_for_once_and_killed(urls, monkeypatch):
    monkeypatch.setattr(_prediction, "PATIENCE_S", 0.05)
    trainer, before, waits = os.getpid(), children(), []
    take = _prediction.Prediction._take_parts
    monkeypatch.setattr(
        _prediction.Prediction, "_take_parts", lambda self: waits.append(self._wait_s) or take(self)
    )

    def draw():
        if os.getpid() != trainer:
            threading.Event().wait()
        return 1

    loader = data.DataLoader(ObjectDataset(urls, int), 4, sampler=Drawn(draw))
    with pytest.warns(NoManifestWarning, match="behind"):
        assert [torch.cat(list(loader)).tolist() for _ in "123"] == [[1] * 40] * 3
    assert len(list(filter(None, waits))) == 1
    assert children() == before


def test_the_copy_runs_no_signal_handler_and_ends_with_its_iterator(urls):
    before = children()
    batches = iter(data.DataLoader(ObjectDataset(urls, int), sampler=itertools.repeat(0)))
    next(batches)
    (child,) = children() - before
    os.kill(int(child), signal.SIGTERM)
    pending = f"ShdPnd:\t{1 << (signal.SIGTERM - 1):016x}"
    assert pending in Path(f"/proc/{child}/status").read_text()
    del batches
    assert children() == before


def test_the_copy_ends_when_the_trainer_is_killed(urls):
    script = (
        "import itertools, os, sys, torch, cacheproxy.torch\n"
        "dataset = cacheproxy.torch.ObjectDataset(sys.argv[1:])\n"
        "batches = iter(torch.utils.data.DataLoader(dataset, sampler=itertools.repeat(0)))\n"
        "next(batches)\n"
        "print(open(f'/proc/self/task/{os.getpid()}/children').read(), flush=True)\n"
        # Like a worker, this holds the pipe's other end, so the copy gets no broken pipe.
        "os.kill(os.getpid(), 9) if os.fork() else sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, urls[0]], **pipes) as trainer:
        child = int(trainer.stdout.readline())

        def has_ended():
            try:
                return Path(f"/proc/{child}/stat").read_text().split()[2] == "Z"
            except OSError:
                return True

        eventually(has_ended)


@pytest.mark.parametrize("why", ["reads no bucket", "local files", "switched off"])
def test_other_loaders_are_left_alone(urls, daemon, tmp_path, monkeypatch, why):
    (tmp_path / "1").write_text("1")
    dataset = {
        "reads no bucket": data.Subset([1] * 40, range(40)),
        "local files": data.ConcatDataset([ObjectDataset([tmp_path / "1"] * 40, int)]),
        "switched off": ObjectDataset([urls[1]] * 40, int),
    }[why]
    if why == "switched off":
        monkeypatch.setenv("CACHEPROXY_PREDICT", "0")
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))
    loader = DataLoader(dataset, 8)
    assert torch.cat(list(loader)).tolist() == [1] * 40
    assert (loader.job, daemon.status()["jobs"]) == (None, [])


def test_a_fork_that_fails_costs_only_the_prefetch(urls, monkeypatch):
    def fail():
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", fail)
    with pytest.warns(NoManifestWarning, match="temporarily unavailable"):
        assert torch.cat(list(DataLoader(ObjectDataset(urls, int), 8))).tolist() == list(range(40))
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == set()


def test_an_iterator_that_was_overtaken_adds_nothing_to_the_manifest(urls, posted):
    loader = DataLoader(ObjectDataset(urls, int), 4, lookahead=8)
    older = iter(loader)
    next(older)
    assert torch.cat(list(loader)).tolist() == list(range(40))
    assert torch.cat(list(older)).tolist() == list(range(4, 40))
    assert posted[1:] == [list(range(40))]


def test_torch_still_has_the_private_names_of_the_hook():
    base = dataloader._BaseDataLoaderIter
    assert all(hasattr(getattr(base, it), "__wrapped__") for it in ("__init__", "_next_index"))
    batches = iter(data.DataLoader(range(3)))
    assert isinstance(batches, base)
    assert {"_sampler_iter", "_collate_fn"} <= vars(batches).keys()


def test_a_torch_without_them_gets_a_warning(monkeypatch):
    monkeypatch.delattr(dataloader._BaseDataLoaderIter, "_next_index")
    with warnings.catch_warnings(record=True, action="always") as caught:
        _hook.install()
    assert ["_next_index" in str(it.message) for it in caught] == [True]
