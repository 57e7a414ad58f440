"""timm's schedulers, which are told the epoch or the update, and keep no position."""

from dataclasses import replace
from typing import Any

from trainvet.setups.frameworks.framework import Framework
from trainvet.setups.setup import Setup

_LAYER_DECAY = "lr_scale"


def _go_to(scheduler: Any, position: int) -> None:
    (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(position)


def _unwrapped(setup: Setup) -> Setup | None:
    scheduler = setup.scheduler
    # By attributes, since many projects have their own copy of the base class.
    if not (hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")):
        return None
    unit = "epoch" if scheduler.t_in_epochs else "step"
    if hasattr(scheduler, "lr_scheduler"):  # PlateauLRScheduler, which wraps torch's
        return replace(setup, stepping=replace(setup.stepping, unit=unit, needs_metric=True))
    length = scheduler.get_cycle_length() if hasattr(scheduler, "get_cycle_length") else None
    is_periodic = getattr(scheduler, "cycle_limit", 1) > 1
    stepping = replace(
        setup.stepping,
        unit=unit,
        go_to=_go_to,
        scale_key=_LAYER_DECAY,
        length=length,
        is_periodic=is_periodic,
    )
    return replace(setup, stepping=stepping)


FRAMEWORK = Framework(unwrapped=_unwrapped)
