"""The report of `compare` on several runs."""

from collections.abc import Iterator

from trainvet.checkpoints.curves import Curves
from trainvet.commands.compare.result import CompareResult
from trainvet.conventions.name_words import word_set
from trainvet.core.curves import COLUMN_TITLES, Series
from trainvet.core.file_names import common_folder
from trainvet.core.text import count, rounded
from trainvet.report.blocks import (
    Cell,
    Charts,
    Column,
    Curve,
    Paragraph,
    Report,
    Row,
    Section,
    Table,
    number,
)
from trainvet.report.curves import curve_of
from trainvet.report.values import value_text
from trainvet.stats.curves.curve_shapes import index_of_lowest

_OUTCOMES = ("diverged", "stalled", "overfit")
_MAX_SETTINGS = 20
_MAX_CURVES = 6
_MAX_VALUE_WIDTH = 32


def layout_of_runs(result: CompareResult) -> Report:
    folder = common_folder(list(result.runs))
    runs = {name.removeprefix(folder).rstrip("/"): run for name, run in result.runs.items()}
    total = count(len(runs), "run")
    summary, headline = [Paragraph(f"{total}, side by side")], None
    if best := result.best:
        label = best.file.removeprefix(folder)
        text = f"{label}, with {best.metric} {rounded(best.value, 6)} ({best.reason})."
        summary.append(Paragraph(text, indent=2, lead=("Best: ", "good")))
        headline = f"Best: {label}", "good"
    elif result.checkpoints:
        text = f"none can be named, since {result.why_no_best}."
        summary.append(Paragraph(text, indent=2, lead=("Best: ", "bold")))
    sections = [
        Section("runs", [_table(result, runs)], has_text_title=False),
        Section("curves", [Charts(list(_curves(runs, result)), _MAX_CURVES)], has_text_title=False),
        Section("settings that differ", _settings(result, folder)),
    ]
    return Report(
        folder or total, summary, sections, bool(folder), headline, folder, has_findings_first=True
    )


def _table(result: CompareResult, runs: dict[str, CompareResult]) -> Table:
    metric = result.best.metric if result.best else ""
    columns = [Column("run"), Column("checkpoints", True, True, 1), Column("best")]
    columns += [Column(metric, True), Column("last loss", True, False, 3)]
    columns += [Column("lowest validation loss", True, False, 2), Column("outcome")]
    rows = []
    for (label, run), name in zip(runs.items(), result.runs, strict=True):
        best, curves = run.best, _main_curves(run)
        loss = curves.losses[0].values[-1] if curves and curves.losses else None
        cells: list[Cell] = [
            number(len(run.checkpoints) or None),
            _own_name(best.file, run) if best else "",
            number(best.value if best and best.metric == metric else None),
            number(loss),
            number(_lowest_validation(curves, metric)),
            _outcome(run),
        ]
        is_best = bool(best and result.best and best.file == result.best.file)
        style = "good" if is_best else "error" if run.has_diverged else ""
        rows.append(Row(label, cells, style=style, key=("file", name)))
    return Table(columns, rows, has_markers=True, long_labels="cut")


def _outcome(run: CompareResult) -> str:
    """A note of `diverged` may be about a rise that is meant."""
    codes = (f.code for f in run.findings if (f.code, f.severity) != ("diverged", "note"))
    return ", ".join(code for code in dict.fromkeys(codes) if code in _OUTCOMES)


def _own_name(file: str, run: CompareResult) -> str:
    return file.removeprefix(common_folder([row.file for row in run.checkpoints]))


def _main_curves(run: CompareResult) -> Curves | None:
    """Of a run that was started several times, the longest part."""
    every = [course.curves for course in run.courses]
    return max(every, key=lambda c: sum(map(len, c.losses + c.validation_losses)), default=None)


def _lowest_validation(curves: Curves | None, metric: str) -> float | None:
    for series in curves.validation_losses[:1] if curves else ():
        if series.name != metric and (index := index_of_lowest(series.values)) is not None:
            return series.values[index]
    return None


def _curves(runs: dict[str, CompareResult], result: CompareResult) -> Iterator[Curve]:
    """Runs share a chart where a series has the same role and the same axis."""
    charts: dict[tuple[str, str], dict[str, Series]] = {}
    for label, run in runs.items():
        if curves := _main_curves(run):
            for role, series in _by_role(curves, result.best.metric if result.best else None):
                charts.setdefault((role, series.axis), {})[label] = series
    for (role, _), by_run in charts.items():
        names = {series.name for series in by_run.values()}
        title = role if len(names) > 1 else COLUMN_TITLES.get(name := names.pop(), name)
        first, *others = (curve_of(s, title)._replace(label=n) for n, s in by_run.items())
        title += "" if others else f" of {first.label}"
        yield first._replace(title=title, others=others)


def _by_role(curves: Curves, metric: str | None) -> Iterator[tuple[str, Series]]:
    yield from (("loss", series) for series in curves.losses[:1])
    yield from (("validation loss", series) for series in curves.validation_losses[:1])
    # Precision and recall each tell half of the story.
    halves = {"precision", "recall"}
    scores = sorted(
        curves.scores, key=lambda s: (s.name != metric, bool(word_set(s.name) & halves))
    )
    yield from ((series.name, series) for series in scores[:1])
    if curves.gradient_norm:
        yield "gradient norm", curves.gradient_norm
    yield from (("learning rate", series) for series in curves.rates[:1])


def _settings(result: CompareResult, folder: str) -> Iterator[Paragraph | Table]:
    differing = result.settings_that_differ
    if len(differing) < 2:
        return
    names = list(next(iter(differing.values())))
    if not names:
        yield Paragraph("None of those that the checkpoints hold.", "dim", 2)
    columns = [Column("setting"), *(Column(n.removeprefix(folder).rstrip("/")) for n in differing)]
    rows = [Row(name, [_cell(own[name]) for own in differing.values()]) for name in names]
    yield Table(columns, rows, _MAX_SETTINGS, long_labels="cut")


def _cell(value: object) -> str:
    """Paths differ at their ends."""
    text = value_text(value)
    return text if len(text) <= _MAX_VALUE_WIDTH else "…" + text[1 - _MAX_VALUE_WIDTH :]
