"""An incident's folder: its description, atomic writing, pruning, and damage."""

import errno
import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import alarms
from incident_writing import incident_of, parts_of, step_of, write
from torch import nn

import trainvet
from trainvet import TrainvetError, training
from trainvet.core.curves import Point
from trainvet.loop.incidents import writing
from trainvet.loop.incidents.incident import StoredPart
from trainvet.loop.incidents.loading import load_state, load_steps
from trainvet.loop.incidents.lookup import incident_to_replay
from trainvet.loop.incidents.micro_step import KeptCall, MicroStep
from trainvet.loop.incidents.pruning import after_pruning, prune
from trainvet.loop.incidents.reading import read_incident
from trainvet.loop.incidents.writing import IncidentDraft
from trainvet.stats.curves.spikes import Spike
from trainvet.user_code.random_state import set_random_state


@pytest.fixture(scope="module")
def parts():
    return parts_of(model=nn.Linear(3, 2))


@pytest.fixture
def folder(tmp_path, parts):
    return Path(write(tmp_path, parts))


def steps_in(out, file):
    return sorted(read_incident(path.parent).step for path in out.glob(f"*/{file}"))


def test_the_description_is_strict_json_and_reads_back(tmp_path, parts):
    fields = {
        "curve": (Point(19, 0.5, 2.0, None), Point(20, -math.inf, math.nan, 0.1, 3.0, 1, True)),
        "spike": Spike(21, "loss", 1.0, 9.0, math.inf, 22),
        "samples": (3, "a.png", (4, 224)),
        "names": ("fc.weight",),
    }
    folder = write(tmp_path, parts, **fields)
    json.loads(Path(folder, "incident.json").read_text(), parse_constant=pytest.fail)
    read = replace(read_incident(folder), created="", run="")
    assert repr(read) == repr(
        incident_of(**fields, parts=(StoredPart("model", "model"),), folder=folder)
    )


def test_each_rank_writes_its_steps_and_the_guilty_one_is_shown(tmp_path):
    call = KeptCall("Net", (torch.tensor([math.nan]),), {"flag": True}, {"y": torch.ones(1)})
    drafts = [IncidentDraft(str(tmp_path), 21, is_shared=True) for _ in range(2)]
    drafts[0].write_steps(0, step_of(torch.ones(2)), step_of(torch.zeros(2), (1, 2)))
    expected = torch.rand(3)
    drafts[1].write_steps(1, MicroStep(call=call), None)
    folder = drafts[1].publish(incident_of(rank=1, world_size=2))
    (bad, good), (other, none) = load_steps(folder).values()
    assert (bad.samples, good.samples, bad.lrs, none) == ((4, 9), (1, 2), ((0.1,),), None)
    assert repr(other.call) == repr(call)
    set_random_state(bad.random_states[0].before_call)
    assert torch.rand(3).equal(expected)
    assert [finding.path for finding in trainvet.show(folder).findings] == [("batch", "args", 0)]
    assert trainvet.info(folder).step == 21


def test_a_later_run_takes_another_name(tmp_path):
    names = [Path(write(tmp_path)).name for _ in range(2)]
    assert names == ["incident-000021-loss", "incident-000021-loss-2"]


def test_a_killed_draft_is_no_incident_and_is_removed_once_it_is_old(tmp_path):
    IncidentDraft(str(tmp_path), 5).write_steps(0, step_of(torch.ones(2)), None)
    prune(str(tmp_path))
    (draft,) = tmp_path.iterdir()
    with pytest.raises(TrainvetError, match="not an incident"):
        read_incident(draft)
    for path in (draft, *draft.iterdir()):
        os.utime(path, (0, 0))
    folder = write(tmp_path)
    assert list(tmp_path.iterdir()) == [Path(folder)]


def test_the_largest_spike_keeps_its_weights_and_the_pruned_say_so(tmp_path, parts):
    spikes = [Spike(n, "loss", 1.0, 99.0 if n == 1 else 9.0, 99.0) for n in range(12)]
    written = [
        read_incident(write(tmp_path, parts, kind="spike", step=spike.step, spike=spike))
        for spike in spikes
    ]
    left = list(map(after_pruning, written))
    assert [incident.step for incident in left if not incident.lacks_weights] == [1, 11]
    assert [incident.step for incident in left if not incident.folder] == [0]


