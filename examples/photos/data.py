"""An image folder with faults that people really have. The folder is made on first use."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def make_folder(root):
    root.mkdir(exist_ok=True)
    for number in range(120):
        blotches = np.random.default_rng(5 if number == 100 else number).integers(0, 256, (4, 4, 3))
        image = Image.fromarray(blotches.astype("uint8")).resize((64, 64), Image.BICUBIC)
        (image.convert("L") if number == 6 else image).save(root / f"{number:03d}.jpg")
    broken = root / "041.jpg"
    broken.write_bytes(broken.read_bytes()[:900])
    return sorted(root.glob("*.jpg"))


class Photos(Dataset):
    classes = ("cat", "dog", "bird")

    def __init__(self, files, augments):
        self.files, self.augments = files, augments
        self.rng = np.random.default_rng(0)  # every worker gets a copy

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with Image.open(self.files[index]) as file:
            image = torch.from_numpy(np.atleast_3d(np.array(file))).permute(2, 0, 1) / 255
        if self.augments and self.rng.random() < 0.5:
            image = image.flip(-1)
        bands = len(image)
        image = (image - MEAN[:bands, None, None]) / STD[:bands, None, None]
        if index == 77:
            image[:, 20:28, 30:44] = torch.nan
        return {"image": image, "label": 3 if index == 90 else index % 3}


def get_loaders(debug=False):
    files = make_folder(Path(tempfile.gettempdir(), "trainvet-photos"))
    return {
        "train": DataLoader(Photos(files[:100], not debug), 8, shuffle=True, num_workers=2),
        "val": DataLoader(Photos(files[100:], False), 8, drop_last=True),
    }
