"""Train with Hugging Face's Trainer on class folders in a bucket. One import is changed.

    cacheproxy serve &
    python examples/hugging_face_trainer.py s3://bucket/train

A local folder works too, and so does torchrun.
"""

import argparse

import torch
import transformers
from torchvision import transforms

from cacheproxy.torch import ImageFolder  # was: from torchvision.datasets import ImageFolder


def collate(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return {"pixel_values": images, "labels": labels}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--output", default="output", help="a local folder for the checkpoints")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--side", type=int, default=224, help="of the images, in pixels")
    args = parser.parse_args()

    transformers.set_seed(0)
    augment = transforms.Compose([transforms.RandomResizedCrop(args.side), transforms.ToTensor()])
    dataset = ImageFolder(args.data, augment)
    config = transformers.ResNetConfig(
        depths=[1, 1], hidden_sizes=[32, 64], num_labels=len(dataset.classes)
    )
    settings = transformers.TrainingArguments(
        args.output,
        use_cpu=not torch.accelerator.is_available(),
        num_train_epochs=args.epochs,
        learning_rate=0.003,
        per_device_train_batch_size=16,
        dataloader_num_workers=2,
        logging_steps=1,
        log_level="error",
        disable_tqdm=True,
    )
    model = transformers.ResNetForImageClassification(config)
    trainer = transformers.Trainer(model, settings, collate, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    for entry in trainer.state.log_history:
        if "loss" in entry and trainer.is_world_process_zero():
            print(f"step {entry['step']}: loss {entry['loss']:.6f}")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
