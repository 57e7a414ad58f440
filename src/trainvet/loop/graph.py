"""Walking autograd's graph.

A node's `metadata` is a dict that lives as long as the node. Observers keep their tags in it.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

next_node_number = torch._C._autograd._get_sequence_nr
ADD_AN_AXIS = {"unsqueeze", "getitem", "view", "reshape"}  # as in `x[:, None]`
_LINEAR = re.compile(
    r"(Add|Sub|Rsub|Neg|Mul|Div|Sum|Mean|Stack|Cat|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze"
    r"|Alias|Clone|ToCopy|_DDPSink)Backward\d?"
)


def node_of(tensor: Tensor) -> Any:
    """Return its `grad_fn`."""
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view, made under no_grad, of a tensor that has changed since
        return None


def operands_of(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions if following is not None]


def nodes_behind(
    roots: Iterable[Any], follow: Callable[[Any], Iterable[Any]] = operands_of
) -> Iterator[Any]:
    """Yield these `grad_fn` nodes and all that they lead to, each once."""
    seen = dict.fromkeys(root for root in roots if root is not None)
    waiting = list(seen)
    while waiting:
        yield (node := waiting.pop())
        for following in follow(node):
            if following not in seen:
                seen[following] = None
                waiting.append(following)


def leaves_behind(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return what a backward pass from here gives gradients to.

    Parameters inside a reentrant checkpoint are not in the graph, and so are left out.
    """
    nodes = nodes_behind(tensor.grad_fn for tensor in tensors)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def terms_of(losses: Iterable[Tensor]) -> set[Any]:
    """Return the nodes of which a loss is a weighted sum, with those of the sum itself."""
    return set(nodes_behind(map(node_of, losses), _summands))


def _summands(node: Any) -> list[Any]:
    if not (match := _LINEAR.fullmatch(type(node).__name__)):
        return []
    operands = operands_of(node)
    if match[1] == "Div":
        return operands if operands == [node.next_functions[0][0]] else []
    return [] if match[1] == "Mul" and len(operands) > 1 else operands
