"""`show`: every value of a file or a live object, and what is wrong with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainvet.checks.files import damage, optimizer_state
from trainvet.checks.files.non_finite import non_finite
from trainvet.checks.files.value_roles import Roles
from trainvet.contents.outline import Entry, TensorEntry, outline, unmeasured
from trainvet.contents.preview import Preview, preview
from trainvet.conventions.checkpoint_structure import find_structure
from trainvet.core.errors import NoMatchError, UsageError, errors_in
from trainvet.core.paths import Globs, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, listing
from trainvet.core.tree import Document, Path
from trainvet.core.walk import Visit, walk
from trainvet.findings.coverage import Count, Skipped
from trainvet.findings.finding import Finding
from trainvet.findings.ignore import Ignore
from trainvet.findings.result import Result, common_fields
from trainvet.parallel.executor import Progress, on_cluster
from trainvet.sources import live_document, open_source
from trainvet.stats.measure import Measurements, measure


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ShowResult(Result):
    """Adds the public `file`, `format`, `size`, `metadata` and `tensors` to a result."""

    command = "show"
    file: str | None
    format: str
    size: int | None
    metadata: dict[str, str]
    tensors: tuple[TensorEntry, ...]
    outline: Entry
    only: tuple[str, ...]
    preview: Preview | None = None

    def _own_fields(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "format": self.format,
            "size": self.size,
            "metadata": dict(self.metadata),
            "tensors": [tensor.to_dict() for tensor in self.tensors],
            "tree": self.outline.to_dict(),
        }


def show(
    source: object,
    *,
    only: str | Iterable[str] = (),
    stats: bool = True,
    cluster: Any = None,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
) -> ShowResult:
    """Examine a file, given its path, or a live object. The result prints as the command does.

    >>> [(f.code, f.path) for f in show("examples/checkpoint.pt").findings]
    [('nan', ('model', 'bn.running_var'))]

    `only` takes globs, and `ignore` rules of the form CODE or CODE:GLOB. With `stats=False` no
    tensor data is read. `progress` is called with the bytes done and the bytes in all.
    """
    rules, globs = Ignore(ignore), Globs.of(only)
    document = open_source(source)
    if cluster is not None and not document.file:
        raise UsageError("a cluster reads files, and this is a live object", "Save it first.")
    with on_cluster(cluster):
        return examine(document, globs, stats, rules, progress)


def show_live(value: object, *, keeps_preview: bool = True) -> ShowResult:
    return examine(live_document(value), None, True, Ignore(()), None, keeps_preview=keeps_preview)


def examine(
    document: Document,
    globs: Globs | None,
    stats: bool,
    rules: Ignore,
    progress: Progress | None,
    *,
    keeps_preview: bool = True,
) -> ShowResult:
    with errors_in(document.file):
        everything = list(walk(document.root))
        visits = everything if globs is None else _chosen(document, globs, everything)
        structure = find_structure(document.root, everything)
        roles = Roles(document.root, structure)
        tensors = _tensors(visits)
        if stats:
            records = [storage for _, storage in document.records]
            measured = measure([tensor for _, tensor in tensors], records, progress)
        else:
            measured = Measurements([unmeasured(tensor) for _, tensor in tensors])
        entries = _entries(tensors, measured, roles)
        tree = outline(visits, entries)
        summaries = {
            id(t): m.summary for (_, t), m in zip(tensors, measured.of_tensors, strict=True)
        }
        findings = [
            *damage.file_damage(document),
            *_checksum_failures(document, tensors, measured),
            *damage.absent_data((entry.path, entry.measured.absent) for entry in entries),
            *non_finite(visits, tree, roles),
            *optimizer_state.dead_moments(structure, lambda tensor: summaries.get(id(tensor))),
            *optimizer_state.best_is_last(document.root, structure),
            *damage.pickle_findings(document.pickle, everything),
            *damage.oversized_views(tensors if globs is None else _tensors(everything)),
        ]
        document.check_unchanged()
    if globs is not None:
        findings = [f for f in findings if f.path is None or globs.covers(f.path)]
    read = sum(entry.measured.summary is not None for entry in entries)
    counts = (
        Count("tensor", read, len(entries), "every value of {}"),
        Count("checksum", sum(measured.checksums.values())),
    )
    return ShowResult(
        **common_fields([*findings, *_skipped(document, entries, stats, globs)], rules, *counts),
        file=document.file,
        format=document.format,
        size=document.size,
        metadata=document.metadata,
        tensors=tuple(entries),
        outline=tree,
        only=globs.patterns if globs else (),
        preview=preview(document, visits, structure, globs) if keeps_preview else None,
    )


def _chosen(document: Document, globs: Globs, everything: Sequence[Visit]) -> list[Visit]:
    visits = list(walk(document.root, globs))
    if not visits:
        examples = [path_text(path) for path, _ in _tensors(everything)] or [
            path_text(v.path) for v in everything[1:]
        ]
        hint = (
            f"Paths here look like {listing(examples, 3)}."
            if any(examples)
            else "It holds one value."
        )
        raise NoMatchError(f"no path matches {listing(globs.patterns)}", hint)
    return visits


def _tensors(visits: Iterable[Visit]) -> list[tuple[Path, Tensor]]:
    return [(visit.path, visit.node) for visit in visits if isinstance(visit.node, Tensor)]


def _entries(
    tensors: list[tuple[Path, Tensor]], measured: Measurements, roles: Roles
) -> list[TensorEntry]:
    first_paths: dict[object, Path] = {}
    entries = []
    for (path, tensor), measurement in zip(tensors, measured.of_tensors, strict=True):
        first = first_paths.setdefault(tensor.identity, path)
        same_as = first if first is not path and tensor.size else None
        entries.append(
            TensorEntry(
                path,
                tensor.dtype,
                tensor.shape,
                tensor.device,
                tensor.layout,
                measurement,
                same_as,
                roles.owner(path),
            )
        )
    return entries


def _checksum_failures(
    document: Document, tensors: list[tuple[Path, Tensor]], measured: Measurements
) -> Iterator[Finding]:
    failed = {storage for storage, is_right in measured.checksums.items() if not is_right}
    if not failed:
        return
    for name, storage in document.records:
        if storage in failed:
            yield damage.damage("checksum", f"fails its checksum: {name}")
    for (path, tensor), measurement in zip(tensors, measured.of_tensors, strict=True):
        is_reported = measurement.absent and measurement.absent.code
        if failed.intersection(tensor.storages) and not is_reported:
            yield damage.damage("checksum", "its storage fails its checksum", path)


def _skipped(
    document: Document, entries: list[TensorEntry], stats: bool, globs: Globs | None
) -> Iterator[Skipped]:
    if globs:
        yield Skipped("values", f"nothing outside {listing(globs.patterns)} was read")
        for pattern in globs.patterns if len(globs.patterns) > 1 else ():
            if next(walk(document.root, Globs([pattern])), None) is None:
                yield Skipped("values", f"no path matches {pattern}")
    if not stats:
        yield Skipped("values", "no tensor data was read (--no-stats)")
    absences = (entry.measured.absent for entry in entries)
    reasons = Counter(
        "their data is damaged or missing" if a.code and not a.cause else a.reason
        for a in absences
        if a
    )
    for reason, number in reasons.items():
        yield Skipped("values", f"{count(number, 'tensor')}: {reason}")
    yield from (Skipped("values", what) for what in document.unread)
    if document.no_checksums:
        yield Skipped("checksum", document.no_checksums)
    elif document.file and not stats:
        yield Skipped("checksum", "no tensor data was read (--no-stats)")
