"""`extract`: a source's intact tensors, written as safetensors."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trainvet.checks import files
from trainvet.commands.extract.tensor_names import SEE_SHOW, named_tensors
from trainvet.contents.extraction import Copies, Extraction, write_intact
from trainvet.contents.index import skipped_by_reader
from trainvet.core.atomic import open_atomically
from trainvet.core.errors import UsageError, error_for, errors_in
from trainvet.core.paths import Globs, path_json, path_text
from trainvet.core.tree import Document, Path
from trainvet.findings import Count, Ignore, Outcomes, Result, Skipped, common_fields
from trainvet.parallel.tasks import Progress
from trainvet.sources import open_source

_NOT_CHECKED = Skipped("values", "they are copied as they are; `trainvet show` looks for NaN")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ExtractResult(Result):
    """The result of `extract`. It prints as the command does.

    Attributes:
        file: The source's path or URL, or None for a live object.
        written: The output's path, as a tuple of one.
        saved, lost: The paths of the tensors that were written, and of those left out.
        names: The name in the output of each saved tensor.
    """

    command = "extract"
    file: str | None
    format: str = field(repr=False)
    written: tuple[str, ...]
    size: int = field(repr=False)  # of the file written
    saved: tuple[Path, ...]
    names: tuple[str, ...]
    lost: tuple[Path, ...]

    @property
    def checksums(self) -> int:
        return self.coverage["checksum"].read

    def _own_fields(self) -> dict[str, Any]:
        saved, lost = ([path_json(path) for path in paths] for paths in (self.saved, self.lost))
        return super()._own_fields() | {"saved": saved, "lost": lost}


def extract(
    source: object,
    output: str | os.PathLike[str],
    *,
    only: str | Iterable[str] = (),
    root: str | None = None,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
) -> ExtractResult:
    """Write the intact tensors of a file, or of a live object, to a safetensors file.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result = extract("examples/checkpoint.pt", f"{folder}/model.safetensors", root="model")
    >>> result.names[-1], result.lost
    ('fc.bias', ())

    Args:
        source: A path or URL, or a live object. It is never changed.
        output: The file to write, atomically. Its name must end in .safetensors.
        only: Globs of the tensors to write, matched against their whole paths.
        root: Write only the tensors below this path, named from there, as in a state dict.
        ignore: Findings to leave out, as CODE or CODE:GLOB.
        progress: Called with the bytes written so far and the total.

    Returns:
        The tensors that were saved and lost, and the findings.
    """
    rules, globs, target = Ignore(ignore), Globs.of(only), os.fsdecode(output)
    document = open_source(source)
    _check_target(target, document)
    with errors_in(document.file):
        copies = Copies(*named_tensors(document.root, root, globs))
        records = [storage for _, storage in document.records]
        with open_atomically(target) as file:
            problems = write_intact(file, copies, records, progress)
            document.check_unchanged()
            _require_any_saved(copies)
            size = file.tell()
        found = files.CHECKS.run(Extraction(document, copies, problems))
        outcomes: Outcomes = [*found, _NOT_CHECKED, *skipped_by_reader(document)]
    return ExtractResult(
        **common_fields(outcomes, rules, Count("checksum", [*problems.values()].count(None))),
        file=document.file,
        format=document.format,
        written=(target,),
        size=size,
        saved=tuple(map(copies.paths.__getitem__, copies.saved())),
        names=tuple(map(copies.names.__getitem__, copies.saved())),
        lost=tuple(path for path, _ in copies.lost()),
    )


def _check_target(target: str, document: Document) -> None:
    if any(file.is_stored_at(target) for file in document.files):
        message = "it is the input or a part of it, which extract never writes over"
        raise UsageError(message, "Give the output another name.", target)
    if not target.endswith(".safetensors"):  # so that a typo cannot overwrite a checkpoint
        hint = "Give the output a name that ends in .safetensors."
        raise UsageError("extract writes safetensors and nothing else", hint, target)


def _require_any_saved(copies: Copies) -> None:
    if len(copies.problems) == len(copies.tensors):
        path, problem = copies.paths[0], copies.problems[0]
        where = f"{path_text(path)}: " if path else ""
        message = f"it has no tensor that can be saved ({where}{problem.reason})"
        code = problem.cause.code if problem.cause else problem.code
        raise error_for(code or "no-tensors", message, f"Nothing was written. {SEE_SHOW}")
