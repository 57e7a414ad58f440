"""`show`: every value of a file or a live object, and what is wrong with them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainvet.checks import files
from trainvet.commands.show.gradients import Gradients, gradients_of
from trainvet.contents.measured import Contents
from trainvet.contents.outline import Outline
from trainvet.contents.preview import Preview, preview
from trainvet.contents.tensor_table import TensorEntry
from trainvet.core.errors import UsageError, errors_in
from trainvet.core.paths import Globs
from trainvet.core.tree import Document
from trainvet.findings import Ignore, Outcomes, Result, Skipped, common_fields
from trainvet.parallel.cluster import on_cluster
from trainvet.parallel.tasks import Progress
from trainvet.sources import live_document, open_source


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ShowResult(Result):
    """The result of `show`. It prints as the command does.

    Attributes:
        file, size: The path or URL and its size in bytes, or None for a live object.
        format: The format's name.
        metadata: Text from the file's header, such as that of safetensors.
        tensors: Each tensor's path, dtype, shape, device and statistics.
        gradients: The same for the gradients of a live module, where it has some.
    """

    command = "show"
    file: str | None
    format: str
    size: int | None
    metadata: dict[str, str]
    outline: Outline = field(repr=False)
    only: tuple[str, ...] = field(repr=False)
    preview: Preview | None = field(default=None, repr=False)
    backward: Gradients | None = field(default=None, repr=False)

    @cached_property
    def tensors(self) -> tuple[TensorEntry, ...]:
        return tuple(self.outline.tensors)

    @property
    def gradients(self) -> tuple[TensorEntry, ...]:
        return tuple(self.backward.contents.entries) if self.backward else ()

    @property
    def checksums(self) -> int:
        return self.coverage["checksum"].read

    def _own_fields(self) -> dict[str, Any]:
        gradients = {"gradients": [g.to_dict() for g in self.gradients]} if self.backward else {}
        tensors = map(TensorEntry.to_dict, self.outline.tensors)
        contents = {"tensors": tensors, "tree": self.outline.to_dict()}
        return super()._own_fields() | contents | gradients


def show(
    source: object,
    *,
    only: str | Iterable[str] = (),
    stats: bool = True,
    cluster: Any = None,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
) -> ShowResult:
    """List and check every value of a file or a live object.

    >>> [(f.code, f.path) for f in show("examples/checkpoint.pt").findings]
    [('nan', ('model', 'bn.running_var'))]

    Args:
        source: A path or URL, or a live object such as a batch or a module.
        only: Globs of the paths to read. By default, all are read.
        stats: If False, read only names, dtypes and shapes.
        cluster: A dask `Client`, or a scheduler's address, whose workers read the file.
        ignore: Findings to leave out, as CODE or CODE:GLOB.
        progress: Called with the bytes read so far and the total.

    Returns:
        The tensors with their statistics, and the findings.
    """
    rules, globs = Ignore(ignore), Globs.of(only)
    document = open_source(source)
    if cluster is not None and not document.file:
        raise UsageError("a cluster reads files, and this is a live object", "Save it first.")
    with on_cluster(cluster):
        return _show_document(document, source, rules, globs, stats, progress)


def show_live(value: object) -> ShowResult:
    return _show_document(live_document(value), value, Ignore(()), None, True, None)


def _show_document(
    document: Document,
    source: object,
    rules: Ignore,
    globs: Globs | None,
    stats: bool,
    progress: Progress | None,
) -> ShowResult:
    with errors_in(document.file):
        contents = Contents(document, globs, stats, progress)
        outcomes = contents.run_checks(files.CHECKS)
        if document.folder and not globs:
            outcomes += _check_folder(contents, reads_values=stats)
    if isinstance(source, str | os.PathLike) and os.fsdecode(source).endswith("trainer_state.json"):
        outcomes += [Skipped("curves", "`trainvet info` on this file reads it as a log")]
    gradients = None
    if not document.file:
        selected = {str(path[0]) for path in contents.entries.paths if path}
        if gradients := gradients_of(source, selected, stats):
            outcomes += gradients.outcomes()
    return ShowResult(
        **common_fields(outcomes, rules, *contents.counts()),
        file=document.file,
        format=document.format,
        size=document.size,
        metadata=contents.metadata,
        outline=contents.outline,
        only=globs.patterns if globs else (),
        preview=preview(document, contents.selected, contents.structure, globs),
        backward=gradients,
    )


def _check_folder(contents: Contents, *, reads_values: bool) -> Outcomes:
    from trainvet.checkpoints.models.folder import SavedModel
    from trainvet.checks.folders.run import check_folder

    summary_of = contents.summary_of if reads_values else None
    models = [SavedModel(contents, weights, summary_of) for weights in contents.structure.models]
    return check_folder(contents.document, models)
