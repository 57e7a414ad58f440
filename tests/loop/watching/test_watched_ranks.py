"""The watcher on two real ranks. watched_ranks.py has the scripts."""

import os
import pickle
import signal

import pytest
import watched_ranks
from rehearsing import line_of
from watched_ranks import ALONE, HEALTHY, SAMPLES, SCENARIOS, STEPS, STYLES, Ending

from trainvet.core.signals import holding_termination
from trainvet.loop.incidents.loading import load_steps


@pytest.fixture(scope="module")
def endings(tmp_path_factory, early_fork):
    """For each scenario, how it has ended on rank 0 and on rank 1."""
    pytest.importorskip("torch", minversion="2.6")  # for FSDP2, which runs on the CPU
    folder = tmp_path_factory.mktemp("watched_ranks")
    early_fork.run(watched_ranks.__file__, folder)
    ranks = [pickle.loads((folder / f"rank_{rank}.pickle").read_bytes()) for rank in (0, 1)]
    return {key: [Ending(*rank[key]) for rank in ranks] for key in SCENARIOS}


def told(ending):
    return [(i.kind, i.action, i.step, i.rank, i.samples) for i in ending.summary.incidents]


def test_no_rank_waits_for_one_that_does_not_come_or_leaves_a_draft(endings):
    for (name, _), ranks in endings.items():
        for ending in ranks:
            assert name in (*ALONE, "slow") or not (ending.missed or ending.summary.outcomes), name
            assert not [file for file in ending.files if file.startswith(".")], name


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_unchanged(endings, name):
    for ending in endings[name, "healthy"]:
        assert ending.weights.equal(ending.bare_weights)
        assert (ending.error, ending.summary.incidents) == (None, [])


@pytest.mark.parametrize("name", [*STYLES, "fsdp"])
def test_all_ranks_skip_a_bad_loss_of_one(endings, name):
    first, second = endings[name, "skip"]
    assert told(first) == [("loss", "skipped", STEPS.get(name, 7), 1, SAMPLES)]
    assert told(second) == []
    assert name == "fsdp" or first.weights.equal(second.weights)
    for ending in (first, second):
        assert ending.is_finite and ending.error is None
        assert (ending.summary.bad_steps, ending.summary.has_stopped) == (1, False)


@pytest.mark.parametrize(
    ("name", "kind", "step", "rank"),
    [
        ("plain", "loss", 7, 1),
        ("buffer", "buffer", 7, 1),
        ("fsdp", "loss", 7, 1),
        ("gradient, no_sync", "gradient", 2, 1),
        # These look the same on both ranks, so only a replay can tell whose batch it was.
        ("gradient", "gradient", 7, None),
        ("shared loss", "loss", 7, None),
    ],
)
def test_all_ranks_stop_with_clean_weights_and_one_tells_why(endings, name, kind, step, rank):
    first, second = endings[name, "stop"]
    assert told(first) == [(kind, "stopped", step, rank, rank and SAMPLES)]
    assert told(second) == []
    for ending in (first, second):
        assert ending.summary.has_stopped and ending.is_finite and ending.error is None
        assert ending.summary.updates == step
    [incident] = first.summary.incidents
    assert incident.origin.line == line_of(SCENARIOS[name, "stop"], "loss.backward()")
    assert incident.lacks_weights == (
        "FSDP2 shards them over the ranks" if name == "fsdp" else None
    )
    steps = load_steps(incident.folder)
    assert (list(steps), steps[1][0].samples) == ([0, 1], SAMPLES)


@pytest.mark.parametrize(
    ("name", "mode", "incident"),
    [
        ("plain", "continue", ("loss", "continued", 7, 1, SAMPLES)),
        ("spike", "stop", ("spike", "continued", 67, 1, SAMPLES)),
        ("update, saved", "stop", ("update", "stopped", 7, None, None)),
        ("own test on all", "stop", ("loss", "ended", 7, None, None)),
        ("raising clip", "stop", ("loss", "ended", 7, 1, SAMPLES)),
    ],
)
def test_other_endings_are_told_once(endings, name, mode, incident):
    first, second = endings[name, mode]
    assert (told(first), told(second)) == ([incident], [])
    assert first.summary.has_stopped == second.summary.has_stopped == (incident[1] == "stopped")


def test_all_ranks_stop_after_too_many_skips(endings):
    for ending in endings["many", "skip"]:
        assert (ending.summary.updates, ending.summary.has_stopped) == (10, True)


@pytest.mark.parametrize("name", ["own test", "unsynced", "joined"])
def test_a_rank_acts_alone_if_the_other_does_not_come(endings, name):
    first, second = endings[name, "skip"]
    action = "stopped" if name == "unsynced" else "skipped"
    assert (told(first), told(second)) == ([], [("loss", action, 7, 1, SAMPLES)])
    assert second.is_finite and len(second.missed) == 1
    assert name == "unsynced" or first.weights.equal(second.weights)


def test_it_says_if_another_ranks_batch_may_be_the_bad_one(endings):
    _, second = endings["unsynced gradient", "stop"]
    assert told(second) == [("gradient", "stopped", 7, None, None)]
    [skipped] = second.summary.outcomes
    assert "only rank 1's is kept" in skipped.reason


def test_ranks_meet_again_after_one_was_slow(endings):
    first, second = endings["slow", "skip"]
    assert told(first)[1:] == [("loss", "skipped", 9, 1, (73, 75, 77, 79))]
    assert told(second) == [("loss", "skipped", 7, 1, SAMPLES)]
    assert first.is_finite and first.weights.equal(second.weights)


def test_a_machine_without_the_incident_still_names_the_rank(endings):
    first, second = endings["two machines", "stop"]
    assert told(first) == [("loss", "stopped", 7, 1, None)]
    assert told(second) == [("loss", "stopped", 7, 1, SAMPLES)]
    assert first.summary.incidents[0].folder is None
    assert list(load_steps(second.summary.incidents[0].folder)) == [1]


def test_each_disk_keeps_its_batches_if_any_may_be_the_bad_one(endings):
    for rank, ending in enumerate(endings["two machines, gradient", "stop"]):
        [incident] = ending.summary.incidents
        assert (list(load_steps(incident.folder)), incident.lacks_weights) == ([rank], None)


def test_a_termination_comes_after_the_block_that_holds_it():
    events = []
    before = signal.signal(signal.SIGTERM, lambda *_: events.append("terminated"))
    try:
        with holding_termination():
            os.kill(os.getpid(), signal.SIGTERM)
            events.append("written")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert events == ["written", "terminated"]
