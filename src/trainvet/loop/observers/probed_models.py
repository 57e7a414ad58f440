"""Probe each module that the script trains, once, on the inputs of its first call."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from trainvet.loop.events import Backward, Batch, Forward, Op
from trainvet.loop.frames import Site
from trainvet.loop.observer import Observer
from trainvet.loop.observers.losses.broadcasts import LossBroadcasts
from trainvet.loop.observers.losses.inputs import LossInputs
from trainvet.loop.probes.batch_axes import ONE_SAMPLE, BatchAxes, Loaded, batch_axes, drawn_batch
from trainvet.loop.probes.calls import (
    Call,
    ProbeError,
    is_in_transform,
    is_trained,
    named_tensors,
    running_forward,
)
from trainvet.loop.probes.causality import Leak, find_leak
from trainvet.loop.probes.mixing import Mixing, find_mixing
from trainvet.loop.probes.mixing_causes import RESHAPES, MixingCause, breaks_axis
from trainvet.loop.probes.objective import Loss, Objective, find_objectives
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import has_plain_values, tensor_marks, tensors_in
from trainvet.setups.frameworks.lightning import is_lightning
from trainvet.setups.wrappers import unwrap

_MAX_LOSSES = 8  # of one function, between two backward passes


@dataclass(eq=False)
class Probed:
    """What the probes found in one module. An error is the reason why one could not tell."""

    module: nn.Module
    step: int
    mixing: Mixing | None = None
    mixing_error: str = ""
    leak: Leak | None = None
    leak_error: str = ""


@dataclass(eq=False)
class _Pending:
    call: Call
    loaded: Loaded | None
    scramble: MixingCause | None  # the script's own reshape of an input
    output_shapes: list[torch.Size] | None = None  # not seen where `forward` is called directly
    objectives: list[Objective] = field(default_factory=list)


class ProbedModels(Observer):
    """Probes at the backward pass, since the loss tells what the model is meant to do."""

    codes = ("batch-mixing", "future-leak")

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.probed: dict[nn.Module, Probed] = {}
        self._pending: dict[nn.Module, _Pending] = {}
        self._seen: set[nn.Module] = set()  # those that are probed or pending, and their layers
        self._losses: list[Loss] = []
        self._refused_rows: int | None = None  # of the targets of a loss that has not returned
        self._last_batch: Any = None
        self._drawn: Loaded | None = None  # by a loop without a loader
        self._scrambles = tensor_marks()

    def on_batch(self, batch: Batch, value: Any) -> None:
        self._last_batch = None if self.recorder.backwards else value

    def before_forward(self, forward: Forward) -> None:
        if not (forward.module in self._seen or _runs_training_step(forward)):
            self._keep(running_forward() or forward)

    def after_forward(self, forward: Forward, output: Any) -> None:
        if (pending := self._pending.get(forward.module)) and pending.output_shapes is None:
            pending.output_shapes = [tensor.shape for _, tensor in named_tensors(output)]

    def before_op(self, op: Op) -> None:
        if op.is_loss and len(op.args) > 1 and isinstance(targets := op.args[1], Tensor):
            self._refused_rows = next(iter(targets.shape), None)
        # A script may call `forward` itself. Until its first operation, it has its arguments.
        outermost = self.recorder.forward
        is_hidden = outermost is None or _runs_training_step(outermost)
        if is_hidden and not self.recorder.backwards and (forward := running_forward()):
            self._keep(forward)

    def after_op(self, op: Op, result: Any) -> None:
        if op.is_loss:
            self._refused_rows = None
        is_outside = self.recorder.forward is None and has_plain_values(result)
        if self._pending and not is_in_transform():
            loss = Loss.of(op) or (Loss.by_hand(op, result) if is_outside else None)
            if loss and sum(kept.name == loss.name for kept in self._losses) < _MAX_LOSSES:
                self._losses.append(loss)
        if is_outside and not self.recorder.backwards:
            self._drawn = drawn_batch(op, result) or self._drawn
            self._follow_scramble(op, result)

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        self._probe()

    def on_end(self) -> None:
        """Probe now if there was no backward pass, as when mixed samples crash the loss."""
        self._probe()

    def about(self, probed: Probed, error: str) -> str:
        """Return the error, after the module's name if there are several."""
        name = self.recorder.parts.module_name(probed.module) if len(self.probed) > 1 else None
        return f"{name}: {error}" if name else error

    def is_told(self, site: Site, op: str) -> bool:
        """Whether a check of the loss blames this call too, such as a softmax over the samples."""
        others = (self.recorder.observer(LossInputs), self.recorder.observer(LossBroadcasts))
        return any(other and other.blames(site, op) for other in others)

    @property
    def _batch_size(self) -> int | None:
        return next((b.size for b in self.recorder.batches), self._drawn and self._drawn.size)

    def _loaded(self, call: Call) -> Loaded | None:
        batch = next(iter(self.recorder.batches), None)
        if batch is None or batch.size is None:
            # The draw may also be the split into training and validation data.
            sizes = {tensor.numel() for tensor in call.data_inputs()}
            return self._drawn if self._drawn and self._drawn.tensors[0].numel() in sizes else None
        tensors = [tensor for _, tensor in named_tensors(self._last_batch)]
        return Loaded(batch.size, tensors, batch.of.loader.collate_fn is default_collate)

    def _keep(self, forward: Forward) -> None:
        module = forward.module
        is_new = module not in self._seen and not is_in_transform()
        if is_new and forward.has_grad and is_trained(module):
            self._seen.update(module.modules())
            causes = map(self._scrambles.get, tensors_in((forward.args, forward.kwargs)))
            scramble = next(filter(None, causes), None)
            call = Call.of(forward)
            self._pending[module] = _Pending(call, self._loaded(call), scramble)

    def _follow_scramble(self, op: Op, result: Tensor) -> None:
        """Notice a batch that is made sequence-first by a reshape, before the model gets it."""
        if not (op.args and isinstance(old := op.args[0], Tensor)):
            return
        if old in self._scrambles and old.shape == result.shape:  # such as `to`
            self._scrambles[result] = self._scrambles[old]
        elif (
            op.name in RESHAPES
            and old.shape[:1] == result.shape[1:2] == (self._batch_size,)
            and breaks_axis(old.shape, result.shape, 0)
        ):
            shapes = (tuple(old.shape), tuple(result.shape))
            self._scrambles[result] = MixingCause("reshape", op.name, self.recorder.site(), shapes)

    def _probe(self) -> None:
        waiting = self._pending
        for loss in self._losses:
            # Of an encoder and a decoder that both read the sequence, the later one predicts it.
            for pending in reversed(waiting.values()):
                size = pending.loaded.size if pending.loaded else None
                if objectives := find_objectives(pending.call, loss, size):
                    pending.objectives = pending.objectives or objectives
                    break
        self._pending, self._losses, self._drawn = {}, [], None
        for module, pending in waiting.items():
            self.probed[module] = probed = Probed(module, self.recorder.step)
            try:
                probed.mixing = _mixing(pending, self._refused_rows)
            except ProbeError as error:
                probed.mixing_error = str(error)
            try:
                probed.leak = _leak(pending, probed.mixing)
            except ProbeError as error:
                probed.leak_error = str(error)


