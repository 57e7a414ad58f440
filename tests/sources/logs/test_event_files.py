"""TensorBoard's event files, against its own writer and reader."""

import math
import sys

import numpy as np
import pytest
import torch
from event_files import scalar, write_events
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from trainvet.core.errors import LimitError, MissingPackageError
from trainvet.sources import find_logs, read_log
from trainvet.sources.logs import event_records


def curves(path):
    (log,) = read_log(str(path))
    return {name: list(zip(s.steps, s.values, strict=True)) for name, s in log.series.items()}


def losses(steps, value=1.0, start=1e9):
    return [scalar("loss", value, step, start + n) for n, step in enumerate(steps)]


def test_batches_of_events_give_what_single_ones_do(tmp_path):
    """An event with two values beside one with none must not shift the columns."""
    events = [scalar("ab"[n % 2], n % 7, n // 2, 1e9 + n) for n in range(1500)]
    events[600].summary.value.extend(events[601].summary.value)
    del events[601].summary.value[:]
    write_events(tmp_path, events)
    expected = [[(n // 2, n % 7) for n in range(first, 1500, 2)] for first in (0, 1)]
    assert list(curves(tmp_path).values()) == expected


@pytest.mark.parametrize("largest", [2**24, 2000])
def test_scalars_are_tensorboards_own(tmp_path, monkeypatch, largest):
    monkeypatch.setattr(event_records, "_MAX_RECORD", largest)
    with SummaryWriter(tmp_path) as writer:
        writer.add_text("notes", "text")
        for step, value in enumerate([0.0, 0.1, -3e30, math.inf, 2.0]):
            writer.add_scalar("a/loss", value, step * 10)
            writer.add_image("image", torch.rand(3, 40, 40), step)
            writer.add_histogram("weights", torch.arange(9.0), step, bins=3)
            writer.add_scalar("double", value / 3, step, new_style=True, double_precision=True)
        writer.add_hparams({"lr": 0.1}, {"final": 1.0})
    theirs = EventAccumulator(str(tmp_path)).Reload().Scalars("a/loss")
    found = curves(tmp_path)
    assert found.pop("a/loss") == [(event.step, event.value) for event in theirs]
    assert (list(found), found["double"][1]) == (["double"], (1, 0.1 / 3))
    assert find_logs(str(tmp_path)) == [str(tmp_path)]
    file = event_records.records_of  # blocks that are smaller than a record change nothing
    monkeypatch.setattr(file, "__defaults__", (50,))
    assert curves(tmp_path)["double"] == found["double"]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64"])
def test_tensors_of_one_number_are_scalars(tmp_path, dtype):
    listed, packed = (make_tensor_proto(np.array(3, dtype)) for _ in range(2))
    packed = type(packed)(dtype=packed.dtype, tensor_content=np.array(3, dtype).tobytes())
    tensors = {"listed": listed, "packed": packed, "many": make_tensor_proto(np.ones(2, dtype))}
    summary = Summary(value=[Summary.Value(tag=k, tensor=v) for k, v in tensors.items()])
    write_events(tmp_path, [Event(wall_time=1e9, step=4, summary=summary)])
    assert curves(tmp_path) == {"listed": [(4, 3)], "packed": [(4, 3)]}


def test_subfolders_are_parts_of_a_run_or_other_runs(tmp_path):
    for steps in (range(3), range(2, 4)):
        with SummaryWriter(tmp_path / "a") as writer:
            for step in steps:
                writer.add_scalars("x/loss", {"train": step, "val": -step}, step)
    assert curves(tmp_path / "a")["x/loss/val"] == [(0, 0), (1, -1), (2, -2), (3, -3)]
    for split in ("train", "validation"):
        write_events(tmp_path / "keras" / split, losses(range(2)))
    assert list(curves(tmp_path / "keras")) == ["train/loss", "validation/loss"]
    write_events(tmp_path / "a/other_run", losses(range(2)))
    assert list(curves(tmp_path / "a")) == ["x/loss/train", "x/loss/val"]
    assert find_logs(str(tmp_path)) == [str(tmp_path / n) for n in ("a", "a/other_run", "keras")]


@pytest.mark.parametrize("files", [1, 2])
def test_a_restart_replaces_what_it_does_again(tmp_path, files):
    # The evaluations count epochs, and the second is of weights that were given up.
    first = [*losses(range(5)), scalar("val", 7, 1, 1e9 + 4.5)]
    first += [*losses(range(5, 10), start=1e9 + 5), scalar("val", 8, 2, 1e9 + 9.5)]
    second = losses(range(5, 8), 2.0, 1e9 + 100)
    for events in [first, second] if files == 2 else [first + second]:
        write_events(tmp_path, events)
    assert curves(tmp_path) == {"loss": [(n, 1 + (n > 4)) for n in range(8)], "val": [(1, 7)]}
    assert read_log(str(tmp_path))[0].restarts == [(5, 5)]


def test_purge_step_drops_what_follows_it(tmp_path):
    write_events(tmp_path, losses(range(10)))
    SummaryWriter(tmp_path, purge_step=6).close()
    assert curves(tmp_path)["loss"][-1] == (5, 1)


def test_a_start_from_nothing_is_another_run(tmp_path):
    write_events(tmp_path, losses(range(9)))
    write_events(tmp_path, losses(range(4), start=2e9))
    assert list(map(len, read_log(str(tmp_path)))) == [9, 4]


def test_ranks_that_log_at_once_are_one_run(tmp_path):
    for rank in range(3):
        write_events(tmp_path, losses(range(9), rank, 1e9 + rank / 10))
    (log,) = read_log(str(tmp_path))
    assert set(log.series["loss"].values) == {0}
    assert log.unread == ["the values of 2 other writers at the same time"]


def test_a_later_evaluation_at_step_0_drops_no_curve(tmp_path):
    write_events(tmp_path, losses(range(9)))
    write_events(tmp_path, losses([0], 5.0, 2e9))
    assert curves(tmp_path)["loss"] == [(n, 1) for n in range(9)]


@pytest.mark.parametrize("steps", [[0] * 9, [0, 1, 2] * 3])
def test_steps_that_count_nothing_become_rows(tmp_path, steps):
    (log,) = read_log(str(write_events(tmp_path, losses(steps))))
    assert (log.series["loss"].axis, list(log.series["loss"].steps)) == ("row", [*range(1, 10)])


def test_a_cut_loses_one_record_and_so_does_damage(tmp_path):
    path = write_events(tmp_path, losses(range(1, 5)))
    data, size = path.read_bytes(), 16 + losses([1])[0].ByteSize()
    for cut in range(1, size + 1):
        path.write_bytes(data[:-cut])
        (log,) = read_log(str(path))
        assert (len(log), log.unread) == (3, [])
    for place in range(len(data) - 3 * size, len(data) - 2 * size):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :])
        (log,) = read_log(str(path))
        if list(log.series["loss"].steps) != [1, 2, 3, 4]:  # only the length's checksum is hit
            assert list(log.series["loss"].steps) == [1, 3, 4]
            assert log.unread == [f"{size} damaged bytes, from byte {len(data) - 3 * size}"]


def test_a_hole_of_zeros_is_crossed(tmp_path):
    path = write_events(tmp_path, losses(range(1, 5)))
    data, size = path.read_bytes(), 16 + losses([1])[0].ByteSize()
    path.write_bytes(data[: -2 * size] + bytes(2**21 + 5) + data[-size:])
    assert [step for step, _ in curves(path)["loss"]] == [1, 2, 4]


def test_limits_and_a_missing_package(tmp_path, monkeypatch):
    path = str(write_events(tmp_path, [scalar(f"tag{n}", 1, 0) for n in range(9)]))
    monkeypatch.setenv("TRAINVET_MAX_HELD", "100000")
    with pytest.raises(LimitError):
        read_log(path)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(MissingPackageError, match="pip install tensorboard"):
        read_log(path)
