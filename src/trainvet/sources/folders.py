"""Folders that are one thing: a Hugging Face model, or a checkpoint of its Trainer."""

from __future__ import annotations

import os
import re
from functools import partial

from trainvet.core.errors import TrainvetError, about
from trainvet.core.tree import Document, Fields
from trainvet.core.words import listing
from trainvet.sources.files import LocalFile, explain
from trainvet.sources.formats import TRAINER_STATE, open_file
from trainvet.sources.parts import add_part, read_json

# Where a folder has several, the libraries that write them load the first.
_USUAL_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_TRAINER_PART = re.compile(
    r"(optimizer|scheduler|scaler|training_args|rng_state(?:_[0-9]+)?)\.(?:pt|pth|bin)"
)
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
TRAINER_FOLDER = re.compile(r"checkpoint-[0-9]+")


def names_in(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise explain(error, folder) from None


def is_from_trainer(folder: str, names: list[str]) -> bool:
    """The state is written last, so a save that was killed has only the name and some parts."""
    is_named = TRAINER_FOLDER.fullmatch(os.path.basename(os.path.abspath(folder)))
    return TRAINER_STATE in names or bool(is_named and "training_args.bin" in names)


def weights_in(names: list[str]) -> list[str]:
    return (
        [name for name in _USUAL_WEIGHTS if name in names][:1]
        or [name for name in names if name.endswith(".index.json")]
        or [name for name in names if name.endswith(".safetensors")]
    )


def open_folder(folder: str) -> Document:
    names = names_in(folder)
    candidates = weights_in(names)
    is_trainer = is_from_trainer(folder, names)
    if is_trainer or len(candidates) == 1:
        document = (
            _open_trainer(folder, names, candidates)
            if is_trainer
            else open_file(os.path.join(folder, candidates[0]))
        )
        opened = {
            os.path.basename(file.path) for file in document.files if isinstance(file, LocalFile)
        }
        if others := [
            name for name in names if name.endswith(_TENSOR_SUFFIXES) and name not in opened
        ]:
            document.unread.append(f"the folder also holds {listing(others)}")
        return document
    hint = (
        f"Name one of its files: {listing(candidates or names)}. For a run, try `trainvet compare`."
    )
    message = "it is a folder, and not that of one model"
    raise TrainvetError("folder", message, hint if names else "It is empty.", folder)


def _open_trainer(folder: str, names: list[str], weights: list[str]) -> Document:
    root = Fields("folder")
    document = Document(root, "Hugging Face Trainer folder", folder, size=0)
    parts = {"model": weights[0]} if len(weights) == 1 else {}
    parts |= {match[1]: name for name in names if (match := _TRAINER_PART.fullmatch(name))}
    parts["trainer_state"] = TRAINER_STATE
    for key, name in parts.items():
        opener = _open_json if name == TRAINER_STATE else open_file
        if part := add_part(document, name, partial(opener, os.path.join(folder, name))):
            root.add(key, part.root)
    return document


def _open_json(path: str) -> Document:
    from trainvet.sources.live import open_live

    with about(path):
        file = LocalFile(path)
        return Document(open_live(read_json(file)).root, "JSON", path, file.size, files=[file])
