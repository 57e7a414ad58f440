"""A training script that holds its own dataset, as many do. The training itself is left out."""

import json
import os
import random

from PIL import Image
from torch.utils.data import DataLoader, Dataset


class EditDataset(Dataset):
    def __init__(self, root, split="train", dropout=0.1):
        self.root, self.dropout = root, dropout
        with open(os.path.join(root, f"{split}.jsonl")) as file:
            self.records = [json.loads(line) for line in file]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        path = os.path.join(self.root, record["image"])
        with Image.open(path) as file:
            image = file.convert("RGB")
        return {
            "prompt": "" if random.random() < self.dropout else record["prompt"],
            "instruction": record["instruction"],
            "metadata": record,
            "paths": [path],
            "image": image,
            "group": f"{record['prompt']}_{record['image']}",
        }

    @staticmethod
    def collate_fn(samples):
        return tuple([sample[key] for sample in samples] for key in samples[0])


if __name__ == "__main__":
    loader = DataLoader(EditDataset("data"), 2, shuffle=True, collate_fn=EditDataset.collate_fn)
    for prompts, *_ in loader:
        print(prompts)
