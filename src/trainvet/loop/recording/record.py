"""The record of a training loop, which tells its observers of each event."""

import math
import os
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from trainvet.findings import Origin, Phase, Skipped
from trainvet.loop.events import Backward, Batch, Forward, Pass, Update
from trainvet.loop.frames import Site, site_here, stack
from trainvet.loop.hooks.patcher import Patcher
from trainvet.loop.observer import Observer
from trainvet.loop.recording.current_batch import CurrentBatch
from trainvet.loop.recording.gradients import Gradients
from trainvet.loop.recording.loaders import ScriptLoader, script_loaders
from trainvet.loop.recording.names import Names
from trainvet.loop.recording.parts import Parts
from trainvet.user_code.usual_causes import frames_of

_Observer = TypeVar("_Observer", bound=Observer)
_EVENTS = [name for name in vars(Observer) if name.startswith(("on_", "before_", "after_"))]


class Record:
    hooks: Patcher  # through which a `Recorder` fills it in

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.names = Names()
        self.parts = Parts(self.names)
        self.current_batch = CurrentBatch()
        self.gradients = Gradients()
        # A rehearsal replaces these two. Otherwise the script gets all of its batches.
        self.should_cut: Callable[[Pass], bool] = lambda pass_: False
        self.shorten: Callable[[Batch, Any], Any] = lambda batch, value: value
        self.built: list[tuple[Any, str]] = []  # each loader, and the function that made it
        self.passes: list[Pass] = []
        self.backwards: list[Backward] = []
        self.pending: list[Backward] = []  # those since the last update
        self.updates: list[Update] = []
        self.modules: list[nn.Module] = []  # those that are running, the outermost first
        self.forward: Forward | None = None  # that is running
        self.loading_error: tuple[BaseException, Pass, tuple[Any, ...] | None] | None = None
        self.is_evaluating = False  # the last call of a model was in eval mode, without gradients
        self.raised_in: dict[int, nn.Module] = {}  # the innermost, by the last exception's id
        self.rank, self.world_size = 0, 1
        self.was_compiled = self.has_missed_ops = self.has_crashed = False
        self.has_ended = False  # by itself, without an error
        self.observers: list[Observer] = []
        self.failures: list[tuple[Observer, Exception]] = []  # such an observer is dropped
        self._handlers: dict[str, list[Callable[..., None]]] = {name: [] for name in _EVENTS}

    def add(self, observer: _Observer) -> _Observer:
        self.observers.append(observer)
        for name in _EVENTS:
            if getattr(type(observer), name) is not getattr(Observer, name):
                self._handlers[name].append(getattr(observer, name))
        return observer

    def observer(self, kind: type[_Observer]) -> _Observer | None:
        return next((found for found in self.observers if isinstance(found, kind)), None)

    def notify(self, event: str, *arguments: Any) -> None:
        for handler in self._handlers[event]:
            try:
                handler(*arguments)
            except Exception as error:
                self.drop(handler.__self__, error)  # type: ignore[attr-defined]

    def drop(self, observer: Observer, error: Exception) -> None:
        """Remove an observer that has raised. For one without `codes`, raise the error again."""
        if not observer.codes:
            raise error
        self.failures.append((observer, error))
        self.observers = [other for other in self.observers if other is not observer]
        for name, handlers in self._handlers.items():
            self._handlers[name] = [h for h in handlers if h != getattr(observer, name)]

    @property
    def step(self) -> int:
        """The number of updates that are done or skipped."""
        return len(self.updates)

    @property
    def has_trained(self) -> bool:
        return bool(self.backwards or self.updates)

    @property
    def epochs(self) -> list[Pass]:
        """The training passes, but not those of a second loader that run beside one."""
        found, end = [], -math.inf
        for pass_ in self.passes:
            if pass_.is_training:
                if pass_.timings[0].at > end:
                    found.append(pass_)
                end = max(end, pass_.timings[-1].at)
        return found

    @property
    def batches(self) -> tuple[Batch, ...]:
        return self.current_batch.current

    @property
    def loaders(self) -> list[ScriptLoader]:
        return script_loaders(self.built, self.passes, self.names)

    @property
    def skipped(self) -> list[Skipped]:
        eager = Skipped("torch.compile", "the model ran eagerly, so that its operations are seen")
        failed = [
            Skipped(code, f"trainvet could not follow this script: {type(error).__name__}: {error}")
            for observer, error in self.failures
            for code in observer.codes
        ]
        return [*failed, eager] if self.was_compiled else failed

    def site(self) -> Site:
        return site_here(self.modules[-1] if self.modules else None)

    def origin(self, site: Site, phase: Phase, op: str | None = None) -> Origin:
        module = None if site.module is None else self.parts.module_name(site.module)
        return site.origin(self.folder, phase, op, module)

    def shown_path(self, path: str) -> str:
        return path.removeprefix(self.folder + os.sep)

    def place(self, site: Site) -> str:
        """Return text such as "model.py:24"."""
        return site.origin(self.folder, "forward").place

    def is_updated(self, module: nn.Module, first_step: int = 0) -> bool:
        """Whether a step from this one on has applied a gradient to any of its parameters."""
        own = set(map(id, module.parameters()))
        return any(id(p) in own for update in self.updates[first_step:] for p in update.parameters)

    def name_loaders(self, frames: Iterable[FrameType] | None = None) -> None:
        loaders = [loader for loader, _ in self.built]
        self.names.look_for([*loaders, *(loader.dataset for loader in loaders)], frames)

    def join(self) -> None:
        """Note this process's rank, which is unknown again once its group has been destroyed."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank = torch.distributed.get_rank()
            self.world_size = torch.distributed.get_world_size()

    def finish(self, error: BaseException | None) -> None:
        """Take a last look at the script. Call it with the hooks paused."""
        self.has_crashed = error is not None
        self.name_loaders([*(frames_of(error) if error else ()), *stack()])
        self.gradients.refresh()
        self.notify("on_end")
