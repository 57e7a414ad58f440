"""How far apart pairs of tensors are, streaming both."""

from __future__ import annotations

import decimal
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trainvet.core import boxes
from trainvet.core.dtypes import widen
from trainvet.core.errors import TrainvetError
from trainvet.core.sparse import Sparse
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.stats import executor
from trainvet.stats.pieces import as_absent

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BYTES_PER_PIECE = 2 << 20  # of each side
_BLOCK = 1 << 15  # elements; their float64 copies stay in the cache
_SAFE_SQUARES = (1e-200, 1e200)
_CONTEXT = decimal.Context()  # the caller's own may round coarsely
_ZERO = Decimal(0)


class Tolerance(NamedTuple):
    relative: float = 0.0
    absolute: float = 0.0


@dataclass(slots=True)
class Difference:
    """Sums over the places where both are finite, as decimals, which no square can overflow."""

    differs: bool = False
    finite: int = 0
    non_finite: int = 0  # places where one has NaN or Inf, and the other not the same
    max_abs: float = 0.0
    sums: tuple[Decimal, ...] = (_ZERO,) * 4  # of a², b², ab and (a - b)²
    failure: Absent | None = None

    def add(self, other: Difference, times: int = 1) -> None:
        self.differs |= other.differs
        self.finite += other.finite * times
        self.non_finite += other.non_finite * times
        self.max_abs = max(self.max_abs, other.max_abs)
        self.sums = tuple(
            _CONTEXT.fma(b, times, a) for a, b in zip(self.sums, other.sums, strict=True)
        )
        self.failure = self.failure or other.failure

    @property
    def rel_l2(self) -> float | None:
        """|a - b| / |a|"""
        first, _, _, gap = self.sums
        if not first:
            return math.inf if gap else None
        return float(_CONTEXT.sqrt(_CONTEXT.divide(gap, first)))

    @property
    def cosine(self) -> float | None:
        first, second, product, _ = self.sums
        if not (first and second):
            return None
        return max(
            -1.0,
            min(
                1.0,
                float(_CONTEXT.divide(product, _CONTEXT.sqrt(_CONTEXT.multiply(first, second)))),
            ),
        )


class _Pair(NamedTuple):
    a: Tensor
    b: Tensor
    data: tuple[Data, Data]
    box: boxes.Box  # without the repeats that both have
    tolerance: Tolerance
    result: Difference

    @property
    def is_sparse(self) -> bool:
        return all(isinstance(data, Sparse) for data in self.data)

    def cost(self, box: boxes.Box) -> int:
        if self.is_sparse:
            return sum(16 * data.values.size for data in self.data if isinstance(data, Sparse))
        return boxes.size_of(box) * (self.a.element.size + self.b.element.size)


class _Piece(NamedTuple):
    pair: _Pair
    box: boxes.Box
    cost: int
    can_move: bool


