"""Live torch tensors, NumPy arrays and PIL images as lazy tensors. None of them is changed."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from trainvet.core import boxes
from trainvet.core.dtypes import DTYPES, Array, DType
from trainvet.core.errors import UnsupportedError
from trainvet.core.tensor import META, UNINITIALIZED, Absent, Data, Subclass, Tensor
from trainvet.core.tensor_data.sparse import sparse_tensor
from trainvet.core.tree import Scalar, Symbol

_INTEGERS_BY_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_SHARED_DTYPES = frozenset(["float32", "float64", "uint8", "int32", "int64"])


@dataclass(frozen=True, slots=True, eq=False)
class _Array(Data):
    array: Array
    dtype: DType
    image: Any = None  # the PIL image, needed for the colours of a palette or of CMYK

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(map(abs, self.array.strides))

    def read(self, box: boxes.Box) -> Array:
        import numpy as np

        index: Any = (*boxes.slices(box), ...)  # the ellipsis keeps a 0-d array an array
        part: Array = self.array[index]
        if self.dtype.kind == "float" and self.dtype.raw_dtype.startswith("u"):  # from ml_dtypes
            part = part.view(self.dtype.raw_dtype)
        with np.errstate(over="ignore"):
            return part.astype(self.dtype.raw_dtype)

    def view(self) -> Array | None:
        return self.array if self.array.dtype == self.dtype.raw_dtype else None


@dataclass(frozen=True, slots=True, eq=False)
class _Torch(Data):
    tensor: Any
    dtype: DType
    is_thread_safe = False

    @property
    def order(self) -> tuple[int, ...] | None:
        return None if self.tensor.is_quantized else tuple(self.tensor.stride())

    @property
    def identity(self) -> Hashable:
        tensor = self.tensor
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # under vmap, and on devices that hide their memory
            address = 0
        if not address or tensor.is_quantized:
            return id(tensor)
        return str(tensor.device), address, tensor.stride(), tensor.is_conj(), tensor.is_neg()

    def read(self, box: boxes.Box) -> Array:
        torch = sys.modules["torch"]
        try:
            part = self.tensor.detach()
            if part.is_quantized:
                part = _dequantized(part, box)
            else:
                part = part[boxes.slices(box)].resolve_conj().resolve_neg()
            if self.dtype.size < 16 and not self.tensor.is_quantized:
                part = part.view(getattr(torch, _INTEGERS_BY_SIZE[self.dtype.size]))
            # Always a copy: numpy() would mark the user's storage as no longer resizable.
            values: Array = part.to("cpu", copy=True).numpy()
        except (RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise UnsupportedError(f"torch could not read it: {reason}") from None
        return values.view(self.dtype.raw_dtype)

    def view(self) -> Array | None:
        import numpy as np

        tensor = self.tensor
        is_plain = type(tensor) is sys.modules["torch"].Tensor and tensor.is_cpu
        if not is_plain or tensor.is_neg() or self.dtype.name not in _SHARED_DTYPES:
            return None
        try:
            return np.from_dlpack(tensor).view(self.dtype.raw_dtype)  # It stays resizable.
        except (BufferError, RuntimeError, TypeError):  # such as for one that requires grad
            return None


def _dequantized(tensor: Any, box: boxes.Box) -> Any:
    torch = sys.modules["torch"]
    is_packed = tensor.dtype in (torch.quint4x2, torch.quint2x4)
    if is_packed or tensor.qscheme() != torch.per_tensor_affine:  # torch cannot slice these
        return tensor.dequantize()[boxes.slices(box)]
    return tensor[boxes.slices(box)].dequantize()


def is_array(value: object) -> bool:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    return type(value) in (torch and torch.Tensor, numpy and numpy.ndarray)


def as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    torch, numpy, image = (sys.modules.get(name) for name in ("torch", "numpy", "PIL.Image"))
    if torch and isinstance(value, torch.Tensor) and parts_of(value) is None:
        return _from_torch(torch, value)
    if numpy and isinstance(value, numpy.ndarray) and parts_of(value) is None:
        return _from_numpy(numpy.asarray(value), "strided")
    if image and isinstance(value, image.Image):
        import numpy as np

        layout = f"PIL {value.mode}"
        try:
            return _from_numpy(np.asarray(value), layout, value)
        except (OSError, ValueError) as error:  # PIL reads a file only now
            absent = Absent(f"PIL could not decode it: {error}", "unreadable")
            return Tensor(DTYPES["uint8"], (value.height, value.width), "cpu", absent, layout)
    return None


def parts_of(value: Any) -> dict[str, Any] | list[Any] | None:
    """Return the parts of a nested, wrapped, masked or structured array, or else None."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        if value.is_nested:
            return list(value.detach().unbind())
        if hasattr(value, "__tensor_flatten__"):  # DTensor, and other wrappers
            names = value.__tensor_flatten__()[0]
            return {name: getattr(value, name) for name in names}
    elif numpy and isinstance(value, numpy.ndarray):
        if hasattr(value, "mask") and hasattr(value, "filled"):
            return {"data": value.data, "mask": numpy.ma.getmaskarray(value)}
        if value.dtype.names:
            return {name: numpy.asarray(value)[name] for name in value.dtype.names}
        if value.dtype.kind in "OT":
            return list(value.flat)
    return None


