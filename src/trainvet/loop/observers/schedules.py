"""How each scheduler is stepped, and how long the whole run would be."""

from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from trainvet.loop.events import Batch, Update
from trainvet.loop.frames import Site, site_of, users_frames
from trainvet.loop.frameworks import planned_length
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.schedules.loops import Loop, read_loop
from trainvet.loop.schedules.orphans import Orphan, find_orphan
from trainvet.loop.schedules.progress import Progress
from trainvet.loop.schedules.schedule import Schedule
from trainvet.loop.schedules.source_lines import find_lines, script_files
from trainvet.loop.source.syntax import LoopNode, loops_around
from trainvet.setups.lr_curve import DryRun
from trainvet.setups.setup import RunLength

_MAX_UPDATES = 500  # after which only a loader shows where an epoch starts
_MAX_OPTIMIZERS = 8  # a script with more builds one for each task


@dataclass
class _Followed:
    """An optimizer."""

    schedules: list[Schedule]
    progress: Progress = field(default_factory=Progress)
    loops: list[Loop] = field(default_factory=list)
    last: Update | None = None


class Schedules(Observer):
    codes = ("schedule-length", "scheduler-first")

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.orphans: list[Orphan] = []
        self._followed: dict[int, _Followed] = {}

    def before_update(self, update: Update) -> None:
        if (followed := self._followed.get(id(update.optimizer))) is None:
            followed = self._followed[id(update.optimizer)] = _Followed(self._schedules(update))
            may_lack_one = update.optimizer and not followed.schedules
            if may_lack_one and len(self._followed) <= _MAX_OPTIMIZERS:
                self.orphans += filter(None, [find_orphan(update)])
        batches = self.recorder.backwards[-1].batches if self.recorder.backwards else ()
        batch = next(iter(batches), None)
        if followed.progress.updates < _MAX_UPDATES:
            followed.loops = self._read_loops(followed.schedules, batch)
        starts_epoch = followed.progress.add(followed.loops, batch)
        for schedule in followed.schedules:
            schedule.add(update, starts_epoch, bool(followed.last and followed.last.is_skipped))
        followed.last = update

    def _schedules(self, update: Update) -> list[Schedule]:
        parts = self.recorder.parts
        if not (schedulers := parts.schedulers_of(update.optimizer)):
            return []
        setups = (s for s in parts.setups() if s.optimizer is update.optimizer)
        if (setup := next(setups, None)) is None:
            return []
        self.recorder.names.look_for(schedulers)
        files, found = script_files(self.recorder.folder), []
        for scheduler in schedulers:
            lines = find_lines(files, type(scheduler).__name__, self.recorder.names.of(scheduler))
            copied = DryRun(replace(setup, scheduler=scheduler))
            start = replace(setup, optimizer=copied.optimizer, scheduler=copied.scheduler)
            late = list(filter(self._is_after_training, lines.stepped))
            early, is_alone = list(filter(self._has_just_run, lines.stepped)), len(schedulers) == 1
            found.append(Schedule(scheduler, start, lines, update, is_alone, late, early))
        return found

    def _frames_with_loops(self) -> list[tuple[FrameType, list[LoopNode]]]:
        """Return the user's frames, the outermost first, each with the loops that it is in."""
        frames = reversed(list(users_frames()))
        return [(f, loops_around(site_of(f))) for f in frames]

    def _is_after_training(self, site: Site) -> bool:
        outermost = next((frame for frame, loops in self._frames_with_loops() if loops), None)
        return outermost is not None and _runs(outermost, site) and not loops_around(site)

    def _has_just_run(self, site: Site) -> bool:
        """Whether it comes earlier in a running loop, unlike a line that winds on a resumed run."""
        is_in_loop = False
        for frame, loops in self._frames_with_loops():
            if _runs(frame, site) and site.line < frame.f_lineno:
                own = {loop.lineno for loop in loops_around(site)}
                return bool(own or is_in_loop) and own <= {loop.lineno for loop in loops}
            is_in_loop |= bool(loops)
        return False

    def _read_loops(self, schedules: list[Schedule], batch: Batch | None) -> list[Loop]:
        """Leave out the loops that build the scheduler anew, such as those over folds or seeds."""
        built = [site for schedule in schedules for site in schedule.lines.built]
        around: list[tuple[LoopNode, FrameType]] = []
        for frame, loops in self._frames_with_loops():
            if own := [site for site in built if _runs(frame, site) and site.line < frame.f_lineno]:
                rebuilding = {loop.lineno for site in own for loop in loops_around(site)}
                around, loops = [], [loop for loop in loops if loop.lineno not in rebuilding]
            around += [(loop, frame) for loop in loops]
        read = (read_loop(*pair, batch, is_inner=n > 0) for n, pair in enumerate(around))
        return [loop for loop in read if loop]

    @property
    def is_settled(self) -> bool:
        """Whether further steps would tell nothing new of how the schedulers are stepped."""
        followed = self._followed.values()
        return bool(followed) and all(
            f.progress.updates > 2 and all(s.pace or f.progress.epochs[1:] for s in f.schedules)
            for f in followed
        )

    def run_of(self, optimizer: Any) -> RunLength:
        """Return how many updates and epochs the whole run would have, as far as that is known."""
        followed = self._followed.get(id(optimizer))
        own = followed.progress.run_length(self.recorder.has_ended) if followed else RunLength()
        return planned_length(self.recorder) or own

    def of(self, optimizer: Any) -> Schedule | None:
        return next((s for s in self.schedules if s.first_update.optimizer is optimizer), None)

    @property
    def schedules(self) -> list[Schedule]:
        return [
            replace(
                schedule,
                run=(run := self.run_of(schedule.first_update.optimizer)),
                min_updates=followed.progress.min_updates(run),
                accumulation=followed.progress.accumulation,
                is_under_trainer=planned_length(self.recorder) is not None,
            )
            for followed in self._followed.values()
            for schedule in followed.schedules
        ]


def _runs(frame: FrameType, site: Site) -> bool:
    """Whether the line is in this frame's own code."""
    code = frame.f_code
    return code.co_filename == site.file and any(n == site.line for _, _, n in code.co_lines())
