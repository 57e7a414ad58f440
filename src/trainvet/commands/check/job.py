"""The part of `check` that runs inside the script's process."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NoReturn

from trainvet.commands.check.bad_step import BadStepKeeper

if TYPE_CHECKING:
    from trainvet.launch.job import Link
    from trainvet.loop.rehearsal import Rehearsal


@dataclass
class CheckJob:
    folder: str
    steps: int
    full_epochs: bool
    rehearsal: Rehearsal = field(init=False)
    keeper: BadStepKeeper = field(init=False)
    _link: Link = field(init=False)

    def start(self, link: Link) -> None:
        from trainvet.loop.observers.batch_counts import BatchCounts
        from trainvet.loop.recording.linked import linked_recorder
        from trainvet.loop.rehearsal import Rehearsal

        self._link = link
        recorder = linked_recorder(self.folder, link)
        self.rehearsal = Rehearsal(
            recorder, link, steps=self.steps, full_epochs=self.full_epochs, on_stop=self._answer
        )
        recorder.add(BatchCounts(recorder, link.scratch_folder(), self._answer))
        self.keeper = BadStepKeeper(recorder, link)
        recorder.install()
        self.keeper.watcher.start()

    def end(self, error: BaseException | None) -> None:
        recorder = self.rehearsal.recorder
        with recorder.hooks.paused():
            recorder.notice_manual_update()
            recorder.has_ended = error is None
            if recorder.has_trained or (error and (recorder.passes or recorder.parts.called)):
                self._answer(error)

    def _answer(self, error: BaseException | None = None) -> NoReturn:
        from trainvet.commands.check.judging import answer_of

        self._link.claim(self.rehearsal.recorder.rank, self.rehearsal.recorder.world_size)
        incident = self.keeper.end(error)
        self._link.finish(replace(answer_of(self.rehearsal, error), incident=incident))