def as_scalar(value: Any) -> Scalar:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.device):
        return Symbol(f"torch.device({value})")
    if torch and isinstance(value, torch.dtype | torch.layout | torch.qscheme):
        return Symbol(str(value))
    if numpy and isinstance(value, numpy.dtype):
        return Symbol(f"numpy.dtype({value})")
    if numpy and isinstance(value, numpy.generic):
        item = float(value) if isinstance(value, numpy.floating) else value.item()
        is_plain = isinstance(item, int | float | complex | str | bytes)
        return item if is_plain and value.dtype.kind not in "Mm" else Symbol(str(value))
    return None


def _from_numpy(array: Array, layout: str, image: Any = None) -> Tensor:
    dtype = _numpy_dtype(array.dtype)
    return Tensor(dtype, array.shape, "cpu", _Array(array, dtype, image), layout)


@lru_cache(64)  # NumPy works out a dtype's name in Python, for each sample again.
def _numpy_dtype(dtype: Any) -> DType:
    kind, name = dtype.kind, dtype.name
    if name in DTYPES:
        return DTYPES[name]
    if kind == "f":  # long double
        return DType(name, "float", dtype.itemsize, "f8")
    if kind == "c":
        return DType(name, "complex", dtype.itemsize, "c16")
    if kind in "SU":
        name = f"{'str' if kind == 'U' else 'bytes'}{dtype.str[2:]}"
    return DType(name, "opaque", dtype.itemsize, dtype.str[1:])


def _from_torch(torch: Any, tensor: Any) -> Tensor:
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = DTYPES.get(name) or DType(name, "opaque", 1, "u1")
    if torch.nn.parameter.is_lazy(tensor):
        return Tensor(dtype, (0,), "cpu", UNINITIALIZED)
    shape, layout = tuple(tensor.shape), str(tensor.layout).removeprefix("torch.")
    if layout.startswith("sparse") and not tensor.is_meta:
        parts = _sparse_parts(tensor.detach(), layout)
        *indices, values = (_from_torch(torch, part) for part in parts)
        return sparse_tensor(layout, shape, tuple(indices), values)
    is_parameter = isinstance(tensor, torch.nn.Parameter) or None
    if tensor.is_meta:
        return Tensor(dtype, shape, "meta", META, is_parameter=is_parameter)
    data = _Torch(tensor.detach().to_dense() if tensor.is_mkldnn else tensor, dtype)
    subclass = None if is_parameter or type(tensor) is torch.Tensor else _subclass(tensor)
    device = str(tensor.device)
    return Tensor(dtype, shape, device, data, is_parameter=is_parameter, subclass=subclass)


def _subclass(tensor: Any) -> Subclass:
    """Return the class's name, with the format and image size that torchvision's classes have."""
    stored = vars(tensor)
    box_format = getattr(stored.get("format"), "name", None)
    return Subclass.of(type(tensor).__name__, box_format, stored.get("canvas_size"))


def _sparse_parts(tensor: Any, layout: str) -> tuple[Any, ...]:
    if layout == "sparse_coo":
        return tensor._indices(), tensor._values()
    if layout.endswith("r"):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
