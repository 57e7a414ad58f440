"""What follows from a pass over the samples, and what it leaves open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from trainvet.core.errors import TrainvetError
from trainvet.core.findings import Finding, Skipped
from trainvet.core.paths import path_text
from trainvet.core.words import count, figure, listing
from trainvet.loaders import values
from trainvet.loaders.examiner import Rules
from trainvet.loaders.fields import Field
from trainvet.loaders.processes import context_for
from trainvet.loaders.survey import Survey, Surveyor
from trainvet.meaning.images import mistake_in


def require_matches(rules: Rules, survey: Survey) -> None:
    """An option that names nothing would pass for a check that found nothing."""
    fields = [*survey.fields.values(), *survey.batch_fields.values()]
    names = listing(list(dict.fromkeys(path_text(field.path) for field in fields)), 20)
    for globs, role in ((rules.labels, "label"), (rules.inputs, "input")):
        if fields and globs and not any(field.role == role for field in fields):
            message = f"--{role} {listing(globs.patterns)} matches no field"
            raise TrainvetError("no-match", message, f"The fields are: {names}.")
    if fields and rules.names and not any(field.path[:1] == (rules.names[0],) for field in fields):
        message = f"--names needs a tuple of {count(len(rules.names), 'slot')}"
        raise TrainvetError("usage", message, f"The fields are: {names}.")


def of_survey(surveyor: Surveyor, survey: Survey) -> Iterator[Finding | Skipped]:
    if not survey.is_complete:
        total = f" of {survey.population:,}" if survey.population else ""
        why = survey.cut_short or "--samples all reads the rest"
        yield Skipped("samples", f"{survey.checked:,}{total} were read; {why}")
    if context_for(surveyor.feed.loader) is None:
        for check in ("worker-crash", "timeout"):
            yield Skipped(
                check, "here samples are read in this process, unless there are --workers"
            )
    yield from (Skipped("values", what) for what in sorted(survey.unread))
    yield from _labels(surveyor.rules, survey)
    yield from survey.ledger.findings(survey.checked)
    faulty = list(_value_ranges(survey.fields.values(), ""))
    yield from faulty or _value_ranges(survey.batch_fields.values(), " after collating")


def _labels(rules: Rules, survey: Survey) -> Iterator[Skipped]:
    for path in survey.ledger.fields_with(values.SURELY_VOID):
        survey.ledger.forget(path, values.SURELY_VOID)
        survey.ledger.forget(path, values.MAYBE_VOID)
        yield Skipped(
            "label-range", f"{values.VOID} in {path_text(path or ())} was taken for an ignore_index"
        )
    labels = [
        f for f in (*survey.fields.values(), *survey.batch_fields.values()) if f.role == "label"
    ]
    if not labels:
        yield Skipped("label-range", "no field was taken for a label; name one with --label")
    elif rules.classes.number is None:
        yield Skipped("label-range", "the number of classes is not known; pass --classes")
    elif all(field.classes is None for field in labels):
        yield Skipped("label-range", "the labels are not whole numbers, or too many to count")


def _value_ranges(fields: Iterable[Field], when: str) -> Iterator[Finding]:
    for field in fields:
        is_float = any(dtype.startswith(("float", "bfloat")) for dtype in field.dtypes)
        channels = field.channel_summaries
        if is_float and (mistake := mistake_in(channels)):
            low, high = min(c.min for c in channels), max(c.max for c in channels)
            message = f"spans {figure(low, 4)} to {figure(high, 4)}{when}, as if {mistake.what}"
            yield Finding("value-range", "warning", message, mistake.cure, field.path)
