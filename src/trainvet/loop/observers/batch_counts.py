"""How many batches each rank has in an epoch.

They are counted before the first backward pass, since a run with unequal numbers may hang later.
No collective is safe here, so each rank leaves a file. Once that pass has averaged the gradients,
the files of all ranks on this machine are there.
"""

import pickle
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from trainvet.loaders.probes.batch_counts import BatchCount, RankCounts
from trainvet.loaders.running_script import count_briefly
from trainvet.loop.events import Backward, Pass
from trainvet.loop.last_batch import may_leave_out_batches
from trainvet.loop.observer import Observer
from trainvet.loop.ranks.parallelism import is_shard, parallelism_of
from trainvet.loop.recording.recorder import Recorder
from trainvet.user_code.random_state import fork_random_state


class BatchCounts(Observer):
    """Counts the batches. If ranks differ, `before_hang` is called at their last common one."""

    codes = ("uneven-ranks",)

    def __init__(self, recorder: Recorder, folder: str, before_hang: Callable[[], object]) -> None:
        self._recorder, self._folder, self._before_hang = recorder, Path(folder), before_hang
        self._pass: Pass | None = None  # the first that is trained on
        self._may_end_together = True
        self._counts: dict[int, BatchCount] = {}

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        recorder = self._recorder
        if self._pass or recorder.world_size < 2 or not backward.batches:
            return
        self._pass = backward.batches[0].of
        wrappers = parallelism_of(recorder.parts.models).wrappers
        is_synchronised = bool(wrappers) or any(map(is_shard, recorder.parts.parameters))
        # Which of several loaders ends the epoch is not known.
        is_zipped = len({batch.of for batch in backward.batches}) > 1
        may_leave = is_zipped or may_leave_out_batches(self._pass.site)
        has_join = any(wrapper._join_config.enable for wrapper in wrappers)
        self._may_end_together = may_leave or has_join or not is_synchronised
        with fork_random_state(None):
            own = count_briefly(self._pass.loader)
        part = self._folder / f"batches-{recorder.rank}.part"
        part.write_bytes(pickle.dumps({recorder.rank: own}))
        part.replace(part.with_suffix(".count"))

    def after_backward(self, backward: Backward) -> None:
        counts = None if self._may_end_together else self.counts
        if self._pass and counts and self._pass.batches == counts.batches_before_hang:
            self._before_hang()

    @property
    def counts(self) -> RankCounts | None:
        """None unless this is one of several ranks, and has trained on a loader."""
        if self._pass is None:
            return None
        recorder, loader = self._recorder, self._pass.loader
        if len(self._counts) < recorder.world_size:
            for path in self._folder.glob("batches-*.count"):
                self._counts |= pickle.loads(path.read_bytes())
        name = next(iter(recorder.names.of(loader)), "the train loader")
        return RankCounts(
            dict(self._counts), recorder.world_size, name, False, self._may_end_together
        )
