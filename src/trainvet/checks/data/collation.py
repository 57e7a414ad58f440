"""Samples that the collate function cannot join into a batch."""

from functools import partial

from trainvet.checks.data.load_failures import fold_under_first
from trainvet.checks.data.per_sample import findings_of
from trainvet.conventions.field_roles import ANY_ITEM
from trainvet.core.text import shape_text
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.sample_pass.collation import CollateFailure
from trainvet.loaders.sample_pass.observations import Observation, ObservationGroup
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samplers import index_sampler, is_shuffled
from trainvet.loaders.samples.fields import Form

COLLATE_ERROR = FindingType(
    "collate-error",
    "error",
    cause="A sample's shape, type or keys differ from those of its batch.",
    cure="Make the samples alike (resize, or convert to RGB), or pad them in a collate_fn.",
    note="`trace` was given a dataset whose samples need a `collate_fn`",
)
_INSTEAD_OF_NONE = 'Return a value like that of the other samples, such as "", or leave it out.'
_MIN_USUAL_SHARE = 0.75  # of the most common shape; below it, a field is ragged by design


@check
def collate_errors(sample_pass: SamplePass) -> Outcomes:
    groups = sample_pass.groups(CollateFailure)
    for group in sorted(groups, key=lambda group: group.first.fact.how):
        if group.first.fact.how == "first" and not _shuffles(sample_pass):
            continue  # these samples never come first
        if sample_pass.source.lacks_collate_fn and _needs_collate_fn(group, sample_pass):
            yield COLLATE_ERROR.skipped("the samples need a collate_fn, so give your DataLoader")
        else:
            # Samples that differ share the first one's exception, so that one hint is printed.
            first = group.sorted_observations()[0]
            found = list(findings_of([group], sample_pass, partial(_describe, first)))
            yield from fold_under_first(found, sample_pass) if first.fact.failure.cause else found


def _shuffles(sample_pass: SamplePass) -> bool:
    source = sample_pass.source
    return source.is_stream or is_shuffled(index_sampler(source.loader))


def _needs_collate_fn(group: ObservationGroup, sample_pass: SamplePass) -> bool:
    """Whether most samples differ or cannot be stacked, so that they are meant for a collate_fn."""
    if group.first.fact.failure.cause:
        return False
    if group.first.fact.how in ("alone", "first"):
        return group.total > sample_pass.checked / 2
    return any(
        max(field.forms.values()) < _MIN_USUAL_SHARE * field.count or ANY_ITEM in path
        for path, field in sample_pass.fields.items()
        if group.first.field in (path, None)
    )


def _describe(first: Observation, fact: CollateFailure) -> Finding:
    advice, failure = COLLATE_ERROR.cure, fact.failure
    if fact.how == "differs":
        own, usual = _form_text(fact.form, fact.usual), _form_text(fact.usual, fact.form)
        hint = first.fact.failure.hint(f"{advice} Collating raised {first.fact.failure.text}.")
        return COLLATE_ERROR(f"is {own}, the others {usual}", first.field, hint=hint)
    if fact.is_none:
        message = "is None, which cannot be collated"
        when = " when the sample comes first in its batch" if fact.how == "first" else ""
        return COLLATE_ERROR(message + when, fact.path, hint=_INSTEAD_OF_NONE)
    how = "together"
    if fact.how != "together":
        how = "even with itself"
        advice = "Return tensors, numbers or strings, or use a collate_fn that accepts this."
    message = f"cannot be collated {how}: {failure.text}"
    return COLLATE_ERROR(message, fact.path or None, hint=failure.hint(advice))


def _form_text(form: Form | None, other: Form | None) -> str:
    if form is None:
        return "without it"
    dtype, shape = form
    if not shape:
        return dtype
    return shape_text(shape) if other and other[0] == dtype else f"{dtype} {shape_text(shape)}"


def shown_uncollated(reason: str, batch: int) -> Finding:
    """Return the note with which `trace` shows a batch as lists of samples."""
    message = f"torch's default collate function cannot join its samples ({reason})"
    hint = "They are shown as lists. To see them as you train on them, give your DataLoader."
    return COLLATE_ERROR(message, severity="note", hint=hint, batch=batch)
