"""The log of `watch`: writing it, and what `info` and `compare` read from it."""

import csv
import io
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from curves import START, falling, write_log
from helpers import ROOT, document_of

import trainvet
from trainvet.commands.compare.csv_table import to_csv
from trainvet.core.curves import Point
from trainvet.core.errors import DamagedFileError, UnsupportedError, UsageError
from trainvet.loop.watching.log import StepLog, logged_updates
from trainvet.sources import read_log
from trainvet.stats.curves.curve_shapes import thinned

FIXTURE = ROOT / "tests/fixtures/watch_log_1.csv"
NAN = math.nan


def told(result):
    return [(finding.code, finding.severity, finding.step) for finding in result.findings]


def test_the_first_version_stays_readable():
    result = trainvet.info(FIXTURE)
    assert told(result) == [("non-finite-step", "error", 59), ("spike", "note", 30)]
    (log,) = document_of(result)["logs"]
    assert (log["updates"], log["skipped"], log["first_non_finite"]) == (60, 2, 59)
    table = pd.read_csv(FIXTURE)
    assert log["loss"]["best"] == {
        "step": table.loss.idxmin(),
        "value": pytest.approx(table.loss.min()),
    }
    assert log["loss"]["last"] == {"step": 59, "value": "NaN"}
    assert "gradient norm" in result.to_text()
    assert result.to_html().count('<figure class="chart">') == 3


def test_points_come_back_as_they_were(tmp_path):
    points = [Point(0, None, None, None), Point(1, -1e-30, math.inf, 0.5, 2.0, 1, True, 8)]
    (history,) = read_log(write_log(tmp_path, points))
    assert list(history.points()) == points


