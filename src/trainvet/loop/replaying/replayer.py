"""Turns each forward and backward pass of the script's own loop into a trial.

Updates are undone rather than prevented, which also covers those by hand and a teacher's average.
"""

import linecache
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from trainvet.loop.events import Backward, Batch, Forward, Op, Update
from trainvet.loop.incidents.batches import rebuilt
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.incidents.micro_step import RandomStates
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.replaying.batches.fields import fields_of
from trainvet.loop.replaying.batches.loaders import Loaders
from trainvet.loop.replaying.batches.stored import StoredBatches
from trainvet.loop.replaying.batches.variables import Variables, has_made_again
from trainvet.loop.replaying.judge import Judge
from trainvet.loop.replaying.progress import Progress
from trainvet.loop.replaying.state import ScriptState
from trainvet.loop.replaying.trial_tracing import TrialTracing
from trainvet.loop.replaying.trials import Trial, Tried
from trainvet.setups.wrappers import unwrap
from trainvet.user_code.random_state import set_random_state


@dataclass
class _Attempt:
    """From a model's first call with gradients to the backward pass that follows."""

    batches: tuple[Batch, ...]
    is_trial: bool  # otherwise its batch was read ahead for an earlier one, or it is another pass
    roots: list[Tensor] = field(default_factory=list)
    awaits_update: bool = False
    tried: Tried | None = None  # how it has gone, if the script now turns to another batch


