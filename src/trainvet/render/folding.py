"""From an outline to rows. Siblings that differ only by a number in their name become one row."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trainvet.contents.outline import Entry
from trainvet.core.paths import key_text
from trainvet.core.tree import Key

_MOST_ENTRIES_UNFOLDED = 60
_LEAST_REPEATS = 3
_LEAST_REPEATED_VALUES = 12  # top1, top3 and top5 are each worth their line
_MOST_ROWS_PER_CONTAINER = 400
_LEAST_EMPTY_FIELDS = 4
_LAYER_NUMBER = re.compile(r"(?<![^./])([0-9]{1,18})(?![^./])")
_ANY_NUMBER = re.compile(r"([0-9]{1,18})")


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
            alike.setdefault((forms[id(columns[place][0])], *_parts(label)[::2]), []).append(place)
    rows: dict[int, Row] = {}
    for places in alike.values():
        is_value = columns[places[0]][0].kind in ("value", "list")
        if len(places) >= (_LEAST_REPEATED_VALUES if is_value else _LEAST_REPEATS):
            members = [member for place in places for member in columns[place]]
            rows[places[0]] = Row(depth, _joined([labels[p] for p in places]), members, len(places))
        else:
            rows.update({place: Row(depth, labels[place], columns[place]) for place in places})
    ordered = [rows[place] for place in sorted(rows)]
    shown = [
        row
        for number, row in enumerate(ordered)
        if number < _MOST_ROWS_PER_CONTAINER or forms[id(row.members[0])] < 0
    ]
    if left_out := sum(row.repeats for row in ordered) - sum(row.repeats for row in shown):
        shown.append(Row(depth, "", (), remark=f"… {left_out:,} more, with no findings (--all)"))
    if hooks:
        shown.append(Row(depth, "", (), remark=f"… {len(hooks)} empty private fields (--all)"))
    return shown


def folded_names(names: Sequence[str]) -> list[str]:
    """A list of paths, with those that differ only by a number as one."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        alike.setdefault(tuple(_parts(name)[::2]), []).append(name)
    return [
        line
        for group in alike.values()
        for line in (
            [f"{_joined(group)} ×{len(group):,}"] if len(group) >= _LEAST_REPEATS else group
        )
    ]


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


def _parts(label: str) -> list[str]:
    """Text and numbers in turn. In `h.3.ln_1.weight` only the 3 counts layers."""
    parts = _LAYER_NUMBER.split(label)
    return parts if len(parts) > 1 else _ANY_NUMBER.split(label)


def _joined(labels: list[str]) -> str:
    slots = zip(*map(_parts, labels), strict=True)
    return "".join(_numbers(slot) if place % 2 else slot[0] for place, slot in enumerate(slots))


def _numbers(texts: Sequence[str]) -> str:
    ordered = sorted(set(texts), key=lambda text: (int(text), text))
    runs: list[list[str]] = []
    for text in ordered:
        if runs and int(text) == int(runs[-1][-1]) + 1:
            runs[-1].append(text)
        else:
            runs.append([text])
    spans = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs]
    if len(ordered) > 2 and len(ordered[-1]) > 8:  # such as the memory addresses of old optimizers
        spans = [ordered[0], "…"]
    elif len(spans) > 3:
        spans[2:-1] = ["…"]
    return ordered[0] if len(ordered) == 1 else "{" + ",".join(spans) + "}"
