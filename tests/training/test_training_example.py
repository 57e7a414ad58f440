"""examples/resume_training.py, interrupted by a real signal."""

import runpy
import signal
import subprocess
import sys

from helpers import ROOT

import trainvet

EXAMPLE = ROOT / "examples/resume_training.py"


def test_an_interrupted_run_ends_with_the_same_weights(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    example["train"](unbroken)

    example["train"](broken, should_stop=lambda step: step == 7)
    command = [sys.executable, "-u", EXAMPLE, broken]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "resumed at step 7\n"
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=120)
    assert process.returncode == 0
    assert trainvet.dryload(broken / "last.pt", example["setup"]).findings == ()
    example["train"](broken)

    difference = trainvet.diff(
        unbroken / "last.pt", broken / "last.pt", only=["model", "optimizer"]
    )
    assert difference.identical > 0
    assert difference.to_dict()["changed"] == difference.to_dict()["values"] == []
    run = trainvet.compare(broken)
    assert [row.step for row in run.checkpoints] == [30, 60, 90, 120, 150, 180, 180]
    assert (run.best.metric, run.findings) == ("val_loss", ())
    best = trainvet.info(broken)
    assert best.metrics["val_acc"] > 0.95
    assert (best.optimizer["kind"], best.scheduler["kind"]) == ("AdamW", "flat+cos")
    assert best.settings == {"lr": 0.01, "batch_size": 32, "epochs": 6}
