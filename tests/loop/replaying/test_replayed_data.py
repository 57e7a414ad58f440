"""Faults in the data: the sample to look up, the line that made the value, and a fix."""

import os
import sys

import pytest
import torch
from planted import LOADER, LOOP, script, told
from rehearsing import line_of
from replaying import replay, watch_and_replay
from watching import watch

import trainvet
from trainvet.commands.replay.run import _refused_folders
from trainvet.loop.incidents.reading import read_incident
from trainvet.user_code.tracebacks import Failure

DATASET = """
    import numpy as np
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 96
        def __getitem__(self, index):
            x = X[index]
            torch.where(x > 9, (x - 9).log(), 0)
            return {}, Y[index]
    loader = DataLoader(Data(), batch_size=8)
"""


def test_a_split_that_differs_in_each_start():
    loader = """
        class Files(torch.utils.data.Dataset):
            def __init__(self): self.files = [f"{index}.png" for index in range(96)]
            def __len__(self): return 96
            def __getitem__(self, index): return X[index], Y[index]
        Subset = torch.utils.data.Subset
        part = Subset(Subset(Files(), torch.arange(96).roll(3)), range(8, 96))
        loader = DataLoader(part, batch_size=8)
    """
    source = script(loader=loader)
    result = replay(watch(source).incident.folder, source.replace("roll(3)", "roll(40)"))
    assert "for sample 24 (index 29 of the full dataset, 29.png)," in result.findings[0].message


@pytest.mark.parametrize(
    ("op", "code"),
    [("div", "x / (x.std() + 0)"), ("log", "np.log(x.numpy() + 0) + 2")],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_the_line_of_the_dataset_that_computes_the_value(op, code):
    source = script("X[29] = 0\n", DATASET.format(code), LOOP.replace("(x)", "(x.abs() + 1)"))
    folder = watch(source).incident.folder
    result = replay(folder, source)
    assert told(result) == ("input", op, line_of(source, code), (29,))
    assert result.findings[0].message.endswith("in field `0` as the data is loaded")
    assert replay(folder, source.replace(" + 0)", " + 1e-6)")).reproduced is False


def test_a_stored_nan_is_blamed_on_no_line_of_the_dataset():
    source = script(
        "X[29] = torch.nan\n", DATASET.format("x * (1 / torch.tensor(index - 29.0)).isfinite()")
    )
    folder = watch(source).incident.folder
    assert "the input holds NaN in field `0`" in replay(folder, source).findings[0].message
    shorter = replay(folder, source.replace("return 96", "return 95"))
    assert "cannot show that dropping a sample helps" in shorter.to_text(width=200)


def test_a_fix_in_a_dataset_that_augments_cannot_be_tried():
    source = script("X[29] = 0\n", DATASET.format("x / (x.sum() + 0) + torch.rand(4)"))
    (finding,) = replay(watch(source).incident.folder, source.replace("+ 0)", "+ 1e-6)")).findings
    assert "If you have fixed it" in finding.hint


def test_a_collate_function_that_computes_the_value():
    loader = """
        def collate(samples):
            x, y = torch.utils.data.default_collate(samples)
            return x / x.sum(1, keepdim=True), y
        loader = DataLoader(TensorDataset(X, Y), batch_size=8, collate_fn=collate)
    """
    source = script("X[29] = 0\n", loader)
    assert told(watch_and_replay(source)) == ("input", "div", line_of(source, "x / x"), (29,))


def test_a_nan_in_all_samples_comes_from_their_preparation():
    (finding,) = watch_and_replay(script("X[:, 2] = torch.nan\n")).findings
    assert finding.samples is None and "how the data is prepared" in finding.hint


@pytest.mark.filterwarnings("ignore:std")
def test_dropping_the_last_batch_is_a_fix():
    plant = "X, Y = X[:25], Y[:25]; model.norm = nn.Identity()\n"
    source = script(plant, loop=LOOP.replace("(x), y)", "(x), y) + x[:, 0].std()"))
    fixed = source.replace(LOADER, LOADER.replace("=8", "=8, drop_last=True"))
    assert replay(watch(source).incident.folder, fixed).reproduced is False


@pytest.mark.parametrize(
    ("rows", "x", "samples"),
    [("rows", "X[rows] * 2", (29,)), ("kinds", "X[n * 8 : n * 8 + 8] * table[kinds]", None)],
)
def test_a_variable_that_picks_the_rows_gives_the_sample(rows, x, samples):
    loop = f"""
        table = torch.full((20, 4), 2.0)
        for n in range(12):
            {rows} = torch.arange(8) + (n * 8 if "{rows}" == "rows" else n)
            x = {x}
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    """
    found = told(watch_and_replay(script(loader="", loop=loop)))[3]
    # Older versions of torch hide indexing from a function mode, so only the row is named.
    assert found == samples or (found is None and torch.__version__ < "2.13")


@pytest.mark.parametrize(
    ("text", "is_hidden"),
    [
        ("FileExistsError: [Errno 17] File exists: 'out/1'", True),
        ("ValueError: Output directory (out/1) already exists and is not empty.", True),
        ("SystemExit: there already exists a run in out/1.", True),
        ("OSError: out/1 not exists", False),
        ("OSError: no images in out/1", False),
        ("FileExistsError: [Errno 17] File exists: 'watched'", False),
        (f"FileExistsError: [Errno 17] File exists: '{os.sep}'", False),
    ],
)
def test_which_folder_a_script_refuses(text, is_hidden):
    incident = read_incident(watch(script("X[0, 0] = -1\n")).incident.folder)
    os.makedirs("out/1")
    expected = (os.path.realpath("out/1"),) if is_hidden else ()
    assert _refused_folders(Failure(text, ()), incident) == expected


def test_a_refused_output_folder_is_hidden_and_kept(tmp_path):
    first = "import os, pathlib\nos.mkdir('out')\npathlib.Path('out/log').write_text('new')\n"
    folder = watch(first + script()).incident.folder
    (tmp_path / "out" / "log").write_text("old")
    result = trainvet.replay(folder, [sys.executable, "train.py"])
    assert told(result)[3] == (29,) and "while out exists" in result.to_text(width=200)
    assert os.listdir("out") == ["log"] and (tmp_path / "out" / "log").read_text() == "old"
