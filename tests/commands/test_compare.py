"""`compare` on runs of hand-rolled checkpoints."""

import csv
import math
import os

import pytest
import torch
from helpers import ROOT, alarms, document_of, linux_only, run, run_json

import trainvet
from trainvet.sources.io.local import LocalFile

NAN = math.nan


@pytest.fixture
def make_run(save, tmp_path):
    def make(files, folder="run [1]"):
        for name, extra in files.items():
            save({"model": {"fc.weight": torch.ones(2, 2)}, **extra}, f"{folder}/{name}")
        return tmp_path / folder

    return make


def names(result):
    return [os.path.basename(row.file) for row in result.checkpoints]


def best_of(folder, **options):
    best = trainvet.compare(folder, **options).best
    return best and (os.path.basename(best.file), best.metric, best.mode)


def test_periodic_files_and_a_best_one_with_other_metrics(make_run):
    files = {f"model_epoch_{epoch}.pth": {"train_loss": 1 / epoch} for epoch in (10, 20, 100)}
    files["model_best.pth"] = {"epoch": 20, "eval_metric": 0.3}
    folder = make_run(files)
    (folder / "notes.txt").write_text("(not a checkpoint)")
    (folder / "latest.pth").symlink_to("model_epoch_100.pth")
    status, document = run_json("compare", folder)
    assert status == 0 and [row["epoch"] for row in document["checkpoints"]] == [10, 20, 20, 100]
    best = document["best"]
    assert best["file"] == str(folder / "model_best.pth")
    assert (best["metric"], best["value"], best["mode"]) == ("eval_metric", 0.3, "min")
    assert best["mode_assumed"] and "assumed" in run("compare", folder).stdout
    assert best_of(folder, metric="train_loss") == ("model_epoch_100.pth", "train_loss", "min")


@pytest.mark.parametrize(
    ("series", "options", "best"),
    [
        ({"val_loss": [3, 1, 2], "train_loss": [3, 2, 1]}, {}, (1, "val_loss", "min")),
        ({"loss": [3, 2, 1], "val_acc": [1, 3, 2]}, {}, (1, "val_acc", "max")),
        ({"loss": [3, 2, 1], "acc": [3, 1, 2]}, {}, (0, "acc", "max")),
        ({"top1_error": [3, 1, 2]}, {}, (1, "top1_error", "min")),
        ({"val_loss": [NAN, 2, NAN]}, {}, (1, "val_loss", "min")),
        ({"val_acc": [NAN, 2, math.inf]}, {}, (1, "val_acc", "max")),
        ({"val_loss": [NAN] * 3, "loss": [2, 1, 3]}, {}, (1, "loss", "min")),
        ({"val_loss": [NAN] * 3, "loss": [2, 1, 3]}, {"metric": "val_loss"}, None),
        ({"val_loss": [None, 5, None], "loss": [0, 9, 0]}, {}, (1, "val_loss", "min")),
        ({"val_jaccard_index": [1, 5, 2], "loss": [3, 2, 1]}, {}, (1, "val_jaccard_index", "max")),
        ({"valacc": [1, 5, 2], "loss": [3, 2, 1]}, {}, (1, "valacc", "max")),
        (
            {"eval_iters": [200] * 3, "val_share": [0.1] * 3, "acc": [1, 5, 2]},
            {},
            (1, "acc", "max"),
        ),
        ({"best_acc": [1, 5, 5]}, {}, (1, "best_acc", "max")),
        ({"score": [1, 5, 2], "best_score": [1, 5, 5]}, {}, (1, "score", "max")),
        ({"score": [1, 5, 2]}, {}, (0, "score", "min")),
        ({"score": [1, 5, 2]}, {"mode": "max"}, (1, "score", "max")),
        ({"val/acc": [1, 5, 2], "loss": [1, 2, 3]}, {"metric": "acc"}, (1, "val/acc", "max")),
    ],
)
def test_the_choice_of_metric_direction_and_file(series, options, best, make_run):
    files = {
        f"{n}.pt": {"epoch": n} | {k: v[n] for k, v in series.items() if v[n] is not None}
        for n in range(3)
    }
    assert best_of(make_run(files), **options) == (best and (f"{best[0]}.pt", *best[1:]))


def test_an_unknown_or_ambiguous_metric_lists_the_choices(make_run):
    folder = make_run({"a.pt": {"val_loss": 1.0, "train_loss": 2.0}})
    for metric in ("loss", "acc"):
        with pytest.raises(trainvet.TrainvetError, match="val_loss, train_loss"):
            trainvet.compare(folder, metric=metric)


def test_training_order_with_partial_positions(make_run):
    files = {
        "z.pt": {"epoch": 0, "step": 10},
        "y.pt": {"epoch": 1, "step": 20},
        "x.pt": {"epoch": 2, "step": 30},
    }
    files |= {"step_25.pt": {}, "a10.pt": {}, "a9.pt": {}, "epoch_5.pt": {}}
    expected = ["z.pt", "y.pt", "step_25.pt", "x.pt", "epoch_5.pt", "a9.pt", "a10.pt"]
    assert names(trainvet.compare(make_run(files))) == expected


