"""`diff`: what differs between two sources, and by how much."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.models.scales import Scaled, is_scaled, scaled_weights
from trainvet.checks.files import damage, weights
from trainvet.commands.diff.adapters import compare_adapters
from trainvet.commands.diff.alignment import Alignment, align
from trainvet.commands.diff.caveats import unapplied_scales
from trainvet.commands.diff.comparison import Comparison
from trainvet.commands.diff.differences import Differences
from trainvet.commands.diff.other_files import differing_files, files_of_one_side
from trainvet.commands.diff.result import DiffResult
from trainvet.core.errors import UsageError, errors_in
from trainvet.core.paths import Globs, no_match
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, listing
from trainvet.core.tree import Node, Path
from trainvet.findings import Count, Ignore, Outcomes, Skipped, common_fields
from trainvet.parallel.tasks import Progress
from trainvet.sources import open_source
from trainvet.stats.pairs.difference import Tolerance

__all__ = ["DiffResult", "diff"]


def diff(
    a: object,
    b: object,
    *,
    adapter: object = None,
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
        adapter: A LoRA adapter's folder. `b` should then be `a` with this adapter merged.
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
    if adapter is not None and globs:
        raise UsageError("a merge is judged as a whole", "Leave out --only.")
    sides = [_open(source) for source in (a, b)]
    aligned = align(sides[0], sides[1], globs)
    unmatched = _select(aligned, globs, sides) if globs else []
    structure = sides[aligned.has_paths_of_b].structure
    effective, merging = _with_scales(aligned, sides), None
    if adapter is not None:
        from trainvet.commands.diff.merge import Merging

        merging = Merging(_open(adapter), effective, sides[1], progress)
        aligned = effective
    adapters = compare_adapters(sides, effective, globs, tolerance)
    as_stored = in_effect = Comparison(aligned, structure, tolerance, progress)
    scaled = _scaled_paths(effective)
    if not merging and (scaled or adapters.effects or adapters.settings):
        in_effect = Comparison(effective, structure, tolerance, progress, as_stored)
    # A merge may well be saved in another dtype.
    own = shown = as_stored.differences(excuses_casts=merging is not None)
    if in_effect is not as_stored:
        shown = in_effect.differences(adapters.effects, adapters.settings)
    for side in sides:
        side.document.check_unchanged()
    gaps = [Skipped("values", f"no path matches {pattern}") for pattern in unmatched]
    gaps += _unread_parts(sides, as_stored.ungathered)
    if not globs:
        gaps += differing_files(sides[0].document, sides[1].document, adapters.config_files)
    outcomes = [
        *_damage(sides, aligned, as_stored),
        *aligned.skipped,
        *gaps,
        *adapters.skipped,
        *_unscaled(sides, in_effect, shown),
        *_skipped(as_stored, sides, globs),
    ]
    has_unlisted = any(side.document.unreadable for side in sides)
    merge, judged, read = None, 0, len(as_stored.read)
    if merging:
        is_whole = read == as_stored.compared and not (as_stored.ungathered or has_unlisted)
        merge, found = merging.conclude(own, is_whole=is_whole)
        outcomes[:0], judged = found, merging.judged
    total = as_stored.compared + judged
    counted = Count("tensor", read + judged, total, has_unlisted=has_unlisted)
    common = common_fields(outcomes, rules, counted)
    if shown is not own:
        # The report has the scaled figures, so only a reader of `changed` needs this caveat.
        unscaled = (s for s in _unscaled(sides, as_stored, own) if s not in outcomes)
        common["skipped"] = (*common["skipped"], *unscaled)
    return DiffResult(
        **common,
        **own.as_fields(),
        a=sides[0].document.file,
        b=sides[1].document.file,
        is_partial=bool(gaps),
        renames=tuple(aligned.renames),
        weights=aligned.weights,
        tolerance=tolerance,
        in_effect=None if shown is own else shown,
        casts=tuple(in_effect.paths[number] for number in in_effect.casts),
        effects=tuple(path for path, _ in adapters.effects),
        scaled=tuple(scaled),
        merge=merge,
    )


def _select(aligned: Alignment, globs: Globs, sides: list[Checkpoint]) -> list[str]:
    """Keep what the globs match, and return those of them that match nothing."""
    paths = aligned.paths_a or aligned.only_a + aligned.only_b
    own = [*paths, *aligned.only_a, *aligned.only_b]
    aligned.keep(lambda a, b: globs.covers(a) or (a is not b and globs.covers(b)))
    aligned.only_a = list(filter(globs.covers, aligned.only_a))
    aligned.only_b = list(filter(globs.covers, aligned.only_b))
    if not (aligned.a or aligned.only_a or aligned.only_b):
        raise no_match(globs.patterns, paths)

    def known() -> Iterator[Path]:
        yield from own
        yield from (visit.path for side in sides for visit in side.visits)

    return [p for p in globs.patterns if not any(map(Globs([p]).covers, known()))]


def _open(source: object) -> Checkpoint:
    document = open_source(source)
    with errors_in(document.file):
        return Checkpoint(document)


def _with_scales(aligned: Alignment, sides: list[Checkpoint]) -> Alignment:
    """Put weights in place of FP8 codes. A scale that only one side has is then no difference."""
    in_a, in_b = (scaled_weights(side.tensors) if _has_fp8(side) else {} for side in sides)
    if not (in_a or in_b):
        return replace(aligned)
    a, b = [in_a.get(id(x), x) for x in aligned.a], [in_b.get(id(y), y) for y in aligned.b]

    def without_scales(paths: list[Path], nodes: list[Node]) -> list[Path]:
        data = (getattr(node, "data", None) for node in nodes)
        applied = {repr(scaled.scale_path) for scaled in data if isinstance(scaled, Scaled)}
        return [path for path in paths if repr(path) not in applied]

    only_a, only_b = without_scales(aligned.only_a, a), without_scales(aligned.only_b, b)
    return replace(aligned, a=a, b=b, only_a=only_a, only_b=only_b)


def _has_fp8(side: Checkpoint) -> bool:
    return any(name.startswith("float8") for name in {t.element.name for t in side.bare_tensors})


def _scaled_paths(aligned: Alignment) -> list[Path]:
    pairs = zip(aligned.paths_a, aligned.a, aligned.b, strict=True)
    return [path for path, x, y in pairs if is_scaled(x) or is_scaled(y)]


def _unread_parts(sides: list[Checkpoint], ungathered: int) -> Iterator[Skipped]:
    in_a, in_b = (side.document.unread for side in sides)
    for what in dict.fromkeys([*in_a, *in_b]):
        where = "both" if what in in_a and what in in_b else "A" if what in in_a else "B"
        yield Skipped("values", f"{where}: {what}")
    if ungathered:
        reason = "with no elements in either, as ZeRO-3 and FSDP leave weights on each rank"
        yield Skipped("values", f"{count(ungathered, 'tensor')} {reason}")


def _unscaled(sides: list[Checkpoint], read: Comparison, found: Differences) -> Iterator[Skipped]:
    for number, (name, side) in enumerate(zip("AB", sides, strict=True)):
        yield from unapplied_scales(name, side, read.changed_tensors(found, number))


def _damage(sides: list[Checkpoint], aligned: Alignment, comparison: Comparison) -> Outcomes:
    paired = (aligned.paths_a, aligned.a), (aligned.paths_b, aligned.b)
    for side, (paths, nodes) in zip(sides, paired, strict=True):
        leaves = zip(paths, nodes, strict=True) if side.absent else ()
        tensors = ((path, node.data) for path, node in leaves if isinstance(node, Tensor))
        found = damage.damage_in_brief(side.document, tensors)
        for finding in (*found, *weights.conflicts_in_folder(side)):
            yield replace(finding, file=side.document.file)
    failures = comparison.failures()
    yield from damage.unread_tensors((path, why) for path, why, is_new in failures if is_new)


def _skipped(comparison: Comparison, sides: list[Checkpoint], globs: Globs | None) -> Outcomes:
    if globs:
        yield Skipped("values", f"nothing outside {listing(globs.patterns)} was compared")
    else:
        yield from files_of_one_side(sides[0].document, sides[1].document)
    for reason, number in Counter(why.reason for _, why, _ in comparison.failures()).items():
        yield Skipped("values", f"{count(number, 'tensor')}: {reason}")
    if any(side.document.file for side in sides):
        yield Skipped("checksum", "`trainvet show` verifies them")
