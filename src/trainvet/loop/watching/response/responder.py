"""What is done about a fault: write its incident, and stop, skip the update or go on."""

import math
import re
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from torch import Tensor

from trainvet.core.curves import Point
from trainvet.core.notices import say
from trainvet.core.signals import holding_termination
from trainvet.findings import Skipped
from trainvet.loop.frames import stack
from trainvet.loop.incidents.incident import MINOR_KINDS, Action, Kind
from trainvet.loop.tensors import local_values, stamp_of
from trainvet.loop.watching.curve import Curve
from trainvet.loop.watching.faults import Fault
from trainvet.loop.watching.models import Models
from trainvet.loop.watching.response.agreement import Verdict, agree
from trainvet.loop.watching.response.incident_writer import IncidentWriter
from trainvet.loop.watching.response.ranks import Ranks
from trainvet.loop.watching.summary import WatchOptions, WatchSummary

_MAX_INCIDENTS = 5  # of each kind, since writing one takes as long as saving a checkpoint
# The functions of Lightning, fastai and torch-lr-finder, and what scripts call their own.
_LR_FINDER = re.compile(r"_?(lr_find(er)?|find_lr|(lr_)?range_test)")


class Responder:
    def __init__(
        self,
        options: WatchOptions,
        warn: Callable[[str], None],
        on_change: Callable[[], None],
        stop: Callable[[], NoReturn],
    ) -> None:
        self._options, self._on_change, self._stop = options, on_change, stop
        self.summary, self.models, self.ranks = WatchSummary(), Models(), Ranks()
        self.curve = Curve(options.out, self.summary, warn)
        self.is_dropping = False  # The update that is due will not be applied.
        self._scaler: Callable[[], Any] = lambda: None
        self._writer = IncidentWriter(options, self.models, self.ranks, warn)
        self._written = Counter[Kind]()
        self._bad_in_a_row = 0
        self._hidden: list[tuple[Tensor, Tensor]] = []  # parameters, each with its gradient
        self._voided: list[tuple[Tensor, object]] = []  # parameters, each with its gradient's stamp

    @property
    def acts_with_ranks(self) -> bool:
        return self.ranks.world_size > 1 and self._options.on_nan != "continue"

    def join(self) -> None:
        self.ranks.join()
        self.summary.rank, self.summary.world_size = self.ranks.rank, self.ranks.world_size

    def note_scaler(self, scaler: Any) -> None:
        self._scaler = weakref.ref(scaler)

    def note_backward(self) -> None:
        self.summary.backwards += 1
        if self.summary.backwards == 1:
            self._on_change()

    def note_update(self, point: Point, is_good: bool) -> None:
        self._bad_in_a_row = 0 if is_good else self._bad_in_a_row
        self._voided = []
        self.curve.add(point)
        self.summary.updates += 1
        if self.summary.updates == 1:  # The log exists from now on.
            self._on_change()

    def respond(self, fault: Fault, *, together: bool = False, done: Action | None = None) -> None:
        """Write the fault's incident and act on it. This does not return if the script is stopped.

        Args:
            together: The other ranks have seen a fault too, at this place in the script.
            done: What the script has done about it already.
        """
        fault.is_handled = True
        if _is_in_lr_finder():
            return
        # Ranks that have not met do not wait for each other, and once one exits, its launcher
        # ends the rest.
        may_be_ended = self.ranks.world_size > 1 and fault.kind not in MINOR_KINDS
        with ExitStack() as holding:
            if may_be_ended:
                holding.enter_context(holding_termination())
            verdict = agree(self.ranks, fault, together, self._bad_in_a_row, self._written)
            if verdict.topic:
                holding.close()
            self._act(fault, verdict, together, done)
        self.stop_if_due()

    def _act(self, fault: Fault, verdict: Verdict, together: bool, done: Action | None) -> None:
        if (kind := verdict.seen.kind) is None:
            return
        self._bad_in_a_row, self._written = verdict.seen.bad_in_a_row, Counter(verdict.seen.written)
        is_severe = kind not in MINOR_KINDS
        self.summary.bad_steps += is_severe
        self._bad_in_a_row += is_severe
        action = self._action(fault, kind, done, self._can_skip(verdict, together))
        self.summary.has_stopped = action == "stopped"
        is_repeated = is_severe and self._bad_in_a_row > 1
        is_repeated |= self._written[kind] >= _MAX_INCIDENTS
        is_repeated |= self._options.is_rehearsal and (kind == "spike" or bool(self._written))
        if action == "stopped" or not is_repeated:
            self._write(fault, kind, verdict, action)
        if not is_severe or self._options.on_nan == "continue":
            self.models.stop_checking(fault.buffers)
        elif kind != "update":
            self.is_dropping = done is None
            self.models.restore_buffers()  # also for a script that saves as it is stopped

    def _can_skip(self, verdict: Verdict, together: bool) -> bool:
        """Whether the weights stay equal. DDP gives bad gradients to each rank that has data."""
        is_replicated = self.models.is_wrapped and not self.models.is_sharded
        return verdict.topic is not None or (together and is_replicated)

    def _action(self, fault: Fault, kind: Kind, done: Action | None, can_skip: bool) -> Action:
        if done == "ended":
            return done
        if kind == "overflow":
            return "continued" if fault.is_repaired else "skipped"
        if kind == "spike" or self._options.on_nan == "continue":
            return done or "continued"
        may_skip = self._options.on_nan == "skip" and self._bad_in_a_row <= self._options.max_skips
        if kind == "update" or not may_skip:
            return "stopped"
        if not can_skip and done is None:
            say(f"step {fault.step:,} cannot be skipped, since not all ranks have come to it")
            return "stopped"
        return "skipped"

    def _write(self, fault: Fault, kind: Kind, verdict: Verdict, action: Action) -> None:
        self._written[kind] += 1
        if fault.spike:
            fault.spike.has_incident = True
        curve = (point for point in self.curve.recent if point.step < fault.step)
        if incident := self._writer.write(fault, verdict, action, curve, self._scaler()):
            self.summary.incidents.append(incident)
        if kind == "gradient" and verdict.topic is None:  # as when only one shard of it is NaN
            reason = f"not all ranks saw the fault, so only rank {self.ranks.rank}'s is kept"
            self.summary.outcomes.append(Skipped(f"the batches of step {fault.step:,}", reason))
        if fault.earliest_step is not None:
            steps = f"steps {fault.earliest_step:,} to {fault.step - 1:,}"
            reason = f"they were not read, so the fault may be older than step {fault.step:,}"
            self.summary.outcomes.append(Skipped(f"the weights after {steps}", reason))
        if action in ("stopped", "ended"):  # so that the log shows why it ends
            bad = fault.bad
            loss, norm = (math.nan, None) if kind == "update" else (bad.loss, bad.gradient_norm)
            self.curve.add(Point(self.summary.updates, loss, norm, None, is_skipped=True))
        self._on_change()
        self._writer.wait_for_all(verdict)  # A launcher ends all ranks once one has stopped.

    def stop_if_due(self) -> None:
        if self.summary.has_stopped:
            self._stop()

    def void_if_dropping(self, parameters: list[Tensor], has_scaler: bool) -> None:
        """Make the gradients harmless to clipping or an update by hand. A scaler skips on NaN."""
        if self.is_dropping:
            self.models.restore_buffers()
            for gradient in (p.grad for p in parameters if p.grad is not None):
                local_values(gradient).fill_(math.nan if has_scaler else 0)
            self._voided = [(p, stamp_of(p.grad)) for p in parameters if p.grad is not None]

    def are_gradients_reset(self) -> bool:
        """Whether the script has changed all that were voided, which an accumulation does not."""
        voided, self._voided = self._voided, []
        return bool(voided) and all(stamp_of(p.grad) != stamp for p, stamp in voided)

    def drop_update(self, parameters: list[Tensor], has_scaler: bool) -> None:
        """Hide the gradients, so that the step also applies no momentum and no decay."""
        self.void_if_dropping(parameters, has_scaler)
        if not has_scaler:
            self._hidden = [(p, p.grad) for p in parameters if p.grad is not None]
            for parameter, _ in self._hidden:
                parameter.grad = None

    def show_gradients(self) -> None:
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []


def _is_in_lr_finder() -> bool:
    """Whether a search for the learning rate is running, which diverges on purpose."""
    return any(_LR_FINDER.fullmatch(frame.f_code.co_name) for frame in stack())
