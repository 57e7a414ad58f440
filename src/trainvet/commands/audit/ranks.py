"""`--ranks`: building a target as each rank of a distributed run would."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from trainvet.checks.data.epochs.uneven_ranks import UNEVEN_RANKS, uneven_ranks
from trainvet.findings import Finding, Skipped
from trainvet.loaders.data_source import open_data_source
from trainvet.loaders.probes.batch_counts import RankCounts, as_rank, count_batches
from trainvet.user_code.random_state import fork_random_state
from trainvet.user_code.target_options import TargetOptions

_SECONDS = 10.0  # for counting the batches of each rank, unless all samples are to be read
_NOT_TOLD = "it takes no `rank`, so the counts may be even only because it did not ask for its rank"


def as_first_rank(options: TargetOptions) -> AbstractContextManager[None]:
    return as_rank(*options.rank) if options.rank else nullcontext()


def compare_ranks(
    target: Any, options: TargetOptions, timeout: float, *, reads_all: bool
) -> list[Finding | Skipped]:
    """Build the target as each rank would, and count its batches."""
    if options.rank is None:
        return []
    counts, world_size = {}, options.rank[1]
    for rank in range(world_size):
        with fork_random_state(options.seed), as_rank(rank, world_size):
            source = open_data_source(target, replace(options, rank=(rank, world_size)))
            batch_timeout = timeout * (source.batch_size or 1)
            counts[rank] = count_batches(source, math.inf if reads_all else _SECONDS, batch_timeout)
    ranks = RankCounts(counts, world_size, source.split or "the loader", source.is_evaluation)
    found = list(uneven_ranks(ranks))
    return found if found or "rank" in source.built.given else [UNEVEN_RANKS.skipped(_NOT_TOLD)]
