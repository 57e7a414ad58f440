"""The script's loaders, with their names and splits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from trainvet.loaders.samplers import batch_sampler_of
from trainvet.loaders.splits import standard_name
from trainvet.loaders.wrappers import length
from trainvet.loop.events import Pass
from trainvet.loop.frames import stack
from trainvet.loop.recording.names import Names


@dataclass(frozen=True, eq=False)
class ScriptLoader:
    loader: Any
    name: str | None  # the script's
    split: str | None  # "train" if its batches are trained on; otherwise "val", "test" or None
    passes: tuple[Pass, ...]  # empty if the script has not come to it

    @property
    def dataset_len(self) -> int | None:
        return length(self.loader.dataset)

    @property
    def batch_size(self) -> int | None:
        size = getattr(batch_sampler_of(self.loader), "batch_size", None)
        return size if type(size) is int else None


def script_loaders(
    built: Iterable[tuple[Any, str]], passes: list[Pass], names: Names
) -> list[ScriptLoader]:
    """Return the loaders, those for training first. `built` has each with its maker's name."""
    found: dict[object, ScriptLoader] = {}
    used = {id(pass_.loader.dataset) for pass_ in passes}
    for loader, function in built:
        own = tuple(pass_ for pass_ in passes if pass_.loader is loader)
        variables = names.of(loader)
        # A framework makes a loader anew from the script's, which is then never used.
        if not own and (id(loader.dataset) in used or not variables):
            continue
        clues = [*variables, function, *names.of(loader.dataset)]
        telling = next(filter(_split_in, clues), None)
        split = _split_in(telling or "")
        # Validation may make backward passes too, for an attack or a saliency map.
        is_held_out = split in ("val", "test")
        if any(pass_.is_learnt_from if is_held_out else pass_.is_training for pass_ in own):
            split = "train"
        elif split is None and any(pass_.is_evaluation for pass_ in own):
            split = "test" if all(pass_.is_for_test for pass_ in own) else "val"
        elif split not in ("val", "test"):
            split = None
        name = next(filter(_split_in, variables), None) or next(iter(variables), telling)
        entry = ScriptLoader(loader, name, split, own)
        key = name, split, entry.dataset_len, entry.batch_size  # some are built for each epoch
        if earlier := found.get(key):
            entry = ScriptLoader(earlier.loader, name, split, earlier.passes + own)
        found[key] = entry
    return sorted(found.values(), key=lambda entry: entry.split != "train")


def maker_of_loader() -> str:
    """Return the name of a running function such as `val_dataloader`, or "" if there is none."""
    names = (frame.f_code.co_name for frame in stack())
    is_maker = re.compile(r"(?i)_?([a-z]+_){0,3}[a-z]*loaders?").fullmatch
    return next((name for name in names if is_maker(name) and _split_in(name)), "")


def _split_in(name: str) -> str | None:
    """Return "val" for a name such as valid_dl, valloader, loader_eval or loaders['val']."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    stems = (re.sub(r"(data)?(loaders?|sets?)$|data$|d[ls]$|gen$", "", w.lower()) for w in words)
    return next(filter(None, map(standard_name, reversed([*words, *stems]))), None)
