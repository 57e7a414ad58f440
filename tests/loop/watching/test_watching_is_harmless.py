"""A watched run is the same run: in its graphs, its waits, its memory, and if the watcher fails."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
from test_watcher import NAN, SCALED, STEP, STYLES, assert_equal_states, loop
from torch.utils.data import dataloader
from watching import run_script, watch

from trainvet.loop.watching import readings

WAITS = ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy", "nonzero", "equal")


def waits_in(run, source):
    """Count the calls that would wait for a GPU."""
    with contextlib.ExitStack() as stack:
        calls = []
        for name in WAITS:
            method = getattr(torch.Tensor, name)
            counted = lambda *a, method=method, **k: calls.append(1) or method(*a, **k)  # noqa: E731
            stack.enter_context(mock.patch.object(torch.Tensor, name, counted))
        run(source)
    return len(calls)


ACCUMULATED = {"step": f"if number % 3 == 2: {STEP}"}
TENSOR_RATE = {"setup": "optimizer.param_groups[0]['lr'] = torch.tensor(0.01)"}


@pytest.mark.parametrize(
    "style", [{}, STYLES["clipped"], SCALED, ACCUMULATED, TENSOR_RATE, STYLES["no loader"]]
)
@pytest.mark.parametrize("max_tiny", [0, 1 << 18], ids=["as on a GPU", "tiny"])
def test_one_wait_for_each_backward_pass(style, max_tiny, monkeypatch):
    monkeypatch.setattr("trainvet.loop.watching.models._MAX_TINY", max_tiny)

    def added_waits(steps):
        source = loop(**style, start=f"if number == {steps}: break")
        return waits_in(watch, source) - waits_in(run_script, source)

    assert added_waits(27) - added_waits(3) == 24


COMPILE = "backend = lambda graph, inputs: graphs.append(graph) or graph; graphs = []; "
WHOLE_STEP = """
@torch.compile(backend=backend)
def train(inputs, labels):
    F.cross_entropy(model(inputs), labels).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
