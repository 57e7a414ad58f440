"""Fast paths for the two opcode sequences that make up most of a large pickle.

Each leaves the stack and the memo exactly as its opcodes would. Anything that does not match is
read one opcode at a time.
"""

from __future__ import annotations

import re
import struct
import sys
from array import array
from functools import lru_cache
from typing import Any

from trainvet.sources.pickles.records import Call, Persistent

# The pickler appends to a list in batches of 1,000. This is a batch after its first opcode.
FLOAT_BATCH = re.compile(rb".{8}(?:G.{8}){15,999}+e", re.DOTALL)
MAX_FLOAT_BATCH_BYTES = 9000

_INT = rb"(?:K.|M..|J....)"
_INTS = rb"(?:(\)|%s\x85|%s{2}\x86|%s{3}\x87|\(%s{4,8}t)(?:r(....))?)" % ((_INT,) * 4)
_PUT = rb"r(....)"
# After a MARK, the call of _rebuild_tensor_v2 as protocol 2 writes it once its names are in the
# memo: (tag, class, key, device, count) as a persistent id, offset, size, stride, requires_grad,
# OrderedDict().
_DEVICE = rb"(?:h(.)|X(.)\0\0\0([a-z:0-9]{3,12}?)%s)" % _PUT
TENSOR_CALL = re.compile(
    rb"\(h(.)h(.)X(.)\0\0\0([0-9]{1,20})%s%s(%s)t%sQ" % (_PUT, _DEVICE, _INT, _PUT)
    + rb"(%s)%s%s([\x88\x89])h(.)\)R%st%sR%s" % (_INT, _INTS, _INTS, _PUT, _PUT, _PUT),
    re.DOTALL,
)
MAX_TENSOR_BYTES = 256
TENSOR_NODES = 7
_ONE_INT = re.compile(_INT, re.DOTALL)
_index = struct.Struct("<I").unpack


def floats_of(batch: re.Match[bytes]) -> array[float]:
    packed = bytearray(batch[0])
    del packed[8::9]
    floats = array("d", packed)
    if sys.byteorder == "little":
        floats.byteswap()
    return floats


@lru_cache(maxsize=4096)
def _integers(opcodes: bytes) -> tuple[int, ...]:
    return tuple(
        int.from_bytes(op[1:], "little", signed=len(op) == 5) for op in _ONE_INT.findall(opcodes)
    )


def tensor_call(function: object, run: re.Match[bytes], memo: dict[int, Any]) -> Call | None:
    """Build the call from a match of TENSOR_CALL, or return None if a string's length is wrong."""
    groups = run.groups()
    tag, kind, key_length, key, key_put, device_get, device_length, device, device_put = groups[:9]
    count, id_put, offset, size, size_put, stride, stride_put = groups[9:16]
    grad, hooks_class, hooks_put, arguments_put, call_put = groups[16:]
    if key_length[0] != len(key) or (device and device_length[0] != len(device)):
        return None
    tag, kind = memo[tag[0]], memo[kind[0]]
    key = memo[_index(key_put)[0]] = key.decode()
    if device:
        device = memo[_index(device_put)[0]] = device.decode()
    else:
        device = memo[device_get[0]]
    identifier = memo[_index(id_put)[0]] = (tag, kind, key, device, _integers(count)[0])
    size, stride = _integers(size), _integers(stride)
    if size_put:
        memo[_index(size_put)[0]] = size
    if stride_put:
        memo[_index(stride_put)[0]] = stride
    hooks = memo[_index(hooks_put)[0]] = Call(memo[hooks_class[0]], ())
    arguments = (Persistent(identifier), _integers(offset)[0], size, stride, grad == b"\x88", hooks)
    memo[_index(arguments_put)[0]] = arguments
    call = memo[_index(call_put)[0]] = Call(function, arguments)
    return call
