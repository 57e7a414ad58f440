"""Limits on the time and memory that a file may cost, checked before they are spent."""

import os
from contextvars import ContextVar
from dataclasses import dataclass

from trainvet.core.errors import LimitError, TrainvetError, UsageError

MAX_RANK = 64  # NumPy's own bound
MAX_ELEMENTS = 2**63 - 1  # torch's own bound
MAX_INTEGER_BYTES = 1024  # keeps every integer printable: Python refuses 4,300 digits
MAX_WRAPPERS = 8  # archives and compression inside one another

# On a cluster's worker, the limits that the job's sender has set. They differ from job to job.
SENT: ContextVar[dict[str, int] | None] = ContextVar("limits", default=None)


def setting(variable: str, default: int) -> int:
    """Read a positive integer from an environment variable."""
    text = os.environ.get(variable)
    if not text:
        return default
    if not (text.isascii() and text.isdecimal() and len(text) < 30 and int(text) > 0):
        raise UsageError(f"{variable} is {text!r}", "Set it to a whole number above 0.")
    return int(text)


@dataclass(frozen=True, slots=True)
class Limit:
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        return (SENT.get() or {}).get(self.variable) or setting(self.variable, self.default)

    def exceeded(self) -> TrainvetError:
        hint = f"If you trust it, set {self.variable} to a larger number."
        return LimitError(f"it needs more than {self.value:,} {self.unit}", hint)

    def check(self, amount: int) -> None:
        if amount > self.value:
            raise self.exceeded()


DEPTH = Limit("TRAINVET_MAX_DEPTH", 400, "levels of nesting")
NODES = Limit("TRAINVET_MAX_NODES", 5_000_000, "containers and objects")
OPCODES = Limit("TRAINVET_MAX_OPCODES", 20_000_000, "pickle instructions")
PATH_TEXT = Limit("TRAINVET_MAX_PATH_TEXT", 500_000_000, "characters to name all its entries")
HEADER = Limit("TRAINVET_MAX_HEADER", 100_000_000, "bytes of header")
HELD = Limit("TRAINVET_MAX_HELD", 1_000_000_000, "bytes of memory for its plain values")
EXPANSION = Limit("TRAINVET_MAX_EXPANSION", 500, "times its own size when it is unpacked")
STALL = Limit("TRAINVET_MAX_STALL", 5, "seconds of processor time for one HDF5 object")
WORK = Limit("TRAINVET_MAX_WORK", 64, "times its own bytes read, through overlapping views")


def in_environment() -> dict[str, int]:
    """Return the limits that the user has set, by variable."""
    every = (limit for limit in globals().values() if isinstance(limit, Limit))
    return {limit.variable: limit.value for limit in every if os.environ.get(limit.variable)}
