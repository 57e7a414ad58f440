"""Runs of pickled numbers, such as token ids or losses, which are read into arrays."""

from __future__ import annotations

import re
import sys
from array import array
from typing import Any

MIN_RUN = 16
# What reading a run costs against the limit on opcodes.
OPCODES_PER_RUN = 5
BYTES_PER_OPCODE = 64

_INTEGER = rb"M..|K.|J...."  # BININT2, BININT1 and BININT
START = re.compile(rb"(G.{8}){%d}|(?:%s){%d}" % (MIN_RUN, _INTEGER, MIN_RUN), re.DOTALL)
_FLOATS = re.compile(rb"(?:G.{8})*+", re.DOTALL)
_INTEGERS = re.compile(rb"(?:%s)*+" % _INTEGER, re.DOTALL)
_ONE_INTEGER = re.compile(_INTEGER, re.DOTALL)


def read_run(window: bytes, start: int, of_floats: bool) -> tuple[array[Any], int]:
    """Return the complete floats or integers in a row, and where they end."""
    run = (_FLOATS if of_floats else _INTEGERS).match(window, start)
    packed = bytearray(run[0] if run else b"")
    end = start + len(packed)
    if of_floats:
        del packed[::9]
    else:
        opcodes = _ONE_INTEGER.findall(window, start, end)
        packed[:] = b"".join([opcode[1:].ljust(4, b"\0") for opcode in opcodes])
    values = array("d" if of_floats else "i", packed)
    if sys.byteorder != ("big" if of_floats else "little"):
        values.byteswap()
    return values, end
