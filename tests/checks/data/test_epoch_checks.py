"""What an epoch draws, in which order, and what it leaves changed, beside healthy twins."""

import os

import numpy as np
import pytest
import torch
from loading import (
    Made,
    Stream,
    audit,
    codes,
    forked_workers,  # noqa: F401
    noise,
    own_generator,
    problems,
    reasons,
)
from torch import distributed, nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from trainvet import TrainvetError
from trainvet.loaders.inspection.object_lists import object_lists

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def findings(dataset, split="train", **options):
    return audit({split: DataLoader(dataset, **{"batch_size": 4} | options)}, timeout=0).findings


class Stored(data.Dataset):
    def __init__(self, change, make=lambda i: {"points": 1 + noise(i, 5), "y": i % 2}):
        self.rows, self.change = [make(index) for index in range(16)], change

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.change(self.rows[index])


def in_place(function):
    return lambda row: {"points": function(row["points"]).clone(), "y": row["y"]}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x: x.mul_(0.5), "each read of a sample halves it, since it changes dataset.rows"),
        (lambda x: x.sub_(1), "adds -1 to it"),
        (lambda x: x[2:].add_(x[:3].clone()), "alters it further"),
        (lambda x: x.copy_(x.roll(1)), "alters it further"),
        (lambda x: x.add_(torch.randn(5)), "alters it further"),
        (lambda x: x.index_fill_(0, torch.randint(5, (1,)), 0), "alters it further"),
    ],
)
def test_a_read_that_changes_what_is_stored(change, said):
    (finding,) = findings(data.Subset(Stored(in_place(change)), range(12)), shuffle=True)
    assert (finding.code, finding.path) == ("mutated-sample", ("points",))
    assert said in finding.message
    assert not findings(Stored(in_place(lambda x: change(x.clone()))), shuffle=True)


def test_a_change_in_place_is_not_taken_for_the_workers_randomness():
    table = {index: np.full(3, 1.0 + index) for index in range(8)}

    def load(index):
        table[index] /= 255
        return table[index].copy(), index % 2

    result = audit(DataLoader(Made(8, load), 4, num_workers=2), ignore="slow-start")
    assert problems(result) == [("mutated-sample", (0,), None)] and result.random_fields == ()
    assert table[0][0] == 1


def test_lists_that_grow_and_keys_that_are_taken():
    def append(row):
        row["text"] += " </s>"
        return dict(row)

    (finding,) = findings(Stored(append, lambda i: {"text": f"row {i}"}))
    assert "makes it longer by 5" in finding.message
    taken = Stored(lambda row: (row["points"], row.pop("y")))
    (finding,) = audit(DataLoader(taken, 4)).findings
    assert "the second read of a sample raises KeyError" in finding.message


def test_state_that_is_no_change_to_a_sample():
    assert not findings(own_generator(), shuffle=True)
    cache, calls = {}, iter(range(10**6))
    assert not findings(
        Made(8, lambda i: cache[i] if i in cache else cache.setdefault(i, noise(i, 3)))
    )
    assert not findings(Made(8, lambda i: noise(i, 3) + next(calls) / 100))


@pytest.mark.parametrize("kind", [Made, lambda size, load: Stream(size, load, False)])
def test_one_buffer_for_every_sample(kind):
    buffer = torch.empty(3)
    (finding,) = findings(kind(8, lambda i: (buffer.copy_(noise(i, 3)), i % 2)))
    assert (finding.code, finding.severity, finding.path) == ("mutated-sample", "error", (0,))
    assert not findings(kind(8, lambda i: (buffer.copy_(noise(i, 3)).clone(), i % 2)))
    assert not findings(kind(8, lambda i: (buffer.copy_(noise(i, 3)), i % 2)), batch_size=1)


def by_class(index):
    return noise(index, 3), index // 16


SORTED = Made(48, by_class)