def _runs_training_step(forward: Forward) -> bool:
    """Whether it is a DDP wrapper whose forward is Lightning's whole `training_step`."""
    is_parallel = isinstance(forward.module, nn.parallel.DistributedDataParallel)
    return is_parallel and is_lightning(unwrap(forward.module), "LightningModule")


def _leak(pending: _Pending, mixing: Mixing | None) -> Leak | None:
    if pending.objectives and mixing and mixing.cause.is_accident:
        raise ProbeError("the samples are mixed, which moves their positions too")
    return find_leak(pending.call, pending.objectives)


def _mixing(pending: _Pending, refused_rows: int | None) -> Mixing | None:
    call, batch = pending.call, _batch_axes(pending, refused_rows)
    # A model that keeps the second axis apart takes it for the batch, which the reshape broke.
    if pending.scramble and 1 in batch.axes and not find_mixing(call, batch._replace(axes=[1])):
        return Mixing(pending.scramble)
    return find_mixing(call, batch)


def _batch_axes(pending: _Pending, refused_rows: int | None) -> BatchAxes:
    if len(pending.objectives) == 1:  # the targets tell which axis is time
        sequences, axis = pending.objectives[0].sequences, 1 - pending.objectives[0].time_axis
        if sequences.ndim == 1 or sequences.shape[axis] == 1:
            raise ProbeError(ONE_SAMPLE)
        return BatchAxes(sequences, [axis], is_known=True)
    loaded = pending.loaded or (Loaded(refused_rows) if refused_rows else None)
    batch = batch_axes(pending.call, loaded, pending.output_shapes)
    return batch._replace(has_one_row_each=batch.data.shape[batch.axes[0]] == refused_rows)
