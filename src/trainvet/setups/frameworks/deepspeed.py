"""DeepSpeed's `load_checkpoint`, which takes flat pieces of the weights and the optimizer state."""

from dataclasses import replace
from typing import Any

from torch import nn

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.core.tree import Fields, Items, Path
from trainvet.setups.frameworks.framework import Framework
from trainvet.setups.groups import Shape
from trainvet.setups.setup import Setup
from trainvet.setups.weight_loader import WeightLoader
from trainvet.setups.weight_match import Converted, WeightMatch


def _engine_states(checkpoint: Checkpoint) -> dict[Path, Fields]:
    """Return the contents of each file that DeepSpeed wrote."""
    return {
        path: node
        for path, node, _ in checkpoint.groups
        if isinstance(node, Fields) and "ds_version" in node
    }


def _full_shapes(state: Fields) -> dict[str, Shape]:
    """Return the parameters' shapes before ZeRO partitioned them."""
    groups = state.get("param_shapes")
    tables = [
        *(groups.nodes if isinstance(groups, Items) else ()),
        state.get("frozen_param_shapes"),
    ]
    shapes: dict[str, Any] = {
        str(name): tuple(size.nodes)
        for table in tables
        if isinstance(table, Fields)
        for name, size in table.entries()
        if isinstance(size, Items) and all(type(length) is int for length in size.nodes)
    }
    tied = shared.entries() if isinstance(shared := state.get("shared_params"), Fields) else ()
    return shapes | {str(name): shapes[str(to)] for name, to in tied if str(to) in shapes}


class LoadCheckpoint(WeightLoader):
    name = "DeepSpeed's load_checkpoint"
    assumptions = (
        "DeepSpeed has the saved ZeRO stage and number of ranks. To load without it, convert the "
        "folder with zero_to_fp32.py.",
    )
    shape_hint = "DeepSpeed refuses these. Build the model at the saved size."

    def __init__(self, model: nn.Module, found: WeightMatch, state: Fields) -> None:
        super().__init__(model, unwraps=True)
        # Under ZeRO-3 the state dict has empty placeholders, which no rename makes loadable.
        self.partitioned = {
            name: Converted(shape)
            for name, shape in _full_shapes(state).items()
            if name in found.saved and found.saved_shape(name) == (0,)
        }
        self.suggests_renames = not self.partitioned

    def load(self, match: WeightMatch) -> WeightMatch:
        return super().load(replace(match, saved=match.saved | self.partitioned))


def _loader(checkpoint: Checkpoint, found: WeightMatch, setup: Setup) -> WeightLoader | None:
    if not (checkpoint.is_folder and found.path[-1:] == ("module",)):
        return None
    state = _engine_states(checkpoint).get(found.path[:-1])
    return None if state is None else LoadCheckpoint(setup.model, found, state)


def _why_no_resume(checkpoint: Checkpoint, loaded: WeightMatch, setup: Setup) -> str | None:
    # Without ZeRO or mixed precision, `optimizer` is torch's own state dict.
    wrapped = [o.path for o in checkpoint.structure.optimizers if o.path[-1:] != ("optimizer",)]
    files = _engine_states(checkpoint) if wrapped else {}
    if any(path[: len(file)] == file for path in wrapped for file in files):
        return "DeepSpeed has flattened the optimizer's state, and only it can load that"
    return None


FRAMEWORK = Framework(loader=_loader, why_no_resume=_why_no_resume)
