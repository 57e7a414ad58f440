"""A checkpoint whose weights are absent, empty, untrained, or there twice with other values."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.contents.index import FileIndex
from trainvet.conventions import checkpoint_keys
from trainvet.conventions.name_words import path_words
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, rounded
from trainvet.core.tree import Document, Duplicate, Fields
from trainvet.core.urls import file_name
from trainvet.findings import Finding, FindingType, check

if TYPE_CHECKING:
    from trainvet.checkpoints.checkpoint import Checkpoint
    from trainvet.checkpoints.models.folder import SummaryOf
    from trainvet.contents.extraction import Extraction
    from trainvet.contents.measured import Contents
    from trainvet.stats.summary import Summary

NO_WEIGHTS = FindingType(
    "no-weights",
    "error",
    cause="A checkpoint folder has no model, or a model was saved as an empty state dict.",
    cure="Nothing would be loaded from it. Use another checkpoint, and check how it is saved.",
    warning="the folder has files that trainvet did not open, which may be the weights",
)
EMPTY_WEIGHTS = FindingType(
    "empty-weights",
    "error",
    cause="A model's weights are empty or flattened, as ZeRO-3 and FSDP leave them on each rank.",
    cure="They were saved without being gathered. Consolidate the sharded checkpoint, with "
    "zero_to_fp32.py or `accelerate merge-weights`, or save the full state dict.",
)
CONFLICTING_FILES = FindingType(
    "conflicting-files",
    "warning",
    cause="A model's folder holds the files of two saves: a single file beside an index, shards "
    "that no index lists, a `.bin` with other weights than the safetensors, an adapter beside a "
    "whole model, or a tensor with different values in two shards.",
    cure="Which weights are loaded depends on the program. Save the model into an empty folder.",
)
UNTRAINED = FindingType(
    "untrained",
    "warning",
    cause="A saved adapter is as it was initialised, as when every `lora_B` is zero. Or a live "
    "model has no trainable parameter, so training would change nothing.",
    cure="Set requires_grad on what should learn. PeftModel.from_pretrained freezes its adapter "
    "unless it is given is_trainable=True.",
    error="the target has an optimizer",
)
STALE_EMA = FindingType(
    "stale-ema",
    "warning",
    cause="By its decay and the step, a moving average is still mostly its initial weights.",
    cure="Evaluate the model's own weights for now. For a run this short, lower the decay or warm "
    "it up, as with min(decay, (1 + step) / (10 + step)).",
    note="the weights cannot confirm it: in `info`, or if training began from pretrained ones",
)
_NEW_ADAPTER = (
    "It got no update, or a fresh copy was saved. Check that its parameters require gradients and "
    "are in the optimizer, and that get_peft_model was not called again before the save."
)
_MODEL_FILE = r"(?i).*(model|adapter|lora|weights).*"
_AMBIGUOUS_KEYS = ("params", "weights")  # also used for settings and for class weights


@check
def no_weights(index: FileIndex) -> Iterator[Finding]:
    document = index.document
    if document.file is None or document.missing or document.unreadable:  # the damage says why
        return
    if document.model_paths == [] and document.unopened:
        message = f"no weights were read; they may be in {listing(document.unopened)}"
        yield NO_WEIGHTS(message, severity="warning", hint="Try `trainvet show` on that.")
    elif document.model_paths == []:
        yield NO_WEIGHTS("the folder holds no weights")
    for path in document.model_paths or ():
        if not index.has_tensors_in(path):
            yield NO_WEIGHTS(f"{path_text(path) or 'the weights file'} holds no tensor")
    if document.model_paths is not None or index.structure.weights:
        return
    places = [*checkpoint_keys.find(index.root, "weights")]
    if re.fullmatch(_MODEL_FILE, file_name(document.file)):
        places.append(((), index.root))
    for path, node in places:
        is_empty = isinstance(node, Fields) and node.kind == "mapping" and not node
        if is_empty and not any(key in _AMBIGUOUS_KEYS for key in path):
            yield NO_WEIGHTS(f"{path_text(path) or 'the file'} is an empty state dict")


@check
def empty_weights(index: FileIndex) -> Iterator[Finding]:
    for model in index.structure.models:
        if model.is_ungathered and not _is_deepspeed_state(index):
            names = model.ungathered
            states = {
                "are flattened" if model.tensors[n].size else "have no elements" for n in names
            }
            amount = f"{len(names):,} of {count(len(model.tensors), 'tensor')}"
            message = f"{amount} {' or '.join(sorted(states))}: {listing(names, 3)}"
            yield EMPTY_WEIGHTS(message, model.path or None)


def _is_deepspeed_state(index: FileIndex) -> bool:
    """One rank's model states have placeholders by design, and the weights are in other files."""
    return isinstance(index.root, Fields) and "param_shapes" in index.root


