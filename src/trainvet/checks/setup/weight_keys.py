"""Saved weights that the model lacks, and the model's that are missing or of another shape."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.files.damage import NO_DATA
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, listing, percent
from trainvet.findings import FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.setups.checkpoint_match import CheckpointMatch
    from trainvet.setups.weight_match import SuggestedRename

MISSING_KEYS = FindingType(
    "missing-keys",
    "error",
    cause="The file lacks weights of the model. If a rename would help, the hint has its code.",
    cure="A strict load fails, and strict=False says nothing. Check the model's version and size.",
)
UNEXPECTED_KEYS = FindingType(
    "unexpected-keys",
    "warning",
    cause="The file has weights that the model does not.",
    cure="A strict load fails, and strict=False drops them. Check the model's version and size.",
)
SHAPE_MISMATCH = FindingType(
    "shape-mismatch",
    "error",
    cause="A saved weight has another shape than the model's.",
    cure="torch refuses these even with strict=False. Build the model at the saved size or, to "
    "fine-tune, leave them out: trainvet.training.load_weights(model, path, strict=False).",
)
_MAX_SHAPE_CHANGES = 3


@check
def missing_keys(match: CheckpointMatch) -> Outcomes:
    weights, rename, missing = match.weights, match.rename, match.weights.missing
    if not missing:
        return
    message = f"{count(len(missing), 'key')} would stay as initialised: {summarize_names(missing)}"
    if rename:
        new_names = {id(node): name for name, node in rename.result.saved.items()}
        old_names = {new_names.get(id(node)): name for name, node in weights.saved.items()}
        if not weights.prefix and (first := next((n for n in missing if n in old_names), None)):
            message += f"; for {first} the file has a same-shaped {old_names[first]}"
        if wrong := [name for name in weights.matched if old_names.get(name, name) != name]:
            message += f"; and {summarize_names(wrong)} would get another layer's weights"
        if left := rename.result.missing:
            message += f"; after the rename, still {summarize_names(left)}"
    yield MISSING_KEYS(message, weights.path, hint=_rename_hint(rename) if rename else None)


def _rename_hint(rename: SuggestedRename) -> str:
    prefix = rename.prefix
    steps = (
        (prefix.strip, f"stripping the prefix {prefix.strip!r}"),
        (prefix.add, f"adding the prefix {prefix.add!r}"),
        (prefix.inner, f"looking through {listing([repr(name) for name in prefix.inner])}"),
        (rename.layers, f"renaming {count(len(rename.layers), 'layer')}"),
    )
    how = " and ".join(text for change, text in steps if change)
    share = percent(*rename.result.values)
    return f"{share} loads after {how}. With the file's state dict as `state`:\n{rename.code}"


@check
def unexpected_keys(match: CheckpointMatch) -> Outcomes:
    if keys := match.weights.unexpected:
        message = f"the model has no place for {count(len(keys), 'key')}: {summarize_names(keys)}"
        is_fixed = match.rename and not match.rename.result.unexpected
        hint = "The rename above places them all." if is_fixed else None
        yield UNEXPECTED_KEYS(message, match.weights.path, hint=hint)


@check
def shape_mismatch(match: CheckpointMatch) -> Outcomes:
    weights = match.rename.result if match.rename else match.weights
    if not weights.mismatched:
        return
    changes: dict[str, list[str]] = {}
    for name, (saved, live) in weights.mismatched.items():
        sizes = {pair for pair in zip(saved, live, strict=False) if pair[0] != pair[1]}
        was, now = sizes.pop() if len(saved) == len(live) and len(sizes) == 1 else (saved, live)
        changes.setdefault(f"saved {was} against live {now}", []).append(name)
    parts = [f"{summarize_names(names)}: {change}" for change, names in changes.items()]
    if len(parts) > _MAX_SHAPE_CHANGES:
        parts[_MAX_SHAPE_CHANGES:] = [f"and {len(parts) - _MAX_SHAPE_CHANGES:,} more"]
    layer, *others = {name.rpartition(".")[0] for name in weights.mismatched}
    lead = f"{count(len(weights.mismatched), 'key')} of other shape"
    if layer and not others and weights.matched and not weights.missing:
        lead = f"only {layer} differs"
    message = "; ".join([f"after the rename, {lead}" if match.rename else lead, *parts])
    yield SHAPE_MISMATCH(message, weights.path)


@check
def saved_from_meta(match: CheckpointMatch) -> Outcomes:
    nodes = ((name, match.weights.saved[name]) for name in match.weights.matched)
    if empty := [n for n, node in nodes if isinstance(node, Tensor) and node.device == "meta"]:
        message = f"{count(len(empty), 'key')} saved from the meta device: {summarize_names(empty)}"
        hint = "They hold no values. Save the model after its weights are in place."
        yield NO_DATA(message, match.weights.path, hint=hint)
