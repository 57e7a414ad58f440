"""What happens in a training loop, as records.

The records that are kept hold no tensor of a step, since that would keep its graph alive.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainvet.loop.frames import Site


class Timing(NamedTuple):
    waited: float  # seconds
    at: float  # when the batch came, by a clock that leaves out trainvet's own work


@dataclass(eq=False)
class Pass:
    """One iteration over a DataLoader."""

    loader: Any
    site: Site  # of its first batch
    first_step: int
    length: int | None  # the loader's
    is_for_test: bool = False  # it runs under a function called `test`, as a Trainer's
    timings: list[Timing] = field(default_factory=list)  # of each batch that it has given
    forwards: int = 0  # calls of a model on them
    forwards_in_training: int = 0  # those in train mode with gradients
    is_training: bool = False  # a backward pass or an update has followed one of its batches
    is_learnt_from: bool = False  # an update has applied their gradients
    is_open: bool = True
    is_exhausted: bool = False  # it has raised StopIteration, and was not left by `break`
    was_cut: bool = False

    @property
    def batches(self) -> int:
        return len(self.timings)

    @property
    def is_evaluation(self) -> bool:
        # One call as in training may only be waiting for its backward pass.
        is_over = self.is_exhausted or self.batches > 1 or not self.forwards_in_training
        return self.forwards > 0 and not self.is_training and is_over


@dataclass(eq=False)
class Batch:
    of: Pass
    number: int  # in its pass
    samples: tuple[Any, ...] | None  # dataset indices, or None for a stream
    size: int | None
    is_shortened: bool = False  # by a rehearsal, to the size of the loader's last batch

    @property
    def at(self) -> float:
        return self.of.timings[self.number].at


@dataclass(eq=False)
class Forward:
    """The outermost call of a module that has parameters. Do not keep it: it holds the inputs."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_grad: bool


class Op(NamedTuple):
    """A call of a torch function or tensor method, but not the calls that it makes itself."""

    name: str  # such as "cross_entropy", "add_" or "__getitem__"; "data" for that attribute
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def is_loss(self) -> bool:
        return self.name.endswith("_loss") or "cross_entropy" in self.name or self.name == "kl_div"

    @property
    def acts_as_in_training(self) -> bool:
        """Whether it drops values at random, or updates running statistics."""
        if "dropout" in self.name:
            is_on = self.argument(2, "training", self.kwargs.get("train"))
            return bool(is_on and self.argument(1, "p"))
        if self.name == "batch_norm":
            return bool(self.argument(5, "training")) and self.args[1] is not None
        if self.name == "scaled_dot_product_attention":
            return bool(self.argument(4, "dropout_p"))
        return False


@dataclass(eq=False)
class Backward:
    step: int
    site: Site
    batches: tuple[Batch, ...]
    loss: float | None  # without a scaler's factor; None if it is no scalar
    scale: float  # a scaler's factor, or 1
    reaches_inputs: bool = False  # it gives gradients to more than parameters, as an attack does
    applied_at: int | None = None  # the first step that used any of its gradients
    is_discarded: bool = False  # all of its gradients were cleared before that

    @property
    def has_bad_loss(self) -> bool:
        return not math.isfinite(self.loss or 0)


@dataclass(eq=False)
class Update:
    """A step of an optimizer, or one that a scaler skipped."""

    step: int
    site: Site
    optimizer: Any  # None where the script changes the weights by hand
    parameters: list[Tensor]  # those that have a gradient
    lrs: list[float | None]  # for each parameter group
    backwards: list[Backward]  # all since the update before, of whichever optimizer
    has_scaler: bool
    is_skipped: bool = False
    applied: list[Backward] = field(default_factory=list)  # whose gradients it uses
    discarded: list[Backward] = field(default_factory=list)  # whose gradients were cleared by then
    gradient_norm: float = 0.0  # before clipping, and without a scaler's factor
    # Parameters whose gradient holds a part that an earlier step has used, and that step.
    stale: list[Tensor] = field(default_factory=list)
    stale_from: int | None = None

    @property
    def loss(self) -> float | None:
        """The sum of the losses whose gradient it applies."""
        losses = [backward.loss for backward in self.applied if backward.loss is not None]
        return sum(losses) if losses else None

    @property
    def lr(self) -> float | None:
        """The highest rate of any parameter group."""
        return max((lr for lr in self.lrs if lr is not None), default=None)
