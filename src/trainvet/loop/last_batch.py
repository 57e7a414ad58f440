"""The short batch that ends a real pass, which a cut one would never come to.

BatchNorm cannot train on one sample, and `view(batch_size, -1)` needs a full batch. So the last
batch of one cut pass over each loader is made as short as the real last one.
"""

import ast
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import BatchSampler, default_collate

from trainvet.loaders.wrappers import length
from trainvet.loop.cut import Cut
from trainvet.loop.events import Batch
from trainvet.loop.frames import Site
from trainvet.loop.source.expressions import last_name
from trainvet.loop.source.syntax import loops_around

_LEAVES = ast.Break | ast.Continue | ast.Return | ast.Yield
_MAY_END_EARLY = ("zip", "islice", "takewhile")


class LastBatch:
    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._done: set[Any] = set()  # loaders

    def shorten(self, batch: Batch, value: Any) -> Any:
        loader = batch.of.loader
        if loader in self._done or not (batch.samples and (size := _last_size(loader))):
            return value
        if not self._cut.is_about_to_cut(batch.of) or not _takes_every_batch(batch.of.site):
            return value
        fields, structure = tree_flatten(value, is_leaf=_is_texts)
        if not all(isinstance(field, Tensor) or _is_texts(field) for field in fields):
            return value
        self._done.add(loader)
        batch.samples, batch.size, batch.is_shortened = batch.samples[:size], size, True
        return tree_unflatten([field[:size] for field in fields], structure)


def _last_size(loader: Any) -> int:
    """Return 0 if it is full, or if a shorter batch may be more than the first rows of this one."""
    sampler = getattr(loader, "batch_sampler", None)
    if type(sampler) is not BatchSampler or loader.collate_fn is not default_collate:
        return 0
    return 0 if sampler.drop_last else (length(sampler.sampler) or 0) % sampler.batch_size


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(v, str | bytes) for v in value)


def may_leave_out_batches(site: Site) -> bool:
    """Whether the code that reads a loader here may skip some. A trainer is taken not to."""
    is_users_loop = loops_around(site) or "next(" in site.source
    return bool(is_users_loop) and not _takes_every_batch(site)


def _takes_every_batch(site: Site) -> bool:
    """Whether it is a plain `for` loop, which cannot leave out the last batch or treat it apart."""
    loop = next(reversed(loops_around(site)), None)
    if not (isinstance(loop, ast.For) and loop.lineno == site.line):
        return False
    called = (last_name(node.func) for node in ast.walk(loop.iter) if isinstance(node, ast.Call))
    if any(name in _MAY_END_EARLY for name in called):
        return False
    return not any(isinstance(node, _LEAVES) or _is_window(node) for node in ast.walk(loop))


def _is_window(node: ast.AST) -> bool:
    """Such as `i * size : (i + 1) * size`."""
    return isinstance(node, ast.Slice) and isinstance(node.lower, ast.Name | ast.BinOp)
