"""Loaders of other libraries, wrappers and subclasses, and what comes with a loader."""

import io
import tarfile

import datasets
import lightning
import numpy as np
import pytest
import torch
import torch_geometric as pyg
import transformers
import webdataset as wds
from loading import (
    PLAIN,
    Made,
    audit,
    forked_workers,  # noqa: F401
    noise,
    problems,
    reasons,
)
from torch.utils import data
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import trainvet
from trainvet import TrainvetError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
FAULTY = Made(12, lambda index: (noise(index, 3) / (index != 5), index % 2))
THE_FAULT = [("inf", (0,), (5,))]


class Mapped:
    def __init__(self, loader, function):
        self.loader, self.function = loader, function

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return (self.function(*batch) for batch in self.loader)


def test_a_wrapper_is_seen_through_and_what_it_yields_is_checked():
    wrapper = Mapped(DataLoader(FAULTY, 4, shuffle=True), lambda x, y: (x, y + 1))
    result = audit(wrapper, classes=2)
    assert problems(result) == [("label-range", (1,), None), *THE_FAULT]
    assert result.findings[0].message.startswith("as Mapped yields them")
    batch = trainvet.trace(wrapper, batch_size=2, debug=True).to_dict()["tensors"]
    assert (batch[1]["values"], wrapper.loader.batch_size) == ([1, 2], 4)


def test_a_subclass_may_repair_its_batches():
    class FromZero(DataLoader):
        def __iter__(self):
            return ((x, y - 1) for x, y in super().__iter__())

    dataset = Made(20, lambda index: (noise(index, 3), 1 + index % 2))
    assert not audit(FromZero(dataset, 4, shuffle=True), classes=2, timeout=0).findings
    assert problems(audit(DataLoader(dataset, 4), classes=2, timeout=0))


def test_a_subclass_that_does_not_index_its_dataset():
    class Slicing(DataLoader):
        def __iter__(self):
            return iter((noise(0, 8, 3) / (torch.arange(8) != 5)[:, None]).split(4))

    result = audit(Slicing(Made(8, None), 4))
    assert problems(result) == [("inf", (), (5,))] and reasons(result, "worker-rng")


def test_a_wrapper_that_is_not_understood_is_listed():
    class FirstOnly(Mapped):
        def __len__(self):
            return 1

    result = audit(FirstOnly(DataLoader(PLAIN, 4), lambda *batch: batch), against=FAULTY)
    assert "audit its `loader` too" in reasons(result, "worker-rng")
    assert "augmentation" in reasons(result, "leak")


def test_fabrics_loader():
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    sampler = data.DistributedSampler(FAULTY, 1, 0)
    loader = fabric.setup_dataloaders(DataLoader(FAULTY, 4, sampler=sampler))
    result = audit(loader)
    assert [f.code for f in result.findings] == ["inf"]  # and no note: Fabric calls set_epoch
    assert problems(result) == THE_FAULT and not reasons(result, "batches")


def test_a_stateful_loader_keeps_its_place_and_its_order():
    def started():
        torch.manual_seed(0)
        loader = StatefulDataLoader(FAULTY, 4, shuffle=True)
        loader.state_dict()
        return loader

    loader = started()
    trainvet.trace(loader, batches=2)
    assert problems(audit(loader)) == THE_FAULT
    assert [y.tolist() for _, y in loader] == [y.tolist() for _, y in started()]


def test_a_hugging_face_dataset_in_each_way_of_loading():
    rows = [[index, np.inf if index == 5 else 0.0] for index in range(8)]
    table = datasets.Dataset.from_dict({"x": rows}).with_format("torch")
    by_lists = data.BatchSampler(data.RandomSampler(table), 4, False)
    for loader in (
        DataLoader(table, 4, shuffle=True),
        DataLoader(table, None, sampler=by_lists),
        DataLoader(table.to_iterable_dataset().with_format("torch"), 4),
    ):
        assert problems(audit(loader, timeout=0)) == [("inf", ("x",), (5,))]


def test_datapipes():
    def pipe():
        return IterableWrapper([noise(index, 3) for index in range(16)]).shuffle()

    result = audit(DataLoader(pipe().sharding_filter(), 4, num_workers=2))
    assert (problems(result), result.checked) == ([], 16)
    assert problems(audit(DataLoader(pipe(), 4, num_workers=2)))[0][0] == "worker-duplicates"
    assert trainvet.trace(pipe()).tensors[0].shape == (4, 3)
    assert trainvet.trace(pipe().batch(8).collate()).tensors[0].shape == (8, 3)


def test_webdataset(tmp_path):
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for index in range(8 * shard, 8 * shard + 8):
                np.save(file := io.BytesIO(), noise(index, 3).numpy())
                entry = tarfile.TarInfo(f"{index}.npy")
                entry.size = file.tell()
                tar.addfile(entry, io.BytesIO(file.getvalue()))

    def loader(**options):
        shards = wds.WebDataset(f"{tmp_path}/{{0..1}}.tar", shardshuffle=False, **options)
        batches = shards.shuffle(8).decode().to_tuple("npy").batched(4)
        return wds.WebLoader(batches, batch_size=None, num_workers=2).unbatched().batched(8)

    result = audit(loader())
    assert (problems(result), result.checked) == ([], 16)
    assert problems(audit(loader(workersplitter=None)))[0][0] == "worker-duplicates"
    assert not problems(audit(loader(resampled=True), samples=16))
    assert trainvet.trace(loader()).tensors[0].shape == (8, 3)


@pytest.mark.filterwarnings("ignore:It is not recommended")
def test_graphs():
    ring = torch.stack([torch.arange(5), torch.arange(5).roll(1)])
    graphs = [pyg.data.Data(torch.ones(5, 2), ring[:, :edges]) for edges in (2, 3, 4, 3)]
    dataset = pyg.data.InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(graphs)
    expected = next(iter(pyg.loader.DataLoader(dataset, 4))).edge_index
    (edges,) = (t for t in trainvet.trace(dataset).tensors if "edge_index" in t.path)
    assert (edges.shape, edges.stats.max) == (expected.shape, expected.max())
    assert problems(audit(dataset, timeout=0)) == [("duplicates", None, (1, 3))]  # by their edges
    assert trainvet.trace(graphs[0]).tensors[0].shape == (5, 2)
    whole = pyg.data.Data(noise(0, 5, 2), ring)
    result = audit([pyg.loader.RandomNodeLoader(whole, 2) for _ in range(2)], timeout=0)
    assert not result.findings and "only indices" in reasons(result, "leak")


def test_loaders_that_come_with_a_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train, val = DataLoader(PLAIN, 2), DataLoader(FAULTY, 3)
    for built in (
        (model, transformers.GPT2Config(), optimizer, None, train, val),
        (model, optimizer, {"train": train, "val": val}),
        (model, (train, val)),
        (PLAIN, train, FAULTY, val),
        {"model": model, "optimizer": optimizer, "loaders": {"train": train, "val": val}},
    ):
        sizes = [trainvet.trace(built, split=s).tensors[0].shape[0] for s in ("train", "val")]
        assert sizes == [2, 3]
    for built in (model, (model, transformers.GPT2Config(), optimizer)):
        with pytest.raises(TrainvetError, match="and no data"):
            trainvet.trace(built)
