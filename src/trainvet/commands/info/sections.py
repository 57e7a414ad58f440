"""All that a checkpoint's author saved and that no other heading of `info` shows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.plain_values import describe_container, flatten, unwrap
from trainvet.conventions import checkpoint_keys
from trainvet.core.paths import key_text
from trainvet.core.tree import Group, Node, Path

_MOST_SECTIONS = 1000


def sections_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """By top-level key: a value, or values under dotted names."""
    root = unwrap(checkpoint.root)
    if not isinstance(root, Group):
        return {"value": flatten(root, {})[""]}
    shown = set(map(repr, _shown_elsewhere(checkpoint)))
    if "()" in shown or (checkpoint.is_bare and root.kind == "object"):
        return {}
    lines = _lines(checkpoint, shown)
    sections: dict[str, Any] = {}
    entries = (entry for entry in root.entries() if repr(entry[:1]) not in shown)
    for key, node in islice(entries, _MOST_SECTIONS):
        flat = {k: v for k, v in flatten(node, lines).items() if repr((key, k)) not in shown}
        if flat:
            sections[key_text(key)] = flat.get("", flat)
    if left_out := sum(1 for _ in entries):
        sections["..."] = f"{left_out:,} more entries"
    for path, node in _beside_the_tensors(checkpoint):
        if repr(path[:-1]) in shown:
            sections.setdefault(".".join(map(key_text, path[:-1])), {}).update(
                {
                    f"{key_text(path[-1])}.{name}".rstrip("."): v
                    for name, v in flatten(node, lines).items()
                }
            )
    return sections


def _shown_elsewhere(checkpoint: Checkpoint) -> Iterator[Path | None]:
    structure = checkpoint.structure
    yield from (checkpoint.epoch.path, checkpoint.step.path)
    yield from checkpoint.metrics.paths
    yield from checkpoint.settings_by_place
    yield from (path for path, _ in checkpoint.schedulers)
    for weights in checkpoint.listed_weights:
        yield from [weights.path] if weights.path else weights.paths.values()
    for optimizer in structure.optimizers:
        yield from [optimizer.path] if optimizer.path else [("state",), ("param_groups",)]


def _lines(checkpoint: Checkpoint, shown: set[str]) -> dict[int, str | None]:
    """For `flatten`: a line for each large part, and None for one that has its own heading."""
    lines = dict(checkpoint.summaries)
    for _, node in checkpoint_keys.find(checkpoint.root, "internal"):
        if isinstance(node, Group):
            lines[id(node)] = describe_container(node)
    groups = [
        (id(v.node), repr(v.path) in shown) for v in checkpoint.visits if isinstance(v.node, Group)
    ]
    # A part that stands under a second path too is shown there.
    unshown = {n for n, is_shown in groups if not is_shown}
    return lines | {n: None for n, _ in groups if n not in unshown}


def _beside_the_tensors(checkpoint: Checkpoint) -> Iterator[tuple[Path, Node]]:
    """Such as an EMA's decay among its weights, or a loss scale in an optimizer's state dict."""
    for weights in checkpoint.listed_weights:
        if weights.node.kind == "mapping":
            entries = weights.node.entries()
            yield from (((*weights.path, k), v) for k, v in entries if k not in weights.tensors)
    for optimizer in checkpoint.structure.optimizers:
        entries = optimizer.node.entries()
        if optimizer.node.kind == "mapping":
            yield from (
                ((*optimizer.path, k), v) for k, v in entries if k not in ("state", "param_groups")
            )
