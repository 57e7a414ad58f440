"""Write a checkpoint. Its layout is a stored format, which docs/training.md describes."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import distributed, nn

from trainvet.core.atomic import open_atomically
from trainvet.core.errors import UsageError, error_for, errors_in
from trainvet.setups.setup import UNKNOWN_NAME, Setup, scheduler_name
from trainvet.setups.storable_values import to_plain, to_storable
from trainvet.setups.wrappers import name_unwrapper, unwrap
from trainvet.training.argument_checks import warn
from trainvet.training.schedules import Schedule
from trainvet.training.seeded_sampler import SeededSampler, rank_and_world_size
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
    rank, ranks = rank_and_world_size()
    states: list[Any] = [random_state()] * ranks
    if ranks > 1:
        distributed.all_gather_object(states, states[rank])
    failure: list[Any] = [None]
    try:
        if rank == 0:
            parts = {"optimizer": optimizer, "scheduler": scheduler, "loader": loader}
            values = {"epoch": epoch, "step": step, "metrics": metrics, "settings": settings}
            with errors_in(os.fspath(path)):
                contents = _contents(model, parts, extra_objects(extra), values)
                _write(os.fspath(path), contents | {"rng_states": states})
    except Exception as error:
        failure = [(getattr(error, "code", "io"), f"rank 0 could not save: {error}".rstrip("."))]
        raise
    finally:
        if ranks > 1:
            distributed.broadcast_object_list(failure, src=0)
    if failure[0]:
        raise error_for(*failure[0])
    if rank == 0:
        for text in _timing_warnings(scheduler, loader, to_plain(epoch), to_plain(step)):
            warn(text)


def _timing_warnings(scheduler: Any, loader: Any, epoch: Any, step: Any) -> Iterator[str]:
    """Yield a warning where the loop's count is ahead of the loader's or the scheduler's."""
    order = getattr(loader, "sampler", None)
    order = order if isinstance(order, SeededSampler) else None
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
    return {str(name): part for name, part in (extra or {}).items() if part is not None}


def require_state_dict(name: str, part: object) -> None:
    if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
        hint = (
            "Pass the train loader of make_loaders, over a dataset with indices."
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
    if (optimizer := parts["optimizer"]) is not None:
        header["optimizer"] = type(optimizer).__name__
        names = Setup(model, others=extra).names
        saved_groups = contents["optimizer"].get("param_groups", ())
        for saved, group in zip(saved_groups, optimizer.param_groups, strict=False):
            saved["param_names"] = [names.get(id(p), UNKNOWN_NAME) for p in group["params"]]
    if (scheduler := parts["scheduler"]) is not None:
        header["scheduler"] = scheduler_name(scheduler)
    return contents


def _state_of(part: Any, *path: str) -> Any:
    require_state_dict("/".join(path), part)
    if not isinstance(part, nn.Module):
        return to_storable(part.state_dict(), path)
    plain, state = name_unwrapper(part), part.state_dict()
    kept: Any = OrderedDict((plain(k), to_storable(v, (*path, k))) for k, v in state.items())
    # Layers record their versions here, and load_state_dict migrates by them.
    versions = {plain(name): version for name, version in getattr(state, "_metadata", {}).items()}
    kept._metadata = OrderedDict(to_storable(versions, path))
    return kept


def _write(path: str, contents: dict[str, Any]) -> None:
    with suppress(OSError):  # opening the file gives the reason
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with open_atomically(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            # After a failed write, closing torch's archive fails too, and hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
