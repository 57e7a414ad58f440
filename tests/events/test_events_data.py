"""Event folders, cuts, augmentation and batches."""

import dataclasses
import errno
import json
import os
import pickle
import resource
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from trainvet import TrainvetError
from trainvet.core import atomic
from trainvet.events import (
    DEFAULT_PRESET,
    Collection,
    EventDataset,
    Preset,
    collate,
    write_events,
    writer,
)

GOLDEN = json.loads((ROOT / "tests/fixtures/events-golden.json").read_text())["augmentation"]
STORED = ROOT / "tests/fixtures/events-v1"
CENTERS = "matrix_element_gen_particles"
PARTICLE = {"pt": 5, "eta": 0, "phi": 1, "mass": 0.14, "charge": 1, "pid": 211, "jet_index": 0}


def particles(**columns):
    """A table in which the columns not given have ordinary values."""
    given = np.broadcast_arrays(*(PARTICLE | columns).values())
    return np.stack(given, axis=-1).reshape(-1, len(given)).astype(float)


def dataset_of(folder, events, **options):
    write_events(folder, events)
    return EventDataset(folder, **options)


def as_lists(collection):
    return {name: values.tolist() for name, values in collection.columns.items()}


def change_metadata(folder, **changes):
    metadata = pickle.loads((folder / "metadata.pkl").read_bytes()) | changes
    kept = {key: value for key, value in metadata.items() if value is not None}
    (folder / "metadata.pkl").write_bytes(pickle.dumps(kept))


def save_table(path, array):
    with open(path, "wb") as file:
        np.save(file, array)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "events")


def test_the_first_release_of_the_format_opens():
    """Never write this folder again: users have others like it."""
    dataset = EventDataset("events-v1", root=STORED.parent)
    batch = collate(dataset)
    assert len(dataset) == len(batch) == 3
    assert list(batch.keys()) == ["pfcands", CENTERS, "jets", "MET"]
    assert as_lists(batch["pfcands"]) == {
        "pt": [120, 90, 120, 2, 8, 4],
        "eta": [0.25, 0.5, -1, 2, 1.5, -0.5],
        "phi": [3, -3.125, 0.5, -1.5, -2, 1],
        "mass": [0.125, 0, 0.5, 0.125, 0.125, 0],
        "charge": [1, 0, 0, -1, 1, 0],
        "pid": [211, 22, 130, -211, 211, 22],
        "jet_index": [0, 0, 1, -1, -1, -1],
        "origin": [0, 1, 2, 3, 0, 1],
    }
    assert batch["pfcands"].offsets.tolist() == [0, 4, 4, 6]
    assert batch["pfcands"].event.tolist() == [0, 0, 0, 0, 2, 2]
    assert batch[CENTERS].status.tolist() == [23, 23, 23]
    assert batch["MET"].pt.tolist() == [35.1, 80.2, 6.3]
    assert batch["MET"].veto_trig.tolist() == [0, 0, 1]
    assert batch.labels().labels.tolist() == [0, 0, 1, -1, -1, -1]


