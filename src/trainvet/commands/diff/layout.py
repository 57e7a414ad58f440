"""`diff` in the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from trainvet.commands.diff.run import Change, DiffResult, Unequal
from trainvet.conventions.layer_names import fold_names
from trainvet.core.paths import key_text, path_text
from trainvet.core.text import count, listing, rounded, shape_text
from trainvet.core.tree import Path
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.terminal import Line, Span, Terminal
from trainvet.report.values import value_text

_MOST_ROWS = 25
_MOST_STATE_ROWS = 4
_MOST_UNCHANGED_ROWS = 8


def draw(result: DiffResult, terminal: Terminal) -> Iterator[Line]:
    for side, file in (("A", result.a), ("B", result.b)):
        yield from terminal.whole(f"{side}  {file or 'a live object'}", "bold")
    for text in how_matched(result):
        yield from terminal.wrap(text)
    weights, states = weights_and_states(result)
    yield from _changes("changed", weights, result, terminal, _MOST_ROWS)
    yield from _changes(
        "of optimizer state changed",
        states,
        result,
        terminal,
        _MOST_STATE_ROWS if weights else _MOST_ROWS,
    )
    forms = [[(_name(m.path), ""), (f"{form(m.a)} → {form(m.b)}", "")] for m in result.mismatched]
    yield from _section("other dtype or shape", forms, terminal)
    values = [[(_name(v.path), ""), (two_values(v, terminal), "")] for v in result.values]
    yield from _section("other values", values, terminal)
    for side, paths in (("A", result.only_a), ("B", result.only_b)):
        yield from _section(f"{len(paths):,} only in {side}", _paths(paths, terminal), terminal)
    same = result.sameness
    if result.differs:
        rows = _paths(result.unchanged, terminal)
        yield from _section(
            f"{count(result.identical, 'tensor')} {same}", rows, terminal, most=_MOST_UNCHANGED_ROWS
        )
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)


def weights_and_states(result: DiffResult) -> tuple[list[Change], list[Change]]:
    """The changes outside an optimizer's state, and those inside."""
    weights = [change for change in result.changed if repr(change.path) not in result.states]
    states = [change for change in result.changed if repr(change.path) in result.states]
    return weights, states


def how_matched(result: DiffResult) -> Iterator[str]:
    if result.weights:
        a, b = (f"at {path_text(path)}" if path else "at the top" for path in result.weights)
        yield (f"The weights are {a} in A, and {b} in B.")
    for rename in result.renames:
        parts = [
            f"the prefix {p!r} in {side}"
            for p, side in ((rename.strip, "A"), (rename.add, "B"))
            if p
        ]
        if rename.inner:
            parts.append(f"{listing([repr(wrapper) for wrapper in rename.inner])} within them")
        yield (f"Names were matched without {' and '.join(parts)}.")


def _name(path: Path) -> str:
    return path_text(path) or "(the whole)"


def change_name(change: Change, result: DiffResult) -> str:
    owner = result.states.get(repr(change.path))
    return f"{key_text(change.path[-1])} of {owner}" if owner else _name(change.path)


def _figures(change: Change) -> list[Span]:
    texts = [
        rounded(v, digits) if v is not None else ""
        for v, digits in ((change.max_abs, 3), (change.rel_l2, 3), (change.cosine, 6))
    ]
    return [
        *((text, "") for text in texts),
        (f"{change.non_finite:,}" if change.non_finite else "", "error"),
    ]


def form(form: dict[str, Any]) -> str:
    return f"{form['dtype']} {shape_text(form['shape'])}"


def _changes(
    what: str, changes: list[Change], result: DiffResult, terminal: Terminal, most: int
) -> Iterator[Line]:
    titles = ["max abs", "rel L2", "cosine", *["NaN/Inf"] * any(c.non_finite for c in changes)]
    rows = [[(change_name(c, result), ""), *_figures(c)[: len(titles)]] for c in changes]
    return _section(
        f"{count(len(rows), 'tensor')} {what}, the most first", rows, terminal, titles, most
    )


def two_values(entry: Unequal, terminal: Terminal) -> str:
    """With digits enough to tell them apart, and if they are long, from where they part."""
    room = terminal.width if terminal.shows_all else max(terminal.width // 3 - 4, 12)
    for digits in (6, 17):
        texts = [value_text(value, digits) for value in (entry.a, entry.b)]
        if texts[0] != texts[1]:
            break
    shared = next(
        (n for n, (x, y) in enumerate(zip(*texts, strict=False)) if x != y), min(map(len, texts))
    )
    if max(map(len, texts)) > room and shared > room // 2:
        texts = ["…" + text[shared - room // 3 :] for text in texts]
    return " → ".join(terminal.cut(text, room) for text in texts)


def _paths(paths: Sequence[Path], terminal: Terminal) -> list[list[Span]]:
    names = [_name(path) for path in paths]
    return [
        [(name, "")] for name in (names if terminal.shows_all else fold_names(names, brief=True))
    ]


def _section(
    title: str,
    rows: list[list[Span]],
    terminal: Terminal,
    titles: Sequence[str] = (),
    most: int = _MOST_ROWS,
) -> Iterator[Line]:
    """A name that is too long for its line gets one to itself."""
    if not rows:
        return
    yield []
    yield [(title, "bold")]
    shown = rows if terminal.shows_all or len(rows) <= most + 1 else rows[:most]
    if titles:
        shown = [[("", ""), *((text, "dim") for text in titles)], *shown]
    others = sum(
        2 + max(terminal.measure(text) for text, _ in column)
        for column in list(zip(*shown, strict=True))[1:]
    )
    room = terminal.width - 2 - others
    fitted = [row if terminal.measure(row[0][0]) <= room else [("", ""), *row[1:]] for row in shown]
    for row, kept, line in zip(
        shown, fitted, terminal.table(fitted, range(1, len(titles) + 1), 2), strict=True
    ):
        if kept is not row:
            yield from terminal.whole(f"  {row[0][0]}")
        if kept is row or len(row) > 1:
            yield line
    if (rest := len(rows) - len(shown) + bool(titles)) > 0:
        yield [(f"  … {rest:,} more (--all)", "dim")]
