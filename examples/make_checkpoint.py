"""Writes checkpoint.pt: a small trained model with one NaN planted in a BatchNorm buffer."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn


def main() -> None:
    torch.manual_seed(0)
    layers = OrderedDict(
        conv=nn.Conv2d(3, 16, 3, bias=False),
        bn=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(16, 10),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    images, labels = torch.randn(32, 3, 8, 8), torch.randint(10, (32,))
    for _ in range(120):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    weights = model.state_dict()
    weights["bn.running_var"][5] = float("nan")
    checkpoint = {"epoch": 12, "train_loss": loss.item(), "model": weights}
    torch.save(checkpoint, Path(__file__).with_name("checkpoint.pt"))


if __name__ == "__main__":
    main()