class Replayer(Observer):
    def __init__(
        self,
        recorder: Recorder,
        incident: Incident,
        loaders: Loaders,
        progress: Progress,
        state: ScriptState,
        give_up: Callable[[], NoReturn],
    ) -> None:
        self._recorder, self._incident, self._loaders = recorder, incident, loaders
        self._progress, self._state, self._give_up = progress, state, give_up
        self.tracing = TrialTracing(recorder)
        self._judge = Judge(incident, recorder.parts, self.tracing.tracer)
        self._variables = Variables(progress.search.data)
        self._attempt: _Attempt | None = None
        self._given: dict[Batch, Trial] = {}
        self._turn = 0  # the backward passes so far on the same batch, as in a GAN
        self._is_state_new = False  # so the step may have begun without it
        self._thread = threading.current_thread()
        recorder.shorten = self._give
        recorder.add(self)

    def end(self, error: BaseException | None) -> None:
        """The script has ended, perhaps because of the trial."""
        attempt, progress = self._attempt, self._progress
        if attempt and attempt.is_trial:
            cause = self.tracing.tracer.last_cause() if error else None
            if tried := attempt.tried or (cause and Tried(True, cause=cause)):
                progress.note(tried)
            elif error and progress.search.failure:
                progress.note(Tried(None))
        elif progress.trial and not progress.due:
            progress.note(Tried(None))
        self.tracing.stop()
        self._variables.put_back()

    def _give(self, batch: Batch, value: Any) -> Any:
        part = self._loaders.part_of(batch.of)
        if is_in_loop := threading.current_thread() is self._thread:  # or it prefetches
            self._stop_if_stuck()
            if part is not None:
                self._settle()
        trial = self._progress.due if is_in_loop or self._progress.trial else None
        if part is None or trial is None:
            return value
        with torch._C._DisableTorchDispatch():  # The tracer may be on, and this is not the script.
            value = rebuilt(self._batches(trial).value_for(trial, part), value)
        self._given[batch] = trial
        self.tracing.unmarked.append(fields_of(value))
        if is_in_loop:
            self._turn = self._turn if self._attempt else 0
            self._prepare()
        return value

    def before_forward(self, forward: Forward) -> None:
        if not forward.has_grad:
            return
        self._thread, attempt = threading.current_thread(), self._attempt
        self._load()
        is_same_batch = attempt and attempt.batches and attempt.batches == self._recorder.batches
        if is_same_batch or not self._may_begin(forward):
            return
        self._settle()
        if self._attempt and not self._loaders.are_used:  # such as the second of twin networks
            return
        if not self._loaders.are_used:
            self._variables.put_back()
            self._progress.search.data.look_around()
        if not (trial := self._progress.due):
            return
        attempt = self._begin(trial)
        self._state.restore()
        if not self._turn or trial.has_stored_modes:
            self._state.set_modes(trial)
        if not self._loaders.are_used:
            inputs = self._batches(trial).value_for(trial, 0)
            if not (trial.batch == "changed" and has_made_again(inputs, forward)):
                self.tracing.unmarked.append(self._variables.put_in(inputs, forward))
        self.tracing.start(trial, self._progress.fatal_cause)
        # The Trainer reads a whole accumulation ahead, and tracing all of it would be slow.
        self.tracing.tracer.is_idle = not attempt.is_trial
        if (state := self._random_states(trial).at_call) is not None:
            set_random_state(state)

    def before_op(self, op: Op) -> None:
        if self._attempt and not self._attempt.awaits_update:
            self._attempt.tried = self._judge.test(op) or self._attempt.tried

    def after_op(self, op: Op, result: Any) -> None:
        if self._attempt and self._variables.draw_alike(op, result):
            self.tracing.tracer.mark_inputs({"targets": result})

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        self._stop_if_stuck()
        torch.set_anomaly_enabled(False)  # which would end the script in the middle of the pass
        if self._attempt and self._attempt.awaits_update:
            self._settle()
        if not (trial := self._progress.due):
            return
        if self._attempt is None and self._loaders.are_used:  # The script calls no module.
            self._begin(trial)
        if attempt := self._attempt:
            attempt.is_trial &= self._is_the_bad_pass(trial, backward)
            attempt.roots, attempt.tried = roots, None
            for parameter in self._recorder.parts.parameters:
                parameter.grad = None

    def after_backward(self, backward: Backward) -> None:
        self._turn += self._loaders.are_used
        self._judge_gradients(backward)

    def _judge_gradients(self, backward: Backward | None) -> None:
        attempt, trial = self._attempt, self._progress.trial
        if attempt is None or trial is None:
            return
        roots, attempt.roots = attempt.roots, []
        if self.tracing.has_intervened:
            attempt.tried = Tried(True)
        elif attempt.is_trial:
            attempt.tried = self._judge.gradients(backward, roots, self._batches(trial))
            if self._incident.kind == "update" and not attempt.tried.fails:
                attempt.awaits_update, attempt.tried = True, attempt.tried._replace(fails=None)
                return
        # The script may test them, and an optimizer should not get a NaN.
        for parameter in self._recorder.parts.parameters:
            if parameter.grad is not None:
                parameter.grad.detach().zero_()
        if not 0 < self._turn < len(self._batches(trial).bad.random_states):
            self.tracing.forget_intervention()
        self._settle()
        self._attempt, self._is_state_new = None, False
        self._prepare()

    def before_update(self, update: Update) -> None:
        self._load()
        if update.parameters and not self._recorder.backwards:  # The script assigns the gradients.
            self._stop_if_stuck()
            self._judge_gradients(None)
        # A rate that the run has never changed is left to the script, where it may be corrected.
        curve = self._incident.curve
        is_constant = len({point.lr for point in curve}) < 2 and len(curve) >= self._incident.step
        if self._attempt and self._attempt.awaits_update and not is_constant:
            self._state.set_rates(update.optimizer)

    def after_update(self, update: Update) -> None:
        if (attempt := self._attempt) and attempt.awaits_update and attempt.tried:
            attempt.tried = self._judge.update(attempt.tried)
            if attempt.tried.fails:  # or else a second optimizer may follow
                self._settle()
        self._prepare()

    def _may_begin(self, forward: Forward) -> bool:
        call = self._progress.search.any_rank.bad.call
        if call is None:
            return any(self._loaders.part_of(b.of) is not None for b in self._recorder.batches)
        is_alike = type(unwrap(forward.module)).__name__ == call.module_class
        return is_alike and not self._state.is_evaluating(forward.module)

    def _begin(self, trial: Trial) -> _Attempt:
        batches, backwards = self._recorder.batches, self._recorder.backwards
        if not backwards or backwards[-1].batches != batches:
            self._turn = 0
        given = {self._given.get(b) for b in batches if self._loaders.part_of(b.of) is not None}
        has_its_batch = given == {trial} or not self._loaders.are_used
        self._attempt = _Attempt(batches, has_its_batch and self._state.loaded is not None)
        return self._attempt

    def _is_the_bad_pass(self, trial: Trial, backward: Backward) -> bool:
        if self._turn + 1 != len(self._batches(trial).bad.random_states):
            return False
        # A GAN may give each batch to only one of its passes. An edit may have moved the line.
        origin, site = self._incident.origin, backward.site
        is_beside = self._recorder.shown_path(site.file) == origin.file and site.line != origin.line
        return not (is_beside and ".backward(" in linecache.getline(site.file, origin.line))

    def _settle(self) -> None:
        """Close an attempt that has an outcome. A script that has seen a NaN may skip the rest."""
        if (attempt := self._attempt) is None or (tried := attempt.tried) is None:
            return
        self._attempt = None
        is_certain = tried.fails or (tried.fails is False and not self._is_state_new)
        if attempt.is_trial and is_certain:
            self.tracing.stop()
            self._variables.put_back()
            self._progress.note(tried._replace(had_other_modes=self._state.has_other_modes))
        self._is_state_new = False

    def _prepare(self) -> None:
        """Between two attempts, make the script's state that of the incident."""
        if (trial := self._progress.due) is None:
            return
        if self._attempt is None:
            self._state.restore()
            if (state := self._random_states(trial).before_call) is not None:
                set_random_state(state)
        self.tracing.start(trial, self._progress.fatal_cause)

    def _load(self) -> None:
        if not self._incident.lacks_weights and self._state.load_if_new():
            self._judge.note_buffers()
            self._is_state_new = True

    def _stop_if_stuck(self) -> None:
        if self._progress.is_stuck() or self._state.has_mismatched(self._recorder.step):
            self._give_up()

    def _batches(self, trial: Trial) -> StoredBatches:
        return self._progress.search.ranks[trial.rank]

    def _random_states(self, trial: Trial) -> RandomStates:
        batches = self._batches(trial)
        step = batches.good if trial.has_own_random_state and batches.good else batches.bad
        return step.random_states[self._turn if self._turn < len(step.random_states) else 0]
