"""Try a framework's or the user's code without leaving a trace."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from trainvet.user_code.random_state import fork_random_state


@contextmanager
def without_side_effects() -> Iterator[None]:
    """Hide warnings, such as that no optimizer has stepped, and restore the random state."""
    with warnings.catch_warnings(), fork_random_state(None):
        warnings.simplefilter("ignore")
        yield
