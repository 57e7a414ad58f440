"""The curves of a log, with its checkpoints and events, as blocks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from trainvet.checkpoints.course import Course
from trainvet.checkpoints.curves import index_at
from trainvet.checkpoints.run import CheckpointRow
from trainvet.core.curves import COLUMN_TITLES, Series
from trainvet.core.text import rounded
from trainvet.findings import Finding
from trainvet.report.blocks import Charts, Curve, Marker, Span
from trainvet.stats.curves.curve_shapes import index_of_lowest, thinned

if TYPE_CHECKING:
    from trainvet.checkpoints.logged_run import LoggedRun

_MAX_OF_A_ROLE = 3
_MAX_UNKNOWN = 6
_MAX_LINES = 12


def log_charts(
    run: "LoggedRun",
    findings: Sequence[Finding] = (),
    course: Course | None = None,
    highlights: Mapping[str, Span] = {},
) -> Charts:
    """`highlights` has a label and a style for some of the course's checkpoints, by file."""
    own = [finding for finding in findings if finding.file in (None, run.file)]
    curves = []
    for series in drawn_series(run):
        markers = [*_checkpoints(series, course, highlights), *_events(series, run, own)]
        parts = run.by_optimizer(series)
        for optimizer, part in parts.items():
            title = COLUMN_TITLES.get(series.name, series.name)
            title += f", optimizer {optimizer}" if len(parts) > 1 else ""
            curves.append(curve_of(part, title)._replace(markers=markers))
    return Charts(curves, _MAX_LINES)


def drawn_series(run: "LoggedRun") -> list[Series]:
    curves = run.curves
    roles = [curves.losses, curves.validation_losses, curves.scores]
    roles += [[curves.gradient_norm] if curves.gradient_norm else [], curves.rates[:1]]
    known = [series for role in roles for series in role[:_MAX_OF_A_ROLE]]
    if curves.losses or run.watched:
        return known
    return list(dict.fromkeys([*known, *list(run.log.series.values())[:_MAX_UNKNOWN]]))


def curve_of(series: Series, title: str) -> Curve:
    points = [(series.steps[index], series.values[index]) for index in thinned(series.values)]
    return Curve(
        title,
        series.axis,
        ys=[value for _, value in points],
        xs=[step for step, _ in points],
        tips=[f"{series.axis} {step:,.10g}: {rounded(value, 6)}" for step, value in points],
        is_by_step=True,
    )


def _checkpoints(
    series: Series, course: Course | None, highlights: Mapping[str, Span]
) -> Iterator[Marker]:
    if course:
        for row in course.rows:
            if (before := course.placing(row, series)) is not None:
                yield Marker(_x_of(row, series, before), *highlights.get(row.file, ("", "")))


def _x_of(row: CheckpointRow, series: Series, before: int) -> float:
    """Its own step, if that lies between the values around it, and so counts as they do."""
    steps, own = series.steps, row.epoch if series.axis == "epoch" else row.step
    last = steps[max(before - 1, 0)]
    end = steps[before] if before < len(steps) else last + (last - steps[max(before - 2, 0)])
    return own if own is not None and (last if before else 0) <= own < end else last


def _events(series: Series, run: "LoggedRun", findings: Sequence[Finding]) -> Iterator[Marker]:
    first = {finding.code: finding for finding in reversed(findings)}
    if (found := run.divergence) and not found.is_doubtful:
        source, index = found.start
        is_same_axis = source.steps[-1] <= 2 * series.steps[-1] <= 4 * source.steps[-1]
        after = index_at(series, source, index - 1) + 1 if index else 0
        near = series.steps[min(after, len(series) - 1)]
        yield Marker(source.steps[index] if is_same_axis else near, "diverged", "error", True)
        return
    step = first["spike"].step if "spike" in first and series.axis == "step" else None
    if step is not None and series.steps[0] <= step <= series.steps[-1]:
        yield Marker(step, "spike", "warning", True)
    is_overfit = "overfit" in first and series in run.curves.validation_losses
    if is_overfit and (lowest := index_of_lowest(series.values)) is not None:
        yield Marker(series.steps[lowest], "lowest", "note", True)
