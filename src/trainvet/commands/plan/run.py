"""`plan`: what a set-up would train, and at which learning rates, before it runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from trainvet.commands.plan.result import PlanResult
from trainvet.core import collector
from trainvet.core.validation import require_torch
from trainvet.findings import Ignore
from trainvet.launch.command_line import is_command_line
from trainvet.user_code.target_options import Assignments, TargetKeywords

__all__ = ["PlanResult", "plan"]


@collector.slowed()
def plan(
    target: Any,
    *,
    steps: int | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    options: Assignments = (),
    schedule: str | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    warmup_steps: int = 0,
    meta: bool = False,
    ignore: str | Iterable[str] = (),
    **target_options: Unpack[TargetKeywords],
) -> PlanResult:
    """Show a set-up's parameter groups and learning rates over the run, without changing it.

    >>> planned = plan("torch.nn:Linear", args={"in_features": 3, "out_features": 2}, lr=0.5)
    >>> planned.parameters["trainable"], planned.groups[0]["params"], planned.rates
    (8, ['weight', 'bias'], [[0.5]])

    Args:
        target: A model, a tuple or mapping with `model`, `optimizer` and `scheduler`, a function
            that returns one, "file.py:name", or a command line such as `["python", "train.py"]`.
            `trainvet.training` builds what it lacks.
        steps: How often the run steps its scheduler.
        optimizer, lr: The optimizer to build, and its learning rate. By default "adamw" and 0.001.
        options: Options for that optimizer or schedule, as a mapping or as "name=value".
        schedule, warmup_steps: The schedule to build, such as "flat+cos", and its warm-up.
        epochs, steps_per_epoch: The length of the run.
        meta: Build the model on the meta device, which takes no memory.
        ignore: Findings to leave out, as "CODE" or "CODE:GLOB".
        **target_options: `config`, `set`, `config_base`, `args`, `split`, `batch_size`, `workers`,
            `seed`, `debug` and `python_path`, as on the command line.

    Returns:
        The parameter groups, each one's learning rates, and the findings.
    """
    rules = Ignore(ignore)
    requested = optimizer, lr, options, schedule, epochs, steps_per_epoch, warmup_steps, steps
    if is_command_line(target):
        from trainvet.commands.plan.script import PlanJob
        from trainvet.commands.scripts.running import run_in_script

        return run_in_script(PlanJob(target, target_options, meta, requested, rules), rules)
    require_torch("plan")
    from trainvet.commands.plan.building import PlanOptions, plan_of
    from trainvet.setups.building import build_setup
    from trainvet.setups.setup import RunLength

    wanted = PlanOptions(*requested)
    run = None if wanted.builds_parts else RunLength(steps, epochs, steps_per_epoch)
    name, given = build_setup(target, target_options, meta=meta, run=run)
    return plan_of(name, given, wanted, rules)
