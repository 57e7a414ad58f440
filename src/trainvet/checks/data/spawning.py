"""Workers that start only where processes are forked."""

import multiprocessing

from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders.inspection.pickling import unpicklable_in
from trainvet.loaders.probed_loader import ProbedLoader

NEEDS_FORK = FindingType(
    "needs-fork",
    "note",
    cause="A loader with workers holds a lambda, a local function or class, or an open handle.",
    cure="Its workers cannot start on Windows, on macOS, or by default from Python 3.14. Define "
    "functions and classes at the top level of a module, and open files in the worker.",
)


@check
def needs_fork(probed: ProbedLoader) -> Outcomes:
    source, context = probed.source, probed.sample_pass.settings.context
    # Under another start method the real error is seen.
    is_forked = source.workers and context and context.get_start_method() == "fork"
    if not is_forked:
        return
    if source.loader.multiprocessing_context or multiprocessing.get_start_method(allow_none=True):
        return  # the code has asked for a fork, or may have
    for part in ("dataset", "collate_fn", "worker_init_fn"):
        if what := unpicklable_in(getattr(source.loader, part)):
            yield NEEDS_FORK(f"only forked workers can start: pickling the {part} fails on {what}")
            return
