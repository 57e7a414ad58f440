"""Faults that show only when one part of a checkpoint is held against another."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from trainvet.conventions.checkpoint_structure import Structure
from trainvet.conventions.name_words import path_words
from trainvet.core import boxes
from trainvet.core.dtypes import widen
from trainvet.core.paths import path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, percent
from trainvet.core.tree import Fields, Node
from trainvet.findings.finding import Finding
from trainvet.stats.pieces import ELEMENTS_PER_ARRAY
from trainvet.stats.summary import Summary

# Below this, a gradient's square underflows even in float32, and the step is negligible anyway.
_LEAST_LIVE_MOMENT = 1e-15


def best_is_last(root: Node, structure: Structure) -> Iterator[Finding]:
    kept = [weights for weights in structure.weights if "best" in path_words(weights.path)]
    current = {
        tensor.identity: weights.path
        for weights in structure.weights[::-1]
        if kept and "best" not in path_words(weights.path)
        for tensor in weights.tensors.values()
    }
    for best in kept:
        # A frozen backbone may well be shared; with every parameter shared, nothing was copied.
        twins = [current.get(tensor.identity) for tensor in best.parameters.values()]
        if twins and twins[0] is not None and None not in twins:
            yield Finding(
                "best-is-last",
                "note" if _is_at_its_best(root) else "warning",
                f"shares its storage with {path_text(twins[0]) or 'the current weights'}, so it "
                "holds the latest weights, whether or not they are the best",
                "state_dict() gives references, which training goes on changing. Keep "
                "copy.deepcopy(model.state_dict()) instead.",
                best.path,
            )


def _is_at_its_best(root: Node) -> bool:
    """Then this file is right, and only the code that wrote it is suspect."""
    epoch = root.get("epoch") if isinstance(root, Fields) else None
    return isinstance(root, Fields) and isinstance(epoch, int) and root.get("best_epoch") == epoch


def dead_moments(
    structure: Structure, summary_of: Callable[[Tensor], Summary | None]
) -> Iterator[Finding]:
    """Adam divides by the root of `exp_avg_sq`, which float16 loses long before `exp_avg`."""
    for optimizer in structure.optimizers:
        for key, state in optimizer.states():
            mean, square = state.get("exp_avg"), state.get("exp_avg_sq")
            if not (isinstance(mean, Tensor) and isinstance(square, Tensor)):
                continue
            of_square = summary_of(square)
            if not (of_square and of_square.zeros and _are_comparable(mean, square)):
                continue
            of_mean = summary_of(mean)
            # Parameters that never had a gradient leave the same zeros in both.
            if of_mean and of_mean.zeros == of_square.zeros and square.dtype != "float16":
                continue
            if dead := _count_dead(mean, square):
                owner = optimizer.owners.get(repr(key))
                yield Finding(
                    "dead-moments",
                    "warning",
                    f"is 0 in {count(dead, 'place')} ({percent(dead, square.size)}) "
                    "where exp_avg is not" + (f", in the state of {owner}" if owner else ""),
                    "Adam will divide by almost nothing there, and the loss can explode on resume. "
                    "Save optimizer state as float32, and resume this one with a new optimizer.",
                    (*optimizer.path, "state", key, "exp_avg_sq"),
                )


def _are_comparable(mean: Tensor, square: Tensor) -> bool:
    """Optimizers with 8-bit state store codes, whose zeros mean something else."""
    is_float = all(t.element.kind == "float" and t.element.size > 1 for t in (mean, square))
    return (
        is_float
        and mean.shape == square.shape
        and mean.has_data
        and mean.layout == square.layout == "strided"
    )


def _count_dead(mean: Tensor, square: Tensor) -> int:
    dead = 0
    for box in boxes.split(boxes.full(mean.shape), ELEMENTS_PER_ARRAY):
        is_zero = widen(square.element, square.read(box)) == 0
        if is_zero.any():
            dead += int(
                (is_zero & (abs(widen(mean.element, mean.read(box))) > _LEAST_LIVE_MOMENT)).sum()
            )
    return dead
