"""The rows of an outline. Siblings that differ only by a number in their name share a row."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush

from trainvet.contents.outline import Entry, Outline
from trainvet.conventions.layer_names import (
    MIN_REPEATS,
    exact_groups,
    merge_names,
    patterns_of,
)
from trainvet.core.paths import key_text
from trainvet.core.tree import Key
from trainvet.report.terminal import Terminal

FEW_FINDINGS = 24  # entries with a finding, up to which each has a row of its own
_MAX_ENTRIES_UNFOLDED = 60
_MIN_REPEATED_VALUES = 12  # top1, top3 and top5 are each worth their line
_MAX_ROWS_PER_CONTAINER = 400
_MAX_ROWS = 1000
_MAX_ROWS_WITH_MANY_FINDINGS = 18  # so that the findings fit on the same screen
_WIDE = 120  # columns
_MAX_MAIN_ROWS = 8  # at the top, such as the model, the optimizer and the epoch
_MAX_EXACT_GROUPS = 3
_MIN_EMPTY_FIELDS = 4


@dataclass(slots=True)
class TreeRow:
    depth: int
    label: str
    members: Sequence[int]  # their numbers in the outline; none for a heading or a remark
    repeats: int = 1
    remark: str = ""  # what was left out here


def rows_of(outline: Outline, flagged: Mapping[int, str], terminal: Terminal) -> list[TreeRow]:
    """`flagged` has the severity of each node with a finding.

    Such nodes are folded only if they are many, and only with others that have the same fault.
    """
    if terminal.shows_all or len(outline) <= _MAX_ENTRIES_UNFOLDED:
        return list(_preorder(outline, partial(_unfolded_rows, outline)))
    has_many_findings = sum(severity != "note" for severity in flagged.values()) > FEW_FINDINGS
    max_rows = _MAX_ROWS
    if has_many_findings:  # In a narrow terminal, rows and findings take more lines.
        max_rows = _MAX_ROWS_WITH_MANY_FINDINGS * min(terminal.width, _WIDE) // _WIDE
    return list(_preorder(outline, _Folding(outline, flagged, max_rows).child_rows))


def _preorder(outline: Outline, below: Callable[[TreeRow], list[TreeRow]]) -> Iterator[TreeRow]:
    top, root = TreeRow(-1, "", [outline.root]), outline[outline.root]
    if not root.children or root.kind == "object":
        yield top
    stack = below(top)[::-1] if root.children else []
    while stack:
        yield (row := stack.pop())
        if row.members and outline.children_of(row.members[0]):
            stack += below(row)[::-1]


def _unfolded_rows(outline: Outline, parent: TreeRow) -> list[TreeRow]:
    entry = outline[parent.members[0]]
    named = zip(_labels(outline.keys_in(entry)), entry.children, strict=True)
    return [TreeRow(parent.depth + 1, label, [child]) for label, child in named]


@dataclass(slots=True)
class _Siblings:
    """The children of a row's members, which all have the same keys."""

    depth: int
    labels: list[str]
    children: list[Sequence[int]]  # of each member
    groups: list[list[int]]  # the indices that share each row, the most important first
    inexact: set[int]  # the first index of each group whose name also covers other siblings
    empty_fields: int
    shown: dict[int, TreeRow] = field(default_factory=dict)  # the first groups, by first index

    @property
    def hidden(self) -> int:
        return len(self.groups) - len(self.shown)

    @property
    def next_group(self) -> list[int]:
        return self.groups[len(self.shown)]

    def show_next(self) -> TreeRow:
        group = self.next_group
        members = [children[index] for index in group for children in self.children]
        names = [self.labels[index] for index in group]
        label = merge_names(names, brief=True) if names[1:] else names[0]
        label += " (some)" if group[0] in self.inexact else ""
        self.shown[group[0]] = row = TreeRow(self.depth, label, members, len(group))
        return row


