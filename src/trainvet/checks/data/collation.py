"""Samples that the collate function cannot join into a batch."""

from functools import partial

from trainvet.checks.data.per_sample import findings_of
from trainvet.conventions.field_roles import ANY_ITEM
from trainvet.core.text import shape_text
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.fields import Form
from trainvet.loaders.sample_pass.collation import FailsAlone, FailsTogether, Mismatch
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.user_code.tracebacks import Failure

COLLATE_ERROR = FindingType(
    "collate-error",
    "error",
    cause="A sample's shape, type or keys differ from those of its batch.",
    cure="Make the samples alike (resize, or convert to RGB), or pad them in a collate_fn.",
    note="`trace` was given a dataset whose samples need a `collate_fn`",
)
_MIN_USUAL_SHARE = 0.75  # of the most common shape; below it, a field is ragged by design


@check
def collate_errors(sample_pass: SamplePass) -> Outcomes:
    alone, together, mismatches = map(sample_pass.groups, (FailsAlone, FailsTogether, Mismatch))
    if sample_pass.source.lacks_collate_fn:
        # Samples that mostly differ, or that torch cannot stack at all, are meant for a collate_fn.
        before = len(alone + together + mismatches)
        if ragged := [
            path
            for path, field in sample_pass.fields.items()
            if max(field.forms.values()) < _MIN_USUAL_SHARE * field.count or ANY_ITEM in path
        ]:
            together, mismatches = [], [group for group in mismatches if group.field not in ragged]
        alone = [group for group in alone if group.total <= sample_pass.checked / 2]
        if len(alone + together + mismatches) < before:
            yield COLLATE_ERROR.skipped("the samples need a collate_fn, so give your DataLoader")
    for group in alone + together:
        yield from findings_of(group, sample_pass, _describe_failure)
    for group in mismatches:
        # All share the first one's exception, so that the report prints one hint for them.
        failure = group.sorted_observations()[0].fact.failure
        yield from findings_of(group, sample_pass, partial(_describe_mismatch, failure))


def _describe_failure(fact: FailsAlone | FailsTogether) -> Finding:
    if isinstance(fact, FailsTogether):
        how, advice = "together", COLLATE_ERROR.cure
    else:
        how = "even with itself"
        advice = "Return tensors, numbers or strings, or use a collate_fn that accepts this."
    message = f"cannot be collated {how}: {fact.failure.text}"
    return COLLATE_ERROR(message, hint=fact.failure.hint(advice))


def _describe_mismatch(failure: Failure, fact: Mismatch) -> Finding:
    own, usual = _form_text(fact.form, fact.usual), _form_text(fact.usual, fact.form)
    hint = failure.hint(f"{COLLATE_ERROR.cure} Collating raised {failure.text}.")
    return COLLATE_ERROR(f"is {own}, the others {usual}", fact.field, hint=hint)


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
