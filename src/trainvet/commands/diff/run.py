"""`diff`: what differs between two sources, and by how much."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.renames import Rename
from trainvet.checks.files import damage, weights
from trainvet.commands.diff.alignment import Alignment, align
from trainvet.commands.diff.caveats import placeholders, unapplied_scales
from trainvet.commands.diff.other_files import differing_files, files_of_one_side
from trainvet.commands.diff.roles import KINDS, Role, find_roles
from trainvet.commands.diff.values import differing_values
from trainvet.core.errors import UsageError, errors_in
from trainvet.core.paths import Globs, no_match, path_json
from trainvet.core.tensor import Tensor
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.core.text import count, listing
from trainvet.core.tree import Path
from trainvet.findings import (
    Count,
    Ignore,
    Outcomes,
    Result,
    Skipped,
    Verdict,
    common_fields,
    json_value,
)
from trainvet.parallel.tasks import Progress
from trainvet.sources import open_source
from trainvet.stats.pairs.comparing import compare_tensors
from trainvet.stats.pairs.difference import Difference, Tolerance

_INEXACT_DTYPES = ("float", "bfloat", "complex")


class Change(NamedTuple):
    """How a tensor changed, over the elements that are finite in both. None means undefined."""

    path: Path
    max_abs: float | None
    rel_l2: float | None
    cosine: float | None
    non_finite: int

    @property
    def is_from_zero(self) -> bool:
        """Whether it was all zero in A, so that no change is relative."""
        return self.rel_l2 == math.inf and self.cosine is None


class Unequal(NamedTuple):
    """Two values, or two tensors' dtypes and shapes."""

    path: Path
    a: Any
    b: Any


class _Compared(NamedTuple):
    path: Path
    a: Tensor
    b: Tensor
    difference: Difference

    @property
    def shares_non_finite(self) -> bool:
        """Whether both sides have the same NaN or Inf in some place."""
        # Only the stored entries of sparse tensors are counted, and no strings.
        if isinstance(self.a.data, Sparse) or not self.a.dtype.startswith(_INEXACT_DTYPES):
            return False
        return self.difference.finite + self.difference.non_finite < self.a.size


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class DiffResult(Result):
    """The result of `diff`. It prints as the command does.

    Attributes:
        a, b: The two paths or URLs, or None for a live object.
        differs: Whether any difference was found.
        identical: The number of tensors that are equal within the tolerance.
        changed: The tensors whose values differ: those with NaN or Inf, then parameters, other
            tensors and optimizer state, each with the largest change first.
        only_a, only_b: The paths that only one side has.
        mismatched: The tensors whose dtype or shape differs.
        values: The other values that differ.
        rename: The change of prefix under which the keys matched, or None.
        weights: The paths of the weights in A and B if they are not the same, or None.
    """

    command = "diff"
    a: str | None
    b: str | None
    unchanged: tuple[Path, ...]
    changed: tuple[Change, ...]
    only_a: tuple[Path, ...]
    only_b: tuple[Path, ...]
    mismatched: tuple[Unequal, ...]
    values: tuple[Unequal, ...]
    renames: tuple[Rename, ...]
    unmeasured: tuple[Path, ...]  # tensors of both sides whose values were not compared
    non_finite_in_both: tuple[Path, ...]  # parameters with NaN or Inf that did not change
    roles: dict[str, Role]  # by repr(path)
    is_partial: bool  # a side has a part that was not compared, although no option left it out
    weights: tuple[Path, Path] | None
    tolerance: Tolerance

    @property
    def rename(self) -> Rename | None:
        return self.renames[0] if self.renames else None

    @property
    def identical(self) -> int:
        return len(self.unchanged)

    @property
    def differs(self) -> bool:
        return any((self.changed, self.only_a, self.only_b, self.mismatched, self.values))

    @property
    def sameness(self) -> str:
        return "equal within the tolerance" if any(self.tolerance) else "identical"

    def role_of(self, path: Path) -> Role:
        return self.roles[repr(path)]

    def _verdict(self) -> Verdict:
        unread = self.coverage["tensor"].unread
        counts = (
            (len(self.changed), "changed"),
            (len(self.mismatched), "of other dtype or shape"),
            (len(self.values), "other value" if len(self.values) == 1 else "other values"),
            (len(self.only_a), "only in A"),
            (len(self.only_b), "only in B"),
            (unread, "not read"),
        )
        parts = [f"{number:,} {what}" for number, what in counts if number]
        parts.append(f"{count(self.identical, 'tensor')} {self.sameness}.")
        if self.differs:
            answer = "They differ", "warning"
        elif unread or self.coverage["tensor"].has_unlisted:
            answer = "No differences in what could be read", "warning"
        elif self.is_partial:
            answer = "No differences in what was compared", "warning"
        else:
            answer = "No differences found", "good"
        return Verdict([answer, *self._severity_counts()], ", ".join(parts))

    def _fails(self, severities: Collection[str]) -> bool:
        return (self.differs and bool(severities)) or super()._fails(severities)

    def _own_fields(self) -> dict[str, Any]:
        def entries(listed: Iterable[Change | Unequal]) -> list[dict[str, Any]]:
            return [json_value(e._asdict()) | {"path": path_json(e.path)} for e in listed]

        return {
            "a": self.a,
            "b": self.b,
            "differs": self.differs,
            "identical": self.identical,
            "changed": entries(self.changed),
            "only_a": [path_json(path) for path in self.only_a],
            "only_b": [path_json(path) for path in self.only_b],
            "mismatched": entries(self.mismatched),
            "values": entries(self.values),
            "rename": self.rename and self.rename.to_dict(),
            "weights": self.weights and dict(zip("ab", map(path_json, self.weights), strict=True)),
        }


