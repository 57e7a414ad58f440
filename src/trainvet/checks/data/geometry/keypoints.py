"""Keypoints that cannot belong to their image.

A crop or a rotation pushes points out on every side, and that is healthy. Points that missed a
resize leave only by the right and the bottom, and swapped ones fit once they are swapped back.
"""

from dataclasses import replace
from enum import Enum

from trainvet.checks.data.per_sample import findings_of, one_for_all
from trainvet.core.dtypes import Array
from trainvet.core.paths import path_text
from trainvet.core.text import percent, rounded
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.samples.kinds import gathered, size_of_image
from trainvet.loaders.samples.sample import Sample

KEYPOINT_RANGE = FindingType(
    "keypoint-range",
    "warning",
    cause="Visible keypoints lie outside their image in a way that no crop or rotation explains.",
    cure="Resize and crop the keypoints with their image, and keep them in the order x, y.",
)
_Points = Enum("_Points", "ALL BEFORE BEYOND BEYOND_IF_SWAPPED")
_Outside = Enum("_Outside", "NEAR FAR")
_MIN_POINTS = 10
_MIN_SHARE_BEYOND, _MIN_SHARE_SWAPPED, _MAX_SHARE_OF_SLIPS = 0.25, 0.05, 0.1


@check
def keypoints_of_sample(sample: Sample) -> Outcomes:
    for leaf, values in gathered(sample.leaves, "keypoints", sample.is_batch):
        size, points = size_of_image(leaf, sample.leaves), _visible(values)
        if size is None or points is None:
            why = "has no image" if points is not None else "does not seem to hold x, y pairs"
            yield KEYPOINT_RANGE.skipped(f"{path_text(leaf.field)} {why}")
            continue
        assert leaf.notes
        counts, (height, width) = leaf.notes.counts, size
        is_beyond = (points > (width + 1, height + 1)).any(axis=1)
        counts[_Points.ALL] += len(points)
        counts[_Points.BEFORE] += int((points < -1).any(axis=1).sum())
        counts[_Points.BEYOND] += int(is_beyond.sum())
        counts[_Points.BEYOND_IF_SWAPPED] += int((points > (height + 1, width + 1)).any(1).sum())
        if is_beyond.any():
            distances = (points / (width, height)).max(axis=1)
            x, y = (rounded(n, 4) for n in points[distances.argmax()].tolist())
            message = f"has the point ({x}, {y}), in an image {width} wide and {height} high"
            how_far = _Outside.FAR if distances.max() > 1.5 else _Outside.NEAR
            sample.defer((how_far, sample.is_batch), KEYPOINT_RANGE(message, leaf.path))


def _visible(values: Array) -> Array | None:
    """Return x and y of the points that are marked as visible, or not marked as missing."""
    width = values.shape[-1] if values.ndim else 0
    if width > 3:  # flat, as COCO's triples are
        width = 3 if width % 3 == 0 and _are_flags(values[..., 2::3]) else 2
    if width < 2 or values.shape[-1] % width:
        return None
    rows = values.reshape(-1, width).astype(float)
    if width == 3:
        if not _are_flags(rows[:, 2]):  # a depth
            return None
        rows = rows[rows[:, 2] > 0, :2]
    is_missing = ((rows[:, 0] == rows[:, 1]) & (rows[:, 0] <= 0)) | (rows != rows).any(axis=1)
    points: Array = rows[~is_missing]
    return points


def _are_flags(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 2)).all())


@check
def keypoints_of_pass(sample_pass: SamplePass) -> Outcomes:
    own = [o for f in sample_pass.fields.values() for o in _of_field(f, sample_pass, False)]
    return own or [
        o for f in sample_pass.batch_fields.values() for o in _of_field(f, sample_pass, True)
    ]


def _of_field(field: Field, sample_pass: SamplePass, is_batch: bool) -> Outcomes:
    counts = field.notes.counts
    total, beyond = counts[_Points.ALL], counts[_Points.BEYOND]
    if not beyond or 10 * counts[_Points.BEFORE] > beyond:
        return
    near, far = (sample_pass.groups((how_far, is_batch), field) for how_far in _Outside)
    is_swapped = beyond > _MIN_SHARE_SWAPPED * total and not counts[_Points.BEYOND_IF_SWAPPED]
    if beyond >= _MIN_POINTS and (is_swapped or beyond > _MIN_SHARE_BEYOND * total):
        finding = one_for_all([*far, *near], sample_pass)
        message = f"{percent(beyond, total)} of the points are past the right or the bottom, "
        hint = "All would fit with x and y swapped." if is_swapped else finding.hint
        yield replace(finding, message=message + finding.message, hint=hint)
    elif sum(group.total for group in (*near, *far)) <= _MAX_SHARE_OF_SLIPS * sample_pass.checked:
        yield from findings_of(far, sample_pass)
