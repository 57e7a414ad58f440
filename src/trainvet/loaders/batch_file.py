"""Saving a batch so that `show`, `diff` and `view` read what `trace` showed."""

import pickle
import sys
from types import SimpleNamespace
from typing import Any

from trainvet.core.atomic import open_atomically
from trainvet.core.errors import UnsupportedError
from trainvet.core.validation import require_torch
from trainvet.user_code.tracebacks import Failure


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        import numpy as np
        import torch

        images = sys.modules.get("PIL.Image")
        if images and isinstance(value, images.Image):  # or its pixels would be bare bytes
            pixels = np.array(value)
            pixels = pixels.astype(pixels.dtype.newbyteorder("="))
            tensor: Any = torch.from_numpy(pixels)
            return tensor.__reduce_ex__(2)
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided
        if is_plain and not value.is_nested and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(2)  # or a slice saves its whole dataset
        return NotImplemented


def save_batch(batch: Any, path: str) -> None:
    require_torch("--save")
    import torch

    with open_atomically(path) as file:
        try:
            torch.save(batch, file, SimpleNamespace(Pickler=_Pickler, __name__="pickle"))
        except OSError:
            raise
        except Exception as error:
            if isinstance(error.__context__, OSError):  # torch's writer fails again as it closes
                raise error.__context__ from None
            message = f"the batch cannot be saved: {Failure.of(error).text}"
            hint = "Leave that object out of the batch, or trace without --save."
            raise UnsupportedError(message, hint, path) from error
