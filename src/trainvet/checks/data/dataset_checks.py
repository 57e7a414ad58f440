"""What follows from a pass over the samples, and what it leaves open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from trainvet.checks.data import values
from trainvet.checks.data.outcomes import Outcomes
from trainvet.conventions.field_roles import ANY_ITEM
from trainvet.conventions.images import mistake_in
from trainvet.core.errors import NoMatchError, UsageError
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, rounded
from trainvet.core.tree import Path
from trainvet.findings.finding import Finding
from trainvet.loaders.fields import Field
from trainvet.loaders.sample_pass.driver import Surveyor
from trainvet.loaders.sample_pass.recorder import Rules
from trainvet.loaders.sample_pass.totals import Survey

_LEAST_USUAL = 0.75  # the share of one shape, below which a field is ragged by design


def require_matches(rules: Rules, survey: Survey) -> None:
    """An option that names nothing would pass for a check that found nothing."""
    fields = [*survey.fields.values(), *survey.batch_fields.values()]
    names = listing(list(dict.fromkeys(path_text(field.path) for field in fields)), 20)
    for globs, role in ((rules.labels, "label"), (rules.inputs, "input")):
        if fields and globs and not any(field.role == role for field in fields):
            message = f"--{role} {listing(globs.patterns)} matches no field"
            raise NoMatchError(message, f"The fields are: {names}.")
    if fields and rules.names and not any(field.path[:1] == (rules.names[0],) for field in fields):
        message = f"--names needs a tuple of {count(len(rules.names), 'slot')}"
        raise UsageError(message, f"The fields are: {names}.")


def judge(surveyor: Surveyor, survey: Survey, found: Outcomes) -> None:
    size = surveyor.feed.dataset_len
    if not survey.is_complete:
        total = f" of {survey.population:,}" if survey.population else ""
        why = survey.cut_short or "--samples all reads the rest"
        found.skip(f"{survey.checked:,}{total} were read; {why}", "samples")
    elif (
        survey.is_drawn
        and size
        and (drawn := survey.distinct + survey.checked - len(survey.inputs)) < size
    ):
        found.skip(f"in this epoch the sampler drew {drawn:,} of the dataset's {size:,}", "samples")
    if surveyor.context is None:
        found.skip("samples were read in this process", "worker-crash", "timeout")
    for what in sorted(survey.unread):
        found.skip(what, "values")
    _labels(surveyor.rules, survey, found)
    if surveyor.feed.has_our_collate:
        _ragged(survey, found)
    found.findings += survey.ledger.findings(survey.checked)
    faulty = list(_value_ranges(survey.fields.values(), ""))
    found.findings += faulty or _value_ranges(survey.batch_fields.values(), " after collating")


def _ragged(survey: Survey, found: Outcomes) -> None:
    """Samples that mostly differ, or that torch cannot stack at all, are meant for a collate_fn."""
    ragged = [
        (field.path, "")
        for field in survey.fields.values()
        if max(field.forms.values()) < _LEAST_USUAL * field.count or ANY_ITEM in field.path
    ]
    ledger = survey.ledger
    kinds: list[tuple[Path | None, str]] = [*ragged, (None, "batch")] if ragged else []
    if ledger.count("collate-error", None, "alone") > survey.checked / 2:
        kinds.append((None, "alone"))
    if sum(ledger.forget("collate-error", *kind) for kind in kinds):
        found.skip("the samples need a collate_fn, so give your DataLoader", "collate-error")


def _labels(rules: Rules, survey: Survey, found: Outcomes) -> None:
    ledger = survey.ledger
    labels = [
        f for f in (*survey.fields.values(), *survey.batch_fields.values()) if f.role == "label"
    ]
    for field in labels:
        name, seen = path_text(field.path), list(field.classes or ())
        if ledger.forget("label-range", field.path, values.SURELY_VOID):
            ledger.forget("label-range", field.path, values.MAYBE_VOID)
            found.skip(f"{values.VOID} in {name} was taken for an ignore_index", "label-range")
        # Detection counts from 1, and keeps 0 for the background.
        is_from_one = rules.classes.source and 0 not in field.extents and min(seen, default=0) > 0
        if is_from_one and max(seen) == rules.classes.number:
            ledger.forget("label-range", field.path, "")
    misfits = [f for f in labels if ledger.count("label-range", f.path, "") > f.count / 2]
    for field in misfits if not rules.labels and len(misfits) < len(labels) else ():
        ledger.forget("label-range", field.path, "")
        field.role, field.classes = "target", None
        found.skip(
            f"{path_text(field.path)} seems to hold something else; --label checks it",
            "label-range",
        )
    if not labels:
        found.skip("no field was taken for a label; name one with --label", "label-range")
    elif rules.classes.number is None:
        found.skip("the number of classes is not known; pass --classes", "label-range")
    elif all(field.classes is None for field in labels):
        found.skip("the labels are not whole numbers, or too many to count", "label-range")


def _value_ranges(fields: Iterable[Field], when: str) -> Iterator[Finding]:
    for field in fields:
        is_float = any(dtype.startswith(("float", "bfloat")) for dtype in field.dtypes)
        channels = field.channel_summaries
        if is_float and (mistake := mistake_in(channels)):
            low, high = min(c.min for c in channels), max(c.max for c in channels)
            message = f"spans {rounded(low, 4)} to {rounded(high, 4)}{when}, as if {mistake.what}"
            yield Finding("value-range", "warning", message, mistake.cure, field.path)
