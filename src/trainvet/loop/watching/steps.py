"""The listener of the hooks: it reads each backward pass, and judges each update.

A step has three stages. The first call of a model opens a micro-step, which keeps the batch and
the random state. Its backward pass closes it, and is read with one wait for the device. The
readings add up in a `DueUpdate` until an optimizer steps. A bad loss or buffer is acted on at
once. A bad gradient waits for the update, since a scaler or the script may still deal with it.
"""

from contextlib import ExitStack
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from trainvet.core.curves import Point
from trainvet.loop.frames import Site, site_here
from trainvet.loop.hooks.stepping import scale_of
from trainvet.loop.incidents.incident import Action
from trainvet.loop.incidents.micro_step import MicroStep
from trainvet.loop.watching.backward import BackwardPass, read_weights
from trainvet.loop.watching.faults import Fault, Overflows, has_inf, kind_of, may_use_float16
from trainvet.loop.watching.inputs.micro_steps import MicroSteps
from trainvet.loop.watching.late.listener import LateChecks
from trainvet.loop.watching.readings import Reading, is_bad, read
from trainvet.loop.watching.response.responder import Responder
from trainvet.loop.watching.updates import DueUpdate, LastUpdate
from trainvet.setups.groups import parameters_of


class Steps:
    def __init__(self, responder: Responder, late: LateChecks) -> None:
        self._late = late
        self._responder, self._summary = responder, responder.summary
        self._models, self._ranks = responder.models, responder.ranks
        self.micro_steps = MicroSteps()
        self._overflows, self._last_update = Overflows(), LastUpdate()
        self._backward: BackwardPass | None = None  # the backward pass that is running
        self._unread: BackwardPass | None = None  # one that has ended, and has yet to be read
        self._scale: Tensor | None = None  # a scaler's factor for the next backward pass
        self._spreading: ExitStack | None = None  # the hooks that tell other ranks of a fault
        # An optimizer may step before any backward pass, on gradients from elsewhere.
        self._due = DueUpdate.without_backward()
        self._update: tuple[Point, Site, Any] | None = None  # the update that is running
        self._good: MicroStep | None = None  # of the last update without a fault
        self._is_updated_by_hand = False
        self._calls_backward = False  # A script may use `autograd.grad` instead.

    # Calls of models

    def after_mode_change(self, module: nn.Module) -> None:
        self._late.modes.after_mode_change(module)

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._late.modes.before_call(module, self.micro_steps.given)
        if (model := self._models.of(module)) is None:
            return
        self.before_using_gradients()
        micro_steps, has_grad = self.micro_steps, torch.is_grad_enabled()
        if not (has_grad or module.training):
            if model.is_trained:
                self._look_for_given_up_step()
                micro_steps.on_evaluation()
            return
        if has_grad and micro_steps.is_overdue(model):
            self._look_for_given_up_step()
            micro_steps.open = None if micro_steps.has_new_batch else micro_steps.open
        if self._is_updated_by_hand and micro_steps.open is None:
            self._models.in_step = []  # The update shows only after the next backward pass.
        self._models.before_training_call(model, has_grad)
        if has_grad and micro_steps.open is None:
            micro_steps.start(model, (args, kwargs), module.training)

    def after_call(self, nodes: range) -> None:
        self.micro_steps.note_call(nodes)

    def _look_for_given_up_step(self, raised_in: list[FrameType] | None = None) -> None:
        """Respond to a bad loss that the script has tested itself, and not backpropagated."""
        if not (found := self.micro_steps.bad_loss(raised_in or ())):
            return
        self._responder.join()
        weights = self._models.weights_among(self._models.called)
        reading = read(weights=weights, buffers=self._models.finite_buffers)
        # `found` keeps the script's frame until the incident is written. If its function has
        # ended, nothing else holds the model.
        step, (loss, site, _) = self.micro_steps.close(), found
        step.loss, step.lrs = loss, tuple(map(reading.rates_of, self._models.optimizers))
        fault = Fault("loss", self._summary.updates, site, step, self._good)
        fault.buffers = self._models.without_meant_buffers(reading.spoilt_buffers)
        done: Action = "skipped" if raised_in is None else "ended"
        self._responder.respond(self._last_update.fault_in(reading) or fault, done=done)
        if self._due.is_done:  # Lightning steps the optimizer all the same.
            self._due = DueUpdate.without_backward()

    # Backward passes

    def scaled(self, scaler: Any) -> None:
        self._scale = scale_of(scaler)
        self._responder.note_scaler(scaler)

    def before_backward(self, roots: list[Tensor]) -> None:
        self.before_using_gradients()
        self._responder.stop_if_due()
        if self._responder.is_dropping and self._is_update_left_out():
            self._end_unseen_update(has_moved=False)
        if not self._models.is_settled:
            self._responder.join()
        self._calls_backward = True
        losses, nodes = [root.detach() for root in roots], [root.grad_fn for root in roots]
        step, parameters = self.micro_steps.close(), self._models.parameters_for(roots)
        self._backward = BackwardPass(step, site_here(), losses, nodes, self._scale, parameters)
        self._late.before_backward(roots)
        self._stop_spreading()  # if the last backward pass has raised
        if self._responder.acts_with_ranks:
            self._spreading = self._ranks.spread_faults(roots, self._models)
        elif self._steps_within_backward and is_bad(read(losses=losses).loss):
            self.after_backward()  # at once, while the weights are clean

    def _is_update_left_out(self) -> bool:
        """Whether the script has skipped the due update itself, and has reset the gradients."""
        is_pending = not (self._due.is_done or self._is_updated_by_hand)
        return is_pending and self._responder.are_gradients_reset()

    @property
    def _steps_within_backward(self) -> bool:
        """Whether the last backward pass has moved the weights itself, and left no gradients."""
        due = self._due
        return self._is_updated_by_hand and not (due.is_done or due.reading.gradients)

    def _stop_spreading(self) -> None:
        if self._spreading:
            self._spreading.close()

    def after_backward(self) -> None:
        self._stop_spreading()
        self.micro_steps.note_random_state()
        self._unread, self._backward, self._scale = self._backward, None, None
        # With several ranks and no wrapper, the script may yet average the gradients itself.
        if self._ranks.world_size == 1 or self._models.is_wrapped or self._is_updated_by_hand:
            self.before_using_gradients()

    def before_using_gradients(self) -> None:
        """Read the last backward pass, unless that is done."""
        if self._unread is None:
            return
        backward, self._unread = self._unread, None
        step, site, _, _, scale, parameters = backward
        if all(parameter.grad is None for parameter in parameters):
            # The optimizer holds master weights, whose gradients the script copies later.
            parameters = self._models.called
        reading = backward.read(parameters, self._models, self._last_update, self._summary.updates)
        step.loss, step.gradient_norm = reading.loss, reading.gradient_norm
        step.lrs = tuple(map(reading.rates_of, self._models.optimizers))
        if not self._due.is_done:
            self._notice_unseen_update(reading)
        if self._due.is_done:
            self._due, self._responder.is_dropping = DueUpdate(reading, site, step), False
        due = self._due
        due.add(step, reading, site)
        self._responder.note_backward()
        if self._calls_backward:
            self._late.after_backward(site)
        self._note_fault(backward, reading, parameters)
        if due.fault and not due.fault.is_handled:
            # A scaler or the script may yet deal with a gradient, and ranks meet at the update.
            can_wait = due.fault.kind == "gradient" or self._ranks.world_size > 1
            if self._is_updated_by_hand or not can_wait:
                self._respond_to_due(due.fault)
        self._responder.void_if_dropping(parameters, has_scaler=scale is not None)

    def _note_fault(
        self, backward: BackwardPass, reading: Reading, parameters: list[Tensor]
    ) -> None:
        """Keep the update's first fault. A bad loss or buffer takes the place of a bad gradient."""
        due, kind = self._due, kind_of(reading)
        # An optimizer that steps in the backward pass leaves no gradients, and has used this loss.
        has_stepped = kind == "loss" and not reading.gradients and not self._models.optimizers
        if not has_stepped and (spoilt := self._last_update.fault_in(reading)):
            due.fault = spoilt
        elif kind and (due.fault is None or (due.fault.kind == "gradient" and kind != "gradient")):
            due.fault = due.fault_of(kind, self._summary.updates, backward.step, self._good)
            due.fault.parameters = [p for p in parameters if is_bad(reading.gradients.get(id(p)))]
            due.fault.buffers = reading.spoilt_buffers
            due.fault.may_use_float16 = kind == "gradient" and may_use_float16(backward.nodes)
            due.fault.has_inf = backward.scale is not None and has_inf(due.fault.parameters)

    def _notice_unseen_update(self, reading: Reading) -> None:
        """Count an update by hand or in compiled code, and one that the script has dropped."""
        due, responder = self._due, self._responder
        has_moved = not self._models.optimizers and reading.has_other_weights_than(due.reading)
        has_moved |= self._steps_within_backward
        self._is_updated_by_hand |= has_moved
        if responder.is_dropping:
            is_dropped = self._is_updated_by_hand
        else:
            is_dropped = due.is_bad and not is_bad(reading.gradient_norm)
        if has_moved or is_dropped:
            self._end_unseen_update(has_moved)

    def _end_unseen_update(self, has_moved: bool) -> None:
        due = self._due
        if (fault := due.fault) and not fault.is_handled:
            if fault.kind == "gradient" and not has_moved:  # It may have a scaler of its own.
                fault.kind, fault.is_routine = "overflow", fault.may_use_float16
            self._respond_to_due(fault, "continued" if has_moved else "skipped")
        point = due.point(self._summary.updates)._replace(is_skipped=not has_moved)
        self._end_update(point, due.site)

    # Updates

    def unscaled(self, optimizer: Any) -> None: ...

    def clipping(self, function: str, parameters: list[Tensor], limit: Any) -> None:
        self.before_using_gradients()
        self._due.was_clipped = True

    def before_update(self, optimizer: Any, scaler: Any) -> None:
        self.before_using_gradients()
        self._responder.stop_if_due()
        if not self._calls_backward and scaler is None:
            self._read_assigned_gradients(parameters_of(optimizer))
        if self.micro_steps.open:
            self._look_for_given_up_step()
        due, responder, step = self._due, self._responder, self._summary.updates
        self._is_updated_by_hand = False
        point = due.point(step, optimizer, self._models.number_of(optimizer))
        is_overflow = scaler is not None and is_bad(point.gradient_norm)
        if due.fault and not due.fault.is_handled:
            self._respond_before_update(due.fault, optimizer, point, is_overflow)
        elif scaler is not None and not is_overflow:
            self._overflows.note_good(due.reading.scale)
        if responder.is_dropping:
            responder.drop_update(parameters_of(optimizer), has_scaler=scaler is not None)
        if is_overflow or responder.is_dropping:
            point = point._replace(is_skipped=True)
        has_ranks = self._ranks.world_size > 1
        if has_ranks and self._models.is_sharded:
            # A shard's norm would pass for that of the whole.
            point = point._replace(gradient_norm=None, weight_norm=None)
        self._update = point, site_here(), optimizer
        are_equal = has_ranks and self._models.have_equal_gradients(parameters_of(optimizer))
        spike, is_shared = responder.curve.spike_at(point, are_equal)
        if spike and due.micro_steps and not due.fault:
            fault = replace(due.fault_of("spike", step, due.worst, self._good), spike=spike)
            responder.respond(fault, together=is_shared)

    def _read_assigned_gradients(self, parameters: list[Tensor]) -> None:
        """Read gradients from `autograd.grad` or `torch.func`, which show only at the step."""
        if any(parameter.grad is not None for parameter in parameters):
            self._responder.join()
            step = self.micro_steps.close()
            self._unread = BackwardPass(step, site_here(), [], [], None, parameters)
            self.before_using_gradients()

    def _respond_before_update(
        self, fault: Fault, optimizer: Any, point: Point, is_overflow: bool
    ) -> None:
        if fault.kind == "gradient" and is_overflow:
            fault.kind, fault.is_routine = "overflow", self._overflows.is_routine(fault)
        elif fault.kind == "gradient":
            if point.gradient_norm is not None and not is_bad(point.gradient_norm):
                # The bad gradients are another optimizer's, so they can wait for its step. With
                # several ranks they cannot, since a rank whose loss is bad is waiting here.
                if self._ranks.world_size == 1:
                    return
            elif not (self._due.was_clipped or _has_bad_gradients(optimizer)):
                # The script has repaired them, as by `nan_to_num`. Clipping only hides the fault.
                fault.kind, fault.is_repaired = "overflow", True
                fault.is_routine = fault.may_use_float16
        self._respond_to_due(fault)

    def _respond_to_due(self, fault: Fault, done: Action | None = None) -> None:
        """Meet the other ranks, unless this may be a routine overflow that they have not seen."""
        is_sure = not fault.is_routine or self._models.have_equal_gradients(fault.parameters)
        self._responder.respond(fault, together=self._due.is_bad and is_sure, done=done)

    def after_update(self) -> None:
        assert self._update
        self._responder.show_gradients()
        update, self._update = self._update, None
        self._end_update(*update)
        self._models.in_step = []
        self.micro_steps.note_random_state()

    def _end_update(self, point: Point, site: Site, optimizer: Any = None) -> None:
        due = self._due
        self._late.after_update(point, site, optimizer, due.reading)
        if not point.is_skipped:
            is_told = due.fault is not None and due.fault.is_handled
            self._last_update.note(None if is_told else (point.step, site, due.worst))
        if due.fault is None:
            self._good = due.worst if due.micro_steps else None
        due.is_done = True
        self._models.note_update()
        self.micro_steps.on_update()
        self._responder.note_update(point, is_good=due.fault is None)

    # Saves and endings

    def before_save(self, done: Action | None = None) -> None:
        """Check the last update's weights, so that bad ones do not overwrite a checkpoint."""
        if self._last_update.has_spoilt_weights:  # The script may save in a `finally` block.
            self._responder.stop_if_due()
        if not self._last_update.is_checked:
            reading = read_weights(self._models, self._models.optimized or self._models.called)
            reading.spoilt_weights = self._models.without_meant_weights(reading.spoilt_weights)
            if fault := self._last_update.fault_in(reading):
                self._responder.respond(fault, done=done)

    def end(self, raised_in: list[FrameType], is_anomaly: bool) -> None:
        if self._summary.has_stopped:
            return
        self._stop_spreading()
        # `detect_anomaly` raises in the backward pass, before the NaN has reached a gradient.
        if unfinished := self._backward if is_anomaly else None:
            self.after_backward()
        self.before_using_gradients()
        due = self._due
        if unfinished and not due.fault:
            due.fault = due.fault_of("gradient", self._summary.updates, unfinished.step, self._good)
        if not (due.is_done or self._models.optimizers):
            weights = read_weights(self._models, self._models.called).weights
            self._notice_unseen_update(replace(due.reading, weights=weights))
        if due.fault and not (due.fault.is_handled or due.is_done):
            self._respond_to_due(due.fault, "ended")
        self._look_for_given_up_step(raised_in)
        self.before_save("ended")
        self._late.end(has_crashed=bool(raised_in))


def _has_bad_gradients(optimizer: Any) -> bool:
    return is_bad(read(gradients_of=parameters_of(optimizer)).gradient_norm)
