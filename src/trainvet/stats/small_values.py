"""The values of tiny tensors, such as an epoch or a score."""

from trainvet.core.dtypes import widen
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Node, Scalar


def small_values(tensor: Tensor) -> tuple[Scalar, ...] | None:
    """Return all its values, or None if it is not tiny or cannot be read."""
    from trainvet.stats import dense_layout, measure  # slow to import, and most numbers are plain

    if tensor.size > dense_layout.MAX_TINY_SIZE:
        return None
    return measure.measure([tensor], verifies=False).values(0)


def number(node: Node) -> int | float | None:
    """Return a plain number or the value of a one-element tensor, or None for anything else."""
    if isinstance(node, Tensor) and node.size == 1:
        node = (small_values(node) or (None,))[0]
    if isinstance(node, bool) or not isinstance(node, int | float):
        return None
    return node if isinstance(node, float) or node.bit_length() < 1024 else None


def last_number(history: Tensor) -> float | None:
    """Return the last value of a 1-D float tensor, or None if it is not float or has no data."""
    if not history.has_data or history.element.kind != "float":
        return None
    last = history.read((range(history.size - 1, history.size),))
    return float(widen(history.element, last).reshape(-1)[-1])
