"""The part of `replay` that runs inside the script's process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainvet.launch.job import Link
    from trainvet.loop.incidents.incident import Incident
    from trainvet.loop.replaying.replay import Replay
    from trainvet.loop.replaying.trials import History


@dataclass
class ReplayJob:
    folder: str
    incident: Incident
    history: History
    replay: Replay = field(init=False)

    def start(self, link: Link) -> None:
        from trainvet.loop.recording.linked import linked_recorder
        from trainvet.loop.replaying.replay import Replay

        recorder = linked_recorder(self.folder, link)
        self.replay = Replay(recorder, link, self.incident, self.history)
        recorder.install()

    def end(self, error: BaseException | None) -> None:
        with self.replay.recorder.hooks.paused():
            self.replay.end(error)
