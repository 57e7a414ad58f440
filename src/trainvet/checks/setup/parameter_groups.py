"""Which parameters the optimizer holds, and the options that it was built with."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainvet.checks.files.weights import UNTRAINED
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.text import count, listing
from trainvet.findings import FindingType, Outcomes, Severity, Skipped, check
from trainvet.setups.groups import count_values, shape_of

if TYPE_CHECKING:
    from trainvet.setups.setup import Setup

NOT_OPTIMIZED = FindingType(
    "not-optimized",
    "warning",
    cause="A trainable parameter is in no group of any optimizer in the target's mapping.",
    cure="Add them to the optimizer, or set requires_grad to False.",
    error="`stale-parameter` is found too, as when a layer was replaced",
)
STALE_PARAMETER = FindingType(
    "stale-parameter",
    "warning",
    cause="The optimizer holds a parameter that the model does not.",
    cure="If another module has them, add it to the target's mapping.",
    error="`not-optimized` is found too, as when a layer was replaced",
)
DECAY_ON_NORM = FindingType(
    "decay-on-norm",
    "note",
    cause="A normalisation layer has weight decay.",
    cure="Many recipes exempt these, as trainvet.training.param_groups does with weight_decay.",
)
IDLE_OPTION = FindingType(  # `plan` makes it from the warnings of building the optimizer
    "idle-option",
    "warning",
    cause="An option of `plan` has no effect, such as an `lr_mult` that matches nothing.",
    cure="Check the option.",
)
# By name, to cover every library's own RMSNorm, but no block that merely has one, as NormedLinear.
_NORM_CLASS = re.compile(r"\w*Norm([1-3]d|Act\w*|32)?")


@check
def nothing_to_train(setup: Setup) -> Outcomes:
    optimizers = (o.param_groups for o in setup.other_optimizers.values())
    held = (p for groups in (setup.groups, *optimizers) for g in groups for p in g["params"])
    is_trainable = any(p.requires_grad for p in (*setup.parameters.values(), *held))
    if not (is_trainable or setup.unregistered):
        why = "every parameter is frozen" if setup.parameters else "the model has no parameters"
        severity: Severity = "warning" if setup.optimizer is None else "error"
        yield UNTRAINED(f"{why}, so training would change nothing", severity=severity)


@check
def optimizer_covers_model(setup: Setup) -> Outcomes:
    if lazy := [name for name, p in setup.parameters.items() if shape_of(p) is None]:
        yield Skipped("parameters", f"lazy ones have no size yet: {summarize_names(lazy)}")
    if setup.optimizer is None:
        reason = setup.why_no_optimizer or "the target has no optimizer; --optimizer builds one"
        yield Skipped("groups and rates", reason)
        return
    if setup.other_optimizers:
        what = f"groups and rates of {listing(list(setup.other_optimizers))}"
        yield Skipped(what, "only one optimizer is followed")
    held = {id(p): p for group in setup.groups for p in group["params"]}
    trained = setup.optimized | setup.excused
    omitted = {
        n: p for n, p in setup.parameters.items() if p.requires_grad and id(p) not in trained
    }
    unregistered = (id(p) for found in setup.unregistered for p in found.parameters)
    explained = {*setup.names, *setup.excused, *unregistered}
    stale = [str(shape_of(p)) for key, p in held.items() if key not in explained]
    severity: Severity = "warning"
    hint = None
    if omitted and stale:  # either alone may be meant: a second optimizer, or a loss's parameters
        severity = "error"
        hint = "A layer was replaced after the optimizer was built. Build the optimizer last."
    if omitted:
        message = (
            f"{count(len(omitted), 'trainable tensor')} in no group "
            f"({count(count_values(omitted.values()), 'value')}) will never learn: "
            f"{summarize_names(list(omitted))}"
        )
        yield NOT_OPTIMIZED(message, severity=severity, hint=hint)
    if stale:
        message = f"{count(len(stale), 'tensor')} in the optimizer but not in the model, of shape"
        yield STALE_PARAMETER(f"{message} {listing(stale, 4)}", severity=severity, hint=hint)


@check
def decay_on_norm(setup: Setup) -> Outcomes:
    modules = list(setup.model.modules())
    kinds = set(map(type, modules))
    norms = {kind for kind in kinds if any(_NORM_CLASS.fullmatch(k.__name__) for k in kind.__mro__)}
    of_norms = {
        id(parameter)
        for module in modules
        if type(module) in norms
        for parameter in module.parameters(recurse=False)
    }
    decayed = (p for group in setup.groups if group.get("weight_decay") for p in group["params"])
    if names := [setup.names[id(p)] for p in decayed if p.requires_grad and id(p) in of_norms]:
        message = f"weight decay shrinks {count(len(names), 'tensor')} of normalisation layers"
        yield DECAY_ON_NORM(f"{message}: {summarize_names(names)}")