@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=5), is_double=st.booleans())
def test_what_is_written_reads_back_and_is_plain_npy_and_pickle(sizes, is_double, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("events"), np.random.default_rng(0)
    tables = [random.normal(size=(n, 4)).astype("f8" if is_double else "f4") for n in sizes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_BLOCK_ROWS", 4)
        dataset = dataset_of(folder, ({"jets": table} for table in tables))
    for event, table in zip(dataset, tables, strict=True):
        assert list(as_lists(event["jets"]).values()) == table.T.tolist()
    stored = np.load(folder / "jets.pkl")
    assert stored.flags.f_contiguous and np.array_equal(stored, np.concatenate(tables))
    assert stored.dtype == tables[0].dtype or not sum(sizes)
    metadata = pickle.loads((folder / "metadata.pkl").read_bytes())
    assert torch.equal(metadata.pop("jets_batch_idx"), torch.tensor([0, *sizes]).cumsum(0))
    assert metadata == {"n_events": len(sizes), "attrs": ["jets"]}
    assert sorted(os.listdir(folder)) == ["jets.pkl", "metadata.pkl"]


def test_a_dataset_can_be_written_again(tmp_path):
    write_events(tmp_path, EventDataset(STORED, preset=None), preset=None)
    for name in ("pfcands", CENTERS, "jets", "MET"):
        assert (tmp_path / f"{name}.pkl").read_bytes() == (STORED / f"{name}.pkl").read_bytes()


def test_named_columns_are_stored_in_the_presets_order_and_unrounded(tmp_path):
    columns = {name: [value] for name, value in reversed(PARTICLE.items())} | {"pid": [1000020040]}
    event = dataset_of(tmp_path, [{"special_pfcands": columns}])[0]["special_pfcands"]
    assert (event.pt.item(), event.phi.item(), event.pid.item()) == (5, 1, 1000020040)


@pytest.mark.parametrize(("pid", "dtype"), [(211, torch.float32), (1000020040, torch.float64)])
def test_a_table_of_integers_is_not_rounded(pid, dtype, tmp_path):
    events = [{CENTERS: np.array([[5, 0, 1, 0, 1, pid, 0]])}]
    for batch in (collate(events), collate(dataset_of(tmp_path, events))):
        assert (batch[CENTERS].pid.item(), batch[CENTERS].pid.dtype) == (pid, dtype)


def test_a_column_called_origin_is_never_lost_unseen(tmp_path):
    columns = {"tracks": ["pt", "origin"]}
    with pytest.raises(TrainvetError, match="tracks cannot be called 'origin'"):
        Preset(columns=columns, points="tracks")
    with pytest.raises(TrainvetError, match="jets has 5 columns"):
        write_events(tmp_path, [{"jets": {k: [1] for k in ("pt", "eta", "phi", "mass", "origin")}}])
    write_events(tmp_path, [{"tracks": [[1, 7]]}], preset=Preset(columns=columns))
    assert EventDataset(tmp_path, preset=Preset(columns=columns))[0]["tracks"].origin == 7


@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">f8"])
def test_other_writers_folders_open(folder, dtype):
    """C order, offsets as lists and arrays, files that attrs does not list, a new collection."""
    save_table(folder / "jets.pkl", np.array([[210, 0, 1, 2], [120, 3, 4, 5]], dtype))
    save_table(folder / "fatjets.pkl", np.zeros(0))
    save_table(folder / "tracks.pkl", np.eye(3, 2))
    (folder / "genjets.pkl").write_text("not listed")
    change_metadata(
        folder,
        n_events=np.int64(3),
        attrs=("jets", "fatjets", "tracks"),
        jets_batch_idx=[0, 1, 1, 2],
        fatjets_batch_idx=torch.zeros(4),
        tracks_batch_idx=np.arange(4, dtype="i4"),
    )
    batch = collate(EventDataset(folder))
    assert batch["jets"].pt.tolist() == [210, 120] and batch["jets"].event.tolist() == [0, 2]
    assert batch["fatjets"].eta_phi.shape == (0, 2)
    assert as_lists(batch["tracks"]) == {"column_0": [1, 0, 0], "column_1": [0, 1, 0]}


def test_tables_are_neither_loaded_nor_pickled(tmp_path):
    rows = np.ones((1000, 4), "f4")
    write_events(tmp_path, ({"jets": rows} for _ in range(500)))
    EventDataset(STORED)  # so that imports are not counted
    tracemalloc.start()
    dataset = EventDataset(tmp_path)
    assert len(dataset[-1]["jets"]) == 1000  # first, so that there is a map to leave out
    assert len(pickle.loads(pickle.dumps(dataset))[499]["jets"]) == 1000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "jets.pkl").stat().st_size / 8


def test_a_table_is_mapped_once(folder, monkeypatch):
    monkeypatch.setattr("trainvet.events.dataset._kept_maps", {})  # whatever other tests hold
    dataset = EventDataset(folder)
    assert len(dataset[1]["jets"]) == 0
    (folder / "jets.pkl").unlink()
    assert dataset[0]["jets"].pt.tolist() == [210, 120]


