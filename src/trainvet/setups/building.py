"""Get a set-up from a target, as the frameworks in use would see it."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from trainvet.core.errors import TargetError, UserCodeError
from trainvet.setups.frameworks import FRAMEWORKS
from trainvet.setups.groups import parameters_of
from trainvet.setups.kept import keep
from trainvet.setups.model_copy import StayOnMeta
from trainvet.setups.setup import RunLength, Setup
from trainvet.user_code.calling import BuiltTarget, build_target
from trainvet.user_code.random_state import fork_random_state
from trainvet.user_code.target_options import TargetOptions

_HINT = (
    "A target gives a model, or a tuple or a mapping with model and optionally optimizer and "
    "scheduler."
)


def build_setup(
    target: Any, keywords: Mapping[str, Any], *, meta: bool, run: RunLength | None
) -> tuple[str, Setup]:
    """Return a name for the target, and the set-up that it gives.

    Unless `run` is None, a framework builds the optimizer that it would train with.
    """
    options = TargetOptions.of(keywords)
    built = _build_on_meta(target, options) if meta else _build(target, options, [])
    setup = _setup_of(built)
    name = type(setup.model).__name__ if isinstance(target, Mapping | list | tuple) else built.name
    setup = unwrapped_setup(setup)
    with _entered(_meta_contexts() if meta else []):
        for framework in FRAMEWORKS:
            if framework.with_layers:
                setup = framework.with_layers(setup, run or RunLength()) or setup
    for framework in FRAMEWORKS:
        if run is not None and framework.with_optimizer:
            setup = unwrapped_setup(framework.with_optimizer(setup, run) or setup)
    keep(setup)
    return name, setup


def unwrapped_setup(setup: Setup) -> Setup:
    """Return the set-up without the wrappers of any framework."""
    for framework in FRAMEWORKS:
        if framework.unwrapped:
            setup = framework.unwrapped(setup) or setup
    return setup


def _build(
    target: Any, options: TargetOptions, contexts: Sequence[AbstractContextManager[Any]]
) -> BuiltTarget:
    with fork_random_state(options.seed), _entered(contexts):
        return build_target(target, options, "get_model")


@contextmanager
def _entered(contexts: Sequence[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


@contextmanager
def _meta_device() -> Iterator[None]:
    with torch.device("meta"), StayOnMeta(), warnings.catch_warnings():
        # A target that loads pretrained weights would warn once for each of them.
        warnings.filterwarnings("ignore", "for .*: copying from a non-meta parameter")
        yield


def _meta_contexts() -> list[AbstractContextManager[Any]]:
    contexts = (framework.on_meta() for framework in FRAMEWORKS if framework.on_meta)
    return [_meta_device(), *filter(None, contexts)]


def _build_on_meta(target: Any, options: TargetOptions) -> BuiltTarget:
    contexts = _meta_contexts()
    try:
        return _build(target, options, contexts)
    except UserCodeError:
        # A framework can be prepared only once the target has imported it.
        if len(more := _meta_contexts()) == len(contexts):
            raise
    return _build(target, options, more)


def _setup_of(built: BuiltTarget) -> Setup:
    parts = _parts_of(built.value)
    model, optimizer = parts.pop("model", None), parts.pop("optimizer", None)
    scheduler = parts.pop("scheduler" if "scheduler" in parts else "lr_scheduler", None)
    if isinstance(scheduler, Mapping):  # as Lightning's configure_optimizers gives it
        scheduler = scheduler.get("scheduler", scheduler)
    for role, value, is_valid in (
        ("model", model, isinstance(model, nn.Module)),
        ("optimizer", optimizer, optimizer is None or hasattr(optimizer, "param_groups")),
        ("scheduler", scheduler, scheduler is None or hasattr(scheduler, "step")),
    ):
        if not is_valid:
            given = "nothing" if value is None else f"a {type(value).__name__}"
            raise TargetError(f"{built.name} gives {given} as the {role}", _HINT)
    return Setup(model, optimizer, scheduler, parts)


def _parts_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return _parts_by_type(list(_items(value)))
    found = (framework.parts_of(value) for framework in FRAMEWORKS if framework.parts_of)
    return next(filter(None, found), {"model": value})


def _items(values: Sequence[Any]) -> Iterator[Any]:
    """Yield a tuple's items, and those of a list of optimizers or the like inside it."""
    for value in values:
        inner = list(value.values()) if type(value) is dict else value
        is_parts = isinstance(inner, list | tuple) and any(map(_role, inner[:8]))
        yield from inner if is_parts else [value]


def _role(value: Any) -> str | None:
    if isinstance(value, nn.Module):
        return "model"
    if hasattr(type(value), "step"):  # the type's, since a config may answer to any name
        if hasattr(value, "param_groups"):
            return "optimizer"
        # GradScaler has a step too.
        if hasattr(value, "optimizer") or hasattr(value, "get_last_lr"):
            return "scheduler"
    return None


def _parts_by_type(items: list[Any]) -> dict[str, Any]:
    """Name the items: the model is the first module that trains, and not a loss or a teacher."""
    by_role: dict[str | None, list[Any]] = {}
    for item in items:
        by_role.setdefault(_role(item), []).append(item)
    optimized = {id(p) for o in by_role.get("optimizer", [])[:1] for p in parameters_of(o)}

    def importance(module: nn.Module) -> tuple[int, bool]:
        parameters = list(module.parameters())
        return sum(id(p) in optimized for p in parameters), any(p.requires_grad for p in parameters)

    if len(models := by_role.get("model", [])) > 1:
        models.sort(key=importance, reverse=True)
    return {
        f"{role or 'item'}_{number}" if number else role or "item": item
        for role, found in by_role.items()
        for number, item in enumerate(found)
    }
