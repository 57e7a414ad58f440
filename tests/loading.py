"""Datasets for the tests of loaders."""

import numpy as np
import torch
from PIL import Image


class Made(torch.utils.data.Dataset):
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def noise(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def picture(seed, size=32):
    blotches = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blotches).resize((size, size), Image.BICUBIC)