def test_more_tables_than_a_process_may_have_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 200, limits[1]))
    try:
        datasets = [EventDataset(STORED) for _ in range(60)]  # of four tables each
        assert all(dataset[0]["jets"].pt.tolist() == [210, 120] for dataset in datasets)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_dataset_outlasts_changes_to_its_samples_and_the_working_directory(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    dataset = EventDataset("events")
    monkeypatch.chdir(ROOT)
    dataset[0]["jets"].pt.zero_()
    assert dataset[0]["jets"].pt.tolist() == [210, 120]
    assert pickle.loads(pickle.dumps(dataset))[0]["jets"].pt.tolist() == [210, 120]
    with pytest.raises(IndexError, match="no event 3 among 3 events"):
        dataset[3]


def test_a_worker_notices_a_replaced_table(folder):
    sent = pickle.dumps(EventDataset(folder))
    save_table(folder / "jets.pkl", np.zeros((5, 4)))
    with pytest.raises(TrainvetError, match=r"jets\.pkl has changed"):
        pickle.loads(sent)[0]


def test_reading_runs_no_code(folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    change_metadata(folder, note=MakesAFolder())
    assert len(EventDataset(folder)) == 3
    save_table(folder / "jets.pkl", np.array([[MakesAFolder()]], object))
    with pytest.raises(TrainvetError, match="not an array of numbers"):
        EventDataset(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jets_batch_idx": torch.tensor([0, 2, 1, 2])}, "of jets fall from 2 to 1 at event 1"),
        ({"jets_batch_idx": torch.tensor([0, 2, 2, 9])}, "of jets overrun the 2 rows"),
        ({"jets_batch_idx": torch.tensor([0, 1, 1, 1])}, "of jets stop short of the 2 rows"),
        ({"jets_batch_idx": torch.tensor([0, 2])}, "holds 2 offsets, and 3 events need 4"),
        ({"jets_batch_idx": 4}, "jets_batch_idx holds no offsets"),
        ({"jets_batch_idx": list("abcd")}, "not an array of numbers"),
        ({"jets_batch_idx": None}, "no entry 'jets_batch_idx'"),
        ({"n_events": None}, "no entry 'n_events'"),
        ({"n_events": "3"}, "n_events is '3'"),
        ({"attrs": "jets"}, "attrs is not a list"),
        ({"attrs": ["../jets"]}, "cannot be called '../jets'"),
        ({"attrs": ["fatjets"]}, "the collection 'fatjets' is missing"),
    ],
)
def test_bad_metadata(folder, changes, message):
    change_metadata(folder, **changes)
    with pytest.raises(TrainvetError, match=message) as caught:
        EventDataset(folder)
    assert caught.value.file.startswith(str(folder)) and caught.value.hint


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (np.zeros((2, 5)), "jets has 5 columns, and needs 4: pt, eta, phi, mass"),
        (np.zeros(2), r"shape \(2,\), not a 2-D float array"),
        (np.zeros((2, 4), int), "holds int64"),
        (pickle.dumps(np.zeros((2, 4))), "npy format"),
        ((STORED / "jets.pkl").read_bytes()[:-5], "incomplete"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "empty"),
    ],
    ids=range(7),
)
def test_bad_table(folder, contents, message):
    path = folder / "jets.pkl"
    path.write_bytes(contents) if isinstance(contents, bytes) else save_table(path, contents)
    with pytest.raises(TrainvetError, match=message) as caught:
        EventDataset(folder)
    assert caught.value.file == str(path)


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        (STORED / "absent", {}, "no such folder"),
        (STORED / "jets.pkl", {}, "not a folder"),
        (STORED.parent, {}, "no metadata.pkl"),
        ([STORED], {}, "folder is of type list, not a path"),
        ("events", {"root": 3}, "root is of type int"),
        (STORED, {"seed": None}, "seed is None"),
        (STORED, {"augment": "hard"}, "'hard' is unknown. Choose from None, 'soft', 'collinear'"),
        (STORED, {"preset": "jets"}, "Pass a Preset"),
        (STORED, {"augment": "soft", "preset": Preset(columns={}, points="hits")}, "'hits'"),
        (STORED, {"augment": "soft", "preset": Preset(columns={})}, "of pfcands called 'pt'"),
    ],
)
def test_bad_dataset_arguments(folder, options, message):
    with pytest.raises(TrainvetError, match=message):
        EventDataset(folder, **options)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([], "no events"),
        ({"jets": []}, "event 0 is a str"),
        ([{"jets": []}, {"jets": [], "MET": []}], "'MET' is missing from event 0, but event 1 has"),
        ([{"jets": [], "MET": []}, {"jets": []}], "'MET' is missing from event 1, but event 0 has"),
        ([{"pfcands": np.ones((1, 6))}], "in event 0, pfcands has 6 columns, and needs 7 to 8"),
        (
            [{"pfcands": np.ones((1, 7))}, {"pfcands": np.ones((1, 8))}],
            "event 1.* the same columns",
        ),
        ([{"jets": np.ones(4)}], r"jets has shape \(4,\)"),
        ([{"jets": {"pt": [1, 2], "eta": [1]}}], "eta has 1 value for 2 rows"),
        ([{"jets": Collection(pt=[1, 2], offsets=[0, 1, 2])}], "jets holds 2 events"),
    ],
)
def test_bad_events_are_neither_collated_nor_written(events, message, tmp_path):
    with pytest.raises(TrainvetError, match=message):
        collate(events)
    with pytest.raises(TrainvetError, match=message):
        write_events(tmp_path / "new", events)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["metadata", "a/b", "", "labels"])
