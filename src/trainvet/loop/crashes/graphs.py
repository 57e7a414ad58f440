"""A backward pass runs into the graph of the step before."""

from typing import Any

from trainvet.core.text import listing
from trainvet.loop.crashes.context import Carried, CrashContext
from trainvet.loop.graph import node_of, nodes_behind
from trainvet.loop.tensors import tensors_in
from trainvet.user_code.usual_causes import Cause

_FREED = "through the graph a second time"


def carried_graph(crash: CrashContext) -> Cause | None:
    recorder = crash.facts.recorder
    if _FREED not in str(crash.error) or len(recorder.backwards) < 2:
        return None
    # Two passes in one step, as of a GAN, need another cure.
    *earlier, last = recorder.backwards
    before = next((b for b in reversed(earlier) if b.site == last.site), None)
    is_next_step = before and before.step < last.step and len(recorder.parts.optimizers) < 2
    if not (before and (before.batches != last.batches or is_next_step)):
        return None
    calls = (frame.f_locals for frame in crash.frames if frame.f_code.co_name == "backward")
    roots = tensors_in([variables.get("tensors") for variables in calls])
    nodes = {node._sequence_nr(): node for node in nodes_behind(map(node_of, roots))}
    carried = [
        tensor
        for node in nodes.values()
        for number, tensor in node.metadata.get(Carried, {}).items()
        if any(map(_is_freed, nodes_behind([nodes.get(number)])))
    ]
    if not carried:
        return None
    names = listing(list(dict.fromkeys(f"`{tensor.name}`" for tensor in carried)))
    return Cause(
        f"The graph of an earlier step comes in through {names}, at "
        f"{recorder.place(carried[0].site)}",
        "Call `.detach()` on what is kept between steps or, if its gradient is needed, compute it "
        "anew in each. retain_graph=True is no cure for this.",
    )


def _is_freed(node: Any) -> bool:
    try:
        for name in dir(node):
            if name.startswith("_saved_"):
                getattr(node, name)
    except RuntimeError as error:
        return _FREED in str(error)
    return False
