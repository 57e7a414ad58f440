"""Run the real `load_state_dict` on a copy of the model, with tensors that have no values.

Layers translate keys as they load: weight_norm takes its older names, a quantization observer
takes the saved size, and a model may have hooks of its own.
"""

import gc
import traceback
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from trainvet.core.tensor import Tensor
from trainvet.findings import Skipped
from trainvet.setups.groups import shape_of
from trainvet.setups.model_copy import copy_on_meta
from trainvet.setups.side_effects import without_side_effects
from trainvet.setups.weight_match import Converted, WeightMatch, state_dict_of
from trainvet.user_code.tracebacks import Failure

# `WeightMatch` knows what these do.
_USUAL_LOADING = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)
_LAST_HOOK = -1  # an id that torch gives to no hook


def meta_state(match: WeightMatch) -> dict[str, Any]:
    """Return the file's state dict, with a meta tensor for each of its tensors."""

    def on_meta(node: Tensor) -> torch.Tensor:
        dtype = getattr(torch, node.dtype, None) if node.element.kind != "quantized" else None
        return torch.empty(node.shape, dtype=dtype, device="meta")

    return {name: on_meta(n) if isinstance(n, Tensor) else n for name, n in match.saved.items()}


def after_load_hooks(model: nn.Module, match: WeightMatch) -> WeightMatch:
    if match.is_complete or not (_has_hooks(model) or _overrides_loading(model)):
        return match
    kinds = dict.fromkeys(map(type, model.modules()))
    if reason := next(filter(None, map(_why_not_copyable, kinds)), None):
        return replace(match, skipped=(Skipped("the model's load hooks", reason),))
    results, failures = [], []
    # The reader leaves out the layers' versions, so both an old file and a current one are tried.
    for versions in (None, getattr(state_dict_of(model, with_versions=True), "_metadata", None)):
        try:
            with without_side_effects():
                results.append(_load_into_copy(model, match, versions))
        except Exception as error:
            failures.append(Failure.of(error))
        if results and results[-1].is_complete:
            break
        gc.collect(1)  # the copy, whose hooks refer to it
    if not results:
        reason = f"without values, loading raised {failures[0].text[:200]}"
        return replace(match, skipped=(Skipped("the model's load hooks", reason),))
    return min(results, key=lambda m: len(m.missing) + len(m.unexpected) + len(m.mismatched))


def _has_hooks(model: nn.Module) -> bool:
    children = (child for child in model._modules.values() if child is not None)
    return bool(
        model._load_state_dict_pre_hooks
        or model._load_state_dict_post_hooks
        or type(model)._load_from_state_dict not in _USUAL_LOADING
        or any(map(_has_hooks, children))
    )


def _overrides_loading(model: nn.Module) -> bool:
    is_own = type(model).load_state_dict is not nn.Module.load_state_dict
    return is_own or "load_state_dict" in vars(model)


def _why_not_copyable(kind: type[nn.Module]) -> str | None:
    if issubclass(kind, torch.jit.ScriptModule):
        return "a scripted module cannot be copied without its values"
    if any(base.__module__.startswith("torch.distributed.fsdp") for base in kind.__mro__):
        return "FSDP's need every rank"
    return None


def _load_into_copy(model: nn.Module, match: WeightMatch, versions: Any) -> WeightMatch:
    copy = copy_on_meta(model)
    arrived: dict[str, Any] = {}  # the shape that reached each key, or None if it was accepted
    reports: list[list[str]] = []  # torch's own lists: missing keys, unexpected keys and errors

    def record(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        reports[:] = rest[2:5]
        for name, own in (*module._parameters.items(), *module._buffers.items()):
            if own is not None and isinstance(value := state.get(prefix + name), torch.Tensor):
                fits = shape_of(own) in (None, shape_of(value))
                arrived[prefix + name] = None if fits else shape_of(value)
                state[prefix + name] = value if fits else own  # or torch would raise

    for module in copy.modules():
        module._load_state_dict_pre_hooks[_LAST_HOOK] = partial(record, module)
        vars(module)["set_extra_state"] = lambda state: None  # which would need its values
    own_keys = {name: entry.key for name, entry in match.live.items()}
    state: Any = OrderedDict((own_keys.get(n, n), v) for n, v in meta_state(match).items())
    state._metadata = versions
    if _overrides_loading(copy):
        missing, unexpected = _load_by_override(copy, state, reports)
    else:
        missing, unexpected, errors = [], [], list[str]()
        _load_layers(copy, state, "", versions or {}, (missing, unexpected, errors))
        if errors:
            raise RuntimeError(errors[0])
    return _as_match(match, arrived, set(missing), unexpected)


def _load_by_override(
    model: nn.Module, state: dict[str, Any], reports: list[list[str]]
) -> tuple[list[str], list[str]]:
    """Return the missing and the unexpected keys. The layers put torch's lists in `reports`."""
    try:
        model.load_state_dict(state)  # without `strict`, which an override need not take
    except RuntimeError as error:
        # A strict load raises at its very end, when the lists are complete.
        last = list(traceback.walk_tb(error.__traceback__))[-1][0]
        is_at_end = last.f_code is nn.Module.load_state_dict.__code__
        if not is_at_end or len(reports[2]) > sum(map(bool, reports[:2])):
            raise
    return reports[0], reports[1]


def _load_layers(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    versions: dict[str, Any],
    reports: tuple[list[str], list[str], list[str]],
) -> None:
    """The loop of torch's `load_state_dict`, which would search all the keys for each child."""
    module._load_from_state_dict(state, prefix, versions.get(prefix[:-1], {}), True, *reports)
    by_child: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        child, dot, _ = key[len(prefix) :].partition(".")
        if dot and key.startswith(prefix):
            by_child.setdefault(child, {})[key] = value
    for name, layer in module._modules.items():
        if layer is not None:
            _load_layers(layer, by_child.pop(name, {}), f"{prefix}{name}.", versions, reports)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, _IncompatibleKeys(*reports[:2]))


def _as_match(
    match: WeightMatch, arrived: dict[str, Any], missing: set[str], unexpected: list[str]
) -> WeightMatch:
    live, saved = dict(match.live), {}
    for name, entry in match.live.items():
        if entry.key in missing:
            continue
        if entry.key not in arrived and name not in match.saved:
            del live[name]  # a hook has said that it need not be saved
            continue
        shape = entry.shape if arrived.get(entry.key) is None else arrived[entry.key]
        is_unchanged = name in match.saved and match.saved_shape(name) == shape
        saved[name] = match.saved[name] if is_unchanged else Converted(shape)
    saved |= {name: match.saved.get(name) for name in unexpected if name not in live}
    return replace(match, live=live, saved=saved)