def test_a_collection_needs_a_name_that_a_file_and_a_batch_can_have(name, tmp_path):
    with pytest.raises(TrainvetError, match="cannot be called"):
        write_events(tmp_path, [{name: [[1.0]]}])


def test_writing_replaces_nothing(folder):
    event = {"fatjets": np.ones((1, 4)), "jets": np.ones((1, 4))}
    for name in ("metadata.pkl", "jets.pkl"):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(TrainvetError, match=f"already holds {name}"):
            write_events(folder, [event])
        assert {path: path.read_bytes() for path in folder.iterdir()} == before
        (folder / name).unlink()
    with pytest.raises(TrainvetError, match="could not be written"):
        write_events(folder / "MET.pkl", [event])


@pytest.mark.parametrize("failing", range(3))
def test_a_full_disk_leaves_nothing_behind(failing, tmp_path, monkeypatch):
    outcomes, replace = iter(range(3)), os.replace

    def replace_or_fail(*paths):
        if next(outcomes) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    with pytest.raises(TrainvetError, match="No space left"):
        write_events(tmp_path / "new", [{"jets": np.ones((1, 4)), "MET": np.ones((1, 5))}])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("after", ["jets.pkl", "metadata.pkl"])
def test_an_interrupt_leaves_nothing_behind(after, tmp_path, monkeypatch):
    def interrupt(folder):
        if after in os.listdir(folder):
            raise KeyboardInterrupt

    monkeypatch.setattr(atomic, "_sync_folder", interrupt)  # the slow step after a rename
    with pytest.raises(KeyboardInterrupt):
        write_events(tmp_path / "data" / "train", [{"jets": np.ones((1, 4))}])
    assert not os.listdir(tmp_path)


def test_bad_arguments_for_writing(tmp_path):
    events = [{"jets": np.ones((1, 4))}]
    with pytest.raises(TrainvetError, match="Pass the folder first"):
        write_events(events, tmp_path)
    with pytest.raises(TrainvetError, match="Pass a Preset"):
        write_events(tmp_path, events, preset="jets")


def test_the_callers_own_error_passes_through(tmp_path):
    def events():
        yield {"jets": np.ones((1, 4))}
        (tmp_path / "absent.root").read_bytes()

    with pytest.raises(FileNotFoundError, match=r"absent\.root"):
        write_events(tmp_path / "new", events())
    assert not os.listdir(tmp_path)


def test_cuts(tmp_path):
    kept = [
        particles(pt=0.501),
        particles(eta=[2.39, -2.39]),
        particles(pid=[49, 61, -49, -61, 9999, -9999, 0]),
    ]
    dropped = [
        particles(pt=[0.5, np.nan]),
        particles(eta=[2.4, -2.4]),
        particles(pid=[50, 55, 60, -50, -60, 10000, -10000]),
    ]
    kept, dropped = np.concatenate(kept), np.concatenate(dropped)
    cut = ["pfcands", "final_parton_level_particles", "final_gen_particles"]
    uncut = [CENTERS, "special_pfcands", "offline_pfcands"]
    jets = dict.fromkeys(
        ["jets", "fatjets", "genjets"], np.array([[99.9, 3, 0, 0], [100, 3, 0, 0]])
    )
    events = [dict.fromkeys(cut + uncut, rows) | jets for rows in (np.r_[dropped, kept], dropped)]
    mixed, emptied = dataset_of(tmp_path, events)
    for name in cut:
        assert list(as_lists(mixed[name]).values())[:7] == kept.T.tolist()
        assert len(emptied[name]) == 0
    assert {len(emptied[name]) for name in uncut} == {len(dropped)}
    assert [mixed[name].pt.tolist() for name in jets] == [[99.9, 100], [99.9, 100], [100]]
    assert len(EventDataset(tmp_path, preset=None)[1]["pfcands"]) == len(dropped)


