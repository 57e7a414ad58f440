"""What a value is for, which decides how grave a NaN or an Inf in it is."""

from __future__ import annotations

import re
from typing import Literal

from trainvet.conventions import checkpoint_keys, metric_names
from trainvet.conventions.checkpoint_structure import RUNNING_STATISTIC, Optimizer, Structure
from trainvet.conventions.name_words import path_words
from trainvet.core.paths import glob_for, key_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import percent, shell_quote
from trainvet.core.tree import Node, Path
from trainvet.findings.finding import Finding, Severity
from trainvet.stats.summary import Summary

Role = Literal["weight", "statistic", "optimizer", "mask", "observer", "sentinel", "data"]
Fault = Literal["nan", "inf"]

_MASK_NAME = re.compile(r"(masks?|masked_bias)$")
_ATTENTION_BIAS_NAME = re.compile(r"((att(n|ention)|causal)[._]bias|alibi(_bias)?)$")
_OBSERVER_NAME = re.compile(r"(.*\.)?(min|max)_vals?", re.DOTALL)
_VERDICTS: dict[Role, tuple[Severity, str]] = {
    "weight": (
        "error",
        "Training diverged before this was saved. Go back to an earlier checkpoint.",
    ),
    "statistic": (
        "error",
        "Evaluation uses this running statistic and will fail, although training may look fine. "
        "Go back to an earlier checkpoint, or reset the layer's statistics and gather them again.",
    ),
    "optimizer": (
        "error",
        "The first step after resuming will spoil the weights. Go back to an earlier checkpoint, "
        "or resume with a new optimizer.",
    ),
    "mask": ("note", "-inf is how a mask shuts a position out."),
    "observer": ("note", "A quantization observer has these bounds until it has seen data."),
    "sentinel": (
        "note",
        "This is usual for a limit that is off, or a best so far that is not set.",
    ),
}


class Roles:
    def __init__(self, root: Node, structure: Structure) -> None:
        self._optimizers = structure.optimizers
        self._settings = [path for path, _ in checkpoint_keys.find(root, "settings")]
        self._held: dict[int, Role] = {}
        for weights in structure.weights:
            for name, tensor in weights.tensors.items():
                if name not in weights.buffers:
                    self._held[id(tensor)] = "weight"
                elif RUNNING_STATISTIC.fullmatch(name):
                    self._held[id(tensor)] = "statistic"

    def _optimizer_of(self, path: Path) -> Optimizer | None:
        return next(
            (o for o in self._optimizers if path[: len(o.path) + 1] == (*o.path, "state")), None
        )

    def is_optimizer_state(self, path: Path) -> bool:
        return self._optimizer_of(path) is not None

    def owner(self, path: Path) -> str | None:
        """The parameter that the optimizer state at `path` belongs to, where that is certain."""
        optimizer = self._optimizer_of(path)
        key = path[len(optimizer.path) + 1 :][:1] if optimizer else ()
        return optimizer.owners.get(repr(key[0])) if optimizer and key else None

    def finding(
        self, fault: Fault, path: Path, node: Node, summary: Summary, first: tuple[int, ...] | None
    ) -> Finding:
        """`summary` is of the tensor, list or single number at `path`."""
        role = self._role(fault, path, node, summary)
        rule = shell_quote(f"{fault}:{glob_for(path)}" if path else fault)
        meaning = '"not observed"' if fault == "nan" else '"no bound"'
        usual = (
            f"If it stands for {meaning} here, pass --ignore {rule}. If not, find what wrote it."
        )
        severity, hint = _VERDICTS.get(role, ("warning", usual))
        message = _describe(fault, summary, first)
        if owner := self.owner(path):
            message += f", in the state of {owner}"
        return Finding(fault, severity, message, hint, path, index=first or None)

    def _role(self, fault: Fault, path: Path, node: Node, summary: Summary) -> Role:
        name = key_text(path[-1]) if path else ""
        held = self._held.get(id(node))
        if isinstance(node, Tensor) and fault == "inf":
            if _OBSERVER_NAME.fullmatch(name):
                return "observer"
            if _is_mask(node, name, summary):
                return "mask"
        for optimizer in self._optimizers:
            inside = (
                path[len(optimizer.path) :] if path[: len(optimizer.path)] == optimizer.path else ()
            )
            if inside[:1] == ("state",) or (inside[:1] == ("param_groups",) and fault == "nan"):
                return "optimizer"
        is_single = summary.finite + summary.nan + summary.inf == 1
        is_best = metric_names.is_best_so_far(name)
        if fault == "inf" and is_single and (is_best or (not held and "best" in path_words(path))):
            return "sentinel"
        if held or (isinstance(node, Tensor) and node.is_parameter):
            return held or "weight"
        if fault == "nan" or isinstance(node, Tensor):
            return "data"
        if any(path[: len(place)] == place for place in self._settings):
            return "sentinel"
        # Arithmetic seldom gives a plain Python float of inf; a person who writes a bound does.
        is_measured = metric_names.is_metric_name("_".join(map(key_text, path[-2:])))
        is_bound = is_single or (summary.finite + summary.inf == 2 and not summary.nan)
        return "sentinel" if is_bound and not is_measured else "data"


def _is_mask(tensor: Tensor, name: str, summary: Summary) -> bool:
    if summary.negative_inf < summary.inf or summary.nan:
        return False
    if tensor.is_parameter or name.endswith("weight"):
        return False
    is_additive = summary.zeros == summary.finite > 0 or _ATTENTION_BIAS_NAME.search(name.lower())
    return bool(_MASK_NAME.search(name.lower()) or (is_additive and len(tensor.shape) > 1))


def _describe(fault: Fault, summary: Summary, first: tuple[int, ...] | None) -> str:
    total = summary.finite + summary.nan + summary.inf
    number = summary.nan if fault == "nan" else summary.inf
    what = "NaN" if fault == "nan" else "-Inf" if summary.negative_inf == number else "Inf"
    if total == 1:
        return f"is {what}"
    where = f", first at {list(first)}" if first else ""
    return f"{number:,} {what} in {total:,} values ({percent(number, total)}){where}"
