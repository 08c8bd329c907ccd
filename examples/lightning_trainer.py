"""Train with Lightning on class folders in a bucket. One import is changed.

    cacheproxy serve --allow-write s3://bucket/runs/ &
    python examples/lightning_trainer.py s3://bucket/train --devices 2 \\
        --output cacheproxy://s3/bucket/runs/first

Local folders work too, for both.
"""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader
from torchvision import models, transforms

from cacheproxy.torch import ImageFolder  # was: from torchvision.datasets import ImageFolder


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int):
        super().__init__()
        self.model = models.shufflenet_v2_x0_5(num_classes=classes)

    def training_step(self, batch, _):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.model(images), labels)
        self.log("loss", loss)
        self.print(f"step {self.global_step}: loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.001)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--output", default="output", help="for the log and the checkpoints")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--side", type=int, default=224, help="of the images, in pixels")
    args = parser.parse_args()

    lightning.seed_everything(0, workers=True)
    augment = transforms.Compose([transforms.RandomResizedCrop(args.side), transforms.ToTensor()])
    dataset = ImageFolder(args.data, augment)
    trainer = lightning.Trainer(
        devices=args.devices,
        max_epochs=args.epochs,
        default_root_dir=args.output,
        logger=lightning.pytorch.loggers.CSVLogger(args.output),
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2)
    trainer.fit(Classifier(len(dataset.classes)), loader)


if __name__ == "__main__":
    main()