def diff(
    a: object,
    b: object,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    only: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
) -> DiffResult:
    """Compare the tensors and other values of two files or live objects.

    >>> diff({"w": [1, 2], "lr": 0.1}, {"w": [1, 2], "lr": 0.2}).values
    (Unequal(path=('lr',), a=0.1, b=0.2),)

    Args:
        a, b: Paths, URLs or live objects.
        rtol, atol: Numbers count as equal if |a - b| <= atol + rtol * |b|. NaN equals NaN.
        only: Globs of the paths to compare. By default, all are compared.
        ignore: Findings to leave out, as CODE or CODE:GLOB.
        progress: Called with the bytes read so far and the total.

    Returns:
        What differs and by how much, and the findings.
    """
    rules, globs = Ignore(ignore), Globs.of(only)
    tolerance = Tolerance(rtol, atol)
    if not all(0 <= bound < math.inf for bound in tolerance):
        raise UsageError(f"rtol is {rtol} and atol {atol}", "Each must be finite, and 0 or more.")
    sides = [_open(source) for source in (a, b)]
    aligned = align(sides[0], sides[1], globs)
    unmatched = _select(aligned, globs, sides) if globs else []
    leaves = ((path, x, y) for (path, x), (_, y) in aligned.pairs)
    tensors = [(p, x, y) for p, x, y in leaves if isinstance(x, Tensor) and isinstance(y, Tensor)]
    structure = sides[aligned.has_paths_of_b].structure
    roles, empty = find_roles(structure, ((p, x) for p, x, _ in tensors)), placeholders(structure)
    same_shape = [(path, x, y) for path, x, y in tensors if x.shape == y.shape]
    comparable = [(path, x, y) for path, x, y in same_shape if repr(path) not in empty]
    measured = compare_tensors([(x, y) for _, x, y in comparable], tolerance, progress)
    compared = [_Compared(*entry, d) for entry, d in zip(comparable, measured, strict=True)]
    read = [entry for entry in compared if not entry.difference.failure]
    changed = [_change(entry.path, entry.difference) for entry in read if entry.difference.differs]
    values = tuple(Unequal(*entry) for entry in differing_values(aligned.pairs, tolerance))
    for side in sides:
        side.document.check_unchanged()
    unread_parts = [
        *(Skipped("values", f"no path matches {p}") for p in unmatched),
        *_unread_parts(sides),
    ]
    if ungathered := len(same_shape) - len(comparable):
        reason = "with no elements in either, as ZeRO-3 and FSDP leave weights on each rank"
        unread_parts.append(Skipped("values", f"{count(ungathered, 'tensor')} {reason}"))
    if not globs:
        unread_parts += differing_files(sides[0].document, sides[1].document)
    skipped = [*aligned.skipped, *unread_parts, *_scales(sides, aligned, changed)]
    outcomes = [*_damage(sides, aligned, compared), *skipped, *_skipped(measured, sides, globs)]
    read_paths = {repr(entry.path) for entry in read}
    parameters = (entry for entry in read if roles[repr(entry.path)].kind == "parameter")
    changed.sort(key=lambda change: _sort_key(change, roles[repr(change.path)]))
    has_unlisted = any(side.document.unreadable for side in sides)
    counted = Count("tensor", len(read), len(compared), has_unlisted=has_unlisted)
    unchanged = [e.path for e in read if not e.difference.differs and e.a.dtype == e.b.dtype]
    forms = (Unequal(path, _dtype_and_shape(x), _dtype_and_shape(y)) for path, x, y in tensors)
    return DiffResult(
        **common_fields(outcomes, rules, counted),
        a=sides[0].document.file,
        b=sides[1].document.file,
        unchanged=tuple(unchanged),
        changed=tuple(changed),
        unmeasured=tuple(path for path, _, _ in tensors if repr(path) not in read_paths),
        non_finite_in_both=tuple(entry.path for entry in parameters if entry.shares_non_finite),
        roles=roles,
        is_partial=bool(unread_parts),
        only_a=tuple(aligned.only_a),
        only_b=tuple(aligned.only_b),
        mismatched=tuple(form for form in forms if form.a != form.b),
        values=values,
        renames=tuple(aligned.renames),
        weights=aligned.weights,
        tolerance=tolerance,
    )


