"""The code of docs/recipes.md, as it stands on the page."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
import slurm
from helpers import ROOT
from jupyter_client import KernelManager

import trainvet


def code_under(heading):
    page = (ROOT / "docs/recipes.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


def bash(code):
    return subprocess.run(["bash", "-ec", code], capture_output=True, text=True, timeout=300)


def test_the_gate_passes_a_healthy_script_and_stops_a_faulty_one(tmp_path):
    (gate,) = code_under("A gate in CI")
    assert bash(gate).returncode == 0
    assert not list(tmp_path.glob("runs/**/*.pt"))
    assert bash(gate.replace("resume_training", "train_with_faults")).returncode == 1
    assert "stale-gradients" in (tmp_path / "check.html").read_text()


def test_only_a_healthy_folder_is_uploaded(tmp_path):
    (line,) = code_under("Before an upload")
    line = "hf() { touch uploaded; }; " + line
    folder = shutil.copytree(tmp_path / "examples/chat_model", tmp_path / "my-model")
    for name in ("tokenizer.json", "tokenizer_config.json"):  # these do not fit the weights
        (folder / name).unlink()
    (folder / ".env").write_text("HF_TOKEN=hf_" + "aBcDeFgHiJkLmNoPq" * 2)
    assert "secret" in bash(line).stdout and not (tmp_path / "uploaded").exists()
    (folder / ".env").unlink()
    assert bash(line).returncode == 0 and (tmp_path / "uploaded").exists()


def test_the_slurm_job_resumes_a_run_and_ends_it(tmp_path, monkeypatch):
    """Where Slurm is not installed, bash runs the job, and `srun` only runs its command."""
    (job,) = code_under("Slurm")
    (tmp_path / "job.sh").write_text(job)
    run = tmp_path / "runs/spirals"
    runpy.run_path("examples/resume_training.py")["train"](run, should_stop=lambda step: step == 7)
    submit = 'srun() { "$@"; }; . ./job.sh'
    with slurm.cluster(tmp_path / "slurm") if slurm.IS_INSTALLED else nullcontext() as config:
        if config:
            monkeypatch.setenv("SLURM_CONF", str(config))
            submit = (
                "sbatch -o out job.sh; while squeue -h | grep -q .; do sleep 0.2; done; cat out"
            )
        done = bash(submit)
    assert done.returncode == 0, done.stderr
    assert "resumed at step 7" in done.stdout and "Best: epoch_" in done.stdout
    assert trainvet.info(run / "last.pt").step == 180
    assert "Checked 173 updates" in (run / "watch/report.txt").read_text()


@contextmanager
def notebook():
    """Yield a function that runs a cell in a real kernel, and returns its outputs by type."""
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()

    def run_cell(code):
        messages = []
        client.execute_interactive(code, output_hook=messages.append, timeout=120)
        return {message["msg_type"]: message["content"] for message in messages}

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_notebook():
    cells = code_under("A notebook")
    with notebook() as run_cell:
        audited, watched, shown = (run_cell(cell)["execute_result"]["data"] for cell in cells)
        stopped = run_cell(cells[1].replace('on_nan="skip"', ""))
        afterwards = run_cell("bool(model.weight.isfinite().all())")["execute_result"]["data"]
    for form in ("text/html", "text/plain"):
        assert "sample 37" in audited[form]
        assert all(part in watched[form] for part in ("In[2]:6", "for sample 37"))
        assert "COMMAND" not in watched[form]
        assert "No findings" in shown[form]
    assert "step 4 is not finite" in stopped["error"]["evalue"]
    assert afterwards["text/plain"] == "True"
