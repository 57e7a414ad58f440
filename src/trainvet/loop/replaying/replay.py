"""A recorder with all that a replay needs, in one start of the script."""

from dataclasses import replace
from typing import NoReturn

from torch import Tensor

from trainvet.launch.job import Link
from trainvet.loop.cut import Cut
from trainvet.loop.events import Backward, Pass
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.incidents.loading import load_steps
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.replaying.batches.loaders import Loaders
from trainvet.loop.replaying.batches.stored import StoredBatches
from trainvet.loop.replaying.outcome import Replayed
from trainvet.loop.replaying.progress import Progress
from trainvet.loop.replaying.replayer import Replayer
from trainvet.loop.replaying.search import Search
from trainvet.loop.replaying.state import ScriptState
from trainvet.loop.replaying.trials import Answer, History
from trainvet.user_code.tracebacks import Failure

_MAX_STEPS = 10_000


class Replay:
    """One start of the script. Ranks get the same batches, so they make the same trials."""

    def __init__(
        self, recorder: Recorder, link: Link, incident: Incident, history: History
    ) -> None:
        assert incident.folder
        self.recorder, self._link, self._folder = recorder, link, incident.folder
        steps = load_steps(self._folder)
        own = [incident.rank] if incident.rank in steps else sorted(steps)
        ranks = {rank: StoredBatches(*steps[rank]) for rank in own}
        self._loaders = loaders = Loaders(recorder, list(ranks.values()))
        self._state = ScriptState(self._folder, recorder.parts)
        search = Search(incident, ranks, recorder.shown_path)
        if not loaders.are_used:
            recorder.add(search.data)
        self._progress = Progress(recorder, search, loaders, history, self._answer)
        self._replayer = Replayer(
            recorder, incident, loaders, self._progress, self._state, self._give_up
        )
        recorder.add(_Cut(recorder, link, loaders))

    def end(self, error: BaseException | None) -> None:
        """Answer, unless this process never came to the step's data, as a launcher does not."""
        recorder = self.recorder
        if recorder.backwards or (recorder.parts.called and (error or self._progress.trial)):
            self._replayer.end(error)
            if error and not self._loaders.are_known:
                return
            self._progress.choose()
            self._give_up(self._progress.history, Failure.of(error) if error else None)

    def _give_up(self, history: History | None = None, failure: Failure | None = None) -> NoReturn:
        if self._state.mismatch or not self._loaders.are_known:
            self._link.finish(self._state.mismatch or self._loaders.mismatch(self._folder))
        self._answer(self._progress.result_so_far(), history, failure)

    def _answer(
        self, result: Replayed, history: History | None = None, failure: Failure | None = None
    ) -> NoReturn:
        self._replayer.tracing.stop()
        misfits = self._state.loaded.misfits if self._state.loaded else ()
        self._link.claim(self.recorder.rank, self.recorder.world_size)
        self._link.finish(Answer(replace(result, misfits=tuple(misfits)), history, failure))


class _Cut(Cut):
    """Cuts validation and other stages short, and leaves it to the trials when to stop."""

    def __init__(self, recorder: Recorder, link: Link, loaders: Loaders) -> None:
        super().__init__(
            recorder,
            steps=_MAX_STEPS,
            full_epochs=False,
            is_satisfied=lambda: False,
            on_change=link.mark_rehearsed,
            on_stop=lambda reason: None,
        )
        self._loaders = loaders

    def cuts(self, pass_: Pass) -> bool:
        return self._loaders.part_of(pass_) is None and super().cuts(pass_)

    def updates_left(self, pass_: Pass) -> int:
        return pass_.first_step + 3 - self._recorder.step

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        self._on_change()
