"""The loaders that benchmarks/loaders.py audits, and bare passes over them."""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

MEAN, STD = (torch.tensor(v)[:, None, None] for v in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


class Photos(Dataset):
    """ImageNet's usual recipe: decode, crop at random to 224, flip, normalise."""

    def __init__(self, root):
        self.files = sorted(Path(root).glob("*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        left, top = random.randrange(180), random.randrange(55)
        with Image.open(self.files[index]) as file:
            image = file.convert("RGB").resize(
                (224, 224), Image.BILINEAR, (left, top, left + 320, top + 320)
            )
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255
        pixels = pixels.flip(-1) if random.random() < 0.5 else pixels
        return pixels.sub_(MEAN).div_(STD), index % 10


class Rows(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.arange(index, index + 16, dtype=np.float32), index % 10


def photos(root, workers):
    return DataLoader(Photos(root), 32, shuffle=True, num_workers=workers)


def make(root, number):
    for index in range(number):
        blotches = np.random.default_rng(index).integers(0, 256, (30, 40, 3), np.uint8)
        Image.fromarray(blotches).resize((500, 375), Image.BICUBIC).save(f"{root}/{index}.jpg")


def first(root, workers):
    next(iter(photos(root, workers)))


def whole(root, workers):
    for _ in photos(root, workers):
        pass


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
