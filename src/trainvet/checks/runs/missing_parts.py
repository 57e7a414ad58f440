"""A checkpoint that lacks what the others of its series have."""

from collections.abc import Iterator

from trainvet.checkpoints.run import Run
from trainvet.checks.files.weights import NO_WEIGHTS
from trainvet.core.text import listing
from trainvet.findings import Finding, FindingType, check

INCOMPLETE = FindingType(
    "incomplete",
    "note",
    cause="A checkpoint's folder lacks a part, such as the optimizer, that most others have.",
    cure="The save was interrupted, or the part was deleted. A resume from it would not be exact.",
    warning="the part is a model",
)


@check
def missing_parts(run: Run) -> Iterator[Finding]:
    for row, parts in run.missing_parts.items():
        lacks_model = any(parts.values())
        if lacks_model and not row.has_weights:
            yield NO_WEIGHTS("it holds no weights, unlike the others", file=row.file)
        else:
            message = f"it has no {listing(list(parts))}, unlike the others"
            yield INCOMPLETE(message, file=row.file, severity="warning" if lacks_model else "note")
