"""What a comparison leaves out, although it could tell the two sides apart."""

import re
from collections.abc import Iterable, Iterator

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.conventions.checkpoint_structure import Structure
from trainvet.core.paths import key_text, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import count
from trainvet.core.tree import Path
from trainvet.findings import Skipped

_QUANTIZED_DTYPES = ("float8", "float4", "int8", "uint8", "int32")  # GPTQ and AWQ pack into int32
# A scale is beside its weight or below it: fc.weight_scale_inv, fc.scales, fc.weight.absmax.
_SCALE = re.compile(r"(?P<layer>.*?)(weight\.)?(?<![^.])(\w*scales?(_inv)?|absmax|SCB)", re.DOTALL)


def placeholders(structure: Structure) -> set[str]:
    """Return `repr(path)` of the empty tensors that ZeRO-3 and FSDP save in place of weights."""
    return {
        repr(weights.paths[name])
        for weights in structure.weights
        if weights.is_ungathered
        for name, tensor in weights.tensors.items()
        if tensor.shape == (0,)
    }


def unapplied_scales(
    name: str, side: Checkpoint, changed: Iterable[tuple[Path, Tensor]]
) -> Iterator[Skipped]:
    """Say which of one side's changed tensors hold quantized codes, and not the weights."""
    quantized = [
        path for path, t in changed if path and t.element.name.startswith(_QUANTIZED_DTYPES)
    ]
    if not quantized:
        return
    scales = {
        (path_text(path[:-1]), match["layer"].rstrip(".")): path
        for path, _ in side.tensors
        if path and (match := _SCALE.fullmatch(key_text(path[-1])[:500]))
    }
    layers = ((path_text(path[:-1]), key_text(path[-1]).rpartition(".")[0]) for path in quantized)
    if found := [scales[layer] for layer in layers if layer in scales]:
        tensors = count(len(found), "quantized tensor")
        reason = f"the figures are of the stored values of {tensors} in {name}, without a scale"
        yield Skipped("values", f"{reason} such as {path_text(found[0])}")
