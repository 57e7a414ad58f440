"""Parameters that an optimizer steps and that never get a gradient, and why."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from trainvet.loop.events import Backward, Op, Update
from trainvet.loop.frames import Site, stack
from trainvet.loop.observer import Observer
from trainvet.loop.observers.graphs.added_terms import GraphCut
from trainvet.loop.observers.graphs.graph_cuts import GraphCuts
from trainvet.loop.observers.graphs.idle_layers import Excuse, idle_layers
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import sample_of, tensors_in
from trainvet.setups.groups import parameters_of

Cause = Literal["cut", "taken", "checkpoint", "rewrapped", "unused", "no_grad", "never called"]

# Operations by which a module may choose the layers that it runs.
_CHOICES = {"topk", "argmax", "multinomial", "nonzero", "unique", "__bool__", "__index__", "item"}
_PRIORITY: tuple[Cause, ...] = ("no_grad", "unused", "checkpoint")


class _Use(NamedTuple):
    cause: Cause  # if the parameter gets no gradient all the same
    site: Site
    leaf: Tensor  # keeps its id from being reused


@dataclass(eq=False)
class Missing:
    """The parameters that have no gradient for one reason."""

    cause: Cause
    site: Site
    cut: GraphCut | None
    excuse: Excuse | None
    update: Update  # the first that went without
    steps: int
    parameters: list[Tensor] = field(default_factory=list)
    is_all: bool = False  # that its optimizer holds


@dataclass(eq=False)
class _Idle:
    parameter: Tensor
    update: Update
    values: Tensor
    steps: int = 0


class MissingGradients(Observer):
    codes = ("no-gradient",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._cuts = recorder.observer(GraphCuts)
        self._idle: dict[int, _Idle] = {}
        self._sometimes: set[int] = set()  # parameters that get a gradient in only some steps
        # By id: torch cannot swap a parameter that has a weak reference, as `to` may do.
        self._uses: dict[int, _Use] = {}
        self._new_leaves: dict[Site, set[int]] = {}  # the steps in which a line has used one
        self._choosers: set[nn.Module] = set()

    def after_op(self, op: Op, result: Any) -> None:
        recorder = self.recorder
        if (recorder.updates and not self._idle) or not (self._cuts and self._cuts.is_looking):
            return
        if op.name in _CHOICES:
            self._choosers.update(recorder.modules[-2:])  # a router may be a layer of its own
        for tensor in tensors_in((*op.args, *op.kwargs.values()), 2):
            is_weight = isinstance(tensor, nn.Parameter) or id(tensor) in self._idle
            if is_weight and tensor.requires_grad and tensor is not result:
                self._note_use(tensor, result)

    def _note_use(self, leaf: Tensor, result: Any) -> None:
        recorder, known = self.recorder, self._uses.get(id(leaf))
        if id(leaf) in recorder.gradients.ever:
            return
        cause: Cause
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(result, 1)):
            cause = "unused"
        elif recorder.modules and not torch.is_grad_enabled():
            # In validation, a checkpoint runs without gradients by rights.
            is_training = recorder.forward and recorder.forward.has_grad
            cause = "checkpoint" if is_training and _is_in_checkpoint() else "no_grad"
        else:
            return
        if known is None or _PRIORITY.index(cause) > _PRIORITY.index(known.cause):
            self._uses[id(leaf)] = _Use(cause, site := recorder.site(), leaf)
            if recorder.updates and id(leaf) not in self._idle:
                self._new_leaves.setdefault(site, set()).add(recorder.step)

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        if self._idle and all(root.is_leaf for root in roots):  # `Variable(loss)` is no operation
            self._new_leaves.setdefault(backward.site, set()).add(backward.step)

    def before_update(self, update: Update) -> None:
        if not self.recorder.backwards:
            return
        gradients, updated = self.recorder.gradients, set(map(id, update.parameters))
        for parameter in self._held_by(update):
            key = id(parameter)
            if key in gradients.ever_nonzero:
                was_idle = self._idle.pop(key, None) is not None
                if updated and (was_idle or key not in updated):
                    self._sometimes.add(key)
            elif parameter.requires_grad and parameter.numel():
                if key not in self._idle:
                    self._idle[key] = _Idle(parameter, update, sample_of(parameter))
                self._idle[key].steps += 1

    @property
    def missing(self) -> list[Missing]:
        found: dict[object, Missing] = {}
        explained = [(idle, why) for idle in self._idle.values() if (why := self._explain(idle))]
        unused = {id(i.parameter) for i, why in explained if why[0] not in ("cut", "checkpoint")}
        uncalled = {id(i.parameter) for i, why in explained if why[0] == "never called"}
        script = explained[0][0].update.site.file if explained else ""
        layers = idle_layers(self.recorder.parts.models, unused, script)
        for idle, (cause, site, cut) in explained:
            excuse, optimizer = None, idle.update.optimizer
            if layer := layers.get(id(idle.parameter)):
                excuse = layer.excuse(cause != "never called", self._sometimes, self._choosers)
            if cause == "never called":
                site = (layer and layer.definition) or site
                excuse = "later" if self._has_not_started(idle.update, uncalled) else excuse
            first = Missing(cause, site, cut, excuse, idle.update, idle.steps)
            entry = found.setdefault((cause, cut and (site, cut.how), excuse, optimizer), first)
            entry.parameters.append(idle.parameter)
            if cause == "unused":  # of several layers in a row, the last one's result is dropped
                entry.site = site
        for entry in found.values():
            trainable = [p for p in self._held_by(entry.update) if p.requires_grad]
            entry.is_all = len(entry.parameters) >= len(trainable)
        return list(found.values())

    def _held_by(self, update: Update) -> list[Tensor]:
        """Return its optimizer's parameters, or those of the models that it changes by hand."""
        if update.optimizer is not None:
            return list(parameters_of(update.optimizer))
        changed = set(map(id, update.parameters))
        models = ([*model.parameters()] for model in self.recorder.parts.called.values())
        return [p for own in models if not changed.isdisjoint(map(id, own)) for p in own]

    def _explain(self, idle: _Idle) -> tuple[Cause, Site, GraphCut | None] | None:
        """Return None if nothing is wrong, or if another finding tells of it."""
        parameter, gradients = idle.parameter, self.recorder.gradients
        key, use = id(parameter), self._uses.get(id(parameter))
        if key in gradients.ever_nonzero or self._cuts is None:
            return None
        if key not in gradients.ever and _has_moved(idle):  # such as an average of other weights
            return None
        cuts = [cut for cut in self._cuts.cuts if key in cut.leaves and cut.is_of_training]
        cuts.sort(key=lambda cut: (cut.is_discrete, -cut.values_taken))
        if key in gradients.ever:  # a gradient of 0 is usual behind a layer that starts at 0
            cuts = [cut for cut in cuts if cut.is_flat]
        elif use and use.cause == "checkpoint":
            return "checkpoint", use.site, None
        elif use and use.cause == "no_grad":
            cuts = [cut for cut in cuts if cut.how != "no_grad"]
        if self._detached_terms.intersection(cuts):
            return None
        if cut := next((cut for cut in cuts if cut.reaches_loss), None):
            return "cut", cut.site, cut
        if key in gradients.ever:
            return None
        if site := self._rewrapping(parameter, use):
            return "rewrapped", site, None
        # Weights that nothing uses may still be logged, but hardly by `item` on them alone.
        is_used = use is not None and use.cause == "unused"
        for cut in cuts:
            if cut.values_taken and (is_used or cut.how in ("item", "float")):
                return "taken", cut.site, cut
        if use:
            return use.cause, use.site, None
        # One that no model holds is a stale parameter.
        return ("never called", idle.update.site, None) if key in self._in_models else None

    @cached_property
    def _detached_terms(self) -> set[GraphCut]:
        return {cut for _, cut in self._cuts.terms.detached} if self._cuts else set()

    @cached_property
    def _in_models(self) -> set[int]:
        return {id(p) for model in self.recorder.parts.models for p in model.parameters()}

    def _rewrapping(self, parameter: Tensor, use: _Use | None) -> Site | None:
        """Return a line that uses a new leaf at each step, which may stand in for this one."""
        for site, steps in self._new_leaves.items():
            own = site.module.parameters(recurse=False) if site.module is not None else ()
            is_dropped = use is not None and use.cause == "unused"
            if len(steps) > 1 and (is_dropped or any(p is parameter for p in own)):
                return site
        return None

    def _has_not_started(self, update: Update, uncalled: set[int]) -> bool:
        return len(self.recorder.parts.stepped) > 1 and all(
            id(p) in uncalled for p in self._held_by(update) if p.requires_grad
        )


def _is_in_checkpoint() -> bool:
    return any(frame.f_code is checkpoint.CheckpointFunction.forward.__code__ for frame in stack())


def _has_moved(idle: _Idle) -> bool:
    now = sample_of(idle.parameter)
    return now.shape != idle.values.shape or not torch.equal(now.to(idle.values), idle.values)
