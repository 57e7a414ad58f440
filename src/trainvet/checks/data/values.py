"""The checks of one leaf: NaN and Inf, and labels out of range."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainvet.commands.show.run import show_live
from trainvet.conventions.field_roles import ANY_ITEM
from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.conventions.frameworks.framework import Classes
from trainvet.core.dtypes import widen
from trainvet.core.paths import glob_for, key_text
from trainvet.core.text import listing, shell_quote
from trainvet.loaders.leaves import Leaf
from trainvet.loaders.sample_pass.observations import Fault

TORCH_IGNORE_INDEX = -100
VOID = 255  # in segmentation masks, by custom, the pixels that count for no class
MAYBE_VOID, SURELY_VOID = "maybe void", "surely void"
_MOST_BINCOUNT = 1 << 16


def non_finite_faults(leaf: Leaf) -> Iterator[Fault]:
    """As `show` judges them, so that a mask's -inf is a note here too."""
    key = key_text(leaf.path[-1]) if leaf.path else "value"
    for finding in show_live({key: leaf.node}, keeps_preview=False).findings:
        severity, hint = finding.severity, finding.hint
        if severity != "note":
            glob = "/".join("*" if key == ANY_ITEM else glob_for((key,)) for key in leaf.field)
            rule = shell_quote(f"{finding.code}:{glob}" if glob else finding.code)
            severity = "warning"
            hint = (
                f"One such value makes the loss NaN. If your code masks it, pass --ignore {rule}."
            )
        text = finding.message if finding.message.startswith("is ") else f"has {finding.message}"
        yield Fault(
            finding.code, severity, (), text, hint, leaf.path, None, finding.index, leaf.field
        )


def class_counts(leaf: Leaf) -> dict[int, int] | None:
    """None unless all its values are whole numbers."""
    import numpy as np

    values: Any = leaf.values
    if values is None or leaf.element.kind not in ("int", "float") or not values.size:
        return None
    if leaf.element.kind == "float":
        values = widen(leaf.element, values)
        if not (np.abs(values) < 2**53).all() or (values != np.round(values)).any():
            return None
        values = values.astype(np.int64)
    if values.size == 1:
        return {values.item(): 1}
    if values.min() >= 0 and values.max() < _MOST_BINCOUNT and values.dtype != np.uint64:
        counts = np.bincount(values.ravel("K"))
        found = counts.nonzero()[0]
        return dict(zip(found.tolist(), counts[found].tolist(), strict=True))
    found, counts = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


def label_fault(leaf: Leaf, counts: dict[int, int], classes: Classes) -> Fault | None:
    number = classes.number
    if number is None:
        return None
    wrong = {n for n in counts if not 0 <= n < number} - classes.ignored
    if not wrong:
        return None
    shown = sorted(counts) if len(counts) <= 4 else sorted(wrong)
    held = f"has {{{listing([str(n) for n in shown], 8)}}}" if leaf.shape else f"is {shown[0]}"
    told = f" (from {classes.source})" if classes.source else ""
    text = f"{held}; {number:,} classes expected{told}, 0 to {number - 1:,}"
    advice = "Cross-entropy fails on it, on a GPU with a device-side assert."
    fault = Fault("label-range", "error", (), text, "", leaf.path, field=leaf.field)
    if wrong == {VOID} and len(leaf.shape) > 1:
        fault = fault._replace(kind=SURELY_VOID if number > 2 or 1 in counts else MAYBE_VOID)
        advice = "A mask saved as 0 and 255 must be divided by 255."
    elif wrong == {number}:
        advice += " Do the labels count from 1?"
    is_doubtful = classes.source is not None or wrong == {-1}
    hint = f"{advice} See --ignore-index if the loss ignores it, and --label if it is no label."
    return fault._replace(severity="warning" if is_doubtful else "error", hint=hint)


def classes_of(dataset: Any, given: int | None, ignored: list[int]) -> Classes:
    own = getattr(dataset, "ignore_index", None)
    skipped = frozenset([TORCH_IGNORE_INDEX, *ignored, *([own] if type(own) is int else [])])
    if given is None:
        for framework in FRAMEWORKS:
            if framework.classes_of and (found := framework.classes_of(dataset)):
                return found._replace(ignored=found.ignored | skipped)
    return Classes(given, None, skipped)
