"""The position of a loader of `make_loaders`, as its state dict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainvet.core.errors import MismatchError
from trainvet.training.argument_checks import warn
from trainvet.training.framework_wrappers import PreparedPass
from trainvet.training.seeded_sampler import SeededOrder


@dataclass(frozen=True)
class Position:
    order: SeededOrder
    batch_size: int | None

    @property
    def is_known(self) -> bool:
        """False inside a pass of accelerate's loader. The state is then that of its start."""
        under_way = self.order.open_pass
        return not isinstance(under_way, PreparedPass) or under_way.is_finished

    def state_dict(self) -> dict[str, Any]:
        order = self.order
        is_over = isinstance(order.open_pass, PreparedPass) and order.open_pass.is_finished
        return {
            "epoch": order.epoch + 1 if is_over else order.epoch,
            "used": 0 if is_over else order.used,
            "seed": order.seed,
            "shuffle": order.shuffle,
            "size": order.size,
            "batch_size": self.batch_size,
            "ranks": order.shard[1],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own, order = self.state_dict(), self.order
        hint = "Leave out the loader to resume all but the position in the data."
        if not own.keys() <= state.keys():
            raise MismatchError("the position is another kind of loader's", hint)
        if state["size"] != order.size:
            message = f"the loader had {state['size']:,} samples, and has {order.size:,} now"
            raise MismatchError(message, hint)
        for name, outcome in (
            ("seed", "the saved one wins"),
            ("shuffle", "the saved one wins"),
            ("batch_size", "it goes on from the same sample, in other batches"),
            ("ranks", "it goes on from the same sample, in other batches"),
        ):
            if state[name] != own[name]:
                warn(f"The loader had {name}={state[name]}, and now {own[name]}: {outcome}.")
        order.move_to(state["epoch"], state["used"])
        order.seed, order.shuffle, order.was_resumed = state["seed"], state["shuffle"], True

    def undo_callback(self) -> Callable[[], object]:
        """The state dict would not do, since it leaves out a pass that is under way."""
        return partial(vars(self.order).update, dict(vars(self.order)))
