"""The change of each layer, from the changes of its tensors."""

import math
from dataclasses import dataclass

from trainvet.commands.diff.differences import Differences
from trainvet.core.text import natural_sorted


@dataclass(slots=True)
class LayerChange:
    name: str
    rel_l2: float | None = None  # the largest of its changed parameters that were not all zero
    non_finite: int = 0  # of its buffers too
    from_zero: int = 0  # parameters that were all zero, for which no change is relative
    buffers: int = 0  # that changed
    unmeasured: int = 0  # parameters of another shape, or that were not read
    has_old_non_finite: bool = False  # NaN or Inf that is the same in both


def changes_by_layer(found: Differences) -> list[LayerChange]:
    """Return the layers by name, or none if none changed. Unchanged ones show what was frozen."""
    layers: dict[str, LayerChange] = {}
    tensors = found.tensors
    for number in tensors.changed:
        role, change = tensors.roles[number], tensors.change(number)
        if role.is_counter or (name := role.layer(change.path)) is None:
            continue
        layer = layers.setdefault(name, LayerChange(name))
        layer.non_finite += change.non_finite
        if role.kind != "parameter":
            layer.buffers += 1
        elif change.is_from_zero:
            layer.from_zero += 1
        elif change.rel_l2 is not None and math.isfinite(change.rel_l2):
            layer.rel_l2 = max(layer.rel_l2 or 0, change.rel_l2)
    if not layers:
        return []
    unmeasured, non_finite_in_both = set(tensors.unmeasured), set(tensors.non_finite_in_both)
    for number, (path, role) in enumerate(zip(tensors.paths, tensors.roles, strict=True)):
        is_learned = role.kind == "parameter" and not role.is_counter
        if is_learned and (name := role.layer(path)) is not None:
            layer = layers.get(name) or layers.setdefault(name, LayerChange(name))
            layer.unmeasured += number in unmeasured
            layer.has_old_non_finite |= number in non_finite_in_both
    return [layers[name] for name in natural_sorted(layers)]
