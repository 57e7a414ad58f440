"""What this rank reads and learns, to be compared with the others.

It makes no collective call, which would hang if another rank had crashed or gone another way.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from trainvet.loaders.wrappers import length
from trainvet.loop.events import Backward, Batch, Forward, Update
from trainvet.loop.frames import Site
from trainvet.loop.observer import Observer
from trainvet.loop.ranks.digests import data_digest, dataset_digest, digest, weight_digest
from trainvet.loop.ranks.parallelism import Parallelism, is_shard, parallelism_of
from trainvet.loop.ranks.traces import Digest, Moment, Read, Trace, Use, Weight
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import tensors_in
from trainvet.setups.wrappers import named_parameters

_MAX_STEPS = 100
_BYPASSED: tuple[Use, Site | None] = "bypassed", None


class RankTrace(Observer):
    codes = ("ranks-differ",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._parallelism: Parallelism | None = None
        self._weights: dict[int, dict[Moment, Digest]] = {}
        self._batches: dict[Batch, tuple[Digest | None, int]] = {}  # with the largest size
        self._inputs: list[tuple[Digest | None, int]] = []  # since the last backward pass
        self._fed: set[Batch] = set()  # that those were made from
        self._reads: list[tuple[Backward, Read]] = []
        self._called_at: dict[nn.Module, Site] = {}  # with gradients
        self._last_use: dict[nn.Module, tuple[Use, Site]] = {}  # of a wrapper, until its update
        self._misuse: dict[nn.Module, tuple[Use, Site | None]] = {}

    @property
    def _is_looking(self) -> bool:
        return self.recorder.world_size > 1 and self.recorder.step < _MAX_STEPS

    def on_batch(self, batch: Batch, value: Any) -> None:
        if self._is_looking and not batch.of.is_evaluation:
            self._batches[batch] = _measure(value)

    def before_forward(self, forward: Forward) -> None:
        if forward.has_grad and not self.recorder.backwards:
            self.recorder.join()
        if forward.has_grad and self._is_looking:
            self._inputs.append(_measure(given := (forward.args, forward.kwargs)))
            self._fed.update(self.recorder.current_batch.batches_in(given))
            self._called_at[forward.module] = self.recorder.site()

    def after_module(self, module: nn.Module, output: Any) -> None:
        if isinstance(module, DistributedDataParallel) and torch.is_grad_enabled():
            use: Use = "synced" if module.require_backward_grad_sync else "no_sync"
            self._last_use[module] = use, self.recorder.site()._replace(module=None)

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        if not self._is_looking:
            return
        inputs, self._inputs = self._inputs, []
        # A loader may only count the steps, while the data comes from elsewhere.
        fed = [batch for batch in backward.batches if batch in self._fed]
        batches = [self._batches.get(batch, (None, 0)) for batch in fed]
        samples = tuple(index for batch in fed for index in batch.samples or ())
        is_sliced = _largest(inputs) < _largest(batches)
        digests = _joined(inputs), _joined(batches)
        read = Read(backward.step, backward.loss, *digests, samples or None, None, is_sliced)
        self._reads.append((backward, read))

    def before_update(self, update: Update) -> None:
        if not self._is_looking:
            return
        self._parallelism = self._parallelism or parallelism_of(self.recorder.parts.models)
        updated = set(map(id, update.parameters))
        for wrapper in self._parallelism.wrappers:
            if not updated.isdisjoint(map(id, wrapper.parameters())):
                use, site = self._last_use.pop(wrapper, _BYPASSED)
                if use != "synced":
                    self._misuse.setdefault(wrapper, (use, site))
        self._note_weights(Moment(update.step, False))

    def after_update(self, update: Update) -> None:
        if self._parallelism and self._is_looking:
            self._note_weights(Moment(update.step, True))

    def _note_weights(self, moment: Moment) -> None:
        for weight in self.recorder.parts.parameters:
            if weight.requires_grad and not (is_shard(weight) or nn.parameter.is_lazy(weight)):
                self._weights.setdefault(id(weight), {})[moment] = weight_digest(weight)

    def on_end(self) -> None:
        """Digest the datasets here, where an error in one only drops this observer."""
        datasets = {id(d): d for backward, _ in self._reads for d in _datasets_of(backward)}
        stored = {key: dataset_digest(d) if length(d) else None for key, d in datasets.items()}
        for index, (backward, read) in enumerate(self._reads):
            own = [(stored[id(dataset)], 0) for dataset in _datasets_of(backward)]
            self._reads[index] = backward, read._replace(datasets=_joined(own))

    def trace(self) -> Trace | None:
        """Return None unless this is one of several ranks, and has come to an update."""
        if self._parallelism is None:
            return None
        recorder = self.recorder
        passes = [batch.of for backward, _ in self._reads for batch in backward.batches]
        site = passes[0].site if passes else next(iter(self._called_at.values()), None)
        is_stream = any(isinstance(pass_.loader.dataset, IterableDataset) for pass_ in passes)
        return Trace(
            peers=self._parallelism.peers,
            is_averaged=self._parallelism.is_averaged,
            weights=dict(self._trained_weights(self._parallelism.wrappers)),
            reads=[read for _, read in self._reads],
            lrs=[update.lrs for update in recorder.updates[:_MAX_STEPS]],
            source="stream" if is_stream else "dataset" if passes else "no loader",
            origin=site and recorder.origin(site, "input"),
        )

    def _trained_weights(self, wrappers: list[Any]) -> Iterator[tuple[object, Weight]]:
        recorder = self.recorder
        wrapper_of = {id(p): wrapper for wrapper in wrappers for p in wrapper.parameters()}
        ignored = {
            id(weight)
            for wrapper in wrappers
            for name, weight in wrapper.module.named_parameters()
            if name in wrapper.parameters_to_ignore
        }
        sites = {id(p): site for m, site in self._called_at.items() for p in m.parameters()}
        # One rank may have more models than the others, such as an average that it evaluates.
        for number, model in enumerate(filter(recorder.is_updated, recorder.parts.models)):
            for name, weight in named_parameters(model).items():
                if id(weight) not in self._weights or id(weight) in ignored:
                    continue
                use: Use = "unwrapped"
                site = None
                if (wrapper := wrapper_of.get(id(weight))) is not None:
                    use, site = self._misuse.get(wrapper, ("synced", None))
                site = site or sites.get(id(weight))
                origin = site and recorder.origin(site, "forward")
                shown, digests = recorder.parts.parameter_name(weight), self._weights[id(weight)]
                yield (number, name, tuple(weight.shape)), Weight(shown, use, origin, digests)


def _datasets_of(backward: Backward) -> list[Any]:
    return [batch.of.loader.dataset for batch in backward.batches]


def _measure(value: Any) -> tuple[Digest | None, int]:
    tensors = list(tensors_in(value))
    return data_digest(tensors), max((tensor.numel() for tensor in tensors), default=0)


def _largest(measures: list[tuple[Digest | None, int]]) -> int:
    return max((size for _, size in measures), default=0)


def _joined(measures: list[tuple[Digest | None, int]]) -> Digest | None:
    digests = [found for found, _ in measures]
    return digest(digests) if digests and None not in digests else None
