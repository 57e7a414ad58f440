"""Writes diverging_run/: a regression whose learning rate is raised too far at epoch 5."""

from pathlib import Path

import torch
from torch import nn


def main(folder: Path) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(512, 4)
    targets = (inputs[:, :1] * inputs[:, 1:2] + inputs[:, 2:3]).tanh()
    model = nn.Sequential(nn.Linear(4, 16), nn.Softplus(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    folder.mkdir(exist_ok=True)
    for epoch in range(1, 9):
        settings = {"lr": 0.05 if epoch < 5 else 1.1, "batch_size": 64, "epochs": 8}
        optimizer.param_groups[0]["lr"] = settings["lr"]
        for batch in torch.randperm(384).split(64):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
        checkpoint = {
            "epoch": epoch,
            "val_loss": nn.functional.mse_loss(model(inputs[384:]), targets[384:]).item(),
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "args": settings,
        }
        torch.save(checkpoint, folder / f"epoch_{epoch}.pt")


if __name__ == "__main__":
    main(Path(__file__).with_name("diverging_run"))
