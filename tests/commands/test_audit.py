"""`audit` as a whole. Its checks are tested in checks/data, and its pass in loaders."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, alarms, run_json
from loading import PLAIN, Made, audit
from torch.utils import data
from torch.utils.data import DataLoader

import trainvet
from trainvet import TrainvetError


def test_the_example_from_the_command_line(tmp_path):
    status, document = run_json(
        "audit", "data.py:get_loaders", cwd=ROOT / "examples/photos", env={"TMPDIR": str(tmp_path)}
    )
    found = {
        f["code"]: (f.get("samples"), Path(f.get("file", "")).name) for f in document["findings"]
    }
    found.pop("slow-start", None)  # on a busy machine
    assert (status, document["checked"]) == (1, 100)
    assert found == {
        "collate-error": ([6], "006.jpg"),
        "sample-error": ([41], "041.jpg"),
        "nan": ([77], "077.jpg"),
        "label-range": ([90], "090.jpg"),
        "worker-rng": (None, ""),
        "epoch-repeats": (None, ""),
        "leak": ([5], ""),
        "dropped-samples": (None, ""),
    }


def test_the_callers_random_state_stays():
    def states():
        drawn = (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        return repr((drawn, generator.get_state().tolist()))

    generator = torch.Generator()
    dataset = Made(40, lambda _: torch.rand(2) + random.random() + np.random.rand())
    sampler = data.WeightedRandomSampler([1] * 40, 40, generator=generator)
    before = states()
    for options in ({}, {"seed": 3}):
        assert not alarms(
            audit(DataLoader(dataset, 4, sampler=sampler, generator=generator), **options)
        )
        assert states() == before


def test_columns_that_vary_alike_share_one_line_of_shapes():
    def sample(index):
        hits = {name: torch.rand(2 + index % 2) for name in ("pt", "eta", "phi")}
        return {"hits": hits, "jets": torch.rand(5 + index % 2)}

    lines = audit(Made(8, sample), timeout=0).to_text(width=120).splitlines()
    assert [line.strip() for line in lines if line.startswith("    shapes")] == [
        "shapes 2 (4), 3 (4); the same in eta, phi",
        "shapes 5 (4), 6 (4)",
    ]


def test_a_config_that_nothing_takes():
    def make(cfg=None):
        return PLAIN

    assert "takes no `config`" in trainvet.trace(make, config={"n": 1}).to_text()
    assert "takes no" not in trainvet.trace(make, config={"n": 1}, args="cfg=@").to_text()
    with pytest.raises(TrainvetError, match="is no dict"):
        trainvet.trace(make, config={"model": {"n": 1}}, set="model=3")


def test_ignore_index_may_come_from_numpy():
    labelled = data.TensorDataset(torch.eye(3), torch.tensor([0, 1, 9]))
    assert alarms(audit(labelled, classes=2, timeout=0))
    for index in (np.int64(9), np.array([9]), torch.tensor(9)):
        assert not alarms(audit(labelled, classes=2, ignore_index=index, timeout=0))
    with pytest.raises(TrainvetError, match="whole number"):
        audit(labelled, ignore_index="9")
