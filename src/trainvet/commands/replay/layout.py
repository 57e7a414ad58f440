"""The report of `replay`. `watch` shows the same sections."""

import linecache
import os
from collections.abc import Iterator
from itertools import product

from trainvet.checks.loop.incidents.diagnosis import whereabouts
from trainvet.commands.replay.run import ReplayResult
from trainvet.commands.scripts.layout import script_sections
from trainvet.core.curves import COLUMN_TITLES
from trainvet.core.text import count, listing, rounded
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.replaying.outcome import Diagnosis, Guilty, Replayed
from trainvet.report import blocks
from trainvet.report.blocks import Block, Facts, Medium, Paragraph, Report, Row, Section
from trainvet.report.thumbnails import sample_thumbnails

_MAX_SAMPLES = 8


def layout(result: ReplayResult) -> Report:
    incident, replayed = result.diagnosis
    assert replayed
    found = Section("replay", _details(replayed, Medium.ANY))
    others = [found, *_evidence(incident, replayed), *script_sections(result)]
    answer = Paragraph(_answer(incident, replayed), "bold")
    return Report(result.incident, [answer], others, has_findings_first=True)


def sections(diagnosis: Diagnosis) -> Iterator[Section]:
    """Yield the sections for `watch`, whose short text leaves out what the finding says."""
    incident, replayed = diagnosis
    if replayed:
        details = _details(replayed, Medium.FULL_TEXT | Medium.PAGE)
        yield Section("replay", [Paragraph(_answer(incident, replayed), indent=2), *details])
    yield from _evidence(incident, replayed)


def _evidence(incident: Incident, replayed: Replayed | None) -> Iterator[Section]:
    if replayed:
        yield Section("samples to blame", _pictures(replayed.guilty), media=Medium.PAGE)
    yield Section(f"before step {incident.step:,}", [blocks.Charts(list(_curves(incident)))])


def _answer(incident: Incident, replayed: Replayed) -> str:
    step = f"Step {incident.step:,}"
    if replayed.reproduced is None:
        return f"{step} could not be run again: {replayed.untried}."
    outcome = "goes wrong again" if replayed.reproduced else "does not go wrong again"
    return f"{step} {outcome}. {_then_and_now(incident, replayed)}".strip()


def _details(replayed: Replayed, in_full: Medium) -> Iterator[Block]:
    rows = list(_facts(replayed))
    for media, shown in ((in_full, rows), (~in_full, [r for r in rows if r.label == "line"])):
        yield blocks.Only(media, [Facts(shown, label_style="dim", wraps=True)])
    yield from (Paragraph(remark, "dim", indent=2) for remark in _remarks(replayed))


def _then_and_now(incident: Incident, replayed: Replayed) -> str:
    values = {"loss": (replayed.loss_in_run, replayed.loss)}
    is_leap = incident.spike and incident.spike.name == "gradient_norm"
    if is_leap or (incident.kind in ("gradient", "overflow") and not replayed.reproduced):
        values["gradient norm"] = incident.gradient_norm, replayed.gradient_norm
    sentences = []
    for name, (then, now) in values.items():
        if then is not None and now is not None:
            is_same = rounded(then, 5) == rounded(now, 5)
            before = "as in the run" if is_same else f"and was {rounded(then, 5)} in the run"
            sentences.append(f"Its {name} is {rounded(now, 5)}, {before}.")
    return " ".join(sentences)


def _facts(replayed: Replayed) -> Iterator[Row]:
    if cause := replayed.cause:
        origin = cause.origin
        path = os.path.abspath(origin.file)
        linecache.checkcache(path)  # The script may have been edited since an earlier replay.
        source = linecache.getline(path, origin.line).strip()
        facts = {
            "phase": origin.phase,
            "operation": origin.op,
            "module": origin.module,
            "line": f"{origin.place}  {source}".strip(),
            "given": ", ".join(rounded(value, 8) for value in cause.operands),
        }
        yield from (Row(label, text=text) for label, text in facts.items() if text)
    if replayed.rank is not None:
        yield Row("rank", text=str(replayed.rank))
    for guilty in replayed.guilty[:_MAX_SAMPLES]:
        place = f"row {guilty.row} of the batch"
        where = whereabouts(guilty) or place
        text = place if guilty.sample is None else f"{guilty.sample}, {where}"
        yield Row("sample", text=text)
    if rest := replayed.guilty[_MAX_SAMPLES:]:
        yield Row("", text=f"and {count(len(rest), 'other')}")


def _remarks(replayed: Replayed) -> Iterator[str]:
    if replayed.reproduced is False:
        yield (
            "If you have changed the code, the change cures this step. Otherwise the fault hangs "
            "on something that an incident does not hold, such as a counter in the script."
        )
    if replayed.needs_its_step:
        yield "It does so only once the loop has come to that step, so other state plays a part."
    if replayed.has_other_data and replayed.guilty:
        yield (
            "The dataset has another length now. A replay uses the batch and the indices of the "
            "run, so it cannot show that dropping a sample helps."
        )
    if replayed.hidden:
        folders = listing([os.path.relpath(folder) for folder in replayed.hidden])
        yield f"The script refuses to start while {folders} exists, so the replay hid that from it."
    if replayed.misfits:
        yield f"These do not fit the incident, and kept their values: {listing(replayed.misfits)}."


def _pictures(guilty: tuple[Guilty, ...]) -> Iterator[Block]:
    drawn = [
        (panel, found)
        for found in guilty
        for panel in sample_thumbnails({(name,): array for name, array in found.arrays})
    ]
    yield blocks.Pictures(
        [panel for panel, _ in drawn],
        [("sample", found.sample) for _, found in drawn],
        [f"{_name(found)}, field {panel.name}" for panel, found in drawn],
        files=[found.file for _, found in drawn],
        cards=[[number] for number in range(len(drawn))],
    )


def _name(guilty: Guilty) -> str:
    return f"Row {guilty.row}" if guilty.sample is None else f"Sample {guilty.sample}"


def _curves(incident: Incident) -> Iterator[blocks.Curve]:
    optimizers = sorted({point.optimizer for point in incident.curve})
    for optimizer, (name, title) in product(optimizers, COLUMN_TITLES.items()):
        own = (point for point in incident.curve if point.optimizer == optimizer)
        values = {p.step: value for p in own if (value := getattr(p, name)) is not None}
        if len(set(values.values())) > 1:
            title += f", optimizer {optimizer}" if optimizers[1:] else ""
            # A sparkline of the few steps at which the weights are read would mislead.
            media = Medium.PAGE if name == "weight_norm" else Medium.ANY
            ys, xs = [*values.values()], [*values]
            yield blocks.Curve(title, "step", ys, xs, media=media, is_by_step=True)
