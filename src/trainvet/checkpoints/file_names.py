"""Epoch, step and metrics from a checkpoint's name."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from trainvet.meaning.conventions import is_metric_name

_COUNT = r"([0-9]{1,15})"
_EPOCH = (rf"(?<![a-z])(?:epochs?|ep)[=_-]?{_COUNT}", rf"(?<![0-9.]){_COUNT}[_-]?epochs?(?![a-z])")
_STEP = (
    rf"(?<![a-z])(?:(?:global)?steps?|iter(?:ation)?s?)[=_-]?{_COUNT}(k(?![a-z]))?",
    rf"(?<![0-9.]){_COUNT}(k)?[_-]?(?:steps?|iter(?:ation)?s?)(?![a-z])",
)
# A minus sign is one only after `=`: in `loss-0.25` it separates.
_METRIC = re.compile(
    r"""(?P<name>[A-Za-z][A-Za-z0-9_@]*?)
    (=(?P<stated>-?([0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?|nan|inf))
    | [_-]?(?P<beside>[0-9]+\.[0-9]+(e[-+]?[0-9]+)?))""",
    re.VERBOSE,
)
_BEFORE_A_METRIC = re.compile(
    r"^(.*_)?((epoch|step|iter|ep)_?)?[0-9]+_|^((model|checkpoint|ckpt|weights|best)_)+"
)
_NUMBERED_FOLDER = re.compile(r"(checkpoint|ckpt|epoch|(global_)?step|iter)[=_-]?[0-9]+")


class NameFacts(NamedTuple):
    epoch: int | None
    step: int | None
    metrics: dict[str, float]


def read_name(path: str) -> NameFacts:
    parent, name = os.path.split(os.path.abspath(path))
    folder = name if os.path.isdir(path) else os.path.basename(parent)
    epoch, step = _position(name)
    if _NUMBERED_FOLDER.fullmatch(folder) and epoch is None and step is None:
        # A Trainer numbers its folders by step. A file of that name, as timm's, counts epochs.
        epoch, step = _position(folder.replace("checkpoint", "step").replace("ckpt", "step"))
    metrics = {}
    for match in _METRIC.finditer(name):
        metric = _BEFORE_A_METRIC.sub("", match["name"])
        if is_metric_name(metric):
            metrics[metric] = float(match["stated"] or match["beside"])
    return NameFacts(epoch, step, metrics)


def _position(name: str) -> tuple[int | None, int | None]:
    # `3000_steps_2_epochs` has the numbers first, and `step_3000_epoch_2` last.
    first = re.search(r"([0-9]k?[_-]?)?(epoch|step|iter)", name.lower())
    has_numbers_first = bool(
        first
        and first[1]
        and not re.search(r"(epoch|step|iter)[a-z]*[=_-]?[0-9]+k?(\.|$)", name.lower())
    )
    epoch, step = (
        next(
            filter(
                None,
                (re.search(p, name.lower()) for p in patterns[:: -1 if has_numbers_first else 1]),
            ),
            None,
        )
        for patterns in (_EPOCH, _STEP)
    )
    return (
        int(epoch[1]) if epoch else None,
        int(step[1]) * (1000 if step[2] else 1) if step else None,
    )
