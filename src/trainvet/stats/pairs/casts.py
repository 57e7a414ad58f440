"""Rounding to a narrower float, and telling a cast from any other change."""

from trainvet.core.dtypes import Array, DType, decode, to_user_array

# The relative and absolute error of a cast to each dtype.
ROUNDING = {"bfloat16": (2**-8, 0.0), "float16": (2**-11, 2**-24), "float32": (2**-24, 0.0)}
# The bits of the mantissa, and the exponent of the smallest normal number.
PRECISIONS = {
    "float32": (23, -126),
    "float16": (10, -14),
    "bfloat16": (7, -126),
    "float8_e4m3fn": (3, -6),
    "float8_e4m3fnuz": (3, -7),
    "float8_e5m2": (2, -14),
    "float8_e5m2fnuz": (2, -15),
}


def cast(values: Array, dtype: DType) -> Array:
    """Return the raw values of the nearest numbers of a float dtype."""
    import numpy as np

    target = to_user_array(dtype, np.empty(0, dtype.raw_dtype)).dtype
    with np.errstate(all="ignore"):
        return values.astype(target).view(dtype.raw_dtype)


def are_other_floats(a: DType, b: DType) -> bool:
    return (
        a.name != b.name
        and a.kind == b.kind == "float"
        and a.values_per_element == b.values_per_element == 1
    )


def can_be_cast(source: DType, target: DType) -> bool:
    return are_other_floats(source, target) and source.size >= target.size


def rounds_to(values: Array, source: DType, rounded: Array, target: DType) -> bool:
    """Whether `rounded` is a cast of `values`. Both are finite, and widened to float64."""
    import numpy as np

    # torch rounds float64 to float32 first, and NumPy does not.
    with np.errstate(over="ignore"):
        starts = [values.astype(np.float32), *([values] if source.size == 8 else [])]
    return any(np.array_equal(decode(target, cast(start, target)), rounded) for start in starts)
