"""Checks of samples, loaders and splits. A check's argument decides when `audit` runs it.

- `Sample` (loaders/samples/sample.py): in a worker, for each sample and for each output of a
  custom collate_fn. Its `leaves` (leaves.py there) have paths, roles and values. The message of
  a finding completes "sample 3 ...". The sample's index and file are added, and many similar
  findings become one. `sample.defer` leaves a finding to the whole pass, as in labels.py.
- `SamplePass` (loaders/sample_pass/totals.py): once for each split, with the statistics of each
  field, the fingerprints, and what failed to load or collate.
- `ProbedLoader` (loaders/probed_loader.py): once for the audited split, with its pass and with
  what two short epochs of the real loader showed.
- `SplitPair` (loaders/probed_loader.py): once for each other split, beside the audited one.
"""

from collections.abc import Callable
from typing import Any

from trainvet.findings import CheckGroup, Outcomes

_ORDER = "not_checked labels collation load_failures value_range workers leaks dropped_samples"
CHECKS = CheckGroup(
    __name__,
    "Loaders",
    subjects=("Sample", "SamplePass", "ProbedLoader", "SplitPair"),
    order=tuple(_ORDER.split()),
)


def sample_checks() -> tuple[Callable[[Any], Outcomes], ...]:
    """Return the checks of a `Sample`. Unlike `CHECKS`, they can be pickled for a worker."""
    return tuple(function for subject, function in CHECKS.checks if subject == "Sample")
