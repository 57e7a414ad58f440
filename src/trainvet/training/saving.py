"""Write a checkpoint. Its layout is a stored format, which docs/training.md describes."""

import os
import sys
import traceback
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import distributed, nn
from torch.optim.lr_scheduler import LRScheduler

from trainvet.core.atomic import open_atomically
from trainvet.core.errors import TrainvetError, UsageError, error_for, errors_in
from trainvet.setups.building import unwrapped_setup
from trainvet.setups.setup import UNKNOWN_NAME, Setup, scheduler_name
from trainvet.setups.storable_values import to_plain, to_storable
from trainvet.setups.wrappers import name_unwrapper, unwrap
from trainvet.training.argument_checks import warn
from trainvet.training.loader_position import Position
from trainvet.training.loader_state import loader_state, rank_loader_name, resume_warnings
from trainvet.training.schedules import Schedule
from trainvet.training.seeded_sampler import rank_and_world_size
from trainvet.user_code.random_state import random_state

FORMAT = 1


def save(
    path: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    loader: Any = None,
    extra: Mapping[str, Any] | None = None,
    epoch: int | None = None,
    step: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    settings: Any = None,
) -> None:
    """Write all that `resume` needs. If it fails, the previous file at `path` is left intact.

    Under torch.distributed every rank calls this. Rank 0 writes, and all return or raise together.

    Args:
        path: The file to write. Its folder is created if needed.
        model, optimizer, scheduler: The objects whose state dicts are saved.
        loader: The train loader of `make_loaders`, whose position is saved.
        extra: Other objects with a state dict, by name, such as a GradScaler.
        epoch, step, metrics, settings: Saved as plain values, which `resume` returns.
    """
    path, loader = os.fspath(path), loader_state(loader)
    with errors_in(path), _failing_together():
        position = None if loader is None else _state_of(loader, "loader")
    # After the loader's state, since a StatefulDataLoader may draw a seed to give it.
    positions, random_states = zip(*_gather((position, random_state())), strict=True)
    is_writer = rank_and_world_size()[0] == 0
    with errors_in(path), _failing_together():
        if is_writer:
            parts = {"optimizer": optimizer, "scheduler": scheduler}
            values = {"epoch": epoch, "step": step, "metrics": metrics, "settings": settings}
            contents = _contents(model, parts, extra_objects(extra), values)
            if loader is not None:
                contents["loader"] = position
            if loader is not None and not isinstance(loader, Position):  # each rank has its own
                for rank, state in enumerate(positions[1:], 1):
                    contents.setdefault("extra", {})[rank_loader_name(rank)] = state
            _write(path, contents | {"rng_states": list(random_states)})
    if is_writer:
        timing = _timing_warnings(scheduler, loader, to_plain(epoch), to_plain(step))
        for text in (*resume_warnings(loader, position, to_plain(epoch)), *timing):
            warn(text)


def _gather(value: Any) -> list[Any]:
    """Return the value of each rank."""
    values = [value] * rank_and_world_size()[1]
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


@contextmanager
def _failing_together() -> Iterator[None]:
    """Raise on every rank if the block fails or is interrupted on one."""
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, TrainvetError) else "io"
        reason = str(error) if isinstance(error, Exception) else "it was interrupted"
        with suppress(RuntimeError):  # the other ranks may be gone, after the same Ctrl-C
            _gather((code, f"rank {rank_and_world_size()[0]} could not save: {reason}".rstrip(".")))
        raise
    for failure in filter(None, _gather(None)):
        raise error_for(*failure)


def _timing_warnings(scheduler: Any, loader: Any, epoch: Any, step: Any) -> Iterator[str]:
    """Yield a warning where the loop's count is ahead of the loader's or the scheduler's."""
    order = loader.order if isinstance(loader, Position) else None
    if order and order.is_abandoned and not order.was_epoch_set and epoch == order.epoch + 1:
        yield (
            "The loader's pass was left early, and a resumed run goes on with the rest of it. If "
            "the loop ends its epochs that way, start each with loader.sampler.set_epoch(epoch)."
        )
    if not isinstance(scheduler, Schedule):
        return
    if scheduler.unit == "epoch" and order and order.used:  # mid-epoch, `epoch` may count from 1
        return
    if (step if scheduler.unit == "step" else epoch) == scheduler.last_epoch + 1:
        yield (
            f"The schedule is one {scheduler.unit} behind the {scheduler.unit} that was saved. "
            "If scheduler.step() is yet to come, a resumed run misses it: save after it."
        )


