"""Finding and measuring the tensors of a running loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import islice
from operator import attrgetter
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainvet.core.tree import Path

_MAX_DEPTH = 5
_MAX_ITEMS = 1024  # of one container
_MAX_FIELD_DEPTH, MAX_FIELDS = 3, 32
_SAMPLE_SIZE = 256
_PLAIN = frozenset((Tensor, nn.Parameter))
_REQUIRES_GRAD, _IS_SPARSE = attrgetter("requires_grad"), attrgetter("is_sparse")
_DEVICE, _DEVICE_AND_DTYPE = attrgetter("device"), attrgetter("device", "dtype")
_T = TypeVar("_T")


def tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """Yield the tensors of a batch, an output or some arguments.

    Unlike torch's pytree, it enters any mapping and any object, such as a BatchEncoding or a graph.
    """
    items: Iterable[Any] = ()
    if isinstance(value, Tensor):
        yield value
    elif not depth or isinstance(value, int | float | str | type | nn.Module | ModuleType):
        return
    elif isinstance(value, list | tuple):
        items = value
    elif isinstance(value, Mapping):
        items = value.values()
    else:
        items = getattr(value, "__dict__", {}).values()
    for item in islice(items, _MAX_ITEMS):
        yield from tensors_in(item, depth - 1)


def tensors_by_path(
    value: Any, depth: int, opaque: tuple[type, ...] = (), path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """Like `tensors_in`, but slower, with the keys that lead to each. `opaque` is not entered."""
    if isinstance(value, Tensor):
        yield path, value
    elif len(path) < depth and not isinstance(value, (nn.Module, type, ModuleType, *opaque)):
        if isinstance(value, list | tuple):
            items: Any = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
        else:
            fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            items = fields.items()
        for key, item in items:
            yield from tensors_by_path(item, depth, opaque, (*path, key))


def batch_fields(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield a batch's tensors and lists of strings, by the paths that `audit` gives them."""
    if isinstance(value, Tensor) or is_text(value):
        yield path, value
    elif isinstance(value, Mapping | list | tuple) and len(path) < _MAX_FIELD_DEPTH:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items if len(value) <= MAX_FIELDS else ():
            yield from batch_fields(item, (*path, key))


def is_text(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(type(v) is str for v in value)


def local_values(tensor: Tensor) -> Tensor:
    """Return the values that this process stores: the shard of a DTensor, or a sparse one's."""
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    return tensor._values() if tensor.is_sparse else tensor


def norms(tensors: Sequence[Tensor], order: int = 2) -> list[float]:
    """Return each tensor's norm, in at least float32, with one wait for each device."""
    return read_scalars(start_norms(tensors, order))


def start_norms(tensors: Sequence[Tensor], order: int = 2) -> Sequence[Tensor]:
    """Return each tensor's norm as a tensor, without a wait."""
    is_plain = _PLAIN.issuperset(map(type, tensors))
    if not is_plain or any(map(_REQUIRES_GRAD, tensors)) or any(map(_IS_SPARSE, tensors)):
        tensors = list(map(local_values, tensors))
    return _in_groups(tensors, _DEVICE_AND_DTYPE, lambda group: _norms_of(group, order))


def _norms_of(tensors: Sequence[Tensor], order: int) -> Sequence[Tensor]:
    dtype = tensors[0].dtype
    if dtype in (torch.float32, torch.float64) or dtype.is_complex:
        return torch._foreach_norm(list(tensors), order)
    if dtype in (torch.float16, torch.bfloat16) and torch.__version__ >= "2.4":
        return torch._foreach_norm(list(tensors), order, dtype=torch.float32)
    return [torch.linalg.vector_norm(tensor.float(), order) for tensor in tensors]


def read_scalars(scalars: Sequence[Tensor]) -> list[float]:
    """Return the values of tensors without axes, with one wait for each device."""
    return list(_in_groups(scalars, _DEVICE, lambda group: torch.stack(list(group)).tolist()))


def _in_groups(
    tensors: Sequence[Tensor],
    key_of: Callable[[Tensor], object],
    function: Callable[[Sequence[Tensor]], Sequence[_T]],
) -> Sequence[_T]:
    """Call it once for the tensors of each key, and return its results in the tensors' order."""
    if not (keys := list(map(key_of, tensors))):
        return []
    if keys.count(keys[0]) == len(keys):  # as in nearly every step that is watched
        return function(tensors)
    found: dict[int, _T] = {}
    for key in dict.fromkeys(keys):
        places = [place for place, other in enumerate(keys) if other == key]
        found.update(zip(places, function([tensors[place] for place in places]), strict=True))
    return [found[place] for place in range(len(tensors))]


def sample_of(tensor: Tensor) -> Tensor:
    """Copy a few hundred values, from the same places in any tensor of this shape."""
    values = local_values(tensor).reshape(-1)
    # An odd stride does not stay in one column.
    return values[:: len(values) // _SAMPLE_SIZE | 1].clone()


def is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool(local_values(tensor).isfinite().all())


def tensor_marks() -> MutableMapping[Tensor, Any]:
    """Return a mapping from tensors, by identity, that does not keep them alive."""
    return WeakIdKeyDictionary()


def has_plain_values(tensor: Any) -> bool:
    """Whether it is a dense tensor whose values and storage can be read, unlike one under vmap."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_plain_data(value: Any) -> bool:
    """Whether it has plain values, and is neither a parameter nor part of a graph."""
    return type(value) is Tensor and not value.requires_grad and has_plain_values(value)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def stamp_of(tensor: Tensor | None) -> tuple[int, int] | None:
    """Return a value that changes when the tensor is replaced or changed in place."""
    return None if tensor is None else (id(tensor), version_of(tensor))


def dtype_text(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
