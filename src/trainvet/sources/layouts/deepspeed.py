"""A DeepSpeed tag folder, such as global_step500: model states, and an optimizer file per rank."""

import re
from collections.abc import Iterator
from functools import partial

from trainvet.core.text import count, natural_key
from trainvet.core.tree import Document, Fields, Items, Path
from trainvet.core.urls import without_secrets
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.parts import add_part, lost_file
from trainvet.sources.registry import open_file

_PART = r"(\w*mp_rank_[0-9]+|layer_[0-9]+[\w-]*)[_-](model|optim)_states\.pt"
_MODEL_STATES = r"(\w*zero_pp_rank_[0-9]+_)?mp_rank_[0-9]+_model_states\.pt"
_ZERO_PARTITION = r"\w*zero_pp_rank_[0-9]+_mp_rank_[0-9]+_optim_states\.pt"
_ZERO3_STATES = r"\w*zero_pp_rank_[0-9]+_mp_rank_[0-9]+_model_states\.pt"
_ZERO3_WEIGHTS = "fp32_flat_groups"
_MASTER_WEIGHTS = "single_partition_of_fp32_groups"


def _read(folder: Folder) -> Document:
    """The first model states are the root, so that the step and the caller's own keys are found."""
    root = Fields("folder")
    document = Document(root, "DeepSpeed checkpoint", without_secrets(folder.path), size=0)
    first = min(folder.matching(_MODEL_STATES), key=natural_key, default=None)
    modules: list[Path] = []
    partitions: list[Path] = []
    for name in sorted(folder.matching(_PART), key=lambda name: (name != first, natural_key(name))):
        part = add_part(document, name, partial(open_file, folder.path_of(name)))
        if part is None or not isinstance(part.root, Fields):
            continue
        key = name.removesuffix(".pt")
        for entry in part.root.entries() if name == first else [(key, part.root)]:
            root.add(*entry)
        if "_optim_" in name:
            partitions += _flat_weights(key, part.root, _ZERO3_WEIGHTS)
            document.copy_paths += _flat_weights(key, part.root, _MASTER_WEIGHTS)
        elif re.fullmatch(_MODEL_STATES, name):
            modules.append(("module",) if name == first else (key, "module"))
        else:  # one layer of a pipeline
            modules.append((key,))
    # Under ZeRO-3, `module` has only empty placeholders.
    document.model_paths = partitions if folder.matching(_ZERO3_STATES) else modules
    document.unreadable += map(lost_file, _lost_files(folder, root))
    return document


def _flat_weights(key: str, saved: Fields, name: str) -> list[Path]:
    """Make a rank's list of flattened weights a mapping, which is what weights are elsewhere."""
    optimizer = saved.get("optimizer_state_dict")
    if not (isinstance(optimizer, Fields) and isinstance(groups := optimizer.get(name), Items)):
        return []
    mapping = Fields(groups.type_name)
    for number, node in groups.entries():
        mapping.add(str(number), node)
    optimizer.nodes[optimizer.names.index(name)] = mapping
    return [(key, "optimizer_state_dict", name)]


def _lost_files(folder: Folder, root: Fields) -> Iterator[str]:
    if not folder.matching(_MODEL_STATES):
        yield "mp_rank_00_model_states.pt"
    if type(ranks := root.get("dp_world_size")) is not int:
        return
    found = {"optim": len(folder.matching(_ZERO_PARTITION))}
    if zero3_states := folder.matching(_ZERO3_STATES):
        found["model"] = len(zero3_states)
    elif not found["optim"]:  # the optimizer was left out, or deleted on purpose
        return
    for kind, files in found.items():
        if files < ranks:
            yield f"the *_{kind}_states.pt of {ranks - files:,} of {count(ranks, 'rank')}"


LAYOUT = Layout(
    matches=lambda folder: bool(folder.matching(_PART)),
    read=_read,
    entries=lambda folder: folder.matching(_PART),
    marks=_PART,
)
