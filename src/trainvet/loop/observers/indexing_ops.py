"""The ops that take labels or token ids, and the values that each allows."""

from typing import Any

import torch
from torch import Tensor

from trainvet.loaders.index_limits import IndexLimit
from trainvet.loop.events import Op
from trainvet.loop.tensors import is_plain_data

_Limited = tuple[Tensor, IndexLimit] | None


def limit_of(op: Op) -> _Limited:
    """Return the labels or the ids that this call is given, with their limit."""
    read = _LIMITS.get(op.name)
    return read(op) if read else None


def _holds_indices(value: Any) -> bool:
    return is_plain_data(value) and value.dtype in (torch.int64, torch.int32, torch.uint8)


def _of_class_loss(op: Op) -> _Limited:
    logits, labels = op.argument(0, "input"), op.argument(1, "target")
    if not (_holds_indices(labels) and logits.ndim) or logits.is_nested:
        return None
    classes = logits.shape[min(logits.ndim - 1, 1)]
    return labels, IndexLimit("label", classes, op.argument(4, "ignore_index", -100))


def _of_binary_loss(op: Op) -> _Limited:
    """Return its targets, unless a weight or a later mask may cancel those that mark a gap."""
    targets, weight = op.argument(1, "target"), op.argument(2, "weight")
    may_be_masked = weight is not None or op.argument(5, "reduction") == "none"
    is_judged = is_plain_data(targets) and not may_be_masked
    return (targets, IndexLimit("label", 2, is_binary=True)) if is_judged else None


def _of_one_hot(op: Op) -> _Limited:
    labels, classes = op.argument(0, "input"), op.argument(1, "num_classes", -1)
    is_judged = _holds_indices(labels) and classes > 0
    return (labels, IndexLimit("label", int(classes), layer="one_hot")) if is_judged else None


def _of_gather(op: Op) -> _Limited:
    """Return its indices if it picks or sets one score per row, as a hand-written loss does."""
    scores, axis, labels = op.argument(0, "input"), op.argument(1, "dim"), op.argument(2, "index")
    if not (_holds_indices(labels) and labels.ndim == scores.ndim > 1 and type(axis) is int):
        return None
    is_judged = labels.shape[axis] == 1 and axis % scores.ndim and scores.is_floating_point()
    limit = IndexLimit("label", scores.shape[axis], layer=op.name.rstrip("_"))
    return (labels, limit) if is_judged else None


def _of_embedding(op: Op) -> _Limited:
    ids, weight = op.argument(0, "input"), op.argument(1, "weight")
    if _holds_indices(weight):  # torch.embedding has them the other way round
        ids, weight = weight, ids
    is_judged = _holds_indices(ids) and weight.ndim == 2
    return (ids, IndexLimit("token", weight.shape[0])) if is_judged else None


_LIMITS = {
    **dict.fromkeys(("cross_entropy", "nll_loss"), _of_class_loss),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), _of_binary_loss),
    **dict.fromkeys(("gather", "scatter", "scatter_"), _of_gather),
    **dict.fromkeys(("embedding", "embedding_bag"), _of_embedding),
    "one_hot": _of_one_hot,
}
