"""Train on several ranks that share their node's daemon.

    cacheproxy serve &
    torchrun --standalone --nproc-per-node 2 examples/torchrun_ranks.py s3://bucket/train

The ranks list the folder once and fetch each object once, although each epoch deals the objects
out anew. On several nodes, put `cacheproxy run --peers auto` before torchrun on each.
"""

import argparse

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import transforms

from cacheproxy.torch import ImageFolder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    shrink = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    dataset = ImageFolder(args.data, shrink)
    distributed.init_process_group("gloo")
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=16, sampler=sampler)

    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(7200, len(dataset.classes))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        totals = torch.zeros(2)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals += torch.tensor([len(labels), loss.item() * len(labels)])
        distributed.all_reduce(totals)
        if distributed.get_rank() == 0:
            print(f"epoch {epoch}: {totals[0]:.0f} images, loss {totals[1] / totals[0]:.4f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
