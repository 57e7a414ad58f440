"""A language model that is trained to predict another token than the next."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.data.tokens.labels import LABELS_SHIFTED, wrong_target
from trainvet.findings import Outcomes, check

if TYPE_CHECKING:
    from trainvet.loop.observers.losses.tokens import TokenLosses


@check
def shifted_labels(losses: TokenLosses) -> Outcomes:
    """Targets that are not shifted at all are a `future-leak`."""
    if (use := losses.use) is None or use.offset != 2:
        return
    cause = f"already shifted, and {use.model} shifts them again" if use.model else "shifted twice"
    message = f"the labels are {cause}: {wrong_target(use.offset)}"
    origin = losses.recorder.origin(use.site, "forward")
    yield LABELS_SHIFTED(message, step=use.step, origin=origin)
