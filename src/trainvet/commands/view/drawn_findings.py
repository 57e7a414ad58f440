"""Findings about what is marked in the pictures: NaN, Inf and faulty boxes."""

from collections.abc import Iterator
from dataclasses import replace

from trainvet.checks.data.geometry.boxes import BOX_GEOMETRY
from trainvet.checks.files.non_finite import INF, NAN, non_finite_values
from trainvet.contents.measured import Contents
from trainvet.conventions.field_roles import glob_of_field
from trainvet.core.paths import Globs, glob_for
from trainvet.core.text import count
from trainvet.core.tree import Document
from trainvet.findings import Finding, ignore_option
from trainvet.pictures.sheets import NAN_COLOUR, Panel, Sheet


def drawn_findings(sheet: Sheet, document: Document, batch: int | None) -> list[Finding]:
    return [*_non_finite(sheet, document, batch), *_faulty_boxes(sheet, batch)]


def _non_finite(sheet: Sheet, document: Document, batch: int | None) -> Iterator[Finding]:
    for panel in sheet.panels:
        nan_colour = "magenta" if panel.nan_colour == NAN_COLOUR else "grey"
        marks = (NAN, panel.nan, "NaN", nan_colour), (INF, panel.inf, "Inf", "cyan")
        notes = _harmless(document, panel) if panel.nan or panel.inf else {}
        for finding_type, number, name, colour in marks:
            if number:
                option = ignore_option(finding_type.code, glob_for(panel.path) or None)
                message = f"{number:,} {name} in the tiles drawn, marked in {colour}"
                hint = f"If that is expected, pass {option}."
                finding = finding_type(message, panel.path, hint=hint, batch=batch)
                if note := notes.get(finding.code):
                    finding = replace(finding, severity="note", hint=note.hint)
                yield finding


def _harmless(document: Document, panel: Panel) -> dict[str, Finding]:
    """Return by code what `show` only notes in this field, such as the -Inf of a mask."""
    tree = Document(document.root, document.format)  # without the checksums, which are not read
    findings = list(non_finite_values(Contents(tree, Globs.of(glob_of_field(panel.path) or ()))))
    alarming = {finding.code for finding in findings if finding.severity != "note"}
    return {finding.code: finding for finding in findings if finding.code not in alarming}


def _faulty_boxes(sheet: Sheet, batch: int | None) -> Iterator[Finding]:
    for panel in sheet.panels:
        for labels in (labels for labels in panel.labels if labels.faults):
            # A box that only sticks out may be that of a partly hidden object.
            grave = [box for box in labels.faults if box.fault != "sticks out"]
            first = (grave or labels.faults)[0]
            place = f"in {first.item}, " if first.item else ""
            message = (
                f"{labels.faulty:,} of {count(labels.drawn, 'box')} marked in red, read as "
                f"{labels.format}: {place}{first.text}"
            )
            hint = "`trainvet audit` checks every sample. If they were misread, pass --kind."
            # If most are faulty in a guessed format, they may be in units such as LayoutLM's.
            is_misread = labels.evidence == "values" and 2 * labels.faulty > labels.drawn
            finding = BOX_GEOMETRY(message, labels.path, hint=hint, batch=batch)
            yield finding if grave and not is_misread else replace(finding, severity="note")