def test_an_unreadable_file_is_a_row(make_run):
    folder = make_run({f"epoch_{n}.pt": {"val_loss": 1 / n} for n in (1, 2, 3)})
    os.truncate(folder / "epoch_2.pt", 700)
    for options in ([], ["--deep"]):
        status, document = run_json("compare", folder, *options)
        assert status == 1
        assert [bool(row["error"]) for row in document["checkpoints"]] == [False, True, False]
        assert document["best"]["file"].endswith("epoch_3.pt") and len(document["findings"]) == 1
    assert "cut off" in run("compare", folder).stdout


def test_files_globs_and_live_objects(make_run):
    folder = make_run({f"epoch_{n}.pt": {"val_loss": 1 / n} for n in (1, 2, 10)})
    assert names(trainvet.compare(f"{folder}/epoch_1*.pt")) == ["epoch_1.pt", "epoch_10.pt"]
    expected = ["epoch_1.pt", "epoch_2.pt", "epoch_10.pt"]
    assert names(trainvet.compare(folder.glob("*.pt"))) == expected
    assert trainvet.compare(folder / "epoch_1.pt", {"epoch": 2, "val_loss": 0.1}).best.file == "#1"
    assert [run_json("compare", folder / name)[0] for name in ("absent.pt", "absent*")] == [2, 2]


def test_changed_settings_are_a_note(make_run):
    rates = (0.1, 0.1, 0.5)
    files = {f"epoch_{n}.pt": {"args": {"lr": lr, "fill": NAN}} for n, lr in enumerate(rates)}
    result = trainvet.compare(make_run(files))
    assert [(f.code, f.severity, os.path.basename(f.file)) for f in result.findings] == [
        ("settings-changed", "note", "epoch_2.pt")
    ]
    assert [
        (c["name"], c["before"], c["after"]) for c in document_of(result)["settings_changed"]
    ] == [("lr", 0.1, 0.5)]


def test_deep_finds_the_moment_in_the_example():
    folder = ROOT / "examples/diverging_run"
    result = trainvet.compare(folder, deep=True)
    saved = [torch.load(row.file) for row in result.checkpoints]
    vectors = [torch.cat([t.flatten() for t in c["model"].values()]).double() for c in saved]
    bad = next(n for n, vector in enumerate(vectors) if not vector.isfinite().all())
    assert (result.first_bad.file, result.last_good) == tuple(
        result.checkpoints[n].file for n in (bad, bad - 1)
    )
    assert [row.weight_norm for row in result.checkpoints[:bad]] == pytest.approx(
        [v.norm().item() for v in vectors[:bad]]
    )
    changes = [
        float((vectors[n] - vectors[n - 1]).norm() / vectors[n - 1].norm()) for n in range(1, bad)
    ]
    assert [row.change for row in result.checkpoints[:bad]] == pytest.approx([None, *changes])
    assert run_json("compare", folder, "--deep")[0] == 1
    assert (
        trainvet.compare(folder).first_bad is None
        and "--deep" in trainvet.compare(folder).skipped[0].reason
    )


def test_deep_is_quiet_about_masks_and_never_names_bad_weights_best(make_run):
    def weights(value):
        return {"fc.weight": torch.tensor([value]), "causal_mask": torch.tensor([-math.inf])}

    files = {
        f"epoch_{n}.pt": {"model": weights(v), "val_loss": 1 / (n + 1)}
        for n, v in enumerate((1.0, 1.1, 1e9))
    }
    healthy = trainvet.compare(make_run(files), deep=True)
    assert (alarms(healthy), healthy.first_bad) == ([], None)
    result = trainvet.compare(
        make_run({"epoch_3.pt": {"model": weights(NAN), "val_loss": 0.0}}), deep=True
    )
    assert result.first_bad.path == ("model", "fc.weight") and result.best.file.endswith(
        "epoch_2.pt"
    )
    assert "had already blown up. Resume from epoch_1.pt" in result.to_text(width=200)


def test_it_reads_under_a_hundredth(make_run, monkeypatch):
    folder = make_run(
        {
            f"epoch_{n}.pt": {"big": torch.ones(3_000_000), "val_loss": torch.tensor(1.0)}
            for n in range(2)
        }
    )
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(
        LocalFile,
        "read_into",
        lambda self, buffer, at: sizes.append(len(buffer)) or read_into(self, buffer, at),
    )
    assert trainvet.compare(folder).best.value == 1 and sum(sizes) < 0.01 * 24e6


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_many_metrics_and_long_names_fit(columns, make_run):
    metrics = {f"val_accuracy_class_{n}": n / 7 for n in range(20)}
    folder = make_run({f"{'long_' * 12}epoch_{n}.pt": metrics for n in range(3)})
    text = trainvet.compare(folder).to_text(width=columns)
    assert (
        max(map(len, text.splitlines())) <= columns
        and "epoch_2.pt" in text
        and "No room for" in text
    )


