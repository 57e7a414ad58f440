"""`watch` as a command and as a block. tests/launch has its launcher, tests/loop its watcher."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import click
import pytest
import torch
from helpers import document_of, run, run_json
from replaying import replay
from watching import watch

import trainvet
from trainvet.cli.main import program
from trainvet.commands.watch.incidents import chief_incident
from trainvet.commands.watch.result import Watched, result_of
from trainvet.findings import Ignore, Skipped
from trainvet.findings.stories import stories
from trainvet.launch.files.outside import FileReport
from trainvet.launch.pass_through.outside import RealRun
from trainvet.loop.replaying.outcome import Diagnosis, Guilty, Replayed
from trainvet.stats.curves.spikes import Spike

NAN = float("nan")
SCRIPT = """
    import sys, torch, trainvet
    from torch.utils.data import DataLoader
    torch.manual_seed(0)
    data = torch.rand(40, 4) + 0.1
    data[13, 0] = -1
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trainvet.watch(out="inner"):
        for batch in DataLoader(data, batch_size=4):
            try:
                optimizer.zero_grad()
                logs = batch.log()
                model(logs).square().mean().backward()
                optimizer.step()
            except Exception:
                print("caught")
            except BaseException:
                print("swallowed")
    print("saved")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*scales):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for scale in scales:
        try:
            optimizer.zero_grad()
            model(scale * torch.ones(4, 2)).square().mean().backward()
            optimizer.step()
        except Exception:
            pytest.fail("the loop can swallow the stop")
    return model


def watched(*scales, **options):
    with trainvet.watch(out="out", **options) as watching:
        train(*scales)
    return watching.result


def after_a_skip(monkeypatch, status, signals=()):
    """Have any command end like this, with an incident."""
    real = RealRun(status, set(signals), watched(1, NAN, on_nan="skip").watched.summaries, [])
    monkeypatch.setattr("trainvet.commands.watch.run.pass_through", lambda *_: real)


def test_one_command_stops_a_script_that_resists_and_gives_the_answer():
    Path("train.py").write_text(textwrap.dedent(SCRIPT))
    done = run("watch", "--json", "--", sys.executable, "train.py")
    document = json.loads(done.stdout)
    (finding,), (incident,) = document["findings"], document["incidents"]
    assert (done.returncode, document["status"], document["updates"]) == (1, 1, 3)
    assert (finding["step"], finding["samples"], finding["origin"]["line"]) == (3, [13], 13)
    assert f"trainvet replay {os.path.relpath(incident)} -- " in done.stderr
    answer = "at step 3, before its update.\n\nerror non-finite-step  train.py:13: at step 3"
    assert answer in done.stderr
    printed = [line for line in done.stderr.split("\n") if line in ("caught", "swallowed", "saved")]
    assert printed == ["swallowed"]
    assert json.loads(Path(incident).with_name("report.json").read_text()) == document
    assert sorted(os.listdir()) == ["train.py", "trainvet-runs"]


@pytest.mark.parametrize(("line", "status"), [("exit 0", 0), ("exit 3", 3), ("kill $$", -15)])
def test_the_status_and_stdout_are_the_scripts(line, status):
    done = run("watch", "--", "sh", "-c", f"cat; echo $OPENBLAS_NUM_THREADS; {line}", input="a")
    threads = os.environ.get("OPENBLAS_NUM_THREADS", "")
    assert (done.returncode, done.stdout) == (status, f"a{threads}\n")
    assert "Nothing was watched" in done.stderr and "No findings" not in done.stderr
    assert os.listdir() == []


def test_a_report_that_cannot_be_written_leaves_the_status():
    Path("file").touch()
    Path("trainvet-runs").touch()
    status, document = run_json("watch", "--out", "file/out", command=["sh", "-c", "echo; exit 3"])
    assert (status, document["status"], document["log"]) == (3, 3, None)
    with open("/dev/full", "w") as full:
        line = [sys.executable, "-m", "trainvet", "watch", "--out", "file/out", "--", "true"]
        assert subprocess.run(line, stderr=full).returncode == 0


@pytest.mark.parametrize(
    ("status", "options", "expected"),
    [(0, [], 0), (0, ["--fail-on", "error"], 1), (3, ["--fail-on", "error"], 3)],
)
def test_a_finding_fails_only_on_request(monkeypatch, status, options, expected):
    after_a_skip(monkeypatch, status)
    arguments = ["watch", "--no-replay", *options, "--", "python", "train.py"]
    assert program.main(arguments, standalone_mode=False) == expected


