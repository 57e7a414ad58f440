"""What a LoRA pair adds to its layer's weight, kept as two thin matrices."""

from typing import NamedTuple

import numpy as np

from trainvet.checkpoints.models.adapters import LoraPair
from trainvet.core.dtypes import Array, widen
from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Tensor
from trainvet.stats.pairs.casts import ROUNDING
from trainvet.stats.pairs.difference import Difference, Tolerance

_ARITHMETIC = 2e-6  # the relative error of refactoring a pair in float32


class Update(NamedTuple):
    """`left @ right` is outputs × inputs, with the scaling, and with a kernel's axes flattened."""

    left: Array
    right: Array
    rounding: float  # relative, of the dtype that the pair is stored in

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), self.right.shape[1]

    @property
    def uncertainty(self) -> float:
        """The norm by which rounding the two matrices may have moved their product."""
        terms = np.linalg.norm(self.left, axis=0) * np.linalg.norm(self.right, axis=1)
        return max(self.rounding, _ARITHMETIC) * float(np.linalg.norm(terms))


def factors_of(pair: LoraPair) -> list[Tensor]:
    """Return the tensors that make up the update. DoRA's magnitude is not one of them."""
    return [t for t in (pair.a, pair.b, pair.stored_alpha, pair.singular_values) if t]


def values_of(tensor: Tensor) -> Array:
    return widen(tensor.element, tensor.read())


def update_of(pair: LoraPair) -> Update | str:
    """Return the update, or why it is not known."""
    if not all(t.size and t.dtype in (*ROUNDING, "float64") for t in (pair.a, pair.b)):
        return "the adapter's matrices are empty or quantized"
    try:
        if (scaling := pair.scaling()) is None:
            return "no adapter_config.json states the alpha"
        a, b = (values_of(t).reshape(t.shape[0], -1) for t in (pair.a, pair.b))
        weights = values_of(pair.singular_values).reshape(-1) if pair.singular_values else None
    except TrainvetError as error:
        if error.is_fatal:
            raise
        return "the adapter's matrices could not be read"
    a, b = (a.T, b.T) if pair.are_transposed else (a, b)
    if b.shape[1] != len(a) or (weights is not None and len(weights) != len(a)):
        return "the adapter's matrices have different ranks"
    with np.errstate(all="ignore"):
        b = b * scaling * (1 if weights is None else weights)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return "the adapter has NaN or Inf"
    return Update(b, a, max(ROUNDING.get(t.dtype, (0.0,))[0] for t in (pair.a, pair.b)))


def compare_updates(a: Update, b: Update, tolerance: Tolerance) -> Difference:
    """Compare two updates of one shape. The tolerance applies to the norm of their difference."""
    # In an orthonormal basis of both their outputs, each has only as many rows as the two ranks.
    basis = np.asarray(np.linalg.qr(np.hstack([a.left, b.left]), mode="r"))
    x, y = basis[:, : len(a.right)] @ a.right, basis[:, len(a.right) :] @ b.right
    sums = [float(np.vdot(p, q)) for p, q in ((x, x), (y, y), (x, y), (x - y, x - y))]
    allowed = tolerance.absolute * (a.shape[0] * a.shape[1]) ** 0.5
    allowed += tolerance.relative * sums[1] ** 0.5 + a.uncertainty + b.uncertainty
    return Difference(sums[3] ** 0.5 > allowed, sums=tuple(sums))
