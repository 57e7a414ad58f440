"""What a value with a NaN or an Inf is for, which decides how serious that is."""

import re
from collections.abc import Callable
from typing import Literal

from trainvet.conventions import checkpoint_keys, metric_names
from trainvet.conventions.checkpoint_structure import RUNNING_STATISTIC, Optimizer, Structure
from trainvet.conventions.name_words import ordered_words, path_words, vocabulary
from trainvet.core.paths import is_within, key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Node, Path
from trainvet.stats.summary import Summary

ValueRole = Literal[
    "weight",
    "statistic",
    "step factor",  # optimizer state that passes its NaN or Inf on to the weights
    "step divisor",  # optimizer state whose Inf makes the step 0
    "optimizer",  # any other optimizer state
    "mask",
    "observer",
    "bound",
    "marker",
    "sentinel",
    "data",
]
NonFinite = Literal["nan", "inf"]

_MASK_NAME = re.compile(r"(masks?|masked_bias)$")
_ATTENTION_BIAS_NAME = re.compile(r"((att(n|ention)|causal)[._]bias|alibi(_bias)?)$")
_MARKER_NAME = re.compile(
    r"(.*[._@])?(fill_?value|missing(_values?)?|no_?data(_?value)?|(na|unknown|pad|padding)_value"
    r"|error_score)",
    re.DOTALL,
)
_BOUND_WORDS = vocabulary("bound bounds limit limits clip clamp")
_LOWER_WORDS, _UPPER_WORDS = vocabulary("low lower lb"), vocabulary("high upper ub")
# The names of per-parameter state in torch's optimizers. They multiply a divisor by its decay
# and add to it, so one that is Inf stays so.
_DIVISORS = vocabulary("exp_avg_sq max_exp_avg_sq exp_inf square_avg sum")
_FACTORS = vocabulary("exp_avg momentum_buffer grad_avg acc_delta row_var col_var eta")


class ValueRoles:
    def __init__(
        self, root: Node, structure: Structure, summary_of: Callable[[Tensor], Summary | None]
    ) -> None:
        self._optimizers = structure.optimizers
        self._summary_of = summary_of
        self._settings = [path for path, _ in checkpoint_keys.find(root, "settings")]
        self._in_model: dict[int, ValueRole] = {}
        for weights in structure.weights:
            for name, tensor in weights.tensors.items():
                if name not in weights.buffers:
                    self._in_model[id(tensor)] = "weight"
                elif RUNNING_STATISTIC.fullmatch(name):
                    self._in_model[id(tensor)] = "statistic"

    def role(
        self, kind: NonFinite, path: Path, node: Node, parent: Node, summary: Summary
    ) -> ValueRole:
        """Classify the tensor, list or number at `path`, whose statistics are `summary`."""
        name = key_text(path[-1]) if path else ""
        known = self._in_model.get(id(node))
        if any(_is_optimizer_state(optimizer, path, kind) for optimizer in self._optimizers):
            return self._optimizer_role(name, parent, summary)
        is_tensor = isinstance(node, Tensor)
        is_learned = (isinstance(node, Tensor) and node.is_parameter) or name.endswith("weight")
        if kind == "inf" and not is_learned and not summary.nan:
            if is_tensor and _is_unset_extreme(name, summary):
                return "observer"
            if _is_bound(name, parent, summary):
                return "bound"
            if isinstance(node, Tensor) and _is_mask(node, name, summary):
                return "mask"
        is_single = summary.total == 1
        if is_single and not known and _MARKER_NAME.fullmatch(name[-200:].lower()):
            return "marker"
        if kind == "inf" and is_single:
            is_best = metric_names.is_running_extreme(name)
            if is_best or (not known and "best" in path_words(path)):
                return "sentinel"
        if known or (isinstance(node, Tensor) and node.is_parameter):
            return known or "weight"
        if kind == "nan" or is_tensor:
            return "data"
        if any(is_within(path, settings) for settings in self._settings):
            return "sentinel"
        # A Python float of inf seldom comes from arithmetic. It is usually a bound set by hand.
        is_measured = metric_names.is_metric_name("_".join(map(key_text, path[-2:])))
        is_bound = is_single or (summary.total == 2 and not summary.nan)
        return "sentinel" if is_bound and not is_measured else "data"

    def _optimizer_role(self, name: str, state: Node, summary: Summary) -> ValueRole:
        if name in _FACTORS or (summary.nan and name in (*_DIVISORS, "lr")):
            return "step factor"
        if name not in _DIVISORS or summary.negative_inf or not isinstance(state, Fields):
            return "optimizer"
        # Inf over Inf is NaN, so the step is 0 only if the rest of the state is sound.
        for key, node in state.entries():
            other = self._summary_of(node) if isinstance(node, Tensor) else None
            if other and (other.nan or (other.inf and key_text(key) not in _DIVISORS)):
                return "optimizer"
        return "step divisor"


def _is_optimizer_state(optimizer: Optimizer, path: Path, kind: NonFinite) -> bool:
    if not optimizer.groups:  # as from Keras, which saves nothing but state
        return is_within(path, optimizer.path)
    parts = ("state", "param_groups") if kind == "nan" else ("state",)
    return any(is_within(path, (*optimizer.path, part)) for part in parts)


def _own_words(name: str) -> set[str]:
    """Return the words of an attribute's name, without those of the modules before it."""
    return set(ordered_words(name.rpartition(".")[2]))


def _is_unset_extreme(name: str, summary: Summary) -> bool:
    """A running minimum starts at +Inf. One that is -Inf has seen that value."""
    words = _own_words(name)
    if summary.finite and not words & {"val", "vals"}:  # an observer's channels start one by one
        return False
    is_min, is_max = bool(words & {"min", "minimum"}), bool(words & {"max", "maximum"})
    return (is_min and not summary.negative_inf) or (is_max and summary.negative_inf == summary.inf)


def _is_bound(name: str, parent: Node, summary: Summary) -> bool:
    words = _own_words(name)
    is_lower, is_upper = summary.negative_inf == summary.inf, not summary.negative_inf
    if (words & _LOWER_WORDS and is_lower) or (words & _UPPER_WORDS and is_upper):
        # Prices have a low and a high too, so the name alone cannot excuse a stray Inf.
        return not summary.finite or (name in ("low", "high") and _is_box(parent))
    is_outward = (is_lower and "min" in words) or (is_upper and "max" in words)
    return is_outward and bool(words & _BOUND_WORDS) and not summary.finite


def _is_box(node: Node) -> bool:
    """Whether it is a Box space of gym or gymnasium, or a subclass of one."""
    if not isinstance(node, Fields):
        return False
    return node.type_name.endswith(".Box") or "bounded_below" in node


def _is_mask(tensor: Tensor, name: str, summary: Summary) -> bool:
    if summary.negative_inf < summary.inf:
        return False
    is_additive = summary.zeros == summary.finite > 0 or _ATTENTION_BIAS_NAME.search(name.lower())
    return bool(_MASK_NAME.search(name.lower()) or (is_additive and len(tensor.shape) > 1))
