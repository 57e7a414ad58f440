"""Stop an import that starts to train, which a script without a main guard does."""

import inspect
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trainvet.core.errors import UserCodeError
from trainvet.user_code.tracebacks import Failure, main_guard_advice


class _Stop(BaseException):
    """Not an Exception, which a training loop may catch and go on."""


@contextmanager
def stop_training(what: str, where: str) -> Iterator[None]:
    """Raise a UserCodeError in place of a backward pass or an optimizer step during an import.

    Args:
        what: A phrase such as "importing train.py".
        where: The file or module of the target.
    """
    outer = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
    watched, errors = {threading.get_ident()}, []

    def check(*_: object) -> None:
        if threading.get_ident() not in watched:
            return
        stack = traceback.walk_stack(inspect.currentframe())
        inner = [
            (f.f_code.co_filename, str(n), f.f_code.co_name) for f, n in stack if f not in outer
        ]
        if any(name == "<module>" for _, _, name in inner):
            hint = Failure.at("", inner[::-1]).hint(main_guard_advice(where))
            errors.append(UserCodeError(f"{what} was stopped, since it starts to train", hint))
            raise _Stop

    try:
        with _before_training(check):
            yield
    except (_Stop, Exception):
        if not errors:
            raise
    finally:
        watched.clear()  # The module may have kept our `backward`.
        outer.clear()
    if errors:  # also if a bare `except:` has swallowed the stop
        raise errors[0] from None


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