"""
COMPILED = {
    "wrapper": {"setup": "model = torch.compile(model, backend=backend, fullgraph=True)"},
    "in place": {"setup": "model.compile(backend=backend)"},
    "whole step": {
        "setup": "pass\noptimizer = torch.optim.SGD(model.parameters(), 0.01)" + WHOLE_STEP,
        "loss": "train(inputs, labels)",
        "backward": "pass",
        "step": "pass",
    },
}


@pytest.mark.parametrize("style", COMPILED.values(), ids=COMPILED)
def test_compile_gets_no_further_graph_or_break(style):
    from torch._dynamo.utils import counters

    def graphs_and_breaks(run):
        torch._dynamo.reset()
        counters.clear()
        variables = run(loop(**style | {"setup": COMPILE + style["setup"]}))
        return variables, (len(variables["graphs"]), sum(counters["graph_break"].values()))

    bare, usual = graphs_and_breaks(lambda source: run_script(source)[0])
    watched, counts = graphs_and_breaks(lambda source: watch(source).variables)
    assert counts[0] == usual[0]
    assert counts[1] <= usual[1]
    assert_equal_states(watched, bare)
    faulty = loop(plant=NAN, **style | {"setup": COMPILE + style["setup"]})
    assert 189 in watch(faulty).incident.samples


def test_models_still_pickle_copy_and_script():
    start = "import copy, pickle; number == 5 and [copy.deepcopy(model), copy.deepcopy(optimizer)]"
    variables = watch(loop(start=start, step=STEP + "; pickled = pickle.dumps(model)")).variables
    assert b"trainvet" not in variables["pickled"]
    assert_equal_states({"model": copy.deepcopy(pickle.loads(variables["pickled"]))}, variables)


def test_an_old_model_and_old_batches_are_freed():
    source = """
    import gc, weakref
    loader, old, alive = DataLoader(torch.randn(160, 4), 4), [], []
    for fold in range(3):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters())
        for batch in loader:
            model(batch).square().mean().backward()
            optimizer.step()
            old.append(weakref.ref(batch))
        gc.collect()
        alive.append(sum(ref() is not None for ref in old))
        old.append(weakref.ref(model[0].weight))
    """
    assert max(watch(source).variables["alive"]) <= 2


def test_a_deleted_model_is_freed_before_the_next_is_built():
    end = "import gc, weakref\nold = weakref.ref(model[0].weight)\ndel model, optimizer, loss\n"
    assert watch(loop() + end + "gc.collect()\nis_freed = old() is None").variables["is_freed"]


def test_models_that_no_update_follows_are_freed():
    source = """
    import weakref
    old = []
    for task in range(12):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        old.append(weakref.ref(model[0].weight))
        torch.autograd.grad(model(torch.randn(2, 4)).sum(), model[0].weight)
    alive = sum(ref() is not None for ref in old)
    """
    assert watch(source).variables["alive"] == 1


def test_parameters_can_still_be_swapped():
    swap = "del loss; torch.utils.swap_tensors(model[3].bias, nn.Parameter(torch.zeros(3)))"
    watched = watch(loop(step=f"{STEP}; {swap}"))
    assert watched.summary.updates == 30


def test_clipping_still_warns_of_an_empty_generator():
    source = """
    import warnings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nn.utils.clip_grad_norm_(nn.ReLU().parameters(), 1)
    """
    assert len(watch(source).variables["caught"]) == len(run_script(source)[0]["caught"])


def test_a_failure_of_its_own_warns_once_and_changes_nothing(capsys):
    with mock.patch.object(readings, "start_norms", side_effect=RuntimeError("no kernel")):
        watched = watch(loop(), may_fail=True)
    assert watched.error is None
    assert_equal_states(watched.variables, run_script(loop())[0])
    assert capsys.readouterr().err.count("no kernel") == len(watched.summary.outcomes) == 1


def test_a_hook_that_torch_has_moved(monkeypatch, capsys):
    monkeypatch.delattr(dataloader._BaseDataLoaderIter, "_next_index")
    monkeypatch.setattr(
        dataloader._SingleProcessDataLoaderIter,
        "_next_index",
        lambda self: next(self._sampler_iter),
        False,
    )
    incident = watch(loop(plant=NAN), may_fail=True).incident
    assert (incident.step, incident.samples) == (23, None)
    assert capsys.readouterr().err.count("has no _next_index") == 1


def test_a_folder_that_cannot_be_written(tmp_path, capsys):
    (tmp_path / "watched").touch()
    watched = watch(loop(plant=NAN), may_fail=True, on_nan="skip")
    assert (watched.summary.updates, watched.incident.folder, watched.error) == (30, None, None)
    assert capsys.readouterr().err.count("trainvet: warning") == 2  # the log, and the incident


def test_patched_functions_still_pickle():
    source = "import pickle; pickle.dumps([torch.save, nn.utils.clip_grad_norm_])"
    assert watch(source).error is None


def test_of_threads_that_train_at_once_the_first_is_watched(capsys):
    other = """
import threading
def train_another():
    other = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(other.parameters(), 0.1)
    for _ in range(3):
        other(torch.ones(1)).sum().backward(); optimizer.step()
"""
    test = "thread = threading.Thread(target=train_another); thread.start(); thread.join()"
    watched = watch(loop(plant=NAN, setup=other, step=f"{test}; {STEP}"), may_fail=True)
    assert (watched.incident.step, 189 in watched.incident.samples) == (23, True)
    assert capsys.readouterr().err.count("several threads train") == 1


@pytest.mark.parametrize("context", ["torch.device('meta')", "torch._subclasses.FakeTensorMode()"])
def test_a_trial_step_without_values_is_passed_over(context):
    trial = f"""
with {context}:
    trial = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    trial(torch.ones(4, 2)).sum().backward()
"""
    incident = watch(loop(plant=NAN, setup=trial)).incident
    assert (incident.step, incident.samples) == (23, tuple(range(184, 192)))
    assert incident.resume_arguments == "model=model, optimizer=optimizer"
