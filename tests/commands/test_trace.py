"""`trace` on real loaders."""

import json
import shlex
import sys
from collections import UserList, namedtuple

import datasets
import lightning
import numpy as np
import pytest
import torch
from helpers import ROOT, document_of, run, run_json
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import trainvet
from trainvet import TrainvetError, training

NUMBERS = TensorDataset(torch.arange(20.0))


def first_values(target, **options):
    return document_of(trainvet.trace(target, **options))["tensors"][0]["values"]


def failure(target, **options):
    with pytest.raises(TrainvetError) as caught:
        trainvet.trace(target, **options)
    return caught.value


class Stream(data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.arange(float(self.count)))


def test_the_editing_example_runs_as_written():
    command = """trace scripts/train.py:EditDataset --config config/grpo.py:small
        --arg root=@dataset --arg dropout=0.0 --split train --batch-size 2
        --names prompts,instructions,metadata,paths,images,groups --then process.py:run"""
    status, document = run_json(*shlex.split(command), cwd=ROOT / "examples/editing")
    assert (status, document["split"], document["dataset_len"]) == (0, "train", 4)
    assert document["config"]["train.learning_rate"] == 3e-4
    assert [(t["path"], t["shape"]) for t in document["tensors"]] == [
        (["images", 0], [48, 48, 3]),
        (["images", 1], [48, 56, 3]),
    ]
    (stage,) = document["stages"]
    shapes = {tuple(t["path"]): t["shape"] for t in stage["tensors"]}
    assert (shapes["input_ids", 0], shapes["attention_mask", 0]) == ([2, 5], [2, 9, 9])
    assert (stage["name"], len(stage["tree"]["entries"])) == ("process.py:run", 6)


def test_the_video_example(project, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/video")
    result = trainvet.trace(
        "data.py:get_loaders",
        config="configs/pretrain.py",
        config_base="configs/base.py",
        set=["data.batch_size=8", "data.size=16"],
        debug=True,
    )
    assert result.tensors[0].shape == (8, 20, 3, 16, 16)
    assert (
        "total_vids 24" in result.to_text()
        and "'bounce/0000.mp4', 'orbit/0000.mp4'" in result.to_text()
    )


def test_spawned_workers_and_noisy_code(project):
    code = """
        import atexit, ctypes, os, torch
        from beside import SCALE
        print("importing"); atexit.register(print, "leaving")
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                print("in Python"); os.write(1, b"raw"); ctypes.CDLL(None).puts(b"in C")
                assert "OPENBLAS_NUM_THREADS" not in os.environ
                return index * SCALE
        def make():
            options = dict(num_workers=1, multiprocessing_context="spawn")
            return torch.utils.data.DataLoader(Data(), 2, **options)
    """
    # `turtle` is a module of Python's, so this file cannot be imported by its own name.
    project({"deep/turtle.py": code, "deep/beside.py": "SCALE = 5"})
    done = run("trace", "turtle.py:make", "--json", cwd="deep", env={"PYTHONSAFEPATH": "1"})
    assert json.loads(done.stdout)["tensors"][0]["values"] == [0, 5]
    assert all(word in done.stderr for word in ("importing", "in Python", "raw", "leaving"))


def test_an_exception_in_a_worker_is_theirs(project):
    code = """
        import torch
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                return {"a": 1}["image"]
    """
    project({"d.py": code})
    done = run("trace", "d.py:Data", "--workers", 1)
    assert done.returncode == 2
    assert done.stderr.splitlines()[0] == "trainvet: loading batch 0 raised KeyError: 'image'"
    assert [line.split(", ")[1] for line in done.stderr.splitlines() if "File" in line] == [
        "line 6"
    ]


def test_a_loader_is_used_as_it_is_unless_options_say_otherwise():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * x for (x,) in super().__iter__())

    loader = Doubling(NUMBERS, 3, shuffle=True, num_workers=1, persistent_workers=True)
    assert first_values(loader, debug=True) == [0, 2, 4]
    assert first_values(loader, debug=True, batch_size=2) == [0, 2]
    assert (loader.batch_size, loader.num_workers, loader._iterator) == (3, 1, None)
    shuffled = [first_values(DataLoader(NUMBERS, 4, shuffle=True), seed=s) for s in (1, 1, 2)]
    assert shuffled[0] == shuffled[1] != shuffled[2]


@pytest.mark.parametrize(
    ("sampler", "values"),
    [
        (data.SubsetRandomSampler([7, 8, 9, 10, 11]), [7, 8, 9]),
        (data.WeightedRandomSampler([0, 0] + [1] * 18, 20), [2, 3, 4]),
        (data.DistributedSampler(NUMBERS, 2, 1), [1, 3, 5]),
    ],
)
def test_debug_keeps_a_samplers_share(sampler, values):
    assert first_values(DataLoader(NUMBERS, 3, sampler=sampler), debug=True) == values


def test_batch_samplers():
    loader = DataLoader(NUMBERS, batch_sampler=[[5, 1], [2]])
    assert first_values(loader) == [5, 1]
    assert "made by list" in failure(loader, batch_size=3).message


class Module(lightning.LightningDataModule):
    def setup(self, stage):
        self.start = {"fit": 0, "test": 10}[stage]

    def train_dataloader(self):
        return DataLoader(data.Subset(NUMBERS, [self.start]))

    def test_dataloader(self):
        return [DataLoader(data.Subset(NUMBERS, [self.start]))]


def part(start):
    return data.Subset(NUMBERS, [start])


TABLE = datasets.Dataset.from_dict({"x": [10.0], "text": ["a"]})


