"""Finding the checkpoints in a run's folder, among its logs, configs and predictions."""

import os
import re
from collections.abc import Iterator

from trainvet.core.errors import NetworkError, NoCheckpointsError, TrainvetError
from trainvet.sources.io.locations import is_folder, is_pattern, matches, open_location
from trainvet.sources.layouts.folders import LAYOUTS, layout_of
from trainvet.sources.layouts.hf_trainer import TRAINING_ARGS
from trainvet.sources.layouts.layout import Folder
from trainvet.sources.registry import FORMATS

_MAX_DEPTH = 4  # as in outputs/lightning_logs/version_0/checkpoints
_SKIPPED_FOLDERS = ("wandb", "__pycache__", "site-packages", "node_modules")
_SKIPPED_SUFFIXES = (".tmp", ".part", *FORMATS.suffixes("index"))


def find(path: str) -> list[str]:
    if is_pattern(path):
        found: list[str] = []
        for match in matches(path):
            found += _search(match, with_fallbacks=False) if is_folder(match) else [match]
        return _without_links(found)
    if not is_folder(path):
        return [path]
    for with_fallbacks in (False, True):
        if found := list(_search(path, with_fallbacks=with_fallbacks)):
            return _without_links(found)
    hint = "Name the folder that the checkpoints are in, or the files themselves."
    raise NoCheckpointsError("there is no checkpoint in this folder", hint, path)


def _search(path: str, *, with_fallbacks: bool, depth: int = 0) -> Iterator[str]:
    try:
        folder = Folder(path)
    except TrainvetError as error:
        if error.is_fatal:
            raise
        yield path  # opening it will give the reason
        return
    subfolders = [name for name in folder.names if folder.is_subfolder[name]]
    steps = [n for n in subfolders if any(re.fullmatch(row.step_folders, n) for row in LAYOUTS)]
    if steps:  # beside them, a Trainer leaves only a copy of the final weights
        yield from map(folder.path_of, steps)
    elif (layout := layout_of(folder)) and layout.is_checkpoint(folder):
        yield path
    else:
        for name in folder.names:
            inner = folder.path_of(name)
            if not folder.is_subfolder[name]:
                if is_checkpoint_file(inner, with_fallbacks=with_fallbacks):
                    yield inner
            elif depth < _MAX_DEPTH and name not in _SKIPPED_FOLDERS:
                yield from _search(inner, with_fallbacks=with_fallbacks, depth=depth + 1)


def is_checkpoint_file(path: str, *, with_fallbacks: bool) -> bool:
    name = os.path.basename(path)
    roles = ("checkpoint", "fallback") if with_fallbacks else ("checkpoint",)
    if FORMATS.is_named_like(name, "checkpoint"):
        return True  # whatever is in it, so that a broken one is reported and not skipped
    if name == TRAINING_ARGS or name.endswith(_SKIPPED_SUFFIXES):
        return False
    if name.endswith(".npz") and not with_fallbacks:  # predictions can be too many to open
        return False
    try:
        row = FORMATS.identify(open_location(path))
    except NetworkError:
        raise
    except TrainvetError:
        return False
    if row and name.endswith(".zip"):  # most are source code or data
        return ".zip" in row.shared_suffixes
    return row is not None and row.role in roles


def _without_links(paths: list[str]) -> list[str]:
    """Drop links to files that are listed anyway, as `latest.pth` often is."""
    by_target: dict[str, str] = {}
    for path in sorted(paths, key=os.path.islink):
        by_target.setdefault(os.path.realpath(path), path)
    return list(by_target.values())
