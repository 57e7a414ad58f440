"""Tensors that are made of others: nested tensors, and one rank's part of a distributed one."""

from __future__ import annotations

from array import array
from dataclasses import replace
from itertools import pairwise

from zlib_ng import zlib_ng

from trainvet.core import boxes
from trainvet.core.storage import Memory, Storage
from trainvet.core.tensor import Tensor
from trainvet.core.tensor_data.strided import Strided, view
from trainvet.core.tree import Items, Node
from trainvet.sources.bounds import as_counts, as_shape
from trainvet.sources.pickles.converter import Converter, Rule
from trainvet.sources.pickles.records import Call, attributes_of, malformed, shape_in

_NODES_PER_TENSOR = 8


def _integers(converter: Converter, tensor: Node) -> list[int] | None:
    """Read a tensor of sizes or offsets. Return None if it is missing or fails its checksum."""
    if not (isinstance(tensor, Tensor) and isinstance(tensor.data, Strided)):
        return None
    data, source = tensor.data, tensor.data.storage.source
    if tensor.dtype not in ("int32", "int64"):
        return None
    converter.session.spend_opcodes(tensor.size)
    converter.session.scope.hold(source.size)
    raw = source.read(0, source.size)
    if data.storage.crc not in (None, zlib_ng.crc32(raw)):
        return None
    if data.is_verbatim and data.strides == boxes.row_major(tensor.shape, data.dtype.size):
        own = raw[data.offset : data.offset + tensor.size * data.dtype.size]
        return array("q" if tensor.dtype == "int64" else "i", own).tolist()
    held = replace(data, storage=Storage(Memory(raw), None, data.storage.big_endian))
    return list(held.read(boxes.full(tensor.shape)).reshape(-1).tolist())


def _component(buffer: Tensor, data: Strided, shape: object, steps: object, start: int) -> Tensor:
    """Return one component of a nested tensor. `steps` and `start` are in bytes."""
    checked, strides = as_shape(shape), as_counts(steps)
    if checked is None or strides is None or start < 0:
        raise malformed("a nested tensor")
    flags = {"conj": data.conj, "neg": data.neg}
    start += data.offset
    part = view(data.storage, data.dtype, checked, offset=start, strides=strides, **flags)
    return Tensor(buffer.element, checked, buffer.device, part)


def _strided_nested(converter: Converter, call: Call) -> Node:
    """Rebuild a nested tensor from a buffer and each component's sizes, strides and offset."""
    if len(call.args) != 4:
        raise malformed("a nested tensor")
    buffer, *tables = map(converter.node, call.args)
    sizes, strides, offsets = (_integers(converter, table) for table in tables)
    if not (isinstance(buffer, Tensor) and isinstance(buffer.data, Strided)):
        return converter.instance(call)
    if sizes is None or strides is None or not offsets:
        return converter.instance(call)  # its parts show what is wrong
    rank, item = len(sizes) // len(offsets), buffer.element.size
    if not len(sizes) == len(strides) == rank * len(offsets):
        raise malformed("a nested tensor")
    converter.session.spend_nodes(_NODES_PER_TENSOR * len(offsets))
    components: list[Node] = []
    for number, offset in enumerate(offsets):
        row = slice(number * rank, (number + 1) * rank)
        steps = [step * item for step in strides[row]]
        components.append(_component(buffer, buffer.data, sizes[row], steps, offset * item))
    return Items("nested tensor", components)


