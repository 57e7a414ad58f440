"""NaN and Inf in tensors, lists, tables, single numbers and metrics."""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import TYPE_CHECKING

from trainvet.conventions import metric_names
from trainvet.core import boxes
from trainvet.core.dtypes import decode
from trainvet.core.paths import glob_for
from trainvet.core.tensor import Tensor
from trainvet.core.text import percent
from trainvet.core.tree import Fields, Items, Node, Path
from trainvet.findings import Finding, FindingType, Severity, check, ignore_option

if TYPE_CHECKING:  # `compare` needs the types of findings, and may read no values
    from trainvet.checkpoints.checkpoint import Checkpoint
    from trainvet.contents.measured import Contents
    from trainvet.contents.outline import Entry, Outline
    from trainvet.conventions.value_roles import NonFinite, ValueRole
    from trainvet.stats.summary import Summary

_IN_STATE = "it is in weights, running statistics or optimizer state"
NAN = FindingType(
    "nan",
    "warning",
    cause="A tensor, list, number or metric holds NaN. Weights are tensors under a key such "
    "as `state_dict`, or with a state dict's keys; a batch with a `weight` field is data.",
    cure='Go back to an earlier checkpoint. In data, one file cannot show that NaN means "not '
    'observed", so the hint gives the `--ignore` rule.',
    error=_IN_STATE,
    note="it is a setting such as `fill_value` or `missing_values`, a masked array hides it, or "
    "`scan` finds it at that path in most files",
)
INF = FindingType(
    "inf",
    "warning",
    cause="The same for +Inf or -Inf. In a second moment, such as Adam's `exp_avg_sq`, it stops "
    "those weights from learning.",
    cure='As for `nan`. In data it may mean "no bound".',
    error=_IN_STATE,
    note="it is -Inf in a mask (by its name, or a matrix of only 0 and -Inf), a running "
    "minimum or maximum that has seen no data, a best so far, a setting or a bound, such as a gym "
    "space's, or as for `nan`",
)
NON_FINITE: dict[NonFinite, FindingType] = {"nan": NAN, "inf": INF}
USUAL_MEANING = {"nan": '"not observed"', "inf": '"no bound"'}
_GO_BACK = "Go back to an earlier checkpoint"
_RESET = f"{_GO_BACK}, or resume with a new optimizer."
_BY_ROLE: dict[ValueRole, tuple[Severity, str]] = {
    "weight": ("error", f"Training diverged before this was saved. {_GO_BACK}."),
    "statistic": (
        "error",
        "Evaluation uses this running statistic and will fail, although training may look fine. "
        f"{_GO_BACK}, or reset the layer's statistics and gather them again.",
    ),
    "step factor": ("error", f"The first step after resuming will corrupt the weights. {_RESET}"),
    "step divisor": (
        "error",
        "The optimizer divides the gradient by this, and it will stay Inf. These weights stay "
        f"finite, but no longer learn. {_RESET}",
    ),
    "optimizer": ("error", f"Resuming with this state can corrupt the weights. {_RESET}"),
    "mask": ("note", "-inf is how a mask excludes a position."),
    "observer": ("note", "An observer or a metric has this value until it has seen data."),
    "bound": ("note", "An infinite bound means that there is no limit on that side."),
    "marker": ("note", "This setting names the value that stands for missing data."),
    "sentinel": (
        "note",
        "This is usual for a disabled limit, or a best score that is not set yet.",
    ),
}
_MASKED: tuple[Severity, str] = "note", "The array's mask hides all of them."
_FLOAT16_LIMIT = "float16 turns any value beyond 65,504 into Inf."
_EXPORT_AGAIN = (
    "If this is an export, the original may be sound: export it as bfloat16, or keep this layer "
    "in float32. If not, go back to an earlier checkpoint."
)
_BAD_METRIC = "Training diverged, or there were no samples. `trainvet show` checks the weights."
_MIN_TABLE_ROWS = 12


@check
def non_finite_values(contents: Contents) -> Iterator[Finding]:
    from trainvet.conventions.value_roles import ValueRoles

    if not (suspects := _suspects(contents)):
        return
    roles = ValueRoles(contents.root, contents.structure, contents.summary_of)
    ancestors: dict[int, Node] = {-1: None}  # by their depth
    for (path, node, _), number in zip(contents.selected, contents.outline.numbers(), strict=True):
        ancestors[len(path)] = node
        if not (summary := suspects.get(number)):
            continue
        parent = ancestors[len(path) - 1]
        for kind, finding_type in NON_FINITE.items():
            if not getattr(summary, kind) or _is_packed(path, parent):
                continue
            role = roles.role(kind, path, node, parent, summary)
            severity, hint = _BY_ROLE.get(role) or ("warning", _data_hint(kind, path))
            if _is_masked(node, parent):
                severity, hint = _MASKED
            first = _first_index(contents.outline, number, node, kind)
            message = _describe(kind, summary, first)
            if parameter := contents.structure.parameter_at(path):
                message += f", in the state of {parameter}"
            if severity != "note" and _may_have_overflowed(node, summary):
                is_model = role in ("weight", "statistic")
                message += "; it probably overflowed float16" if is_model else ""
                hint = f"{_FLOAT16_LIMIT} {_EXPORT_AGAIN if is_model else hint}"
            yield finding_type(message, path, severity=severity, hint=hint, index=first or None)


