"""How quantizers store a layer: which tensor holds its packed weights, and which only serve it."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from trainvet.conventions.checkpoint_structure import Weights
from trainvet.conventions.layer_names import LAYER_NUMBER
from trainvet.core.tensor import Tensor

# Scales, zero points, group indices and the like.
_AUXILIARY = re.compile(
    r"""(?x) (.*\.)?
    ( weight\.((nested_)?(absmax|quant_map)|quant_state\.\w+) | SCB | weight_format | qzeros | g_idx
    | (weight|input|output|activation|[qkv]|kv)_(global_)?(scale(_inv|_2)?|zero_point)
    | \w+_proj_scale(_inv)? | weight_(shape|g_idx) )"""
)
_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "mxfp4": "MXFP4", "fbgemm_fp8": "FP8"}


class Packed(NamedTuple):
    """A tensor of quantized weights."""

    method: str
    bits: int | None  # of each weight; None if nothing tells, and then `weights` is a guess
    weights: int
    auxiliary: tuple[str, ...] = ()  # siblings, beside those that their names give away
    variant: str = ""


class _Entry:
    """A tensor as the schemes see it. It notes what they ask, to stand for other layers too."""

    def __init__(self, name: str, pattern: str, weights: Weights, config: dict[str, Any]) -> None:
        self.layer, self.leaf = _layer_of(name), name.rpartition(".")[2]
        self.tensor, self.config = weights.tensors[name], config
        self.dtype = self.tensor.dtype
        self._weights, self._layer_pattern = weights, _layer_of(pattern)
        self._asked: dict[str, Tensor | None] = {}  # the siblings that some such layer has
        self._is_unique = bool(LAYER_NUMBER.search(self.leaf))

    def sibling(self, leaf: str) -> Tensor | None:
        found = self._weights.tensors.get(self.layer + leaf)
        if self._layer_pattern + leaf in self._weights.patterns.distinct:
            self._asked[leaf] = found
        return found

    def own_config(self) -> dict[str, Any]:
        """A mixed model lists the layers that differ."""
        self._is_unique |= dict in map(type, self.config.values())
        own = self.config.get(self.layer[:-1])
        return own if isinstance(own, dict) else self.config

    def stands_for(self, name: str, tensor: Tensor) -> bool:
        """Return whether the schemes would say the same of this other tensor of its pattern."""
        for leaf, sibling in self._asked.items():
            if not _is_alike(sibling, self._weights.tensors.get(_layer_of(name) + leaf)):
                return False
        return not self._is_unique and _is_alike(self.tensor, tensor)

    def packed(self, method: str, bits: Any, *auxiliary: str, variant: str = "") -> Packed:
        known = bits if type(bits) is int and 0 < bits <= 16 else None
        weights = self.tensor.size * self.tensor.element.size * 8 // (known or 4)
        return Packed(method, known, weights, tuple(filter(self.sibling, auxiliary)), variant)


def _layer_of(name: str) -> str:
    return name[: name.rfind(".") + 1]


def _is_alike(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else a.element is b.element and a.shape == b.shape


def _bitsandbytes(entry: _Entry) -> Packed | None:
    for kind in ("nf4", "fp4"):  # its storage may have any dtype, for FSDP's sake
        if entry.sibling(f"{entry.leaf}.quant_state.bitsandbytes__{kind}"):
            return entry.packed("bitsandbytes", 4, variant=kind)
    if entry.dtype == "int8" and entry.sibling("SCB"):
        return entry.packed("bitsandbytes", 8)
    return None


def _gptq_or_awq(entry: _Entry) -> Packed | None:
    if entry.leaf != "qweight" or (scales := entry.sibling("scales")) is None:
        return None
    zeros = entry.sibling("qzeros")
    # There is a zero point for each scale, packed as the weights are.
    bits = round(32 * zeros.size / scales.size) if zeros and scales.size else None
    # GPTQ packs along the inputs, and AWQ along the outputs.
    method = "GPTQ" if entry.tensor.shape[1:] == scales.shape[1:] else "AWQ"
    return entry.packed(method, bits or entry.config.get("bits"), "scales")


def _compressed_tensors(entry: _Entry) -> Packed | None:
    if entry.leaf != "weight_packed":
        return None
    if entry.dtype == "uint8":
        return entry.packed("compressed-tensors", 4, variant="FP4")
    groups = entry.config.get("config_groups")
    schemes = (g.get("weights") for g in _dicts(groups))
    widths = {str(s.get("num_bits")): s.get("num_bits") for s in schemes if isinstance(s, dict)}
    return entry.packed("compressed-tensors", widths.popitem()[1] if len(widths) == 1 else None)


def _dicts(value: Any) -> list[dict[str, Any]]:
    return [v for v in value.values() if isinstance(v, dict)] if isinstance(value, dict) else []


def _mlx(entry: _Entry) -> Packed | None:
    if not (entry.leaf == "weight" and entry.dtype == "uint32" and entry.sibling("scales")):
        return None
    return entry.packed("MLX", entry.own_config().get("bits"), "scales", "biases")


def _mxfp4(entry: _Entry) -> Packed | None:
    if entry.dtype != "uint8" or not entry.leaf.endswith("blocks"):
        return None
    scales = entry.leaf.removesuffix("blocks") + "scales"
    return entry.packed("MXFP4", 4, scales) if entry.sibling(scales) else None


def _scaled(entry: _Entry) -> Packed | None:
    """A weight in a narrow dtype, usually beside its scale."""
    dtype = entry.dtype
    if dtype.startswith(("float8", "float4")):
        bits = 8 // entry.tensor.element.values_per_element
        return entry.packed(f"FP{bits}", bits, "scale", "scale_weight")
    if dtype == "uint8" and entry.sibling("weight_scale_2"):
        return entry.packed("NVFP4", 4)
    if dtype == "int8" and entry.leaf == "weight" and entry.sibling("weight_scale"):
        return entry.packed("INT8", 8)
    return None


_SCHEMES: tuple[Callable[[_Entry], Packed | None], ...] = (
    _bitsandbytes,
    _gptq_or_awq,
    _compressed_tensors,
    _mlx,
    _mxfp4,
    _scaled,
)


def _has_narrow(tensors: Iterable[Tensor]) -> bool:
    narrow = (t for t in tensors if t.element.size == 1 or t.element.kind == "int")
    return any(t.element.size == 1 or len(t.shape) > 1 for t in narrow)


def stated_method(config: dict[str, Any]) -> str | None:
    stated = config.get("quant_method")
    return _NAMES.get(stated, stated) if isinstance(stated, str) else None


class Quantization:
    """The quantized tensors of a state dict. `config` is its quantization_config, or empty."""

    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        self.packed: dict[str, Packed] = {}
        self.auxiliary: set[str] = set()
        self.stated_method = stated_method(config)
        tensors = weights.tensors
        if not _has_narrow(tensors.values()):
            return
        names = weights.patterns
        serving = {pattern for pattern in names.distinct if _AUXILIARY.fullmatch(pattern[-200:])}
        judged: dict[str, tuple[_Entry, Packed | None]] = {}  # the latest of each pattern
        for (name, tensor), pattern in zip(tensors.items(), names.patterns, strict=True):
            if pattern in serving or len(tensor.shape) < 2:
                continue
            entry, found = judged.get(pattern, (None, None))
            if not (entry and entry.stands_for(name, tensor)):
                entry = _Entry(name, pattern, weights, config)
                found = next(filter(None, (scheme(entry) for scheme in _SCHEMES)), None)
                judged[pattern] = entry, found
            if found:
                self.packed[name] = found
                for leaf in found.auxiliary:
                    self.auxiliary.add(_layer_of(name) + leaf)
        if self.packed:
            self.auxiliary.update(names.where(serving.__contains__))

    def to_dict(self) -> dict[str, Any] | None:
        found = list(dict.fromkeys(self.packed.values()))
        if not (found or self.stated_method):
            return None
        methods = list(dict.fromkeys(packed.method for packed in found))
        variants = [*methods, *(packed.variant for packed in found)]
        method = self.stated_method or methods[0]
        if method == "compressed-tensors" or not self.stated_method:
            variants = [name for name in variants if name != method]
        else:
            variants = variants[len(methods) :]
        return {
            "method": method,
            "variant": ", ".join(filter(None, dict.fromkeys(variants))) or None,
            "bits": sorted({packed.bits for packed in found if packed.bits}),
            "tensors": len(self.packed),
        }
