"""The update that is due, gathered from its micro-steps, and the weights that the last one left."""

from dataclasses import dataclass
from typing import Any

from trainvet.core.curves import Point
from trainvet.loop.frames import Site
from trainvet.loop.incidents.incident import Kind
from trainvet.loop.incidents.micro_step import MicroStep
from trainvet.loop.tensors import local_values
from trainvet.loop.watching.faults import Fault
from trainvet.loop.watching.readings import Reading, is_bad
from trainvet.setups.groups import parameters_of

# Finite gradients hardly ever spoil float32 weights, and the next loss shows it if they do.
_WEIGHT_INTERVAL = 25


@dataclass(eq=False)
class DueUpdate:
    """The readings since the last update. All optimizers that step on them share it."""

    reading: Reading  # of its last backward pass
    site: Site  # of that pass
    worst: MicroStep  # the one that has added most to the gradient
    growth: float = -1.0  # what that has added
    micro_steps: int = 0
    batch_size: int = 0
    loss: float | None = None
    fault: Fault | None = None
    was_clipped: bool = False
    is_done: bool = False

    @classmethod
    def without_backward(cls) -> "DueUpdate":
        return cls(Reading(), Site(), MicroStep(), is_done=True)

    @property
    def is_bad(self) -> bool:
        return is_bad(self.reading.gradient_norm)

    def add(self, step: MicroStep, reading: Reading, site: Site) -> None:
        earlier = self.reading.gradient_norm if self.micro_steps else None
        if (growth := abs((step.gradient_norm or 0) - (earlier or 0))) > self.growth:
            self.worst, self.growth = step, growth
        self.reading, self.site = reading, site
        self.micro_steps += 1
        self.batch_size += len(step.samples or ())
        self.loss = self.loss if step.loss is None else (self.loss or 0) + step.loss

    def fault_of(self, kind: Kind, step: int, bad: MicroStep, good: MicroStep | None) -> Fault:
        return Fault(kind, step, self.site, bad, good, self.micro_steps, self.reading.scale)

    def point(self, step: int, optimizer: Any = None, number: int = 0) -> Point:
        reading, parameters = self.reading, optimizer and parameters_of(optimizer)
        rates = [lr for lr in reading.rates_of(optimizer) if lr is not None] if optimizer else ()
        return Point(
            step,
            self.loss,
            reading.gradient_norm_of(parameters),
            max(rates) if rates else None,
            reading.weight_norm_of(parameters),
            number,
            batch_size=self.batch_size or None,
        )


class LastUpdate:
    """The last update, whose weights are read with the next backward pass, to save a wait."""

    def __init__(self) -> None:
        self.is_checked = True
        self.has_spoilt_weights = False
        self._first_unchecked = 0  # the first step since the weights were last read
        self._update: tuple[int, Site, MicroStep] | None = None

    def note(self, update: tuple[int, Site, MicroStep] | None) -> None:
        """Note an update, or None if bad weights would only follow from a reported fault."""
        if update and (self.is_checked or self._update is None):
            self._first_unchecked = update[0]
        self._update, self.is_checked = update, False

    def is_worth_checking(self, step: int, has_float16: bool) -> bool:
        return not self.is_checked and (has_float16 or step % _WEIGHT_INTERVAL == 0)

    def fault_in(self, reading: Reading) -> Fault | None:
        self.is_checked |= bool(reading.weights)
        if self._update is None or not reading.spoilt_weights:
            return None
        update, self._update, self.has_spoilt_weights = self._update, None, True
        fault = Fault("update", *update, good=None, parameters=reading.spoilt_weights)
        if self._first_unchecked < fault.step and not _would_have_shown(reading):
            fault.earliest_step = self._first_unchecked
        return fault


def _would_have_shown(reading: Reading) -> bool:
    """Whether an earlier loss would have shown these weights, unlike an embedding's rare rows."""
    if reading.loss is not None and not is_bad(reading.loss):
        return False
    for weight in map(local_values, reading.spoilt_weights):
        rows = weight.flatten(1) if weight.ndim > 1 else weight.reshape(1, -1)
        if not rows.isfinite().all(1).any():
            return True
    return False
