"""The job of a command that judges a script's models, optimizers and schedulers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trainvet.commands.scripts.job import ScriptJob
from trainvet.commands.scripts.result import AnyResult
from trainvet.commands.scripts.running import refuse_options
from trainvet.launch.command_line import CommandLine
from trainvet.user_code.target_options import TargetOptions

if TYPE_CHECKING:
    from trainvet.setups.setup import Setup

_STEPS = 30  # so that each of the first epochs has room for a critic's steps and a generator's


class SetupJob(ScriptJob[AnyResult]):
    """Runs a command on the script's set-ups. It refuses `options`, which would build a target."""

    needs = "a model"

    def __init__(self, command: CommandLine, options: Mapping[str, Any], meta: bool) -> None:
        super().__init__(command, _STEPS)
        TargetOptions.of(options)  # which rejects an unknown one
        refuse_options({**options, "meta": meta})

    @abstractmethod
    def judge(self, setups: list[Setup]) -> AnyResult:
        """Run the command. There is a set-up for each optimizer, in the order of their steps."""

    def examine(self, error: BaseException | None) -> AnyResult | None:
        from trainvet.loop.targets.early_stop import find_unused_model
        from trainvet.setups.setup import Setup

        parts = self.recorder.parts
        if not parts.called:
            find_unused_model(self.recorder, error)
        if not parts.models:
            return None
        order = {key: number for number, key in enumerate(parts.stepped)}
        setups = sorted(parts.setups(), key=lambda s: order.get(id(s.optimizer), len(order)))
        return self.judge(setups or [Setup(parts.models[0])])

    def names_of(self, *parts: object) -> str:
        return ", ".join(self.recorder.parts.name_of(part) for part in parts if part is not None)
