"""A model folder of transformers, diffusers or PEFT: one weights file, or one set of shards."""

import re

from trainvet.core.errors import TrainvetError
from trainvet.core.tree import Document, Shadowed
from trainvet.core.urls import without_secrets
from trainvet.sources.io.locations import open_location
from trainvet.sources.layouts.distributed import has_shards
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.layouts.other_files import holds_no_tensors
from trainvet.sources.registry import FORMATS, open_file
from trainvet.sources.scope import Scope
from trainvet.sources.shards import (
    INDEX_NAME,
    MODEL_STEM,
    SHARD_NAME,
    numbered_shards,
    read_weight_map,
    read_without_index,
)

# If a folder has several of these, the libraries that write them load the first.
_USUAL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
)
CONFIGS = ("config.json", "adapter_config.json")
_VARIANT = rf"{MODEL_STEM}\.(fp16|bf16|fp32|ema|non_ema)\.(safetensors|bin)"


def usual_weights(folder: Folder) -> str | None:
    """Return the weights file, the index or else the first shard, if it is named as a model's."""
    names = (
        [name for name in _USUAL_WEIGHTS if name in folder.names]
        or [name for name in folder.matching(INDEX_NAME) if re.match(MODEL_STEM, name)]
        or [shards.present[0] for shards in numbered_shards(folder.names)]
        or folder.matching(_VARIANT)
    )
    return names[0] if names else None


def weight_files(folder: Folder) -> list[str]:
    """Return the names of the files that could be the model's weights."""
    if usual := usual_weights(folder):
        return [usual]
    return folder.matching(INDEX_NAME) or folder.matching(r".*\.safetensors")


def read_weights(folder: Folder, name: str) -> Document:
    """Read the model that this file of `weight_files` stands for."""
    for shards in numbered_shards(folder.names):
        if name in shards.present:
            document = read_without_index(folder.path, shards, Scope(FORMATS))
            document.file = without_secrets(folder.path)
            return document
    if (index := f"{name}.index.json") not in folder.names:
        return open_file(folder.path_of(name))
    if name in shards_of(folder, index):  # a model that fits into one file may have an index too
        return open_file(folder.path_of(index))
    document = open_file(folder.path_of(name))
    document.shadowed.append(Shadowed(index, name))
    return document


def shards_of(folder: Folder, index: str) -> list[str]:
    try:
        return list(read_weight_map(open_location(folder.path_of(index)), Scope(FORMATS)))
    except TrainvetError as error:
        if error.is_fatal:
            raise
        return []


def weight_entries(folder: Folder) -> list[str]:
    """Return the weights file, or the index and its shards."""
    names = weight_files(folder)[:1]
    numbered = [name for shards in numbered_shards(folder.names) for name in shards.present]
    # Reading a large index takes time, and only matters if some file may or may not be its shard.
    is_in_doubt = not all(map(holds_no_tensors, {*folder.names} - {*numbered}))
    if names and re.fullmatch(INDEX_NAME, names[0]) and is_in_doubt:
        names += shards_of(folder, names[0])
    return names + numbered


def _read(folder: Folder) -> Document:
    document = read_weights(folder, weight_files(folder)[0])
    if usual_weights(folder):
        document.model_paths = [()]
    return document


def _is_checkpoint(folder: Folder) -> bool:
    """Return whether the folder is a model, and not a run whose files are its checkpoints."""
    if numbered_shards(folder.names):
        return True
    if re.fullmatch(INDEX_NAME, name := weight_files(folder)[0]):  # a dataset has indexes too
        return bool(usual_weights(folder) or shards_of(folder, name))
    others = [name for name in folder.names if not name.endswith(".safetensors")]
    if any(FORMATS.is_named_like(name, "checkpoint") for name in others):
        return False
    return any(name in others for name in CONFIGS)


LAYOUT = Layout(
    matches=lambda folder: len(weight_files(folder)) == 1 and not has_shards(folder),
    read=_read,
    is_checkpoint=_is_checkpoint,
    entries=weight_entries,
    marks=rf"{INDEX_NAME}|{SHARD_NAME}",
)