@check
def non_finite_metrics(checkpoint: Checkpoint) -> Iterator[Finding]:
    for name, value in checkpoint.all_metrics.items():
        if math.isnan(value) or (math.isinf(value) and not metric_names.is_running_extreme(name)):
            finding_type = NAN if math.isnan(value) else INF
            yield finding_type(f"this metric is {value}", (name,), hint=_BAD_METRIC)


def _suspects(contents: Contents) -> dict[int, Summary]:
    """Return the statistics of each node with a NaN or an Inf, by its number in the outline."""
    from trainvet.contents.outline import summarize_numbers
    from trainvet.stats.summary import Summary

    measured, outline = contents.measured, contents.outline
    found = {position: measured.summary(position) for position in measured.non_finite()}
    for number, entry in outline.numbered_others():
        if entry.kind == "value":
            if isinstance(value := entry.start[0], float | complex) and not cmath.isfinite(value):
                found[number] = summarize_numbers([value])
        elif entry.has_non_finite:
            found[number] = entry.numbers
    for number, entry in outline.numbered_others() if found else ():
        if _is_table(outline, entry) and not found.keys().isdisjoint(entry.children):
            found |= dict.fromkeys(entry.children)
            rows = filter(None, (outline[row].numbers for row in entry.children))
            found[number] = reduce(Summary.merge, rows, Summary())
    return {number: summary for number, summary in found.items() if summary}


def _data_hint(kind: NonFinite, path: Path) -> str:
    option = ignore_option(kind, glob_for(path) if path else None)
    return f"If it means {USUAL_MEANING[kind]} here, pass {option}. If not, find what wrote it."


def _may_have_overflowed(node: Node, summary: Summary) -> bool:
    """A cast gives Inf and never NaN."""
    return isinstance(node, Tensor) and node.dtype == "float16" and not summary.nan


def _is_packed(path: Path, parent: Node) -> bool:
    """For FSDP, bitsandbytes stores 4-bit codes as floats, some of whose bits then read as NaN."""
    if not (path and isinstance(path[-1], str) and isinstance(parent, Fields)):
        return False
    state = f"{path[-1]}.quant_state.bitsandbytes__"
    return f"{state}nf4" in parent or f"{state}fp4" in parent


def _is_masked(node: Node, parent: Node) -> bool:
    """Whether this is a NumPy masked array's data, and its mask covers every NaN and Inf."""
    if not (isinstance(parent, Fields) and parent.type_name == "numpy.ma.MaskedArray"):
        return False
    mask = parent.get("mask")
    if not (isinstance(node, Tensor) and isinstance(mask, Tensor)):
        return False
    if not mask.has_data or mask.dtype != "bool" or mask.shape != node.shape:
        return False
    import numpy as np

    return all(
        np.logical_or(mask.read(box), np.isfinite(decode(node.element, node.read(box)))).all()
        for box in boxes.split(boxes.full(node.shape), boxes.ELEMENTS_PER_ARRAY)
    )


def _is_table(outline: Outline, entry: Entry) -> bool:
    """A long list of lists gets one finding, as a tensor would, and not one for each row."""
    is_long = entry.kind == "sequence" and len(entry.children) >= _MIN_TABLE_ROWS
    rows = map(outline.other, entry.children)
    return is_long and all(row and row.kind in ("list", "reference") for row in rows)


def _first_index(
    outline: Outline, number: int, node: Node, kind: NonFinite
) -> tuple[int, ...] | None:
    if not (entry := outline.other(number)):
        return outline.tensors.measured.first_index(number, kind)
    if not isinstance(node, Items):
        return None
    from trainvet.contents.outline import first_in_list

    if entry.kind == "list":
        return (first_in_list(node.nodes, kind),)
    rows = (outline[child] for child in entry.children)
    row = next(row for row in rows if row.numbers and getattr(row.numbers, kind))
    index = int(str(row.path[-1]))
    return (index, first_in_list(node[index].nodes, kind))


def _describe(kind: NonFinite, summary: Summary, first: tuple[int, ...] | None) -> str:
    number = summary.nan if kind == "nan" else summary.inf
    what = "NaN" if kind == "nan" else "-Inf" if summary.negative_inf == number else "Inf"
    return _message(what, number, summary.total, first)


@lru_cache(256)  # A model that has diverged has thousands of tensors with the same few.
def _message(what: str, number: int, total: int, first: tuple[int, ...] | None) -> str:
    if total == 1:
        return f"is {what}"
    where = f", first at {list(first)}" if first else ""
    return f"{number:,} {what} in {total:,} values ({percent(number, total)}){where}"
