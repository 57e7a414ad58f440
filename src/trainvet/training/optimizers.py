"""Optimizers by name. All but Ranger are torch's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn, optim

from trainvet.core.errors import UsageError
from trainvet.core.validation import require_int
from trainvet.training.arguments import choose, known_options, parameter_names, require_non_negative
from trainvet.training.groups import param_groups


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
        super().__init__(
            params, lr, betas, eps, weight_decay, True, foreach=foreach, maximize=maximize
        )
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
    options = known_options(name, options, optimizer_options(name))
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
