"""What the hooks tell, turned into the record's entries and its observers' events."""

import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from trainvet.loaders.wrappers import length
from trainvet.loop.events import Backward, Batch, Forward, Op, Pass, Timing, Update
from trainvet.loop.frames import Site, stack
from trainvet.loop.graph import leaves_behind
from trainvet.loop.hooks.stepping import has_skipped
from trainvet.loop.recording.current_batch import samples_of
from trainvet.loop.recording.loaders import maker_of_loader
from trainvet.loop.recording.record import Record
from trainvet.loop.tensors import local_values, tensors_in
from trainvet.setups.groups import parameters_of


class Loading:
    def __init__(self, record: Record) -> None:
        self._record = record

    def loader_built(self, loader: Any) -> None:
        self._record.built.append((loader, maker_of_loader()))

    def start_pass(self, loader: Any) -> Pass:
        record = self._record
        if not any(pass_.loader is loader for pass_ in record.passes):
            # It may be a copy, or unpickled. fastai only runs torch's iterator over its own class.
            if isinstance(loader, DataLoader) and all(b is not loader for b, _ in record.built):
                record.built.append((loader, ""))
            record.name_loaders()
            record.join()
        record.is_evaluating = False
        is_for_test = any(frame.f_code.co_name == "test" for frame in stack())
        pass_ = Pass(loader, record.site(), record.step, length(loader), is_for_test)
        record.passes.append(pass_)
        record.notify("on_pass_start", pass_)
        return pass_

    def give_batch(self, pass_: Pass, value: Any, index: Any, seconds: float) -> Any:
        record, samples, loader = self._record, samples_of(index), pass_.loader
        is_batched = isinstance(index, list) or getattr(loader, "batch_sampler", None) is not None
        size = (len(samples) if samples else loader.batch_size) if is_batched else None
        batch = Batch(pass_, pass_.batches, samples, size)
        value = record.shorten(batch, value)
        pass_.timings.append(Timing(seconds, time.perf_counter() - record.hooks.own_seconds))
        record.current_batch.add(batch, value)
        record.notify("on_batch", batch, value)
        return value

    def loading_raised(self, pass_: Pass, error: BaseException, index: Any) -> None:
        self._record.loading_error = error, pass_, samples_of(index)

    def end_pass(self, pass_: Pass, is_exhausted: bool) -> None:
        """Close the pass. Observers hear only of an exhausted one: the collector calls this too."""
        was_open, pass_.is_open = pass_.is_open, False
        if was_open and is_exhausted:
            pass_.is_exhausted = True
            self._record.is_evaluating = False
            self._record.current_batch.pass_ended()
            self._record.notify("on_pass_end", pass_)


class Calls:
    def __init__(self, record: Record, steps: "Steps") -> None:
        self._record, self._steps = record, steps
        self._forward_depth = 0

    def enter_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        record = self._record
        if record.forward is None and next(module.parameters(), None) is not None:
            record.forward = forward = Forward(module, args, kwargs, torch.is_grad_enabled())
            self._forward_depth = len(record.modules)
            record.is_evaluating = not (module.training or forward.has_grad)
            record.parts.add_call(module)
            record.current_batch.feed(forward)
            record.notify("before_forward", forward)
        record.modules.append(module)

    def leave_module(self, module: nn.Module, output: Any, error: BaseException | None) -> None:
        record = self._record
        if error is None:
            record.notify("after_module", module, output)
        elif id(error) not in record.raised_in:
            record.raised_in = {id(error): module}
        del record.modules[-1:]
        if record.forward and len(record.modules) <= self._forward_depth:
            forward, record.forward = record.forward, None
            if error is None:
                record.notify("after_forward", forward, output)

    def before_op(self, op: Op) -> None:
        if op.function is torch.autograd.grad:
            self._steps.before_grad(list(tensors_in(op.argument(1, "inputs"))))
        self._record.notify("before_op", op)

    def after_op(self, op: Op, result: Any) -> None:
        if self._record.forward is None:
            self._record.current_batch.follow(op, result)
        self._record.notify("after_op", op, result)

    def compiling(self) -> None:
        self._record.was_compiled = True


