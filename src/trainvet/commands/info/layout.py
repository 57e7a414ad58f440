"""`info` in the terminal."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from trainvet.commands.info.run import InfoResult
from trainvet.conventions.checkpoint_keys import KEY_SETTINGS
from trainvet.core.paths import path_text
from trainvet.core.text import count, rounded, size_text
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.terminal import Line, Terminal
from trainvet.report.values import value_text

_MOST_PER_SECTION = 14
_MOST_KEY_SETTINGS = 24
_MOST_LABEL_WIDTH = 60
_FROM_NAME = " (from the file's name)"

Entry = tuple[str, str, str]  # label, text, and a remark


def draw(result: InfoResult, terminal: Terminal) -> Iterator[Line]:
    if result.file:
        yield from terminal.whole(result.file, "bold")
    yield from terminal.wrap(" · ".join(facts(result)))
    if result.chosen:
        yield from terminal.wrap(f"This is {result.chosen}.")
    yield from _block("", list(overview(result, terminal)), terminal)
    for title, entries, most in blocks(result):
        yield from _block(title, entries, terminal, most)
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)


def facts(result: InfoResult) -> list[str]:
    return [result.kind, result.format, *([] if result.size is None else [size_text(result.size)])]


def blocks(result: InfoResult) -> Iterator[tuple[str, list[Entry], int]]:
    """Each has a title, its entries, and how many of them a terminal shows."""
    metrics = [
        (name, rounded(v, 6), _FROM_NAME * (name in result.from_name))
        for name, v in result.metrics.items()
    ]
    yield "metrics", metrics, 2 * _MOST_PER_SECTION
    ranks = {name: _rank(name) for name in result.settings}
    settings = [
        (name, value_text(result.settings[name]), "")
        for name in sorted(ranks, key=ranks.__getitem__)
    ]
    key_ones = sum(rank[0] < len(KEY_SETTINGS) for rank in ranks.values())
    yield "settings", settings, max(min(key_ones, _MOST_KEY_SETTINGS), _MOST_PER_SECTION)
    loose = []
    for name, section in result.sections.items():
        if isinstance(section, dict) and section:
            title = f"{name}, the rest" if name in ("metrics", "settings") else name
            yield title, [(k, _text(v), "") for k, v in section.items()], _MOST_PER_SECTION
        else:
            loose.append((name, _text(section), ""))
    yield "other entries" if result.weights else "contents", loose, 3 * _MOST_PER_SECTION


def _text(value: Any) -> str:
    """Sections mix the author's strings with our summaries, so neither is quoted."""
    return value if isinstance(value, str) and value else value_text(value)


def _rank(name: str) -> tuple[int, int]:
    last = name.rpartition(".")[2].lower()
    matches = (n for n, pattern in enumerate(KEY_SETTINGS) if re.fullmatch(pattern, last[:100]))
    rank = next(matches, len(KEY_SETTINGS))
    return rank, name.count(".") if rank < len(KEY_SETTINGS) else 0


def overview(result: InfoResult, terminal: Terminal) -> Iterator[Entry]:
    for name, value in (("epoch", result.epoch), ("step", result.step)):
        if value is not None:
            yield (
                name,
                f"{value:,}" if isinstance(value, int) else rounded(value, 6),
                _FROM_NAME * (name in result.from_name),
            )
    for weights in result.weights:
        yield "weights", weights["summary"], _place(weights)
    for optimizer in result.optimizers:
        groups = optimizer["groups"]
        yield (
            "optimizer",
            f"{optimizer['kind'] or 'of unknown kind'}, {count(len(groups), 'group')}",
            _place(optimizer),
        )
        for number, group in enumerate(groups):
            if number == 6 and len(groups) > 7 and not terminal.shows_all:
                yield "", "", f"… {len(groups) - number:,} more groups (--all)"
                break
            parts = [
                f"{key} {rounded(group[key], 6)}"
                for key in ("lr", "weight_decay")
                if group[key] is not None
            ]
            yield f"  group {number}", ", ".join([*parts, count(group["params"], "tensor")]), ""
    for scheduler in result.schedulers:
        text = scheduler["kind"] or "of unknown kind"
        if scheduler["position"] is not None:
            text += f", at step {scheduler['position']:,}"
            text += f" of {scheduler['length']:,}" if scheduler["length"] else ""
        if not result.optimizers and (
            rates := [rounded(r, 6) for r in scheduler["rates"] if r is not None]
        ):
            text += f", lr {', '.join(dict.fromkeys(rates))}"
        yield "scheduler", text, _place(scheduler)


def _place(part: dict[str, Any]) -> str:
    return f"  in {path_text(tuple(part['path']))}" if part["path"] else ""


def _block(
    title: str, entries: list[Entry], terminal: Terminal, most: int = _MOST_PER_SECTION
) -> Iterator[Line]:
    if not entries:
        return
    yield []
    if title:
        yield from terminal.whole(title, "bold")
    shown = (
        entries if terminal.shows_all or not title or len(entries) <= most + 1 else entries[:most]
    )
    indent = "  " if title else ""
    most_width = min(_MOST_LABEL_WIDTH, terminal.width * 3 // 5)
    width = min(max(terminal.measure(label) for label, _, _ in shown), most_width)
    for label, text, remark in shown:
        if len(label) > width and not terminal.shows_all:
            label = "…" + label[terminal.measure("…") - width :]  # a dotted name ends in what it is
        line = [
            (f"{indent}{terminal.left(label, width)}  ", "" if title else "bold"),
            (text, ""),
            (remark, "dim"),
        ]
        yield line if terminal.shows_all else terminal.fit(line)
    if len(shown) < len(entries):
        yield [(f"{indent}… {len(entries) - len(shown):,} more (--all)", "dim")]
