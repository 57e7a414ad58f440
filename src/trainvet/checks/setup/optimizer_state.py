"""Whether saved optimizer state suits the live optimizer.

torch pairs states with parameters by position alone, and checks only how many there are.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Container
from difflib import SequenceMatcher
from itertools import chain
from typing import TYPE_CHECKING

from trainvet.core.paths import path_text
from trainvet.core.text import count, listing
from trainvet.findings import FindingType, Outcomes, check
from trainvet.setups.groups import shape_of

if TYPE_CHECKING:
    from trainvet.setups.checkpoint_match import GroupParameter, OptimizerMatch

    Group = list[GroupParameter]

GROUP_MISMATCH = FindingType(
    "group-mismatch",
    "error",
    cause="The optimizer's class, or the number or size of its parameter groups, changed. For a "
    "group of another size, the finding names the likely parameters.",
    cure="Build the optimizer as it was when saved, or load the weights alone.",
    warning="only one of the classes is recognised, and the saved groups lack options",
    note="only the weight decay changed",
)
STATE_ORDER = FindingType(
    "state-order",
    "error",
    cause="Optimizer state that was saved for one parameter would go to another.",
    cure="Give the optimizer its parameters in the saved order, or load the weights alone.",
    warning="only the order of the weights suggests it, or two saved optimizers fit equally",
)
_MAX_PAIRS = 1_000_000  # of a saved and a live parameter, each of which SequenceMatcher may try


@check
def several_optimizers(match: OptimizerMatch) -> Outcomes:
    if len(paths := [path_text(optimizer.path) for optimizer in match.candidates]) > 1:
        message = f"{listing(paths)} fit equally well, and the first is taken"
        hint = "If another is meant, save it and its model's weights to a file of their own."
        yield STATE_ORDER(message, match.path, severity="warning", hint=hint)


@check
def optimizer_class(match: OptimizerMatch) -> Outcomes:
    saved, live = match.optimizer_classes()
    if saved and live and {*saved}.isdisjoint(live):
        was, now = " or ".join(saved), " or ".join(live)
        yield GROUP_MISMATCH(f"the state is of {was}, and the optimizer is {now}", match.path)
    elif bool(saved) != bool(live) and match.saved and match.saved.groups:
        defaults = getattr(match.setup.optimizer, "defaults", ())
        if lacking := [key for key in defaults if key not in match.saved.groups[0]]:
            message = f"the state may be another kind of optimizer's: it has no {listing(lacking)}"
            yield GROUP_MISMATCH(message, match.path, severity="warning")


@check
def group_sizes(match: OptimizerMatch) -> Outcomes:
    saved, live = match.saved_parameters, match.live_parameters
    if match.saved and len(saved) != len(live):
        was, now = (listing([str(len(group)) for group in side], 8) for side in (saved, live))
        message = f"saved {count(len(saved), 'group')} (of {was} parameters)"
        yield GROUP_MISMATCH(f"{message}, live {len(live):,} (of {now})", match.path)
        return
    optimized = {parameter.name for parameter in chain(*live)}
    for number, (old, new) in enumerate(zip(saved, live, strict=False)):
        if len(old) == len(new):
            continue
        is_named = all(parameter.name for parameter in old)
        removed, added = _removed_and_added(old, new, is_named)
        message = f"group {number}: saved {count(len(old), 'parameter')}, live {len(new):,}"
        likely = "" if is_named else "probably "
        if added:
            message += f"; new in it: {likely}{listing([str(p) for p in added], 4)}"
        if removed:
            names = _likely_names(removed, match, optimized)
            message += f"; no longer in it: {likely}{listing(names, 4)}"
        hint = (
            "Was a layer frozen or unfrozen since? Build the optimizer as it was when saved, load, "
            "and then add_param_group for the rest."
        )
        yield GROUP_MISMATCH(message, (*match.path, "param_groups", number), hint=hint)


def _removed_and_added(old: Group, new: Group, is_named: bool) -> tuple[Group, Group]:
    if is_named:
        were, are = ({parameter.name for parameter in side} for side in (old, new))
        return [p for p in old if p.name not in are], [p for p in new if p.name not in were]
    if all(parameter.shape is None for parameter in old):
        return [], []
    # Match from the end: among layers of the same shape, it is the first that get frozen.
    old, new = old[::-1], new[::-1]
    if len(old) * len(new) > _MAX_PAIRS:
        return _left_over(old, new)[::-1], _left_over(new, old)[::-1]
    matcher = SequenceMatcher(None, [p.shape for p in old], [p.shape for p in new], autojunk=False)
    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    removed = [parameter for _, start, end, _, _ in changes for parameter in old[start:end]]
    added = [parameter for _, _, _, start, end in changes for parameter in new[start:end]]
    return removed[::-1], added[::-1]


def _left_over(longer: Group, shorter: Group) -> Group:
    """Return what must be taken out of one group to leave the other's shapes, if that can be."""
    left_over, found = [], 0
    for parameter in longer:
        if found < len(shorter) and parameter.shape == shorter[found].shape:
            found += 1
        else:
            left_over.append(parameter)
    return left_over if found == len(shorter) else []


