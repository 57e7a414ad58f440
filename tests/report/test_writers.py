"""The text and HTML writers, on toy blocks."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import trainvet
from trainvet.findings import Ignore, Result, Skipped, common_fields
from trainvet.report import html, text
from trainvet.report.blocks import (
    Bars,
    Charts,
    Column,
    Curve,
    Facts,
    Histogram,
    Marker,
    Medium,
    Names,
    Omitted,
    Only,
    Pair,
    Paragraph,
    Report,
    Row,
    Section,
    Table,
    number,
)
from trainvet.report.links import path_key
from trainvet.report.terminal import Terminal

MARKUP = '</script><b id="x">{{ 7 * 7 }}\x1b[2J\u202e'
TWO = [Column("name"), Column("size", True)]


class ToyResult(Result):
    command = "toy"


def lines(*blocks, sections=(), width=60, all=False):
    terminal = Terminal(width, shows_all=all)
    report = Report("", blocks, sections, has_text_title=False)
    return list(map(terminal.paint, text.draw_report(report, terminal)))


def page(*blocks, sections=(), title="toy", findings=(), skipped=()):
    result = ToyResult(**common_fields([*findings, *skipped], Ignore(())))
    return html.render(Report(title, blocks, sections), result)


def table_rows(document):
    """The first script of a table holds its columns."""
    batches = re.findall(
        r'(?<=</script>\n)<script type="application/json">(.*?)</script>', document
    )
    fields = ("label", "depth", "path", "cells")
    return [dict(zip(fields, row, strict=False)) for text in batches for row in json.loads(text)]


def numbered(count, **fields):
    return [Row(f"row{n}", [number(n)], text=str(n), **fields) for n in range(count)]


def test_a_table_is_aligned_and_has_no_empty_column():
    rows = [Row("a", [number(1200), ""]), Row("longer", [number(0.5), ""])]
    assert lines(Table([*TWO, Column("unused")], rows)) == [
        "  name     size",
        "  a       1,200",
        "  longer    0.5",
    ]


@pytest.mark.parametrize(
    "block",
    [
        lambda count: Table(TWO, numbered(count), limit=3),
        lambda count: Facts(numbered(count), limit=3),
        lambda count: Names([row.label for row in numbered(count)], limit=3),
        lambda count: Charts([Curve(f"row{n}", "step", [1, 2]) for n in range(count)], limit=3),
    ],
)
def test_only_the_short_text_cuts_a_list(block):
    assert re.fullmatch(r"  … 6 more( curves)? \(--all\)", lines(block(9))[-1])
    assert "row3" in lines(block(4))[-1]
    assert "row8" in lines(block(9), all=True)[-1]
    assert "row8" in page(block(9))


def test_flagged_rows_are_kept_beyond_the_limit():
    rows = [*numbered(9), Row("bad", [number(9)], style="error")]
    *_, bad, rest = lines(Table(TWO, rows, limit=3, keeps_flagged=True))
    assert bad.split() == ["bad", "9"] and rest == "  … 6 more, with no findings (--all)"
    many = lines(Table(TWO, numbered(99, style="error"), limit=3, keeps_flagged=True))
    assert many[-1] == "  … 93 more (--all)"


def test_many_tensors_with_one_fault_fold_without_the_healthy_or_other_faults():
    state = {f"h.{n // 20}.e.{n % 20}.weight": np.full(9, np.nan) for n in range(80)}
    state["h.3.e.18.weight"][1:] = state["h.3.e.19.weight"][:] = 1
    result = trainvet.show(state)
    tree = [line for line in result.to_text(width=200).splitlines() if line.startswith("h.")]
    labels = [line.partition("  ")[0] for line in tree]
    assert labels[0] == "h.{0..2}.e.{0..19}.weight ×60" and "540 NaN (100%)" in tree[0]
    assert labels[1:] == ["h.3.e.{0..17}.weight ×18", "h.3.e.18.weight", "h.3.e.19.weight"]
    assert len(result.findings) == 79


def test_inline_names_are_folded_and_then_cut():
    names = Names([*(f"h.{n}.bias" for n in range(9)), "a", "b"], 2, folds=True, is_inline=True)
    (line,) = lines(names)
    assert line.startswith("  h.{0") and line.endswith(".bias, a and 1 more (--all)")
    assert "h.8.bias" in " ".join(lines(names, all=True))


def test_a_narrow_terminal_drops_columns_in_order_and_names_them():
    columns = [
        Column("name"),
        *(Column(f"column_{n}_title", True, drop_order=n) for n in (0, 2, 1)),
    ]
    table = Table(columns, [Row("a", [number(1)] * 3)])
    assert lines(table, width=40)[0].split() == ["name", "column_0_title", "column_2_title"]
    assert lines(table, width=40)[-1] == "No room for column_1_title (--all)."
    assert "column_1_title" in lines(table, width=40, all=True)[0]


def test_long_labels():
    def shown(how):
        rows = [Row("start" + "x" * 30 + "end", [number(7)])]
        return lines(Table(TWO, rows, long_labels=how), width=40)[1:]

    assert [line.strip()[:5] for line in shown("own line")] == ["start", "7"]
    assert re.fullmatch(r"  …x+end +7", *shown("cut")) and len(*shown("cut")) <= 40
    assert re.fullmatch(r"  startx{30}end +7", *shown("overflow"))


def test_long_values_are_shown_from_where_they_differ():
    (line,) = lines(Facts([Row("path", text=Pair("x" * 90 + "old", "x" * 90 + "new"))]))
    assert re.fullmatch(r"  path  …x+old → …x+new", line)


def test_what_a_medium_does_not_show_is_not_computed():
    def costly():
        pytest.fail("computed")
        yield

    hidden = Only(Medium.PAGE | Medium.FULL_TEXT, costly())
    beyond_limit = Table(TWO, [*numbered(3), Row("last", costly())], limit=1)
    lines(hidden, beyond_limit, sections=[Section("pictures", costly(), media=Medium.PAGE)])
    page(Only(Medium.TEXT, costly()), sections=[Section("a", costly(), media=Medium.TEXT)])


def test_sections():
    sections = [
        Section("empty", [Names([]), Omitted(2, 2, "batch")]),
        Section("values", [Paragraph("one")], "a note"),
        Section("curves", [Paragraph("two")], has_text_title=False),
        Section("", [Omitted(2, 5, "batch")]),
    ]
    expected = ["values  a note", "one", "", "two", "", "… 3 more batches (--all)"]
    assert lines(sections=sections) == expected
    order = re.findall(r"Empty|Values|Curves|Showing 2 of 5 batches", page(sections=sections))
    assert order == ["Showing 2 of 5 batches", "Values", "Curves"]


def test_a_curve_is_a_sparkline_or_an_svg():
    charts = Charts([Curve("loss", "epoch", [3.0, 1.0, float("nan"), 2.0])])
    assert lines(charts) == ["  loss  █▁!▅  3 → 2"]
    assert (page(charts).count("<circle"), page(charts).count('class="gap"')) == (3, 1)
    assert lines(charts._replace(is_large=True, charts=[Curve("lr", "step", [2, 1])]))[-1].endswith(
        "step 1"
    )


def test_a_histogram_has_bins_to_suit_the_medium():
    table = Table(TWO, [Row("a", [Histogram(lambda bins: [1] * bins, is_sampled=False)])])
    assert lines(table) == ["  a  " + "█" * 8]
    assert len(table_rows(page(table))[0]["cells"][0]["bins"]) == 16


def test_the_page_links_a_finding_to_its_row_and_says_what_was_not_checked():
    rows = [Row("a", key=path_key(("a",))), Row("b", key=path_key(("b",)))]
    findings = [trainvet.Finding("nan", "error", "bad", "", path) for path in (("b",), ("c",))]
    document = page(Table(TWO, rows), findings=findings, skipped=[Skipped("values", "no time")])
    assert re.findall(r'<a href="#(.*?)">(.*?)<', document) == [("t0-1", "b: bad")]
    assert "Not checked: values (no time)." in document


def blocks_of(words):
    row = Row(words, [words, number(1, words)], words, words, details=[Paragraph(words)])
    heading = Paragraph(words, lead=(words, "bold"))
    return [
        heading,
        Paragraph(words, overflow="break"),
        Paragraph(words, overflow="cut"),
        Names([words]),
        Names([words], is_inline=True, prefix=words),
        Omitted(1, 2, words),
        Facts([row, Row(words, text=Pair(words, words))]),
        Table([Column(words)] * 3, [row._replace(full_name=words + "!")]),
        Charts([Bars(words, words, 0, 1, [1], [words]), Curve(words, words, [1, 2])]),
        Charts(
            [
                Curve(
                    words, words, [1, 2], None, [words] * 2, [Marker(0, words, "")], heading, words
                )
            ],
            is_large=True,
        ),
    ]


def test_the_users_text_stays_text():
    sections = [Section(MARKUP, blocks_of(MARKUP), MARKUP)]
    shown = "\n".join(lines(*blocks_of(MARKUP), sections=sections, width=200))
    assert "\\x1b[2J\\u202e" in shown and not {"\x1b", "\u202e"} & {*shown}
    document = page(*blocks_of(MARKUP), sections=sections, title=MARKUP)
    assert "<b id" not in document and not {"\x1b", "\u202e"} & {*document}
    assert "{{ 7 * 7 }}" in document
    assert {row["label"] for row in table_rows(document)} == {Terminal().safe(MARKUP)}


def test_each_folder_of_commands_is_public_and_typed():
    source = Path(trainvet.__file__)
    folders = {path.parent.name for path in source.parent.glob("commands/*/run.py")}
    assert folders == set(trainvet._COMMANDS)
    for name in folders:
        assert f"commands.{name}.run import {name.title()}Result, {name}\n" in source.read_text()
        assert getattr(trainvet, f"{name.title()}Result").command == name


@pytest.mark.parametrize("arguments", [["--help"], ["audit", "--help"]])
def test_help_imports_no_command(arguments):
    code = (
        "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr));"
        "runpy.run_module('trainvet', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage:" in done.stdout
    modules = done.stderr.split()
    assert "trainvet.commands.audit.cli" in modules
    assert not [name for name in modules if name.endswith(".run") or name in ("numpy", "PIL")]


def test_text_imports_nothing_of_the_page():
    code = (
        "import sys, trainvet; trainvet.show(sys.argv[1], stats=False).to_text();"
        "print(*{'jinja2', 'PIL', 'numpy', 'trainvet.report.html'} & {*sys.modules})"
    )
    command = [sys.executable, "-c", code, ROOT / "examples/checkpoint.pt"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "\n"