def test_the_saved_report_has_no_secret_of_the_command_line(monkeypatch):
    after_a_skip(monkeypatch, 0)
    monkeypatch.setenv("SERVICE_TOKEN", "private-1")
    Path("account.json").touch()
    secret = "HF_TOKEN={} python a.py --api-key {} db.password={} --login {}"
    harmless = "--pad-token padding-token --credentials account.json --no-cookie --batch-size 8"
    line = f"{secret.format('private-4', 'private-2', 'private-3', 'private-1')} {harmless}"
    url = "https://me:private-5@host.invalid/a?sig=private-6"
    result = trainvet.watch([*line.split(), url], out="again", replay=False)
    assert result.target.startswith(f"{secret.format(*['HIDDEN'] * 4)} {harmless} ")
    assert not any("private-" in path.read_text() for path in Path("again").iterdir())


def test_a_healthy_block_is_quiet_and_keeps_earlier_runs(capsys):
    first, second = watched(1, 2), watched(1, 2, 3)
    assert capsys.readouterr() == ("", "")
    assert second.to_text().split("\n") == [
        "trainvet watched 3 updates.",
        "",
        "written",
        "  out/report-2.html",
        "  out/watch-log-2.csv",
        "",
        "No findings. Checked 3 updates.",
    ]
    for name, result in {"report": first, "report-2": second}.items():
        assert json.loads(Path(f"out/{name}.json").read_text()) == document_of(result)
        assert Path(f"out/{name}.html").read_text() == result.to_html()
    assert not list(Path().rglob(".gitignore"))


def test_a_block_that_stops_names_an_incident_to_go_on_from(capsys, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)  # a script
    clean, backward = train(1, 2), torch.autograd.backward
    with pytest.raises(trainvet.TrainvetError) as raised, trainvet.watch() as watching:
        train(1, 2, NAN, 1)
    assert (raised.value.code, [raised.value.file]) == ("stopped", watching.result.incidents)
    assert torch.autograd.backward is backward
    assert Path("trainvet-runs/.gitignore").read_text() == "*\n"
    *_, go_on = watching.result.findings[0].hint.split("\n")
    assert go_on in capsys.readouterr().err
    assert watching.result.findings[0].hint.count("trainvet replay") == 1
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    eval(go_on, {"trainvet": trainvet, "model": model, "optimizer": optimizer})
    assert torch.equal(model.weight, clean.weight)


def test_each_incident_is_told_at_once_unless_it_is_ignored(capsys):
    with trainvet.watch(out="out", on_nan="skip"):
        train(1, NAN, 1, NAN, 1)
        lines = capsys.readouterr().err.splitlines()
    assert [line.rpartition("-0000")[2] for line in lines] == ["01-loss", "03-loss"]
    assert watched(1, NAN, on_nan="skip", ignore="non-finite-step").findings == ()
    assert capsys.readouterr().err == ""


def test_a_block_inside_a_block_and_an_error_inside_both():
    with pytest.raises(KeyError), trainvet.watch(out="outer") as outer:
        with outer, trainvet.watch(out="inner") as inner:
            train(1, 2)
        train(1)
        raise KeyError
    assert (outer.result.updates, inner.result.updates, os.listdir()) == (3, 3, ["outer"])
    assert watched(1).updates == 1


def test_a_block_that_cannot_start_lets_the_loop_run(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "trainvet.loop.watching.watcher", None)
    assert "Nothing was watched" in watched(1, 2).to_text()
    assert capsys.readouterr().err.count("the loop runs unwatched") == 1


def test_an_out_that_is_a_file_warns_once_and_costs_no_incident(capsys):
    Path("out").touch()
    (incident,) = watched(1, NAN, on_nan="skip").incidents
    assert Path(incident).parents[1].name == "trainvet-runs"
    err = capsys.readouterr().err
    assert err.count("warning") == 1 and "out is not a folder" in err


@pytest.mark.parametrize("name", ["replay", "dryload"])
def test_a_missing_argument_before_the_command_is_named(name):
    with pytest.raises(click.MissingParameter):
        program.main([name, "--", "python", "train.py"], standalone_mode=False)


