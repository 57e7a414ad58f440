"""Find the operation at which a position first sees ahead, and tell whether that is meant."""

from typing import Literal

from torch import nn

from trainvet.conventions.name_words import vocabulary, word_set
from trainvet.loop.probes.calls import ProbeError
from trainvet.loop.probes.mixing_causes import RESHAPES
from trainvet.loop.probes.reruns import Operation, Value

# "unshifted": the model is causal, and its target at each position is the token that it has there.
# "autoencoder": the same targets, for a model that reads the whole sequence.
Kind = Literal[
    "attention", "recurrent", "convolution", "norm", "softmax", "reduction", "reshape", "other",
    "unshifted", "autoencoder",
]  # fmt: skip

_KINDS: dict[Kind, frozenset[str]] = {
    "attention": vocabulary(
        "scaled_dot_product_attention multi_head_attention_forward matmul bmm baddbmm einsum"
    ),
    "reshape": frozenset(RESHAPES),
    "recurrent": vocabulary("lstm gru rnn_tanh rnn_relu"),
    "convolution": vocabulary("conv1d conv2d conv_transpose1d avg_pool1d max_pool1d"),
    "norm": vocabulary("batch_norm instance_norm group_norm layer_norm normalize"),
    "softmax": vocabulary("softmax log_softmax"),
    "reduction": vocabulary("mean sum max amax std var adaptive_avg_pool1d adaptive_max_pool1d"),
}
_SLICING = vocabulary("getitem select unbind split chunk squeeze")  # into steps, for a loop
_ROUTING = vocabulary("topk sort argsort cumsum nonzero where bincount scatter index_add")
# In the names of layers whose tokens share a capacity or a scale.
_SHARING = vocabulary("moe expert experts router quant quantize quantizer observer")
_ENCODER, _DECODER = vocabulary("encoder enc"), vocabulary("decoder dec")


def find_cause(affected: list[Value], model: nn.Module) -> tuple[Kind, Operation] | None:
    """Return the operation at which a prediction first sees ahead, or None if that is meant."""
    steps = [(value, value.operation) for value in affected if value.operation]
    steps = [(value, operation) for value, operation in steps if value.changed_inputs]
    if not steps:
        raise ProbeError("the model's operations cannot be followed")
    first, operation = next((step for step in steps if step[1].name not in _SLICING), steps[0])
    for value, each in steps:
        if value.is_ragged or each.name in _ROUTING:
            return None
        if _kind(each) not in ("reshape", "other"):
            break
    kind, layers = _kind(operation), [(_words(*named), named[1]) for named in model.named_modules()]
    words = next((words for words, layer in layers if layer is operation.site.module), frozenset())
    # An autoencoder's code is meant to hold the whole sequence.
    is_final_state = kind == "recurrent" and first.position > 0
    has_decoder = any(words & _DECODER and _spans_steps(words, layer) for words, layer in layers)
    if words & _SHARING or is_final_state or (words & _ENCODER and has_decoder):
        return None
    return kind, operation


def _kind(operation: Operation) -> Kind:
    return next((kind for kind, names in _KINDS.items() if operation.name in names), "other")


def _words(path: str, layer: nn.Module) -> frozenset[str]:
    """Return the words of its path and, of a class such as `Qwen2MoeAttention`, the role."""
    return word_set(path) | (word_set(type(layer).__name__) & {"attention", "router"})


def _spans_steps(words: frozenset[str], layer: nn.Module) -> bool:
    """Whether the layer mixes steps, unlike a linear head that is only called a decoder."""
    return "attention" in words or isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.Conv1d)
