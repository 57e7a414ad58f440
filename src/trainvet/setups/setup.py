"""A model with its optimizer and scheduler, and how to get them from a target."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from trainvet.core.errors import TargetError
from trainvet.setups.wrappers import named_parameters
from trainvet.user_code.calling import build_target
from trainvet.user_code.random_state import fork_random_state
from trainvet.user_code.target_options import TargetOptions

UNKNOWN_NAME = "?"  # the name of an optimized parameter that is in no module
_HINT = "A target gives a model, or a mapping with model and optionally optimizer and scheduler."


@dataclass(eq=False)
class Setup:
    model: nn.Module
    optimizer: Any = None
    scheduler: Any = None
    others: Mapping[str, Any] = field(default_factory=dict)  # such as a loss with parameters

    def __post_init__(self) -> None:
        if self.optimizer is None:
            self.optimizer = getattr(self.scheduler, "optimizer", None)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [] if self.optimizer is None else list(self.optimizer.param_groups)

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return named_parameters(self.model)

    @cached_property
    def names(self) -> dict[int, str]:
        """The name of each parameter, also of `others`, by its id."""
        names = {
            id(parameter): f"{prefix}.{name}"
            for prefix, other in self.others.items()
            if isinstance(other, nn.Module)
            for name, parameter in named_parameters(other).items()
        }
        names |= {id(v): name for name, v in self.others.items() if isinstance(v, torch.Tensor)}
        return names | {id(p): name for name, p in self.parameters.items()}


def scheduler_name(scheduler: Any) -> str:
    return str(getattr(scheduler, "name", type(scheduler).__name__))


def build_setup(target: Any, keywords: Mapping[str, Any], *, meta: bool) -> tuple[str, Setup]:
    """Return a name for the target, and the set-up that it gives."""
    options = TargetOptions.of(keywords)
    with fork_random_state(options.seed), torch.device("meta") if meta else nullcontext():
        built = build_target(target, options, "get_model")
    parts = dict(built.value) if isinstance(built.value, Mapping) else {"model": built.value}
    model, optimizer = parts.pop("model", None), parts.pop("optimizer", None)
    scheduler = parts.pop("scheduler" if "scheduler" in parts else "lr_scheduler", None)
    if isinstance(scheduler, Mapping):  # as Lightning's configure_optimizers gives it
        scheduler = scheduler.get("scheduler", scheduler)
    for role, value, is_valid in (
        ("model", model, isinstance(model, nn.Module)),
        ("optimizer", optimizer, optimizer is None or hasattr(optimizer, "param_groups")),
        ("scheduler", scheduler, scheduler is None or hasattr(scheduler, "step")),
    ):
        if not is_valid:
            given = "nothing" if value is None else f"a {type(value).__name__}"
            raise TargetError(f"{built.name} gives {given} as the {role}", _HINT)
    name = type(model).__name__ if isinstance(target, Mapping) else built.name
    return name, Setup(model, optimizer, scheduler, parts)
