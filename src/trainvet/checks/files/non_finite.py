"""The `nan` and `inf` findings of a tree: in tensors, lists, tables and single numbers."""

from __future__ import annotations

import cmath
from collections.abc import Iterator, Sequence
from functools import reduce

from trainvet.checks.files.value_roles import Fault, Roles
from trainvet.contents.outline import Entry, first_in_list, summarize_numbers
from trainvet.core.tree import Items, Node
from trainvet.core.walk import Visit
from trainvet.findings.finding import Finding
from trainvet.stats.summary import Summary

_FAULTS: tuple[Fault, ...] = ("nan", "inf")
_LEAST_TABLE_ROWS = 12


def non_finite(visits: Sequence[Visit], tree: Entry, roles: Roles) -> Iterator[Finding]:
    rows_left = 0
    for (path, node, _), entry in zip(visits, tree.preorder(), strict=True):
        if rows_left:
            rows_left -= 1
            continue
        summary = entry.tensor.measured.summary if entry.tensor else entry.numbers
        if isinstance(node, float | complex) and not cmath.isfinite(node):
            summary = summarize_numbers([node])
        elif _is_table(entry):
            summary = reduce(
                Summary.merge, (row.numbers for row in entry.children if row.numbers), Summary()
            )
            rows_left = len(entry.children)
        for fault in _FAULTS:
            if summary and getattr(summary, fault):
                yield roles.finding(fault, path, node, summary, _first(entry, node, fault))


def _is_table(entry: Entry) -> bool:
    """A long list of lists gets one finding, as a tensor would, and not one for each row."""
    is_long = entry.kind == "sequence" and len(entry.children) >= _LEAST_TABLE_ROWS
    return is_long and all(row.kind in ("list", "reference") for row in entry.children)


def _first(entry: Entry, node: Node, fault: Fault) -> tuple[int, ...] | None:
    if entry.tensor:
        return (
            entry.tensor.measured.first_nan if fault == "nan" else entry.tensor.measured.first_inf
        )
    if not isinstance(node, Items):
        return None
    if entry.kind == "list":
        return (first_in_list(node.nodes, fault),)
    row = next(row for row in entry.children if row.numbers and getattr(row.numbers, fault))
    place = int(str(row.path[-1]))
    return (place, first_in_list(node[place].nodes, fault))
