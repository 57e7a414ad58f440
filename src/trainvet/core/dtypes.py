"""The table of dtypes, and the decoding of their stored bits.

NumPy has no bfloat16 or 8-bit floats, and ml_dtypes is slow to import. Inside trainvet such
values are passed around *raw*, as unsigned integers with the same bits.
"""

import math
from array import array
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any  # so that annotations do not import NumPy


@dataclass(frozen=True, slots=True)
class DType:
    name: str
    kind: Literal["float", "int", "bool", "complex", "quantized", "opaque"]
    size: int  # bytes per stored element
    raw_dtype: str  # the NumPy dtype of its raw values
    values_per_element: int = 1

    @property
    def is_numeric(self) -> bool:
        return self.kind != "opaque"


_TABLE = (
    DType("float64", "float", 8, "f8"),
    DType("float32", "float", 4, "f4"),
    DType("float16", "float", 2, "f2"),
    DType("bfloat16", "float", 2, "u2"),
    DType("float8_e4m3fn", "float", 1, "u1"),
    DType("float8_e4m3fnuz", "float", 1, "u1"),
    DType("float8_e5m2", "float", 1, "u1"),
    DType("float8_e5m2fnuz", "float", 1, "u1"),
    DType("float8_e8m0fnu", "float", 1, "u1"),
    DType("float4_e2m1fn_x2", "float", 1, "u1", values_per_element=2),
    *(DType(f"int{8 * size}", "int", size, f"i{size}") for size in (1, 2, 4, 8)),
    *(DType(f"uint{8 * size}", "int", size, f"u{size}") for size in (1, 2, 4, 8)),
    DType("bool", "bool", 1, "?"),
    DType("complex128", "complex", 16, "c16"),
    DType("complex64", "complex", 8, "c8"),
    DType("complex32", "complex", 4, "u4"),
    DType("bcomplex32", "complex", 4, "u4"),
    # Quantized data is dequantized as it is read.
    DType("qint8", "quantized", 1, "f4"),
    DType("quint8", "quantized", 1, "f4"),
    DType("qint32", "quantized", 4, "f4"),
    DType("quint4x2", "quantized", 1, "f4"),
    DType("quint2x4", "quantized", 1, "f4"),
    *(DType(f"bits{name}", "opaque", 1, "u1") for name in ("8", "1x8", "2x4", "4x2")),
    DType("bits16", "opaque", 2, "u2"),
)
DTYPES = {row.name: row for row in _TABLE}

_COMPLEX_PARTS = {"complex32": "float16", "bcomplex32": "bfloat16"}
_FLOAT4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Mantissa bits, exponent bias, and the bytes that are NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": (3, 8, (0x80,)),
    "float8_e5m2": (2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF)),
    "float8_e5m2fnuz": (2, 16, (0x80,)),
}


def _float8(name: str, byte: int) -> float:
    if name == "float8_e8m0fnu":
        return math.nan if byte == 0xFF else 2.0 ** (byte - 127)
    mantissa_bits, bias, nans = _FLOAT8[name]
    if byte in nans:
        return math.nan
    sign = -1.0 if byte & 0x80 else 1.0
    exponent, mantissa = divmod(byte & 0x7F, 1 << mantissa_bits)
    if name == "float8_e5m2" and exponent == 31:
        return sign * math.inf
    significand = mantissa + (1 << mantissa_bits if exponent else 0)
    return sign * math.ldexp(significand, max(exponent, 1) - bias - mantissa_bits)


@cache
def byte_table(name: str) -> bytes:
    """Return the 256 values of an 8-bit float as packed float32, or b"" for other dtypes."""
    if not name.startswith("float8"):
        return b""
    return array("f", [_float8(name, byte) for byte in range(256)]).tobytes()


def decode(dtype: DType, raw: Array) -> Array:
    """Convert raw values to a dtype that NumPy can compute with.

    The shape is kept, except that packed float4 gains a last axis of two.
    """
    import numpy as np

    if dtype.name == "bfloat16":
        # With a plain 16, NumPy 1 would widen a single value to int64.
        return np.asarray(raw.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if table := byte_table(dtype.name):
        return np.asarray(np.frombuffer(table, np.float32)[raw])
    if dtype.values_per_element == 2:
        nibbles = np.array([*_FLOAT4, *(-value for value in _FLOAT4)], np.float32)
        return np.stack([nibbles[raw & 15], nibbles[raw >> 4]], axis=-1)
    if dtype.name in _COMPLEX_PARTS:
        half = DTYPES[_COMPLEX_PARTS[dtype.name]]
        parts = decode(half, np.ascontiguousarray(raw).view(half.raw_dtype))
        return parts.astype(np.float32).view(np.complex64).reshape(raw.shape)
    return raw


def widen(dtype: DType, raw: Array) -> Array:
    """Convert raw values to float64 or complex128."""
    import numpy as np

    with np.errstate(invalid="ignore", over="ignore"):
        wide = np.complex128 if dtype.kind == "complex" else np.float64
        return decode(dtype, raw).astype(wide, copy=False)


def to_user_array(dtype: DType, raw: Array) -> Array:
    """Convert raw values to the array that `Tensor.numpy` returns."""
    if dtype.name == "bfloat16" or byte_table(dtype.name):
        import ml_dtypes

        typed: Array = raw.view(getattr(ml_dtypes, dtype.name))
        return typed
    return decode(dtype, raw) if dtype.name in _COMPLEX_PARTS else raw
