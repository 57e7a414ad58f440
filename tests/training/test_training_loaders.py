"""Loaders: what they yield, and that it depends on nothing but seed, epoch and index."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import ROOT
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import trainvet
from trainvet import TrainvetError
from trainvet.training import make_loaders


class Noisy(Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index, random.random(), np.random.rand(), torch.rand(()).item()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


def mixing(samples):
    return [*samples, ("mix", random.random())]


def reciprocal(samples):
    return 1 / samples[0]


def noisy(**options):
    return make_loaders(Noisy(), Noisy(), **{"batch_size": 4, "collate": mixing, **options})


def values(loader):
    return [batch.tolist() for batch in loader]


def test_splits():
    part = TensorDataset(torch.arange(3))
    test = {"pairs": [(0, 1), (2, 3), (4, 5)], "long": range(9)}
    loaders = make_loaders(
        range(7), [part, part], test, batch_size=2, shuffle=False, limits={"Test": 5, "train": 99}
    )
    assert values(loaders.train) == [[0, 1], [2, 3], [4, 5]]
    assert [batch.tolist() for (batch,) in loaders.val] == [[0, 1], [2, 0], [1, 2]]
    assert [first.tolist() for first, _ in loaders.test["pairs"]] == [[0, 2], [4]]
    assert values(loaders.test["long"]) == [[0, 1], [2, 3], [4]]
    assert [len(loaders.train), len(loaders.val), len(loaders.test["long"])] == [3, 3, 3]


def test_it_is_a_dataloader_over_the_users_dataset():
    dataset = Noisy()
    train, val, test = make_loaders(dataset, batch_size=4, workers=1)
    assert isinstance(train, DataLoader)
    assert (train.dataset, train.batch_size, train.drop_last) == (dataset, 4, True)
    assert train.persistent_workers and not train.pin_memory
    assert (val, test) == (None, {})


def test_order_moves_on_with_each_pass_and_follows_the_seed():
    def passes(seed):
        loader = make_loaders(range(100), batch_size=40, seed=seed, limits={"train": 40}).train
        return [values(loader)[0] for _ in range(3)]

    orders = passes(0)
    assert all(sorted(order) == list(range(40)) for order in orders)
    assert orders == passes(0)
    assert len({tuple(order) for order in orders + passes(1)}) == 6


def test_a_loader_rebuilt_from_the_sampler_moves_on_too():
    ours, source = (make_loaders(range(20), batch_size=4).train for _ in range(2))
    rebuilt = DataLoader(source.dataset, batch_sampler=source.batch_sampler)
    assert [values(rebuilt), values(rebuilt)] == [values(ours), values(ours)]


def test_a_pass_that_is_left_early_counts():
    whole, peeked = noisy().train, noisy().train
    list(whole), next(iter(peeked))
    assert list(whole) == list(peeked)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pass_goes_on_after_a_batch_that_fails(workers):
    options = {"batch_size": 1, "shuffle": False, "collate": reciprocal, "workers": workers}
    loader = make_loaders([1, 0, 4], **options).train
    iter(loader)  # which is no pass yet
    batches = iter(loader)
    assert (len(batches), next(batches)) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches) == 0.25
    assert (loader.state_dict()["epoch"], loader.state_dict()["used"]) == (0, 3)


def test_randomness_is_by_seed_epoch_and_index():
    def draws(loader):
        return {sample[0]: sample[1:] for batch in loader for sample in batch[:-1]}

    loaders = noisy(batch_size=2)
    first, second = draws(loaders.train), draws(loaders.train)
    assert first == draws(noisy(batch_size=7, shuffle=False).train)
    numbers = [round(n, 6) for epoch in (first, second) for drawn in epoch.values() for n in drawn]
    assert len(set(numbers)) == 2 * 14 * 3
    assert list(loaders.val) == list(loaders.val)


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_change_nothing_and_global_state_is_left_alone(workers):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, ours, plain = states(), noisy(workers=workers), noisy()
    for _ in range(2):
        assert list(ours.train) == list(plain.train)
        assert list(ours.val) == list(plain.val)
    assert states() == before


@pytest.mark.parametrize("taken", [0, 1, 3, 4])
def test_position(taken):
    loader, again = noisy().train, noisy().train
    list(loader)
    batches = iter(loader)
    for _ in range(taken):  # the fourth finds the pass at its end
        next(batches, None)
    again.load_state_dict(loader.state_dict())
    if taken < 4:
        assert list(again) == list(batches)
    assert list(again) == list(loader) != []


def test_position_under_other_settings():
    loader = make_loaders(range(12), batch_size=4, seed=1).train
    first, *rest = values(make_loaders(range(12), batch_size=4, seed=1).train)
    assert next(iter(loader)).tolist() == first
    other = make_loaders(range(12), batch_size=8).train
    with pytest.warns(UserWarning) as caught:
        other.load_state_dict(loader.state_dict())
    assert ["seed=1" in str(caught[0].message), "batch_size=4" in str(caught[1].message)] == [1, 1]
    assert values(other) == [rest[0] + rest[1]]
    with pytest.raises(TrainvetError, match="had 12 samples, and has 13"):
        make_loaders(range(13), batch_size=4).train.load_state_dict(loader.state_dict())


def test_streams_keep_their_own_order():
    loaders = make_loaders([Stream(), Stream()], Stream(), batch_size=4)
    assert values(loaders.train) == [[0, 1, 2, 3], [4, 0, 1, 2]]
    assert values(loaders.val) == [[0, 1, 2, 3], [4]]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"train": range(3)}, "3 samples, which fill no batch of 4"),
        ({"train": []}, "0 samples"),
        ({"train": "data/train"}, "train is of type str"),
        ({"val": {"a": Noisy()}}, "val is of type dict"),
        ({"train": [Stream(), Noisy()]}, "cannot be joined"),
        ({"train": Stream(), "limits": {"train": 2}}, "no indices"),
        ({"test": Noisy()}, "mapping from name to dataset"),
        ({"limits": {"valid": 3}}, "train, val, test"),
        ({"limits": {"train": -1}}, "a limit must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"workers": 1.5}, "workers must be"),
    ],
)
def test_bad_arguments(arguments, said):
    with pytest.raises(TrainvetError, match=said):
        make_loaders(**{"train": Noisy(), "batch_size": 4, **arguments})


class Ragged(Dataset):
    collate_fn = staticmethod(len)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [0] * index


def test_a_datasets_own_collate_function():
    splits = [Ragged(), Ragged()], Ragged(), {"plain": range(3)}
    loaders = make_loaders(*splits, batch_size=3, limits={"train": 6})
    assert (list(loaders.train), list(loaders.val)) == ([3, 3], [3, 1])
    assert values(loaders.test["plain"]) == [[0, 1, 2]]
    assert list(make_loaders(Ragged(), batch_size=1, collate=list, shuffle=False).train)[1] == [[0]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_copy_shares_no_position_and_no_workers(workers):
    loader, whole = noisy(workers=workers).train, list(noisy().train)
    batches = iter(loader)
    first, position = next(batches), loader.state_dict()
    twin = copy.copy(loader)
    assert list(twin) == whole
    assert len(list(twin.batch_sampler)) == 3
    assert loader.state_dict() == position
    assert [first, *batches] == whole


def test_trace_and_audit_take_changed_copies():
    seen = []

    def recording(samples):
        seen.append(samples)
        return torch.tensor(samples)

    loaders = make_loaders(range(20), batch_size=4, collate=recording)
    position = loaders.train.state_dict()
    trainvet.trace(loaders, debug=True, batch_size=2)
    assert seen[0] == [0, 1]
    assert trainvet.audit(loaders).findings == ()
    assert loaders.train.state_dict() == position


def test_set_epoch():
    loader, plain = noisy().train, noisy().train
    epochs = [list(plain) for _ in range(3)]
    next(iter(loader))
    for epoch in (0, 2, 2, 1):
        loader.sampler.set_epoch(epoch)
        assert list(loader) == epochs[epoch]
    next(iter(loader))
    plain.load_state_dict(loader.state_dict())
    plain.sampler.set_epoch(2)
    assert list(plain) == epochs[2][1:]


def test_a_chain_over_a_generator_loses_no_stream():
    chain = torch.utils.data.ChainDataset(Stream() for _ in range(2))
    assert values(make_loaders(chain, batch_size=5).train) == [[0, 1, 2, 3, 4]] * 2


def test_a_sampler_that_an_earlier_release_pickled():
    sampler = pickle.loads((ROOT / "tests/fixtures/sampler_1.pickle").read_bytes())
    assert list(sampler) == [5, 1, 0, 2, 3, 4]


def test_a_loader_that_an_earlier_release_pickled():
    pytest.importorskip("torch", minversion="2.4")  # before which no Generator can be pickled
    loader = pickle.loads((ROOT / "tests/fixtures/loader_1.pickle").read_bytes())
    assert values(loader) == [[1, 5], [4, 0], [2, 3]]
    assert values(pickle.loads(pickle.dumps(loader))) == values(loader) == [[0, 3], [4, 2], [1, 5]]
