"""Describing optimizer and scheduler state dicts. Their classes are inferred from their keys."""

from collections.abc import Iterable
from typing import Any

from trainvet.checkpoints.plain_values import flatten
from trainvet.conventions.checkpoint_structure import Optimizer, group_members
from trainvet.core.paths import is_within, path_json
from trainvet.core.tree import Fields, Items, Node, Path
from trainvet.core.walk import Visit
from trainvet.stats.small_values import number

# Class names, and the keys of a parameter group or state that identify them. The first match wins.
_OPTIMIZERS = (
    ("Ranger", "betas lookahead_step"),
    ("NAdam", "betas momentum_decay"),
    ("Adamax", "betas exp_inf"),
    ("AdamW", "betas correct_bias"),
    ("Adam AdamW", "betas amsgrad"),
    ("RAdam", "betas decoupled_weight_decay"),
    ("Muon", "ns_steps"),
    ("SGD", "dampening nesterov"),
    ("RMSprop", "alpha centered"),
    ("Adagrad", "lr_decay"),
    ("Adadelta", "rho"),
    ("Rprop", "etas"),
    ("ASGD", "lambd t0"),
    ("LBFGS", "history_size"),
    ("Adafactor", "beta2_decay"),
    ("Adafactor", "relative_step"),
)
_SCHEDULERS = (
    ("ReduceLROnPlateau", "num_bad_epochs"),
    ("OneCycleLR", "total_steps _schedule_phases"),
    ("CosineAnnealingWarmRestarts", "T_0"),
    ("CosineAnnealingLR", "T_max"),
    ("SequentialLR", "_schedulers _milestones"),
    ("ChainedScheduler", "_schedulers"),
    ("CyclicLR", "step_ratio"),
    ("MultiStepLR", "milestones gamma"),
    ("StepLR", "step_size gamma"),
    ("LinearLR", "start_factor"),
    ("PolynomialLR", "power total_iters"),
    ("ConstantLR", "factor total_iters"),
    ("LambdaLR", "lr_lambdas"),
    ("ExponentialLR", "gamma"),
)
_POSITIONS = ("last_epoch", "last_step")
_SCHEDULER_KEYS = ("base_lrs", "_last_lr", "_step_count", "num_bad_epochs", "base_values")
_LENGTHS = ("total_steps", "T_max", "total_iters")
_MAX_SCHEDULER_DEPTH = 3


def _classes(table: Iterable[tuple[str, str]], *holders: Node) -> list[str]:
    """Return the classes that could have saved these keys."""
    mappings = [holder for holder in holders if isinstance(holder, Fields)]
    keys = {key for mapping in mappings for key in mapping.names if isinstance(key, str)}
    return next((names.split() for names, needed in table if keys.issuperset(needed.split())), [])


def optimizer_classes(optimizer: Optimizer, saved_name: str | None = None) -> list[str]:
    """Return the classes that could have saved this state."""
    first = optimizer.groups[0] if optimizer.groups else None
    classes = _classes(_OPTIMIZERS, first, next((state for _, state in optimizer.states()), None))
    if first and classes == ["Adam", "AdamW"]:
        decoupled = first.get("decoupled_weight_decay")  # saved since torch 2.6
        name = (saved_name or "").lower()
        if decoupled is None and "adam" in name:
            decoupled = "adamw" in name
        if decoupled is not None:
            classes = ["AdamW" if decoupled else "Adam"]
    return classes


def describe_optimizer(optimizer: Optimizer, saved_name: str | None) -> dict[str, Any]:
    groups = [_describe_group(group) for group in optimizer.groups]
    return {
        "path": path_json(optimizer.path),
        "kind": " or ".join(optimizer_classes(optimizer, saved_name)) or saved_name,
        "groups": groups,
        "rates": [group["lr"] for group in groups],
        "states": len(optimizer.state),
    }


def _describe_group(group: Fields) -> dict[str, Any]:
    left_out = {id(node): None for key, node in group.entries() if key in ("params", "param_names")}
    main = {key: number(group.get(key)) for key in ("lr", "weight_decay")}
    options = {name: value for name, value in flatten(group, left_out).items() if name not in main}
    return {**main, "params": len(group_members(group)), "options": options}


def find_schedulers(visits: Iterable[Visit]) -> list[tuple[Path, Fields]]:
    found: list[tuple[Path, Fields]] = []
    for path, node, _ in visits:
        if len(path) > _MAX_SCHEDULER_DEPTH or not isinstance(node, Fields):
            continue
        if not any(map(node.names.__contains__, (*_POSITIONS, "_schedulers"))):
            continue
        is_inner = bool(found) and is_within(path, found[-1][0])
        # Under a key like `scheduler`, `last_epoch` is enough. Elsewhere it may be the run's.
        is_named = any("sched" in str(key).lower() for key in path)
        is_scheduler = is_named or any(key in node.names for key in _SCHEDULER_KEYS)
        if is_scheduler and not is_inner:
            found.append((path, node))
    return found


def describe_scheduler(path: Path, state: Fields, saved_name: str | None) -> dict[str, Any]:
    def first_number(keys: Iterable[str]) -> float | None:
        return next((value for key in keys if (value := number(state.get(key))) is not None), None)

    classes = [state.type_name] if state.kind == "object" else _classes(_SCHEDULERS, state)
    lrs = state.get("_last_lr") or state.get("_last_value")
    return {
        "path": path_json(path),
        "kind": saved_name or next(iter(classes), None),
        "position": first_number(_POSITIONS),
        "length": first_number(_LENGTHS),
        "rates": [number(lr) for lr in lrs.nodes] if isinstance(lrs, Items) else [],
    }
