"""Finding the checkpoints in a run's folder, among its logs, configs and predictions."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from trainvet.core.errors import NetworkError, NoCheckpointsError, TrainvetError
from trainvet.core.urls import is_web
from trainvet.sources.io.locations import contents, is_folder, is_pattern, matches, open_place
from trainvet.sources.layouts.folders import (
    TRAINER_FOLDER,
    is_distributed,
    is_from_trainer,
    weights_in,
)
from trainvet.sources.registry import head_of, sniff

_MOST_DEPTH = 4  # as in outputs/lightning_logs/version_0/checkpoints
_NOT_ENTERED = ("wandb", "__pycache__", "site-packages", "node_modules")
# A file so named counts whatever is in it, so that a broken one is reported and not passed over.
_CHECKPOINT_NAME = re.compile(
    r".*\.(pt|pth|ckpt|safetensors|pth\.tar|pt\.tar)(\.gz|\.xz|\.bz2)?", re.DOTALL | re.IGNORECASE
)
_OTHER_NAME = re.compile(r"training_args\.bin|.*\.(tmp|part|npz|json)", re.DOTALL)
_TORCH_RECORD = re.compile(rb"/(data\.pkl|byteorder|version)")
_AGENT_START = re.compile(rb"PK.{24}\x04\0\0\0data", re.DOTALL)  # from stable-baselines3


def find(path: str) -> list[str]:
    if not is_pattern(path) and is_folder(path):
        found = _without_links(list(_search(path, 0, False)) or list(_search(path, 0, True)))
        if not found:
            hint = "Name the folder that the checkpoints are in, or the files themselves."
            raise NoCheckpointsError("there is no checkpoint in this folder", hint, path)
        return found
    if not is_pattern(path):
        return [path]
    return _without_links([name for match in matches(path) for name in _within(match)])


def _within(match: str) -> list[str]:
    return list(_search(match, 0, False)) if is_folder(match) else [match]


def _search(folder: str, depth: int, takes_pickles: bool) -> Iterator[str]:
    try:
        are_folders = contents(folder)
    except TrainvetError as error:
        if error.is_fatal:
            raise
        yield folder  # opening it will give the reason
        return
    names = [name for name in are_folders if not name.startswith(".")]
    paths = [os.path.join(folder, n) + "/" * (are_folders[n] and is_web(folder)) for n in names]
    steps = [
        p
        for n, p in zip(names, paths, strict=True)
        if TRAINER_FOLDER.fullmatch(n) and are_folders[n]
    ]
    weights = weights_in(names)
    is_model = len(weights) == 1 and (weights[0].endswith(".index.json") or "config.json" in names)
    has_own_files = any(
        _CHECKPOINT_NAME.fullmatch(n) and not n.endswith(".safetensors") for n in names
    )
    if steps:  # beside them, a Trainer leaves only a copy of the final weights
        yield from steps
    elif (
        is_from_trainer(folder, names) or is_distributed(names) or (is_model and not has_own_files)
    ):
        yield folder
    else:
        for name, path in zip(names, paths, strict=True):
            if not are_folders[name]:
                if is_checkpoint(name, path, takes_pickles):
                    yield path
            elif depth < _MOST_DEPTH and name not in _NOT_ENTERED:
                yield from _search(path, depth + 1, takes_pickles)


def is_checkpoint(name: str, path: str, takes_pickles: bool) -> bool:
    if _CHECKPOINT_NAME.fullmatch(name):
        return True
    if _OTHER_NAME.fullmatch(name) and not (takes_pickles and name.endswith(".npz")):
        return False
    try:
        head = head_of(open_place(path))
    except TrainvetError as error:
        if isinstance(error, NetworkError):
            raise
        return False
    kind = sniff(head)
    if name.endswith(".zip"):  # most are source code or data
        return bool(_AGENT_START.match(head))
    if takes_pickles:
        return kind in ("zip_files", "hdf5") or (
            kind == "plain_pickle" and head.startswith(b"\x80")
        )
    return kind in ("torch_legacy", "safetensors") or (
        kind == "zip_files" and bool(_TORCH_RECORD.search(head))
    )


def _without_links(paths: list[str]) -> list[str]:
    """`latest.pth` is often a link to a file that is listed anyway."""
    by_target: dict[str, str] = {}
    for path in sorted(paths, key=os.path.islink):
        by_target.setdefault(os.path.realpath(path), path)
    return list(by_target.values())