def test_a_kill_and_a_fork_lose_and_repeat_nothing(tmp_path):
    script = f"""if True:
        import os
        from trainvet.loop.watching.log import Point, StepLog
        log = StepLog({str(tmp_path)!r})
        for step in range(5):
            log.add(Point(step, 1.0, 1.0, 0.1))
        if not os.fork():
            raise SystemExit
        os.wait()
        os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert list(pd.read_csv(tmp_path / "watch-log.csv").step) == [0, 1, 2, 3, 4]


def test_a_cut_line_loses_only_itself(tmp_path):
    path = Path(write_log(tmp_path, falling(2)))
    data = path.read_bytes()
    for size in range(data.index(b"\n"), len(data) - 1):
        if data[size:].startswith(b"\n"):  # nothing of the line is lost
            continue
        path.write_bytes(data[:size])
        complete = max(data[:size].count(b"\n") - 1, 0)
        assert (len(read_log(str(path))[0]), logged_updates(str(path))) == (complete, complete)
    path.write_bytes(data.partition(b"\n")[0] + b"\n")
    assert any("has no numbers yet" in entry.reason for entry in trainvet.info(path).skipped)


def test_a_full_disk_raises(tmp_path):
    log = StepLog(str(tmp_path))
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), log._file.fileno())
    with pytest.raises(OSError, match="No space"):
        log.add(Point(0, 1.0, 1.0, 0.1))


def test_later_runs_get_their_own_files_and_may_be_joined(tmp_path):
    paths = [Path(write_log(tmp_path / "out", falling(steps))) for steps in (150, 40)]
    result = trainvet.info(tmp_path / "out")
    assert (result.file, result.chosen) == (str(paths[1]), "the latest of 2 logs")
    (tmp_path / "all.csv").write_bytes(paths[0].read_bytes()[:-20] + paths[1].read_bytes())
    result = trainvet.info(tmp_path / "all.csv")
    assert ([run.updates for run in result.logs], result.findings) == ([149, 40], ())


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        (b"\n7,", b"\nx,", DamagedFileError, "line 9 is not a step: it has no `step`"),
        (b"\n7,", b"\n7,1,", DamagedFileError, "line 9 has 11 values"),
        (b"\n7,", b"\nnan,", DamagedFileError, "line 9 is not a step"),
        (b",1\n", b",2\n", UnsupportedError, "version 1"),
        (b",weight_norm", b"", UnsupportedError, "no column `weight_norm`"),
    ],
)
def test_a_changed_log_says_what_is_wrong(tmp_path, old, new, error, message):
    (tmp_path / "log.csv").write_bytes(FIXTURE.read_bytes().replace(old, new))
    with pytest.raises(error, match=message):
        trainvet.info(tmp_path / "log.csv")


@pytest.mark.parametrize(
    "options",
    [{}, {"quoting": csv.QUOTE_ALL}, {"lineterminator": "\r"}, {"encoding": "utf-8-sig"}],
)
def test_a_log_that_another_program_has_saved(tmp_path, options):
    table = pd.read_csv(FIXTURE, dtype=str, keep_default_na=False).iloc[:, ::-1]
    table.rename(columns=str.title).to_csv(tmp_path / "log.csv", **options)  # It adds an index.
    saved, original = (read_log(str(path))[0] for path in (tmp_path / "log.csv", FIXTURE))
    assert repr(list(saved.points())) == repr(list(original.points()))


@pytest.mark.parametrize(
    ("changes", "severities"),
    [
        ({"gradient_norm": {5: math.inf}, "is_skipped": {5: True}}, []),  # as a GradScaler does
        ({"loss": {5: NAN}, "is_skipped": {5: True}}, ["warning"]),
        ({"loss": {9: NAN}}, ["warning"]),  # all labels are ignored
        ({"gradient_norm": {9: NAN}, "is_skipped": {9: True}}, ["error"]),  # `watch` stops it
        ({"weight_norm": {8: NAN, 9: NAN}}, ["error", "error"]),  # one is folded
    ],
)
def test_steps_that_are_not_finite(tmp_path, changes, severities):
    result = trainvet.info(write_log(tmp_path, falling(10, **changes)))
    assert [finding.severity for finding in result.findings] == severities


def test_thinning_hides_no_spike_and_no_nan(tmp_path):
    ys = [1.0] * 100_000
    ys[501:504] = NAN, 90.0, -7.0
    kept = thinned(ys)
    assert len(kept) < 1500
    assert {0, 501, 502, 503, 99_999} <= set(kept)
    text = trainvet.info(write_log(tmp_path, falling(3000, loss={1001: 90.0, 2001: NAN}))).to_text()
    line = next(line for line in text.splitlines() if line.startswith("  loss"))
    assert (line.count("█"), line.count("!"), line.endswith("peak 90")) == (1, 1, True)


def save_run(folder, saved_after, **fields):
    """Save a checkpoint after each of these numbers of updates."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, updates in enumerate(saved_after):
        path = folder / f"model_{'abcd'[index]}.pt"
        state = {name: values[index] for name, values in fields.items()}
        torch.save({"model": {"fc.weight": torch.ones(2, 2)}, **state}, path)
        os.utime(path, (START + updates + 0.5,) * 2)
    return folder


def places(result):
    return [(log.by, list(log.updates_before.values())) for log in result.logs]


@pytest.mark.parametrize(
    ("where", "fields"),
    [
        ("runs/a", {"step": [40, 80, 120]}),
        ("runs/a/watch", {"epoch": [1, 2, 3]}),
        ("runs/watch", {"step": [1040, 1080, 1120]}),  # resumed
        ("trainvet-runs/today", {"step": [20, 40, 60]}),  # counted otherwise
    ],
)
def test_compare_finds_the_log_and_joins_it_by_time(tmp_path, where, fields):
    points = falling(120)
    log = write_log(tmp_path / where, points)
    result = trainvet.compare(save_run(tmp_path / "runs/a", [40, 80, 120], **fields))
    assert places(result) == [("time", [40, 80, 120])]
    assert result.best.file.endswith("model_c.pt")
    assert result.best.value == pytest.approx(sum(point.loss for point in points[70:]) / 50)
    assert document_of(result)["logs"][0]["file"] == log
    assert "For model_c.pt: the mean of 50 values" in " ".join(result.to_text().split())
    assert result.to_html().count('"mark saved"') == 6