def test_a_preset_of_ones_own(tmp_path):
    preset = Preset(
        columns={"hits": ["eta", "phi", "pt"], "showers": ["phi", "eta"]},
        cuts={"hits": lambda hits: hits.pt > 1},
        points="hits",
        centers="showers",
    )
    event = {"hits": [[0, 2, 5], [0, 2, 1], [2, 0, 5]], "showers": {"eta": [0.0], "phi": [2.0]}}
    write_events(tmp_path, [event], preset=preset)
    batch = collate(EventDataset(tmp_path, preset=preset))
    assert pickle.loads(pickle.dumps(batch)).to("cpu").labels().labels.tolist() == [0, -1]
    assert len(EventDataset(tmp_path, preset=preset, augment="soft")[0]["hits"]) == 502

    with pytest.raises(TrainvetError, match=r"showers has the columns eta, phi.*a Preset"):
        write_events(tmp_path / "other", [event])
    with pytest.raises(TrainvetError, match=r"the cut on hits gave torch\.float32"):
        EventDataset(tmp_path, preset=dataclasses.replace(preset, cuts={"hits": lambda h: h.pt}))[0]
    with pytest.raises(TrainvetError, match="no collection to cut called 'pfcand'"):
        dataclasses.replace(DEFAULT_PRESET, cuts={"pfcand": len})
    with pytest.raises(TrainvetError, match="the cut on jets is 'pt > 1'"):
        dataclasses.replace(DEFAULT_PRESET, cuts={"jets": "pt > 1"})
    with pytest.raises(TrainvetError, match="optional is 'status'"):
        dataclasses.replace(DEFAULT_PRESET, optional="status")
    for columns in (["pt", "pt"], "pt", ["event"]):
        with pytest.raises(TrainvetError, match=r"distinct names|cannot be called 'event'"):
            Preset(columns={"hits": columns})


@pytest.mark.parametrize("known", GOLDEN["collinear"], ids=lambda known: known["event_index"])
def test_known_collinear_splits(known, tmp_path):
    rows = particles(pt=known["input_pt"], eta=known["input_eta"], mass=known["input_mass"])
    dataset = dataset_of(tmp_path, [{"pfcands": rows}] * 4, augment="collinear", seed=known["seed"])
    points = dataset[known["event_index"]]["pfcands"]
    for name in ("pt", "eta", "mass", "origin"):
        assert points[name].tolist() == pytest.approx(known[name], rel=1e-10)


@pytest.mark.parametrize("augment", ["soft", "collinear"])
def test_known_soft_addition(augment, tmp_path):
    known, rows = GOLDEN["soft"], particles(pt=[0.1, 5, 7], status=1)
    event = dataset_of(tmp_path, [{"pfcands": rows, CENTERS: rows}], augment=augment)[0]
    points = as_lists(event["pfcands"])
    assert points["eta"][2:5] == pytest.approx(known["first_three_added_eta"], rel=1e-10)
    assert points["phi"][2:5] == pytest.approx(known["first_three_added_phi"], rel=1e-10)
    assert points["pt"] == [5, 7] + [0.01] * known["n_added"]  # cut first, then augmented
    assert points["origin"] == [0, 1] + [-1] * 500 and points["jet_index"][2:] == [-1] * 500
    assert not any(any(points[name][2:]) for name in ("mass", "charge", "pid", "status"))
    assert len(event[CENTERS]) == 3


