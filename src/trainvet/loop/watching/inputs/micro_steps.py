"""The micro-step that is running: its batches or inputs, and its random state."""

import math
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainvet.loop.frames import (
    Site,
    innermost_users_frame,
    site_of,
    stack,
    users_frames,
    variables_of,
)
from trainvet.loop.incidents.micro_step import KeptCall, MicroStep, RandomStates
from trainvet.loop.tensors import local_values, tensors_in
from trainvet.loop.watching.inputs.batches import Batches
from trainvet.loop.watching.inputs.copies import Keeper, Kept, NewVariables, size_of
from trainvet.loop.watching.watched_model import Model
from trainvet.user_code.random_state import FrequentCaptures

_MAX_TURNS = 8  # backward passes on one batch. After more, the loop no longer takes from a loader.
_MAX_CALLS = 16  # of one micro-step, whose outputs are known
_MAX_VARIABLE_RATIO, _MIN_VARIABLE_BYTES = 16, 1 << 20  # a larger variable is the data set


class BadLoss(NamedTuple):
    value: float
    site: Site  # where the model was called
    frame: FrameType | None  # of that call


class MicroSteps(Batches):
    def __init__(self) -> None:
        super().__init__()
        self.open: MicroStep | None = None
        self.is_in_train_mode = False  # the open one
        self._last = MicroStep()
        self._capture = FrequentCaptures().capture
        self._random_state: Any = None  # from before the coming call
        self._begins_with_batch = True  # as each micro-step has so far
        self._first: Model | None = None  # that the open one has called
        self._calls = self._usual_calls = 0  # of that model
        self._nodes: list[range] = []  # the sequence numbers of each call's autograd nodes
        self._given_at_start = 0
        self._may_load_midway: bool | None = None  # between a first call and its backward pass
        self._frame: FrameType | None = None  # of that call. It keeps its variables if it returns.
        self._keeper, self._variables = Keeper(), NewVariables()
        self._kept: Kept | None = None

    def give_batch(self, *arguments: Any) -> None:
        super().give_batch(*arguments)
        self._random_state = self._capture()

    def note_random_state(self) -> None:
        """Capture it after a backward pass or an update, unless a new batch is sure to follow."""
        self._random_state = None if self._begins_with_batch else self._capture()

    def note_call(self, nodes: range) -> None:
        if self.open and len(self._nodes) < _MAX_CALLS:
            self._nodes.append(nodes)

    def is_overdue(self, model: Model) -> bool:
        """Count a call, and return whether the open micro-step should have ended before it."""
        self._calls += model is self._first
        if self.open is None:
            return False
        if model is not self._first:  # The open one may only have drawn pictures, as GANs do.
            return self.has_new_batch and self._may_load_midway is False
        was_validation = self.has_new_batch and not self.is_in_train_mode
        return was_validation or self._calls == max(self._usual_calls, 1) + 1

    @property
    def has_new_batch(self) -> bool:
        return self.given != self._given_at_start

    def start(self, model: Model | None, inputs: Any, is_in_train_mode: bool = True) -> MicroStep:
        """Open a micro-step. `inputs` is (args, kwargs), and `model` None for an unseen call."""
        step = self.open = MicroStep(self.for_call(inputs))
        if step.batches and step.batches == self._last.batches:
            step.random_states += self._last.random_states
        if len(step.random_states) >= _MAX_TURNS:
            self.forget_batches()
            step.batches, step.random_states = (), []
        self._begins_with_batch &= self._random_state is not None
        step.random_states.append(RandomStates(self._random_state, model and self._capture()))
        if model and not step.batches:
            step.call = self._keep_call(model, inputs)
        self._first, self._calls, self._given_at_start = model, 1, self.given
        self._nodes = []
        self._frame, self.is_in_train_mode = innermost_users_frame(), is_in_train_mode
        return step

    def _keep_call(self, model: Model, inputs: Any) -> KeptCall:
        if self._kept:
            self._keeper.learn_from(self._kept)
        size = sum(map(size_of, tensors_in(inputs)))
        variables = self._variables.find(_MAX_VARIABLE_RATIO * size + _MIN_VARIABLE_BYTES)
        self._kept = self._keeper.keep((*inputs, variables))
        return KeptCall(model.class_name, *self._kept.value)

    def close(self) -> MicroStep:
        """End the open micro-step and return it: at its backward pass, or once it is given up."""
        self._last = step = self.open or self.start(None, ())
        self._may_load_midway = self._may_load_midway or self.has_new_batch or self.is_prefetched
        self._usual_calls, self.open, self._frame = self._calls, None, None
        self._first = None  # It would keep the weights of a model that the script deletes.
        self.on_backward()
        return step

    @property
    def frames(self) -> list[FrameType]:
        """The frames from which the open micro-step has called its model."""
        return list(stack(self._frame)) if self._frame else []

    def bad_loss(self, raised_in: Sequence[FrameType] = ()) -> BadLoss | None:
        """Return the value that made the script give up the open micro-step, if it is not finite.

        A script that tests for NaN itself never comes to the backward pass.
        """
        if self.open is None or not self.is_in_train_mode:
            return None
        site = site_of(self._frame) if self._frame else Site()
        for frame in (*raised_in, *users_frames(self.frames)):
            for tensor in variables_of(frame).values():
                if issubclass(type(tensor), Tensor) and tensor.grad_fn is not None:
                    value = self._bad_value_in(tensor, has_raised=bool(raised_in))
                    if value is not None:
                        return BadLoss(value, site, self._frame)
        return None

    def _bad_value_in(self, tensor: Any, has_raised: bool) -> float | None:
        """Return the NaN or Inf in a scalar, a model's output or, after a raise, any tensor.

        Another tensor may hold NaN on purpose, such as the errors for targets that are missing.
        """
        node, values = tensor.grad_fn._sequence_nr(), local_values(tensor)
        if self._nodes and node < self._nodes[0].start:  # It is left over from an earlier step.
            return None
        if values.numel() == 1:
            return None if math.isfinite(value := float(values.real)) else value
        counts = has_raised or any(node in nodes for nodes in self._nodes)
        return math.nan if counts and torch.isnan(values).any() else None  # Inf may be a mask's.
