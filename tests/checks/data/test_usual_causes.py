"""Errors of samples with one usual cause, and workers that cannot be spawned."""

import multiprocessing
import os
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import trainvet
from trainvet.findings.stories import stories
from trainvet.loaders.inspection.pickling import unpicklable_in

ROWS = np.random.default_rng(0).random((16, 3), "float32")
TABLE = pd.DataFrame(ROWS, index=range(0, 32, 2), columns=list("abc"))
MIXED = TABLE.assign(c=TABLE["c"] > 0.5).to_numpy()


class Samples(Dataset):
    def __init__(self, get):
        self.get = get

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.get(index)


def audit(get, shuffle=True):
    return trainvet.audit(DataLoader(Samples(get), 4, shuffle=shuffle), timeout=0).findings


@pytest.mark.parametrize(
    ("broken", "cure", "cured", "failing"),
    [
        (lambda n: TABLE["a"][n], ".iloc[index]", lambda n: TABLE["a"].iloc[n], 8),
        (
            lambda n: TABLE.loc[n].tolist(),
            "reset_index(drop=True)",
            lambda n: TABLE.reset_index(drop=True).loc[n].tolist(),
            8,
        ),
        (
            lambda n: torch.tensor(MIXED[n]),
            '.astype("float32")',
            lambda n: torch.tensor(MIXED[n].astype("float32")),
            16,
        ),
        (lambda n: {"x": ROWS[n, ::-1]}, ".copy()", lambda n: {"x": ROWS[n, ::-1].copy()}, 16),
    ],
)
def test_one_error_in_many_samples_is_told_once_with_its_cure(broken, cure, cured, failing):
    findings = audit(broken)
    ((first, _),) = stories(findings)
    assert f"`{cure}`" in first.hint
    assert f"{failing} of 16 samples" in first.message
    assert len({sample for finding in findings for sample in finding.samples}) == failing
    assert not audit(cured)


@pytest.mark.parametrize("get", [lambda n: TABLE[n], lambda n: TABLE["a"][99], lambda n: {}[n]])
def test_another_key_error_gets_no_cause(get):
    ((first, _),) = stories(audit(get))
    assert first.hint.startswith("Training stops at the first of them.")


def test_none_among_strings_fails_wherever_shuffling_can_put_it_first():
    def get(n, missing=None):
        return {"x": ROWS[n], "text": missing if n == 6 else f"a thing {n}"}

    (finding,) = audit(get)
    assert (finding.code, finding.path, finding.samples) == ("collate-error", ("text",), (6,))
    assert not audit(get, shuffle=False)
    assert not audit(partial(get, missing=""))


def test_a_truncated_image_is_named_without_a_worker(tmp_path):
    file = tmp_path / "cut.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), "uint8")).save(file)
    os.truncate(file, file.stat().st_size - 60)

    def get(n):
        if n == 5:
            with Image.open(file) as image:
                image.load()
        return ROWS[n]

    assert [(f.samples, f.file) for f in audit(get)] == [((5,), str(file))]


class DropsItsHandle:
    def __init__(self):
        self.handle = threading.Lock()

    def __getstate__(self):
        del self.handle
        return vars(self)


def test_what_cannot_be_pickled_is_named():
    def local(n): ...

    behind_data = SimpleNamespace(files=list(range(10**5)), steps=[partial(lambda: 0)])
    assert unpicklable_in(behind_data).startswith("the lambda at test_usual_causes.py:")
    assert unpicklable_in(Samples(local)) == "`local`, which is defined inside a function"
    assert unpicklable_in(Samples(threading.Lock())) == "a _thread.lock"
    with open(__file__) as file:
        assert unpicklable_in(Samples(file)) == "an open file"
    careful = DropsItsHandle()
    sound = [careful, multiprocessing.Value("i"), torch.ones(2), torch.Generator(), TABLE, audit]
    assert unpicklable_in(Samples(sound)) is None
    assert careful.handle


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="it needs a fork")
@pytest.mark.parametrize(("context", "codes"), [(None, ["needs-fork"]), ("fork", [])])
def test_a_lambda_is_noted_unless_the_loader_asks_for_a_fork(context, codes, monkeypatch):
    # As in a new process, where nothing has chosen a start method yet.
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    data = Samples(lambda n: ROWS[n])
    loader = DataLoader(data, 4, shuffle=True, num_workers=1, multiprocessing_context=context)
    assert [f.code for f in trainvet.audit(loader).findings if f.code != "slow-start"] == codes