@pytest.mark.parametrize(
    "options",
    [
        {"on_nan": "warn"},
        {"max_skips": -1},
        {"out": 3},
        {"command": "out"},
        {"command": torch.nn.ReLU()},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(trainvet.TrainvetError) as raised:
        trainvet.watch(**options)
    assert raised.value.code == "usage"


def test_the_first_fault_is_replayed_before_any_spike():
    (summary,) = watched(1, NAN, 1, NAN, on_nan="skip").watched.summaries
    first, second = summary.incidents

    def spike(value, **more):
        leap = Spike(1, "loss", 1.0, value, value, 3, **more)
        return replace(first, kind="spike", spike=leap, samples=(4, 5))

    def chief(*incidents):
        return chief_incident(incidents, Ignore(()))

    assert chief(spike(1e3), replace(first, folder=None), second, first) is second
    assert chief(spike(1e3), spike(1e5), spike(1e4)).spike.value == 1e5
    assert chief(spike(9, recovered_at=4), spike(1e3, is_gradual=True)) is None
    assert chief(spike(1e3, recovered_at=4)).spike.value == 1e3


def test_a_guilty_sample_that_comes_back_is_told_once():
    (summary,) = watched(1, NAN, 1, NAN, 1, NAN, on_nan="skip").watched.summaries
    batches = zip(summary.incidents, [(4, 5), (6, 7), (5, 8)], strict=True)
    incidents = [replace(incident, samples=samples) for incident, samples in batches]
    run = Watched(command=None, summaries=[replace(summary, incidents=incidents)])
    replayed = Replayed(reproduced=True, blame="samples", guilty=(Guilty(1, 5),))
    result = result_of(run, Ignore(()), Diagnosis(incidents[0], replayed))
    (first, (repeat,)), (other, _) = stories(result.findings)
    assert (first.step, first.samples, repeat.step, other.step) == (1, (5,), 5, 3)


def test_files_that_the_script_writes_in_the_replay_are_listed():
    first = watched(1, NAN, on_nan="skip")
    replayed = Replayed(reproduced=True, files=FileReport(created=("config-2.yaml",)))
    result = result_of(first.watched, Ignore(()), first.diagnosis._replace(replayed=replayed))
    assert "in the replay\n  config-2.yaml" in result.to_text()
    assert "script in the replay" not in first.to_html()


OUTLIER = """
x = torch.randn(400, 6)
y = x.sum(1, keepdim=True)
x[333, 2] = 1e9
model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, targets in DataLoader(TensorDataset(x, y), 8):
    optimizer.zero_grad()
    F.mse_loss(model(inputs), targets).backward()
    optimizer.step()
"""


def test_an_outlier_that_wrecks_the_weights_in_a_finite_step_is_named(monkeypatch):
    real = RealRun(1, set(), [watch(OUTLIER).summary], [])
    monkeypatch.setattr("trainvet.commands.watch.run.pass_through", lambda *_: real)
    monkeypatch.setattr(
        "trainvet.commands.watch.run.diagnose",
        lambda incident, *_, **__: Diagnosis(
            incident, replay(incident.folder, OUTLIER).diagnosis[1]
        ),
    )
    (error,) = trainvet.watch(["python", "train.py"], out="again").findings
    assert (error.code, error.step, error.samples) == ("non-finite-step", 42, (333,))
    assert "No sample" not in error.message
    assert "resume('watched/incident-000041-spike'" in error.hint


def test_ranks_are_merged_and_a_killed_run_is_counted_by_its_log():
    (summary,) = watched(1, 2, 3).watched.summaries
    early = replace(summary, updates=1, world_size=3, outcomes=[Skipped("watch", "disk full")])
    ranks = Watched(command="x", summaries=[replace(early, rank=1, log=None), early], status=-9)
    result = result_of(ranks, Ignore(()))
    assert (result.updates, result.log) == (3, summary.log)
    assert [entry.check for entry in result.skipped] == ["watch", "rank 2"]


@pytest.mark.parametrize(
    ("status", "signals", "error", "reason"),
    [
        (0, {signal.SIGTERM}, None, None),
        (0, {signal.SIGUSR1}, None, None),
        (-9, set(), None, None),
        (0, set(), signal.SIGTERM, "it was interrupted"),
        (0, set(), trainvet.TrainvetError("io", "no GPU"), "no GPU"),
    ],
)
def test_a_replay_that_is_left_out_or_fails_loses_nothing(
    monkeypatch, status, signals, error, reason
):
    def diagnose(incident, command):
        assert Path("again/report.html").exists()
        raise error if isinstance(error, Exception) else signal.raise_signal(error)

    after_a_skip(monkeypatch, status, signals)
    monkeypatch.setattr("trainvet.commands.watch.run.diagnose", diagnose)
    result = trainvet.watch(["python", "train.py"], out="again")
    assert [entry.reason for entry in result.skipped] == ([reason] if reason else [])
    assert result.status == status and "-- python train.py" in result.findings[0].hint
    assert sorted(os.listdir("again")) == ["report.html", "report.json", "report.txt"]
