"""An image that is flipped or cropped at random, without its mask, boxes or keypoints."""

from collections.abc import Collection

from trainvet.conventions.field_roles import field_text
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.probed_loader import ProbedLoader
from trainvet.loaders.probes.augmented_pairs import READS, PairReader, Unpaired, is_annotation
from trainvet.loaders.sample_pass.observations import sorted_unique
from trainvet.loaders.sample_pass.readers import ask
from trainvet.loaders.samples.fields import Field

UNPAIRED_AUGMENT = FindingType(
    "unpaired-augment",
    "warning",
    cause="The image is flipped, cropped or rotated at random, and its mask, boxes, keypoints or "
    "depth stay as they are, or get a draw of their own.",
    cure="Transform them in one call: as tv_tensors with torchvision's v2, or as "
    "transform(image=..., mask=...) with albumentations.",
    note="another field changes too, which may say how the image was moved, or the mask may be "
    "one for inpainting",
)
_SAMPLES, _MIN_SAMPLES = 6, 2
_SECONDS = 0.5


@check
def unpaired_augment(probed: ProbedLoader) -> Outcomes:
    read = probed.sample_pass
    in_samples = read.is_random and _has_pairs(read.fields.values())
    collates = not in_samples and _has_pairs(read.batch_fields.values())  # which may augment too
    if not (collates or _has_pairs(read.fields.values())):
        return
    if not (probed.is_random or probed.random_fields):
        return
    found = None
    if probed.source.is_indexed and not read.has_crashed:
        indices = read.spread_indices(read.samples_within(_SECONDS / READS, 3, _SAMPLES))
        found = ask(read.settings, PairReader, (indices, collates))
    if found is None:
        yield UNPAIRED_AUGMENT.skipped("a sample could not be loaded twice")
        return
    by_field: dict[object, list[Unpaired]] = {}
    for each in found:
        by_field.setdefault(each.annotation, []).append(each)
    findings = [_finding(each) for each in by_field.values() if len(each) >= _MIN_SAMPLES]
    yield from findings[:1]
    yield from (finding.under(findings[0]) for finding in findings[1:])


def _has_pairs(fields: Collection[Field]) -> bool:
    has_images = any(field.kind in ("image", "video") for field in fields)
    return has_images and any(is_annotation(field.kind, field.path) for field in fields)


def _finding(found: list[Unpaired]) -> Finding:
    first = found[0]
    image, annotation = field_text(first.image), field_text(first.annotation)
    hashes = {x.fingerprint for x in found}
    does = "does not follow it" if None in hashes else "never changes"
    is_template = None not in hashes and len(hashes) == 1  # the same in every sample
    message = f"{image} is {first.motion} at random, and {annotation} {does}"
    return UNPAIRED_AUGMENT(
        message,
        first.annotation,
        severity="note" if is_template or all(x.may_be_meant for x in found) else None,
        samples=sorted_unique([x.sample for x in found]),
    )
