"""What a checkpoint's index and file name say about it. No weights are read."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from trainvet.checkpoints.metrics import read_metrics
from trainvet.checkpoints.optimizers import describe_optimizer, describe_scheduler, find_schedulers
from trainvet.checkpoints.plain_values import flatten, parse_config_node, unwrap
from trainvet.contents.index import FileIndex, unopened_files
from trainvet.conventions import checkpoint_keys
from trainvet.conventions.checkpoint_structure import Optimizer, Weights
from trainvet.conventions.file_names import NameFacts, base_name, read_name
from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.conventions.frameworks.framework import Fact, Metrics, find_paths
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import count
from trainvet.core.tree import Document, Fields, Group, Path
from trainvet.findings import Count, Coverage, Skipped
from trainvet.stats.small_values import number

# In the name of a folder's part: the step, or a rank.
_VARYING_NUMBER = r"(?:(?<=step)|(?<=rank)|(?<=state)_|(?<=states)_)[0-9]+"


class EpochOrStep(NamedTuple):
    value: float | None = None
    path: Path | None = None  # None where the value is from the file's name


class Checkpoint(FileIndex):
    """The epoch, step, metrics, settings and optimizers of one checkpoint."""

    def __init__(self, document: Document, *, keeps_secrets: bool = False) -> None:
        super().__init__(document, keeps_secrets=keeps_secrets)
        self.schedulers = find_schedulers(self.groups)
        self.is_scheduler = any(path == () for path, _ in self.schedulers)
        self.named = read_name(document.file) if document.file else NameFacts(None, None, {})
        self.epoch = self._epoch_or_step("epoch", self.named.epoch)
        self.step = self._epoch_or_step("step", self.named.step)

    def _epoch_or_step(self, fact: Fact, named: int | None) -> EpochOrStep:
        found = list(checkpoint_keys.find(None if self.is_scheduler else self.root, fact))
        if named is None and "best" in base_name(self.document.file).lower():
            found += find_paths(
                self.root, f"best_{fact}"
            )  # In any other file, it is an earlier one.
        for path, node in found:
            value = number(node)
            if value is not None and math.isfinite(value) and not self._is_placeholder(value):
                return EpochOrStep(int(value) if value == int(value) else value, path)
        return EpochOrStep(None if named is None or self._is_placeholder(named) else named)

    def _is_placeholder(self, value: float) -> bool:
        tests = (framework.is_placeholder for framework in FRAMEWORKS if framework.is_placeholder)
        root, file = self.root, self.document.file
        return isinstance(root, Fields) and any(test(root, file, value) for test in tests)

    @property
    def is_folder(self) -> bool:
        """Whether its top-level keys are the files of a folder."""
        return isinstance(self.root, Fields) and self.root.type_name == "folder"

    @property
    def parts(self) -> dict[str, bool]:
        """The name of each of its parts, and whether that is a model."""
        models = {path[0] for path in self.document.model_paths or () if path}
        models = models or {weights.path[0] for weights in self.structure.models if weights.path}
        if not (isinstance(self.root, Fields) and self.is_folder):
            return {"model": True} if self.structure.weights else {}
        unopened = {name[:-1]: False for name in self.document.unopened if name.endswith("/")}
        names = {key: re.sub(_VARYING_NUMBER, "", key_text(key)) for key in self.root}
        return unopened | {name: key in models for key, name in names.items()}

    @cached_property
    def metrics(self) -> Metrics:
        root = None if self.is_scheduler or self.is_weights_only else self.root
        return read_metrics(root, self.document.file, self.epoch.value, self.step.value)

    @cached_property
    def metrics_from_name(self) -> dict[str, float]:
        # A name like `val/loss=0.3.ckpt` is a folder and a file, and shows only the metric's end.
        saved = {name.rpartition("/")[2] for name in self.metrics.values}
        return {name: value for name, value in self.named.metrics.items() if name not in saved}

    @property
    def all_metrics(self) -> dict[str, float]:
        return self.metrics.values | self.metrics_from_name

    @cached_property
    def is_weights_only(self) -> bool:
        """Whether the file holds only weights: a state dict or a pickled module."""
        return isinstance(self.root, Fields) and any(
            weights.path == ()
            and (self.root.kind == "object" or len(weights.tensors) == len(self.root))
            for weights in self.structure.weights
        )

    @property
    def listed_weights(self) -> list[Weights]:
        """The sets of weights, without nested copies such as early stopping's."""
        models = set(self.structure.models)
        return [w for w in self.structure.weights if len(w.path) <= 1 or w in models]

    @cached_property
    def summaries(self) -> Mapping[int, str | None]:
        """A one-line summary of each set of weights and each optimizer, by its container's id."""
        parts: list[Weights | Optimizer] = [*self.structure.weights, *self.structure.optimizers]
        by_path = {part.path: part for part in parts if part.path}
        depths = set(map(len, by_path))
        groups = (visit for visit in self.groups if len(visit.path) in depths)
        return _Summaries({id(node): by_path[path] for path, node, _ in groups if path in by_path})

    @cached_property
    def settings_by_path(self) -> dict[Path, dict[str, Any]]:
        found = {}
        for path, node in checkpoint_keys.find(self.root, "settings"):
            inner = unwrap(node)
            is_settings = isinstance(inner, Fields) and not _is_mostly_tensors(inner)
            if is_settings and id(node) not in self.summaries:
                found[path] = flatten(node, self.summaries) if inner else {}
            elif parsed := parse_config_node(node):
                found[path] = parsed
        return found

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All settings. Those of a second or later config are prefixed with its key."""
        settings: dict[str, Any] = {}
        for path, values in self.settings_by_path.items():
            prefix = f"{key_text(path[-1])}." if settings else ""
            settings |= {prefix + name: value for name, value in values.items()}
        return settings

    def _saved_class_name(self, fact: Fact) -> str | None:
        for _, node in checkpoint_keys.find(self.root, fact):
            if not isinstance(name := unwrap(node), Group | Tensor | None):
                return str(name).rpartition(".")[2]
        return None

    @cached_property
    def optimizers(self) -> list[dict[str, Any]]:
        name = self._saved_class_name("optimizer_name")
        return [describe_optimizer(optimizer, name) for optimizer in self.structure.optimizers]

    def scheduler_descriptions(self) -> list[dict[str, Any]]:
        name = self._saved_class_name("scheduler_name")
        return [describe_scheduler(path, state, name) for path, state in self.schedulers]

    @property
    def lr(self) -> float | None:
        """The first group's learning rate."""
        described = self.optimizers or self.scheduler_descriptions()
        return next((lr for entry in described[:1] for lr in entry["rates"]), None)

    @property
    def coverage(self) -> Coverage:
        """The coverage of a command that reads only the index."""
        skipped = Skipped("values", "no weights were read; `trainvet show` checks them")
        unopened = unopened_files(self.document)
        return Coverage((Count("tensor", 0, len(self.bare_tensors)),), (skipped, *unopened))


class _Summaries(Mapping[int, str]):
    """Counting parameters takes time, so a line is made only when it is needed."""

    def __init__(self, parts: dict[int, Weights | Optimizer]) -> None:
        self._parts = parts
        self._lines: dict[int, str] = {}

    def __getitem__(self, key: int) -> str:
        if key not in self._lines:
            self._lines[key] = _summary(self._parts[key])
        return self._lines[key]

    def __contains__(self, key: object) -> bool:
        return key in self._parts

    def __iter__(self) -> Iterator[int]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def _summary(part: Weights | Optimizer) -> str:
    from trainvet.checkpoints.models.parameters import Parameters  # slow to import

    if isinstance(part, Weights):
        return Parameters(part).summary
    size = f" for {count(len(part.state), 'parameter')}" if part.groups else ""
    return f"optimizer state{size}"


def _is_mostly_tensors(node: Fields) -> bool:
    return 2 * sum(isinstance(child, Tensor) for child in node.nodes) > len(node)
