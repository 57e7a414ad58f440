"""Remove from a rerun what would hide a dependence, or show one that is not a fault."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_STAND_IN_STD = 0.1


class RerunControls:
    """Switches dropout off, fixes batch norm, and fills weights of 0, alike in compared runs."""

    def __init__(self, freeze_norms: bool) -> None:
        self.freeze_norms = freeze_norms
        self.statistics: list[tuple[Tensor, Tensor]] = []  # of each batch norm in the first run
        self.norms_passed = 0
        self.stand_ins: dict[str, Tensor] | None = None

    def prepare(self, copy: nn.Module) -> None:
        """Start a run. Weights that are all 0 get values, or their branch would show nothing."""
        self.norms_passed = 0
        weights = dict(copy.named_parameters())
        if self.stand_ins is None:
            self.stand_ins = dict(_stand_ins(weights))
        for name, values in self.stand_ins.items():
            weights[name].data = values.clone()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _DROPOUTS:  # its masks shift once an expert draws for other rows
            return args[0]
        if function is functional.batch_norm and self.freeze_norms:
            return self._batch_norm(*args, **kwargs)
        return function(*args, **kwargs)

    def _batch_norm(self, x: Tensor, mean: Any, variance: Any, **options: Any) -> Tensor:
        """Use the first run's batch statistics. New running ones would let the signal vanish."""
        if options["training"]:
            if self.norms_passed == len(self.statistics):
                axes = [0, *range(2, x.ndim)]
                wide = x if x.dtype == torch.float64 else x.float()
                self.statistics.append(torch.var_mean(wide, axes, correction=0))
            like = next((t for t in (options["weight"], mean) if t is not None), x)
            variance, mean = (values.to(like) for values in self.statistics[self.norms_passed])
            self.norms_passed += 1
            options["training"] = False
        return functional.batch_norm(x, mean, variance, **options)


def _stand_ins(weights: dict[str, nn.Parameter]) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        is_copy = type(weight) is nn.Parameter  # a subclass is the script's own object
        is_learnt = is_copy and weight.requires_grad and not name.endswith("bias")
        # Most weights are told from 0 by their first values.
        if is_learnt and not (weight.flatten()[:64].any() or weight.any()):
            noise = torch.randn(weight.shape, generator=generator, device="cpu")
            yield name, (noise * _STAND_IN_STD).to(weight)