def test_a_disk_that_fills_up_costs_the_weights_or_the_whole_draft(tmp_path, parts, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    draft = IncidentDraft(str(tmp_path), 21)
    draft.write_steps(0, step_of(torch.ones(2)), None)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        draft.write_state(parts, 21, {}, None, [])
        with pytest.raises(TrainvetError, match="No space left"):
            IncidentDraft(str(tmp_path), 22).publish(incident_of(step=22))
    incident = read_incident(draft.publish(incident_of()))
    assert incident.lacks_weights == "state.pt: it could not be written: No space left on device"
    assert [path.name for path in sorted(tmp_path.rglob("*"))][1:] == [
        "batch-rank0.pt",
        "incident.json",
    ]
    assert not trainvet.show(incident.folder).findings


def test_a_nearly_full_disk_is_not_filled_and_a_spike_gives_way(tmp_path, parts, monkeypatch):
    spike = write(tmp_path, parts, kind="spike")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert read_incident(write(tmp_path, parts)).lacks_weights == "the disk was nearly full"
    assert read_incident(spike).lacks_weights is None
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**26))
    assert read_incident(write(tmp_path, parts)).lacks_weights is None
    assert "removed to make room" in read_incident(spike).lacks_weights


def test_the_disk_is_bounded_over_runs_and_the_users_files_stay(tmp_path, parts, monkeypatch):
    monkeypatch.setattr("trainvet.loop.incidents.pruning.MAX_INCIDENTS", 3)
    Path(write(tmp_path, parts, step=100)).rename(tmp_path / "incident-to-keep")
    for step in range(12):
        monkeypatch.setattr(writing, "_RUN", f"run {step // 4}")
        folder = write(tmp_path, parts, step=step)
        if step == 2:
            Path(folder, "notes.txt").touch()
    for step in range(50, 55):
        write(tmp_path, parts, step=step, kind="spike")
    assert steps_in(tmp_path, "state.pt") == [0, 8, 10, 11, 54, 100]
    assert steps_in(tmp_path, "incident.json") == [0, 2, 8, 9, 10, 11, 52, 53, 54, 100]


def test_compare_does_not_take_an_incident_for_a_checkpoint(tmp_path, parts):
    write(tmp_path / "watch", parts, loss=0.0, kind="gradient")
    training.save(tmp_path / "step5.pt", model=nn.Linear(3, 2), step=5)
    assert [row.step for row in trainvet.compare(tmp_path).checkpoints] == [5]
    assert trainvet.info(tmp_path).step == 5


def test_a_newer_format_is_refused(folder):
    (folder / "incident.json").write_text('{"format": 2}')
    for reader in (read_incident, trainvet.show, trainvet.info):
        with pytest.raises(TrainvetError, match=r"format 2.*Upgrade trainvet"):
            reader(folder)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1', "{}", '{"format": 1, "kind": "x"}'])
def test_a_damaged_description_is_named(folder, text):
    (folder / "incident.json").write_text(text)
    with pytest.raises(TrainvetError) as raised:
        read_incident(folder)
    assert raised.value.file == str(folder / "incident.json")


def test_what_is_no_incident_gets_a_hint(folder):
    log = folder.parent / "healthy" / "watch-log.csv"
    log.parent.mkdir()
    log.touch()
    for path, message in [
        (log, "an incident is a folder"),
        (log.parent, "has left no incident"),
        (folder / "gone", "no such file"),
        ("https://example.invalid/incident-000021-loss", "Download its folder"),
        ([folder], "must be a path"),
    ]:
        with pytest.raises(TrainvetError, match=message):
            incident_to_replay(path)


def test_the_only_incident_of_a_run_is_replayed_and_several_are_listed(tmp_path):
    run = tmp_path / "trainvet-runs" / "monday"
    folder = write(run)
    for path in (folder, f"{folder}/batch-rank0.pt", f"{folder}/incident.json", run, run.parent):
        assert incident_to_replay(path).folder == folder
    later = write(run.with_name("tuesday"))
    with pytest.raises(TrainvetError, match="it has 2 incidents") as raised:
        incident_to_replay(run.parent)
    assert raised.value.hint.index(later) < raised.value.hint.index(folder)


@pytest.mark.parametrize("name", ["state.pt", "batch-rank0.pt"])
def test_a_lost_file_is_named_before_the_script_starts(folder, name):
    (folder / name).unlink()
    with pytest.raises(TrainvetError, match=f"has lost its {name}"):
        incident_to_replay(folder)


@pytest.mark.parametrize("name", ["incident.json", "state.pt", "batch-rank0.pt"])
def test_show_reports_a_lost_file(folder, name):
    assert not alarms(trainvet.show(folder))
    (folder / name).unlink()
    (finding,) = trainvet.show(folder).findings
    assert finding.severity == "error"
    assert name in finding.message
    with pytest.raises(TrainvetError, match=f"damaged: {name}"):
        trainvet.view(folder, only="nothing")


def test_a_file_with_code_or_other_contents_is_refused(folder, parts):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    for contents in ({"bad": MakesAFolder()}, {"bad": 3}):
        for name in ("state.pt", "batch-rank0.pt"):
            torch.save(contents, folder / name)
        with pytest.raises(TrainvetError, match=r"batch-rank0\.pt"):
            load_steps(str(folder))
        with pytest.raises(TrainvetError, match=r"state\.pt"):
            load_state(str(folder), parts)
        assert trainvet.show(folder).findings
    assert not (folder / "made").exists()
