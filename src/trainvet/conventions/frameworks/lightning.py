"""Scores from the state of Lightning's ModelCheckpoint callbacks.

Each callback keeps the score of the last file that it chose. In `last.ckpt`, or in a file that
another callback wrote, that can be the score of an earlier epoch.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from trainvet.conventions.file_names import base_name, read_name
from trainvet.conventions.metric_names import Mode
from trainvet.core.paths import key_text
from trainvet.core.tree import Fields, Node
from trainvet.stats.scalars import number


class Watched(NamedTuple):
    name: str
    mode: Mode | None
    score: float | None  # of this file
    best: float | None


def watched(
    callbacks: Node, file: str | None, epoch: float | None, step: float | None
) -> Iterator[Watched]:
    entries = callbacks.entries() if isinstance(callbacks, Fields) else ()
    states = [(key, state, _kept(state)) for key, state in entries if isinstance(state, Fields)]
    own = base_name(file)
    may_be_stale = own.startswith("last") or any(own in files for _, _, files in states)
    for key, state, files in states:
        name = state.get("monitor")
        if not isinstance(name, str) or name in ("step", "epoch", "global_step"):
            continue
        score = number(state.get("current_score"))
        if files.get(own) is not None:
            score = files[own]
        elif may_be_stale and files and own not in files:
            places = map(read_name, files)
            is_this_moment = any(
                p.epoch == epoch if p.step is None else p.step == step for p in places
            )
            score = score if is_this_moment else None
        stated = re.search(r"'mode': '(min|max)'", key_text(key))
        word = stated[1] if stated else state.get("mode")
        mode: Mode | None = "max" if word == "max" else "min" if word == "min" else None
        yield Watched(name, mode, score, number(state.get("best_model_score")))


def _kept(state: Fields) -> dict[str, float | None]:
    """The files that a callback keeps, with their scores."""
    top = state.get("best_k_models")
    files = {base_name(k): number(v) for k, v in top.entries()} if isinstance(top, Fields) else {}
    if best := base_name(state.get("best_model_path")):
        files.setdefault(best, None)
    return files
