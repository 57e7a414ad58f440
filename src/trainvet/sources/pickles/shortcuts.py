"""The two runs of opcodes that large pickles mostly consist of, each taken in one step.

A shortcut leaves the stack and the memo exactly as its opcodes would. Anything that does not
match takes the ordinary way.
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
MOST_FLOAT_BATCH_BYTES = 9000

_INT = rb"(?:K.|M..|J....)"
_INTS = rb"(?:(\)|%s\x85|%s{2}\x86|%s{3}\x87|\(%s{4,8}t)(?:r(....))?)" % ((_INT,) * 4)
_PUT = rb"r(....)"
# After a MARK, the arguments of _rebuild_tensor_v2 as protocol 2 writes them, once the names in
# them are in the memo: ((tag, class, key, device, count) as a persistent id, offset, size, stride,
# requires_grad, OrderedDict()).
TENSOR_ARGUMENTS = re.compile(
    rb"\(h(.)h(.)X(.)\0\0\0([0-9]{1,20})%s(?:h(.)|X(.)\0\0\0([a-z:0-9]{3,12}?)%s)(%s)t%sQ"
    % (_PUT, _PUT, _INT, _PUT)
    + rb"(%s)%s%s([\x88\x89])h(.)\)R%st" % (_INT, _INTS, _INTS, _PUT),
    re.DOTALL,
)
MOST_TENSOR_BYTES = 256
TENSOR_NODES = 6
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


def tensor_arguments(run: re.Match[bytes], memo: dict[int, Any]) -> tuple[Any, ...] | None:
    """None where a string's length is not what the match took it for."""
    tag, kind, key_length, key, key_put, device_get, device_length, device, device_put = (
        run.groups()[:9]
    )
    count, id_put, offset, size, size_put, stride, stride_put, grad, hooks_class, hooks_put = (
        run.groups()[9:]
    )
    if key_length[0] != len(key) or (device and device_length[0] != len(device)):
        return None
    tag, kind = memo[tag[0]], memo[kind[0]]
    key = memo[_index(key_put)[0]] = key.decode()
    if device:
        device = memo[_index(device_put)[0]] = device.decode()
    else:
        device = memo[device_get[0]]
    identifier = memo[_index(id_put)[0]] = (tag, kind, key, device, *_integers(count))
    size, stride = _integers(size), _integers(stride)
    if size_put:
        memo[_index(size_put)[0]] = size
    if stride_put:
        memo[_index(stride_put)[0]] = stride
    hooks = memo[_index(hooks_put)[0]] = Call(memo[hooks_class[0]], ())
    return Persistent(identifier), *_integers(offset), size, stride, grad == b"\x88", hooks
