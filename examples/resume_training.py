"""Trains a small classifier with trainvet.training, and goes on from wherever it was stopped.

python examples/resume_training.py runs/spirals --stop-at 70
python examples/resume_training.py runs/spirals
trainvet compare runs/spirals

Ctrl-C and SIGTERM save and stop too. `get_model` and `setup` are targets for plan and dryload.
"""

import argparse
import math
import signal
from pathlib import Path

import torch
from torch import nn

from trainvet import training

EPOCHS, BATCH_SIZE = 6, 32


class Spirals(torch.utils.data.Dataset):
    """Three arms, with fresh noise on every visit."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        arm, radius = index % 3, 0.1 + index / self.size
        angle = 2 * math.pi * arm / 3 + 4 * radius
        point = radius * torch.tensor([math.cos(angle), math.sin(angle)])
        return point + 0.05 * torch.randn(2), arm


def get_model(classes=3):
    body = nn.Sequential(
        nn.Linear(2, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 32), nn.GELU()
    )
    model = nn.Sequential()
    model.body, model.head = body, nn.Linear(32, classes)
    return model


def setup(lr=0.01, workers=0):
    loaders = training.make_loaders(
        Spirals(960), Spirals(300), batch_size=BATCH_SIZE, workers=workers
    )
    model = get_model()
    optimizer = training.make_optimizer(model, "adamw", lr, weight_decay=0.05, lr_mult=("head", 2))
    scheduler = training.make_schedule(
        optimizer, "flat+cos", epochs=EPOCHS, steps_per_epoch=len(loaders.train), warmup_steps=20
    )
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loaders": loaders}


@torch.no_grad()
def validate(model, loader):
    model.eval()
    loss = right = 0.0
    for points, arms in loader:
        scores = model(points)
        loss += nn.functional.cross_entropy(scores, arms, reduction="sum").item()
        right += (scores.argmax(1) == arms).sum().item()
    model.train()
    return {"val_loss": loss / len(loader.dataset), "val_acc": right / len(loader.dataset)}


def train(folder, lr=0.01, workers=0, should_stop=lambda step: False):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the fastest for so small a model
    model, optimizer, scheduler, loaders = setup(lr, workers).values()
    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loaders.train}
    settings = {"lr": lr, "batch_size": BATCH_SIZE, "epochs": EPOCHS}
    last, finished, step = folder / "last.pt", 0, 0
    if last.exists():
        resumed = training.resume(last, **run)
        finished, step = resumed.epoch, resumed.step
        print(f"resumed at step {step}")
    for epoch in range(finished, EPOCHS):
        for points, arms in loaders.train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points), arms).backward()
            optimizer.step()
            scheduler.step()
            step += 1
            if should_stop(step):
                training.save(last, **run, epoch=epoch, step=step, settings=settings)
                print(f"stopped at step {step}")
                return
        metrics = validate(model, loaders.val)
        for path in (folder / f"epoch_{epoch + 1}.pt", last):
            training.save(
                path, **run, epoch=epoch + 1, step=step, metrics=metrics, settings=settings
            )
        print(f"epoch {epoch + 1}: loss {metrics['val_loss']:.3f}, acc {metrics['val_acc']:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="as if interrupted there")
    args = parser.parse_args()
    # A signal only asks to stop, so that the save falls between two steps.
    signals = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    train(args.folder, args.lr, args.workers, lambda step: signals or step == args.stop_at)


if __name__ == "__main__":
    main()
