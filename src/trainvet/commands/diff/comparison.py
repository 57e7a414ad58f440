"""Comparing the paired leaves of two sources."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import filterfalse, starmap

from trainvet.checkpoints.models.scales import stored
from trainvet.commands.diff.alignment import Alignment
from trainvet.commands.diff.caveats import placeholders
from trainvet.commands.diff.differences import Differences, Mismatch, PairedTensors, Unequal
from trainvet.commands.diff.roles import KINDS, Role, find_roles
from trainvet.commands.diff.values import differing_values
from trainvet.conventions.checkpoint_structure import Structure
from trainvet.core import collector
from trainvet.core.paths import path_text
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.core.tree import Path
from trainvet.parallel.tasks import Progress
from trainvet.stats.pairs import difference as columns
from trainvet.stats.pairs.casts import are_other_floats
from trainvet.stats.pairs.comparing import compare_sides
from trainvet.stats.pairs.difference import Difference, DifferenceTable, Tolerance

_MAX_CAST_ERROR = 0.2  # rel L2, above that of any 8-bit float


class Comparison:
    """Reads the paired tensors, except those that an `earlier` comparison has read.

    A pair of tensors is known by its number in `paths`, `a`, `b` and `table`.
    """

    def __init__(
        self,
        aligned: Alignment,
        structure: Structure,
        tolerance: Tolerance,
        progress: Progress | None,
        earlier: Comparison | None = None,
    ) -> None:
        self._aligned, self._structure, self._tolerance = aligned, structure, tolerance
        self.paths, self.a, self._paths_b, self.b = aligned.tensors()
        paths, a, b = self.paths, self.a, self.b
        compared = array("q", [n for n, x in enumerate(a) if x.shape == b[n].shape])
        of_same_shape = len(compared)
        if empty := placeholders(structure):
            compared = array("q", [n for n in compared if repr(paths[n]) not in empty])
        self.compared, self.ungathered = len(compared), of_same_shape - len(compared)
        known = earlier._numbers_of(a, b) if earlier else {}
        new = filterfalse(known.__contains__, compared)
        self.table = table = compare_sides(a, b, new, tolerance, progress)
        if earlier:
            for number, old in known.items():
                table.put(number, earlier.table.row(old), earlier.table.failures.get(old))
        self.read = array("q", filterfalse(table.failures.__contains__, compared))

    def _numbers_of(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> dict[int, int]:
        """Map the number of each pair of `a` and `b` that was read here to its number here."""
        own = {(self.a[n], self.b[n]): n for n in (*self.read, *self.table.failures)}
        return {n: own[pair] for n, pair in enumerate(zip(a, b, strict=True)) if pair in own}

    def failures(self) -> Iterator[tuple[Path, Absent, bool]]:
        """Yield why a pair was not read, and whether that showed only on reading it."""
        for n, why in sorted(self.table.failures.items()):
            yield self.paths[n], why, self.a[n].has_data and self.b[n].has_data

    def changed_tensors(self, found: Differences, side: int) -> Iterator[tuple[Path, Tensor]]:
        paths, tensors = (self._paths_b, self.b) if side else (self.paths, self.a)
        return ((paths[n], tensors[n]) for n in sorted(found.tensors.changed) if n < len(paths))

    @cached_property
    def casts(self) -> list[int]:
        """The pairs of which one is exactly the other's cast."""
        a, b, flags = self.a, self.b, self.table.flags()
        others = (n for n in self.read if a[n].element is not b[n].element)
        floats = [n for n in others if are_other_floats(a[n].element, b[n].element)]
        rel_l2 = self.table.rel_l2s() if floats else ()
        return [
            n
            for n in floats
            if rel_l2[n] < _MAX_CAST_ERROR
            and (not flags[n] & columns.DIFFERS or ~flags[n] & columns.NO_CAST)
        ]

    @collector.paused()
    def differences(
        self,
        effects: Sequence[tuple[Path, Difference]] = (),
        settings: Sequence[Unequal] = (),
        *,
        excuses_casts: bool = False,
    ) -> Differences:
        """`effects` and `settings` are those of two adapters."""
        aligned, count = self._aligned, len(self.paths)
        paths = [*self.paths, *(path for path, _ in effects)]
        roles = list(find_roles(self._structure, self.paths, self.a))
        roles += [Role("parameter", stated_layer=path_text(path)) for path, _ in effects]
        table = self.table.figures_with([difference for _, difference in effects])
        excused = dict.fromkeys(self.casts if excuses_casts else ())
        measured = array("q", filterfalse(excused.__contains__, self.read))
        measured.extend(range(count, len(paths)))
        differs = [flags & columns.DIFFERS for flags in table.flags()]
        changed = _in_order([n for n in measured if differs[n]], table, roles)
        mismatches = {n: mismatch for n, mismatch in self._mismatches() if n not in excused}
        unchanged = (n for n in measured if not differs[n] and n not in mismatches)
        unmeasured = sorted({*range(count)}.difference(self.read)) if len(self.read) < count else []
        values = (*starmap(Unequal, differing_values(aligned, self._tolerance)), *settings)
        has_others = aligned.only_a or aligned.only_b or values or unmeasured
        is_only_cast = bool(self.casts) and not has_others
        return Differences(
            tensors=PairedTensors(
                paths, roles, table, changed, unmeasured, self._sharing_non_finite(roles)
            ),
            unchanged=tuple(paths[n] for numbers in (unchanged, excused) for n in numbers),
            only_a=tuple(aligned.only_a),
            only_b=tuple(aligned.only_b),
            mismatches=tuple(mismatches.values()),
            values=values,
            is_only_cast=is_only_cast and set(self.casts).issuperset([*changed, *mismatches]),
        )

    def _mismatches(self) -> Iterator[tuple[int, Mismatch]]:
        for n, (x, y) in enumerate(zip(self.a, self.b, strict=True)):
            first, second = stored(x).element.name, stored(y).element.name
            if first != second or x.shape != y.shape:
                yield n, Mismatch(self.paths[n], first, x.shape, second, y.shape)

    def _sharing_non_finite(self, roles: list[Role]) -> list[int]:
        """Return the parameters that have the same NaN or Inf in some place."""
        a, finite, unequal = self.a, *map(self.table.column, (columns.FINITE, columns.NON_FINITE))
        return [
            n
            for n in self.read
            if finite[n] + unequal[n] < float(a[n].size)
            and roles[n].kind == "parameter"
            and a[n].element.kind in ("float", "complex")
            and not isinstance(a[n].data, Sparse)  # of which only the stored entries are counted
        ]


def _in_order(changed: list[int], table: DifferenceTable, roles: list[Role]) -> array[int]:
    """Sort by the least important key first, which needs no tuple for each tensor."""
    non_finite = table.column(columns.NON_FINITE)
    for figures in (table.column(columns.MAX_ABS), table.rel_l2s(), non_finite):
        changed.sort(key=figures.__getitem__, reverse=True)
    changed.sort(key=lambda n: 2 * KINDS.index(roles[n].kind) + roles[n].is_counter)
    changed.sort(key=lambda n: not non_finite[n])
    return array("q", changed)
