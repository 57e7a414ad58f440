"""The order of an epoch's samples, and the position in it. Pickles name this module."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import distributed
from torch.utils.data import DistributedSampler, Sampler

from trainvet.core.validation import require_int
from trainvet.training import framework_wrappers
from trainvet.user_code.random_state import seeds_for


def rank_and_world_size() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


@dataclass(eq=False)
class SeededOrder(Sampler[int]):
    """The sampler of val and test, and the base of train's."""

    size: int
    seed: int
    shuffle: bool
    is_train: bool
    epoch: int = 0
    used: int = 0  # samples of this epoch, over all ranks
    open_pass: object = None  # a token of the pass that moves the position
    is_abandoned: bool = False  # the open pass's iterator is gone, as after a `break`
    was_epoch_set: bool = False
    was_resumed: bool = False

    @property
    def shard(self) -> tuple[int, int]:
        return rank_and_world_size() if self.is_train else (0, 1)

    def _shard_for_caller(self) -> tuple[int, int]:
        return (0, 1) if framework_wrappers.caller_splits_batches() else self.shard

    def __len__(self) -> int:
        return self.size // self._shard_for_caller()[1]

    def __iter__(self) -> Iterator[int]:
        """Yield an epoch's indices and advance, for code that builds its own DataLoader."""
        if framework_wrappers.caller_is_preparing():
            yield from self.remaining()
        elif self.is_train and (prepared := framework_wrappers.calling_pass()):
            self.begin_pass()
            # After skip_first_batches, the loop's set_epoch reaches only accelerate's count.
            if prepared.number > self.epoch and not (self.was_epoch_set or self.was_resumed):
                self.move_to(prepared.number)
            self.open_pass = prepared
            yield from self.remaining()
        else:
            self.begin_pass()
            indices = self.remaining()
            self.next_epoch()
            yield from indices

    def __getstate__(self) -> dict[str, Any]:
        # accelerate's pass cannot be pickled.
        return vars(self) | {"open_pass": self.open_pass and object()}

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, or the rest of it if the run was resumed in its middle."""
        if framework_wrappers.caller_counts_passes():  # a framework's count ignores a resume
            if epoch == self.epoch and self._was_previewed:
                self.move_to(epoch)
            return
        epoch, self.was_epoch_set = require_int("epoch", epoch, 0), True
        if self.is_train and (epoch != self.epoch or self.open_pass is not None):
            self.move_to(epoch)

    @property
    def _was_previewed(self) -> bool:
        """Whether a pass was left before a framework began its own, as to look at a batch."""
        is_own = isinstance(self.open_pass, framework_wrappers.PreparedPass)
        return self.open_pass is not None and not is_own and not self.was_resumed

    def move_to(self, epoch: int, used: int = 0) -> None:
        self.epoch, self.used, self.open_pass, self.is_abandoned = epoch, used, None, False

    def next_epoch(self) -> None:
        self.move_to(self.epoch + 1 if self.is_train else self.epoch)  # validation always repeats

    def begin_pass(self) -> object:
        if self.open_pass is not None:  # the one before was left early
            self.next_epoch()
        self.open_pass = object()
        return self.open_pass

    def remaining(self) -> Iterator[int]:
        rank, ranks = self._shard_for_caller()
        # NumPy promises that RandomState's stream never changes; torch.randperm does not.
        generator = np.random.RandomState(seeds_for("order", self.seed, self.epoch))
        order = generator.permutation(self.size) if self.shuffle else np.arange(self.size)
        left = order[self.used :]
        # Equal shares, or one rank would wait for ever for another's last step.
        return map(int, left[: len(left) // ranks * ranks][rank::ranks])


class SeededSampler(SeededOrder, DistributedSampler[int]):
    """Train's sampler. Lightning would split any other class among the ranks a second time."""

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.shard[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.shard[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)
