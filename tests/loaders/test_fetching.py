"""Datasets that give a whole batch in one call: `__getitems__`, and a BatchSampler as sampler."""

import os

import numpy as np
import pytest
import torch
from helpers import linux_only
from loading import Made, audit, noise, problems, reasons
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader

import trainvet


class Rows(data.Dataset):
    def __init__(self, fetch, size=8):
        self.fetch, self.size = fetch, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return noise(index, 3)

    def __getitems__(self, indices):
        return self.fetch(indices)


def rows(indices):
    return [noise(index, 3) for index in indices]


def test_a_fault_that_only_getitems_has_is_found_where_torch_meets_it():
    faulty = Rows(
        lambda indices: [row / (i != 5) for i, row in zip(indices, rows(indices), strict=True)]
    )
    assert problems(audit(DataLoader(faulty, 4))) == [("inf", (), (5,))]
    assert problems(audit(DataLoader(data.Subset(faulty, [7, 5]), 2))) == [("inf", (), (1,))]
    joined = DataLoader(data.ConcatDataset([faulty]), 4)
    assert torch.cat(list(joined)).isfinite().all() and not audit(joined).findings


@pytest.mark.parametrize(
    ("fail", "code"),
    [
        (lambda: 1 / 0, "sample-error"),
        pytest.param(lambda: os._exit(3), "worker-crash", marks=linux_only),
    ],
)
def test_a_failed_batch_is_blamed_on_its_sample_or_else_on_all(fail, code):
    one = Rows(lambda indices: fail() if 6 in indices else rows(indices))
    result = audit(DataLoader(one, 4))
    assert (problems(result), result.checked) == ([(code, None, (6,))], 8)
    only_sorted = Rows(lambda indices: rows(indices) if indices == sorted(indices) else fail())
    (finding,) = audit(DataLoader(only_sorted, batch_sampler=[[0, 1], [3, 2]])).findings
    assert (finding.code, finding.samples, "together" in finding.message) == (code, (3, 2), True)


def test_getitems_need_not_work_for_one_sample():
    def standardised(indices):
        batch = torch.stack(rows(indices))
        return list((batch - batch.mean(0)) / batch.std(0))

    assert not audit(DataLoader(Rows(standardised), 4)).findings


def test_a_batch_that_cannot_be_taken_apart_is_checked_whole():
    def packed(indices):
        return {"values": torch.cat(rows(indices)) / (5 not in indices), "n": len(indices)}

    loader = DataLoader(Rows(packed), 4, collate_fn=lambda batch: batch)
    result = audit(loader, against=loader, timeout=0)
    assert problems(result)[0] == ("inf", ("values",), (4, 5, 6, 7))
    assert "cannot be taken apart" in reasons(result, "leak")


@pytest.mark.parametrize("order", [list, lambda indices: indices[::-1]])
def test_each_sample_of_a_batch_keeps_its_own_file(tmp_path, order):
    for index in range(8):
        np.save(tmp_path / f"{index}.npy", [index, np.nan if index == 4 else 0])

    def read(indices):
        return order([np.load(tmp_path / f"{index}.npy") for index in order(indices)])

    (finding,) = audit(DataLoader(Rows(read), 4)).findings
    assert (finding.samples, finding.file) == ((4,), str(tmp_path / "4.npy"))


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_batch_sampler_as_the_sampler(batch_size):
    table = data.TensorDataset(noise(0, 12, 3), torch.tensor([0, 1, 5, 1] + [0, 1] * 4))

    def loader(indices, drop_last=False):
        sampler = BatchSampler(data.SubsetRandomSampler(indices), 4, drop_last)
        return DataLoader(table, batch_size, sampler=sampler)

    result = audit(
        {"train": loader(range(7)), "val": loader(range(6, 12), True)}, classes=2, timeout=0
    )
    assert (result.checked, result.fields[0].shapes) == (7, [((3,), 7)])
    assert problems(result) == [
        ("label-range", (1,), (2,)),
        ("leak", None, (6,)),
        ("dropped-samples", None, None),
    ]
    assert not audit(
        {"train": loader(range(3, 7)), "val": loader(range(7, 12))}, timeout=0
    ).findings
    assert trainvet.trace(loader(range(7)), batch_size=2).tensors[0].shape[-2:] == (2, 3)


def test_without_batching_a_leak_could_hide_in_batches():
    loader = DataLoader(Made(3, lambda index: noise(index, 4, 2)), None)
    shifted = DataLoader(Made(3, lambda index: noise(index, 4, 2).roll(1, 0)), None)
    assert "may be batches" in reasons(audit(loader, against=shifted, timeout=0), "leak")