class Steps:
    def __init__(self, record: Record) -> None:
        self._record, self._gradients = record, record.gradients
        self._scale = 1.0  # of the coming backward pass
        self._leaves: list[Tensor] = []  # of the running backward pass
        self._gradient_site = Site()  # where the last gradients were computed
        self._scaled_step: tuple[Any, Any] | None = None  # its scaler and optimizer

    def scaled(self, scaler: Any) -> None:
        self._scale = scaler.get_scale()

    def unscaled(self, optimizer: Any) -> None:
        self._gradients.unscale(parameters_of(optimizer))

    def before_backward(self, roots: list[Tensor]) -> None:
        record = self._record
        record.join()
        record.has_missed_ops |= not record.hooks.thread.sees_ops
        self.notice_manual_update()
        self._gradients.refresh()
        scale, self._scale = self._scale, 1.0
        values = [local_values(root) for root in roots]
        is_scalar = all(value.numel() == 1 and not value.is_complex() for value in values)
        loss = sum(map(float, values)) / scale if values and is_scalar and scale else None
        # The losses of a whole pass may have been summed up, so that it is over by now.
        batches = record.batches or record.current_batch.fed_with_grad
        backward = Backward(record.step, record.site(), batches, loss, scale)
        record.notify("before_backward", backward, roots)
        self._leaves, self._gradient_site = leaves_behind(roots), backward.site
        record.backwards.append(backward)
        record.pending.append(backward)
        for batch in batches:
            batch.of.is_training = True

    def after_backward(self) -> None:
        backward, parameters = self._record.backwards[-1], self._record.parts.parameters
        known = set(map(id, parameters))
        leaves = [p for p in self._leaves if id(p) in known or isinstance(p, nn.Parameter)]
        backward.reaches_inputs = 0 < len(leaves) < len(self._leaves)
        self._gradients.add(backward, leaves or self._leaves, parameters)
        self._leaves = []
        self._record.notify("after_backward", backward)

    def before_grad(self, inputs: list[Tensor]) -> None:
        """Watch the weights of a script that trains by `autograd.grad`, and updates by hand."""
        parts = self._record.parts
        if self._record.backwards or parts.stepped:
            return
        # Beside a model, any other tensor is an input, as of an attack or a physics loss.
        weights = [t for t in inputs if isinstance(t, nn.Parameter) or not parts.called]
        if weights := [weight for weight in weights if weight.is_leaf]:
            self.notice_manual_update()
            self._gradients.watch(weights)
            self._gradient_site = self._record.site()

    def notice_manual_update(self) -> None:
        """Count an update if weights that no optimizer holds have moved since their gradient."""
        if not (moved := self._gradients.moved_weights()):
            return
        held = self._record.parts.optimized
        if not held.isdisjoint(map(id, moved)):  # such as SAM's ascent
            return
        parameters = [g.parameter for key, g in self._gradients.held.items() if key not in held]
        self._start_update(None, parameters or moved, self._gradient_site, False)
        self.after_update()

    def clipping(self, function: str, parameters: list[Tensor], limit: Any) -> None:
        self._gradients.refresh()
        self._record.notify("on_clip", function, parameters, float(limit))

    def before_update(self, optimizer: Any, scaler: Any) -> None:
        self._scaled_step = None if scaler is None else (scaler, optimizer)
        optimizer = self._record.parts.add_step(optimizer)
        self._gradients.refresh()
        parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
        self._start_update(optimizer, parameters, self._record.site(), scaler is not None)

    def _start_update(
        self, optimizer: Any, parameters: list[Tensor], site: Site, has_scaler: bool
    ) -> None:
        record = self._record
        for earlier in record.updates[-4:]:  # so that a long run does not keep a list per step
            if list(map(id, earlier.parameters)) == list(map(id, parameters)):
                parameters = earlier.parameters
        groups = () if optimizer is None else optimizer.param_groups
        lrs = [float(group["lr"]) if group.get("lr") is not None else None for group in groups]
        pending = list(record.pending)
        update = Update(record.step, site, optimizer, parameters, lrs, pending, has_scaler)
        self._gradients.apply(update)
        # Without a backward pass, the gradients come from elsewhere, or it has been forgotten.
        batches = (batch for backward in update.applied for batch in backward.batches)
        for batch in batches if record.backwards else record.batches:
            batch.of.is_training = batch.of.is_learnt_from = True
        record.notify("before_update", update)
        self._update = update

    def after_update(self) -> None:
        scaled_step, self._scaled_step = self._scaled_step, None
        self._update.is_skipped = scaled_step is not None and has_skipped(*scaled_step)
        self._record.updates.append(self._update)
        self._record.pending = []
        self._record.notify("after_update", self._update)
