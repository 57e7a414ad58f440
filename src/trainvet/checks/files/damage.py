"""What a file's index alone shows: missing data, dangerous pickles, wasted space."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from trainvet.core.paths import path_text
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tensor_data.strided import Strided
from trainvet.core.text import count, listing, shell_quote, size_text
from trainvet.core.tree import Document, Group, Path, PickleFacts, Reference
from trainvet.core.walk import Visit, walk
from trainvet.findings.finding import Finding

_LEAST_WASTE = 64 << 10  # bytes
_COPY_AGAIN = "Copy or download the file again, or use an earlier one."
_HINTS = {
    "truncated": f"The save or the copy was interrupted. {_COPY_AGAIN}",
    "unreadable": f"The file is damaged, or something else than torch wrote it. {_COPY_AGAIN}",
    "checksum": f"Bytes changed after the save, and torch.load would not notice. {_COPY_AGAIN}",
    "no-data": "Such a file has room for the values, and zeros in it. Save it without skip_data.",
}
_DAMAGE = {
    "truncated": "missing: {}",
    "unreadable": "cannot be read: {}",
    "checksum": "fails its checksum: {}",
}


def damage(code: str, message: str, path: Path | None = None) -> Finding:
    return Finding(code, "warning" if code == "no-data" else "error", message, _HINTS[code], path)


def file_damage(document: Document, *, is_rescued: bool = False) -> Iterator[Finding]:
    if document.missing:
        yield _what_survives(document, is_rescued)
    for part in document.unreadable:
        yield _not_read(replace(part, reason=_DAMAGE[str(part.code)].format(part.reason)), None)


def _not_read(absent: Absent, path: Path | None) -> Finding:
    finding = damage(str(absent.code), absent.reason, path)
    return replace(finding, hint=absent.cause.hint) if absent.cause else finding


def _what_survives(document: Document, is_rescued: bool) -> Finding:
    tensors = [(path, node) for path, node, _ in walk(document.root) if isinstance(node, Tensor)]
    lost = [path for path, t in tensors if isinstance(t.data, Absent) and t.data.code]
    left = len(tensors) - len(lost)
    message = listing(document.missing, 3)
    if tensors:
        message += f"; {left:,} of {count(len(tensors), 'tensor')} left whole"
    if any(lost):
        message += f"; lost: {listing([path_text(path) for path in lost])}"
    finding = damage("truncated", message)
    if is_rescued or not (left and document.file):
        return finding
    command = f"trainvet extract {shell_quote(document.file)} -o rescued.safetensors"
    return replace(finding, hint=f"{finding.hint} To save what is left:\n    {command}")


def absent_data(tensors: Iterable[tuple[Path, object]]) -> Iterator[Finding]:
    for path, data in tensors:
        if isinstance(data, Absent) and data.code:
            yield _not_read(data, path)


def damage_in_brief(
    document: Document, tensors: Iterable[tuple[Path, object]], *, is_rescued: bool = False
) -> Iterator[Finding]:
    """For reports that list no tensors: what a cut has lost is one finding."""
    yield from file_damage(document, is_rescued=is_rescued)
    yield from without_each_loss(document, absent_data(tensors))


def without_each_loss(document: Document, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Leaves out the tensors that the finding about the whole file has counted."""
    is_counted = bool(document.missing)
    return (
        f for f in findings if not (is_counted and f.code == "truncated" and f.path is not None)
    )


def one_per_code(findings: Iterable[Finding]) -> Iterator[Finding]:
    """For reports that list no tensors: the first of each kind, with a count of the rest."""
    groups: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        is_per_tensor = finding.path is not None and (
            finding.severity == "error" or finding.index or finding.code == "dead-moments"
        )
        groups.setdefault((finding.code, finding.severity) if is_per_tensor else number, []).append(
            finding
        )
    for first, *rest in groups.values():
        more = f"; likewise in {count(len(rest), 'more tensor')}" if rest else ""
        yield replace(first, message=first.message + more)


def oversized_views(tensors: Iterable[tuple[Path, Tensor]]) -> Iterator[Finding]:
    """`tensors` is all of the file's: views that share a storage out between them waste nothing."""
    used: dict[Storage, int] = {}
    first: dict[Storage, Path] = {}
    for path, tensor in tensors:
        if isinstance(tensor.data, Strided):
            storage = tensor.data.storage
            used[storage] = used.get(storage, 0) + tensor.size * tensor.element.size
            first.setdefault(storage, path)
    for storage, needed in used.items():
        stored = storage.source.size
        if stored >= 2 * needed and stored - needed >= _LEAST_WASTE:
            yield Finding(
                "oversized-view",
                "note",
                f"keeps {size_text(stored)} of storage for {size_text(needed)} of values",
                "torch.save writes all of the tensor that a slice came from. Call .clone() on the "
                "slice before saving it.",
                first[storage],
            )


def pickle_findings(facts: PickleFacts | None, visits: Sequence[Visit]) -> Iterator[Finding]:
    if facts is None or not (facts.dangerous or facts.refused or facts.obstacle):
        return
    paths = {id(v.node): v.path for v in reversed(visits) if isinstance(v.node, Group)}

    def with_place(reference: Reference) -> str:
        if reference.place is None or id(reference.place[0]) not in paths:
            return reference.name
        container, position = reference.place
        path = (*paths[id(container)], container.key_at(position))
        return f"{reference.name} (at {path_text(path)})"

    def described(references: list[Reference]) -> str:
        return listing(list({r.name: with_place(r) for r in references}.values()), 6)

    if facts.dangerous:
        yield Finding(
            "runs-code",
            "warning",
            f"loading this file with pickle would run {described(facts.dangerous)}",
            "trainvet ran nothing. Do not open it with pickle.load, or with "
            "torch.load(weights_only=False), unless you know why it does this.",
        )
    if facts.refused or facts.obstacle:
        reason = f"it needs {described(facts.refused)}" if facts.refused else facts.obstacle
        message = f"torch.load refuses this file by default: {reason}"
        yield Finding("needs-unsafe-load", "note", message, _way_in(facts))


def _way_in(facts: PickleFacts) -> str:
    names = list(dict.fromkeys(reference.name for reference in facts.refused))
    # The user will paste this, so nothing from the file may be in it but dotted names.
    is_plain = all(part.isidentifier() and part.isascii() for n in names for part in n.split("."))
    if facts.dangerous or not is_plain:
        return "Do not allow these. trainvet.load reads the tensors without running anything."
    obstacle = facts.obstacle
    if "builtins.getattr" in names:
        obstacle = obstacle or "to allow getattr is to allow everything"
    if obstacle:
        return (
            f"No allow-list will do for torch.load: {obstacle}. trainvet.load reads the tensors "
            "safely; pass weights_only=False only if you trust the file."
        )
    modules = {"torch", *(_in_numpy2(reference.module + ".")[:-1] for reference in facts.refused)}
    allowed = [
        name if _in_numpy2(name) == name else f'({_in_numpy2(name)}, "{name}")' for name in names
    ]
    return (
        "If you trust these, allow them before torch.load:\n"
        f"    import {', '.join(sorted(modules))}\n"
        "    torch.serialization.add_safe_globals([\n"
        + "".join(f"        {entry},\n" for entry in allowed)
        + "    ])"
    )


def _in_numpy2(name: str) -> str:
    return (
        "numpy._core." + name.removeprefix("numpy.core.")
        if name.startswith("numpy.core.")
        else name
    )
