"""A term of the loss that has no gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.loop.wording import at_line, unless_crashed
from trainvet.core.text import rounded
from trainvet.findings import FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.loop.observers.graphs.added_terms import GraphCut
    from trainvet.loop.observers.graphs.graph_cuts import GraphCuts

DETACHED_LOSS = FindingType(
    "detached-loss",
    "warning",
    cause="A term is added to the loss that depends on trained weights and has no gradient, so it "
    "changes the printed loss and not the training.",
    cure="Add the tensor itself, and detach it only for logging.",
    error="it is the whole loss, so that `backward` raises",
)
_NAMES = {
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne"), "a comparison"),
    "no_grad": "`torch.no_grad()`",
    "data": "`.data`",
    "tensor": "`torch.tensor()`",
    "as_tensor": "`torch.as_tensor()`",
    "grad": "`autograd.grad()` without create_graph",
}
_COPY_CURE = "Use the tensor itself, since a copy has no graph. Join several with `torch.stack`."
_ARRAY_CURE = "Compute it with torch's operations, since NumPy and Python keep no graph."
_CURES = {
    "no_grad": "Compute it outside `torch.no_grad()` and outside a reentrant checkpoint.",
    "data": "Use the tensor itself in place of its `.data`.",
    "sample": "Use `rsample()`, or for a discrete distribution, a loss on its `log_prob`.",
    "state_dict": "Use `parameters()`, since `state_dict()` returns detached tensors.",
    "tensor": _COPY_CURE,
    "as_tensor": _COPY_CURE,
    "grad": "Pass create_graph=True to `autograd.grad`.",
}
_SMOOTH_CURE = (
    "This operation has no useful gradient. Use a smooth one, such as softmax or sigmoid, or a "
    "straight-through estimator: `x + (f(x) - x).detach()`."
)
_MIN_BACKWARDS = 3


def cut_name(cut: GraphCut) -> str:
    return _NAMES.get(cut.how, f"`{cut.how}()`")


def cut_cure(cut: GraphCut, usual: str) -> str:
    return _SMOOTH_CURE if cut.is_discrete or cut.is_flat else _CURES.get(cut.how, usual)


@check
def detached_loss(cuts: GraphCuts) -> Outcomes:
    recorder, detached = cuts.recorder, cuts.terms.detached
    if cut := cuts.cut_of_loss:
        yield DETACHED_LOSS(
            f"the loss has no gradient at all, since {cut_name(cut)} has cut it from the graph",
            severity="error",
            hint=cut_cure(cut, "Compute the loss from tensors that are still attached."),
            step=recorder.step,
            origin=recorder.origin(cut.site, "forward", cut.how),
        )
    elif not detached and 0 < len(recorder.backwards) < _MIN_BACKWARDS:
        yield DETACHED_LOSS.skipped(
            unless_crashed(recorder, f"it takes {_MIN_BACKWARDS} backward passes to tell")
        )
    for term, cut in detached:
        place = at_line(recorder, cut.site, term.site) or " on this line"
        behind = [p for p in recorder.parts.parameters if id(p) in cut.leaves]
        idle = [p for p in behind if id(p) not in recorder.gradients.ever_nonzero]
        names = recorder.parts.summary_of(idle) if idle else None
        effect = f"{names} get none at all" if names else "it trains nothing"
        size = next(value for value in term.values if value)
        yield DETACHED_LOSS(
            f"a term of {rounded(size)} that is added to the loss here depends on the weights, but "
            f"{cut_name(cut)}{place} has cut its gradient, so {effect}",
            hint=cut_cure(cut, _ARRAY_CURE if cut.values_taken > 1 else DETACHED_LOSS.cure),
            step=term.step,
            origin=recorder.origin(term.site, "forward", cut.how),
        )
