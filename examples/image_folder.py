"""Train ResNet-18 on class folders, as in torchvision's tutorial. One import is changed.

    cacheproxy serve &
    python examples/image_folder.py gs://bucket/data

The folder holds train/CLASS/*.jpg and val/CLASS/*.jpg. A local folder works too.
"""

import argparse

import torch
from torch.utils.data import DataLoader
from torchvision import models, transforms

from cacheproxy.torch import ImageFolder


def augmentation(side: int):
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(side),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
    )


def train_epoch(model, optimizer, loader) -> list[float]:
    model.train()
    losses = []
    for images, labels in loader:
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def accuracy(model, loader) -> float:
    model.eval()
    right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in loader)
    return right / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--side", type=int, default=224, help="of the images, in pixels")
    args = parser.parse_args()

    torch.manual_seed(0)
    centre = [transforms.Resize(args.side), transforms.CenterCrop(args.side), transforms.ToTensor()]
    train = ImageFolder(f"{args.data.rstrip('/')}/train", augmentation(args.side))
    val = ImageFolder(f"{args.data.rstrip('/')}/val", transforms.Compose(centre))
    train_loader = DataLoader(train, batch_size=4, shuffle=True, num_workers=4)
    val_loader = DataLoader(val, batch_size=4, num_workers=4)

    model = models.resnet18(num_classes=len(train.classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for epoch in range(args.epochs):
        losses = train_epoch(model, optimizer, train_loader)
        mean = sum(losses) / len(losses)
        print(f"epoch {epoch}: loss {mean:.6f}, accuracy {accuracy(model, val_loader):.3f}")


if __name__ == "__main__":
    main()
