"""Sort a model's parameters into groups by weight decay and learning rate."""

import logging
import re
from typing import Any

from torch import nn

from trainvet.core.errors import UsageError
from trainvet.core.text import listing
from trainvet.setups.wrappers import named_parameters, unwrap
from trainvet.training.arguments import require_non_negative, warn

_log = logging.getLogger("trainvet.training")


def count_parameters(model: nn.Module) -> int:
    """Count a model's trainable values.

    >>> count_parameters(torch.nn.Linear(3, 2))
    8

    Args:
        model: The model. A tied parameter counts once.

    Returns:
        The number of elements that require gradients.
    """
    return sum(parameter.numel() for parameter in _trainable(model).values())


def param_groups(
    model: nn.Module,
    lr: float,
    weight_decay: float | None = None,
    lr_mult: tuple[str, float] | None = None,
) -> list[dict[str, Any]]:
    """Make parameter groups for any optimizer.

    >>> groups = param_groups(torch.nn.Linear(3, 2), 0.1, weight_decay=0.05)
    >>> [(len(group["params"]), group["weight_decay"]) for group in groups]
    [(1, 0.0), (1, 0.05), (0, 0.0), (0, 0.05)]

    Args:
        model: The model.
        lr: The learning rate.
        weight_decay: The decay of all but biases, 1-D parameters and `model.no_weight_decay()`.
        lr_mult: `(regex, factor)`. Parameters whose names start with a match get `lr` × factor.

    Returns:
        One group of all parameters. With either option, always four, without frozen parameters:
        no decay, decay, and the same two at the multiplied learning rate.
    """
    lr = require_non_negative("lr", lr)
    if weight_decay is None and lr_mult is None:
        return [{"params": list(named_parameters(model).values()), "lr": lr}]
    decay = (
        {}
        if weight_decay is None
        else {"weight_decay": require_non_negative("weight_decay", weight_decay)}
    )
    trainable = _trainable(model)
    exempt = set(getattr(unwrap(model), "no_weight_decay", tuple)())
    undecayed = {
        name
        for name, parameter in trainable.items()
        if parameter.ndim == 1 or name.endswith(".bias") or name in exempt
    }
    _log.info("No weight decay on: %s", ", ".join(n for n in trainable if n in undecayed))
    multiplied: set[str] = set()
    multiplied_lr = {"lr": lr}
    if lr_mult is not None:
        pattern, factor = _pattern_and_factor(lr_mult)
        multiplied = set(filter(pattern.match, trainable))
        multiplied_lr = {
            "lr": lr * factor,
            "lr_mult": factor,
        }  # schedules look for this key
        _log.info("lr × %g on: %s", factor, ", ".join(n for n in trainable if n in multiplied))
        if not multiplied:
            starts = list(dict.fromkeys(name.partition(".")[0] for name in trainable))
            hint = f"The names start with: {listing(starts, 8)}."
            warn(f"lr_mult's {pattern.pattern!r} matches nothing.", hint)
    return [
        {
            "params": [
                parameter
                for name, parameter in trainable.items()
                if (name in multiplied, name not in undecayed) == (is_multiplied, decays)
            ],
            **(multiplied_lr if is_multiplied else {"lr": lr}),
            **(decay if decays else {"weight_decay": 0.0}),
        }
        for is_multiplied in (False, True)
        for decays in (False, True)
    ]


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    trainable = {name: p for name, p in named_parameters(model).items() if p.requires_grad}
    if lazy := [name for name, p in trainable.items() if isinstance(p, nn.UninitializedParameter)]:
        hint = "Pass one batch through the model first."
        raise UsageError(f"lazy parameters have no shape yet: {listing(lazy)}", hint)
    return trainable


def _pattern_and_factor(lr_mult: Any) -> tuple[re.Pattern[str], float]:
    try:
        pattern, factor = lr_mult
        return re.compile(pattern), require_non_negative("lr_mult's factor", factor)
    except (TypeError, ValueError, re.error) as error:
        message = f"lr_mult is {lr_mult!r}, which is not (regex, factor): {error}"
        raise UsageError(message, "An example is ('head', 10).") from None
