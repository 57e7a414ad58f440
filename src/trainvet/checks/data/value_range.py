"""Images that were scaled or normalised wrongly."""

from collections.abc import Iterable

from trainvet.conventions.image_normalisation import mistake_in
from trainvet.core.text import rounded
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Field

VALUE_RANGE = FindingType(
    "value-range",
    "warning",
    cause="Images have the range that scaling or normalising twice, or normalising 0..255, gives.",
    cure="Keep one division by 255 and one Normalize.",
)


@check
def value_range(sample_pass: SamplePass) -> Outcomes:
    in_samples = list(_wrong_ranges(sample_pass.fields.values(), ""))
    return in_samples or _wrong_ranges(sample_pass.batch_fields.values(), " after collating")


def _wrong_ranges(fields: Iterable[Field], when: str) -> Outcomes:
    for field in fields:
        is_float = any(dtype.startswith(("float", "bfloat")) for dtype in field.dtypes)
        channels = field.channel_summaries
        if is_float and (mistake := mistake_in(channels)):
            low, high = min(c.min for c in channels), max(c.max for c in channels)
            message = f"spans {rounded(low, 4)} to {rounded(high, 4)}{when}, as if {mistake.what}"
            yield VALUE_RANGE(message, field.path, hint=mistake.cure)
