"""From a fault to its incident on disk, together with the other ranks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from trainvet.core.curves import Point
from trainvet.core.errors import TrainvetError
from trainvet.core.notices import say
from trainvet.loop.incidents.incident import Action, BadInput, Incident, Kind
from trainvet.loop.incidents.reading import read_incident
from trainvet.loop.incidents.writing import IncidentDraft
from trainvet.loop.recording.parts import Parts
from trainvet.loop.tensors import has_plain_values, is_finite, tensors_by_path
from trainvet.loop.watching.faults import Fault
from trainvet.loop.watching.models import Models
from trainvet.loop.watching.response.agreement import Verdict
from trainvet.loop.watching.response.ranks import Ranks
from trainvet.loop.watching.summary import WatchOptions
from trainvet.loop.watching.watched_model import Slot
from trainvet.user_code.random_state import captured_state

_WRITING_SECONDS = 1800.0
_PHASES: dict[Kind, Any] = {"update": "update", "gradient": "backward", "overflow": "backward"}


class IncidentWriter:
    def __init__(
        self, options: WatchOptions, models: Models, ranks: Ranks, warn: Callable[[str], None]
    ) -> None:
        self._options, self._models, self._ranks, self._warn = options, models, ranks, warn

    def write(
        self, fault: Fault, verdict: Verdict, action: Action, curve: Iterable[Point], scaler: Any
    ) -> Incident | None:
        """Return the incident on the rank that reports it, also if it could not be written."""
        points = tuple(curve)

        def publish(draft: IncidentDraft) -> str:
            parts = self._models.parts()
            incident = self._describe(fault, verdict, action, points, parts)
            return self._publish(draft, incident, parts, scaler)

        draft = self._attempt(lambda: self._write_steps(fault, verdict))
        self.wait_for_all(verdict)
        folder = None
        if draft and self._is_publisher(draft, verdict):
            folder = self._attempt(lambda: publish(draft))
        folders = self.wait_for_all(verdict, folder) or []
        if not verdict.is_reporter:
            return None
        # The live spike is kept, since it has yet to learn whether the run recovers.
        for path in filter(None, (folder, *folders)):
            with suppress(TrainvetError, OSError):  # It may be on another machine's disk.
                return replace(read_incident(path), spike=fault.spike)
        if folders and (path := folders[verdict.writer]):
            say(f"rank {verdict.writer} has written the incident to a disk of its own: {path}")
        return self._describe(fault, verdict, action, points, self._models.parts())

    def wait_for_all(self, verdict: Verdict, value: Any = None) -> list[Any] | None:
        if verdict.topic is None:
            return None
        return self._ranks.gather(verdict.topic, value, _WRITING_SECONDS)

    def _attempt(self, write: Callable[[], Any]) -> Any:
        """Warn of a failure and return None, since the other ranks are waiting for this one."""
        try:
            return write()
        except Exception as error:
            # Without the draft's path, which would make each failure a warning of its own.
            reason = getattr(error, "message", None) or getattr(error, "strerror", None) or error
            return self._warn(f"an incident is not saved in {self._options.out}: {reason}")

    def _write_steps(self, fault: Fault, verdict: Verdict) -> IncidentDraft:
        is_shared = verdict.topic is not None and self._ranks.world_size > 1
        draft = IncidentDraft(self._options.out, verdict.seen.step, is_shared)
        try:
            draft.write_steps(self._ranks.rank, fault.bad, fault.good)
        except BaseException:
            if not is_shared:
                draft.discard()
            raise
        return draft

    def _is_publisher(self, draft: IncidentDraft, verdict: Verdict) -> bool:
        """The writer publishes, and so does the lowest rank on each other disk.

        That rank discards its draft instead, if the bad batch cannot be in it.
        """
        rank = self._ranks.rank
        if rank == verdict.writer:
            return True
        beside = draft.ranks()
        if verdict.writer in beside or beside[:1] != [rank]:
            return False
        if verdict.rank is None and verdict.seen.kind != "update":
            return True
        draft.discard()
        return False

    def _publish(self, draft: IncidentDraft, incident: Incident, parts: Parts, scaler: Any) -> str:
        owners = _owners(parts)
        buffers = {
            (owners[id(slot.buffers)], slot.name): earlier
            for slot, earlier in self._models.earlier_buffers()
            if id(slot.buffers) in owners
        }
        try:
            draft.write_state(parts, incident.step, buffers, scaler, [captured_state()])
            return draft.publish(incident)
        except BaseException:
            draft.discard()
            raise

    def _describe(
        self, fault: Fault, verdict: Verdict, action: Action, curve: tuple[Point, ...], parts: Parts
    ) -> Incident:
        kind = verdict.seen.kind or fault.kind
        has_ranks = self._ranks.world_size > 1
        # Through SyncBatchNorm or gathered features, one rank's batch spoils the loss of all.
        is_own_batch = not has_ranks or verdict.rank == self._ranks.rank
        op = "step" if kind == "update" else None
        buffers = _buffer_names(fault.buffers, parts)
        parameters = tuple(map(parts.parameter_name, fault.parameters))
        return Incident(
            kind=kind,
            action=action,
            step=verdict.seen.step,
            origin=fault.site.origin(self._options.folder, _PHASES.get(kind, "forward"), op),
            loss=verdict.seen.loss,
            gradient_norm=fault.bad.gradient_norm,
            scale=fault.scale,
            names=buffers if kind == "buffer" else parameters,
            spoilt_buffers=buffers,
            samples=fault.bad.samples if is_own_batch else None,
            bad_input=_bad_input(fault) if is_own_batch else None,
            rank=verdict.rank if has_ranks else None,
            world_size=self._ranks.world_size,
            curve=curve,
            spike=fault.spike,
        )


def _bad_input(fault: Fault) -> BadInput | None:
    """Return a field that is not finite in some samples, unless a good batch has it so too."""
    if not ((samples := fault.bad.samples) and fault.bad.batches[0].is_stacked):
        return None
    good = fault.good.batches[0].value if fault.good and fault.good.batches else None
    usual = dict(tensors_by_path(good, depth=4))
    for path, field in tensors_by_path(fault.bad.batches[0].value, depth=4):
        is_telling = has_plain_values(field) and field.shape[:1] == (len(samples),)
        if is_telling and (path not in usual or is_finite(usual[path])):
            rows = tuple(row for row, values in enumerate(field) if not is_finite(values))
            if 0 < len(rows) < len(samples):  # A mask may have -Inf in all.
                return BadInput(".".join(map(str, path)), float(field[~field.isfinite()][0]), rows)
    return None


def _owners(parts: Parts) -> dict[int, nn.Module]:
    """Return each module by the id of its dict of buffers."""
    return {id(module._buffers): module for model in parts.models for module in model.modules()}


def _buffer_names(slots: list[Slot], parts: Parts) -> tuple[str, ...]:
    owners = _owners(parts)
    names = (parts.buffer_name(owners.get(id(slot.buffers)), slot.name) for slot in slots)
    return tuple(dict.fromkeys(names))
