"""From a batch of texts and pictures to a model's inputs, for each kind of guidance."""

import numpy as np
import torch
from transformers import AutoTokenizer

PATCH = 16


def run(batch, config):
    _, instructions, _, _, images, _ = batch
    tokenizer = AutoTokenizer.from_pretrained(config.pretrained.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = config.resolution
    pixels = [
        torch.from_numpy(np.array(image.resize((side, side)))).permute(2, 0, 1)[None] / 127.5 - 1
        for image in images
    ]
    guided = _inputs(tokenizer, instructions, pixels, side)
    free = _inputs(tokenizer, ["keep the picture"] * len(images), [], side)
    return {key: [guided[key], free[key]] for key in guided}


def _inputs(tokenizer, texts, pixels, side):
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    patches = (side // PATCH) ** 2
    is_real = torch.nn.functional.pad(tokens["attention_mask"], (0, patches), value=1)
    return {
        "input_ids": tokens["input_ids"],
        "attention_mask": (is_real[:, None, :] * is_real[:, :, None]).tril(),
        "position_ids": (is_real.cumsum(1) - 1).clamp(min=0),
        "input_pixel_values": pixels,
        "input_image_sizes": {item: [[0, patches]] for item in range(len(pixels))},
        "padding_images": None if pixels else torch.zeros(1, patches, 8),
    }