def differences(
    tensors: Sequence[tuple[Tensor, Tensor]],
    tolerance: Tolerance,
    progress: executor.Progress | None = None,
) -> list[Difference]:
    """For pairs of equal shape. A pair that occurs twice is read once."""
    results, pairs = [], []
    known: dict[object, Difference] = {}
    for a, b in tensors:
        result = Difference()
        results.append(known.setdefault((a.identity, b.identity), result))
        if isinstance(a.data, Absent) or isinstance(b.data, Absent):
            result.failure = next(t.data for t in (a, b) if isinstance(t.data, Absent))
        elif results[-1] is result and a.size:
            steps = zip(a.shape, _order(a), _order(b), strict=True)
            box = tuple(range(length if first or second else 1) for length, first, second in steps)
            pairs.append(_Pair(a, b, (a.data, b.data), box, tolerance, result))
    stored = [pair for pair in pairs if pair.a.storages and pair.b.storages]
    storages = {storage for pair in stored for data in pair.data for storage in data.storages}
    executor.check_work(sum(pair.cost(pair.box) for pair in stored), storages)
    pieces = (piece for pair in pairs for piece in _pieces(pair))
    for piece, outcome in executor.run(_do, pieces, sum(p.cost(p.box) for p in pairs), progress):
        piece.pair.result.add(outcome, piece.pair.a.size // boxes.size_of(piece.pair.box))
    return results


def _order(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.data.order if isinstance(tensor.data, Data) else None) or boxes.row_major(
        tensor.shape
    )


def _pieces(pair: _Pair) -> Iterator[_Piece]:
    can_move = all(map(executor.is_for_any_thread, pair.data))
    most = max(1, _BYTES_PER_PIECE // max(pair.a.element.size, pair.b.element.size, 2))
    tiles = (
        [pair.box]
        if pair.is_sparse
        else boxes.tiles(pair.box, most, [_order(pair.a), _order(pair.b)])
    )
    return (_Piece(pair, box, pair.cost(box), can_move) for box in tiles)


def _do(piece: _Piece) -> Difference:
    try:
        with np.errstate(all="ignore"):
            return _compare(piece.pair, piece.box)
    except TrainvetError as error:
        return Difference(failure=as_absent(error))


def _compare(pair: _Pair, box: boxes.Box) -> Difference:
    first, second = pair.data
    if isinstance(first, Sparse) and isinstance(second, Sparse):
        a, b = _aligned(first, second)
        return _of_values(a, b, pair.tolerance)
    types = (pair.a.element, pair.b.element)
    a, b = first.read(box).reshape(-1), second.read(box).reshape(-1)
    if (
        not all(dtype.is_numeric for dtype in types)
        or len({t.values_per_element for t in types}) > 1
    ):
        is_text = a.dtype.kind == b.dtype.kind in "SU"
        return Difference(
            differs=not (np.array_equal(a, b) if is_text else a.tobytes() == b.tobytes())
        )
    total = Difference()
    for start in range(0, len(a), _BLOCK):
        x, y = (
            widen(t, v[start : start + _BLOCK]).reshape(-1)
            for t, v in zip(types, (a, b), strict=True)
        )
        total.add(_of_values(x, y, pair.tolerance))
    # Beyond 2**53, integers that differ can be the same float.
    if (
        not total.differs
        and not any(pair.tolerance)
        and types[0] is types[1]
        and types[0].kind == "int"
        and (a != b).any()
    ):
        total.differs = True
        total.max_abs = float((np.maximum(a, b) - np.minimum(a, b)).max())
    return total


def _aligned(first: Sparse, second: Sparse) -> list[NDArray[Any]]:
    """The values of two sparse tensors at each position that either of them stores."""
    sides = [list(side.entries()) for side in (first, second)]
    union = np.unique(
        np.concatenate([np.empty(0, np.int64), *(p for side in sides for p, _ in side)])
    )
    kind = np.result_type(np.float64, *(values.dtype for side in sides for _, values in side[:1]))
    aligned = [np.zeros(len(union), kind) for _ in sides]
    for side, into in zip(sides, aligned, strict=True):
        for positions, values in side:
            into[np.searchsorted(union, positions)] = values
    return aligned


def _of_values(a: NDArray[Any], b: NDArray[Any], tolerance: Tolerance) -> Difference:
    result, gap = Difference(), a - b
    sums = _sums(a, b, gap)
    if not all(map(math.isfinite, sums)):
        is_finite = np.isfinite(a) & np.isfinite(b)
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        result.non_finite = int(np.count_nonzero(~(is_finite | is_same)))
        a, b, gap = a[is_finite], b[is_finite], gap[is_finite]
        sums = _sums(a, b, gap)
    distance = np.abs(gap)
    result.finite = len(gap)
    result.max_abs = float(distance.max(initial=0))
    scale = _ZERO + 1
    is_safe = _SAFE_SQUARES[0] < max(sums[:2]) < _SAFE_SQUARES[1]
    if not is_safe and (largest := float(max(np.abs(a).max(initial=0), np.abs(b).max(initial=0)))):
        sums = _sums(a / largest, b / largest, a / largest - b / largest)
        scale = _CONTEXT.power(Decimal.from_float(largest), 2)
    result.sums = tuple(_CONTEXT.multiply(Decimal.from_float(value), scale) for value in sums)
    exceeds = result.max_abs > tolerance.absolute
    if exceeds and tolerance.relative:
        exceeds = bool((distance > tolerance.absolute + tolerance.relative * np.abs(b)).any())
    result.differs = exceeds or result.non_finite > 0
    return result


def _sums(a: NDArray[Any], b: NDArray[Any], gap: NDArray[Any]) -> tuple[float, ...]:
    return tuple(float(np.vdot(x, y).real) for x, y in ((a, a), (b, b), (a, b), (gap, gap)))
