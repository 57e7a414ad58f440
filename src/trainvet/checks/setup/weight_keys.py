"""Saved weights that the model lacks, and the model's that are missing or of another shape."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainvet.checks.files.damage import NO_DATA
from trainvet.checks.files.weights import EMPTY_WEIGHTS
from trainvet.checks.setup.resume_limits import unbuilt_layers
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, listing, percent
from trainvet.findings import FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.setups.checkpoint_match import CheckpointMatch
    from trainvet.setups.groups import Shape
    from trainvet.setups.weight_match import WeightMatch
    from trainvet.setups.weight_renames import SuggestedRename

MISSING_KEYS = FindingType(
    "missing-keys",
    "error",
    cause="The file lacks weights of the model. If a rename would help, the hint has its code.",
    cure="A strict load fails, and strict=False says nothing. Check the model's version and size.",
    note="the loader is meant to leave them, as `from_pretrained` does a new head, or `check` "
    "sees that whole layers were filtered out",
)
UNEXPECTED_KEYS = FindingType(
    "unexpected-keys",
    "warning",
    cause="The file has weights that the model does not.",
    cure="A strict load fails, and strict=False drops them. Check the model's version and size.",
    note="they are the head of another task, which `from_pretrained` drops, or `check` sees a "
    "wrapper's prefix",
)
SHAPE_MISMATCH = FindingType(
    "shape-mismatch",
    "error",
    cause="A saved weight has another shape than the model's, or is no dense tensor.",
    cure="torch refuses these even with strict=False. Build the model at the saved size.",
    note="the target has loaded this folder with `from_pretrained`, and resized its head or its "
    "vocabulary",
)
_POP_KEYS = "leave them out: pop them from the state dict, and load it with strict=False"
_LOAD_WEIGHTS = "leave them out: trainvet.training.load_weights(model, path, strict=False)"
_EMBEDDING = re.compile(r"emb|\b(wte|wpe|shared|lm_head)\b")
MAX_CODE_IN_HINT = 1500  # characters
_MAX_SHAPE_CHANGES = 3
_MIN_SHARE_KEPT = 0.8


@check
def not_gathered(match: CheckpointMatch) -> Outcomes:
    weights = match.rename.result if match.rename else match.weights
    if names := [*weights.ungathered, *weights.flat_parameters]:
        message = (
            f"{count(len(names), 'tensor')} saved empty or flattened: {summarize_names(names)}"
        )
        yield EMPTY_WEIGHTS(message, weights.path)


@check
def missing_keys(match: CheckpointMatch) -> Outcomes:
    weights, rename = match.weights, match.rename
    yield from weights.skipped
    yield from unbuilt_layers(match.setup)
    if match.has_lost_weights or weights.flat_parameters:  # another finding says where they are
        return
    if new := [name for name in weights.missing if name in match.intended]:
        message = f"{count(len(new), 'key')} not in the file, as {match.loader.name} allows"
        hint = "They stay as the model is built. A new head needs training before it is used."
        yield MISSING_KEYS(
            f"{message}: {summarize_names(new)}", weights.path, severity="note", hint=hint
        )
    if not (missing := [name for name in weights.missing if name not in match.intended]):
        return
    message = f"{count(len(missing), 'key')} would stay as initialised: {summarize_names(missing)}"
    if rename:
        new_names = {id(node): name for name, node in rename.result.saved.items()}
        old_names = {new_names.get(id(node)): name for name, node in weights.saved.items()}
        if (
            rename.layers
            and not rename.prefix.strip
            and (first := next((n for n in missing if n in old_names), None))
        ):
            message += f"; for {first} the file has a same-shaped {old_names[first]}"
        if wrong := [name for name in weights.matched if old_names.get(name, name) != name]:
            message += f"; and {summarize_names(wrong)} would get another layer's weights"
        if left := rename.result.missing:
            message += f"; after the rename, still {summarize_names(left)}"
    cure = _rename_hint(rename) if rename else match.loader.missing_hint
    yield MISSING_KEYS(message, weights.path, hint=cure)


def _rename_hint(rename: SuggestedRename) -> str:
    prefix = rename.prefix
    steps = (
        (prefix.strip, f"stripping the prefix {prefix.strip!r}"),
        (prefix.add, f"adding the prefix {prefix.add!r}"),
        (prefix.inner, f"looking through {listing([repr(name) for name in prefix.inner])}"),
        (rename.keys, f"renaming {count(len(rename.keys), 'key')}"),
        (rename.layers, f"renaming {count(len(rename.layers), 'layer')}"),
    )
    how = " and ".join(text for change, text in steps if change)
    share = percent(*rename.result.values)
    if len(rename.code) > MAX_CODE_IN_HINT:
        return f"{share} loads after {how}. --all and --json have the code for that."
    return f"{share} loads after {how}. With the file's state dict as `state`:\n{rename.code}"


@check
def unexpected_keys(match: CheckpointMatch) -> Outcomes:
    weights = match.weights
    if head := [name for name in weights.unexpected if name in match.intended]:
        message = f"{count(len(head), 'key')} for another task would be dropped"
        hint = "That is usual when a pretrained model gets a new head."
        yield UNEXPECTED_KEYS(
            f"{message}: {summarize_names(head)}", weights.path, severity="note", hint=hint
        )
    explained = {*match.intended, *weights.flat_parameters}
    if keys := [name for name in weights.unexpected if name not in explained]:
        message = f"the model has no place for {count(len(keys), 'key')}: {summarize_names(keys)}"
        yield UNEXPECTED_KEYS(message, weights.path, hint=_unexpected_hint(match, keys))


def _unexpected_hint(match: CheckpointMatch, keys: list[str]) -> str | None:
    if match.setup.why_no_layers:
        return "They may belong to layers that the model builds later, and then they load."
    if match.rename and not match.rename.result.unexpected:
        return "The rename above places them all."
    if all(key in match.weights.plain_values for key in keys):
        return "They are no tensors, and a strict load fails on them. Pop them before loading."
    return match.loader.unexpected_hint


@check
def shape_mismatch(match: CheckpointMatch) -> Outcomes:
    weights = match.rename.result if match.rename else match.weights
    if not weights.mismatched or weights.ungathered:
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
    if match.intended.issuperset(weights.mismatched):
        hint = "The target has loaded this folder, and resized these. What is new needs training."
        yield SHAPE_MISMATCH(message, weights.path, severity="note", hint=hint)
    else:
        yield SHAPE_MISMATCH(message, weights.path, hint=_shape_hint(match, weights))


def _shape_hint(match: CheckpointMatch, weights: WeightMatch) -> str | None:
    """Leaving weights out is advised only where a head is being replaced."""
    if match.loader.shape_hint:
        return match.loader.shape_hint
    if all(_is_rearranged(*shapes) for shapes in weights.mismatched.values()):
        return "They have the right number of values. Transpose or reshape them before loading."
    kinds = {name: type(match.loader.layer_of(weights.live[name])) for name in weights.mismatched}
    is_embedding = [_EMBEDDING.search(f"{n} {kind.__name__}".lower()) for n, kind in kinds.items()]
    if all(is_embedding):
        return (
            "Build the model at the saved size, load, and then resize: that keeps what it learnt."
        )
    is_one_layer = len({name.rpartition(".")[0] for name in weights.mismatched}) == 1
    is_small_part = weights.fraction >= _MIN_SHARE_KEPT or (is_one_layer and weights.matched)
    if any(is_embedding) or not is_small_part:
        return None
    # load_weights neither renames nor runs hooks, so it would leave out more.
    is_as_saved = all(isinstance(weights.saved[name], Tensor) for name in weights.matched)
    by_torch = _LOAD_WEIGHTS if is_as_saved and not match.rename else _POP_KEYS
    new_head = match.loader.new_head_hint or by_torch
    return f"Loading refuses these. Build the model at the saved size or, to fine-tune, {new_head}."


def _is_rearranged(saved: Shape, live: Shape) -> bool:
    """Such as a Linear's weight and that of a 1x1 convolution, or of GPT-2's Conv1D."""
    return sorted(n for n in saved if n != 1) == sorted(n for n in live if n != 1)


@check
def not_dense(match: CheckpointMatch) -> Outcomes:
    if names := match.weights.uncopyable:
        message = f"{count(len(names), 'key')} saved sparse or as a plain number"
        hint = "torch refuses these. Convert them first, with to_dense() or torch.tensor()."
        yield SHAPE_MISMATCH(f"{message}: {summarize_names(names)}", match.weights.path, hint=hint)


@check
def saved_from_meta(match: CheckpointMatch) -> Outcomes:
    nodes = ((name, match.weights.saved[name]) for name in match.weights.matched)
    if empty := [n for n, node in nodes if isinstance(node, Tensor) and node.device == "meta"]:
        message = f"{count(len(empty), 'key')} saved from the meta device: {summarize_names(empty)}"
        hint = "They hold no values. Save the model after its weights are in place."
        yield NO_DATA(message, match.weights.path, hint=hint)
