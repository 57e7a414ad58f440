"""Have a command run inside the user's script, and bring back its result."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from trainvet.checks.loop.changed_files import changed_files
from trainvet.commands.scripts.job import ScriptJob
from trainvet.commands.scripts.result import AnyResult, with_outcomes
from trainvet.core.errors import UsageError
from trainvet.findings import Ignore
from trainvet.launch.files.outside import FileReport
from trainvet.launch.running import run_command, script_failed
from trainvet.parallel.tasks import Progress


def run_in_script(
    job: ScriptJob[AnyResult],
    rules: Ignore,
    progress: Progress | None = None,
    on_question: Callable[[Any], Any] | None = None,
    outputs: Callable[[], Collection[str]] = tuple,
) -> AnyResult:
    """Return the job's result. `outputs` gives the files that `on_question` has written."""

    def on_progress(value: object) -> None:
        if progress and isinstance(value, tuple):  # and not the recorder's count of updates
            progress(*value)

    run = run_command(job.command, job, on_progress, on_question)
    if not run.answers:
        when = f"before it had {job.needs}"
        raise script_failed(run.require_failure(when), when)
    result: AnyResult = run.answers[0]
    files = _without(outputs(), run.files)
    return with_outcomes(replace(result, files=files), changed_files(files), rules)


def refuse_options(options: Mapping[str, Any], allowed: Collection[str] = ()) -> None:
    """Raise if one is given that says how to build a target, which a script does itself."""
    for name, value in options.items():
        if name not in allowed and value is not None and value is not False and value != ():
            option = {"args": "arg"}.get(name, name).replace("_", "-")
            hint = "Leave it out. The script's own options go after `--`."
            raise UsageError(f"--{option} is for a file.py:name, and this is a command line", hint)


def _without(outputs: Collection[str], files: FileReport) -> FileReport:
    ours = set(map(os.path.realpath, outputs))

    def others(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path for path in paths if os.path.realpath(path) not in ours)

    return replace(files, created=others(files.created), changed=others(files.changed))
