"""Ragged batches of points, their ground truth, and losses for models that cluster them.

The names in `__all__` are the public interface. Every submodule is private.
"""

# ruff: noqa: E402
from trainvet.core import validation

validation.require_torch("trainvet.events")

from trainvet.events.batch import Event, EventBatch, collate
from trainvet.events.collection import Collection
from trainvet.events.condensation import condensation_loss
from trainvet.events.dataset import EventDataset
from trainvet.events.geometry import eta_phi
from trainvet.events.labels import Labels, assign_labels, renumber
from trainvet.events.losses import Loss, direction_loss, objectness_loss
from trainvet.events.objectness import objectness_targets
from trainvet.events.plot import plot_objectness
from trainvet.events.preset import DEFAULT_PRESET, Preset
from trainvet.events.writer import write_events

__all__ = [
    "DEFAULT_PRESET",
    "Collection",
    "Event",
    "EventBatch",
    "EventDataset",
    "Labels",
    "Loss",
    "Preset",
    "assign_labels",
    "collate",
    "condensation_loss",
    "direction_loss",
    "eta_phi",
    "objectness_loss",
    "objectness_targets",
    "plot_objectness",
    "renumber",
    "write_events",
]
