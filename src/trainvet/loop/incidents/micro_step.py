"""What is needed to make one forward and backward pass again."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainvet.loaders.wrappers import length


class LoaderKey(NamedTuple):
    """What tells a loader from the others, also in another run of the script."""

    dataset_class: str
    dataset_len: int | None
    number: int  # among the data sets with that class and length, in the order of their first use


class LoaderKeys:
    """Gives each loader its key. One that is rebuilt over the same dataset keeps it."""

    def __init__(self) -> None:
        self._datasets: dict[tuple[str, int | None], list[int]] = {}

    def of(self, loader: Any) -> LoaderKey:
        dataset = getattr(loader, "dataset", None)
        kind = type(dataset).__name__, length(dataset)
        if id(dataset) not in (alike := self._datasets.setdefault(kind, [])):
            alike.append(id(dataset))
        return LoaderKey(*kind, alike.index(id(dataset)))


@dataclass(eq=False)
class KeptBatch:
    loader: LoaderKey
    value: Any  # as the DataLoader gave it
    samples: tuple[Any, ...] | None  # dataset indices, or None for a stream
    number: int  # in its pass
    subsets: tuple[Any, ...] = ()  # the `indices` of each Subset around the data, outermost first
    is_stacked: bool = False  # by torch's own collation, so that its rows are its samples

    @property
    def full_indices(self) -> dict[Any, int]:
        """Each sample's index in the dataset that a Subset or `random_split` has taken it from."""
        found = {}
        for sample in (self.samples or ()) if self.subsets else ():
            with suppress(LookupError, TypeError, ValueError):  # A subclass may index otherwise.
                index = sample
                for indices in self.subsets:
                    index = int(indices[index])
                found[sample] = index
        return found


@dataclass(eq=False)
class KeptCall:
    """The first call of a model in a micro-step."""

    module_class: str  # without wrappers such as DDP
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The tensors in the script's variables that are new since the micro-step before, such as `y`.
    variables: dict[str, Any]


class RandomStates(NamedTuple):
    """The random states of a micro-step. Once stored, each is as `random_state` returns it."""

    # After the last batch, backward pass or update before the call. Mixup and noise draw from it.
    before_call: Any
    at_call: Any  # None if the model's call was not seen


@dataclass(eq=False)
class MicroStep:
    """From a model's first call with gradients to the backward pass that follows."""

    batches: tuple[KeptBatch, ...] = ()  # several where loaders are zipped
    call: KeptCall | None = None  # only if there is no batch
    # Those of the earlier backward passes on the same batch, as in a GAN, and then its own.
    random_states: list[RandomStates] = field(default_factory=list)
    loss: float | None = None  # without a scaler's factor
    gradient_norm: float | None = None
    lrs: tuple[tuple[float | None, ...], ...] = ()  # of each optimizer's parameter groups

    @property
    def samples(self) -> tuple[Any, ...] | None:
        return self.batches[0].samples if self.batches else None
