"""From an outline to rows. Siblings that differ only by a number in their name become one row."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trainvet.contents.outline import Entry
from trainvet.conventions.layer_names import MIN_REPEATS, merge_names, pattern_of
from trainvet.core.paths import key_text
from trainvet.core.tree import Key
from trainvet.report.terminal import with_all_hint

_MOST_ENTRIES_UNFOLDED = 60
_LEAST_REPEATED_VALUES = 12  # top1, top3 and top5 are each worth their line
_MOST_ROWS_PER_CONTAINER = 400
_LEAST_EMPTY_FIELDS = 4


@dataclass(slots=True)
class Row:
    depth: int
    label: str
    members: Sequence[Entry]  # none for a heading or a remark
    repeats: int = 1
    remark: str = ""


def rows_of(root: Entry, flagged: Collection[int], shows_all: bool) -> Iterator[Row]:
    """`flagged` has the ids of the entries with findings, which are never folded or left out."""
    entries = list(root.preorder())
    folds = not shows_all and len(entries) > _MOST_ENTRIES_UNFOLDED
    forms = _forms(entries, flagged) if folds else None
    stack = [Row(-1, "", [root])]
    while stack:
        row = stack.pop()
        if row.depth >= 0 or not root.children or root.kind == "object":
            yield row
        if row.members and row.members[0].children:
            stack += _child_rows(row, forms)[::-1]


def _forms(entries: list[Entry], flagged: Collection[int]) -> dict[int, int]:
    """A number per entry, equal for equal structure, and negative if it holds a finding."""
    forms: dict[int, int] = {}
    known: dict[str, int] = {}
    for entry in reversed(entries):
        children = [(child.path[-1], forms[id(child)]) for child in entry.children]
        if id(entry) in flagged or any(form < 0 for _, form in children):
            forms[id(entry)] = -1 - len(forms)
            continue
        if tensor := entry.tensor:
            form = f"{tensor.dtype}{tensor.shape}{tensor.device}{tensor.layout}{tensor.unreadable}"
        else:
            form = f"{entry.kind}{entry.type_name}{children}"
        forms[id(entry)] = known.setdefault(form, len(known))
    return forms


def _child_rows(parent: Row, forms: dict[int, int] | None) -> list[Row]:
    first, depth = parent.members[0], parent.depth + 1
    labels = _labels([child.path[-1] for child in first.children])
    columns = list(zip(*(member.children for member in parent.members), strict=True))
    if forms is None:
        return [Row(depth, label, column) for label, column in zip(labels, columns, strict=True)]

    hooks = {
        place for place, column in enumerate(columns) if first.kind == "object" and _is_idle(column)
    }
    hooks = hooks if len(hooks) >= _LEAST_EMPTY_FIELDS else set()
    alike: dict[tuple[object, ...], list[int]] = {}
    for place, label in enumerate(labels):
        if place not in hooks:
            alike.setdefault((forms[id(columns[place][0])], pattern_of(label)), []).append(place)
    rows: dict[int, Row] = {}
    for places in alike.values():
        is_value = columns[places[0]][0].kind in ("value", "list")
        if len(places) >= (_LEAST_REPEATED_VALUES if is_value else MIN_REPEATS):
            members = [member for place in places for member in columns[place]]
            rows[places[0]] = Row(
                depth, merge_names([labels[p] for p in places], brief=True), members, len(places)
            )
        else:
            rows.update({place: Row(depth, labels[place], columns[place]) for place in places})
    ordered = [rows[place] for place in sorted(rows)]
    shown = [
        row
        for number, row in enumerate(ordered)
        if number < _MOST_ROWS_PER_CONTAINER or forms[id(row.members[0])] < 0
    ]
    if left_out := sum(row.repeats for row in ordered) - sum(row.repeats for row in shown):
        shown.append(
            Row(depth, "", (), remark=with_all_hint(f"… {left_out:,} more, with no findings"))
        )
    if hooks:
        shown.append(
            Row(depth, "", (), remark=with_all_hint(f"… {len(hooks)} empty private fields"))
        )
    return shown


def _is_idle(column: Sequence[Entry]) -> bool:
    """Such as the dozen hook tables of every pickled module."""
    is_private = key_text(column[0].path[-1]).startswith("_")
    return is_private and all(
        e.length == 0 or (e.kind == "value" and e.values[0] is None) for e in column
    )


def _labels(keys: list[Key]) -> list[str]:
    """Strings are quoted where they could be taken for a sibling of another type."""
    others = {key_text(key) for key in keys if not isinstance(key, str)}
    return [
        repr(key) if isinstance(key, str) and (key in others or not key.strip()) else key_text(key)
        for key in keys
    ]
