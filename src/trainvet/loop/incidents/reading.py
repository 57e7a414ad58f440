"""An incident's incident.json, which is written and read without torch."""

import inspect
import json
import os
from dataclasses import asdict, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from trainvet.core.atomic import write_atomically
from trainvet.core.errors import DamagedFileError, errors_in
from trainvet.core.incident_files import DESCRIPTION, FORMAT
from trainvet.core.text import listing
from trainvet.findings import json_value
from trainvet.loop.incidents.incident import Incident
from trainvet.sources import incident_description


def write_incident(folder: str, incident: Incident) -> None:
    values = {field.name: getattr(incident, field.name) for field in fields(incident)}
    del values["folder"]
    values["origin"] = incident.origin._asdict()
    values["curve"] = [point._asdict() for point in incident.curve]
    values["parts"] = [part._asdict() for part in incident.parts]
    values["bad_input"] = incident.bad_input and incident.bad_input._asdict()
    values["spike"] = incident.spike and asdict(incident.spike)
    text = json.dumps(json_value({"format": FORMAT} | values), allow_nan=False, indent=1)
    write_atomically(os.path.join(folder, DESCRIPTION), f"{text}\n".encode())


def read_incident(folder: str | os.PathLike[str]) -> Incident:
    path = os.fspath(folder)
    values = incident_description(path)
    with errors_in(os.path.join(path, DESCRIPTION)):
        try:
            incident: Incident = _read(Incident, values | {"folder": path})
        except (TypeError, ValueError, OverflowError) as error:
            message = f"it does not describe an incident: {error}"
            raise DamagedFileError(message, "Copy the folder again.") from None
    return incident


def _read(kind: Any, value: Any) -> Any:
    """Convert a JSON value to a field's type. A field that has a default may be absent."""
    form, arguments = get_origin(kind), get_args(kind)
    if type(None) in arguments:
        return None if value is None else _read(arguments[0], value)
    if form is Literal:
        if value not in arguments:
            raise ValueError(f"{value!r} is none of {listing(arguments, len(arguments))}")
        return value
    if form is tuple:
        return tuple(_read(arguments[0], item) for item in value)
    if kind is Any:  # a dataset index
        return tuple(value) if isinstance(value, list) else value
    if kind in (bool, int, float, str):
        return kind(value)  # float reads "NaN" and "Infinity"
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.default is parameter.empty and name not in value:
            raise ValueError(f"it has no `{name}`")
    hints = get_type_hints(kind)
    return kind(**{name: _read(hints[name], value[name]) for name in hints if name in value})
