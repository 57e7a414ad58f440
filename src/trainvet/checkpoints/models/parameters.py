"""Counting the parameters that a state dict stands for."""

import re
from functools import cached_property

from trainvet.checkpoints.models.config import ModelConfig
from trainvet.checkpoints.models.quantization import Quantization
from trainvet.checkpoints.models.shapes import Shapes
from trainvet.conventions.checkpoint_structure import Weights, without
from trainvet.core.tensor import Tensor, total_size
from trainvet.core.text import count

# Detectors that freeze their backbone's batch norms, whose weights are then buffers.
_FROZEN_NORMS = r".*(detr.*|table-transformer|d_fine|grounding-dino|deimv2)"
# Released files have these from pretraining, and from_pretrained drops them for these classes.
_UNUSED = {
    r"\w*(Bert|Roberta)For(MaskedLM|TokenClassification|QuestionAnswering)": (
        r"\w+\.pooler\..*|cls\.seq_relationship\..*"
    ),
    r"\w*T5\w*": r".*EncDecAttention\.relative_attention_bias\.weight",
}
_PACKED_NAME = r"(?i).*(weight|W_q|codes|_data|packed|blocks)"


def _may_be_packed(name: str) -> bool:
    return re.fullmatch(_PACKED_NAME, name[-200:]) is not None


class Parameters:
    """A state dict's parameters: unpacked, without buffers and scales, and tied ones once."""

    def __init__(self, weights: Weights, config: ModelConfig | None = None) -> None:
        self._weights, self._config = weights, config or ModelConfig({})
        self.quantization = Quantization(weights, self._config.quantization)
        left_out = self.quantization.auxiliary | self._tied_copies() | self._frozen_norms()
        left_out |= self._unused()
        self._tensors = without(weights.parameters, left_out)

    def _tied_copies(self) -> set[str]:
        """A tied weight may have been written twice, and then only the config tells."""
        if not self._config.ties_head:
            return set()
        shapes, parameters = Shapes(self._weights), self._weights.parameters
        tables = [name for name in shapes.embeddings if name in parameters]
        if not tables:
            return set()
        shared = [name for name in tables if name.endswith("shared.weight")]
        copies = [*shapes.heads, *(tables if shared else ())]
        kept = (shared or tables)[-1]
        shape = parameters[kept].shape
        return {name for name in copies if self._weights.tensors[name].shape == shape} - {kept}

    def _unused(self) -> set[str]:
        architecture = (self._config.architecture or "")[:200]
        patterns = [names for own, names in _UNUSED.items() if re.fullmatch(own, architecture)]
        return set(
            self._weights.where(lambda name: any(re.fullmatch(p, name[:500]) for p in patterns))
        )

    def _frozen_norms(self) -> set[str]:
        if not re.fullmatch(_FROZEN_NORMS, (self._config.model_type or "")[:200]):
            return set()
        if self._config.values.get("freeze_backbone_batch_norms") is False:
            return set()
        names = (name for name in self._weights.tensors if "backbone" in name)
        layers = (n.removesuffix("running_var") for n in names if n.endswith(".running_var"))
        return {layer + leaf for layer in layers for leaf in ("weight", "bias")}

    @cached_property
    def _integers(self) -> dict[str, Tensor]:
        """The tensors of integers and booleans that are not known to be quantized weights."""
        packed = self.quantization.packed
        return {
            name: tensor
            for name, tensor in self._tensors.items()
            if tensor.element.kind in ("int", "bool") and name not in packed
        }

    @cached_property
    def _counted(self) -> dict[str, Tensor]:
        """Integers cannot be trained, so they are buffers, unless they are quantized weights."""
        named = self._weights.where(_may_be_packed) if self._integers else {}
        buffers = {
            name
            for name, tensor in self._integers.items()
            if not (name.endswith(("weight", "bias")) or (len(tensor.shape) > 1 and name in named))
        }
        return without(self._tensors, buffers)

    @cached_property
    def number(self) -> int:
        packed = self.quantization.packed
        if not packed:
            return total_size(self._counted.values())
        return sum([packed[n].weights if n in packed else t.size for n, t in self._counted.items()])

    @cached_property
    def doubt(self) -> str | None:
        """Why the number may be wrong, if it may."""
        packed = self.quantization.packed
        if guessed := next((p for p in packed.values() if p.bits is None), None):
            return f"no config gives the bits of the {guessed.method} weights, so 4 are assumed"
        for name, tensor in self._integers.items():
            if tensor.element.kind == "int" and len(tensor.shape) > 1 and name in self._counted:
                return f"{name} is {tensor.dtype}, and each element may hold several weights"
        if (method := self.quantization.stated_method) and not packed:
            return f"the config names {method}, whose tensors were not recognised"
        if self._weights.is_ungathered:
            return "the weights were saved without being gathered"
        return None

    @property
    def summary(self) -> str:
        dtypes = ", ".join({tensor.element.name: None for tensor in self._counted.values()})
        parameters = ("perhaps " if self.doubt else "") + count(self.number, "parameter")
        line = f"{parameters} in {count(len(self._weights.tensors), 'tensor')}"
        return f"{line} ({dtypes})" if dtypes else line