@pytest.mark.parametrize(
    ("target", "split"),
    [
        ({"train": part(0), "valid": part(10), "classes": 5}, "val"),
        ({"train_loader": DataLoader(part(0)), "val_loader": DataLoader(part(10))}, "validation"),
        ((DataLoader(part(0)), data.SequentialSampler([]), DataLoader(part(10)), 5), "val"),
        ((part(0), None, part(10)), "test"),
        (namedtuple("Loaders", "train test")(part(0), {"a": part(1), "b": part(10)}), "b"),
        ({"train": [torch.zeros(1)], "val": [torch.tensor([10])]}, "val"),
        (datasets.DatasetDict(validation=TABLE), None),
        (TABLE.with_format("torch"), None),
        (TABLE.to_iterable_dataset(), None),
        (Module, "test"),
        (lambda split: part(10 * (split == "dev")), "dev"),
        (lambda: (torch.tensor([n]) for n in (10, 11)), None),
    ],
)
def test_kinds_of_target(target, split):
    assert first_values(target, split=split) == [10]


def test_a_missing_split():
    assert failure(Module, split="val").hint == "Choose one with --split: train, test."
    assert "gave None" in failure(lambda: None).message


@pytest.mark.parametrize(
    ("target", "why"),
    [
        (TensorDataset(torch.zeros(0)), "its dataset has no samples"),
        (DataLoader(NUMBERS, 32, drop_last=True), "20 samples do not fill a batch of 32"),
        (DataLoader(NUMBERS, sampler=[]), "draws none of 20 samples"),
        (DataLoader(Stream(3), 4, drop_last=True), "drop_last drops them"),
        (Stream(0), "ends at once"),
        (iter(()), "used up"),
    ],
)
@pytest.mark.parametrize("command", [trainvet.trace, trainvet.audit])
def test_an_empty_loader_says_why(target, why, command):
    if command.__name__ == "audit" and why == "drop_last drops them":
        assert command(target, split="val").findings[0].code == "dropped-samples"
        return
    with pytest.raises(TrainvetError, match=why):
        command(target)


def test_stages_show_where_a_nan_comes_from():
    class Shift:
        def __init__(self, config, by):
            self.by = by + config["more"]

        def __call__(self, batch):
            return batch[0].sub_(self.by)

    def root(x, debug=False):
        return {"root": x.sqrt()}

    result = trainvet.trace(
        Stream(6),
        names=(),
        then=[lambda x: [x], Shift, root],
        batches=3,
        config={"more": 1},
        args="by=1",
    )
    assert [(f.code, f.batch, f.stage, f.path) for f in result.findings] == [
        ("nan", 0, "root", ("root",))
    ]
    assert [step.tensors[0].stats.min for step in (result.batches[0], *result.stages)] == [
        0,
        0,
        -2,
        0,
    ]
    assert "ended after 2 batches" in document_of(result)["skipped"][0]["reason"]
    assert "batch 0 after root, root: 2 NaN" in result.to_text()


def test_every_leaf_is_examined():
    batch = [{"x": torch.zeros(2)} for _ in range(500)]
    batch[431]["x"][1] = torch.inf
    result = trainvet.trace([batch])
    assert [(f.code, f.path) for f in result.findings] == [("inf", (431, "x"))]
    assert len(result.to_text().splitlines()) < 30


def test_many_batches_keep_few_pictures():
    result = trainvet.trace([torch.zeros(2, 3, 8, 8) / (n != 20) for n in range(30)], batches=30)
    assert [n for n, step in enumerate(result.batches) if step.shown.preview] == [0, 1, 2, 3, 20]


def test_our_own_loader_keeps_its_epoch():
    loader = training.make_loaders(NUMBERS, batch_size=4).train
    assert first_values(loader) == first_values(loader) == next(iter(loader))[0].tolist()


def test_names_must_fit():
    assert "2 names for 1 slot" in failure(NUMBERS, names="a,b").message
    assert "is a dict" in failure(TABLE, names="a").message


def test_a_saved_batch_reads_as_it_was_traced(tmp_path):
    batch = (
        torch.ones(100_000)[:3].bfloat16(),
        torch.arange(100_000)[5:8],
        [Image.new("RGB", (5, 4), "red")],
        ["text"],
    )
    path = tmp_path / "batch.pt"
    traced = trainvet.trace([batch], names="a,b,images,words", save=path)
    shown = trainvet.show(path)
    assert [(t.path, t.shape, t.stats) for t in shown.tensors] == [
        (t.path, t.shape, t.stats) for t in traced.tensors
    ]
    assert not shown.findings and torch.load(path)["words"] == ["text"]
    assert "cannot be saved" in failure([(lambda: 0,)], save=path).message
    assert not trainvet.diff(path, path).differs and list(tmp_path.iterdir()) == [path]


class Collating(data.IterableDataset):
    @staticmethod
    def collate_fn(samples):
        return torch.tensor(samples) + 100

    def __iter__(self):
        return iter(range(4))


def test_chained_streams_keep_their_own_collate_function():
    assert trainvet.trace(Collating() + Collating()).tensors[0].stats.min == 100


def test_numpy_integers_count_as_whole_numbers():
    two = np.int64(2)
    result = trainvet.trace(NUMBERS, batches=two, batch_size=two, seed=two)
    assert [batch["tensors"][0]["shape"] for batch in document_of(result)["batches"]] == [[2], [2]]


@pytest.mark.parametrize(
    "options", [{"target": UserList([1, 2])}, {"target": [{"x": 1}], "save": "a"}]
)
def test_without_torch_the_error_says_what_to_install(options, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(TrainvetError, match=r"pip install torch") as caught:
        trainvet.trace(**options)
    assert caught.value.code == "missing-package"
