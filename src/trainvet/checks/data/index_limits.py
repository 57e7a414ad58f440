"""Labels and token ids that the script's own loss or embedding cannot take."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

from trainvet.checks.data.labels import LABEL_RANGE
from trainvet.checks.data.per_sample import findings_of
from trainvet.core.dtypes import decode
from trainvet.core.text import count, listing, rounded
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.index_limits import IndexLimit
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.sample import Sample

TOKEN_RANGE = FindingType(
    "token-range",
    "error",
    cause="A token id or a position is beyond the embedding that looks it up.",
    cure="Give the embedding a row for every id, or map the ids into its range.",
    warning="it is beyond the tokenizer, and the embedding is not known",
    note="the tokenizer is larger than the embedding, but no sample that was read has such a token",
)
_Seen = Enum("_Seen", "IN_SAMPLE IN_BATCH")


def out_of_range(limit: IndexLimit, wrong: Sequence[float]) -> Finding:
    """Return the finding for these sorted values. Its message completes "sample 3 ..."."""
    if limit.is_binary:
        worst = rounded(max(wrong[0], wrong[-1], key=lambda value: abs(value - 0.5)))
        hint = (
            "Map the targets to 0 and 1, as `y == 2` or `mask / 255` do, and do not normalise them."
        )
        return LABEL_RANGE(f"has target {worst}, and a binary loss takes only 0 to 1", hint=hint)
    values = sorted(set(map(int, wrong)))
    layer = f"`{limit.layer}`" if limit.layer else "the embedding"
    valid = f"0 to {limit.size - 1:,}"
    if limit.kind == "position":
        message = f"needs position {values[-1]:,}, and {layer} has only {valid}"
        hint = f"The position embedding is too short. Truncate to {limit.size:,}, or enlarge it."
        return TOKEN_RANGE(message, hint=hint)
    shown = listing([f"{n} ({limit.tokens[n]!r})" if n in limit.tokens else str(n) for n in values])
    if limit.kind == "label":
        taker = limit.layer or "the loss"
        message = f"has label {shown}, and {taker} gets {count(limit.size, 'class')}, {valid}"
        return LABEL_RANGE(message, hint=_label_hint(limit, values))
    message = f"has token {shown}, and {layer} has {count(limit.size, 'row')}, {valid}"
    if values[0] < 0:
        return TOKEN_RANGE(message, hint="Only a loss ignores -100. Pad inputs with a real token.")
    return TOKEN_RANGE(message, hint=_resize_hint(limit))


def _label_hint(limit: IndexLimit, values: Sequence[int]) -> str:
    is_marker = len(values) == 1 and values[0] in (-1, -100, 255) and values[0] != limit.size
    if is_marker and limit.layer:
        return f"If it marks what has no label, mask it out first: {limit.layer} ignores nothing."
    if is_marker:
        return f"If it marks what has no label, give the loss ignore_index={values[0]}."
    if list(values) == [limit.size]:
        return "If the labels count from 1, subtract 1. Otherwise give the head one more class."
    return "Fix the label, or give the head an output for every class."


def _resize_hint(limit: IndexLimit) -> str | None:
    if (limit.tokenizer_size or 0) <= limit.size:
        return None
    return (
        f"The tokenizer has {limit.tokenizer_size:,} tokens. Build the embedding with that many, "
        "or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
    )


@check
def indices_of_sample(sample: Sample) -> Outcomes:
    for limit in sample.options.limits:
        leaf = next((leaf for leaf in sample.leaves if leaf.path == limit.path), None)
        if leaf is None or leaf.values is None or leaf.element.kind not in ("int", "float"):
            continue
        values = limit.part_of(decode(leaf.element, leaf.values))
        wrong = values[limit.is_broken_by(values)].tolist()
        if found := sorted({n for n in wrong if abs(n) < 2**63}):
            seen = _Seen.IN_BATCH if sample.is_batch else _Seen.IN_SAMPLE
            sample.defer(seen, replace(out_of_range(limit, found), path=leaf.path))
    return ()


@check
def indices_of_pass(sample_pass: SamplePass) -> Outcomes:
    groups, in_batches = sample_pass.groups(_Seen.IN_SAMPLE), sample_pass.groups(_Seen.IN_BATCH)
    if sample_pass.source.has_custom_collate:
        # It may fix the values or make them, so a sample is blamed only for a batch that is wrong.
        suspects = {sample for group in in_batches for sample in group.samples}
        groups = [group for group in groups if suspects.issuperset(group.samples)] or in_batches
    yield from findings_of(groups, sample_pass)
    for limit in () if groups else sample_pass.settings.options.limits:
        if hint := _resize_hint(limit):
            message = f"the tokenizer has {count(limit.tokenizer_size or 0, 'token')}, and the"
            yield TOKEN_RANGE(f"{message} embedding {limit.size:,}", severity="note", hint=hint)
