"""A backward pass, and the choice of what to read once it has ended."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from trainvet.loop.frames import Site
from trainvet.loop.incidents.micro_step import MicroStep
from trainvet.loop.watching.faults import kind_of
from trainvet.loop.watching.models import Models
from trainvet.loop.watching.readings import Reading, read, read_tiny
from trainvet.loop.watching.updates import LastUpdate


class BackwardPass(NamedTuple):
    step: MicroStep
    site: Site
    losses: list[Tensor]
    nodes: list[Any]  # their `grad_fn`
    scale: Tensor | None
    parameters: list[Tensor]

    def read(
        self, parameters: list[Tensor], models: Models, last: LastUpdate, step: int
    ) -> Reading:
        """Read its loss, these gradients and the buffers, and at times the weights."""
        losses, scale = self.losses, self.scale
        is_due = last.is_worth_checking(step, models.has_float16)
        if has_weights := is_due or not models.is_settled:
            models.survey(parameters)
        buffers, optimizers = models.finite_buffers, models.optimizers
        is_plain = scale is None and not has_weights and len(losses) == len(optimizers) == 1
        if is_plain and models.is_tiny:
            reading = read_tiny(losses[0], parameters, buffers, optimizers[0])
            if reading is not None:
                return reading
        reading = read(
            losses=losses,
            scale=scale,
            gradients_of=parameters,
            weights=models.weights_among(parameters) if has_weights else (),
            buffers=buffers,
            optimizers=optimizers,
        )
        if reading.spoilt_buffers:
            reading.spoilt_buffers = models.without_meant_buffers(reading.spoilt_buffers)
        if reading.spoilt_weights and not kind_of(reading):
            reading.spoilt_weights = models.without_meant_weights(reading.spoilt_weights)
        if kind_of(reading) and not (has_weights or last.is_checked):
            return replace(reading, spoilt_weights=read_weights(models, parameters).spoilt_weights)
        return reading


def read_weights(models: Models, parameters: list[Tensor]) -> Reading:
    return read(weights=models.weights_among(parameters))
