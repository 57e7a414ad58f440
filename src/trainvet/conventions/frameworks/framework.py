"""What a framework's module can declare, and the lookup of the paths in its `keys`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from trainvet.conventions.field_facts import Kind
from trainvet.conventions.metric_names import Mode
from trainvet.core.tree import Fields, Items, Key, Node, Path

Fact = Literal[
    "epoch",
    "step",
    "weights",
    "weights_copy",  # a second set of the same model, which is not counted
    "settings",
    "metric",  # one number, named by its last key
    "metrics",  # a mapping of them, nested or not
    "monitor",  # the name of the metric that picks the best checkpoint
    "higher_is_better",
    "optimizer_name",
    "scheduler_name",
    "internal",  # state that only the framework reads
]
Splits = dict[str, Callable[[], Any]]  # lazy, since setting one up can take minutes


class SavedCheckpoint(NamedTuple):
    """The view of a checkpoint that a framework's functions receive."""

    root: Fields
    file: str | None
    epoch: float | None
    step: float | None


class Metrics:
    """A checkpoint's metrics, which a framework's functions add to."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        # The metrics that the trainer monitored: the direction if known, and that fact's source.
        self.monitors: dict[str, tuple[Mode | None, str]] = {}
        self.paths: list[Path] = []  # of the entries that hold a metric and nothing else

    def rename(self, names: Mapping[str, str]) -> None:
        self.values = {names.get(name, name): value for name, value in self.values.items()}


class Classes(NamedTuple):
    """The labels that a dataset may have."""

    number: int | None
    source: str | None = None  # such as "dataset.classes"; None if the user gave the number
    ignored: frozenset[int] = frozenset()


class Framework(NamedTuple):
    """One framework's conventions. Its functions get every checkpoint and must ignore others'."""

    # Where its checkpoints keep each fact: paths from the top, in any case, the likeliest first
    # and separated by spaces. `-1` is a list's last item.
    keys: Mapping[Fact, str] = {}
    # What its wrappers put before a model's keys, and what they can also put inside a key.
    prefixes: tuple[str, ...] = ()
    inner_prefixes: tuple[str, ...] = ()
    # Adds the metrics that `keys` cannot describe.
    add_metrics: Callable[[SavedCheckpoint, Metrics], None] | None = None
    # Given the monitored metric's name in the settings, if any, returns its name among the metrics.
    monitor_name: Callable[[SavedCheckpoint, Metrics, str | None], str | None] | None = None
    # Given a checkpoint, its file and an epoch or step, returns whether that number is not one.
    is_placeholder: Callable[[Fields, str | None, float], bool] | None = None
    # Given a live object and its name for messages, returns its splits if it is a data module.
    splits_of: Callable[[Any, str], Splits | None] | None = None
    # Given a live dataset, returns its classes.
    classes_of: Callable[[Any], Classes | None] | None = None
    # Given a live dataset, returns the kinds that it declares for its columns.
    kinds_of: Callable[[Any], dict[str, Kind]] | None = None
    # Given a live dataset, returns whether reading it changes nothing and runs no user code.
    is_read_only: Callable[[Any], bool] | None = None


def find_paths(root: Node, paths: str) -> Iterator[tuple[Path, Node]]:
    """Yield what is at each of these paths, written as in `Framework.keys`, ignoring case."""
    if not isinstance(root, Fields | Items):
        return iter(())
    return _follow((), root, [path.split("/") for path in paths.lower().split()])


def _follow(path: Path, node: Node, wanted: list[list[str]]) -> Iterator[tuple[Path, Node]]:
    for step, *rest in wanted:
        if entry := _child(node, step):
            key, child = entry
            yield from _follow((*path, key), child, [rest]) if rest else [((*path, key), child)]


def _child(node: Node, step: str) -> tuple[Key, Node] | None:
    if isinstance(node, Items) and len(node) and step == "-1":
        return len(node) - 1, node.nodes[-1]
    return node.section(step) if isinstance(node, Fields) else None
