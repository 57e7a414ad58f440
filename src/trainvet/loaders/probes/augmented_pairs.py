"""Loading samples several times, to see whether their annotations move with the image."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

from trainvet.conventions.box_formats import box_rows, guess_format
from trainvet.conventions.field_facts import Kind
from trainvet.conventions.field_roles import PIXEL_MAP, UNTRANSFORMED, words_of
from trainvet.conventions.image_axes import image_size
from trainvet.conventions.name_words import path_words
from trainvet.core.dtypes import Array
from trainvet.core.tree import Path
from trainvet.loaders.sample_pass.index_reader import IndexReader
from trainvet.loaders.samples.kinds import numbers, partner
from trainvet.loaders.samples.leaves import Leaf, fingerprint
from trainvet.stats.pictures.image_motion import (
    MIN_SIDE,
    Motion,
    is_exact,
    motion_between,
    thumbnail,
)

READS = 6  # of each sample
_MAX_PAIRS, _MAX_WARPED_PAIRS = 5, 2
_MAX_DISAGREEMENT, _MAX_ROUNDING = 0.4, 0.01
_MAX_AREA_CHANGE = 1.15  # of a mask that is flipped or rotated


class Unpaired(NamedTuple):
    """Between two reads of a sample the image has moved, and an annotation has not followed."""

    sample: Any
    image: Path
    annotation: Path
    motion: Motion
    fingerprint: int | None  # of the annotation, or None if it differs between reads
    # Another field changes too and may say how the image was moved, or each read has another mask.
    may_be_meant: bool


def is_annotation(kind: Kind | None, path: Path) -> bool:
    if path_words(path) & UNTRANSFORMED:
        return False
    is_map = kind is None and bool(words_of(path) & PIXEL_MAP)
    return is_map or kind in ("class-mask", "boxes", "keypoints")


class PairReader(IndexReader):
    """Given indices and whether to collate, returns an `Unpaired` for each stale annotation."""

    def __call__(self, task: Any) -> Any:
        indices, collates = task
        found: list[Unpaired] = []
        for index in indices:
            reads = [self._read(index, collates) for _ in range(READS)]
            if all(reads):
                found += _unpaired(index, reads)
        return found

    def _read(self, index: Any, collates: bool) -> list[Leaf]:
        self._begin_fetch(0, 0, [index])
        with suppress(Exception):  # the pass has reported it
            item = self._get(index)
            item = self._parts.collate_list([item]) if collates else item
            return self._parts.options.leaves(item, collates)[0]
        return []


def _unpaired(index: Any, reads: Sequence[list[Leaf]]) -> Iterator[Unpaired]:
    def hashes(field: Path) -> list[int]:
        return [fingerprint([x for x in leaves if x.field == field]) for leaves in reads]

    fields = {leaf.field: leaf for leaf in reads[0][::-1]}
    is_random = {field: len(set(hashes(field))) > 1 for field in fields}
    images = [leaf for leaf in fields.values() if leaf.kind in ("image", "video")]
    if not images or not all(is_random[image.field] for image in images):
        return  # the annotations may belong to the image that stays
    others = [x for x in fields.values() if x.kind is None and not is_annotation(None, x.field)]
    has_parameters = any(is_random[other.field] for other in others)
    for field, leaf in fields.items():
        if not (is_annotation(leaf.kind, field) and _is_varied(leaf)):
            continue
        own = partner(leaf, images, "image", "video")
        # Of a weak and a strong view, the annotation need only fit one.
        views = [own] if own else images
        motions = [_motion(view, leaf, reads, hashes(field)) for view in views]
        if None not in motions and motions[0] is not None:
            fixed = None if is_random[field] else hashes(field)[0]
            is_random_mask = (
                is_random[field] and leaf.kind == "class-mask" and _is_random_mask(leaf, reads)
            )
            may_be_meant = has_parameters or is_random_mask
            yield Unpaired(index, views[0].field, field, motions[0], fixed, may_be_meant)


def _is_random_mask(mask: Leaf, reads: Sequence[list[Leaf]]) -> bool:
    """Whether each read has a new binary mask, as in inpainting, and not the same one moved."""
    size = image_size(mask.shape)
    found = (_plane(leaves, mask.path, size, is_mask=True) for leaves in reads)
    planes = [plane for plane in found if plane is not None]
    areas = [int((plane != plane.min()).sum()) for plane in planes]
    is_binary = all(((p == p.min()) | (p == p.max())).all() for p in planes)
    if not is_binary or max(areas, default=0) <= _MAX_AREA_CHANGE * min(areas, default=0):
        return False
    pairs = list(combinations(planes, 2))
    motions = ((motion_between(*pair, may_warp=False), pair) for pair in pairs)
    moved = sum(bool(m and _disagreement(*m.overlap(*pair)) < _MAX_ROUNDING) for m, pair in motions)
    return 3 * moved < len(pairs)


def _is_varied(leaf: Leaf) -> bool:
    values = numbers(leaf)
    return values is not None and bool(values.size) and bool(values.min() < values.max())


def _motion(
    image: Leaf, annotation: Leaf, reads: Sequence[list[Leaf]], hashes: list[int]
) -> Motion | None:
    """Return a movement of the image that the annotation has not made."""
    size = image_size(image.shape)
    pictures = [_plane(leaves, image.path, size) for leaves in reads]
    if size is None or min(size) < MIN_SIDE or any(picture is None for picture in pictures):
        return None
    distinct = {(p.tobytes(), hashes[n]): (n, p) for n, p in enumerate(pictures) if p is not None}
    pairs = list(combinations(distinct.values(), 2))
    alike = [pair for pair in pairs if hashes[pair[0][0]] == hashes[pair[1][0]]]
    for number, ((_, first), (_, second)) in enumerate(alike[:_MAX_PAIRS]):
        motion = motion_between(first, second, may_warp=number < _MAX_WARPED_PAIRS)
        if motion is not None and not _is_symmetric(annotation, motion, size):
            return motion
    if alike or annotation.kind != "class-mask" or image_size(annotation.shape) != size:
        return None
    for (a, first), (b, second) in pairs[:_MAX_PAIRS]:  # each may be cropped by itself
        motion = motion_between(first, second, may_warp=False)
        masks = [_plane(reads[n], annotation.path, size, is_mask=True) for n in (a, b)]
        if not (motion and is_exact(motion, first, second)) or masks[0] is None or masks[1] is None:
            continue
        if _disagreement(*motion.overlap(masks[0], masks[1])) > _MAX_DISAGREEMENT:
            return motion
    return None


def _plane(
    leaves: Sequence[Leaf], path: Path, size: tuple[int, int] | None, is_mask: bool = False
) -> Array | None:
    """Return a thumbnail of the mean of the channels, or of a mask's largest."""
    values = next((numbers(leaf) for leaf in leaves if leaf.path == path), None)
    own = None if values is None or not values.size else image_size(values.shape)
    if values is None or own is None or size is None:
        return None
    if values.shape[-2:] != own:
        values = values.reshape(-1, *values.shape[-3:])[0].transpose(2, 0, 1)
    planes = values.reshape(-1, *own).astype("float32")
    return thumbnail(planes.max(0) if is_mask else planes[:3].mean(0), size, is_mask=is_mask)


