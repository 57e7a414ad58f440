"""`check` as a user runs it, with the script in a process of its own."""

import re
import sys

import pytest
from helpers import document_of, run, run_json
from rehearsing import HEADER, rehearse
from replaying import watch_and_replay

import trainvet
from trainvet.checks.loop.updates import no_update
from trainvet.commands.check.bad_step import explained
from trainvet.findings.stories import stories
from trainvet.loop.observers.updates.movement import Movement

TRAIN = """
import argparse, os, shutil
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
options = parser.parse_args()
print("the script's own output")
open("cache.txt", "w").close()

def data(count):
    return TensorDataset(torch.randn(count, 6), torch.randint(3, (count,)))

workers = {"num_workers": 1, "multiprocessing_context": "fork"}
train_loader = DataLoader(data(4000), options.batch_size, shuffle=True, **workers)
val_loader = DataLoader(data(400), 50)
model = nn.Linear(6, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for epoch in range(1000):
    for x, y in train_loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    with torch.no_grad(), open("train.log", "a") as log:
        print(sum(F.cross_entropy(model(x), y) for x, y in val_loader), file=log)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
    torch.save(state, f"epoch_{epoch}.pt")
    shutil.copy(f"epoch_{epoch}.pt", "best.pt")
    if epoch:
        os.remove(f"epoch_{epoch - 1}.pt")
"""


def test_a_healthy_script_is_rehearsed_and_its_files_are_kept(tmp_path):
    files = {"train.py": HEADER + TRAIN, "best.pt": "best", "epoch_0.pt": "0", "train.log": "log"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    line = [sys.executable, "train.py", "--batch-size", 32]
    status, document = run_json("check", "--steps", 6, command=line, cwd=tmp_path)
    assert (status, document["findings"], document["updates"]) == (0, [], 6)
    assert document["reached"] == ["update", "validation", "save"]
    assert [(e["split"], e["dataset_len"], e["batch_size"]) for e in document["loaders"]] == [
        ("train", 4000, 32),
        ("val", 400, 50),
    ]
    assert document["created"] == ["cache.txt"]
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {**files, "cache.txt": ""}


def test_a_step_that_is_not_finite_is_replayed_for_its_line_and_sample(tmp_path):
    source = ONE_PASS.format(before="x[11] = 0; net.bias = None", extra="0")
    source = source.replace("net(batch[0])", "net(batch[0]).abs().sqrt()")
    (tmp_path / "train.py").write_text(HEADER + source)
    status, document = run_json("check", command=[sys.executable, "train.py"], cwd=tmp_path)
    (error,) = (found for found in document["findings"] if found["severity"] != "note")
    assert (status, error["code"], error["step"]) == (1, "non-finite-step", 1)
    assert (error["origin"]["phase"], error["origin"]["op"]) == ("backward", "sqrt")
    assert error["samples"] == [11]
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("print(1 +)", "SyntaxError"),
        ("import os; os.kill(os.getpid(), 9)", "memory runs out"),
        ("import os; os._exit(3)", "SystemExit: 3"),
    ],
)
def test_a_script_that_dies_before_it_trains(project, source, said):
    project({"train.py": source})
    (error,) = document_of(trainvet.check([sys.executable, "train.py"]))["findings"]
    assert (error["code"], error["severity"]) == ("script-error", "error")
    assert said in error["message"]


def test_a_crash_before_training_has_the_innermost_line_of_the_user(project):
    project({"train.py": "import config", "config.py": "import json\njson.loads('{')"})
    (error,) = document_of(trainvet.check([sys.executable, "train.py"]))["findings"]
    assert (error["origin"]["file"], error["origin"]["line"]) == ("config.py", 2)


@pytest.mark.parametrize(
    ("source", "said"), [("pass", "never imported torch"), ("import torch", "without training")]
)
def test_a_script_that_does_not_train_is_no_all_clear(source, said):
    done = run("check", "--", sys.executable, "-c", source)
    assert (done.returncode, done.stdout) == (2, "") and said in done.stderr


