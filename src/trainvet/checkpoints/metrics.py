"""The metrics in a checkpoint, and which of them its trainer watched."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from trainvet.checkpoints.plain_values import unwrap
from trainvet.conventions import checkpoint_keys, metric_names
from trainvet.conventions.file_names import base_name
from trainvet.conventions.frameworks import lightning
from trainvet.conventions.metric_names import Mode
from trainvet.conventions.name_words import word_set
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Items, Node, Path
from trainvet.stats.scalars import last_number, number

_MOST_DEPTH = 4
_MOST_METRICS = 1000
_NOT_METRICS = ("grad_norm", "learning_rate", "total_flos")
# An array under such a name is a value per epoch. Under `loss` alone it may be one per sample.
_HISTORY_WORDS = metric_names.VALIDATION_WORDS | metric_names.TRAINING_WORDS | {"losses", "history"}
_MMENGINE_BEST = re.compile(r"best_(.+)_(epoch|iter)_[0-9]+\.pth")


@dataclass(slots=True)
class Metrics:
    values: dict[str, float] = field(default_factory=dict)
    # Those that the trainer chose checkpoints by: the direction if it is told, and who tells it.
    monitors: dict[str, tuple[Mode | None, str]] = field(default_factory=dict)
    used: list[Path] = field(default_factory=list)  # what needs no showing besides


def read_metrics(root: Node, file: str | None, epoch: float | None, step: float | None) -> Metrics:
    metrics = Metrics()
    if not isinstance(root, Fields):
        return metrics
    for key, node in root.entries():
        if isinstance(key, str) and (value := _as_metric(key, node)) is not None:
            metrics.values[key] = value
            metrics.used += [(key,)] * (number(node) is not None)
    for path, node in checkpoint_keys.find(root, "metrics"):
        _add_group(metrics, path, node)
    for path, node in checkpoint_keys.find(root, "metric"):
        if (value := number(node)) is not None:
            metrics.values[key_text(path[-1])] = value
    _add_trainer(metrics, root.get("trainer_state"), step)
    _add_monitor(metrics, root, file)
    for name, mode, score, best in lightning.watched(root.get("callbacks"), file, epoch, step):
        scores = {name: score, f"best_{name}": best}
        metrics.values |= {key: value for key, value in scores.items() if value is not None}
        metrics.monitors.setdefault(name, (mode, "the ModelCheckpoint callback"))
    return metrics


def _as_metric(name: str, node: Node, *, among_metrics: bool = False) -> float | None:
    """A number, or the last of a history, if its name and its kind suit a metric."""
    found = word_set(name)
    is_named = metric_names.is_metric_name(name)
    if (value := number(node)) is not None:
        # `val_hd95` is a metric that nobody listed, and `eval_batches` is a count.
        is_measured = isinstance(value, float) and bool(found & metric_names.VALIDATION_WORDS)
        is_unlisted = (among_metrics or is_measured) and not metric_names.is_bookkeeping(name)
        return value if is_named or is_unlisted else None
    if not is_named or found & {"per", "class", "classes"}:
        return None
    if isinstance(node, Items) and len(node) and node.type_name == "list":
        value = number(node.nodes[-1])
    elif isinstance(node, Tensor) and found & _HISTORY_WORDS and len(node.shape) == 1 and node.size:
        value = last_number(node)
    return value if isinstance(value, float) else None


def _add_group(metrics: Metrics, path: Path, node: Node) -> None:
    group = key_text(path[-1])
    found = word_set(group)
    # In `metrics` any number is one. In `extras` or `train` it has to be named like one.
    takes_all = bool(found & {"metric", "metrics", "scores", "results", "losses"})
    is_split = found & (_HISTORY_WORDS - {"history"} | {"test"}) and "state" not in found
    prefix = f"{group}." if is_split else ""
    for name, leaf in islice(_leaves(node, "", 0), _MOST_METRICS):
        if name and (value := _as_metric(name, leaf, among_metrics=takes_all)) is not None:
            metrics.values.setdefault(prefix + name, value)
            metrics.used += [(*path, name)] * (number(leaf) is not None)


def _leaves(node: Node, name: str, depth: int) -> Iterator[tuple[str, Node]]:
    if isinstance(node, Items) and len(node) and isinstance(node.nodes[-1], Fields):
        node = node.nodes[-1]  # a record per epoch
    if isinstance(node, Fields) and len(node) and depth < _MOST_DEPTH:
        for key, child in node.entries():
            yield from _leaves(child, f"{name}.{key_text(key)[:200]}".lstrip("."), depth + 1)
    else:
        yield name, node


def _add_trainer(metrics: Metrics, state: Node, step: float | None) -> None:
    """An evaluation counts only at the checkpoint's own step. The training loss is an average."""
    history = state.get("log_history") if isinstance(state, Fields) else None
    if not (isinstance(state, Fields) and isinstance(history, Items)):
        return
    for record in history.nodes:
        for key, node in record.entries() if isinstance(record, Fields) else ():
            name, value = key_text(key), number(node)
            is_current = name == "loss" or (
                isinstance(record, Fields) and number(record.get("step")) == step
            )
            if (
                value is not None
                and is_current
                and name not in _NOT_METRICS
                and not metric_names.is_bookkeeping(name)
            ):
                metrics.values["train_loss" if name == "loss" else name] = value
    if (best := number(state.get("best_metric"))) is not None:
        metrics.values["best_metric"] = best


def _add_monitor(metrics: Metrics, root: Fields, file: str | None) -> None:
    """`metric` and `best` get the name that the settings, or the best file's name, give them."""
    stated = (unwrap(node) for _, node in checkpoint_keys.find(root, "monitor"))
    monitor = next((name for name in stated if isinstance(name, str)), None)
    for _, node in checkpoint_keys.find(root, "best_file"):
        if not monitor and (match := _MMENGINE_BEST.fullmatch(base_name(node))):
            monitor = match[1]
            if base_name(node) == base_name(file) and "best_score" in metrics.values:
                metrics.values[monitor] = metrics.values["best_score"]
    if not monitor:
        return
    names = {}
    if "trainer_state" in root:
        monitor = "eval_" + monitor.removeprefix("eval_")
    elif "extra_state" in root:  # fairseq, whose `val_loss` may well be BLEU
        names["val_loss"] = monitor = f"val_{monitor}"
    names["metric"] = monitor
    names |= dict.fromkeys(("best", "best_metric", "best_score"), f"best_{monitor}")
    metrics.values = {names.get(name, name): value for name, value in metrics.values.items()}
    flags = (unwrap(node) for _, node in checkpoint_keys.find(root, "higher_is_better"))
    is_max = next((flag for flag in flags if isinstance(flag, bool)), None)
    metrics.monitors[monitor] = (
        None if is_max is None else "max" if is_max else "min",
        "the settings",
    )
