"""What went wrong in merging an adapter, which `diff --adapter` reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from trainvet.conventions.layer_names import summarize_names
from trainvet.core.text import count, rounded
from trainvet.findings import Finding, FindingType, Skipped

if TYPE_CHECKING:
    from trainvet.checkpoints.models.merges import Outcome

WRONG_MERGE = FindingType(
    "wrong-merge",
    "error",
    cause="`diff --adapter` finds that the merged weights are not the base's plus the adapter's "
    "update: it is missing, doubled or of another scale, or other weights changed.",
    cure="Load the base model afresh, load the adapter once with its own adapter_config.json, and "
    "save what `merge_and_unload()` returns.",
    warning="the merge is right, but the stored dtype rounded over a quarter of the update away",
)
_OTHER_BASE = (
    "Check that A is the base that was merged into, unquantized, and that this is the adapter."
)
_HINTS = {
    "rounded": "Merge and save in float32, or load the adapter beside the base without merging.",
    "other": _OTHER_BASE,
    "misfit": _OTHER_BASE,
}


def merge_outcomes(
    layers: Mapping[str, Outcome], others_changed: Sequence[str]
) -> Iterator[Finding | Skipped]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, outcome in layers.items():
        groups.setdefault((outcome.state, outcome.reason), []).append(name)
    for (state, reason), names in groups.items():
        number = count(len(layers), "adapted tensor")
        which = number if len(names) == len(layers) else f"{len(names):,} of {number}"
        if state == "unknown":
            yield WRONG_MERGE.skipped(f"{summarize_names(names)}: {reason}")
        elif state != "merged":
            what = _what_happened(state, [layers[name].share or 0.0 for name in names])
            yield WRONG_MERGE(
                f"{what} {which}: {summarize_names(names)}",
                severity="warning" if state == "rounded" else "error",
                hint=_HINTS.get(state),
            )
    if others_changed:
        message = f"{count(len(others_changed), 'tensor')} changed that the adapter does not touch"
        yield WRONG_MERGE(f"{message}: {summarize_names(others_changed)}", hint=_OTHER_BASE)


def _what_happened(state: str, shares: list[float]) -> str:
    if state == "rounded":
        from statistics import median  # slow to import

        return f"rounding to the stored dtype left {max(median(shares), 0):.0%} of the update in"
    if state == "scaled":
        if all(abs(share - 2) < 0.1 for share in shares):
            return "the adapter was merged twice, or with twice its alpha, into"
        if all(abs(share + 1) < 0.1 for share in shares):
            return "A and B may be swapped: the adapter's update was taken out of"
        low, high = rounded(min(shares), 2), rounded(max(shares), 2)
        times = low if low == high else f"{low} to {high}"
        return f"the adapter was merged at {times} times its scale into"
    return {
        "unmerged": "the adapter was not merged into",
        "other": "something other than the adapter's update changed",
        "misfit": "the adapter does not fit the shape of",
    }[state]