def test_the_report_has_every_step_of_each_optimizer():
    result = rehearse("""
        a, b = nn.Linear(2, 2), nn.Linear(2, 1)
        opt_a, opt_b = torch.optim.SGD(a.parameters(), 0.1), torch.optim.SGD(b.parameters(), 0.2)
        for step in range(3):
            opt_a.zero_grad(); opt_b.zero_grad()
            b(a(torch.randn(4, 2))).square().mean().backward()
            opt_a.step(); opt_b.step()
    """)
    rows = re.findall(r"(?m)^  (\d) +(opt_\w) .* (0\.\d)$", result.to_text(all=True, width=100))
    assert rows == [(str(n), *[("opt_a", "0.1"), ("opt_b", "0.2")][n % 2]) for n in range(6)]
    assert "loss of opt_b" in result.to_html()
    assert document_of(result)["data_wait"] is None


ONE_PASS = """
net = nn.Linear(6, 3)
opt = torch.optim.SGD(net.parameters(), 0.1)
x, y = torch.randn(40, 6), torch.randint(3, (40,))
{before}
for batch in DataLoader(TensorDataset(x, y), 8):
    opt.zero_grad(); F.cross_entropy(net(batch[0]), batch[1]).backward(); opt.step()
torch.save({{"model": net.state_dict(), "extra": {extra}}}, "last.pt")
"""


@pytest.mark.parametrize(
    ("before", "extra", "codes"),
    [
        ("y[11] = 3", "0", ["label-range", "script-error"]),
        ("x[11] = torch.inf", "0", ["non-finite-step"]),
        ("pass", "lambda: 0", ["script-error"]),
    ],
    ids=["a crash follows its cause", "NaN in the save", "a half-written file"],
)
def test_one_cause_is_told_once(before, extra, codes):
    findings = rehearse(ONE_PASS.format(before=before, extra=extra)).findings
    assert [finding.code for finding in findings if finding.severity != "note"] == codes


@pytest.mark.parametrize("after", ["opt.zero_grad()", ".backward()", "opt.step()"])
def test_an_early_crash_is_the_one_reason_for_all_that_it_prevents(after):
    source = ONE_PASS.format(before="decay = torch.optim.lr_scheduler.StepLR(opt, 3)", extra=0)
    source = source.replace("opt.step()", "opt.step(); decay.step()")
    source = source.replace("opt.zero_grad();", "net(batch[0]); opt.zero_grad();")
    (line,) = rehearse(source.replace(after, f"{after}; 1 / 0")).coverage.not_checked
    assert "stale-gradients" in line and line.endswith("(it crashed first)")


@pytest.mark.parametrize(
    ("loss", "code"),
    [
        ("F.kl_div(net(x).log_softmax(1), x[:, :3].log_softmax(1), reduction='sum')", "loss-input"),
        ("F.ctc_loss(net(x)[:2].log_softmax(1), torch.ones(3), [2], [3])", "length-mismatch"),
    ],
)
def test_a_replayed_nan_is_folded_under_the_wrong_loss(loss, code, tmp_path, monkeypatch):
    source = ONE_PASS.format(before="", extra=0).rpartition("torch.save")[0]
    source = source.replace("F.cross_entropy(net(batch[0]), batch[1])", loss)
    monkeypatch.chdir(tmp_path)
    replayed = watch_and_replay(source).diagnosis
    monkeypatch.setattr("trainvet.commands.replay.run.diagnose", lambda *_: replayed)
    findings = explained(list(rehearse(source).findings), [replayed.incident], [])
    ((error, (nan,)),) = (s for s in stories(findings) if s.finding.severity == "error")
    assert (error.code, nan.code) == (code, "non-finite-step")


def test_a_crash_of_the_scheduler_follows_from_its_length():
    source = ONE_PASS.replace("opt.step()", "opt.step()\n    cycle.step()").format(
        before="cycle = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=3)", extra=0
    )
    cause, crash = (f for f in rehearse(source).findings if f.severity == "error")
    assert (cause.code, crash.code) == ("schedule-length", "script-error")
    assert crash.hint.startswith("It follows from schedule-length.")


@pytest.mark.parametrize("failing", ["after_backward", "judging"])
def test_a_failure_of_our_own_costs_only_its_check(failing, monkeypatch):
    if failing == "judging":
        monkeypatch.setattr(no_update, "_moved_in", None)
    else:
        monkeypatch.setattr(Movement, failing, lambda *arguments: 1 / 0)
    source = ONE_PASS.replace("opt.zero_grad(); ", "").format(before="", extra=0)
    result = rehearse(source, may_fail=True)
    assert [f.code for f in result.findings if f.severity != "note"] == ["stale-gradients"]
    assert "Not checked: no-update (trainvet could not follow" in result.to_text(width=200)
