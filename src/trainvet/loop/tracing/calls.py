"""Which call of the user's an ATen operator belongs to, in forward, backward or an update."""

from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainvet.findings import Origin, Phase
from trainvet.loop.events import Backward, Forward, Op, Update
from trainvet.loop.frames import Site, site_of, stack, users_frames
from trainvet.loop.graph import next_node_number
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder

_OPERATORS = {
    "div": ("rdiv", "idiv", "truediv", "rtruediv", "itruediv", "true_divide", "divide"),
    "pow": ("rpow", "ipow", "power"),
    "sub": ("rsub", "isub"),
    "add": ("radd", "iadd"),
    "mul": ("rmul", "imul"),
    "indexing": ("getitem", "setitem"),
    "multi_head_attention": ("multi_head_attention_forward",),
}
_KNOWN_AS = {alias: name for name, aliases in _OPERATORS.items() for alias in aliases}
_RECOMPUTERS = ("torch.utils.checkpoint", "torch.autograd.function")


class CallSite(NamedTuple):
    phase: Phase
    op: str | None
    site: Site
    is_hook: bool = False  # so the site is the hook's own line, not that of a forward call


class Locator(Observer):
    """Finds an operator's call. In backward, the node's number leads to the forward call."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_on = False
        self.reset()

    def reset(self) -> None:
        self.backward: Backward | None = None  # the last, until the next call of a model
        self.update: Update | None = None  # that is running
        self._op: str | None = None
        self._of_nodes: dict[int, CallSite] = {}
        self._next_node = next_node_number()
        self._seen: dict[tuple[Site, str], CallSite] = {}

    def before_forward(self, forward: Forward) -> None:
        self.backward = None

    def before_op(self, op: Op) -> None:
        self._op = known_name(op.name)

    def after_op(self, op: Op, result: Any) -> None:
        if self.is_on and self._next_node < next_node_number():
            # Writing into a view makes a node after the last operator has run.
            self._claim_nodes(CallSite("forward", known_name(op.name), self._recorder.site()))
        self._op = None

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        self.backward = backward

    def before_update(self, update: Update) -> None:
        self.update = update

    def after_update(self, update: Update) -> None:
        self.update = None

    def origin(self, call: CallSite) -> Origin:
        return self._recorder.origin(call.site, call.phase, call.op)

    def locate(self, kernel: str) -> CallSite:
        """Return the call that the running operator belongs to. Call it for every operator."""
        if (node := torch._C._current_autograd_node()) is not None:
            call = self._in_node(node, kernel)
        elif self.update:
            call = CallSite("update", "step", self.update.site._replace(module=None))
        else:
            is_by_hand = self.backward and not torch.is_grad_enabled()
            site = self._recorder.site()
            call = CallSite("update" if is_by_hand else "forward", self._op or kernel, site)
            self._seen[site, kernel] = self._seen[Site(module=site.module), kernel] = call
        self._claim_nodes(call)
        return call

    def _in_node(self, node: Any, kernel: str) -> CallSite:
        unknown = CallSite("backward", None, self.backward.site if self.backward else Site())
        call = self._of_nodes.get(node._sequence_nr(), unknown)
        frames = list(_frames_in_node())
        frame = next(users_frames(frames), None)
        is_in_function = any(_module_of(f) in _RECOMPUTERS for f in frames)
        if frame and not is_in_function:
            return CallSite("backward", kernel, site_of(frame), is_hook=True)
        if not (is_in_function and torch.is_grad_enabled()):
            return call._replace(phase="backward")
        # Activation checkpointing repeats a part of the forward pass, unseen by the recorder.
        modules = (f.f_locals.get("self") for f in frames if f.f_code.co_name == "_call_impl")
        module = next(modules, call.site.module)
        site = site_of(frame, module) if frame else Site(module=module)
        unseen = CallSite("forward", kernel, site if frame else call.site)
        return self._seen.get((site, kernel), unseen)

    def _claim_nodes(self, call: CallSite) -> None:
        numbers = range(self._next_node, next_node_number())
        if numbers and not torch.is_grad_enabled():
            call = _custom_function(call)
        self._of_nodes.update(dict.fromkeys(numbers, call))
        self._next_node = numbers.stop


def _module_of(frame: FrameType) -> str | None:
    return frame.f_globals.get("__name__")


def _frames_in_node() -> Iterator[FrameType]:
    engine = ("torch.autograd", "torch.autograd.graph")
    return takewhile(lambda frame: _module_of(frame) not in engine, stack())


def _custom_function(inner: CallSite) -> CallSite:
    """Return the call of the autograd Function whose static `forward` is running, if one is."""
    frames = stack()
    for code in (frame.f_code for frame in frames):
        if code.co_qualname.endswith(".forward") and code.co_varnames[:1] != ("self",):
            caller = next(users_frames(frames), None)
            site = site_of(caller, inner.site.module) if caller else inner.site
            return CallSite("forward", code.co_qualname.split(".")[-2], site)
    return inner


def known_name(name: str) -> str:
    name = name.strip("_")
    package, _, rest = name.partition("_")
    is_in_package = package in ("linalg", "special", "fft")
    return f"{package}.{rest}" if is_in_package else _KNOWN_AS.get(name, name)
