"""What `extract` left out or converted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.checks.files import damage, pickle_safety
from trainvet.contents.index import FileIndex
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing
from trainvet.findings import Finding, FindingType, check

if TYPE_CHECKING:
    from trainvet.contents.extraction import Extraction

NOT_SAVED = FindingType(
    "not-saved",
    "warning",
    cause="`extract` left out a tensor that has no values, that safetensors cannot hold, or that "
    "is far larger than its stored data.",
    cure="Leave it out with --only, or read it with trainvet.load if it has values.",
)
CONVERTED = FindingType(
    "converted",
    "note",
    cause="`extract` wrote a sparse tensor dense, or a quantized one as float32.",
    cure="Nothing needs fixing: the values are the same.",
)


@check
def unsaved_tensors(extraction: Extraction) -> Iterator[Finding]:
    document, copies, checksum_problems = extraction
    problems = copies.lost()
    yield from damage.damage_in_brief(document, problems, is_extracting=True)
    yield from damage.failed_records(document, checksum_problems)
    yield from (NOT_SAVED(why.reason, path) for path, why in problems if why.code is None)


@check
def source_runs_code(extraction: Extraction) -> Iterator[Finding]:
    if (facts := extraction.document.pickle) and facts.dangerous:
        yield from pickle_safety.runs_code(FileIndex(extraction.document))


@check
def converted_tensors(extraction: Extraction) -> Iterator[Finding]:
    copies = extraction.copies
    tensors, names = copies.tensors, copies.paths
    sparse = [path_text(names[n]) for n in copies.saved() if "sparse" in tensors[n].layout]
    converted = (n for n in copies.saved() if copies.dtypes[n] is not tensors[n].element)
    quantized = [path_text(names[n]) for n in converted]
    for paths, kind, form in ((sparse, "sparse", "dense"), (quantized, "quantized", "float32")):
        if paths:
            message = f"{count(len(paths), f'{kind} tensor')} saved as {form}: {listing(paths)}"
            hint = f"safetensors has no {kind} tensors. The values are the same."
            yield CONVERTED(message, hint=hint)
