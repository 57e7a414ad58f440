"""Copy a model without its values, so that code which changes a model can be tried on it.

`copy.deepcopy` does not serve: it copies every weight and dataset that the model holds, refuses
the result of `weight_norm`, and leaves hooks that are closures pointing at the original.
"""

import copy
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_MAX_DEPTH = 6  # below a module; what lies deeper is shared
_MAX_ITEMS = 10_000  # a longer list holds data, and its items are shared
_SCALARS = frozenset((NoneType, bool, int, float, str))
_CONTAINERS = frozenset((dict, OrderedDict, defaultdict, list, set, tuple))
# By name, since libraries replace those of torch.nn.init with their own.
_RANDOM_FILLS = frozenset(("normal_", "uniform_", "kaiming_uniform_"))


def copy_on_meta(model: nn.Module) -> Any:
    """Return a copy whose tensors are on the meta device."""
    return Copier(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta")).copy(model)


def copy_sharing_values(model: nn.Module) -> Any:
    """Return a copy with parameters of its own, which are views of the model's."""
    return Copier(torch.Tensor.detach).copy(model)


class StayOnMeta(TorchFunctionMode):
    """While it is active, code that moves a meta tensor to a device gets a meta tensor.

    Random fills of a meta tensor are left out. torch emulates them in Python, which would take
    most of the time to build a model.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _RANDOM_FILLS:
            filled = args[0] if args else (kwargs or {}).get("tensor")
            if getattr(filled, "is_meta", False):
                return filled
        if func in (torch.Tensor.cpu, torch.Tensor.cuda) and args[0].is_meta:
            return args[0]
        if func is torch.Tensor.to and args[0].is_meta:
            asked = (*args[1:], *(kwargs or {}).values())
            dtypes = (value.dtype if isinstance(value, torch.Tensor) else value for value in asked)
            return args[0].to(
                next((d for d in dtypes if isinstance(d, torch.dtype)), args[0].dtype)
            )
        return func(*args, **kwargs or {})


class Copier:
    """Copies modules, containers, plain objects and closures, each once. The rest is shared."""

    def __init__(self, copy_values: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.copy_values = copy_values
        self.copies: dict[int, tuple[Any, Any]] = {}  # the original is kept, to keep its id unique

    def copy(self, value: Any, depth: int = 0) -> Any:
        kind: Any = type(value)
        if kind in _SCALARS:
            return value
        if id(value) in self.copies:
            return self.copies[id(value)][1]
        if kind in _CONTAINERS:
            return value if depth > _MAX_DEPTH else self._container(value, depth + 1)
        if kind in weakref.ProxyTypes:  # which pass for instances of what they refer to
            return value
        if isinstance(value, torch.Tensor):
            return self._remember(value, self._tensor(value))
        if isinstance(value, torch.jit.ScriptModule):  # whose state is in C++
            return value
        if isinstance(value, nn.Module):
            return self._instance(value, 0)
        if depth > _MAX_DEPTH:
            return value
        if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
            return value._make(self.copy(item, depth + 1) for item in value)
        if isinstance(value, dict) and not isinstance(value, OrderedDict | defaultdict):
            return self._attribute_dict(value, depth + 1)
        if isinstance(value, FunctionType | MethodType | partial | weakref.ref):
            return self._callable(value, depth + 1)
        # The copy of an object with a finaliser would close what the original still uses.
        is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
        has_slots = hasattr(kind, "__slots__") and kind.__slots__
        if is_plain and hasattr(value, "__dict__") and not has_slots:
            return self._instance(value, depth + 1)
        return value

    def _remember(self, value: Any, made: Any) -> Any:
        self.copies[id(value)] = value, made
        return made

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            return type(tensor)(requires_grad=tensor.requires_grad, device="meta")  # type: ignore[call-arg]
        if tensor.is_quantized:
            return tensor.clone()
        made = self.copy_values(tensor)
        if isinstance(tensor, nn.Parameter):
            made = nn.Parameter(made, tensor.requires_grad)
        vars(made).update(vars(tensor))  # marks such as `_no_weight_decay`
        return made

    def _instance(self, value: Any, depth: int) -> Any:
        made = self._remember(value, object.__new__(type(value)))
        attributes = vars(made)
        for name, item in vars(value).items():
            # Each module has a dozen of these, mostly empty, which nothing else refers to.
            is_unused = name in MODULE_ATTRIBUTES and type(item) in _CONTAINERS and not item
            attributes[name] = type(item)() if is_unused else self.copy(item, depth)
        return made

    def _container(self, value: Any, depth: int) -> Any:
        is_data = len(value) > _MAX_ITEMS and not isinstance(value, dict)
        if isinstance(value, set) or is_data:
            return self._remember(value, copy.copy(value))
        if isinstance(value, tuple):
            return tuple(self.copy(item, depth) for item in value)
        made = self._remember(value, value.copy())
        for key in value if isinstance(value, dict) else range(len(value)):
            made[key] = self.copy(value[key], depth)
        return made

    def _attribute_dict(self, value: Any, depth: int) -> Any:
        """Such as Lightning's hparams. Its own methods are avoided, since it may be read-only."""
        made = self._remember(value, dict.__new__(type(value)))
        dict.update(made, {key: self.copy(item, depth) for key, item in dict.items(value)})
        if type(value).__dictoffset__:  # it has attributes too
            vars(made).update({name: self.copy(item, depth) for name, item in vars(value).items()})
        return made

    def _callable(self, value: Any, depth: int) -> Any:
        """Bind a hook to the copies of what it was bound to."""
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if isinstance(value, partial):
            arguments, keywords = self.copy(value.args, depth), self.copy(value.keywords, depth)
            return partial(self.copy(value.func, depth), *arguments, **keywords)
        if isinstance(value, weakref.ref):
            return value if value() is None else weakref.ref(self.copy(value(), depth))
        cells = tuple(
            cell if cell == CellType() else CellType(self.copy(cell.cell_contents, depth))
            for cell in value.__closure__ or ()  # an empty cell equals only another
        )
        defaults = self.copy(value.__defaults__, depth)
        made = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        made.__kwdefaults__ = value.__kwdefaults__
        vars(made).update(vars(value))
        return made