class _Folding:
    """Chooses about `max_rows` rows: those with findings, and then those that stand for most.

    Only the containers that are shown are grouped, and only the rows that are shown are made.
    """

    def __init__(self, outline: Outline, flagged: Mapping[int, str], max_rows: int) -> None:
        self._outline, self._ids = outline, _structure_ids(outline, flagged)
        self._sizes = [1] * len(outline)  # of each node's subtree
        for number, entry in reversed(list(outline.numbered_others())):
            self._sizes[number] += sum(map(self._sizes.__getitem__, entry.children))
        self._below: dict[int, _Siblings] = {}  # by a row's first member
        self._choose(max_rows, keeps_flagged=len(flagged) <= FEW_FINDINGS)

    def child_rows(self, parent: TreeRow) -> list[TreeRow]:
        siblings, remarks = self._below[parent.members[0]], []
        if hidden := siblings.groups[len(siblings.shown) :]:
            flagged = (group for group in hidden if self._ids[siblings.children[0][group[0]]] < 0)
            remarks.append(_left_out_text(sum(map(len, hidden)), sum(map(len, flagged))))
        if siblings.empty_fields:
            remarks.append(f"{siblings.empty_fields} empty private fields")
        rows = [row for _, row in sorted(siblings.shown.items())]
        return rows + [TreeRow(siblings.depth, "", (), remark=remark) for remark in remarks]

    def _choose(self, rows_left: int, *, keeps_flagged: bool) -> None:
        waiting: list[tuple[bool, bool, float, int]] = []  # containers, by their next row

        def queue(container: int) -> None:
            if (siblings := self._below[container]).hidden:
                is_healthy, size = self._rank(siblings.children[0], siblings.next_group)
                # The top shows its main parts, and each container an example of what it holds.
                is_main = siblings.depth == 0 and len(siblings.groups) <= _MAX_MAIN_ROWS
                is_optional = bool(siblings.shown) and not is_main
                # A container's claim falls with each row that it gets, so the others get some.
                claim = size * len(siblings.children) / (1 + len(siblings.shown))
                heappush(waiting, (is_optional, is_healthy, claim, container))

        def enter(members: Sequence[int], depth: int) -> int:
            """Return the number of remarks that it takes."""
            if not self._outline.children_of(members[0]):
                return 0
            self._below[members[0]] = siblings = self._siblings_in(members, depth)
            queue(members[0])
            return bool(siblings.groups) + bool(siblings.empty_fields)

        rows_left -= enter([self._outline.root], 0)
        while waiting:
            is_optional, is_healthy, _, container = heappop(waiting)
            siblings = self._below[container]
            first = siblings.children[0][siblings.next_group[0]]
            is_container = bool(self._outline.children_of(first))
            is_free = siblings.hidden == 1 and not is_container  # It takes the remark's place.
            # Another container takes a row, an example and a remark.
            room = rows_left if is_optional else rows_left + _MAX_MAIN_ROWS
            fits = room > 2 * is_container and len(siblings.shown) < _MAX_ROWS_PER_CONTAINER
            if fits or is_free or (keeps_flagged and not is_healthy):
                row = siblings.show_next()
                rows_left -= bool(siblings.hidden) + enter(row.members, row.depth + 1)
                queue(container)

    def _rank(self, children: Sequence[int], group: list[int]) -> tuple[bool, int]:
        first = children[group[0]]
        return self._ids[first] >= 0, -len(group) * self._sizes[first]

    def _siblings_in(self, members: Sequence[int], depth: int) -> _Siblings:
        outline, first = self._outline, self._outline[members[0]]
        labels, children = _labels(outline.keys_in(first)), list(map(outline.children_of, members))
        empty = _empty_private_fields(outline, labels, children) if first.kind == "object" else ()
        ids = map(self._ids.__getitem__, first.children)
        similar: dict[tuple[int, object], list[int]] = defaultdict(list)
        for index, key in enumerate(zip(ids, patterns_of(labels), strict=True)):
            if index not in empty:
                similar[key].append(index)
        groups, inexact = [], set()
        for (structure, _), indices in similar.items():
            parts = _without_false_blame(indices, labels) if structure < 0 else [indices]
            if parts is None:
                parts = [indices]
                inexact.add(indices[0])
            entry = outline.other(first.children[indices[0]])
            is_value = entry and entry.kind in ("value", "list")
            for part in parts:
                if len(part) >= (_MIN_REPEATED_VALUES if is_value else MIN_REPEATS):
                    groups.append(part)
                else:
                    groups += ([index] for index in part)
                    inexact.discard(part[0])
        groups.sort()  # so that among equals the earlier one comes first
        groups.sort(key=partial(self._rank, first.children))
        return _Siblings(depth, labels, children, groups, inexact, len(empty))


