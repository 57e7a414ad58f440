"""A recorder with all that `check` observes."""

from collections.abc import Callable
from typing import NoReturn

from trainvet.core.errors import TargetError
from trainvet.launch.job import Link
from trainvet.loop import frameworks
from trainvet.loop.crashes.context import CrashFacts
from trainvet.loop.cut import Cut, StopReason
from trainvet.loop.last_batch import LastBatch
from trainvet.loop.objects.saves import Saves
from trainvet.loop.observers.graphs.graph_cuts import GraphCuts
from trainvet.loop.observers.graphs.kept_graphs import KeptGraphs
from trainvet.loop.observers.graphs.missing_gradients import MissingGradients
from trainvet.loop.observers.index_ranges import IndexRanges
from trainvet.loop.observers.losses.broadcasts import LossBroadcasts
from trainvet.loop.observers.losses.ctc import CtcLosses
from trainvet.loop.observers.losses.inputs import LossInputs
from trainvet.loop.observers.losses.tokens import TokenLosses
from trainvet.loop.observers.probed_models import ProbedModels
from trainvet.loop.observers.ranks import RankTrace
from trainvet.loop.observers.schedules import Schedules
from trainvet.loop.observers.stray_layers import StrayLayers
from trainvet.loop.observers.updates.gradient_use import GradientUse
from trainvet.loop.observers.updates.movement import Movement
from trainvet.loop.observers.updates.non_finite import NonFinite
from trainvet.loop.observers.validation import Validation
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.source.stages import intervals

_OBSERVERS = (
    NonFinite, GradientUse, Movement,
    LossInputs, LossBroadcasts, GraphCuts, MissingGradients, KeptGraphs,
    IndexRanges, TokenLosses, StrayLayers, Schedules, ProbedModels, RankTrace,
    CtcLosses, CrashFacts,
)  # fmt: skip


class Rehearsal:
    def __init__(
        self,
        recorder: Recorder,
        link: Link,
        *,
        steps: int,
        full_epochs: bool,
        on_stop: Callable[[], NoReturn],
    ) -> None:
        self.recorder = recorder
        self.stop_reason: StopReason | None = None  # None if the script has ended by itself
        self.intervals: dict[str, int] = {}  # in steps, of the stages in the loop that was stopped
        self._link, self._on_stop = link, on_stop
        self.validation = Validation(recorder)
        self.saves = Saves(recorder, link)
        self.cut = Cut(
            recorder,
            steps=steps,
            full_epochs=full_epochs,
            is_satisfied=lambda: len(self.reached) == 3,
            on_change=link.mark_rehearsed,
            on_stop=self._stop,
        )
        recorder.shorten = LastBatch(self.cut).shorten
        # The cut comes first, so that no other observer hears of the step that it prevents.
        trainers = frameworks.observers(recorder, None if full_epochs else self.cut)
        for observer in (self.cut, *trainers, self.validation, self.saves):
            recorder.add(observer)
        for kind in _OBSERVERS:
            recorder.add(kind(recorder))

    @property
    def reached(self) -> list[str]:
        stages = {
            "update": self.recorder.updates,
            "validation": self.validation.evaluations,
            "save": self.saves.checkpoints,
        }
        return [name for name, found in stages.items() if found]

    def _stop(self, reason: StopReason) -> NoReturn:
        recorder = self.recorder
        if not recorder.has_trained:
            self._link.claim(recorder.rank, recorder.world_size)
            message = "the script runs epoch after epoch without training: no backward pass or step"
            hint = "Call `loss.backward()` and `optimizer.step()`."
            self._link.finish(TargetError(message, hint))
        self.stop_reason, self.intervals = reason, dict(intervals())
        self._on_stop()
