"""Bounding the disk that incidents take, over all runs into one folder.

Only what trainvet wrote is removed. An incident that was renamed is the user's, and stays whole.
"""

import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainvet.core.errors import TrainvetError
from trainvet.core.incident_files import DESCRIPTION, FOLDER, STATE, batch_files
from trainvet.loop.incidents.incident import MINOR_KINDS, Incident
from trainvet.loop.incidents.reading import read_incident, write_incident

DRAFT = ".trainvet-draft-"
MAX_INCIDENTS = 10  # the latest that are kept, of the minor kinds and of the others
_ABANDONED_AFTER = 600  # seconds in which nothing was written to a draft
_SPARE_BYTES = 2**26
_REMOVED = "they were removed to make room for later incidents"


def prune(out: str) -> None:
    """Remove abandoned drafts, and the weights or the folders of the less valuable incidents."""
    for draft in Path(out).glob(f"{DRAFT}*"):
        with suppress(OSError):
            changed = max(path.lstat().st_mtime for path in (draft, *draft.iterdir()))
            if time.time() - changed > _ABANDONED_AFTER:
                shutil.rmtree(draft)
    severe, minor = _incidents_in(out)
    # Later faults may only follow from a run's first one.
    firsts = severe[:1] + [incident for incident in severe if incident.run == severe[-1].run][:1]
    # The report of the latest run replays its largest spike.
    spikes = [incident for incident in minor if incident.spike and incident.run == minor[-1].run]
    spikes.sort(key=lambda incident: incident.leap)
    whole = {i.folder for i in (*firsts, *severe[-2:], *spikes[-1:], *minor[-1:])}
    recent = {i.folder for i in (*severe[-MAX_INCIDENTS:], *minor[-MAX_INCIDENTS:])}
    for incident in (*severe, *minor):
        if incident.folder not in whole:
            _remove_weights(incident)
            if incident.folder not in recent:
                _remove(Path(str(incident.folder)))


def after_pruning(incident: Incident) -> Incident:
    """Return an incident that this process has written, with what is left of it on disk."""
    if incident.folder is None or os.path.exists(os.path.join(incident.folder, STATE)):
        return incident
    folder = incident.folder if os.path.isdir(incident.folder) else None
    return replace(incident, folder=folder, lacks_weights=incident.lacks_weights or _REMOVED)


def make_room(out: str, size: int) -> bool:
    """Return whether `size` bytes leave room for the script's next checkpoint, which is as large.

    It removes the weights of spikes and overflows, if that frees enough.
    """
    lacking = 2 * size + _SPARE_BYTES - shutil.disk_usage(out).free
    if lacking <= 0:
        return True
    minor = [incident for incident in _incidents_in(out)[1] if not incident.lacks_weights]
    files = (Path(str(incident.folder), STATE) for incident in minor)
    if sum(file.stat().st_size for file in files if file.exists()) < lacking:
        return False
    for incident in minor:
        _remove_weights(incident)
    return True


def _incidents_in(out: str) -> tuple[list[Incident], list[Incident]]:
    """Return the severe incidents and the minor ones, each in the order of time."""
    found = []
    for folder in Path(out).glob("incident-*"):
        if re.fullmatch(FOLDER, folder.name) and not folder.is_symlink():
            with suppress(TrainvetError):  # It may be from a later release.
                found.append(read_incident(folder))
    found.sort(key=lambda incident: incident.created)
    minor = [incident for incident in found if incident.kind in MINOR_KINDS]
    return [incident for incident in found if incident.kind not in MINOR_KINDS], minor


def _remove_weights(incident: Incident) -> None:
    folder = str(incident.folder)
    with suppress(OSError, TrainvetError):
        if not incident.lacks_weights:  # first, so that a kill leaves nothing that looks damaged
            write_incident(folder, replace(incident, lacks_weights=_REMOVED))
        os.unlink(os.path.join(folder, STATE))


def _remove(folder: Path) -> None:
    with suppress(OSError):
        names = os.listdir(folder)
        if set(names) <= {DESCRIPTION, *batch_files(names).values()}:  # or the user works in it
            shutil.rmtree(folder.rename(folder.with_name(f"{DRAFT}{folder.name}")))
