"""The entries of a checkpoint that no other heading of `info` shows."""

from collections import ChainMap
from collections.abc import Container, Iterator, Mapping
from itertools import compress, islice
from typing import Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.plain_values import describe_container, flatten, unwrap
from trainvet.conventions import checkpoint_keys
from trainvet.core.paths import key_text
from trainvet.core.tree import Fields, Group, Key, Node, Path

_MAX_SECTIONS = 1000


def sections_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return, for each top-level key, a value or a dict of values by dotted name."""
    root = unwrap(checkpoint.root)
    if not isinstance(root, Group):
        return {"value": flatten(root, {})[""]}
    if checkpoint.is_weights_only:
        return {}
    shown = set(map(repr, _shown_elsewhere(checkpoint)))
    if "()" in shown:
        return {}
    summaries = _summaries(checkpoint, shown)
    sections: dict[str, Any] = {}
    entries = (entry for entry in root.entries() if repr(entry[:1]) not in shown)
    for key, node in islice(entries, _MAX_SECTIONS):
        flat = {k: v for k, v in flatten(node, summaries).items() if repr((key, k)) not in shown}
        if flat:
            sections[key_text(key)] = flat.get("", flat)
    if left_out := sum(1 for _ in entries):
        sections["..."] = f"{left_out:,} more entries"
    for path, node in _extra_entries(checkpoint):
        if repr(path[:-1]) in shown:
            section = sections.setdefault(".".join(map(key_text, path[:-1])), {})
            for name, value in flatten(node, summaries).items():
                section[f"{key_text(path[-1])}.{name}".rstrip(".")] = value
    return sections


def _shown_elsewhere(checkpoint: Checkpoint) -> Iterator[Path | None]:
    yield from (checkpoint.epoch.path, checkpoint.step.path)
    yield from checkpoint.metrics.paths
    yield from checkpoint.settings_by_path
    yield from (path for path, _ in checkpoint.schedulers)
    for weights in checkpoint.listed_weights:
        yield from [weights.path] if weights.path else (p[:1] for p in weights.paths.values())
    for optimizer in checkpoint.structure.optimizers:
        yield from [optimizer.path] if optimizer.path else [("state",), ("param_groups",)]


def _summaries(checkpoint: Checkpoint, shown: set[str]) -> Mapping[int, str | None]:
    """Return the `summaries` for `flatten`: None hides a part that has its own heading."""
    own: dict[int, str | None] = {}
    for _, node in checkpoint_keys.find(checkpoint.root, "internal"):
        if isinstance(node, Group):
            own[id(node)] = describe_container(node)
    # A part that also has a second path is shown there.
    is_hidden: dict[int, bool] = {}
    for path, node, _ in checkpoint.groups:
        is_hidden[id(node)] = is_hidden.get(id(node), True) and repr(path) in shown
    own |= dict.fromkeys(compress(is_hidden, is_hidden.values()))
    return ChainMap(own, checkpoint.summaries)  # type: ignore[arg-type]  # it is only read


def _extra_entries(checkpoint: Checkpoint) -> Iterator[tuple[Path, Node]]:
    """Yield extra entries of state dicts, such as an EMA's decay or an optimizer's loss scale."""
    parts: list[tuple[Path, Fields, Container[Key]]]
    parts = [(w.path, w.node, w.tensors) for w in checkpoint.listed_weights]
    parts += [(o.path, o.node, ("state", "param_groups")) for o in checkpoint.structure.optimizers]
    for path, node, own_keys in parts:
        if node.kind == "mapping":
            yield from (((*path, k), v) for k, v in node.entries() if k not in own_keys)
