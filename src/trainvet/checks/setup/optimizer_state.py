"""Holding a file's optimizer state against a live optimizer.

torch pairs states with parameters by position alone, and checks only how many there are.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import chain
from typing import NamedTuple

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.optimizers import describe_optimizer
from trainvet.checkpoints.renames import Rename, find_rename
from trainvet.conventions.checkpoint_structure import Optimizer, members
from trainvet.core.paths import path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, listing
from trainvet.core.tree import Fields
from trainvet.findings.coverage import Skipped
from trainvet.findings.finding import Finding
from trainvet.setups.setup import UNKNOWN_NAME, Setup
from trainvet.setups.weight_match import Shape, WeightMatch, save_format, shape_of
from trainvet.setups.wrappers import named_parameters
from trainvet.sources import open_source

# States with a value for each of the parameter's. Others may be factored, packed or flat.
_PER_ELEMENT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev")
_SAME_GROUPS = "Build the optimizer as it was when saved, or load the weights alone."
_SAME_ORDER = "Give the optimizer its parameters in the saved order, or load the weights alone."


class GroupParameter(NamedTuple):
    name: str | None
    shape: Shape | None

    def __str__(self) -> str:
        return self.name or ("one" if self.shape is None else f"one of shape {self.shape}")


def saved_optimizer(checkpoint: Checkpoint, setup: Setup) -> Optimizer | None:
    return next(iter(_likeliest(checkpoint, setup)), None)


def _likeliest(checkpoint: Checkpoint, setup: Setup) -> list[Optimizer]:
    """Of several, as a GAN has, those that are most like the live one."""
    found = [o for o in checkpoint.structure.optimizers if o.node.kind == "mapping"]
    if save_format(checkpoint):  # any other is one of `extra`
        return [o for o in found if o.path == ("optimizer",)]
    if len(found) < 2:
        return found
    live, names = _live_members(setup), set(setup.names.values())

    def likeness(optimizer: Optimizer) -> tuple[bool, int]:
        kept = _saved_members(optimizer, names)
        pairs = zip(chain(*kept), chain(*live), strict=False)
        alike = sum((a.shape in (None, b.shape)) + (a.name == b.name) for a, b in pairs)
        return list(map(len, kept)) == list(map(len, live)), alike

    scores = list(map(likeness, found))
    return [o for o, score in zip(found, scores, strict=True) if score == max(scores)]


def _live_members(setup: Setup) -> list[list[GroupParameter]]:
    return [
        [GroupParameter(setup.names.get(id(p)), shape_of(p)) for p in group["params"]]
        for group in setup.groups
    ]


def check_optimizer(
    checkpoint: Checkpoint, saved: Optimizer, setup: Setup, weights: WeightMatch
) -> Iterator[Finding | Skipped]:
    live, kept = _live_members(setup), _saved_members(saved, set(setup.names.values()))
    if len(places := [path_text(o.path) for o in _likeliest(checkpoint, setup)]) > 1:
        message = f"{listing(places)} fit equally well, and the first is taken"
        hint = "If another is meant, save it and its model's weights to a file of their own."
        yield Finding("state-order", "warning", message, hint, saved.path)
    yield from _other_kind(saved, setup)
    if list(map(len, kept)) != list(map(len, live)):
        yield from _other_sizes(saved, kept, live, setup)
        yield Skipped("state-order", "the groups differ in size")
        return
    pairs = [pair for groups in zip(kept, live, strict=True) for pair in zip(*groups, strict=True)]
    if astray := [(a, b) for a, b in pairs if _goes_astray(a, b, weights)]:
        moves = [f"state saved for {_named(a, setup)} would go to {b.name or b}" for a, b in astray]
        yield Finding("state-order", "error", listing(moves, 3), _SAME_ORDER, saved.path)
        return
    shapes = Counter(a.shape for a, _ in pairs if a.shape is not None and a.name is None)
    if alike := sum(number for number in shapes.values() if number > 1):
        yield from _declared_in_other_order(checkpoint, saved, pairs, setup, weights)
        reason = f"the file names no parameters, and {alike:,} states share a shape with another"
        yield Skipped("state-order", reason)
    elif any(len(s) for _, s in saved.states()) and not any(a.name or a.shape for a, _ in pairs):
        yield Skipped("state-order", "the file's states show neither names nor shapes")


def _saved_members(saved: Optimizer, live_names: set[str]) -> list[list[GroupParameter]]:
    """Names are as the model has them now, where a change of prefix explains the difference."""
    states = {repr(key): state for key, state in saved.states()}
    stated = {
        repr(key): str(name)
        for group in saved.groups
        for key, name in zip(members(group), members(group, "param_names"), strict=False)
        if name != UNKNOWN_NAME
    }
    rename = (find_rename(set(stated.values()), live_names) if stated else None) or Rename()
    now = {rename.common_name(name, is_a=False): name for name in live_names}
    return [
        [
            GroupParameter(
                now.get(rename.common_name(stated.get(key, ""), is_a=True)), _shape(states.get(key))
            )
            for key in map(repr, members(group))
        ]
        for group in saved.groups
    ]


def _shape(state: Fields | None) -> Shape | None:
    held = (state.get(key) for key in _PER_ELEMENT) if state is not None else ()
    return next((tensor.shape for tensor in held if isinstance(tensor, Tensor)), None)


def _goes_astray(saved: GroupParameter, live: GroupParameter, weights: WeightMatch) -> bool:
    if saved.name and saved.name != live.name:
        return True
    # Where the weight itself changed shape, that is the finding.
    is_resized = live.name in weights.mismatched
    return None not in (saved.shape, live.shape) and saved.shape != live.shape and not is_resized


def _named(member: GroupParameter, setup: Setup, but: frozenset[str | None] = frozenset()) -> str:
    """By its own name, or by that of the only parameter of its shape."""
    parameters = named_parameters(setup.model).items()
    alike = [name for name, p in parameters if shape_of(p) == member.shape and name not in but]
    return member.name or (alike[0] if len(alike) == 1 else str(member))


def _other_kind(saved: Optimizer, setup: Setup) -> Iterator[Finding]:
    options = {key: value for key, value in setup.groups[0].items() if key != "params"}
    group = open_source(options).root
    if not isinstance(group, Fields):
        return
    was, now = _kind(saved), _kind(Optimizer((), group, [group], Fields("dict")))
    if was and now and not set(was.split(" or ")) & set(now.split(" or ")):
        message = f"the state is of {was}, and the optimizer is {now}"
        yield Finding("group-mismatch", "error", message, _SAME_GROUPS, saved.path)
    elif (was is None) != (now is None) and saved.groups:
        defaults = getattr(setup.optimizer, "defaults", ())
        if lacking := [key for key in defaults if key not in saved.groups[0]]:
            message = f"the state may be another kind of optimizer's: it has no {listing(lacking)}"
            yield Finding("group-mismatch", "warning", message, _SAME_GROUPS, saved.path)


def _kind(optimizer: Optimizer) -> str | None:
    # From the groups alone, since the live one has no state yet.
    stateless = Optimizer(optimizer.path, optimizer.node, optimizer.groups[:1], Fields("dict"))
    kind: str | None = describe_optimizer(stateless, None)["kind"]
    return kind


def _other_sizes(
    saved: Optimizer,
    kept: list[list[GroupParameter]],
    live: list[list[GroupParameter]],
    setup: Setup,
) -> Iterator[Finding]:
    if len(kept) != len(live):
        was, now = (listing([str(len(group)) for group in side], 8) for side in (kept, live))
        message = (
            f"saved {count(len(kept), 'group')} (of {was} parameters), "
            f"live {len(live):,} (of {now})"
        )
        yield Finding("group-mismatch", "error", message, _SAME_GROUPS, saved.path)
        return
    optimized = frozenset(member.name for group in live for member in group)
    for number, (old, new) in enumerate(zip(kept, live, strict=True)):
        if len(old) == len(new):
            continue
        is_named = all(member.name for member in old)
        gone, added = _differing(old, new, is_named)
        message = f"group {number}: saved {count(len(old), 'parameter')}, live {len(new):,}"
        likely = "" if is_named else "probably "
        if added:
            message += f"; new in it: {likely}{listing([str(m) for m in added], 4)}"
        if gone:
            names = [_named(member, setup, optimized) for member in gone]
            message += f"; no longer in it: {likely}{listing(names, 4)}"
        hint = (
            "Was a layer frozen or unfrozen since? Build the optimizer as it was when saved, load, "
            "and then add_param_group for the rest."
        )
        path = (*saved.path, "param_groups", number)
        yield Finding("group-mismatch", "error", message, hint, path)


def _differing(
    old: list[GroupParameter], new: list[GroupParameter], is_named: bool
) -> tuple[list[GroupParameter], list[GroupParameter]]:
    if is_named:
        were, are = ({member.name for member in side} for side in (old, new))
        return [m for m in old if m.name not in are], [m for m in new if m.name not in were]
    if all(member.shape is None for member in old):
        return [], []
    # From the end: of layers with the same shapes, it is the first that get frozen.
    old, new = old[::-1], new[::-1]
    matcher = SequenceMatcher(None, [m.shape for m in old], [m.shape for m in new], autojunk=False)
    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    gone = [member for _, start, end, _, _ in changes for member in old[start:end]]
    added = [member for _, _, _, start, end in changes for member in new[start:end]]
    return gone[::-1], added[::-1]


def _declared_in_other_order(
    checkpoint: Checkpoint,
    saved: Optimizer,
    pairs: list[tuple[GroupParameter, GroupParameter]],
    setup: Setup,
    weights: WeightMatch,
) -> Iterator[Finding]:
    """torch.save keeps a state dict's order, which is that of model.parameters() at the time."""
    live = [member.name for _, member in pairs]
    held = set(live)
    is_in_order = live == [name for name in named_parameters(setup.model) if name in held]
    was = [name for name in weights.saved if name in held]
    document = checkpoint.document
    keeps_order = document.pickle and document.file and os.path.isfile(document.file)
    if not (keeps_order and len(saved.groups) == 1 and is_in_order and len(was) == len(live)):
        return
    owners = list(zip(was, pairs, strict=True))
    if all(state.shape in (None, weights.saved_shape(name)) for name, (state, _) in owners) and (
        moves := [f"for {a} would go to {b.name}" for a, (_, b) in owners if a != b.name]
    ):
        message = f"the layers were in another order, so state saved {listing(moves, 3)}"
        yield Finding("state-order", "warning", message, _SAME_ORDER, saved.path)
