"""Folders that are one thing: a Hugging Face model, or a Trainer or distributed checkpoint."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from functools import partial

from trainvet.core.errors import FolderError, TruncatedFileError, errors_in
from trainvet.core.text import listing
from trainvet.core.tree import Document, Fields
from trainvet.core.urls import without_secrets
from trainvet.sources.io.locations import contents, open_place
from trainvet.sources.parts import add_part, json_document
from trainvet.sources.registry import TRAINER_STATE, open_file
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import tensorflow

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
    return [name for name in contents(folder) if not name.startswith(".")]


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


def is_distributed(names: list[str]) -> bool:
    return any(name.endswith(".distcp") for name in names)


def _open_distributed(folder: str, names: list[str]) -> Document | None:
    indexes = [name for name in names if re.fullmatch(r"__[0-9]+\.metadata", name)]
    if contents(folder).get(".metadata") is False:
        indexes = [".metadata"]
    if indexes:
        from trainvet.sources.layouts.distributed_reader import read_folder

        return read_folder(folder, indexes)
    if is_distributed(names):
        raise TruncatedFileError(
            "this distributed checkpoint has no .metadata, which alone names its tensors",
            "It is written last, and copying with * leaves it out. Copy it, or use an earlier "
            "checkpoint.",
            folder,
        )
    return None


def _open_model(folder: str, names: list[str]) -> Document | None:
    candidates = weights_in(names)
    if is_from_trainer(folder, names):
        return _open_trainer(folder, names, candidates)
    if len(candidates) == 1 and not is_distributed(names):
        return open_file(os.path.join(folder, candidates[0]))
    return _open_distributed(folder, names)


def open_folder(folder: str) -> Document:
    names = names_in(folder)
    if document := _open_model(folder, names):
        opened = {os.path.basename(getattr(file, "path", "")) for file in document.files}
        if others := [
            name for name in names if name.endswith(_TENSOR_SUFFIXES) and name not in opened
        ]:
            document.unread.append(f"the folder also holds {listing(others)}")
        return document
    if "saved_model.pb" in names:
        with errors_in(folder):
            raise tensorflow("SavedModel")
    files = listing(weights_in(names) or names)
    hint = f"Name one of its files: {files}. For a run try `compare`, and for batches `scan`."
    message = "it is a folder, and not that of one model"
    raise FolderError(message, hint if names else "It is empty.", folder)


def _open_trainer(folder: str, names: list[str], weights: list[str]) -> Document:
    root = Fields("folder")
    document = Document(root, "Hugging Face Trainer folder", without_secrets(folder), size=0)
    parts = {"model": weights[0]} if len(weights) == 1 else {}
    parts |= {match[1]: name for name in names if (match := _TRAINER_PART.fullmatch(name))}
    parts["trainer_state"] = TRAINER_STATE
    for key, name in parts.items():
        opener = _open_json if name == TRAINER_STATE else open_file
        if part := add_part(document, name, partial(opener, os.path.join(folder, name))):
            root.add(key, part.root)
    return document


def _open_json(path: str) -> Document:
    with errors_in(path):
        file = open_place(path)
        return replace(json_document(file, Scope()), size=file.size, files=[file])