def extra_objects(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `extra` without the Nones, such as the scaler of a run with no mixed precision."""
    if not isinstance(extra, Mapping | None):
        hint = "Pass extra={'scaler': scaler}."
        raise UsageError("extra must be a mapping from name to object", hint)
    return {str(name): loader_state(p) for name, p in (extra or {}).items() if p is not None}


def require_state_dict(name: str, part: object) -> None:
    if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
        hint = (
            "Pass the train loader of make_loaders, over a dataset with indices, or torchdata's "
            "StatefulDataLoader."
            if name == "loader"
            else "It needs state_dict() and load_state_dict(). Plain values go in metrics."
        )
        raise UsageError(f"{name} is a {type(part).__name__}, with no state", hint)


def _contents(
    model: nn.Module, parts: dict[str, Any], extra: Mapping[str, Any], values: dict[str, Any]
) -> dict[str, Any]:
    header: dict[str, Any] = {"format": FORMAT}
    contents = {"trainvet": header}
    contents |= {name: to_plain(value) for name, value in values.items() if value is not None}
    contents["model"] = _state_of(unwrap(model), "model")
    contents |= {name: _state_of(part, name) for name, part in parts.items() if part is not None}
    if extra:
        contents["extra"] = {name: _state_of(part, "extra", name) for name, part in extra.items()}
    own = unwrapped_setup(Setup(model, parts["optimizer"], parts["scheduler"], extra))
    if (optimizer := parts["optimizer"]) is not None:
        header["optimizer"], names = type(own.optimizer).__name__, own.names
        saved_groups = contents["optimizer"].get("param_groups", ())
        for saved, group in zip(saved_groups, optimizer.param_groups, strict=False):
            saved["param_names"] = [names.get(id(p), UNKNOWN_NAME) for p in group["params"]]
    if own.scheduler is not None:
        header["scheduler"] = scheduler_name(own.scheduler)
    return contents


def _state_of(part: Any, *path: str) -> Any:
    require_state_dict("/".join(path), part)
    if isinstance(part, LRScheduler):
        return to_storable(_without_anneal_func(part.state_dict()), path)
    if not isinstance(part, nn.Module):
        return to_storable(part.state_dict(), path)
    plain, state = name_unwrapper(part), part.state_dict()
    kept: Any = OrderedDict((plain(k), to_storable(v, (*path, k))) for k, v in state.items())
    # Layers record their versions here, and load_state_dict migrates by them.
    versions = {plain(name): version for name, version in getattr(state, "_metadata", {}).items()}
    kept._metadata = OrderedDict(to_storable(versions, path))
    return kept


def _without_anneal_func(state: Any) -> Any:
    """Leave out the function in the state of torch 2.3's OneCycleLR. The live one has its own."""
    kept = {key: value for key, value in state.items() if key != "anneal_func"}
    if "_schedulers" in kept:
        kept["_schedulers"] = list(map(_without_anneal_func, kept["_schedulers"]))
    return kept


def _write(path: str, contents: dict[str, Any]) -> None:
    with suppress(OSError):  # opening the file gives the reason
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    handled = sys.exception()  # the caller may be saving because of an exception
    with open_atomically(path) as file:
        try:
            torch.save(contents, file)
        except BaseException as error:
            # torch's writer ends its archive when freed, and aborts if the file is closed by then.
            traceback.clear_frames(error.__traceback__)
            # After a failed or interrupted write, closing the archive fails too and hides why.
            cause = error.__context__
            if isinstance(error, RuntimeError) and cause is not None and cause is not handled:
                raise cause from None
            raise
