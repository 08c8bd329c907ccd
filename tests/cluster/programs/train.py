"""One rank's epochs under a global shuffle. It prints each index, with its sample's checksum."""

import json
import os
import sys
import zlib

import torch
from torch.utils.data import DataLoader, DistributedSampler

from cacheproxy.torch import ObjectDataset


def train(urls: list[str], rank: int, ranks: int) -> list[tuple[int, int]]:
    dataset = ObjectDataset(urls, zlib.crc32)
    sampler = DistributedSampler(dataset, ranks, rank)
    model = torch.nn.Linear(1, 1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        checksums = []
        for samples in DataLoader(dataset, batch_size=4, sampler=sampler):
            optimizer.zero_grad()
            model(samples[:, None] / 2**32).square().mean().backward()
            optimizer.step()
            checksums += samples.tolist()
        seen += zip(sampler, checksums, strict=True)
    return seen


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    print(json.dumps(train(sys.argv[1:], int(os.environ["RANK"]), 2)))
    torch.distributed.destroy_process_group()
