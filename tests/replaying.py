"""Replays an incident in this process, which saves the seconds that each start of torch takes."""

import contextlib
from unittest import mock

import heap
from rehearsing import Finished, LocalLink
from watching import run_script, watch

import trainvet
from trainvet.launch.files.outside import FileReport
from trainvet.launch.running import CommandRun
from trainvet.user_code.tracebacks import Failure


def replay(folder, source, starts=None):
    """Return the result of `replay` for this script. Each of its starts is added to `starts`."""

    def run_command(command, job, is_quiet, hidden):
        link, error = LocalLink(), None
        if starts is not None:
            starts.append(job)
        heap.set_aside()  # so that the search for modules finds only those of the script
        job.start(link)
        try:
            with contextlib.suppress(Finished):
                _variables, error = run_script(source)
                error = None if isinstance(error, SystemExit) and not error.code else error
                job.end(error)
        finally:
            job.replay._replayer.tracing.stop()  # In the product, the process ends here.
            job.replay.recorder.hooks.remove()
            link.scratch.cleanup()
        if isinstance(link.answer, Exception):
            raise link.answer
        answers = {0: link.answer} if link.answer else {}
        return CommandRun(answers, {}, 0, True, error and Failure.of(error), FileReport())

    with mock.patch("trainvet.commands.replay.run.run_command", run_command):
        return trainvet.replay(folder, ["python", "train.py"])


def watch_and_replay(source, starts=None, **options):
    incident = watch(source, may_fail=True, **options).summary.incidents[0]
    return replay(incident.folder, source, starts)
