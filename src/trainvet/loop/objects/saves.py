"""The checkpoints that the script saves."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.core.errors import DamagedFileError, EmptyFileError, TrainvetError
from trainvet.core.file_names import name_pattern
from trainvet.core.tree import Group
from trainvet.launch.job import Link
from trainvet.loop.events import Backward, Update
from trainvet.loop.objects.saved_parts import parts_in
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.setups.groups import shape_of
from trainvet.sources import checkpoint_around, open_source

_MAX_SERIES = 24
_CHECKPOINT_NAME = re.compile(r"(?i)model|weights|checkpoint|ckpt|best|last")


class Saved(NamedTuple):
    path: str  # of a file, or of a folder that is one checkpoint
    checkpoint: Checkpoint | TrainvetError


class Saves(Observer):
    def __init__(self, recorder: Recorder, link: Link) -> None:
        self.recorder, self._link = recorder, link
        self._before_training: set[tuple[str, int]] | None = None
        self._first_layouts: dict[nn.Module | Optimizer, object] = {}
        self._last_look: tuple[list[tuple[str, int]], list[str]] = [], []

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        if self._before_training is None:
            self._before_training = set(self._written())

    def before_update(self, update: Update) -> None:
        if update.optimizer is not None and update.optimizer not in self._first_layouts:
            for part in (update.optimizer, *self.recorder.parts.models):
                self._first_layouts.setdefault(part, _layout(part))

    @property
    def were_parts_rebuilt(self) -> bool:
        """Whether a checkpoint may be from before a new head, pruning or a new parameter group."""
        return any(_layout(part) != first for part, first in self._first_layouts.items())

    def _written(self) -> list[tuple[str, int]]:
        return [(path, os.stat(path).st_mtime_ns) for path in self._link.written()]

    def _since_training(self) -> list[tuple[str, int]]:
        before = self._before_training
        return [] if before is None else [entry for entry in self._written() if entry not in before]

    @property
    def files(self) -> list[str]:
        """All that were written since training began, the newest last."""
        return [path for path, _ in self._since_training()]

    @property
    def checkpoints(self) -> list[str]:
        """The paths of `newest`. Files are opened again only once one has changed."""
        if (written := self._since_training()) != self._last_look[0]:
            self._last_look = written, [saved.path for saved in self.newest()]
        return self._last_look[1]

    def newest(self) -> list[Saved]:
        """Open the newest checkpoint of each series, such as epoch_#.pt. The newest comes last."""
        series: dict[str, str] = {}
        for file in reversed(self.files):
            if len(series) < _MAX_SERIES and (path := checkpoint_around(file)):
                series.setdefault(name_pattern(path), path)
        return [saved for path in reversed(series.values()) for saved in self._opened(path)]

    def _opened(self, path: str) -> Iterator[Saved]:
        try:
            checkpoint = Checkpoint(open_source(path, is_run=True))
        except TrainvetError as error:
            is_damaged = isinstance(error, DamagedFileError | EmptyFileError)
            if os.path.isdir(path) or (is_damaged and _is_named_like_one(path)):
                yield Saved(path, error)
        else:
            if self._holds_state(checkpoint):
                yield Saved(path, checkpoint)

    def _holds_state(self, checkpoint: Checkpoint) -> bool:
        """Whether it is more than a cache or a dump of predictions."""
        structure, document = checkpoint.structure, checkpoint.document
        if structure.weights or {"optimizer", "scheduler", "scaler"} & {*parts_in(checkpoint)}:
            return True
        is_damaged = document.missing or document.unreadable
        if checkpoint.is_folder or (is_damaged and _is_named_like_one(document.file or "")):
            return True
        if not checkpoint.tensors:  # it may be meant as one, and hold an empty state dict
            has_gap = any(isinstance(v.node, Group) and not len(v.node) for v in checkpoint.visits)
            return has_gap and bool(_CHECKPOINT_NAME.search(os.path.basename(document.file or "")))
        models = self.recorder.parts.models
        names = {name for model in models for name, _ in model.named_parameters()}
        return any(t.is_parameter or names.intersection(at[-1:]) for at, t in checkpoint.tensors)


def _layout(part: nn.Module | Optimizer) -> object:
    if isinstance(part, nn.Module):
        return {name: shape_of(parameter) for name, parameter in part.named_parameters()}
    return [len(group["params"]) for group in part.param_groups]


def _is_named_like_one(path: str) -> bool:
    """Whether it has a checkpoint's suffix. Another unreadable file may be sound, as a shelf is."""
    return path.endswith((".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", "model.bin"))
