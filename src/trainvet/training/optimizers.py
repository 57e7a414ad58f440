"""Parameter groups, and optimizers by name. All but Ranger are torch's own."""

import logging
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, optim

from trainvet.core.errors import UsageError
from trainvet.core.text import listing
from trainvet.core.validation import require_int
from trainvet.setups.wrappers import named_parameters, unwrap
from trainvet.training.argument_checks import choose, parameter_names, require_non_negative, warn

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
    decay = {}
    if weight_decay is not None:
        decay["weight_decay"] = require_non_negative("weight_decay", weight_decay)
    trainable = _trainable(model)
    exempt = set(getattr(unwrap(model), "no_weight_decay", tuple)())
    exempt |= {name for name, p in trainable.items() if p.ndim == 1 or name.endswith(".bias")}
    _log.info("No weight decay on: %s", ", ".join(n for n in trainable if n in exempt))
    multiplied: set[str] = set()
    multiplied_lr = {"lr": lr}
    if lr_mult is not None:
        pattern, factor = _pattern_and_factor(lr_mult)
        multiplied = set(filter(pattern.match, trainable))
        multiplied_lr = {"lr": lr * factor, "lr_mult": factor}  # schedules look for this key
        _log.info("lr × %g on: %s", factor, ", ".join(n for n in trainable if n in multiplied))
        if not multiplied:
            starts = list(dict.fromkeys(name.partition(".")[0] for name in trainable))
            hint = f"The names start with: {listing(starts, 8)}."
            warn(f"lr_mult's {pattern.pattern!r} matches nothing.", hint)

    def group(names: set[str], options: dict[str, float]) -> dict[str, Any]:
        return {"params": [p for name, p in trainable.items() if name in names], **options}

    ordinary = trainable.keys() - multiplied
    return [
        group(ordinary & exempt, {"lr": lr, "weight_decay": 0.0}),
        group(ordinary - exempt, {"lr": lr} | decay),
        group(multiplied & exempt, multiplied_lr | {"weight_decay": 0.0}),
        group(multiplied - exempt, multiplied_lr | decay),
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


class Ranger(optim.RAdam):
    """RAdam with decoupled decay, inside Lookahead.

    Every `k` steps, slow += alpha × (w - slow), and then w = slow.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.95, 0.999),
        eps: float = 1e-5,
        weight_decay: float = 0.0,
        *,
        k: int = 6,
        alpha: float = 0.5,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        if not 0 < require_non_negative("alpha", alpha) <= 1:
            raise ValueError(f"alpha must be above 0 and at most 1, and is {alpha}")
        newer: dict[str, Any] = {"maximize": True} if maximize else {}  # since torch 2.4
        super().__init__(params, lr, betas, eps, weight_decay, True, foreach=foreach, **newer)
        lookahead = {"k": require_int("k", k, 1), "alpha": alpha, "lookahead_step": 0}
        self.defaults.update(lookahead)
        for group in self.param_groups:
            group.update(lookahead | group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # Taken here, so that weights loaded after the optimizer was built are the initial ones.
        # They join the state afterwards, since RAdam fills in only a state that is empty.
        initial = [
            (weight, weight.detach().clone())
            for group in self.param_groups
            for weight in group["params"]
            if weight.grad is not None and "slow" not in self.state[weight]
        ]
        inner: Any = optim.RAdam.step
        # Once any RAdam exists its step runs the hooks, which this one has run already.
        (inner.__wrapped__ if getattr(inner, "hooked", False) else inner)(self)
        for weight, slow in initial:
            self.state[weight]["slow"] = slow
        for group in self.param_groups:
            group["lookahead_step"] += 1
            if group["lookahead_step"] % group["k"] == 0:
                self._pull_back(group)
        return loss

    def _pull_back(self, group: dict[str, Any]) -> None:
        with torch.no_grad():
            for weight in group["params"]:
                if (slow := self.state.get(weight, {}).get("slow")) is not None:
                    weight.copy_(slow.lerp_(weight, group["alpha"]))


_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "radam": optim.RAdam,
    "ranger": Ranger,
    "sgd": optim.SGD,
}


def optimizer_options(name: str) -> list[str]:
    kind = _OPTIMIZERS[choose("optimizer", name, _OPTIMIZERS)]
    return ["lr_mult", *parameter_names(kind, "params", "lr")]


def make_optimizer(model: nn.Module, name: str, lr: float, **options: Any) -> optim.Optimizer:
    """Build an optimizer over the groups of `param_groups`.

    >>> optimizer = make_optimizer(torch.nn.Linear(3, 2), "AdamW", 0.5, lr_mult=("bias", 4))
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.5, 0.5, 2.0, 2.0]

    Args:
        model: The model.
        name: "adam", "adamw", "radam", "ranger" or "sgd".
        lr: The learning rate.
        **options: `weight_decay` and `lr_mult` of `param_groups`, and the optimizer's own.

    Returns:
        A torch optimizer.
    """
    name = choose("optimizer", name, _OPTIMIZERS)
    known = optimizer_options(name)
    options = {choose(f"option of {name}", key, known): value for key, value in options.items()}
    weight_decay, lr_mult = options.pop("weight_decay", None), options.pop("lr_mult", None)
    groups = param_groups(model, lr, weight_decay, lr_mult)
    if not any(group["params"] for group in groups):
        raise UsageError("the model has no parameters to optimize")
    # Also as the default, which a group that is added later gets.
    decay = {} if weight_decay is None else {"weight_decay": float(weight_decay)}
    try:
        return _OPTIMIZERS[name](groups, lr=float(lr), **decay, **options)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise UsageError(f"{name} refuses {options}: {error}") from error
