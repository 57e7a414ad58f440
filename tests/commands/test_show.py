"""`trainvet show` as a user meets it."""

import math
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import linux_only, peak_megabytes, run, run_json

import trainvet
from trainvet.sources.io.local import LocalFile

NAN = math.nan


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """900 tensors, one with a NaN."""
    parts = [
        f"{block}.{kind}"
        for block in ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj")
        for kind in ("weight", "bias")
    ]
    weights = {
        f"model.language_model.layers.{n}.{part}": torch.randn(64, 40)
        for n in range(150)
        for part in parts
    }
    weights["model.language_model.layers.77.mlp.up_proj.bias"][3, 4] = NAN
    path = tmp_path_factory.mktemp("model") / "model.pt"
    torch.save(weights, path)
    return path


@pytest.mark.parametrize("columns", [50, 80, 200])
def test_repeated_layers_fold_but_not_the_one_with_a_finding(model, columns):
    lines = run("show", model, env={"COLUMNS": str(columns)}).stdout.splitlines()
    assert len(lines) < 50 and max(map(len, lines)) <= columns
    tree = "\n".join(lines).partition("error nan")[0]
    assert "77.mlp.up_proj.bias" in tree and "{0..76,78..149}" in tree and "1 NaN (0.0391%)" in tree


def test_all_unfolds_into_aligned_lines(model):
    lines = [line for line in run("show", model, "--all").stdout.splitlines() if "64×40" in line]
    assert len(lines) == 900
    assert {(line.index("64×40"), line.index("cpu"), line.index("~")) for line in lines} == {
        (lines[0].index("64×40"), lines[0].index("cpu"), lines[0].index("~"))
    }


def test_a_folded_row_has_the_figures_of_all_its_members():
    text = trainvet.show({f"h.{n}.w": torch.full((10,), float(n)) for n in range(101)}).to_text(
        width=120
    )
    assert re.search(r"h\.\{0\.\.100\}\.w ×101 +float32 +10 +cpu +0 +100 +50 +29\.2", text)


def test_every_tensor_with_a_finding_is_counted_however_many():
    text = str(trainvet.show({f"h.{n}.weight": torch.full((20,), NAN) for n in range(500)}))
    assert "10,000 NaN (100%)" in text and "and 499 more (--all)" in text


def test_everything_that_is_not_a_tensor_is_shown_too():
    batch = {
        "empty": {},
        "none": None,
        "rate": 1e-7,
        "name": "x" * 5000,
        "times": ["2020-01-01"] * 300,
        "tiny": torch.tensor([1, 2]),
    }
    batch["rare"] = torch.full((1000, 1000), NAN).index_fill(0, torch.tensor([0]), 1e-7)
    text = trainvet.show(batch).to_text(width=100)
    for part in (
        "dict, empty",
        "None",
        "1e-7",
        "… (5 kB)",
        "list of 300 strs",
        "[1, 2]",
        "999,000 NaN (99.9%)",
    ):
        assert part in text


def test_figures_keep_their_digits():
    assert "[1000000.0, 1000000.125]" in str(trainvet.show(torch.tensor([1e6, 1e6 + 0.125])))
    assert "1234567.0" in str(trainvet.show(torch.tensor(1234567.0)))
    assert "list of 151 items" in str(trainvet.show([0.5] * 150 + [None]))
    assert "1000000.1" in str(
        trainvet.show(torch.linspace(1e6, 1_000_000.1, 50, dtype=torch.float64))
    )
    assert "999999.9" in str(
        trainvet.show(torch.linspace(999_999.9, 1_000_000.1, 50, dtype=torch.float64))
    )


def test_text_from_a_file_cannot_drive_the_terminal(save):
    key = "\x1b[2J\u202e[bold]\n"
    out = run("show", save({key: torch.tensor([NAN]), "value": key}, "\x1b[1m.pt")).stdout
    assert out.replace("\n", "").isprintable() and r"\x1b[2J\u202e[bold]\n" in out


@pytest.mark.parametrize(
    "env", [{"LC_ALL": "C"}, {"LANG": "C", "LC_CTYPE": ""}, {"PYTHONIOENCODING": "ascii"}]
)
def test_an_ascii_locale(env, save):
    out = run("show", save({"温度": torch.randn(30, 40)}), env=env).stdout
    assert out.isascii() and "30x40" in out and "#" in out


def test_wide_characters_stay_aligned():
    lines = (
        trainvet.show({"温度": torch.ones(9), "wind": torch.ones(9)})
        .to_text(width=100)
        .splitlines()
    )
    wide, narrow = (line for line in lines if " cpu " in line and "·" not in line)
    assert wide.index("float32") + 2 == narrow.index("float32")