def _disagreement(first: Array, second: Array) -> float:
    """Return the pixels whose class is not nearby in the other mask, per pixel of an object."""
    import numpy as np

    if min(first.shape) < 3:
        return 0.0
    windows = np.lib.stride_tricks.sliding_window_view(second, (3, 3))
    misplaced = (windows != first[1:-1, 1:-1, None, None]).all(axis=(2, 3)).sum()
    objects = max(m.size - np.unique(m, return_counts=True)[1].max() for m in (first, second))
    return float(misplaced / max(objects, 0.03 * first.size))


def _is_symmetric(annotation: Leaf, motion: Motion, size: tuple[int, int]) -> bool:
    """Whether the movement would leave it as it is, as a flip leaves a box in the centre."""
    import numpy as np

    values = numbers(annotation)
    if values is None or annotation.kind == "keypoints":
        return False
    if annotation.kind != "boxes":
        mask = _plane([annotation], annotation.path, size, is_mask=True)
        return mask is None or (not motion.warp and np.array_equal(*motion.overlap(mask, mask)))
    rows = box_rows(values)
    corners = guess_format([(rows, size)], annotation.reading.box_format).corners(rows, size)
    is_centred = abs(corners[:, :2] + corners[:, 2:] - size[::-1]).max(axis=0, initial=0) <= 2
    is_whole = is_centred.all() and bool((corners[:, :2] <= 1).all())  # as any crop leaves it
    is_flip = bool(motion.flips or motion.is_transposed) and motion.shift == (0, 0)
    return is_whole or (is_flip and all(is_centred[1 - axis] for axis in motion.flips))
