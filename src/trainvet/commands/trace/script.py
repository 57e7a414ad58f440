"""`trace` on a script's own loader."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainvet.commands.scripts.data_job import DataJob
from trainvet.commands.scripts.result import AnyResult
from trainvet.commands.scripts.running import run_in_script
from trainvet.core.atomic import check_folder_exists, write_atomically
from trainvet.findings import Ignore
from trainvet.launch.command_line import CommandLine
from trainvet.parallel.tasks import Progress
from trainvet.user_code.calling import BuiltTarget


def trace_script(
    command: CommandLine,
    trace: Callable[..., AnyResult],
    batches: int,
    stages: Sequence[Any],
    save: str | os.PathLike[str] | None,
    rules: Ignore,
    progress: Progress | None,
    options: Mapping[str, Any],
) -> AnyResult:
    read = partial(_read, trace, stages, save is not None)
    job = DataJob(command, options, read, batches, stages)
    if save is None:
        return run_in_script(job, rules, progress)
    check_folder_exists(path := os.fspath(save))
    result = run_in_script(job, rules, progress, partial(write_atomically, path), lambda: [path])
    return replace(result, saved=path)  # type: ignore[call-arg]


def _read(
    trace: Callable[..., AnyResult],
    stages: Sequence[str],
    saves: bool,
    job: DataJob[AnyResult],
    target: BuiltTarget,
    options: dict[str, Any],
) -> AnyResult:
    """Trace in the script's process, and send the saved batch out past the guard on files."""
    then = list(map(job.located, stages))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "batch.pt")
        try:
            save = file if saves else None
            return trace(target, then=then, save=save, progress=job.report_progress, **options)
        finally:
            if file.exists():  # also if a stage has failed on it
                job.link.ask(file.read_bytes())
