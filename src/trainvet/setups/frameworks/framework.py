"""What a framework's module can declare about live objects."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.setups.setup import RunLength, Setup
from trainvet.setups.weight_loader import WeightLoader
from trainvet.setups.weight_match import WeightMatch

TRAINER = "trainer"  # the key of a framework's trainer among a set-up's other parts


class Framework(NamedTuple):
    """Each function gets every set-up, and returns None for those of other frameworks."""

    # Given what a target returned, returns its model, optimizer and scheduler, if it is a trainer.
    parts_of: Callable[[Any], dict[str, Any] | None] | None = None
    # Returns the set-up without the framework's wrappers, and with the way that it steps.
    unwrapped: Callable[[Setup], Setup | None] | None = None
    # Returns the set-up with the layers that the framework would have the model build.
    with_layers: Callable[[Setup, RunLength], Setup | None] | None = None
    # Returns the set-up with the optimizer and the scheduler that the framework would add.
    with_optimizer: Callable[[Setup, RunLength], Setup | None] | None = None
    # Given the weights that were found in a file, returns what would load them.
    loader: Callable[[Checkpoint, WeightMatch, Setup], WeightLoader | None] | None = None
    # Given the weights as loaded, returns why the saved optimizer cannot be judged.
    why_no_resume: Callable[[Checkpoint, WeightMatch, Setup], str | None] | None = None
    # Returns a context in which the framework can build models on the meta device.
    on_meta: Callable[[], AbstractContextManager[None] | None] | None = None


def is_instance(value: object, module: str, name: str) -> bool:
    """Return `isinstance(value, module.name)`. Nothing can be one if the module is not imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