@check
def conflicts_in_folder(index: FileIndex) -> Iterator[Finding]:
    return _conflicts(index.document)


@check
def conflicts_in_extraction(extraction: Extraction) -> Iterator[Finding]:
    return _conflicts(extraction.document)


def _conflicts(document: Document) -> Iterator[Finding]:
    for file, by in document.shadowed:
        yield CONFLICTING_FILES(
            f"{by} and {file} are from different saves",
            hint=f"transformers loads {by}, which is what was read here. Other programs follow the "
            "index. Delete the older of the two.",
        )
    if differing := next(filter(_differs, document.duplicates), None):
        name, (used, other), _ = differing
        more = len(document.duplicates) - 1
        also = f"; the shards share {count(more, 'more name')}" if more else ""
        yield CONFLICTING_FILES(f"{name} is in {used}, and with other values in {other}{also}")


def _differs(duplicate: Duplicate) -> bool:
    from trainvet.stats.pairs.comparing import compare_tensors
    from trainvet.stats.pairs.difference import Tolerance

    first, second = duplicate.tensors
    if first.shape != second.shape:
        return True
    return compare_tensors([(first, second)], Tolerance())[0].differs


@check
def untrained_adapter(contents: Contents) -> Iterator[Finding]:
    """A live adapter is left alone, since it is rightly new before training."""
    if not (contents.document.file and contents.measured.constant()):
        return
    from trainvet.checkpoints.models.adapters import Adapter

    for weights in contents.structure.models:
        neutral = list(Adapter(weights, {}, {}).neutral_tensors())
        if neutral and all(_is_constant(contents.summary_of(t), value) for _, t, value in neutral):
            name, _, value = neutral[0]
            which = f"each of its {len(neutral):,} {name}" if neutral[1:] else f"its one {name}"
            message = f"{which} is still {value}, so the adapted layers change nothing"
            yield UNTRAINED(message, weights.path or None, hint=_NEW_ADAPTER)


def _is_constant(summary: Summary | None, value: float) -> bool:
    return bool(summary and summary.finite == summary.total and summary.min == summary.max == value)


@check
def stale_average_in_contents(contents: Contents) -> Iterator[Finding]:
    if any("ema" in path_words(weights.path) for weights in contents.structure.weights):
        from trainvet.checkpoints.checkpoint import Checkpoint

        yield from stale_average(Checkpoint(contents.document), contents.summary_of)


def stale_average(checkpoint: Checkpoint, summary_of: SummaryOf | None = None) -> Iterator[Finding]:
    from trainvet.checkpoints.averages import average_of

    average = average_of(checkpoint)
    if average is None or average.initial_share <= 0.5:
        return
    model = next((m for m in checkpoint.structure.models if m is not average.weights), None)
    has_followed = average.has_followed(model, summary_of) if summary_of and model else False
    if has_followed:
        return
    share = min(int(100 * average.initial_share), 99)
    instead = f" The trained ones are in {path_text(model.path)}." if model and model.path else ""
    yield STALE_EMA(
        f"after {average.updates:,} updates with a decay of {rounded(average.decay, 6)}, it is "
        f"{share}% its initial weights, unless the decay was warmed up",
        average.weights.path,
        severity="warning" if summary_of and has_followed is False else "note",
        hint=STALE_EMA.cure + instead,
    )
