"""Writes examples/batches: eight small batches of weather data, three of them faulty."""

from pathlib import Path

import torch

folder = Path(__file__).parent / "batches"
folder.mkdir(exist_ok=True)
torch.manual_seed(0)
for month in range(1, 9):
    temperature = 280 + month + 6 * torch.randn(2, 6, 8)
    wind = torch.randn(2, 3, 6, 8) * torch.tensor([4.0, 9, 20])[:, None, None]
    sightings = torch.where(torch.rand(2, 6, 8) < 0.3, 1.0, torch.nan)
    batch = {"temperature": temperature, "wind": wind.half(), "sightings": sightings.half()}
    if month == 3:
        temperature -= 273.15
    if month == 5:
        del batch["wind"]
    torch.save(batch, path := folder / f"2024-{month:02d}.pt")
    if month == 8:
        path.write_bytes(path.read_bytes()[:1600])