def _select(aligned: Alignment, globs: Globs, sides: list[Checkpoint]) -> list[str]:
    """Keep what the globs match, and return those of them that match nothing."""
    paths = [left[0] for left, _ in aligned.pairs] or aligned.only_a + aligned.only_b
    known = [*paths, *aligned.only_a, *aligned.only_b, *(v.path for s in sides for v in s.visits)]
    aligned.pairs = [pair for pair in aligned.pairs if any(globs.covers(path) for path, _ in pair)]
    aligned.only_a = list(filter(globs.covers, aligned.only_a))
    aligned.only_b = list(filter(globs.covers, aligned.only_b))
    if not (aligned.pairs or aligned.only_a or aligned.only_b):
        raise no_match(globs.patterns, paths)
    return [p for p in globs.patterns if not any(map(Globs([p]).covers, known))]


def _open(source: object) -> Checkpoint:
    document = open_source(source)
    with errors_in(document.file):
        return Checkpoint(document)


def _dtype_and_shape(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "shape": list(tensor.shape)}


def _change(path: Path, difference: Difference) -> Change:
    max_abs = difference.max_abs if difference.finite else None
    return Change(path, max_abs, difference.rel_l2, difference.cosine, difference.non_finite)


def _sort_key(change: Change, role: Role) -> tuple[float, ...]:
    group = not change.non_finite, KINDS.index(role.kind), role.is_counter
    return *group, -change.non_finite, -(change.rel_l2 or 0.0), -(change.max_abs or 0.0)


def _unread_parts(sides: list[Checkpoint]) -> Iterator[Skipped]:
    in_a, in_b = (side.document.unread for side in sides)
    for what in dict.fromkeys([*in_a, *in_b]):
        where = "both" if what in in_a and what in in_b else "A" if what in in_a else "B"
        yield Skipped("values", f"{where}: {what}")


def _scales(sides: list[Checkpoint], aligned: Alignment, changed: list[Change]) -> Outcomes:
    paths = {repr(change.path) for change in changed}
    pairs = [pair for pair in aligned.pairs if repr(pair[0][0]) in paths]
    for name, side, items in zip("AB", sides, zip(*pairs, strict=True), strict=False):
        yield from unapplied_scales(name, side, ((p, t) for p, t in items if isinstance(t, Tensor)))


def _damage(sides: list[Checkpoint], aligned: Alignment, compared: list[_Compared]) -> Outcomes:
    for number, side in enumerate(sides):
        leaves = (pair[number] for pair in aligned.pairs)
        tensors = ((p, node.data) for p, node in leaves if isinstance(node, Tensor))
        found = damage.damage_in_brief(side.document, tensors)
        for finding in (*found, *weights.conflicts_in_folder(side)):
            yield replace(finding, file=side.document.file)
    yield from damage.unread_tensors(
        (e.path, e.difference.failure) for e in compared if e.a.has_data and e.b.has_data
    )


def _skipped(measured: list[Difference], sides: list[Checkpoint], globs: Globs | None) -> Outcomes:
    if globs:
        yield Skipped("values", f"nothing outside {listing(globs.patterns)} was compared")
    else:
        yield from files_of_one_side(sides[0].document, sides[1].document)
    for reason, number in Counter(d.failure.reason for d in measured if d.failure).items():
        yield Skipped("values", f"{count(number, 'tensor')}: {reason}")
    if any(side.document.file for side in sides):
        yield Skipped("checksum", "`trainvet show` verifies them")
