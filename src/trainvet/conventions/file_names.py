"""Epoch, step and metrics from a checkpoint's name."""

import os
import re
from typing import NamedTuple

from trainvet.conventions.metric_names import is_metric_name
from trainvet.core.file_names import NUMBERED_SAVE
from trainvet.core.urls import file_name, is_url, parent

# Not compiled here: `show` imports this module, and never reads a name.
_WORDS = (r"epochs?|ep", r"(?:global)?steps?|iter(?:ation)?s?")  # for epoch, and for step
_COUNT = r"([0-9]{1,15})(k(?![a-z]))?"
_WORD_FIRST = [rf"(?<![a-z])(?:{w})[=_-]?{_COUNT}(?!\.?[0-9])" for w in _WORDS]
_NUMBER_FIRST = [rf"(?<![a-z0-9.]){_COUNT}[_-]?(?:{w})(?![a-z])" for w in _WORDS]
# A `-` is a minus sign only after `=`. In `loss-0.25` it is a separator.
_METRIC = r"""(?x)
    (?P<name>[A-Za-z][A-Za-z0-9_@]*?)
    (=(?P<stated>-?([0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?|nan|inf))
    | [_-]?(?P<beside>[0-9]+\.[0-9]+(e[-+]?[0-9]+)?))"""
_BEFORE_A_METRIC = (
    r"^(.*_)?((epoch|step|iter|ep)_?)?[0-9]+_|^((model|checkpoint|ckpt|weights|best)_)+"
)
_STEP_FOLDER_ABOVE = r"[/\\]global_step_?([0-9]{1,15})[/\\][^/\\]+[/\\][^/\\]+\Z"


class NameFacts(NamedTuple):
    epoch: int | None
    step: int | None
    metrics: dict[str, float]


def read_name(path: str) -> NameFacts:
    path = path if is_url(path) else os.path.abspath(path)
    name = file_name(path)
    is_folder = os.path.isdir(path) or (is_url(path) and re.fullmatch(NUMBERED_SAVE, name))
    folder = name if is_folder else file_name(parent(path))
    epoch, step = _epoch_and_step(name)
    if re.fullmatch(NUMBERED_SAVE, folder) and epoch is None and step is None:
        # A Trainer numbers its folders by step. A file of that name, as timm's, counts epochs.
        epoch, step = _epoch_and_step(folder.replace("checkpoint", "step").replace("ckpt", "step"))
    if epoch is None and step is None:  # verl keeps each model in a subfolder of the step's
        step = next((int(n) for n in re.findall(_STEP_FOLDER_ABOVE, path)), None)
    metrics = {}
    for match in re.finditer(_METRIC, name):
        metric = re.sub(_BEFORE_A_METRIC, "", match["name"])
        if is_metric_name(metric):
            metrics[metric] = float(match["stated"] or match["beside"])
    return NameFacts(epoch, step, metrics)


def _epoch_and_step(name: str) -> tuple[int | None, int | None]:
    """Parse both `epoch_2` and `2_epochs`, and keep the reading that finds more numbers."""
    readings = []
    for patterns in (_WORD_FIRST, _NUMBER_FIRST):
        matches = (re.search(pattern, name.lower()) for pattern in patterns)
        epoch, step = (m and int(m[1]) * (1000 if m[2] else 1) for m in matches)
        readings.append((epoch, step))
    return min(readings, key=lambda reading: reading.count(None))


def base_name(path: object) -> str:
    """Return the file name in a saved path, which may be from Windows or not a string at all."""
    return re.split(r"[/\\]", path)[-1] if isinstance(path, str) else ""
