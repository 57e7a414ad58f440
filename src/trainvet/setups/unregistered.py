"""Trainable parameters that a model holds in a way that `parameters()` does not see."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainvet.setups.model_copy import MODULE_ATTRIBUTES
from trainvet.setups.wrappers import name_unwrapper

# By exact type: a subclass is a config or the like, such as Lightning's copy of the hparams.
_MAPPINGS = (dict, OrderedDict, defaultdict)
_COLLECTIONS = (list, tuple, set, deque)
_SCALARS = (int, float, str)
_MAX_DEPTH = 6
_MAX_ITEMS = 2000  # a longer container holds data
_MAX_OPERATIONS = 4  # between a Parameter and the tensor that took its place


class Unregistered(NamedTuple):
    attribute: str  # its name within the model
    holder: Any  # a container, or a tensor that was computed from a Parameter
    layers: int  # how many of the container's items are modules
    parameters: list[Tensor]


def find_unregistered(model: nn.Module) -> Iterator[Unregistered]:
    known, plain = set(map(id, model.parameters())), name_unwrapper(model)
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name in MODULE_ATTRIBUTES or isinstance(value, _SCALARS):
                continue
            # A module that holds this one is a back-reference, kept in a list on purpose.
            parts = [p for p in _parts_in(value, _MAX_DEPTH) if not _holds(p, module)]
            found = {id(p): p for part in parts for p in _trainable(part) if id(p) not in known}
            if found:
                known.update(found)
                layers = sum(isinstance(part, nn.Module) for part in parts)
                attribute = plain(f"{path}.{name}".lstrip("."))
                yield Unregistered(attribute, value, layers, list(found.values()))


def _parts_in(value: Any, depth: int) -> Iterator[nn.Module | Tensor]:
    kind = type(value)
    if issubclass(kind, Tensor) or (issubclass(kind, nn.Module) and depth < _MAX_DEPTH):
        yield value
    elif depth and kind in (*_MAPPINGS, *_COLLECTIONS):
        for item in islice(value.values() if kind in _MAPPINGS else value, _MAX_ITEMS):
            yield from _parts_in(item, depth - 1)


def _holds(part: nn.Module | Tensor, module: nn.Module) -> bool:
    return isinstance(part, nn.Module) and any(inner is module for inner in part.modules())


def _trainable(part: nn.Module | Tensor) -> list[Tensor]:
    if isinstance(part, nn.Module):  # one in eval mode is a teacher or the like
        return [p for p in part.parameters() if p.requires_grad and part.training]
    source = _source_of(part)
    return [source] if type(source) is nn.Parameter and source.requires_grad else []


def _source_of(tensor: Tensor) -> Tensor | None:
    """Return the one leaf that it was computed from, as by `nn.Parameter(...).to(device)`."""
    if (node := tensor.grad_fn) is None:
        return tensor
    for _ in range(_MAX_OPERATIONS):
        inputs = [following for following, _ in node.next_functions if following is not None]
        if len(inputs) != 1:
            break
        if (leaf := getattr(node := inputs[0], "variable", None)) is not None:
            return leaf  # type: ignore[no-any-return]
    return None
