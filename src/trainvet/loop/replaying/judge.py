"""Whether a trial has gone wrong as the incident's step did."""

import math
from collections.abc import Iterator

from torch import Tensor
from torch.nn.parameter import is_lazy

from trainvet.loop.events import Backward, Op
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.recording.parts import Parts
from trainvet.loop.replaying.batches.stored import StoredBatches
from trainvet.loop.replaying.trials import Tried
from trainvet.loop.tensors import has_plain_values, is_finite, norms
from trainvet.loop.tracing.tracer import Tracer

_TESTS = ("isnan", "isinf", "isfinite", "item", "__float__", "ne", "__ne__")


class Judge:
    """Decides whether a trial fails. It gives a cause only while the tracer is on."""

    def __init__(self, incident: Incident, parts: Parts, tracer: Tracer) -> None:
        self._incident, self._parts, self._tracer = incident, parts, tracer
        self._masks: set[str] = set()  # buffers that are not finite from the start

    def note_buffers(self) -> None:
        self._masks = {name for name, _ in self._bad_buffers()}

    def gradients(
        self, backward: Backward | None, roots: list[Tensor], batches: StoredBatches
    ) -> Tried:
        """Judge the loss and gradients. `backward` is None if the script assigns those itself."""
        loss, scale = (backward.loss, backward.scale) if backward else (None, 1.0)
        cause_of = self._tracer.cause_of
        gradients = [p.grad for p in self._parts.parameters if p.grad is not None]
        norm = math.hypot(*norms(gradients)) / (scale or math.nan)
        buffers = [buffer for name, buffer in self._bad_buffers() if name not in self._masks]
        tried = Tried(True, loss, norm)
        if not math.isfinite(loss or 0):
            return tried._replace(cause=cause_of(roots))
        cause = None if math.isfinite(norm) else cause_of(gradients)
        if not math.isfinite(norm) and not (cause and cause.is_routine):
            return tried._replace(cause=cause)
        if buffers:
            return tried._replace(cause=cause_of(buffers))
        return tried._replace(fails=self._leaps(tried, batches))

    def test(self, op: Op) -> Tried | None:
        """Return the failure if the script looks at a bad value here, and so may skip the step."""
        if op.name not in _TESTS or not (op.args and has_plain_values(op.args[0])):
            return None
        values = op.args[0].detach()
        loss = float(values) if values.numel() == 1 and values.is_floating_point() else None
        if math.isfinite(loss or 0) and not (op.name.startswith("is") and values.isnan().any()):
            return None
        return Tried(True, loss, cause=self._tracer.cause_of([values]))

    def update(self, tried: Tried) -> Tried:
        weights = [p for p in self._parts.parameters if not is_finite(p)]
        return tried._replace(fails=bool(weights), cause=self._tracer.cause_of(weights))

    def _bad_buffers(self) -> Iterator[tuple[str, Tensor]]:
        for model in self._parts.models:
            buffers = model.named_buffers(str(id(model)))
            yield from ((name, b) for name, b in buffers if not (is_lazy(b) or is_finite(b)))

    def _leaps(self, tried: Tried, batches: StoredBatches) -> bool:
        """Whether it is halfway from the usual value to the spike's, on a log scale if it can."""
        if not (spike := self._incident.spike):
            return False
        steps = tried, batches.bad, batches.good
        now, then, good = (getattr(step, spike.name, None) for step in steps)
        if now is None or then is None:
            return False
        # The level is that of whole updates, which may have several micro-steps.
        usual = min(spike.level, math.inf if good is None else good)
        return bool(now > (math.sqrt(usual * then) if 0 < usual < then else (usual + then) / 2))