def test_csv_keeps_text_as_text(make_run, tmp_path):
    folder = make_run(
        {
            "=cmd().pt": {"epoch": 1, "metrics": {"@sum": -1.5, "val_loss": NAN}},
            "é,b.pt": {"epoch": 2, "val_loss": 1e-7},
        }
    )
    assert run("compare", "=cmd().pt", "é,b.pt", "--csv", "out.csv", cwd=folder).returncode == 0
    with open(folder / "out.csv", encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["file"], first["'@sum"]) == ("'=cmd().pt", "-1.5")
    assert (first["val_loss"], first["best"]) == ("NaN", "0")
    assert (second["file"], float(second["val_loss"]), second["best"]) == ("é,b.pt", 1e-7, "1")


def test_csv_never_overwrites_a_checkpoint(make_run):
    folder = make_run({"a.pt": {}, "b.pt": {}})
    before = (folder / "a.pt").read_bytes()
    for arguments in (
        ["--csv", folder / "a.pt", folder],
        ["--csv", folder / "a.pt", folder / "b.pt"],
        [folder, "--csv", folder / "no/x.csv"],
    ):
        assert run("compare", *arguments).returncode == 2
    assert (folder / "a.pt").read_bytes() == before
    assert sorted(os.listdir(folder)) == ["a.pt", "b.pt"]


def test_processes_give_the_same_table(make_run):
    folder = make_run(
        {f"epoch_{n}.pt": {"val_loss": n % 5 + 0.5, "args": {"n": n // 9}} for n in range(14)}
    )
    os.truncate(folder / "epoch_3.pt", 10)
    documents = [run_json("compare", folder, env={"TRAINVET_THREADS": n})[1] for n in "12"]
    assert documents[0] == documents[1] and len(documents[0]["checkpoints"]) == 14


@linux_only
def test_a_file_that_kills_its_process_is_a_row(make_run, monkeypatch):
    from trainvet.commands.compare.inputs import Input

    real = Input.open
    monkeypatch.setattr(Input, "open", lambda i: os._exit(1) if "_7.pt" in i.name else real(i))
    result = trainvet.compare(make_run({f"epoch_{n}.pt": {} for n in range(12)}), processes=2)
    assert [row.epoch for row in result.checkpoints if row.error] == [7]


def test_deep_counts_any_nan_where_weights_cannot_be_told(save, tmp_path):
    for epoch, value in enumerate((1, NAN)):
        save(
            {"policy": {"embed": torch.tensor([value, 1.0])}, "val_loss": 1 - epoch},
            f"epoch_{epoch}.pt",
        )
    result = trainvet.compare(tmp_path, deep=True)
    assert result.first_bad.path == ("policy", "embed") and alarms(result)
    assert result.best.file == result.last_good == str(tmp_path / "epoch_0.pt")


def test_deep_with_a_file_per_network(save, tmp_path):
    for epoch, value in enumerate((1.0, 2.0, NAN)):
        save({"d.weight": torch.ones(2)}, f"epoch_{epoch}_D.pt")
        save({"g.weight": torch.full((2,), value)}, f"epoch_{epoch}_G.pt")
    result = trainvet.compare(tmp_path, deep=True)
    assert [row.change for row in result.checkpoints[:5]] == [None, None, 0, 1, 0]
    assert result.last_good.endswith("epoch_1_G.pt")


def test_a_validation_callback_outranks_a_training_one(make_run):
    def callbacks(train, val):
        scores = {"train_loss": train, "val/quality": val}
        return {
            f"ModelCheckpoint{{'monitor': '{k}', 'mode': 'max'}}": {
                "monitor": k,
                "current_score": v,
            }
            for k, v in scores.items()
        }

    folder = make_run({f"epoch={n}.ckpt": {"callbacks": callbacks(n, 1 - n)} for n in range(2)})
    assert best_of(folder) == ("epoch=0.ckpt", "val/quality", "max")
    assert (
        trainvet.info(folder).sections["callbacks"]["ModelCheckpoint(val/quality).current_score"]
        == 1
    )


def test_a_best_so_far_that_never_moves_may_be_inherited(make_run):
    folder = make_run({f"epoch_{n}.pt": {"best_acc": 0.9} for n in (3, 4)})
    assert "an earlier, deleted checkpoint" in trainvet.compare(folder).best.reason


def test_the_table_cannot_command_a_terminal(make_run):
    from trainvet.commands.compare.csv_table import to_csv

    folder = make_run({"a.pt": {"metrics": {"\x1b]0;title\x07_loss": 0.5}}})
    assert rb"\x1b]0;title\x07_loss" in to_csv(trainvet.compare(folder))
