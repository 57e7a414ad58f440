"""Finding the incident that a user means to replay, before their script is started."""

import os
import re
from pathlib import Path

from trainvet.core.errors import DamagedFileError, FolderError, UsageError
from trainvet.core.incident_files import DESCRIPTION, FOLDER, STATE, batch_file, batch_files
from trainvet.core.text import listing, shell_quote
from trainvet.core.urls import is_url
from trainvet.core.validation import require_path
from trainvet.core.watch_log import RUNS_FOLDER, log_name
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.incidents.reading import read_incident


def incident_to_replay(given: str | os.PathLike[str]) -> Incident:
    """Read an incident, given its folder, one of its files, or a run's folder with only one."""
    path = require_path("incident", given)
    if is_url(path):
        raise UsageError("only a local incident can be replayed", "Download its folder.", path)
    folder = _folder_of_incident(path)
    incident = read_incident(folder)
    names = os.listdir(folder)
    lost = [] if batch_files(names) else [batch_file(incident.rank or 0)]
    if not incident.lacks_weights and STATE not in names:
        lost.append(STATE)
    if lost:
        message = f"the incident has lost its {' and its '.join(lost)}"
        raise DamagedFileError(message, "Copy the whole folder again.", folder)
    return incident


def _folder_of_incident(path: str) -> str:
    """Return the incident's folder, or else the path as it is, whose reading gives the error."""
    given = Path(path)
    if os.path.isfile(given) and os.path.isfile(given.with_name(DESCRIPTION)):
        return str(given.parent)
    if not os.path.isdir(given) or os.path.exists(given / DESCRIPTION):
        return path
    pattern = "*/incident-*" if given.absolute().name == RUNS_FOLDER else "incident-*"
    found = [each for each in given.glob(pattern) if re.fullmatch(FOLDER, each.name)]
    if len(found) == 1:
        return str(found[0])
    if found:
        found.sort(reverse=True)  # The latest first: the names begin with the date or the step.
        names = listing([shell_quote(str(each)) for each in found])
        raise FolderError(f"it has {len(found)} incidents", f"Name one of them: {names}.", path)
    if os.path.exists(given / log_name(1)):
        hint = "`trainvet info` shows its log."
        raise FolderError("it is the folder of a run that has left no incident", hint, path)
    return path
