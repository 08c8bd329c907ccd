"""Run by test_frameworks.py on two ranks: each case on local files, then on the bucket.

Importing the frameworks takes longer than all the cases, so they share these processes.
"""

import gc
import itertools
import json
import random
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy
import torch
from torch import distributed
from torch.utils import data

import cacheproxy
import cacheproxy.torch
from tests.torch.framework_cases import BATCH, CASES, EPOCH_STEPS, SAMPLES

# Spawned workers import this file again, and need none of these.
if __name__ == "__main__":
    import accelerate
    import lightning
    import transformers
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


def decode(body: bytes) -> dict:
    """The sample's number, and what an augmentation would draw."""
    draws = torch.rand(1).item() + random.random() + numpy.random.rand()
    return {"number": int(body), "draws": draws}


class Own(data.Dataset):
    def __init__(self, locations: list[str], read):
        self.locations, self.read = locations, read

    def __len__(self):
        return len(self.locations)

    def __getitem__(self, index):
        return decode(self.read(self.locations[index]))


def read_file(path: str) -> bytes:
    return Path(path).read_bytes()


class Run:
    """One case on one source. Each dataset that it makes is cold."""

    def __init__(self, case: str, folder: Path, *, in_bucket: bool):
        self.steps = []
        self.scratch = folder / case / str(in_bucket)
        self.in_bucket = in_bucket
        self._files = folder / "files"
        self._prefixes = (f"s3://data/{case}/{number}" for number in itertools.count())

    def dataset(self, *, own=False, without=()):
        root = next(self._prefixes) if self.in_bucket else self._files
        locations = [f"{root}/{'absent' if n in without else n}" for n in range(SAMPLES)]
        if without:
            return cacheproxy.torch.ObjectDataset(locations, decode, skip_missing=True)
        if not self.in_bucket:
            return Own(locations, read_file)
        if own:
            return cacheproxy.torch.prefetched(Own(locations, cacheproxy.Client().read))
        return cacheproxy.torch.ObjectDataset(locations, decode)

    def sampler(self, sampler, dataset):
        return cacheproxy.torch.PrefetchSampler(sampler, dataset) if self.in_bucket else sampler

    def step(self, batch):
        draws = torch.rand(1).item() + random.random()
        self.steps.append([batch["number"].tolist(), batch["draws"].tolist(), draws])

    def read(self, loader, steps=None):
        for batch in itertools.islice(loader, steps):
            self.step(batch)


def torch_loader(run, own=False, **options):
    dataset = run.dataset(own=own)
    sampler = data.DistributedSampler(dataset)
    loader = data.DataLoader(dataset, BATCH, sampler=sampler, **options)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        run.read(loader)


def stateful_loader(run, **options):
    def make():
        dataset = run.dataset()
        sampler = run.sampler(StatefulDistributedSampler(dataset), dataset)
        sampler.set_epoch(3)
        return StatefulDataLoader(dataset, BATCH, sampler=sampler, **options)

    run.read(first := make(), 4)
    (resumed := make()).load_state_dict(first.state_dict())
    run.read(resumed)


def new_accelerator(**options):
    settings = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, dataloader_config=settings)


def accelerate_loader(run, workers=0, own=False, **options):
    torch.manual_seed(distributed.get_rank())
    accelerator = new_accelerator(**options)

    def make():
        dataset = run.dataset(own=own)
        sampler = run.sampler(data.RandomSampler(dataset), dataset)
        loader = data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers)
        return accelerator.prepare(loader)

    loader = make()
    for _ in range(2):
        run.read(loader)
    run.read(accelerator.skip_first_batches(make(), 4))


def accelerate_skipping(run):
    loader = cacheproxy.torch.DataLoader(run.dataset(without=range(2 * BATCH)), BATCH)
    run.read(new_accelerator().prepare(loader))


def lightning_trainer(run, order, workers=0, own=False):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, _):
            run.step(batch)
            loss = self.layer(batch["draws"].float()[:, None]).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def fit(checkpoint=None, **limits):
        dataset = run.dataset(own=own)
        if order == "shuffle":
            loader = data.DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
        elif order == "sampler":
            sampler = run.sampler(data.DistributedSampler(dataset), dataset)
            kind = cacheproxy.torch.DataLoader if run.in_bucket else data.DataLoader
            loader = kind(dataset, BATCH, sampler=sampler, num_workers=workers)
        else:
            sampler = StatefulDistributedSampler(dataset)
            loader = StatefulDataLoader(dataset, BATCH, sampler=sampler, num_workers=workers)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            default_root_dir=root,
            logger=lightning.pytorch.loggers.CSVLogger(
                root, version=0, flush_logs_every_n_steps=25
            ),
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
            **limits,
        )
        trainer.fit(Module(), loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{root}/last.ckpt")

    root = f"cacheproxy://s3/data/runs/{order}-{own}" if run.in_bucket else str(run.scratch)
    fit(max_steps=4)
    fit(f"{root}/last.ckpt", max_epochs=2)


def hugging_face_trainer(run, workers=0, own=False):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def forward(self, number, draws):
            run.step({"number": number, "draws": draws})
            return {"loss": self.layer(draws.float()[:, None]).square().mean()}

    def train(checkpoint=None):
        arguments = transformers.TrainingArguments(
            run.scratch,
            use_cpu=True,
            ddp_backend="gloo",
            num_train_epochs=2,
            per_device_train_batch_size=BATCH,
            dataloader_num_workers=workers,
            save_steps=EPOCH_STEPS + 4,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = transformers.Trainer(Model(), arguments, train_dataset=run.dataset(own=own))
        trainer.train(checkpoint)

    train()
    distributed.barrier()
    train(str(run.scratch / f"checkpoint-{EPOCH_STEPS + 4}"))


def main(folder: Path):
    distributed.init_process_group("gloo")
    client, results = cacheproxy.Client(), {}
    for name, (function, options) in CASES.items():
        case, result = partial(globals()[function], **options), results.setdefault(name, {})
        for source in ("local", "bucket"):
            run = Run(name, folder, in_bucket=source == "bucket")
            for seed in (random.seed, numpy.random.seed, torch.manual_seed):
                seed(0)
            before = client.status()["reads"]
            distributed.barrier()
            with warnings.catch_warnings(record=True, action="always") as caught:
                try:
                    case(run)
                except Exception:
                    result["error"] = traceback.format_exc()
            gc.collect()
            distributed.barrier()
            result[source] = run.steps
        after = client.status()["reads"]
        result["reads"] = {kind: after[kind] - before[kind] for kind in before}
        result["warnings"] = [
            str(it.message) for it in caught if it.category is cacheproxy.torch.NoManifestWarning
        ]
    (folder / f"rank-{distributed.get_rank()}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
