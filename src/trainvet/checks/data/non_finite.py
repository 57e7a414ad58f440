"""NaN and Inf in the fields of a sample."""

from dataclasses import replace

from trainvet.checks.files.non_finite import non_finite_values
from trainvet.contents.measured import Contents
from trainvet.conventions.field_roles import glob_of_field
from trainvet.core.paths import key_text
from trainvet.findings import Outcomes, check, ignore_option
from trainvet.loaders.samples.leaves import Leaf
from trainvet.loaders.samples.sample import Sample
from trainvet.sources import live_document


@check
def non_finite_fields(sample: Sample) -> Outcomes:
    for leaf in sample.leaves:
        if leaf.has_non_finite:
            yield from _findings(leaf)


def _findings(leaf: Leaf) -> Outcomes:
    """Apply the check of files to one leaf, so that -Inf in a mask is a note here too."""
    name = key_text(leaf.path[-1]) if leaf.path else "value"
    contents = Contents(live_document({name: leaf.node}))
    _, entry = contents.outline.preorder()
    summary = entry.tensor.measured.summary if entry.tensor else entry.numbers
    has_several = summary and summary.total > 1
    glob = glob_of_field(leaf.field)
    for finding in non_finite_values(contents):
        if finding.severity != "note":
            option = ignore_option(finding.code, glob or None)
            hint = "One such value makes the loss NaN. If your code masks it, pass"
            finding = replace(finding, severity="warning", hint=f"{hint} {option}.")
        message = f"has {finding.message}" if has_several else finding.message
        yield replace(finding, message=message, path=leaf.path)
