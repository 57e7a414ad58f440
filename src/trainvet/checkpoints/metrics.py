"""The metrics in a checkpoint, and which of them its trainer monitored."""

from collections.abc import Iterator
from itertools import islice

from trainvet.checkpoints.plain_values import unwrap
from trainvet.conventions import checkpoint_keys, metric_names
from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.conventions.frameworks.framework import Metrics, SavedCheckpoint
from trainvet.conventions.layer_names import NamePatterns
from trainvet.conventions.metric_names import Mode
from trainvet.conventions.name_words import word_set
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Items, Node, Path
from trainvet.stats.small_values import last_number, number

_MAX_DEPTH = 4
_MAX_METRICS = 1000
# An array under such a name is a value per epoch. Under `loss` alone it may be one per sample.
_HISTORY_WORDS = metric_names.VALIDATION_WORDS | metric_names.TRAINING_WORDS | {"losses", "history"}


def read_metrics(root: Node, file: str | None, epoch: float | None, step: float | None) -> Metrics:
    metrics = Metrics()
    if not isinstance(root, Fields):
        return metrics
    # Weights may lie beside the metrics, in their thousands.
    entries = [(key, n) for key, n in root.entries() if isinstance(key, str) and not _is_matrix(n)]
    names = set(NamePatterns(key for key, _ in entries).where(_may_name_a_metric))
    for key, node in entries:
        if key in names and (value := _as_metric(key, node)) is not None:
            metrics.values[key] = value
            if number(node) is not None:
                metrics.paths.append((key,))
    for path, node in checkpoint_keys.find(root, "metrics"):
        _add_group(metrics, path, node)
    for path, node in checkpoint_keys.find(root, "metric"):
        if (value := number(node)) is not None:
            metrics.values[key_text(path[-1])] = value
    saved = SavedCheckpoint(root, file, epoch, step)
    for framework in FRAMEWORKS:
        if framework.add_metrics:
            framework.add_metrics(saved, metrics)
    _add_monitor(saved, metrics)
    return metrics


def _is_matrix(node: Node) -> bool:
    return isinstance(node, Tensor) and len(node.shape) > 1 and node.size > 1


def _may_name_a_metric(name: str) -> bool:
    return metric_names.is_metric_name(name) or bool(word_set(name) & metric_names.VALIDATION_WORDS)


def _as_metric(name: str, node: Node, *, among_metrics: bool = False) -> float | None:
    """Return a number, or the last value of a history, or None if it is not a metric."""
    words = word_set(name)
    is_named = metric_names.is_metric_name(name)
    if (value := number(node)) is not None:
        # `val_hd95` is a metric although its name is unknown, but `eval_batches` is a count.
        is_measured = isinstance(value, float) and bool(words & metric_names.VALIDATION_WORDS)
        is_unlisted = (among_metrics or is_measured) and not metric_names.is_bookkeeping(name)
        return value if is_named or is_unlisted else None
    if not is_named or words & {"per", "class", "classes"}:
        return None
    if isinstance(node, Items) and len(node) and node.type_name == "list":
        value = number(node.nodes[-1])
    elif isinstance(node, Tensor) and words & _HISTORY_WORDS and len(node.shape) == 1 and node.size:
        value = last_number(node)
    return value if isinstance(value, float) else None


def _add_group(metrics: Metrics, path: Path, node: Node) -> None:
    group = key_text(path[-1])
    words = word_set(group)
    # In `metrics` any number counts. In `extras` or `train` it needs a metric's name.
    takes_all = bool(words & {"metric", "metrics", "scores", "results", "losses"})
    is_split = words & (_HISTORY_WORDS - {"history"} | {"test"}) and "state" not in words
    prefix = f"{group}." if is_split else ""
    for name, leaf in islice(_leaves(node, "", 0), _MAX_METRICS):
        if name and (value := _as_metric(name, leaf, among_metrics=takes_all)) is not None:
            metrics.values.setdefault(prefix + name, value)
            if number(leaf) is not None:
                metrics.paths.append((*path, name))


def _leaves(node: Node, name: str, depth: int) -> Iterator[tuple[str, Node]]:
    if isinstance(node, Items) and len(node) and isinstance(node.nodes[-1], Fields):
        node = node.nodes[-1]  # a record per epoch
    if isinstance(node, Fields) and len(node) and depth < _MAX_DEPTH:
        for key, child in node.entries():
            yield from _leaves(child, f"{name}.{key_text(key)[:200]}".lstrip("."), depth + 1)
    else:
        yield name, node


def _add_monitor(saved: SavedCheckpoint, metrics: Metrics) -> None:
    """Rename `metric` and `best` after the metric that the trainer monitored."""
    saved_names = (unwrap(node) for _, node in checkpoint_keys.find(saved.root, "monitor"))
    monitor = next((name for name in saved_names if isinstance(name, str)), None)
    for framework in FRAMEWORKS:
        if framework.monitor_name:
            monitor = framework.monitor_name(saved, metrics, monitor)
    if not monitor:
        return
    best = dict.fromkeys(("best", "best_metric", "best_score"), f"best_{monitor}")
    names = {"metric": monitor, **best}
    # A metric that a callback monitors keeps its name, even if that is `metric` or `score`.
    kept = {prefix + name for name in metrics.monitors for prefix in ("", "best_")}
    metrics.rename({old: new for old, new in names.items() if old not in kept})
    flags = (unwrap(node) for _, node in checkpoint_keys.find(saved.root, "higher_is_better"))
    is_max = next((flag for flag in flags if isinstance(flag, bool)), None)
    mode: Mode | None = None if is_max is None else "max" if is_max else "min"
    metrics.monitors[monitor] = (mode, "the settings")