def _likely_names(saved: Group, match: OptimizerMatch, excluded: Container[object]) -> list[str]:
    """Return each one's saved name, or else that of the model's only parameter of its shape."""
    only: dict[object, str | None] = {}
    for name, parameter in match.setup.parameters.items():
        if name not in excluded:
            shape = shape_of(parameter)
            only[shape] = None if shape in only else name
    return [p.name or only.get(p.shape) or str(p) for p in saved]


@check
def state_order(match: OptimizerMatch) -> Outcomes:
    if match.saved is None:
        return
    if list(map(len, match.saved_parameters)) != list(map(len, match.live_parameters)):
        yield STATE_ORDER.skipped("the groups differ in size")
        return
    saved, live = list(chain(*match.saved_parameters)), list(chain(*match.live_parameters))
    shapes = Counter(p.shape for p in saved if p.shape is not None and p.name is None)
    if wrong := [(a, b) for a, b in zip(saved, live, strict=True) if _is_other(a, b, match)]:
        names = zip(_likely_names([a for a, _ in wrong], match, ()), wrong, strict=True)
        moves = [f"state saved for {name} would go to {b}" for name, (_, b) in names]
        yield STATE_ORDER(listing(moves, 3), match.path)
    elif alike := sum(number for number in shapes.values() if number > 1):
        if moves := _moves_by_weight_order(match):
            message = f"the layers were in another order, so state saved {listing(moves, 3)}"
            yield STATE_ORDER(message, match.path, severity="warning")
        reason = f"the file names no parameters, and {alike:,} states share a shape with another"
        yield STATE_ORDER.skipped(reason)
    elif any(len(s) for _, s in match.saved.states()) and not any(p.name or p.shape for p in saved):
        yield STATE_ORDER.skipped("the file's states show neither names nor shapes")


def _is_other(saved: GroupParameter, live: GroupParameter, match: OptimizerMatch) -> bool:
    if saved.name and saved.name != live.name:
        return True
    is_resized = live.name in match.resized
    return None not in (saved.shape, live.shape) and saved.shape != live.shape and not is_resized


def _moves_by_weight_order(match: OptimizerMatch) -> list[str]:
    """torch.save keeps a state dict's order, which is that of model.parameters() at the time."""
    document, weights = match.checkpoint.document, match.weights
    keeps_order = document.pickle and document.file and os.path.isfile(document.file)
    now = [parameter.name for parameter in match.live_parameters[0]]
    held = set(now)
    was = [name for name in weights.saved if name in held]
    is_in_order = now == [name for name in match.setup.parameters if name in held]
    if not (keeps_order and len(match.setup.groups) == 1 and is_in_order and len(was) == len(now)):
        return []
    owners = zip(was, match.saved_parameters[0], strict=True)
    if any(state.shape not in (None, weights.saved_shape(name)) for name, state in owners):
        return []
    return [f"for {a} would go to {b}" for a, b in zip(was, now, strict=True) if a != b]
