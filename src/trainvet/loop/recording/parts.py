"""The script's models, optimizers and schedulers.

Only a called module or a stepped optimizer shows itself. What belongs to them, such as the model
around a layer, an optimizer that is never stepped or a scheduler, is found on the heap.
"""

import gc
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainvet.conventions.layer_names import summarize_names
from trainvet.loop.frames import users_frames
from trainvet.loop.recording.names import Names
from trainvet.setups.building import unwrapped_setup
from trainvet.setups.groups import parameters_of
from trainvet.setups.setup import Setup
from trainvet.setups.wrappers import name_unwrapper, named_parameters, unwrap


class Parts:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.called: dict[int, nn.Module] = {}  # from outside any other, or running a method
        self.stepped: dict[int, Any] = {}
        self._found: _Found | None = None

    def add_call(self, module: nn.Module) -> None:
        if id(module) in self.called:
            return
        # A model whose own method calls its layers, as `training_step` does.
        owners = (frame.f_locals.get("self") for frame in users_frames())
        for found in (module, *(o for o in owners if issubclass(type(o), nn.Module))):
            if self._found and id(found) not in self._found.module_names:
                self._found = None
            self.called[id(found)] = found  # type: ignore[assignment]
        if self.stepped and self._found is None:  # now, since its variable may not last
            self._names.look_for([unwrap(module)])

    def add_step(self, optimizer: Any) -> Any:
        """Return the optimizer itself, where this is a framework's wrapper of it."""
        while getattr(inner := vars(optimizer).get("optimizer"), "param_groups", None) is (
            optimizer.param_groups
        ):
            optimizer = inner
        if id(optimizer) not in self.stepped:
            self.stepped[id(optimizer)] = optimizer
            if self._found and not any(optimizer is o for o in self._found.optimizers):
                self._found = None
        return optimizer

    def look_again(self) -> None:
        self._found = None

    @property
    def _current(self) -> "_Found":
        if self._found is None:
            self._found = found = _Found(self.called.values(), self.stepped.values())
            loose = [p for p in found.parameters if id(p) not in found.owners]
            schedulers = [s for of_one in found.schedulers.values() for s in of_one]
            self._names.look_for([*found.models, *found.optimizers, *schedulers, *loose])
        return self._found

    @property
    def models(self) -> list[nn.Module]:
        """The models without wrappers such as DDP, also those that are not trained."""
        return self._current.models

    @property
    def optimizers(self) -> list[Any]:
        """The optimizers, also those that hold a model's parameters and were never stepped."""
        return self._current.optimizers

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of the models and of the optimizers."""
        return self._current.parameters

    @property
    def optimized(self) -> set[int]:
        """The ids of the parameters that an optimizer holds."""
        return {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}

    def schedulers_of(self, optimizer: Any) -> list[Any]:
        """Return its schedulers, but not those inside another, such as a SequentialLR."""
        return self._current.schedulers.get(id(optimizer), [])

    def name_of(self, part: object) -> str:
        """Return the script's name for a model, optimizer or scheduler, or else its class's."""
        return next(iter(self._names.of(part)), type(part).__name__)

    def module_name(self, module: nn.Module) -> str | None:
        """Return its name within its model, which is "" for the only model itself."""
        found = self._current.module_names.get(id(module))
        return None if found is None else self._qualified(*found)

    def parameter_name(self, parameter: Tensor) -> str:
        if found := self._current.owners.get(id(parameter)):
            return self._qualified(*found)
        return next(iter(self._names.of(parameter)), f"a tensor of shape {tuple(parameter.shape)}")

    def buffer_name(self, module: nn.Module | None, name: str) -> str:
        prefix = None if module is None else self.module_name(module)
        return f"{prefix}.{name}" if prefix else name

    def classes_by_name(self, layers: Iterable[nn.Module]) -> dict[str, str]:
        return {self.module_name(layer) or "the model": type(layer).__name__ for layer in layers}

    def summary_of(self, parameters: Iterable[Tensor]) -> str:
        """Return a few names or prefixes that cover these parameters, in the model's order."""
        order = {id(p): index for index, p in enumerate(self.parameters)}
        ordered = sorted(parameters, key=lambda parameter: order.get(id(parameter), len(order)))
        return summarize_names([self.parameter_name(parameter) for parameter in ordered])

    def _qualified(self, model: nn.Module, name: str) -> str:
        return f"{self.name_of(model)}.{name}".rstrip(".") if len(self.models) > 1 else name

    def setups(self) -> list[Setup]:
        """Return a set-up for each optimizer, whose `others` are the rest of the script's parts."""
        setups = []
        for optimizer in self.optimizers if self.models else ():
            held = {id(p): p for p in parameters_of(optimizer)}
            model = max(
                self.models, key=lambda m: sum(p.numel() for p in m.parameters() if id(p) in held)
            )
            rest = [p for p in (*self.models, *self.optimizers) if p not in (model, optimizer)]
            others: dict[str, Any] = {}
            for part in rest:
                name = self.name_of(part)
                others[f"{name} {len(others)}" if name in others else name] = part
            owners = self._current.owners
            loose = (p for key, p in held.items() if key not in owners and self._names.of(p))
            others |= {self.parameter_name(p): p for p in loose}
            scheduler = next(iter(self.schedulers_of(optimizer)), None)
            setups.append(unwrapped_setup(Setup(model, optimizer, scheduler, others)))
        return setups


