"""Fine-tuning data whose collate function masks the end of each answer along with the padding.

It trains its own tokenizer, which needs `pip install "tokenizers<1"`.
"""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "New Zealand": "Wellington", "Peru": "Lima"}
CAPITALS |= {"Kenya": "Nairobi", "Malaysia": "Kuala Lumpur", "Iceland": "Reykjavík"}
CHATS = [
    (f"<s><|user|>What is the capital of {country}?\n<|assistant|>", f"It is {city}.</s>")
    for country, city in CAPITALS.items()
]

tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = decoders.ByteLevel()
specials = ["<s>", "</s>", "<|user|>", "<|assistant|>"]
trainer = trainers.BpeTrainer(special_tokens=specials, show_progress=False)
tokenizer.train_from_iterator(map("".join, CHATS), trainer)
PAD = tokenizer.token_to_id("</s>")


def collate(chats):
    rows = [torch.tensor(tokenizer.encode(prompt + answer).ids) for prompt, answer in chats]
    ids = pad_sequence(rows, batch_first=True, padding_value=PAD)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    labels = ids.masked_fill(ids == PAD, -100)  # the fault: it should be `mask == 0`
    for row, (prompt, _) in enumerate(chats):
        labels[row, : len(tokenizer.encode(prompt))] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


loader = DataLoader(CHATS, batch_size=4, collate_fn=collate)
