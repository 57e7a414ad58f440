"""What explains a crash: its frames, and a few facts that are gone by the time that it comes."""

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainvet.core.paths import path_text
from trainvet.core.text import shape_text
from trainvet.core.tree import Path
from trainvet.loop.events import Backward, Batch, Op
from trainvet.loop.frames import Site, site_here, users_frames
from trainvet.loop.graph import node_of
from trainvet.loop.hooks.calls import CallHooks
from trainvet.loop.observer import Observer
from trainvet.loop.recording.names import variables_in
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import batch_fields, dtype_text, tensors_in

_MAX_BACKWARDS = 4  # a graph that is carried over crashes the second step


class Reshape(NamedTuple):
    site: Site
    before: tuple[int, ...]
    after: tuple[int, ...]


class Carried(NamedTuple):
    """A tensor from before the last backward pass.

    The node that has used it lists it by its own node's number, so that no graph is kept alive.
    """

    name: str
    site: Site


class CrashFacts(Observer):
    codes = ("script-error",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.fields: dict[Path, object] = {}  # of the last batch: a dtype and shape, or strings
        self.reshapes: dict[tuple[int, int], Reshape] = {}  # by the rows before and after
        self._newest_node = -1  # at the last backward pass. autograd numbers them in order.
        self._names: dict[tuple[Site, int], str | None] = {}

    def on_batch(self, batch: Batch, value: Any) -> None:
        self.fields = {path: _form_of(field) for path, field in batch_fields(value)}
        self.reshapes = {}

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        is_early = len(self.recorder.backwards) < _MAX_BACKWARDS
        nodes = filter(None, map(node_of, roots if is_early else ()))
        self._newest_node = max((node._sequence_nr() for node in nodes), default=-1)

    def after_op(self, op: Op, result: Any) -> None:
        if op.name in ("view", "reshape") and op.args and result.ndim == 2:
            before, after = op.args[0], result
            if before.ndim > 1 and not before.is_nested and len(before) != len(after):
                found = Reshape(site_here(), tuple(before.shape), tuple(after.shape))
                self.reshapes[len(before), len(after)] = found
        if self._newest_node >= 0 and torch.is_grad_enabled():
            self._tag_carried(op, result)

    def _tag_carried(self, op: Op, result: Any) -> None:
        for position, tensor in enumerate(tensors_in(op.args, 2)):
            if (old := node_of(tensor)) and (number := old._sequence_nr()) <= self._newest_node:
                for new in filter(None, map(node_of, tensors_in(result, 1))):
                    if name := self._name_of(tensor, key := (site_here(), position)):
                        new.metadata.setdefault(Carried, {})[number] = Carried(name, key[0])

    def _name_of(self, tensor: Tensor, key: tuple[Site, int]) -> str | None:
        if key not in self._names:
            # In the outermost frame that has it, since that is the one that carries it over.
            variables = variables_in(list(users_frames())[::-1])
            self._names[key] = next((name for name, v in variables if v is tensor), None)
        return self._names[key]


class CrashContext(NamedTuple):
    error: BaseException
    frames: list[FrameType]  # the innermost first
    facts: CrashFacts

    @property
    def op(self) -> Op | None:
        """The call of a torch function that has raised."""
        hooks = (f for f in self.frames if f.f_code is CallHooks.__torch_function__.__code__)
        return next((frame.f_locals.get("op") for frame in hooks), None)

    def field_like(self, value: Any) -> str | None:
        """Return text such as "field `image` of the batch", if exactly one is like this value."""
        paths = [path for path, form in self.facts.fields.items() if form == _form_of(value)]
        if len(paths) != 1:
            return None
        return f"field `{path_text(paths[0])}` of the batch" if paths[0] else "the batch"

    def describe(self, tensor: Tensor) -> str:
        like = f" (as is {field})" if (field := self.field_like(tensor)) else ""
        return f"{dtype_text(tensor)} of shape {shape_text(tensor.shape)}{like}"


def _form_of(field: Any) -> object:
    if not isinstance(field, Tensor):
        return field
    return None if field.is_nested else (field.dtype, field.shape)


def has_whole_numbers(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool((tensor == tensor.round()).all())
