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
from trainvet.loaders.sample_pass.recorder import SampleOptions
from trainvet.loaders.sample_pass.totals import SamplePass

_LEAST_USUAL = 0.75  # the share of one shape, below which a field is ragged by design


def require_matches(rules: SampleOptions, sample_pass: SamplePass) -> None:
    """An option that names nothing would pass for a check that found nothing."""
    fields = [*sample_pass.fields.values(), *sample_pass.batch_fields.values()]
    names = listing(list(dict.fromkeys(path_text(field.path) for field in fields)), 20)
    for globs, role in ((rules.labels, "label"), (rules.inputs, "input")):
        if fields and globs and not any(field.role == role for field in fields):
            message = f"--{role} {listing(globs.patterns)} matches no field"
            raise NoMatchError(message, f"The fields are: {names}.")
    if fields and rules.names and not any(field.path[:1] == (rules.names[0],) for field in fields):
        message = f"--names needs a tuple of {count(len(rules.names), 'slot')}"
        raise UsageError(message, f"The fields are: {names}.")


def judge(surveyor: Surveyor, sample_pass: SamplePass, found: Outcomes) -> None:
    size = surveyor.source.dataset_len
    if not sample_pass.is_complete:
        total = f" of {sample_pass.total:,}" if sample_pass.total else ""
        why = sample_pass.cut_short or "--samples all reads the rest"
        found.skip(f"{sample_pass.checked:,}{total} were read; {why}", "samples")
    elif (
        sample_pass.is_drawn
        and size
        and (drawn := sample_pass.distinct + sample_pass.checked - len(sample_pass.inputs)) < size
    ):
        found.skip(f"in this epoch the sampler drew {drawn:,} of the dataset's {size:,}", "samples")
    if surveyor.context is None:
        found.skip("samples were read in this process", "worker-crash", "timeout")
    for what in sorted(sample_pass.unread):
        found.skip(what, "values")
    _labels(surveyor.rules, sample_pass, found)
    if surveyor.source.lacks_collate_fn:
        _ragged(sample_pass, found)
    found.findings += sample_pass.ledger.findings(sample_pass.checked)
    faulty = list(_value_ranges(sample_pass.fields.values(), ""))
    found.findings += faulty or _value_ranges(sample_pass.batch_fields.values(), " after collating")


def _ragged(sample_pass: SamplePass, found: Outcomes) -> None:
    """Samples that mostly differ, or that torch cannot stack at all, are meant for a collate_fn."""
    ragged = [
        (field.path, "")
        for field in sample_pass.fields.values()
        if max(field.forms.values()) < _LEAST_USUAL * field.count or ANY_ITEM in field.path
    ]
    ledger = sample_pass.ledger
    kinds: list[tuple[Path | None, str]] = [*ragged, (None, "batch")] if ragged else []
    if ledger.count("collate-error", None, "alone") > sample_pass.checked / 2:
        kinds.append((None, "alone"))
    if sum(ledger.forget("collate-error", *kind) for kind in kinds):
        found.skip("the samples need a collate_fn, so give your DataLoader", "collate-error")


def _labels(rules: SampleOptions, sample_pass: SamplePass, found: Outcomes) -> None:
    ledger = sample_pass.ledger
    labels = [
        f
        for f in (*sample_pass.fields.values(), *sample_pass.batch_fields.values())
        if f.role == "label"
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
