"""Test whether a model that predicts the next step can see it.

The later steps of one sequence are changed. The predictions made before them should stay the same.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from trainvet.loop.frames import Site
from trainvet.loop.probes.calls import Call, ProbeError
from trainvet.loop.probes.leak_causes import Kind, find_cause
from trainvet.loop.probes.objective import Objective, as_rows
from trainvet.loop.probes.reruns import Value, compare, require_repeatable
from trainvet.loop.probes.samples import changed_rows

_FEW = 2  # rows, for speed. With one, a model may take its input for an unbatched sequence.


@dataclass(frozen=True)
class Leak:
    """The prediction at `position` depends on the steps from `later` on."""

    kind: Kind
    position: int
    later: int
    op: str
    site: Site


def find_leak(call: Call, objectives: list[Objective]) -> Leak | None:
    """Return how the model sees its targets, or None if it does not or is meant to.

    Raises:
        ProbeError: It cannot be told.
    """
    leaks = (_find_leak(call, objective) for objective in objectives)
    if all(objective.is_shifted for objective in objectives):
        return next(filter(None, leaks), None)
    # Unshifted targets fit either axis as time, and along that of the batch any model copies.
    return min(leaks, key=lambda leak: leak is not None and leak.kind == "unshifted")


def _find_leak(call: Call, objective: Objective) -> Leak | None:
    rows = _FEW
    try:
        leak = _Probe(call, objective, rows).run()
        # A fixed batch size in a `view` scrambles a cut batch.
        is_sure = leak is None or leak.kind != "reshape"
    except ProbeError:
        is_sure = False
    if not is_sure:
        leak = _Probe(call, objective, rows := len(objective.is_scored)).run()
    # In 16 bits, a term that should cancel, as in an FFT, leaves rounding that looks like a leak.
    if leak and (wide := call.in_float32()):
        with suppress(ProbeError):  # some kernels take 16 bits only
            return _Probe(wide, objective, rows).run()
    return leak


class _Probe:
    """Changes the most varied row of the sequences, in a batch that is cut to so many rows."""

    def __init__(self, call: Call, objective: Objective, rows: int) -> None:
        self.objective = objective
        steps = as_rows(objective.sequences, objective.time_axis)
        size, self.length = steps.shape[:2]
        # Repeated steps may be padding, which attends to everything if its whole row is masked.
        is_telling = objective.is_scored & (steps[:, 1:] != steps[:, :-1]).any(2)
        row = int(is_telling.sum(1).argmax())
        positions = is_telling[row].nonzero()[:, 0].cpu()
        positions = positions[1:] if len(positions) > 2 else positions
        # The end of a sequence is the least likely to be a prefix, which may be read both ways.
        last = int(positions[len(positions) // 2 if objective.loss.is_reduced else -1])
        self.earlier, self.later = positions[positions <= last], last + 1
        is_later = torch.arange(1, self.length, device=steps.device) >= self.later
        self.is_changed = objective.is_scored[row] & is_later
        self.rows = min(rows, size)
        start = min(row, size - self.rows)
        self.row = row - start
        if self.rows < size:
            call = call.with_rows(slice(start, start + self.rows), size, 1 - objective.time_axis)
        self.call = call

    def run(self) -> Leak | None:
        prediction = self._prediction(self.is_changed)
        if not self.objective.is_shifted:
            reads_all = self._sees_ahead(prediction)
            return self._copies("autoencoder") if reads_all else self._unshifted()
        if not prediction.is_changed:
            raise ProbeError("the model's output is the same for other tokens, or is NaN")
        if not self._sees_ahead(prediction):
            return None
        require_repeatable(self.call)
        return self._trace()

    def _prediction(self, is_changed: Tensor, *, trace: bool = False) -> Value:
        """Compare the predictions with those for other steps. `is_changed` starts at step 1."""
        sequences, time_axis = self.objective.sequences, self.objective.time_axis
        changed = self.call.passed_for(sequences).clone()
        steps = as_rows(changed, time_axis)[self.row]
        one, other = steps[self.later - 1].clone(), steps[self.later].clone()  # valid, and unequal
        replaced = torch.where((steps[1:] == one).all(1, keepdim=True), other, one)
        steps[1:][is_changed] = replaced[is_changed]
        calls = [self.call.passing({sequences: changed})]
        per_step = self.rows * steps.shape[1] * self.objective.loss.width
        sizes = (per_step * self.length, per_step * (self.length - 1))
        outputs = compare(self.call, calls, freeze_norms=False, trace=trace)
        if not (predictions := [output for output in outputs if output.shape.numel() in sizes]):
            raise ProbeError("no module both reads the sequence and returns its predictions")
        # Of several heads, one may predict backwards.
        return min(predictions, key=lambda value: (not value.is_changed, self._sees_ahead(value)))

    def _timelines(self, value: Value) -> list[Tensor]:
        """For each axis that may be time, or time and rows, return which positions changed."""
        found = []
        for axis, size in enumerate(() if value.is_ragged else value.shape):
            is_changed = changed_rows(value.changes[0], axis)
            if size in (self.rows * self.length, self.rows * (self.length - 1)):
                found += [
                    is_changed.view(self.rows, -1).any(0),
                    is_changed.view(-1, self.rows).any(1),
                ]
            elif size >= self.length - 1:
                found.append(is_changed)
        return found

    def _sees_ahead(self, value: Value) -> bool:
        if value.is_ragged or not value.is_changed:
            return value.is_ragged
        return all(timeline[self.earlier].any() for timeline in self._timelines(value))

    def _unshifted(self) -> Leak | None:
        """A model that shifts its input itself ignores the step that it is asked for."""
        is_changed = torch.zeros_like(self.is_changed)
        is_changed[self.later - 1] = True
        timelines = self._timelines(self._prediction(is_changed))
        is_copied = any(
            t[self.later : self.later + 1].any() and not t[self.earlier].any() for t in timelines
        )
        return self._copies("unshifted") if is_copied else None

    def _copies(self, kind: Kind) -> Leak:
        loss = self.objective.loss
        return Leak(kind, self.later, self.later, loss.name, loss.site)

    def _trace(self) -> Leak | None:
        prediction = self._prediction(self.is_changed, trace=True)
        if not (cause := find_cause(prediction.ancestry(self._sees_ahead), self.call.module)):
            return None
        kind, operation = cause
        timelines = (t[self.earlier] for t in self._timelines(prediction))
        position = max((int(self.earlier[changed][0]) for changed in timelines), default=0)
        return Leak(kind, position, self.later, operation.name, operation.site)