class _Found:
    def __init__(self, called: Iterable[nn.Module], stepped: Iterable[Any]) -> None:
        modules, steppers = _search_heap()
        called = [unwrap(module) for module in called]
        self.optimizers = list(stepped)
        in_use = {id(p) for module in called for p in module.parameters()}
        held = {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}
        # The innermost first. A wrapper, or SAM around its base, adds no parameter.
        idle = (s for s in steppers if _is_optimizer(s))
        for optimizer in sorted(idle, key=lambda o: any(map(_is_optimizer, vars(o).values()))):
            own = set(map(id, parameters_of(optimizer)))
            if own & in_use and not own <= held:
                self.optimizers.append(optimizer)
                held |= own
        # A module that is optimized and never called is one of the models too.
        rest = held - in_use
        uncalled = [m for m in modules if not rest.isdisjoint(map(id, m._parameters.values()))]
        self.models = _models([*called, *uncalled], modules, in_use | held)
        self.schedulers = {id(o): _schedulers(o, steppers) for o in self.optimizers}

    @cached_property
    def owners(self) -> dict[int, tuple[nn.Module, str]]:
        """Each parameter's model and name, by its id."""
        return {id(p): (m, n) for m in self.models[::-1] for n, p in named_parameters(m).items()}

    @cached_property
    def module_names(self) -> dict[int, tuple[nn.Module, str]]:
        names: dict[int, tuple[nn.Module, str]] = {}
        for model in reversed(self.models):
            plain = name_unwrapper(model)
            names |= {id(module): (model, plain(name)) for name, module in model.named_modules()}
        return names

    @cached_property
    def parameters(self) -> list[Tensor]:
        groups = [*(m.parameters() for m in self.models), *map(parameters_of, self.optimizers)]
        return list({id(p): p for group in groups for p in group}.values())


def _search_heap() -> tuple[list[nn.Module], list[Any]]:
    """Return all modules, and all other objects that have a `step` method."""
    objects = gc.get_objects()
    kinds = set(map(type, objects))
    of_modules = {kind for kind in kinds if issubclass(kind, nn.Module)}
    # Not hasattr, which would run a metaclass's __getattr__.
    wanted = of_modules | {k for k in kinds if any("step" in vars(base) for base in k.__mro__)}
    found = [value for value in objects if type(value) in wanted and type(value).__dictoffset__]
    modules = [v for v in found if type(v) in of_modules and "_modules" in vars(v)]
    return modules, [value for value in found if type(value) not in of_modules]


def _is_optimizer(value: Any) -> bool:
    return issubclass(type(value), torch.optim.Optimizer) and "param_groups" in vars(value)


def _models(called: list[nn.Module], modules: list[nn.Module], in_use: set[int]) -> list[nn.Module]:
    """Return the smallest modules that hold all that is called or optimized within their trees."""
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in module._modules.values():
            parents.setdefault(id(child), []).append(module)

    def lineage(module: nn.Module, seen: frozenset[int]) -> Iterator[nn.Module]:
        yield module
        for parent in parents.get(id(module), ()):
            if id(parent) not in seen:
                yield from lineage(parent, seen | {id(module)})

    def used(module: nn.Module) -> int:
        return sum(id(p) in in_use for p in module.parameters())

    roots = {id(m): m for m in (max(lineage(c, frozenset()), key=used) for c in called)}
    inner = {id(sub) for root in roots.values() for sub in root.modules() if sub is not root}
    return [root for key, root in roots.items() if key not in inner]


def _schedulers(optimizer: Any, steppers: list[Any]) -> list[Any]:
    def drives_it(value: Any) -> bool:
        own = vars(value)
        is_scheduler = any(key in own for key in ("last_epoch", "base_values", "_schedulers"))
        groups = getattr(own.get("optimizer"), "param_groups", None) if is_scheduler else None
        return groups is optimizer.param_groups

    found = list(filter(drives_it, steppers))
    members = (member for scheduler in found for member in vars(scheduler).values())
    inner = {id(i) for m in members for i in (m if isinstance(m, list | tuple) else [m])}
    return [scheduler for scheduler in found if id(scheduler) not in inner]
