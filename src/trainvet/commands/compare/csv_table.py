"""The table of `compare` as CSV."""

from __future__ import annotations

import csv
import io
import re

from trainvet.checkpoints.ranking import ranked_metrics
from trainvet.commands.compare.run import CompareResult
from trainvet.findings.result import json_value

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_LEFT_AS_TEXT = re.compile(r"\s*[=+\-@]|[\t\r]|[0-9.][0-9.,:/ eE%+-]*\Z|(?i:true|false)\Z")


def _cell(value: object) -> object:
    if isinstance(value, str):
        return "'" + value if _NOT_LEFT_AS_TEXT.match(value) else value
    # "-Infinity" would be read as a formula.
    return "'-Infinity" if json_value(value) == "-Infinity" else json_value(value)


def to_csv(result: CompareResult) -> bytes:
    names = ranked_metrics(result.checkpoints)
    rest = [
        "lr",
        "size",
        *(["weight_norm", "change", "non_finite"] if result.deep else []),
        "error",
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, ["file", "epoch", "step", *names, *rest, "best"]))
    for row in result.checkpoints:
        is_best = result.best is not None and result.best.file == row.file
        cells = [
            row.file,
            row.epoch,
            row.step,
            *map(row.metrics.get, names),
            *(getattr(row, name) for name in rest),
        ]
        writer.writerow(map(_cell, [*cells, int(is_best)]))
    # Excel reads UTF-8 only after a byte order mark, which other programs dislike.
    return text.getvalue().encode(
        "ascii" if text.getvalue().isascii() else "utf-8-sig", "backslashreplace"
    )