def _jagged(converter: Converter, call: Call) -> Node:
    """Rebuild a jagged tensor from values joined along one axis, and their offsets on it."""
    if len(call.args) != 1:
        raise malformed("a nested tensor")
    converter.node(call.args[0])  # or its other storages would seem to belong to no tensor
    fields = attributes_of(call.args[0], converter.session.scope)
    values = converter.node(fields.get("values"))
    offsets = _integers(converter, converter.node(fields.get("offsets")))
    if not (isinstance(values, Tensor) and isinstance(values.data, Strided) and offsets):
        return converter.instance(call)
    lengths: list[int] | None = [end - start for start, end in pairwise(offsets)]
    if fields.get("lengths") is not None:
        lengths = _integers(converter, converter.node(fields["lengths"]))
    if lengths is None:
        return converter.instance(call)
    ragged = fields.get("_ragged_idx", 1)
    if not (type(ragged) is int and 0 < ragged <= len(values.shape)):
        raise malformed("a nested tensor")
    converter.session.spend_nodes(_NODES_PER_TENSOR * len(offsets))
    axis, steps = ragged - 1, values.data.strides
    components: list[Node] = []
    for start, length in zip(offsets[:-1], lengths, strict=False):
        if start + length > values.shape[axis]:
            raise malformed("a nested tensor")
        shape = (*values.shape[:axis], length, *values.shape[ragged:])
        components.append(_component(values, values.data, shape, steps, start * steps[axis]))
    return Items("nested tensor", components)


def _as_part(converter: Converter, local: Node, shape: tuple[int, ...]) -> Node:
    converter.has_partial_tensors = True
    return replace(local, layout=f"part of {list(shape)}") if isinstance(local, Tensor) else local


def _dtensor(converter: Converter, wrapper: tuple[object, ...], state: object) -> Node | None:
    scope = converter.session.scope
    fields = attributes_of(state, scope)
    full_shape = shape_in(wrapper[2]) if len(wrapper) > 2 else None
    local = converter.node(fields.get("_local_tensor"))
    if full_shape is None or not isinstance(local, Tensor):
        return None
    spec = attributes_of(fields.get("_spec"), scope)
    converter.node(spec.get("mesh"))  # its table of ranks is a tensor, but not a weight
    placements = spec.get("placements")
    is_summed = not isinstance(placements, tuple) or any(
        isinstance(placement, Call) and "Partial" in placement.name for placement in placements[:64]
    )
    local = replace(local, is_parameter=True) if fields.get("_is_param") is True else local
    is_complete = local.shape == full_shape and not is_summed
    return local if is_complete else _as_part(converter, local, full_shape)


def _sharded(converter: Converter, state: object) -> Node | None:
    scope = converter.session.scope
    match state:
        case (list(shards), info, *_) if shape := shape_in(attributes_of(info, scope).get("size")):
            tensors = [converter.node(attributes_of(s, scope).get("tensor")) for s in shards]
            parts = [_as_part(converter, tensor, shape) for tensor in tensors]
            converter.has_partial_tensors = True
            return parts[0] if len(parts) == 1 else Items("local shards", parts)
    return None


def distributed_tensor(
    converter: Converter, kind: str, wrapper: tuple[object, ...], state: object
) -> Node | None:
    """Return the local part of a DTensor or a ShardedTensor, or None for any other class."""
    if kind.startswith("torch.distributed.") and kind.endswith(".DTensor"):
        return _dtensor(converter, wrapper, state)
    if kind.startswith("torch.distributed.") and kind.endswith(".ShardedTensor"):
        return _sharded(converter, state)
    return None


def _sharded_object(converter: Converter, call: Call) -> Node:
    part = _sharded(converter, call.state)
    return converter.instance(call) if part is None else part


def _first_argument(converter: Converter, call: Call) -> Node:
    return converter.node(call.args[0]) if call.args else converter.instance(call)


JAGGED = "torch.nested._internal.nested_tensor._rebuild_njt"
RULES: dict[str, Rule] = {
    "torch._utils._rebuild_nested_tensor": _strided_nested,
    JAGGED: _jagged,
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor": _sharded_object,
    # TorchScript wraps its lists and dicts, to keep their static types.
    "torch.jit._pickle.restore_type_tag": _first_argument,
    **{
        f"torch.jit._pickle.build_{kind}list": _first_argument
        for kind in ("int", "double", "bool", "tensor")
    },
}
