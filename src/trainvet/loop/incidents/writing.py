"""Writing an incident: into a hidden folder, which gets its name once it is complete."""

import itertools
import os
import shutil
import zlib
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from trainvet.core.errors import TrainvetError
from trainvet.core.incident_files import STATE, batch_file, batch_files, folder_name
from trainvet.loop.incidents.batches import stored
from trainvet.loop.incidents.incident import Incident, StoredPart
from trainvet.loop.incidents.micro_step import MicroStep
from trainvet.loop.incidents.pruning import DRAFT, make_room, prune
from trainvet.loop.incidents.reading import write_incident
from trainvet.loop.incidents.state import Buffers, StoredState
from trainvet.loop.ranks.parallelism import sharded_by
from trainvet.loop.recording.parts import Parts
from trainvet.setups.saved_state import write_state
from trainvet.user_code.random_state import storable

_RUN = os.urandom(4).hex()


class IncidentDraft:
    """An incident that is being written. Each rank adds its steps, and one of them publishes it."""

    def __init__(self, out: str, step: int, is_shared: bool = False) -> None:
        self._out = out
        owner = _job_name() if is_shared else f"{_RUN}{os.getpid()}"
        self._folder = os.path.join(out, f"{DRAFT}{step}-{owner}")
        self._lacks_weights: str | None = "they were not written"
        self._left_out: list[str] = []
        self._parts: tuple[StoredPart, ...] = ()
        os.makedirs(self._folder, exist_ok=True)

    def write_steps(self, rank: int, bad: MicroStep, good: MicroStep | None) -> None:
        steps = {"bad": _stored_step(bad), "good": good and _stored_step(good)}
        write_state(os.path.join(self._folder, batch_file(rank)), steps)

    def ranks(self) -> list[int]:
        """Return the ranks whose steps are in it, or none once it is published or discarded."""
        try:
            return list(batch_files(os.listdir(self._folder)))
        except OSError:
            return []

    def write_state(
        self, parts: Parts, step: int, buffers: Buffers, scaler: Any, random_states: list[Any]
    ) -> None:
        """Write state.pt, or else note for the incident why it has no weights.

        `buffers` are stored in place of the live ones. `random_states` are from `captured_state`.
        """
        if library := sharded_by(parts.models, parts.parameters):
            self._lacks_weights = f"{library} shards them over the ranks"
            return
        state = StoredState(parts, step, buffers, scaler)
        self._left_out = state.left_out
        if not state.has_weights:
            self._lacks_weights = "no model's state could be stored"
        elif not make_room(self._out, state.size):
            self._lacks_weights = "the disk was nearly full"
        else:
            contents = state.contents | {"rng_states": list(map(storable, random_states))}
            try:
                write_state(os.path.join(self._folder, STATE), contents)
                self._lacks_weights, self._parts = None, state.parts
            except TrainvetError as error:
                self._lacks_weights = f"{STATE}: {error.message}"

    def publish(self, incident: Incident) -> str:
        """Return the incident's folder. Older incidents may lose their weights, or go."""
        incident = replace(
            incident,
            samples=stored(incident.samples),
            lacks_weights=self._lacks_weights and (incident.lacks_weights or self._lacks_weights),
            parts=self._parts,
            left_out=tuple(self._left_out),
            created=datetime.now(UTC).isoformat(timespec="microseconds"),
            run=_RUN,
        )
        try:
            write_incident(self._folder, incident)
            names = (folder_name(incident.step, incident.kind, n) for n in itertools.count(1))
            paths = (os.path.join(self._out, name) for name in names)
            folder = next(path for path in paths if not os.path.lexists(path))
            os.rename(self._folder, folder)
        finally:
            self.discard()
        prune(self._out)
        return folder

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _job_name() -> str:
    """Return a name that the ranks of a job share, and other jobs in the same folder do not."""
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    return f"{zlib.crc32(repr([os.environ.get(name) for name in names]).encode()):08x}"


def _stored_step(step: MicroStep) -> dict[str, Any]:
    batches = [
        {
            "value": stored(batch.value),
            "samples": stored(batch.samples),
            "full_indices": list(batch.full_indices.items()),
            "number": batch.number,
            "loader": batch.loader._asdict(),
        }
        for batch in step.batches
    ]
    return {
        "batches": batches,
        "call": stored(step.call),
        "random_states": [
            {name: state and storable(state) for name, state in states._asdict().items()}
            for states in step.random_states
        ],
        "loss": stored(step.loss),
        "gradient_norm": stored(step.gradient_norm),
        "lrs": stored(step.lrs),
    }
