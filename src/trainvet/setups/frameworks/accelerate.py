"""accelerate: what `prepare` returns, and the folders of `save_state`."""

import re
import sys
from dataclasses import replace
from fractions import Fraction

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.core.tree import Path
from trainvet.findings import Skipped
from trainvet.setups.frameworks.framework import Framework, is_instance
from trainvet.setups.setup import Setup
from trainvet.setups.weight_loader import WeightLoader
from trainvet.setups.weight_match import WeightMatch


def _unwrapped(setup: Setup) -> Setup:
    if is_instance(setup.optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
        setup = replace(setup, optimizer=setup.optimizer.optimizer)
    if not is_instance(wrapper := setup.scheduler, "accelerate.scheduler", "AcceleratedScheduler"):
        return setup
    setup = replace(setup, scheduler=wrapper.scheduler)
    if wrapper.split_batches or not wrapper.step_with_optimizer:
        return setup
    processes = sys.modules["accelerate.state"].PartialState._shared_state.get("num_processes", 1)
    reason = f"accelerate steps the scheduler once for each, and this run has {processes}"
    skipped = Skipped("rates with another number of processes", reason)
    stepping = replace(setup.stepping, pace=Fraction(processes))
    return replace(setup, stepping=stepping, skipped=(*setup.skipped, skipped))


class LoadState(WeightLoader):
    """It loads into the models as they were before `prepare`, and pairs files by their numbers."""

    name = "accelerator.load_state"
    accepts_tied = True

    def optimizer_path(self, weights: Path) -> Path:
        number = re.fullmatch(r"model(_[0-9]+)", str(weights[0])) if weights else None
        return (f"optimizer{number[1] if number else ''}",)


def _loader(checkpoint: Checkpoint, found: WeightMatch, setup: Setup) -> WeightLoader | None:
    keys = checkpoint.parts if checkpoint.is_folder else {}
    is_state = "optimizer" in keys or "random_states" in keys
    return LoadState(setup.model, unwraps=True) if is_state else None


FRAMEWORK = Framework(unwrapped=_unwrapped, loader=_loader)
