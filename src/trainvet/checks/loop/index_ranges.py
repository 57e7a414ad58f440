"""Labels, token ids and positions that were out of range in a step."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from trainvet.checks.data.index_limits import out_of_range
from trainvet.core.text import listing
from trainvet.findings import Outcomes, check
from trainvet.loaders.sample_pass.observations import sorted_unique

if TYPE_CHECKING:
    from trainvet.loop.observers.index_ranges import BadIndices, IndexRanges


@check
def index_ranges(ranges: IndexRanges) -> Outcomes:
    recorder = ranges.recorder
    names = {pass_: entry.name for entry in recorder.loaders for pass_ in entry.passes}
    for fault in ranges.faults:
        finding = out_of_range(fault.limit, fault.values)
        of_loader = f" of {name}" if (name := fault.batch and names.get(fault.batch.of)) else ""
        yield replace(
            finding,
            message=f"in step {fault.step}, {_culprit(fault, of_loader)} {finding.message}",
            samples=fault.samples or (fault.batch.samples if fault.batch else None),
            step=fault.step,
            origin=recorder.origin(fault.site, "forward", fault.op),
        )


def _culprit(fault: BadIndices, of_loader: str) -> str:
    if not fault.samples:
        return f"the batch{of_loader}"
    samples = listing(list(map(str, sorted_unique(fault.samples))), 8)
    if len(fault.samples) == 1:
        return f"sample {samples}{of_loader}"
    return f"each of the samples {samples}{of_loader}"
