"""Runs only the checks of a pass, which saves the time of an audit's probes."""

from types import SimpleNamespace

from trainvet.checks.data import sample_checks
from trainvet.checks.data.per_sample import check_pass
from trainvet.conventions.frameworks.framework import Classes
from trainvet.findings import Finding, Skipped
from trainvet.loaders.data_source import open_data_source
from trainvet.loaders.sample_pass.driver import run_pass
from trainvet.loaders.sample_pass.totals import PassSettings
from trainvet.loaders.samples.sample import SampleOptions
from trainvet.user_code.target_options import TargetOptions


def checked(loader):
    source = open_data_source(loader, TargetOptions.of({}))
    options = SampleOptions(sample_checks(), Classes(None, None, frozenset([-100])))
    outcomes = list(check_pass(run_pass(PassSettings(source, options, 0), None)))
    return SimpleNamespace(
        findings=[outcome for outcome in outcomes if isinstance(outcome, Finding)],
        skipped=[outcome for outcome in outcomes if isinstance(outcome, Skipped)],
    )