def _left_out_text(number: int, with_findings: int) -> str:
    share = "all" if with_findings == number else f"{with_findings:,} of them"
    return f"{number:,} more, {f'{share} with' if with_findings else 'with no'} findings"


def _structure_ids(outline: Outline, flagged: Mapping[int, str]) -> list[int]:
    """Number the nodes: equally for equal structure, and negatively if they hold a finding."""
    tensors, known = outline.tensors, dict[object, int]()
    ids = tensors.form_numbers + [0] * len(outline.others)

    def id_of(*structure: object) -> int:
        return known.setdefault(structure, len(tensors.forms) + len(known))

    for position, why in tensors.measured.absent.items():
        ids[position] = id_of(ids[position], why.code or why.reason)
    is_rare = len(flagged) <= FEW_FINDINGS
    counts = [tensors.measured.column(name) for name in ("nan", "inf", "finite") if flagged]
    for number in (number for number in flagged if number < len(tensors)):
        fault = number if is_rare else (*[column[number] > 0 for column in counts],)
        ids[number] = ~id_of(ids[number], flagged[number], fault)
    for number, entry in reversed(list(outline.numbered_others())):
        if number == outline.root:  # It has no siblings.
            break
        inner = [ids[child] for child in entry.children]
        keys = repr(outline.keys_in(entry)) if inner else ""  # as text, since the file chose them
        own = id_of(entry.kind, entry.type_name, keys, *inner)
        if number in flagged:
            own = id_of(own, flagged[number], number if is_rare else _fault(entry))
        ids[number] = ~own if number in flagged or (inner and min(inner) < 0) else own
    return ids


def _fault(entry: Entry) -> tuple[bool, ...]:
    """Whether it has NaN, Inf and finite values."""
    summary = entry.numbers
    return (summary.nan > 0, summary.inf > 0, summary.finite > 0) if summary else ()


def few_exact_groups(names: Sequence[str]) -> list[list[str]] | None:
    """Split names of one pattern so that no merged name covers another. None if that takes many."""
    groups = exact_groups(names)
    return groups if len(groups) <= _MAX_EXACT_GROUPS else None


def _without_false_blame(indices: list[int], labels: Sequence[str]) -> list[list[int]] | None:
    """Split a group with findings, so that no merged label covers a healthy sibling."""
    by_label = {labels[index]: index for index in indices}
    groups = few_exact_groups([*by_label]) if len(by_label) == len(indices) else None
    return [[by_label[name] for name in names] for names in groups] if groups else None


def _empty_private_fields(
    outline: Outline, labels: Sequence[str], children: Sequence[Sequence[int]]
) -> set[int]:
    """Return their indices if they are many, like a pickled module's dozen hook tables."""
    private = (index for index, label in enumerate(labels) if label.startswith("_"))
    empty = {n for n in private if all(_is_empty(outline.other(own[n])) for own in children)}
    return empty if len(empty) >= _MIN_EMPTY_FIELDS else set()


def _is_empty(entry: Entry | None) -> bool:
    if entry is None:
        return False
    return entry.length == 0 or (entry.kind == "value" and entry.start[0] is None)


def _labels(keys: list[Key]) -> list[str]:
    """A string is quoted where it could be mistaken for a sibling of another type."""
    others = {key_text(key) for key in keys if not isinstance(key, str)}
    return [
        (repr(key) if key in others or not key.strip() else key)
        if isinstance(key, str)
        else str(key)
        for key in keys
    ]
