"""Frames sampled from videos. They are drawn on demand, so no files are needed."""

import random

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset, Sampler

ACTIONS = ("bounce", "orbit", "swing")
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def draw_frame(action, video, time, size):
    sky = np.linspace((90 + 9 * video, 150, 235), (250, 225, 190 - 5 * video), 2 * size)
    image = Image.fromarray(np.repeat(sky[:, None], 2 * size, 1).astype("uint8"))
    turn = 2 * np.pi * time + video
    x, y = {
        "bounce": (0.15 + 0.7 * time, 0.72 - 0.5 * abs(np.sin(turn))),
        "orbit": (0.5 + 0.3 * np.cos(turn), 0.42 + 0.25 * np.sin(turn)),
        "swing": (0.5 + 0.6 * np.sin(0.6 * np.sin(turn)), 0.6 * np.cos(0.6 * np.sin(turn))),
    }[action]
    x, y, radius = 2 * size * x, 2 * size * y, 0.2 * size
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 1.64 * size, 2 * size, 2 * size), (70, 140 - 4 * video, 80))
    if action == "swing":
        draw.line((size, 0, x, y), (40, 40, 40), 2)
    colour = ("crimson", "gold", "navy", "darkorange")[video % 4]
    draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    return torch.from_numpy(np.array(image.reduce(2))).permute(2, 0, 1) / 255


class Videos(Dataset):
    """Indexed by a (class, video) pair. Each sampled frame follows its context frames."""

    def __init__(self, data, videos, augments):
        self.data, self.videos, self.augments = data, videos, augments
        self.total_vids = len(ACTIONS) * len(videos)

    def __getitem__(self, pair):
        action, video = ACTIONS[pair[0]], self.videos[pair[1]]
        data, length = self.data, 60 + 7 * video
        count = data.frames if data.sampler == "fixed" else length // 10
        sampled = torch.linspace(data.context, length - 1, count).long()
        times = (sampled[:, None] + torch.arange(1 - data.context, 1)).flatten() / length
        frames = torch.stack([draw_frame(action, video, t, data.size) for t in times.tolist()])
        if self.augments and data.flip and random.random() < 0.5:
            frames = frames.flip(-1)
        if data.normalize:
            frames = (frames - MEAN[:, None, None]) / STD[:, None, None]
        name = f"{action}/{video:04d}.mp4"
        return {"frames": frames, "frame_idxs": sampled, "video_len": length, "video_name": name}


class PairBatches(Sampler):
    def __init__(self, dataset, batch_size, shuffle):
        self.pairs = [(c, v) for v in range(len(dataset.videos)) for c in range(len(ACTIONS))]
        self.batch_size, self.shuffle = batch_size, shuffle

    def __len__(self):
        return -(-len(self.pairs) // self.batch_size)

    def __iter__(self):
        pairs = random.sample(self.pairs, len(self.pairs)) if self.shuffle else self.pairs
        for start in range(0, len(pairs), self.batch_size):
            yield pairs[start : start + self.batch_size]


def get_loaders(config, debug=False):
    def loader(videos, is_training):
        dataset = Videos(config.data, videos, is_training)
        batches = PairBatches(dataset, config.data.batch_size, is_training)
        return DataLoader(dataset, batch_sampler=batches, num_workers=config.data.workers)

    return {"train": loader(range(8), not debug), "valid": loader(range(8, 10), False)}