def on_a_terminal(command, env=None):
    import pty

    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", **(env or {})}
    )
    os.close(theirs)
    output = b""
    try:
        while chunk := os.read(ours, 65536):
            output += chunk
    except OSError:  # how a terminal says that the other end has closed
        os.close(ours)
    process.wait()
    return output.decode()


@linux_only
def test_colour_only_on_a_terminal_that_wants_it(model):
    command = [sys.executable, "-m", "trainvet", "show", model]
    assert "\x1b[1;31m" in on_a_terminal(command)
    # On a busy machine a progress bar comes before the title.
    assert "\x1b" not in on_a_terminal(command, {"NO_COLOR": "1"}).partition(".pt")[2]
    assert "\x1b" not in run("show", model).stdout


@linux_only
def test_a_long_scan_shows_progress(model):
    script = (
        "import trainvet.cli.progress as p; p._DELAY = 0; from trainvet.cli.main import run; run()"
    )
    command = [sys.executable, "-c", script, "show", model]
    assert "reading" in on_a_terminal(command)
    assert subprocess.run(command, capture_output=True).stderr == b""


def test_a_closed_pipe_ends_quietly(model):
    command = [sys.executable, "-m", "trainvet", "show", model, "--all", "--fail-on", "never"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ([], 1),
        (["--fail-on", "never"], 0),
        (["--ignore", "nan"], 0),
        (["--ignore", "nan:model"], 0),
        (["--ignore", "nan:model", "--fail-on", "warning"], 1),
        (["--ignore", "inf"], 1),
        (["--only", "data"], 0),
        (["--no-stats"], 0),
        (["--ignore", "nans"], 2),
        (["--only", "nothing"], 2),
        (["--fail-on", "sometimes"], 2),
    ],
)
def test_exit_statuses(options, status, save):
    path = save({"model": {"fc.weight": torch.tensor([NAN])}, "data": torch.tensor([NAN])})
    got, document = run_json("show", path, *options)
    assert (got, "error" in document) == (status, status == 2)


def test_only_selects_paths_and_all_below_them(save):
    path = save(
        {
            "model": {"a.weight": torch.ones(1), "a.bias": torch.ones(1)},
            "state": [{"m": torch.ones(1)}],
            "epoch": 3,
        }
    )

    def chosen(*globs):
        return [t.path for t in trainvet.show(path, only=globs).tensors]

    assert chosen("*.bias") == [("model", "a.bias")]
    assert chosen("state/0", "model/*weight") == [("model", "a.weight"), ("state", 0, "m")]
    tree = trainvet.show(path, only="epoch").to_dict()["tree"]
    assert tree["entries"] == [{"key": "epoch", "kind": "value", "type": "int", "value": 3}]


def test_no_stats_reads_only_the_index(model, monkeypatch):
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(
        LocalFile,
        "read_into",
        lambda self, buffer, at: sizes.append(len(buffer)) or read_into(self, buffer, at),
    )
    result = trainvet.show(model, stats=False)
    assert sum(sizes) < 0.04 * model.stat().st_size
    assert [t.stats for t in result.tensors] == [None] * 900 and "Not checked: values" in str(
        result
    )


def test_errors_say_where_what_and_what_next(tmp_path):
    done = run("show", tmp_path / "absent.pt")
    assert (done.returncode, done.stdout) == (2, "")
    assert (
        done.stderr == f"trainvet: {tmp_path}/absent.pt: there is no such file\n  Check the path.\n"
    )
    assert "Traceback" in run("show", tmp_path / "absent.pt", "--traceback").stderr


def test_show_imports_no_heavy_library(save):
    path = save(
        {"w": torch.randn(100, 100).bfloat16().t(), "step": torch.tensor(3), "loss": np.float64(1)}
    )
    imported = run("show", path, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "trainvet.sources" in imported
    assert not re.findall(r"\| +(torch|numpy|rich|ml_dtypes)\n", imported)


@linux_only
@pytest.mark.parametrize(
    "kind", ["transposed NaN", "strided", "pickled array", "array in torch.save"]
)
def test_memory_does_not_grow_with_the_file(kind, save, tmp_path):
    tensor = torch.full((8000, 6000), NAN if "NaN" in kind else 1.0)
    if kind == "pickled array":
        (path := tmp_path / "file").write_bytes(pickle.dumps(tensor.numpy()))
    else:
        path = save(
            {"transposed NaN": tensor.t(), "strided": tensor[:, ::2]}.get(kind, tensor.numpy())
        )
    assert peak_megabytes("show", path) < 100 < path.stat().st_size / 1e6
    path.unlink()