@pytest.mark.parametrize(
    "dataset",
    [
        SORTED,
        Stream(48, by_class, False),
        Made(48, lambda i: (noise(i, 3), torch.eye(3)[i // 16])),
        Made(48, lambda i: (noise(i, 3), ("ant", "bee", "cat")[i // 16])),
        Made(48, lambda i: (("neg", "pos")[i // 24], f"review {i}")),
        data.ConcatDataset(
            Made(16, lambda i, name=name: {"x": noise(ord(name) * 99 + i, 3), "label": name})
            for name in "abc"
        ),
    ],
)
def test_training_data_that_is_sorted_by_class(dataset):
    (finding,) = findings(dataset)
    assert (finding.code, finding.severity) == ("sorted-batches", "warning")
    assert finding.message.endswith("each batch has one class")


def test_orders_that_are_not_sorted_or_do_no_harm():
    assert not findings(SORTED, shuffle=True)
    assert not findings(SORTED, "val")
    assert not findings(SORTED, batch_size=48)
    assert not findings(Made(48, lambda i: (noise(i, 3), int(i == 47))))
    assert not audit(SORTED, timeout=0).findings
    assert not audit({"train": DataLoader(SORTED, 4, True)}, debug=True, timeout=0).findings
    (finding,) = findings(Made(64, lambda i: (noise(i, 3), i // 16 % 2)))
    assert (finding.severity, "long runs" in finding.message) == ("note", True)
    one_class_each = [range(start, start + 4) for start in range(0, 48, 4)]
    (finding,) = findings(SORTED, batch_size=1, batch_sampler=one_class_each)
    assert (finding.severity, "its sampler" in finding.message) == ("note", True)


def test_samplers_that_were_built_for_fewer_samples():
    def said(sampler, split="train"):
        found = findings(Made(48, lambda i: noise(i, 3)), split, sampler=sampler)
        return " ".join(f.message for f in found if f.code == "sampler-coverage")

    weighted = data.WeightedRandomSampler
    assert "has 3 weights, so 45 of 48 samples are never drawn" in said(weighted([1, 2, 3], 48))
    assert "given a list of 8" in said(data.SequentialSampler(list(range(40, 48))))
    assert "draws only 3 of 48" in said(weighted([1] * 48, 3))
    assert "with replacement" in said(weighted([1] * 48, 48), "val")
    assert "48 draws, of only 3" in said([0, 1, 2] * 16)
    assert not said(weighted([1] * 24 + [0] * 24, 24))
    assert not said(data.SubsetRandomSampler(range(8)))
    assert not said(data.DistributedSampler(range(48), 4, 1))


def test_a_last_batch_of_one():
    rows = TensorDataset(noise(0, 17, 3))
    (finding,) = findings(rows, shuffle=True)
    assert (finding.code, finding.severity) == ("last-batch", "note")
    assert [f.code for f in findings(Stream(17, rows.__getitem__, False))] == ["last-batch"]
    setup = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), DataLoader(rows, 4)
    assert codes(audit(lambda: setup, timeout=0)) == [("warning", "last-batch")]
    assert not findings(rows, shuffle=True, drop_last=True)
    assert not findings(rows, "val")
    assert not findings(rows, batch_size=5)


class Shards(data.IterableDataset):
    def __init__(self, number, place):
        self.number, self.place = number, place

    def __iter__(self):
        rank, world_size = self.place()
        shards = range(rank, self.number, world_size)
        return (noise(100 * shard + row, 3) for shard in shards for row in range(8))


@pytest.mark.parametrize(
    "place",
    [
        lambda: (distributed.get_rank(), distributed.get_world_size()),
        lambda: (int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])),
        lambda: (int(os.environ["RANK"]), 2),
    ],
)
def test_a_stream_whose_shards_do_not_divide_among_the_ranks(place):
    (finding,) = audit(DataLoader(Shards(3, place), 4), ranks=2, timeout=0).findings
    assert finding.message == (
        "the loader has 4 batches on rank 0 and 2 batches on rank 1, so DDP will hang at the end "
        "of the epoch"
    )
    assert not audit(DataLoader(Shards(4, place), 4), ranks=2, timeout=0).findings
    assert not distributed.is_initialized() and "RANK" not in os.environ


def test_ranks_of_an_indexed_dataset():
    rows = TensorDataset(noise(0, 18, 3))

    def sliced(rank, world_size, split):
        return DataLoader(data.Subset(rows, range(rank, 17, world_size)), 2, drop_last=False)

    def dealt():
        return DataLoader(rows, 4, sampler=data.DistributedSampler(rows, shuffle=False))

    assert problems(audit(sliced, ranks=4, timeout=0)) == [("uneven-ranks", None, None)]
    assert codes(audit(sliced, ranks=4, split="val", timeout=0)) == [("note", "uneven-ranks")]
    result = audit(dealt, ranks=4, timeout=0)
    assert not problems(result) and "takes no `rank`" in reasons(result, "uneven-ranks")
    with pytest.raises(TrainvetError, match="ranks"):
        audit(dealt, ranks=0)
    with pytest.raises(TrainvetError, match="--ranks is for"):
        audit(["python", "train.py"], ranks=2)


class Texts(data.Dataset):
    def __init__(self, texts):
        self.texts = texts

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return torch.tensor([index, len(self.texts[index])])


def test_a_list_that_each_worker_copies():
    def found(texts, workers):
        loader = DataLoader(Texts(texts), 4, num_workers=workers)
        return audit(loader, samples=4, timeout=0, ignore="slow-start").findings

    texts = [str(index).ljust(1000) for index in range(60_000)]
    (finding,) = found(texts, 2)
    assert (finding.code, finding.severity) == ("memory-growth", "warning")
    assert (
        "Texts.texts holds 60,000 Python objects, so each worker grows by about 62"
        in finding.message
    )
    assert not found(texts, 0)
    assert not object_lists(Texts(np.zeros(60_000, "S1000")))
    assert object_lists(Texts(texts[:1] * 60_000))[0].size == 0
