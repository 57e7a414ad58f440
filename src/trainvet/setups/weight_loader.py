"""The code that will load a file's weights. A framework's module subclasses torch's own."""

import json
import os
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.core.tree import Path
from trainvet.setups.load_hooks import after_load_hooks
from trainvet.setups.weight_match import LiveEntry, WeightMatch, live_entries
from trainvet.setups.wrappers import layer_named, unwrap


class WeightLoader:
    """`model.load_state_dict`, with the hooks of the model's layers."""

    name = "load_state_dict"
    suggests_renames = True
    follows_moved_layers = True  # whether layers may be paired by their shapes
    is_for_adapter = False
    accepts_tied = False  # whether a tied weight may be saved under only one of its names
    assumptions: tuple[str, ...] = ()
    # What it does about each kind of key, where that is not what torch does.
    missing_hint: str | None = None
    unexpected_hint: str | None = None
    shape_hint: str | None = None
    new_head_hint: str | None = None

    def __init__(self, model: nn.Module, *, unwraps: bool = False) -> None:
        self.model = unwrap(model) if unwraps else model
        self.unwraps = unwraps

    def entries(self, unwrapped: dict[str, LiveEntry]) -> dict[str, LiveEntry]:
        """Return what it fills, by the names that it looks for, given the model's own entries."""
        has_wrappers = any(name != entry.key for name, entry in unwrapped.items())
        return live_entries(self.model, self.unwraps) if has_wrappers else unwrapped

    def load(self, match: WeightMatch) -> WeightMatch:
        """Return the match as it is once the loader has converted the file's keys."""
        if match.plain_values:
            match = replace(match, saved={**match.saved, **match.plain_values})
        return after_load_hooks(self.model, match)

    def intended(self, loaded: WeightMatch) -> set[str]:
        """Return the missing, unexpected and resized keys that are the point of loading so."""
        return set()

    def layer_of(self, entry: LiveEntry) -> nn.Module | None:
        return layer_named(self.model, entry.key.rpartition(".")[0])

    def call(self, checkpoint: Checkpoint, weights: Path) -> str | None:
        """Return the code that loads a file of torch.save, if the plainest call would fail."""
        document, found = checkpoint.document, checkpoint.structure.weights
        is_torchs = document.file and document.pickle and document.format.startswith("torch")
        if type(self) is not WeightLoader or not is_torchs or checkpoint.is_folder:
            return None
        is_module = any(w.path == weights and w.node.kind == "object" for w in found)
        devices = {tensor.device for tensor in checkpoint.bare_tensors}
        moves = "" if all(map(_is_available, devices)) else ', map_location="cpu"'
        if not (weights or moves) or is_module or not found:
            return None
        keys = "".join(f"[{json.dumps(k) if isinstance(k, str) else repr(k)}]" for k in weights)
        return f"model.load_state_dict(torch.load(path{moves}){keys})"

    def optimizer_path(self, weights: Path) -> Path | None:
        """Return where it takes the optimizer's state from, if that is fixed."""
        return None


def _is_available(device: str) -> bool:
    kind, _, index = device.partition(":")
    if kind in ("cpu", "meta"):
        return True
    backend = getattr(torch, kind, None) if kind in ("cuda", "mps", "xpu") else None
    number = int(index) if index.isdecimal() else 0
    return number < getattr(backend, "device_count", lambda: 0)()


def folder_of(checkpoint: Checkpoint, weights: Path) -> str:
    """Return the folder that holds these weights, or "" for a live state dict."""
    file = checkpoint.document.file
    if file is None:
        return ""
    inner = os.path.join(file, *map(str, weights[:1]))
    return next(filter(os.path.isdir, (inner, file)), os.path.dirname(file) or ".")


def config_beside(checkpoint: Checkpoint, weights: Path, name: str) -> dict[str, Any] | None:
    """Return a local JSON file beside the weights, or None if there is no valid one."""
    if not (folder := folder_of(checkpoint, weights)):
        return None
    try:
        with open(os.path.join(folder, name), "rb") as file:
            config = json.load(file)
    except (OSError, ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None