def test_nothing_saved_after_the_nan_is_best(tmp_path):
    bad = dict.fromkeys(range(80, 120), NAN)
    write_log(tmp_path, falling(120, loss=bad, gradient_norm=bad))
    save_run(tmp_path, [40, 80, 120], step=[40, 80, 120], val_loss=[2.0, 1.0, 0.0])
    result = trainvet.compare(tmp_path)
    assert (Path(result.best.file).name, result.best.metric) == ("model_b.pt", "val_loss")
    assert told(result) == [("diverged", "error", 80), ("non-finite-step", "error", 80)]
    assert Path(result.resume_from).name == "model_b.pt"
    assert "diverged: model_c.pt." in result.to_text()
    assert trainvet.info(tmp_path).file == result.best.file


def test_a_requeued_run_has_two_logs(tmp_path):
    write_log(tmp_path, falling(50))
    write_log(tmp_path, falling(50), START + 100)
    result = trainvet.compare(save_run(tmp_path, [40, 120, 150], step=[40, 60, 90]))
    assert places(result) == [("time", [40]), ("time", [20, 50])]


@pytest.mark.parametrize(("start", "is_anothers"), [(-100, False), (500, False), (0, True)])
def test_the_log_of_another_run_changes_nothing(tmp_path, start, is_anothers):
    run = save_run(tmp_path / "a", [40, 80], epoch=[1, 1])
    before = trainvet.compare(run).to_text()
    write_log(tmp_path / "b", falling(100), START + start)
    if is_anothers:
        save_run(tmp_path / "b", [50])
    assert trainvet.compare(run).to_text() == before


def test_logs_of_the_same_time_need_a_choice(tmp_path):
    logs = [write_log(tmp_path / name, falling(100)) for name in "xy"]
    run = save_run(tmp_path / "a", [40, 80], step=[40, 80])
    assert "choose one with --log" in " ".join(trainvet.compare(run).to_text().split())
    assert places(trainvet.compare(run, log=logs[1])) == [("time", [40, 80])]


@pytest.mark.parametrize(("steps", "joined"), [([40, 80], [("step", [40, 80])]), ([90, 130], [])])
def test_a_copy_has_lost_its_times(tmp_path, steps, joined):
    write_log(save_run(tmp_path / "a", [40, 80], step=steps), falling(100))
    shutil.copytree(tmp_path / "a", tmp_path / "copy", copy_function=shutil.copyfile)
    result = trainvet.compare(tmp_path / "copy")
    assert places(result) == joined
    assert ("wrong for a resumed run" if joined else "no checkpoint fits") in result.to_text(
        width=500
    )


def test_the_losses_of_a_gan_rank_nothing(tmp_path):
    write_log(tmp_path, falling(100, optimizer=dict.fromkeys(range(1, 100, 2), 1)))
    result = trainvet.compare(save_run(tmp_path, [40, 80], step=[20, 40]))
    assert (places(result), result.best) == ([("time", [40, 80])], None)
    assert "loss, optimizer 1" in result.to_text()


def test_compare_takes_logs_without_checkpoints(tmp_path):
    first = write_log(tmp_path / "a", falling(30))
    write_log(tmp_path / "b", falling(90, loss={60: 50.0}))
    result = trainvet.compare(first, tmp_path / "b")
    logs = document_of(result)["logs"]
    assert [log["updates"] for log in logs] == [30, 90]
    assert (told(result), result.best) == ([("spike", "note", 60)], None)
    assert "2 runs, side by side" in result.to_text()
    assert result.to_html().count('<figure class="chart">') == 3
    assert list(pd.read_csv(io.BytesIO(to_csv(result))).updates) == [30, 90]
    with pytest.raises(UsageError, match="only logs"):
        trainvet.compare(first, deep=True)


def test_a_log_among_the_checkpoints_is_not_one_of_them(tmp_path):
    write_log(save_run(tmp_path, [10]), falling(10))
    result = trainvet.compare(sorted(tmp_path.iterdir()))
    assert (len(result.checkpoints), len(result.logs), result.findings) == (1, 1, ())


def test_the_files_of_watch_alarm_no_other_command(tmp_path):
    write_log(save_run(tmp_path, [10]), falling(10))
    for suffix in ("txt", "json", "html"):
        (tmp_path / f"report.{suffix}").write_text("{}")
    assert not trainvet.scan(tmp_path).findings
    assert not trainvet.compare(tmp_path).findings
