"""trainvet.events with the rest of trainvet, its example, and what its manual shows."""

import doctest
import inspect
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, alarms, found
from torch.utils.data import DataLoader

import trainvet
from trainvet import events, training

STORED = ROOT / "tests/fixtures/events-v1"
EXAMPLE = ROOT / "examples/cluster_events.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def root(example, tmp_path_factory):
    root = tmp_path_factory.mktemp("events")
    for seed, split in enumerate(["train", "val"]):
        events.write_events(root / split, example["simulate"](12, seed))
    return root


@pytest.mark.parametrize("workers", [0, 2])
def test_make_loaders_joins_folders_and_keeps_each_ones_augmentation(root, workers):
    parts = [
        events.EventDataset("train", root=root),
        events.EventDataset("val", root=root, augment="collinear", seed=5),
    ]
    loaders = training.make_loaders(
        parts, parts, batch_size=5, workers=workers, collate=events.collate
    )
    assert [len(batch) for batch in loaders.train] == [5] * 4
    every = [*parts[0], *parts[1]]
    expected = [events.collate(every[start : start + 5]).to_dict() for start in range(0, 24, 5)]
    torch.testing.assert_close([b.to_dict() for b in loaders.val], expected, rtol=0, atol=0)


def test_a_worker_sends_one_storage_per_dtype():
    (batch,) = DataLoader(events.EventDataset(STORED), 3, num_workers=1, collate_fn=events.collate)
    assert len({values.untyped_storage().data_ptr() for values in batch.to_dict().values()}) == 3
    assert batch.labels().labels.tolist() == [0, 0, 1, -1, -1, -1]


def test_a_spawned_worker_gives_the_same_batch():
    dataset = events.EventDataset(STORED, augment="collinear")
    expected = events.collate(dataset).to_dict()
    (batch,) = DataLoader(
        dataset, 3, num_workers=1, collate_fn=events.collate, multiprocessing_context="spawn"
    )
    torch.testing.assert_close(batch.to_dict(), expected, rtol=0, atol=0)


def test_tensors_are_made_on_the_inputs_device_and_not_on_the_default_one():
    """Without a GPU, this is how to have two devices: a tensor made on `meta` has no values."""

    def step():
        batch = events.collate(events.EventDataset(STORED, augment="collinear"))
        points, truth = batch["pfcands"], batch.labels()
        x = points.four_momenta.tanh().requires_grad_()
        options = {"pt": points.pt, "inputs": x.detach() + 1, "coord_weight": 1, "scalars_oc": True}
        centers = truth.center_eta_phi, truth.center_event
        clusters = events.eta_phi(x[:, 1:])
        targets = events.objectness_targets(clusters, points.event, *centers, mode="closest_only")
        total = events.objectness_loss(x[:, 0], targets)
        total += events.direction_loss(x, truth.center, truth.center_four_momenta).total
        for beta_type in ("default", "pt+bc"):
            total += events.condensation_loss(
                x.abs(), truth.labels, points.event.flip(0), beta_type=beta_type, **options
            ).total
        total.backward()
        return batch.to_dict(), batch[0]["jets"].to_dict(), events.renumber(truth.center), x.grad

    with torch.device("meta"):
        elsewhere = step()
    torch.testing.assert_close(elsewhere, step(), rtol=0, atol=0)


def test_an_editor_can_find_the_source_of_the_public_classes():
    assert "class Collection(" in inspect.getsource(events.Collection)


def test_show_opens_the_files_and_the_batches():
    shapes = {}
    for path in STORED.iterdir():
        result = trainvet.show(path)
        assert not alarms(result)
        shapes |= {(path.stem, *entry.path): entry.shape for entry in result.tensors}
    assert (shapes["pfcands",], shapes["metadata", "pfcands_batch_idx"]) == ((7, 7), (4,))

    batch = events.collate(events.EventDataset(STORED))
    assert ["/".join(entry.path) for entry in trainvet.show(batch).tensors] == [*batch.to_dict()]
    batch["jets"].eta[1] = float("nan")
    assert found(trainvet.show(batch)) == [("warning", "nan", ("jets", "eta"))]


def test_trace_reads_batches(root):
    dataset = events.EventDataset("train", root=root)
    result = trainvet.trace(dataset, batch_size=3)
    shapes = {entry.path: entry.shape for entry in result.tensors}
    assert shapes["pfcands", "offsets"] == (4,)
    assert shapes["pfcands", "pt"] == (sum(len(dataset[i]["pfcands"]) for i in range(3)),)
    assert result.dataset_len == 12 and not alarms(result)


@pytest.mark.parametrize("augment", [None, "soft", "collinear"])
def test_audit_is_quiet_on_healthy_events(root, augment):
    splits = {s: events.EventDataset(s, root=root, augment=augment) for s in ("train", "val")}
    result = trainvet.audit(splits)
    assert result.checked == 12 and not alarms(result)


def test_audit_is_quiet_on_empty_events_and_through_workers(root):
    assert not alarms(trainvet.audit(events.EventDataset(STORED)))
    dataset = events.EventDataset("train", root=root, augment="collinear")
    loader = training.make_loaders(dataset, batch_size=4, workers=2, collate=events.collate).train
    assert not alarms(trainvet.audit(loader))


def test_audit_names_the_event_and_column_of_a_nan(example, tmp_path):
    simulated = list(example["simulate"](12, 0))
    simulated[7]["pfcands"][0, :3] = 5, 0, float("nan")
    events.write_events(tmp_path, simulated)
    result = trainvet.audit(events.EventDataset(tmp_path))
    (finding,) = [finding for finding in result.findings if finding.severity != "note"]
    assert (finding.code, finding.path, list(finding.samples)) == ("nan", ("pfcands", "phi"), [7])


def test_the_example_learns(example, tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        scores = example["main"](tmp_path, n_events=256, epochs=5)
    finally:
        torch.set_num_threads(threads)
    assert scores["after"] > scores["before"] + 0.25 and scores["accuracy"] > 0.85
    assert (tmp_path / "objectness.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmarks_rivals_agree_with_us(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = runpy.run_path(str(ROOT / "benchmarks/events.py"))
    data = benchmark["simulate"](4, 200)
    data.labels = benchmark["batched_labels"](data)[0]
    for job in ("labels", "loss"):
        ours, theirs = benchmark[f"batched_{job}"](data), benchmark[f"looped_{job}"](data)
        torch.testing.assert_close(ours, theirs)


def test_examples_in_the_manual_and_docstrings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testfile(str(ROOT / "docs/events.md"), module_relative=False)
    assert attempted and not failed
    monkeypatch.chdir(ROOT)
    runner = doctest.DocTestRunner()
    for name in events.__all__:
        text, names = getattr(events, name).__doc__, {**vars(events), "torch": torch}
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    assert runner.tries and not runner.failures


def test_without_torch_the_message_says_what_to_install():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "try: import trainvet.events\n"
        "except ImportError as error: print(error.name, error.code); raise"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "torch missing-package\n"
    assert done.stderr.splitlines()[-1].endswith(
        "trainvet.events needs torch, which is not installed. "
        "Run it where your model runs, or: pip install torch"
    )
