"""The environment that starts trainvet in every Python process under a command."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from trainvet import __version__
from trainvet.core.errors import MissingPackageError

SESSION = "TRAINVET_SESSION"  # the folder that the processes share with trainvet
_VERSION = "TRAINVET_VERSION"
_MODE = "TRAINVET_MODE"
Mode = Literal["guarded", "pass-through"]
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_PYTHON_PROGRAMS = (
    *("python", "python3", f"python3.{sys.version_info.minor}"),
    *("torchrun", "accelerate", "deepspeed", "uv", "poetry"),
)
_SHIM = """#!/bin/sh
shims={shims}
PATH=":$PATH:"
case $PATH in *":$shims:"*) PATH="${{PATH%%":$shims:"*}}:${{PATH#*":$shims:"}}";; esac
PATH=${{PATH#:}}; PATH=${{PATH%:}}
export PYTHONPATH={startup}"${{PYTHONPATH:+:$PYTHONPATH}}"
exec {program} "$@"
"""


def session_mode() -> str | None:
    """Return the `Mode` in which trainvet runs this process, if it does."""
    return os.environ.get(_MODE) if SESSION in os.environ else None


def session_variables(session: str, environment: Mapping[str, str], mode: Mode) -> dict[str, str]:
    """Return the variables to set on top of this environment."""
    given = path.split(os.pathsep) if (path := environment.get("PYTHONPATH")) else []
    python_path = [entry for entry in given if entry != _STARTUP_FOLDER]
    variables = {
        SESSION: session,
        _MODE: mode,
        _VERSION: __version__,
        "PYTHONPATH": os.pathsep.join([_STARTUP_FOLDER, *python_path]),
    }
    if mode == "guarded":  # or what a process has printed is lost when it is killed
        variables["PYTHONUNBUFFERED"] = "1"
    return variables


def install_shims(session: str, environment: Mapping[str, str], mode: Mode) -> dict[str, str]:
    """Return variables under which `PYTHONPATH=. python train.py` still starts trainvet.

    In a shell, `python` is then a script that restores our part of PYTHONPATH and runs the real
    one. bash also gets it as a function, which still holds after `activate` has changed PATH. A
    real run gets no function: after `python train.py &`, `kill $!` would only reach a subshell.
    """
    shims = Path(session, "bin")
    shims.mkdir()
    variables = {"PATH": os.pathsep.join([str(shims), *os.get_exec_path(environment)])}
    folders = {"shims": shlex.quote(str(shims)), "startup": shlex.quote(_STARTUP_FOLDER)}
    for program in filter(shutil.which, _PYTHON_PROGRAMS):
        shim = shims / program
        shim.write_text(_SHIM.format(program=program, **folders))
        shim.chmod(0o700)
        if program.isidentifier() and mode == "guarded":
            variables[f"BASH_FUNC_{program}%%"] = f'() {{ sh {shlex.quote(str(shim))} "$@"; }}'
    return variables


def lacks_trainvet(
    python: str, version: str | None, reason: str, *, outcome: str
) -> MissingPackageError:
    """Return the error for a "lacks_trainvet" message, whose value is the first three arguments."""
    if version is None:
        problem = "this Python lacks trainvet"
    elif version != __version__:
        problem = f"this Python has trainvet {version}, not {__version__}"
    else:
        problem = f"trainvet cannot start in this Python ({reason})"
    hint = (
        f"Install trainvet {__version__} there, with `{python} -m pip install .` in its clone, "
        f"or run the script with {sys.executable}."
    )
    return MissingPackageError(f"{problem}, {outcome}", hint, python)
