"""What a script's files hold for a resume, besides the weights."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.core.tree import Fields, Group, Node

_MAX_JSON_BYTES = 1 << 20
# The keys of parts that are not recognised by what they hold.
_KEYS = {
    "optimizer": r"(\w*_)?optim(izer)?s?(_state\w*)?",
    "scheduler": r"(\w*_)?sched(uler)?s?(_state\w*)?",
    "epoch": r"(\w*_)?epoch(_?(num|idx|index))?",
    "step": r"(\w*_)?(step|iter|iteration|itr?|update)s?(_?(num|idx|count|done))?",
}


def parts_in(checkpoint: Checkpoint) -> list[str]:
    """Return "optimizer", "scheduler" and "scaler" once for each, and "epoch" and "step"."""
    nodes = (visit.node for visit in checkpoint.visits)
    found = {
        "optimizer": len(checkpoint.structure.optimizers),
        "scheduler": len(checkpoint.schedulers),
        "scaler": sum(isinstance(n, Fields) and "_growth_tracker" in n.names for n in nodes),
        "epoch": checkpoint.epoch.value is not None,
        "step": checkpoint.step.value is not None,
    }
    keys = (path[0] for path, node, _ in checkpoint.visits if len(path) == 1 and _is_filled(node))
    named = set() if checkpoint.is_scheduler else _parts_named(keys)
    return [part for part, number in found.items() for _ in range(number or part in named)]


def counters_in_json(file: str) -> set[str]:
    """Return which of "epoch" and "step" a small JSON file holds."""
    if file.endswith(".json") and os.path.getsize(file) <= _MAX_JSON_BYTES:
        with open(file, "rb") as stream, suppress(ValueError):
            if isinstance(state := json.load(stream), dict):
                return _parts_named(state) & {"epoch", "step"}
    return set()


def _is_filled(node: Node) -> bool:
    """Whether it holds anything. Lightning saves an empty list where there is no scheduler."""
    return len(node) > 0 if isinstance(node, Group) else node is not None


def _parts_named(keys: Iterable[object]) -> set[str]:
    names = [key.lower() for key in keys if isinstance(key, str)]
    return {part for part, key in _KEYS.items() if any(re.fullmatch(key, name) for name in names)}
