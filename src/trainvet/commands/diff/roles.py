"""What each compared tensor is for. Only parameters say how much a layer has learned."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Literal, NamedTuple

from trainvet.conventions.checkpoint_structure import Structure
from trainvet.core.paths import key_text, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path

Kind = Literal["parameter", "other", "optimizer"]
KINDS: tuple[Kind, ...] = ("parameter", "other", "optimizer")  # in the order of the report


class Role(NamedTuple):
    """Most tensors share one of a few, since the rest follows from their paths."""

    kind: Kind
    is_counter: bool = False  # such as num_batches_tracked, whose change means nothing
    has_layer: bool = False  # as a parameter or a buffer has
    stated_layer: str | None = None  # if the path does not tell
    parameter: str | None = None  # of an optimizer state, if it is known
    optimizer: Path | None = None  # of that state, if there are several

    def layer(self, path: Path) -> str | None:
        if not self.has_layer or self.stated_layer is not None:
            return self.stated_layer
        return _layer(path[:-1], key_text(path[-1])) if path else ""

    def label(self, path: Path) -> str | None:
        """Return a better name than the path, if there is one."""
        if not self.parameter:
            return None
        label = f"{key_text(path[-1])} of {self.parameter}"
        return label if self.optimizer is None else f"{path_text(self.optimizer)}: {label}"


def find_roles(
    structure: Structure, paths: Sequence[Path], tensors: Sequence[Tensor]
) -> Iterator[Role]:
    """Yield the role of each. Without a model, any tensor ranks as a parameter."""
    state_dicts = {repr(w.path): w for w in structure.weights if not w.stated_paths}
    in_modules = {
        repr(path): (_layer(weights.path, name), name in weights.buffers)
        for weights in structure.weights
        for name, path in (weights.stated_paths or {}).items()
    }
    has_model, has_optimizers = bool(structure.weights), bool(structure.optimizers)
    for parent, siblings in groupby(zip(paths, tensors, strict=True), lambda pair: pair[0][:-1]):
        weights = state_dicts.get(repr(parent))
        optimizer = structure.optimizer_at(parent) if has_optimizers else None
        for path, tensor in siblings:
            is_counter = tensor.element.kind == "int" and tensor.size == 1
            if optimizer:
                owner = optimizer.path if len(structure.optimizers) > 1 else None
                is_step = is_counter or path[-1] == "step"
                yield Role("optimizer", is_step, False, None, structure.parameter_at(path), owner)
            elif weights and path[-1] in weights.tensors:
                yield _in_model(is_counter, path[-1] in weights.buffers)
            elif in_modules and repr(path) in in_modules:
                layer, is_buffer = in_modules[repr(path)]
                yield _in_model(is_counter, is_buffer)._replace(stated_layer=layer)
            else:
                yield _outside_model(is_counter, has_model)


@cache
def _in_model(is_counter: bool, is_buffer: bool) -> Role:
    return Role("other" if is_buffer or is_counter else "parameter", is_counter, has_layer=True)


@cache
def _outside_model(is_counter: bool, has_model: bool) -> Role:
    return Role("other" if has_model else "parameter", is_counter, has_layer=not has_model)


def _layer(parent: Path, name: str) -> str:
    return path_text((*parent, name.rpartition(".")[0] or name))
