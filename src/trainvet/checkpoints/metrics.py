"""The metrics in a checkpoint, and which of them its trainer watched."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainvet.checkpoints.file_names import read_name
from trainvet.checkpoints.flatten import number, unwrap
from trainvet.core.paths import key_text
from trainvet.core.tree import Fields, Items, Node, Path
from trainvet.meaning import conventions
from trainvet.meaning.conventions import Mode

_MOST_DEPTH = 4
_MOST_METRICS = 1000
_NOT_METRICS = ("grad_norm", "learning_rate", "total_flos")


@dataclass(slots=True)
class Metrics:
    values: dict[str, float] = field(default_factory=dict)
    monitor: str | None = None
    mode: Mode | None = None  # of the monitored one
    told_by: str = "the settings"
    used: list[Path] = field(default_factory=list)  # what needs no showing besides


def read_metrics(root: Node, file: str | None, epoch: float | None, step: float | None) -> Metrics:
    metrics = Metrics()
    if not isinstance(root, Fields):
        return metrics
    monitors = (unwrap(node) for _, node in conventions.find(root, "monitor"))
    metrics.monitor = next((name for name in monitors if isinstance(name, str)), None)
    for _, node in conventions.find(root, "higher_is_better"):
        if isinstance(flag := unwrap(node), bool):
            metrics.mode = metrics.mode or ("max" if flag else "min")
    for key, node in root.entries():
        if (
            isinstance(key, str)
            and conventions.is_metric_name(key)
            and (value := _latest(node)) is not None
        ):
            metrics.values[key] = value
            metrics.used += [(key,)] * (not isinstance(node, Items))
    for path, node in conventions.find(root, "metrics"):
        _add_group(metrics, path, node)
    for path, node in conventions.find(root, "metric"):
        if (value := number(node)) is not None:
            metrics.values[key_text(path[-1])] = value
    _add_lightning(metrics, root.get("callbacks"), file, epoch, step)
    _add_trainer(metrics, root.get("trainer_state"), step)
    _add_mmengine(metrics, root, file)
    _name_the_monitored(metrics, is_fairseq="extra_state" in root)
    return metrics


def _latest(node: Node) -> float | None:
    """A number, or the last of a history of them."""
    if isinstance(node, Items) and len(node) and node.type_name == "list":
        node = node.nodes[-1]
    return number(node)


def _add_group(metrics: Metrics, path: Path, node: Node) -> None:
    group = key_text(path[-1])
    group_words = {word.removesuffix("s") for word in conventions.words(group)}
    # In `metrics` any number is one. In `extras` or `train` it has to be named like one.
    takes_all = bool(group_words & {"metric", "score", "result", "losse"})
    split = conventions.VALIDATION_WORDS | conventions.TRAINING_WORDS | {"test", "losse"}
    prefix = group if group_words & split else ""
    is_all_taken = True
    for count, (name, leaf) in enumerate(_leaves(node, "", 0)):
        value = _latest(leaf)
        is_named = conventions.is_metric_name(name) or (
            takes_all and not conventions.is_bookkeeping(name)
        )
        if count > _MOST_METRICS:
            return
        if name and value is not None and is_named:
            metrics.values.setdefault(f"{prefix}.{name}".lstrip("."), value)
        else:
            is_all_taken = False
    metrics.used += [path] * is_all_taken


def _leaves(node: Node, name: str, depth: int) -> Iterator[tuple[str, Node]]:
    if isinstance(node, Items) and len(node) and isinstance(node.nodes[-1], Fields):
        node = node.nodes[-1]  # a record per epoch
    if isinstance(node, Fields) and len(node) and depth < _MOST_DEPTH:
        for key, child in node.entries():
            yield from _leaves(child, f"{name}.{key_text(key)[:200]}".lstrip("."), depth + 1)
    else:
        yield name, node


def _base_name(path: object) -> str:
    return re.split(r"[/\\]", path)[-1] if isinstance(path, str) else ""


def _add_lightning(
    metrics: Metrics, callbacks: Node, file: str | None, epoch: float | None, step: float | None
) -> None:
    """Each ModelCheckpoint keeps the score of the last file that it chose, which may be another."""
    states = (
        [node for node in callbacks.nodes if isinstance(node, Fields)]
        if isinstance(callbacks, Fields)
        else []
    )
    kept = {id(state): _kept_files(state) for state in states}
    own = _base_name(file)
    may_be_stale = own.startswith("last") or any(own in files for files in kept.values())
    for key, state in callbacks.entries() if isinstance(callbacks, Fields) else ():
        monitor = state.get("monitor") if isinstance(state, Fields) else None
        if not (isinstance(state, Fields) and isinstance(monitor, str)):
            continue
        files = kept[id(state)]
        places = [(facts.epoch, facts.step) for facts in map(read_name, files)]
        is_known_stale = bool(places) and not any(
            (at_step == step if at_step is not None else at_epoch == epoch)
            for at_epoch, at_step in places
        )
        score = number(state.get("current_score"))
        if own in files:
            score = score if files[own] is None else files[own]
        elif may_be_stale and is_known_stale:
            score = None
        if score is not None:
            metrics.values[monitor] = score
        if (best := number(state.get("best_model_score"))) is not None:
            metrics.values[f"best_{monitor}"] = best
        if metrics.monitor is None and monitor not in ("step", "epoch", "global_step"):
            stated = re.search(r"'mode': '(min|max)'", key_text(key))
            mode = stated[1] if stated else state.get("mode")
            metrics.monitor, metrics.told_by = monitor, "the ModelCheckpoint callback"
            metrics.mode = "max" if mode == "max" else "min" if mode == "min" else None


def _kept_files(state: Fields) -> dict[str, float | None]:
    top = state.get("best_k_models")
    files = {_base_name(k): number(v) for k, v in top.entries()} if isinstance(top, Fields) else {}
    if best := _base_name(state.get("best_model_path")):
        files.setdefault(best, None)
    return files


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
                and not conventions.is_bookkeeping(name)
            ):
                metrics.values["train_loss" if name == "loss" else name] = value
    if metrics.monitor:
        metrics.monitor = "eval_" + metrics.monitor.removeprefix("eval_")
    if (best := number(state.get("best_metric"))) is not None:
        metrics.values["best_metric"] = best


def _add_mmengine(metrics: Metrics, root: Fields, file: str | None) -> None:
    """Only the name of the best file says which metric `best_score` is."""
    for path, node in conventions.find(root, "best_file"):
        match = re.fullmatch(r"best_(.+)_(epoch|iter)_[0-9]+\.pth", _base_name(node))
        if match and not metrics.monitor:
            metrics.monitor, metrics.told_by = match[1], f"the name in {key_text(path[-1])}"
            if _base_name(node) == _base_name(file) and "best_score" in metrics.values:
                metrics.values[match[1]] = metrics.values["best_score"]


def _name_the_monitored(metrics: Metrics, *, is_fairseq: bool) -> None:
    """`metric` and `best` get the name that the settings give them."""
    monitor = metrics.monitor
    if not monitor:
        return
    own = f"val_{monitor}" if is_fairseq else monitor  # its `val_loss` may well be BLEU
    names = {"metric": own, **({"val_loss": own} if is_fairseq else {})}
    names |= dict.fromkeys(("best", "best_metric", "best_score"), f"best_{own}")
    metrics.values = {names.get(name, name): value for name, value in metrics.values.items()}
    metrics.monitor = own
