"""Stop an import that starts to train, which a script without a main guard does."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trainvet.user_code.guards.stopping import Stopper
from trainvet.user_code.tracebacks import main_guard_advice


@contextmanager
def stop_training(what: str, where: str) -> Iterator[None]:
    """Raise a UserCodeError in place of a backward pass or an optimizer step during an import.

    Args:
        what: A phrase such as "importing train.py".
        where: The file or module of the target.
    """
    watched = {threading.get_ident()}

    def check(*_: object) -> None:
        if threading.get_ident() in watched and stopper.is_importing():
            stopper.stop(f"{what} was stopped, since it starts to train", main_guard_advice(where))

    with Stopper() as stopper, _before_training(check):
        try:
            yield
        finally:
            watched.clear()  # The module may have kept our `backward`.


def _before_training(check: Any) -> ExitStack:
    undo = ExitStack()
    if optimizers := sys.modules.get("torch.optim.optimizer"):
        autograd: Any = sys.modules["torch.autograd"]
        original = autograd.backward

        def backward(*arguments: Any, **keywords: Any) -> Any:
            check()
            return original(*arguments, **keywords)

        def restore() -> None:
            if autograd.backward is backward:  # or the import has wrapped it in turn
                autograd.backward = original

        autograd.backward = backward
        undo.callback(restore)
        undo.enter_context(optimizers.register_optimizer_step_pre_hook(check))
    return undo