def test_splits_keep_momentum_and_take_the_hardest(tmp_path):
    random = np.random.default_rng(0)
    draws = [random.uniform([1, -2, -3], [50, 2, 3], (i // 2 % 9, 3)).T for i in range(120)]
    events = [{"pfcands": particles(pt=pt, eta=eta, phi=phi)} for pt, eta, phi in draws]
    plain, split = dataset_of(tmp_path, events), EventDataset(tmp_path, augment="collinear")
    numbers, pieces = set(), set()
    for index in range(1, 120, 2):
        before, after = plain[index]["pfcands"], split[index]["pfcands"]
        summed = torch.zeros(len(before), 3, dtype=torch.float64)
        summed.index_add_(0, after.origin, after.four_momenta[:, 1:])
        torch.testing.assert_close(summed, before.four_momenta[:, 1:])
        assert torch.equal(after.pid, before.pid[after.origin])
        assert after.mass.tolist() == before.mass.tolist() + [0] * (len(after) - len(before))
        sources, copies = after.origin[len(before) :].unique_consecutive(return_counts=True)
        assert torch.equal(sources, before.pt.argsort(descending=True)[: len(sources)])
        numbers.add(len(sources))
        pieces.update((copies + 1).tolist())
    assert (numbers, pieces) == ({0, 1, 2, 3, 4}, {2, 3, 4})


def test_of_equally_hard_points_the_first_are_split(tmp_path):
    dataset = dataset_of(tmp_path, [{"pfcands": particles(pt=[5] * 300)}] * 2, augment="collinear")
    assert dataset[1]["pfcands"].origin[300:].unique_consecutive().tolist() == [0, 1, 2]


def test_augmentation_depends_on_index_plus_seed_alone():
    def added(index, seed):
        return EventDataset(STORED, augment="soft", seed=seed)[index]["pfcands"].eta[-500:].tolist()

    state = pickle.dumps(np.random.get_state())
    assert added(2, 0) == added(0, 2) == added(-1, 0) != added(2, 1)
    assert pickle.dumps(np.random.get_state()) == state


def test_a_batch_gives_its_events_back():
    events = [EventDataset(STORED)[0], *EventDataset(STORED, augment="collinear")]
    batch = collate(events)
    for given_back, event in zip(batch, events, strict=True):
        assert {k: as_lists(v) for k, v in given_back.items()} == {
            k: as_lists(v) for k, v in event.items()
        }
    assert batch[-1]["pfcands"].offsets.tolist() == [0, 502]
    assert batch[0]["jets"].event.tolist() == [0, 0]


def test_an_empty_collection_need_not_know_its_width():
    batch = collate([{"pfcands": []}, {"pfcands": particles(status=[23])}])
    assert batch["pfcands"].status.tolist() == [23] and batch["pfcands"].event.tolist() == [1]


def test_batches_and_labels_move_whole(monkeypatch):
    batch = collate(EventDataset(STORED))
    assert batch.to_dict()["pfcands/offsets"].dtype == torch.int64
    assert len(batch.to_dict()) == (8 + 8 + 4 + 5) + 4 * 2
    # Pinning needs an accelerator, so here it only leaves a mark.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda values, *_: values.to("meta"))
    for record in (batch, batch.labels(), batch["jets"]):
        for moved in (record.to("meta"), torch.utils.data._utils.pin_memory.pin_memory(record)):
            assert type(moved) is type(record) and moved.to_dict().keys() == record.to_dict().keys()
            assert all(values.is_meta for values in moved.to_dict().values())
        assert not any(values.is_meta for values in record.to_dict().values())
        dtypes = {values.dtype for values in record.to(torch.float16).to_dict().values()}
        assert dtypes == {torch.float16, torch.int64}
    assert len(batch.to("meta")) == 3


def test_what_is_missing_is_named_beside_what_is_there():
    event = EventDataset(STORED)[0]
    batch = collate([event])
    for lookup in (event.__getitem__, batch.__getitem__, batch.labels):
        with pytest.raises(TrainvetError, match=r"no collection 'genjets'\. There are: pfcands, "):
            lookup("genjets")
    assert "genjets" not in event and "genjets" not in batch and "jets" in batch
    with pytest.raises(AttributeError, match=r"no column 'pid'\. There are: pt, eta, phi, mass"):
        _ = batch["jets"].pid
    with pytest.raises(TrainvetError, match="no column 'eta'"):
        batch.labels("MET")
