"""The report of `dryload`. The findings name keys in groups; --all and the page list each."""

from collections.abc import Iterator

from trainvet.checks.setup.weight_keys import MAX_CODE_IN_HINT
from trainvet.commands.dryload.result import DryloadResult
from trainvet.commands.scripts.layout import script_sections
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.paths import path_text
from trainvet.core.text import count, percent, rounded
from trainvet.report import blocks
from trainvet.report.blocks import Column, Medium, Paragraph, Report, Row, Section, Table

_MAX_LR_LINES = 6
_NOT_BRIEF = Medium.FULL_TEXT | Medium.PAGE


def layout(result: DryloadResult) -> Report:
    share = percent(result.loaded_values, result.values)
    has_errors = any(finding.severity == "error" for finding in result.findings)
    style = "good" if result.loads_fully else "error" if has_errors else "note"
    source = f", from {path_text(tuple(result.path))}" if result.path else ""
    whole = f"the {'adapter' if result.is_adapter else 'model'}'s {count(result.values, 'value')}"
    text = f" of {whole} would load{source}, with {result.loader}"
    summary = [Paragraph(text, indent=2, lead=(share, style))]
    if result.tied:
        tied = f"Tied, and loaded under another name: {summarize_names(result.tied)}."
        hint = (
            "" if result.accepts_tied else " A plain load_state_dict needs strict=False for that."
        )
        summary.append(Paragraph(tied + hint, "dim"))
    title = f"{result.file or 'a live checkpoint'} → {result.target}"
    return Report(title, summary, _sections(result), headline=(f"{share} would load", style))


def _sections(result: DryloadResult) -> Iterator[Section]:
    rows = [Row(m["key"], text=f"saved {m['saved']}, live {m['live']}") for m in result.mismatched]
    for title, note, code, block in (
        ("missing", "not in the file", "missing-keys", blocks.Names(result.missing)),
        ("unexpected", "not in the model", "unexpected-keys", blocks.Names(result.unexpected)),
        ("mismatched", "", "shape-mismatch", Table([Column("key"), Column("")], rows)),
    ):
        yield Section(title, [block], note, _NOT_BRIEF, key=("code", code))
    if result.rename and len(result.rename["code"]) > MAX_CODE_IN_HINT:
        lines = [Paragraph(line, overflow="break") for line in result.rename["code"].splitlines()]
        yield Section("rename", lines, "with the file's state dict as `state`", _NOT_BRIEF)
    yield Section("next learning rates", [_next_lrs(result)], key=("code", "lr-mismatch"))
    yield Section("assumed", [Paragraph(text, "dim", indent=2) for text in result.assumptions])
    yield Section("tied", [blocks.Names(result.tied)], "loaded under another name", Medium.PAGE)
    yield from script_sections(result)


def _next_lrs(result: DryloadResult) -> blocks.Facts:
    """Parameter groups with the same learning rates share a row."""
    groups: dict[str, list[str]] = {}
    for index, lrs in enumerate(result.next_rates):
        groups.setdefault(", ".join(rounded(lr, 6) for lr in lrs), []).append(str(index))
    rows = [
        Row("all groups" if len(groups) == 1 else f"group {summarize_names(indices)}", text=text)
        for text, indices in groups.items()
    ]
    columns = [Column("group"), Column("")]
    return blocks.Facts(rows, _MAX_LR_LINES, label_style="dim", wraps=True, columns=columns)
