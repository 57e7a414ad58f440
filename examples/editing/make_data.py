"""Writes this example's pictures, records and tokenizer."""

import json
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

here = Path(__file__).parent
(here / "data").mkdir(exist_ok=True)
records = []
for number, (colour, shape) in enumerate(product(("red", "green", "blue"), ("disc", "square"))):
    image = Image.new("RGB", (48 + 8 * number, 48), "ivory")
    draw = ImageDraw.Draw(image)
    (draw.ellipse if shape == "disc" else draw.rectangle)((10, 10, 38, 38), colour)
    image.save(here / "data" / f"{number}.png", optimize=True)
    instruction = f"make the {shape} {'much ' * (number % 2)}larger"
    records.append(
        {"image": f"{number}.png", "prompt": f"a {colour} {shape}", "instruction": instruction}
    )
for split, part in (("train", records[:4]), ("test", records[4:])):
    (here / "data" / f"{split}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in part))

words = Tokenizer(models.WordLevel(unk_token="[UNK]"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
texts = ["keep the picture", *(record["instruction"] for record in records)]
words.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["[PAD]", "[UNK]"]))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")
tokenizer.save_pretrained(here / "tokenizer")
