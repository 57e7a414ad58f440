"""torch's rebuild functions, whose arguments describe tensors.

Quantized and sparse tensors are rare, so their modules are imported late, to keep start-up fast.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from trainvet.core import boxes
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import DamagedFileError, TruncatedFileError
from trainvet.core.storage import Storage
from trainvet.core.tensor import META, UNINITIALIZED, Absent, Data, Subclass, Tensor, unreadable
from trainvet.core.tensor_data.strided import Strided, view
from trainvet.core.tree import Fields, Node, Symbol
from trainvet.sources.bounds import as_counts, as_shape
from trainvet.sources.pickles.composite_rules import JAGGED, distributed_tensor
from trainvet.sources.pickles.converter import Converter, Geometry, Rule
from trainvet.sources.pickles.records import (
    Call,
    Dict,
    Global,
    NumberTuple,
    Persistent,
    malformed,
    pairs_in,
    shape_in,
    unpacked,
)
from trainvet.sources.pickles.storages import CLASS_DTYPES, parse_legacy, storage_id

_ARRAY_MAKERS = ("._reconstruct", "._frombuffer", "._load_from_bytes")
_MAX_GEOMETRIES = 4096

# A storage as it is passed to a rebuild function, with its dtype, device, first byte and elements.
_StorageArgument = tuple[Storage | Absent, DType, str, int, int]


def _storage_argument(converter: Converter, record: object) -> _StorageArgument:
    find = converter.find
    if type(record) is Call and record.name == "torch.storage._load_from_bytes" and record.args:
        # A plain pickle holds each storage as a whole legacy file.
        try:
            file = converter.bytes_of(record.args[0])
            record, find, _ = parse_legacy(file, converter.session)
        except TruncatedFileError as error:
            raise DamagedFileError(error.message) from None
    wanted = storage_id(record.id) if type(record) is Persistent else None
    if wanted is None or find is None:
        raise malformed("a tensor's storage")
    key, dtype, device, elements, window = wanted
    storage = find(key, elements * dtype.size)
    if window:
        return storage, dtype, device, window[0] * dtype.size, window[1]
    return storage, dtype, device, 0, elements


def _geometry(converter: Converter, size: object, stride: object, item: int) -> Geometry:
    """Check a size and a stride. The result is cached, since layers repeat them."""
    key = (id(size), id(stride), item)
    known = converter.geometries.get(key)
    if known is None:
        shape, steps = as_shape(size), as_counts(stride)
        if shape is None or steps is None:
            raise malformed("a tensor's shape or stride")
        strides = tuple([step * item for step in steps])
        extent = boxes.span(shape, strides) + item if len(shape) == len(strides) else None
        if len(converter.geometries) == _MAX_GEOMETRIES:
            converter.geometries.clear()
        known = converter.geometries[key] = (shape, strides, extent), (size, stride)
    return known[0]


def _flat(elements: int, item: int) -> Geometry:
    return (elements,), (item,), elements * item


def _view(
    stored: _StorageArgument, dtype: DType, offset: object, geometry: Geometry, flags: object = None
) -> Tensor:
    storage, _, device, start, _ = stored
    shape, strides, extent = geometry
    if type(offset) is not int or offset < 0:
        raise malformed("a tensor's offset")
    if isinstance(storage, Absent):
        return Tensor(dtype, shape, device, storage)
    start += offset * dtype.size
    if flags is None and extent is not None and start + extent <= storage.source.size:
        return Tensor(dtype, shape, device, Strided(storage, dtype, start, strides))
    conj, neg = _is_set(flags, "conj"), _is_set(flags, "neg")
    data = view(storage, dtype, shape, offset=start, strides=strides, conj=conj, neg=neg)
    return Tensor(dtype, shape, device, data)


def _is_set(flags: object, name: str) -> bool:
    pairs = pairs_in(flags.items[:16] if isinstance(flags, Dict) else None)
    return any(isinstance(key, str) and key == name and value is True for key, value in pairs)


def _dtype(record: object) -> DType:
    name = record.name.removeprefix("torch.") if isinstance(record, Global) else ""
    if name not in DTYPES:
        raise malformed(f"the dtype {name}".rstrip())
    return DTYPES[name]


def _plain_dtype(dtype: DType) -> DType:
    if dtype.kind != "quantized":
        return dtype
    from trainvet.core.tensor_data.quantized import INTEGERS

    return INTEGERS[dtype.name][0]


def _tensor(converter: Converter, record: object) -> Tensor:
    node = converter.node(record)
    if not isinstance(node, Tensor):
        raise malformed("a tensor's part")
    return node


def _size(record: object) -> tuple[int, ...]:
    shape = shape_in(record)
    if shape is None:
        raise malformed("a tensor's shape")
    return shape


def _bare_storage(converter: Converter, record: object) -> Tensor:
    stored = _storage_argument(converter, record)
    _, dtype, _, _, elements = stored
    return _view(stored, _plain_dtype(dtype), 0, _flat(elements, dtype.size))


def persistent(converter: Converter, record: Persistent) -> Node:
    match record.id:
        case ("module", Global() as module_class, *_):  # legacy files keep each class's source
            return converter.node(module_class)
        case ("storage", *_):
            try:
                return _bare_storage(converter, record)
            except TruncatedFileError:
                raise
            except DamagedFileError as error:
                return unreadable(error.message)
    return converter.mapping(Fields("persistent id", "object"), [("id", record.id)])


def _rebuild(converter: Converter, call: Call) -> Node:
    args = call.args
    if len(args) < 4:
        raise malformed("a tensor")
    stored = _storage_argument(converter, args[0])
    dtype, rest = stored[1], args[6:]
    if call.name == "torch._utils._rebuild_tensor_v3":
        dtype, rest = _dtype(rest[0] if rest else None), rest[1:]
    geometry = _geometry(converter, args[2], args[3], dtype.size)
    return _view(stored, _plain_dtype(dtype), args[1], geometry, rest[0] if rest else None)


def _parameter(converter: Converter, call: Call) -> Node:
    # Before torch 0.4, parameters and variables got their tensor through BUILD.
    args = call.args or (call.state if isinstance(call.state, tuple) else ())
    if not args:
        raise malformed("a parameter")
    node = converter.node(args[0])
    if not isinstance(node, Tensor):
        return node
    parameter = Tensor(
        node.element, node.shape, node.device, node.data, node.layout, True, node.subclass
    )  # `replace` would double the cost of a parameter
    state = args[3] if len(args) > 3 and call.name.endswith("with_state") else None
    if state is None or not _holds_arrays(converter, state):
        return parameter
    return _with_attributes(converter, Global("torch.nn", "torch.nn.Parameter"), parameter, state)


def _built_tensor(converter: Converter, call: Call) -> Node:
    """Rebuild a tensor in the oldest form: an empty torch.FloatTensor, then BUILD."""
    match call.state:
        case (storage, offset, size, stride):
            return _rebuild(converter, Call(call.function, (storage, offset, size, stride)))
    return _parameter(converter, call)


def _uninitialized(converter: Converter, call: Call) -> Node:
    return Tensor(DTYPES["float32"], (0,), "cpu", UNINITIALIZED)


def _quantized(converter: Converter, call: Call) -> Node:
    from trainvet.core.tensor_data.quantized import INTEGERS, Packed, Quantized

    match call.args:
        case (storage, offset, size, stride, (Global(), scale, zero_point, *per_channel), *_):
            stored = _storage_argument(converter, storage)
        case _:
            raise malformed("a quantized tensor")
    _, dtype, device, _, _ = stored
    shape, axis = _size(size), per_channel[0] if per_channel else None
    if axis is not None and not (type(axis) is int and 0 <= axis < len(shape)):
        raise malformed("a quantized tensor")
    if dtype.kind != "quantized":
        raise malformed("a quantized tensor")
    integer, bits = INTEGERS[dtype.name]
    if bits < 8:
        data = _view(stored, integer, offset, _flat(-(-math.prod(shape) * bits // 8), 1)).data
        data = Packed(data, shape, bits) if isinstance(data, Data) else data
    else:
        geometry = _geometry(converter, size, stride, integer.size)
        data = _view(stored, integer, offset, geometry).data
    channels = 1 if axis is None else shape[axis]
    scales, zero_points = (_numbers(converter, part, channels) for part in (scale, zero_point))
    if isinstance(data, Data):
        data = Quantized(data, scales, zero_points, axis)
    for part in (scales, zero_points):
        if isinstance(part, Tensor) and isinstance(part.data, Absent):
            data = part.data
    return Tensor(dtype, shape, device, data)


def _numbers(converter: Converter, record: object, count: int) -> Tensor | tuple[float, ...]:
    if isinstance(record, Call):
        tensor = _tensor(converter, record)
        is_real = tensor.element.kind in ("float", "int") and tensor.element.values_per_element == 1
        if is_real and tensor.shape == (count,):
            return tensor
    else:
        listed = record if isinstance(record, list) else [record]
        listed = list(unpacked(listed, converter.session.scope))
        converter.session.spend_opcodes(len(listed))
        numbers = [
            n for n in listed if isinstance(n, float) or (isinstance(n, int) and abs(n) < 2**63)
        ]
        if len(numbers) == len(listed) == count:
            return tuple(map(float, numbers))
    raise malformed("a quantized tensor's scale or zero point")


def _sparse(converter: Converter, call: Call) -> Node:
    from trainvet.core.tensor_data.sparse import LAYOUTS, sparse_tensor

    match call.args:
        case (Call(args=(str(name),)), tuple(parts)) if name.removeprefix("torch.") in LAYOUTS:
            layout = name.removeprefix("torch.")
        case _:
            raise malformed("a sparse tensor")
    count = 2 if layout == "sparse_coo" else 3
    if len(parts) <= count:
        raise malformed("a sparse tensor")
    *indices, values = (_tensor(converter, part) for part in parts[:count])
    return sparse_tensor(layout, _size(parts[count]), tuple(indices), values)


def _meta(converter: Converter, call: Call) -> Node:
    if len(call.args) < 2:
        raise malformed("a meta tensor")
    return Tensor(_dtype(call.args[0]), _size(call.args[1]), "meta", META)


def _device_tensor(converter: Converter, call: Call) -> Node:
    """Rebuild a tensor that was saved through the CPU from a device such as XLA."""
    match call.args:
        case (data, dtype, str(device), *_):
            tensor, wanted = _tensor(converter, data), _dtype(dtype)
        case _:
            raise malformed("a device tensor")
    if wanted is tensor.element or isinstance(tensor.data, Absent):
        return replace(tensor, element=wanted, device=str(device))
    # NumPy has no bfloat16, so those values were widened to float32: read the upper halves.
    if (wanted.name, tensor.dtype) == ("bfloat16", "float32") and isinstance(tensor.data, Strided):
        upper = tensor.data.offset + (0 if tensor.data.storage.big_endian else 2)
        halves = replace(tensor.data, dtype=wanted, offset=upper)
        return Tensor(wanted, tensor.shape, str(device), halves)
    return replace(tensor, device=str(device))


def _from_type(converter: Converter, call: Call) -> Node:
    """Rebuild a tensor subclass. It becomes a plain tensor unless its attributes hold arrays."""
    match call.args:
        case (Global() as function, Global() as kind, tuple(args), state):
            part = distributed_tensor(converter, kind.name, args, state)
        case _:
            raise malformed("a tensor subclass")
    if part is not None:
        return part
    if function.name == JAGGED:  # its attributes repeat its arguments
        return converter.node(Call(function, args))
    if function.name.endswith("_rebuild_wrapper_subclass"):  # its data is in its attributes
        return _with_attributes(converter, kind, None, state)
    inner = converter.node(Call(function, args))
    if _holds_arrays(converter, state):
        return _with_attributes(converter, kind, inner, state)
    if isinstance(inner, Tensor) and kind.name.startswith("torchvision."):
        inner.subclass = _torchvision_subclass(kind, state)
    return inner


def _torchvision_subclass(kind: Global, state: object) -> Subclass:
    items = state.items if isinstance(state, Dict) else []
    pairs = zip(items[::2], items[1::2], strict=False)
    stored = {key: value for key, value in pairs if isinstance(key, str)}
    member = stored.get("format")  # an enum is pickled as a call with its value, or as a getattr
    box_format = member.args[-1] if isinstance(member, Call) and member.args else None
    return Subclass.of(kind.name.rpartition(".")[2], box_format, stored.get("canvas_size"))


def _with_attributes(converter: Converter, kind: Global, data: Node, state: object) -> Node:
    holder = Call(kind, ())
    holder.state = state
    fields = converter.instance(holder)
    if data is not None and isinstance(fields, Fields):
        fields.add("data", data)
    return fields


def _holds_arrays(converter: Converter, state: object) -> bool:
    stack, seen = [state], set()
    while stack:
        record = stack.pop()
        makes_array = isinstance(record, Call) and record.name.endswith(_ARRAY_MAKERS)
        if makes_array or isinstance(record, Persistent):
            return True
        if id(record) in seen:
            continue
        seen.add(id(record))
        parts: Sequence[object] = ()
        if isinstance(record, Call):
            parts = (record.args, record.state, record.assigned, record.appended)
        elif isinstance(record, list | tuple | Dict):
            parts = record.items if isinstance(record, Dict) else record
        converter.session.spend_opcodes(len(parts))
        stack += parts
    return False


def _device(converter: Converter, call: Call) -> Node:
    match call.args:
        case (str(kind),):
            return Symbol(f"torch.device({kind})")
        case (str(kind), int(index)):
            return Symbol(f"torch.device({kind}:{index})")
    return converter.instance(call)


def _torch_size(converter: Converter, call: Call) -> Node:
    match call.args:
        case (tuple(lengths),):
            return converter.sequence("torch.Size", lengths)
        case (NumberTuple(values=values),):
            return converter.sequence("torch.Size", [values])
    return converter.instance(call)


RULES: dict[str, Rule] = {
    "torch._utils._rebuild_tensor": _rebuild,
    "torch._utils._rebuild_tensor_v2": _rebuild,
    "torch._utils._rebuild_tensor_v3": _rebuild,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
    "torch.storage._load_from_bytes": _bare_storage,
    "torch.nn.parameter.Parameter": _parameter,
    "torch.autograd.variable.Variable": _parameter,
    "torch.nn.parameter.UninitializedParameter": _uninitialized,
    "torch.nn.parameter.UninitializedBuffer": _uninitialized,
    "torch.device": _device,
    "torch.Size": _torch_size,
    "torch.Tensor": _built_tensor,
    **{
        f"{m}.{stem}Tensor": _built_tensor for stem in CLASS_DTYPES for m in ("torch", "torch.cuda")
    },
    "torch._tensor._rebuild_from_type": _from_type,
    "torch._tensor._rebuild_from_type_v2": _from_type,
    "torch.tensor._rebuild_from_type": _from_type,
    "torch.tensor._rebuild_from_type_v2": _from_type,
}
