"""The trainers that own a script's loop. None is imported here.

accelerate and Fabric leave the loop to the script, and need nothing. To add a trainer, write a
`TrainerObserver` in a new module and give it a row.
"""

from trainvet.loop.cut import Cut
from trainvet.loop.frameworks.lightning import LightningTrainer
from trainvet.loop.frameworks.trainer import TrainerObserver
from trainvet.loop.frameworks.transformers import TransformersTrainer
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.setups.setup import RunLength

_TRAINERS = (LightningTrainer, TransformersTrainer)


def observers(recorder: Recorder, cut: Cut | None) -> list[Observer]:
    """Return an observer for each known trainer. Without a cut, they change nothing."""
    return [kind(recorder, cut) for kind in _TRAINERS]


def planned_length(recorder: Recorder) -> RunLength | None:
    """Return how long a trainer would train, in updates, or None if the loop is the script's."""
    lengths = (found.length for found in recorder.observers if isinstance(found, TrainerObserver))
    return next(filter(None, lengths), None)
