"""What a value with a NaN or an Inf is for, which decides how serious that is."""

import re
from typing import Literal

from trainvet.conventions import checkpoint_keys, metric_names
from trainvet.conventions.checkpoint_structure import RUNNING_STATISTIC, Structure
from trainvet.conventions.name_words import path_words
from trainvet.core.paths import is_within, key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Node, Path
from trainvet.stats.summary import Summary

ValueRole = Literal["weight", "statistic", "optimizer", "mask", "observer", "sentinel", "data"]
NonFinite = Literal["nan", "inf"]

_MASK_NAME = re.compile(r"(masks?|masked_bias)$")
_ATTENTION_BIAS_NAME = re.compile(r"((att(n|ention)|causal)[._]bias|alibi(_bias)?)$")
_OBSERVER_NAME = re.compile(r"(.*\.)?(min|max)_vals?", re.DOTALL)


class ValueRoles:
    def __init__(self, root: Node, structure: Structure) -> None:
        self._optimizers = structure.optimizers
        self._settings = [path for path, _ in checkpoint_keys.find(root, "settings")]
        self._in_model: dict[int, ValueRole] = {}
        for weights in structure.weights:
            for name, tensor in weights.tensors.items():
                if name not in weights.buffers:
                    self._in_model[id(tensor)] = "weight"
                elif RUNNING_STATISTIC.fullmatch(name):
                    self._in_model[id(tensor)] = "statistic"

    def role(self, kind: NonFinite, path: Path, node: Node, summary: Summary) -> ValueRole:
        """Classify the tensor, list or number at `path`, whose statistics are `summary`."""
        name = key_text(path[-1]) if path else ""
        known = self._in_model.get(id(node))
        if isinstance(node, Tensor) and kind == "inf":
            if _OBSERVER_NAME.fullmatch(name):
                return "observer"
            if _is_mask(node, name, summary):
                return "mask"
        parts = ("state", "param_groups") if kind == "nan" else ("state",)
        if any(is_within(path, (*o.path, part)) for o in self._optimizers for part in parts):
            return "optimizer"
        is_single = summary.total == 1
        is_best = metric_names.is_running_extreme(name)
        if kind == "inf" and is_single and (is_best or (not known and "best" in path_words(path))):
            return "sentinel"
        if known or (isinstance(node, Tensor) and node.is_parameter):
            return known or "weight"
        if kind == "nan" or isinstance(node, Tensor):
            return "data"
        if any(is_within(path, settings) for settings in self._settings):
            return "sentinel"
        # A Python float of inf seldom comes from arithmetic. It is usually a bound set by hand.
        is_measured = metric_names.is_metric_name("_".join(map(key_text, path[-2:])))
        is_bound = is_single or (summary.total == 2 and not summary.nan)
        return "sentinel" if is_bound and not is_measured else "data"


def _is_mask(tensor: Tensor, name: str, summary: Summary) -> bool:
    if summary.negative_inf < summary.inf or summary.nan:
        return False
    if tensor.is_parameter or name.endswith("weight"):
        return False
    is_additive = summary.zeros == summary.finite > 0 or _ATTENTION_BIAS_NAME.search(name.lower())
    return bool(_MASK_NAME.search(name.lower()) or (is_additive and len(tensor.shape) > 1))
