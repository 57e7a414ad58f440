"""Whether one picture is another one flipped, turned, shifted or zoomed.

Pictures are compared by the signs of their gradients. Changes of brightness, contrast and colour
leave those as they are, and an erased patch has none, so neither looks like a movement.
"""

import math
from itertools import product
from typing import NamedTuple

from trainvet.core.dtypes import Array

MIN_SIDE, _SIDE = 8, 64
_STAYED, _MOVED = 0.35, 0.6  # correlations
_MIN_DEVIATIONS = 5.5  # by which a match among so many tries must beat chance
_MIN_OVERLAP = 0.25
_MAX_BLUR = 2  # pixels of a thumbnail by which a motion blur may shift it
# A warp is an angle, and the logarithms of a zoom and of a change of aspect.
_Warp = tuple[float, float, float]
_FIRST_TRIES: list[_Warp] = [
    *((0.1 * step, 0, 0) for step in range(-8, 9)),
    *((0, 0.13 * step, aspect) for step in range(-4, 5) for aspect in (-0.15, 0, 0.15)),
]


class Motion(NamedTuple):
    """What brings the second picture onto the first: a flip or a turn, and then a shift."""

    flips: tuple[int, ...] = ()  # axes
    is_transposed: bool = False
    shift: tuple[int, int] = (0, 0)
    warp: str | None = None  # "zoomed" or "rotated", which `overlap` does not undo

    def __str__(self) -> str:
        if self.warp or self.is_transposed:
            return self.warp or "rotated"
        return "flipped" if self.flips else "cropped or shifted"

    def oriented(self, picture: Array) -> Array:
        import numpy as np

        flipped: Array = np.flip(picture, self.flips)
        return flipped.T if self.is_transposed else flipped

    def overlap(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Return the parts of both pictures that show the same."""
        second, (down, right) = self.oriented(second), self.shift
        first = first[max(down, 0) :, max(right, 0) :]
        second = second[max(-down, 0) :, max(-right, 0) :]
        height, width = map(min, first.shape, second.shape)
        return first[:height, :width], second[:height, :width]


def is_exact(motion: Motion, first: Array, second: Array) -> bool:
    """Whether it explains the details too. The black corners of two rotations mirror each other."""
    return _correlation(*map(_signs, motion.overlap(first, second))) > _STAYED


def thumbnail(grey: Array, size: tuple[int, int], *, is_mask: bool = False) -> Array:
    """Resample to `size`, shrunk to at most 64 pixels a side. Flips commute with it."""
    import numpy as np

    shape = [max(round(side * min(_SIDE / max(size), 1)), min(side, MIN_SIDE)) for side in size]
    for axis, side in enumerate(shape):
        length = grey.shape[axis]
        if is_mask or length <= side:
            grey = grey.take(((np.arange(side) + 0.5) * length / side).astype(int), axis)
        else:
            bounds = np.round(np.arange(side + 1) * length / side).astype(int)
            sums = np.add.reduceat(grey, bounds[:-1], axis)
            grey = sums / np.expand_dims(np.diff(bounds), 1 - axis)
    return grey


def _has_stayed(first: Array, second: Array) -> bool:
    pairs = (_signs(first), _signs(second)), (_gradients(first), _gradients(second))
    return any(abs(_correlation(*pair)) > _STAYED for pair in pairs)


def motion_between(first: Array, second: Array, *, may_warp: bool) -> Motion | None:
    """Return None unless a movement clearly explains the difference of two thumbnails."""
    turns = (False, True) if first.shape[0] == first.shape[1] else (False,)
    motions = [Motion(f, t) for t in turns for f in ((), (1,), (0,), (0, 1))]
    gradients = _gradients(first)
    least = max(_MOVED, 3 / math.sqrt(first.size))
    scores = [_correlation(gradients, _gradients(m.oriented(second))) for m in motions]
    # A horizon survives a flip, so a flip may explain a picture that also seems to have stayed.
    if max(scores) > 0.9 and 4 * (1 - max(scores)) < 0.99 - abs(scores[0]):
        return motions[scores.index(max(scores))]
    if _has_stayed(first, second):
        return None
    matcher = _Matcher(first)
    matches = [(*matcher.match(motion.oriented(second)), motion) for motion in motions]
    score, shift, motion = max(matches, key=lambda match: match[0])
    if score > least:
        is_blur = motion == Motion() and max(map(abs, shift)) <= _MAX_BLUR
        return None if is_blur else motion._replace(shift=shift)
    if max(scores) > least:
        return motions[scores.index(max(scores))]
    return _warp_between(first, second, least) if may_warp else None


def _warp_between(first: Array, second: Array, least: float) -> Motion | None:
    """Search at half the size, where a match is less sharp, and then refine the best try."""
    halves = [thumbnail(p, (p.shape[0] // 2, p.shape[1] // 2)) for p in (first, second)]
    small, other = halves if min(first.shape) >= 4 * MIN_SIDE else (first, second)
    coarse, fine = _Matcher(small), _Matcher(first)
    warp = max(_FIRST_TRIES, key=lambda each: coarse.match(_warped(other, each))[0])
    score = fine.match(_warped(second, warp))[0]
    for step, axis in product((0.06, 0.03, 0.015), range(3)):
        for signed in (step, -step):
            angle, zoom, aspect = (n + signed * (k == axis) for k, n in enumerate(warp))
            if (better := fine.match(_warped(second, (angle, zoom, aspect)))[0]) > score:
                score, warp = better, (angle, zoom, aspect)
        if score > least:
            return Motion(warp="rotated" if abs(warp[0]) > 0.04 else "cropped or zoomed")
    return None


def _gradients(picture: Array) -> Array:
    """Return the horizontal and vertical differences as one complex number for each pixel."""
    import numpy as np

    across = picture[1:-1, 2:] - picture[1:-1, :-2]
    gradients: Array = np.nan_to_num(across + 1j * (picture[2:, 1:-1] - picture[:-2, 1:-1]))
    return gradients


def _signs(picture: Array) -> Array:
    gradients = _gradients(picture)
    sizes = abs(gradients)
    directions: Array = gradients / (sizes + 1e-4 * sizes.max(initial=0) + 1e-30)
    return directions


def _correlation(first: Array, second: Array) -> float:
    norm = math.sqrt(float((abs(first) ** 2).sum() * (abs(second) ** 2).sum()))
    return float((first * second.conj()).real.sum()) / norm if norm else 1.0


class _Matcher:
    """Correlates pictures with one picture under every shift."""

    def __init__(self, picture: Array) -> None:
        import numpy as np

        signs = _signs(picture)
        self._shape = 2 * signs.shape[0], 2 * signs.shape[1]
        self._signs = np.fft.fft2(signs, self._shape)
        self._weights = np.fft.rfft2(abs(signs) ** 2, self._shape)
        self._area = np.fft.rfft2(np.ones(signs.shape), self._shape)
        self._total = float((abs(signs) ** 2).sum())

    def match(self, picture: Array) -> tuple[float, tuple[int, int]]:
        """Return the best correlation and its shift. NaN marks what is outside the picture."""
        import numpy as np

        fft, shape, signs = np.fft, self._shape, _signs(picture)
        area = fft.rfft2(np.isfinite(picture[1:-1, 1:-1]), shape).conj()
        products = fft.ifft2(self._signs * fft.fft2(signs, shape).conj()).real
        own = fft.irfft2(self._weights * area, shape)
        other = fft.irfft2(self._area * fft.rfft2(abs(signs) ** 2, shape).conj(), shape)
        weight = np.sqrt(np.maximum(own * other, 1e-9))
        is_sound = (own > _MIN_OVERLAP * self._total) & (products**2 > _MIN_DEVIATIONS**2 * weight)
        scores = np.where(is_sound, products / weight, 0)
        place = np.array(np.unravel_index(scores.argmax(), shape))
        down, right = np.where(2 * place > shape, place - shape, place).tolist()
        return float(scores.max()), (down, right)


def _warped(picture: Array, warp: _Warp) -> Array:
    """Resample it bilinearly around its centre, with NaN for what lies outside."""
    import numpy as np

    angle, zoom, aspect = warp
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = np.array([[cos, -sin], [sin, cos]]) * np.exp([zoom + aspect / 2, zoom - aspect / 2])
    centre = (np.array(picture.shape).reshape(2, 1, 1) - 1) / 2
    places = centre + np.tensordot(matrix, np.indices(picture.shape) - centre, 1)
    is_inside = (abs(places - centre) < centre).all(axis=0)
    (down, right), corners = np.modf(places * is_inside)
    rows, columns = corners.astype(int)
    upper = picture[rows, columns] * (1 - right) + picture[rows, columns + 1] * right
    lower = picture[rows + 1, columns] * (1 - right) + picture[rows + 1, columns + 1] * right
    warped: Array = np.where(is_inside, upper * (1 - down) + lower * down, np.nan)
    return warped
