"""The rows of an outline. Siblings that differ only by a number in their name share a row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trainvet.contents.outline import Entry
from trainvet.conventions.layer_names import MIN_REPEATS, exact_groups, merge_names, pattern_of
from trainvet.core.paths import key_text
from trainvet.core.tree import Key

_MAX_ENTRIES_UNFOLDED = 60
_MAX_FLAGGED_UNFOLDED = 24
_MIN_REPEATED_VALUES = 12  # top1, top3 and top5 are each worth their line
_MAX_ROWS_PER_CONTAINER = 400
_MIN_EMPTY_FIELDS = 4


@dataclass(slots=True)
class TreeRow:
    depth: int
    label: str
    members: Sequence[Entry]  # none for a heading or a remark
    repeats: int = 1
    remark: str = ""  # what was left out here


def rows_of(root: Entry, flagged: Mapping[int, str], shows_all: bool) -> Iterator[TreeRow]:
    """Yield the rows. `flagged` has the severity of each entry with a finding, by its id.

    Such entries are folded only if they are many, and only with others that have the same fault.
    """
    entries = list(root.preorder())
    folds = not shows_all and len(entries) > _MAX_ENTRIES_UNFOLDED
    ids = _structure_ids(entries, flagged) if folds else None
    stack = [TreeRow(-1, "", [root])]
    while stack:
        row = stack.pop()
        if row.depth >= 0 or not root.children or root.kind == "object":
            yield row
        if row.members and row.members[0].children:
            stack += _child_rows(row, ids)[::-1]


def _structure_ids(entries: list[Entry], flagged: Mapping[int, str]) -> dict[int, int]:
    """Number the entries: equally for equal structure, and negatively if they hold a finding."""
    ids: dict[int, int] = {}
    known: dict[str, int] = {}
    for entry in reversed(entries):
        children = [(child.path[-1], ids[id(child)]) for child in entry.children]
        if t := entry.tensor:
            structure = f"{t.dtype}{t.shape}{t.device}{t.layout}{t.unreadable}"
        else:
            structure = f"{entry.kind}{entry.type_name}{children}"
        if severity := flagged.get(id(entry)):
            is_rare = len(flagged) <= _MAX_FLAGGED_UNFOLDED
            structure += f" {id(entry)}" if is_rare else f" {severity}{_fault(entry)}"
        number = known.setdefault(structure, len(known))
        holds_finding = severity or any(inner < 0 for _, inner in children)
        ids[id(entry)] = -1 - number if holds_finding else number
    return ids


def _fault(entry: Entry) -> tuple[bool, ...]:
    """Whether it has NaN, Inf and finite values."""
    summary = entry.tensor.measured.summary if entry.tensor else entry.numbers
    return (summary.nan > 0, summary.inf > 0, summary.finite > 0) if summary else ()


def _child_rows(parent: TreeRow, ids: dict[int, int] | None) -> list[TreeRow]:
    first, depth = parent.members[0], parent.depth + 1
    labels = _labels([child.path[-1] for child in first.children])
    columns = list(zip(*(member.children for member in parent.members), strict=True))
    if ids is None:
        return [
            TreeRow(depth, label, column) for label, column in zip(labels, columns, strict=True)
        ]

    empty: set[int] = set()
    if first.kind == "object":
        empty = {index for index, column in enumerate(columns) if _is_empty_private(column)}
    if len(empty) < _MIN_EMPTY_FIELDS:
        empty.clear()
    similar: dict[tuple[int, object], list[int]] = {}
    for index, label in enumerate(labels):
        if index not in empty:
            similar.setdefault((ids[id(columns[index][0])], pattern_of(label)), []).append(index)
    rows: dict[int, TreeRow] = {}
    for indices in _without_false_blame(similar.items(), labels):
        is_value = columns[indices[0]][0].kind in ("value", "list")
        if len(indices) >= (_MIN_REPEATED_VALUES if is_value else MIN_REPEATS):
            members = [member for index in indices for member in columns[index]]
            label = merge_names([labels[index] for index in indices], brief=True)
            rows[indices[0]] = TreeRow(depth, label, members, len(indices))
        else:
            rows.update({index: TreeRow(depth, labels[index], columns[index]) for index in indices})
    ordered = [rows[index] for index in sorted(rows)]
    shown = [
        row
        for number, row in enumerate(ordered)
        if number < _MAX_ROWS_PER_CONTAINER or ids[id(row.members[0])] < 0
    ]
    if left_out := sum(row.repeats for row in ordered) - sum(row.repeats for row in shown):
        shown.append(TreeRow(depth, "", (), remark=f"{left_out:,} more, with no findings"))
    if empty:
        shown.append(TreeRow(depth, "", (), remark=f"{len(empty)} empty private fields"))
    return shown


def _without_false_blame(
    similar: Iterable[tuple[tuple[int, object], list[int]]], labels: Sequence[str]
) -> Iterator[list[int]]:
    """Yield the groups, with flagged ones split so that their label covers no healthy sibling."""
    for (structure, _), indices in similar:
        by_label = {labels[index]: index for index in indices}
        if structure >= 0 or len(by_label) < len(indices):
            yield indices
        else:
            yield from ([by_label[name] for name in names] for names in exact_groups([*by_label]))


def _is_empty_private(column: Sequence[Entry]) -> bool:
    """Return whether it is an empty private field, like a pickled module's dozen hook tables."""
    is_private = key_text(column[0].path[-1]).startswith("_")
    return is_private and all(
        e.length == 0 or (e.kind == "value" and e.values[0] is None) for e in column
    )


def _labels(keys: list[Key]) -> list[str]:
    """A string is quoted where it could be mistaken for a sibling of another type."""
    others = {key_text(key) for key in keys if not isinstance(key, str)}
    return [
        repr(key) if isinstance(key, str) and (key in others or not key.strip()) else key_text(key)
        for key in keys
    ]
