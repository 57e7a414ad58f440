"""Which of a model's parameters its optimizer holds, and how it treats them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from trainvet.conventions.layer_names import summarize_names
from trainvet.core.text import count, listing
from trainvet.findings.coverage import Skipped
from trainvet.findings.finding import Finding, Severity
from trainvet.setups.dry_run import base_lr
from trainvet.setups.setup import UNKNOWN_NAME, Setup
from trainvet.setups.weight_match import shape_of
from trainvet.setups.wrappers import named_parameters, unwrap

# By name, to cover every library's own RMSNorm, but no block that merely has one, as NormedLinear.
_NORM_CLASS = re.compile(r"\w*Norm([1-3]d|Act\w*|32)?")


def _size(parameters: Iterable[Tensor]) -> int:
    return sum(math.prod(shape) for p in parameters if (shape := shape_of(p)) is not None)


def describe(setup: Setup) -> dict[str, Any]:
    """Fields of a PlanResult."""
    parameters = named_parameters(setup.model)
    frozen = {name: p for name, p in parameters.items() if not p.requires_grad}
    return {
        "model": type(unwrap(setup.model)).__name__,
        "parameters": {
            "trainable": _size(p for p in parameters.values() if p.requires_grad),
            "frozen": _size(frozen.values()),
        },
        "frozen": list(frozen),
        "groups": [
            {
                "params": [setup.names.get(id(p), UNKNOWN_NAME) for p in group["params"]],
                "size": _size(group["params"]),
                "lr": base_lr(group),
                "weight_decay": float(group.get("weight_decay") or 0.0),
            }
            for group in setup.groups
        ],
    }


def check(setup: Setup) -> Iterator[Finding | Skipped]:
    parameters = named_parameters(setup.model)
    if lazy := [name for name, p in parameters.items() if shape_of(p) is None]:
        yield Skipped("parameters", f"lazy ones have no size yet: {summarize_names(lazy)}")
    if setup.optimizer is None:
        yield Skipped("groups and rates", "the target has no optimizer; --optimizer builds one")
        return
    held = {id(p): p for group in setup.groups for p in group["params"]}
    others = (getattr(other, "param_groups", ()) for other in setup.others.values())
    trained = held.keys() | {id(p) for groups in others for g in groups for p in g["params"]}
    left_out = {n: p for n, p in parameters.items() if p.requires_grad and id(p) not in trained}
    stale = [p for key, p in held.items() if key not in setup.names]
    # Either alone can be meant: a second optimizer, or a loss with parameters of its own.
    severity: Severity = "error" if left_out and stale else "warning"
    rebuild = "A layer was replaced after the optimizer was built. Build the optimizer last."
    if left_out:
        yield Finding(
            "not-optimized",
            severity,
            f"{count(len(left_out), 'trainable tensor')} in no group "
            f"({count(_size(left_out.values()), 'value')}) will never learn: "
            f"{summarize_names(list(left_out))}",
            rebuild if stale else "Add them to the optimizer, or set requires_grad to False.",
        )
    if stale:
        yield Finding(
            "stale-parameter",
            severity,
            f"{count(len(stale), 'tensor')} in the optimizer but not in the model, of shape "
            f"{listing([str(shape_of(p)) for p in stale], 4)}",
            rebuild if left_out else "If another module has them, add it to the target's mapping.",
        )
    yield from _decay_on_norm(setup)


def _decay_on_norm(setup: Setup) -> Iterator[Finding]:
    of_norms = {
        id(parameter)
        for module in setup.model.modules()
        if any(_NORM_CLASS.fullmatch(kind.__name__) for kind in type(module).__mro__)
        for parameter in module.parameters(recurse=False)
    }
    decayed = [
        setup.names[id(p)]
        for group in setup.groups
        for p in group["params"]
        if group.get("weight_decay") and p.requires_grad and id(p) in of_norms
    ]
    if decayed:
        yield Finding(
            "decay-on-norm",
            "note",
            f"weight decay shrinks {count(len(decayed), 'tensor')} of normalisation layers: "
            f"{summarize_names(decayed)}",
            "Many recipes exempt these, as trainvet.training.param_groups does with weight_decay.",
        )
