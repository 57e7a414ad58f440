"""Workers start as the loader's would, and a loader is never blamed for a fork of trainvet's."""

import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import torch
from helpers import linux_only
from loading import (
    Made,
    Stream,
    audit,
    forked_workers,  # noqa: F401
    noise,
    problems,
    reasons,
)
from torch.utils import data
from torch.utils.data import DataLoader

from trainvet import TrainvetError
from trainvet.loaders.running_script import read_briefly

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def unforkable(function):
    """Fail in a forked process, as CUDA does once `torch.cuda.is_available()` has been called."""
    owner = os.getpid()

    def guarded(argument):
        if os.getpid() != owner:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return function(argument)

    return guarded


def row(index):
    return noise(index, 3) / (index != 5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Made(8, unforkable(row)), 4),
        lambda: DataLoader(Made(7, row) + Made(1, unforkable(lambda _: row(7))), 4),
        lambda: DataLoader(Made(8, row), 4, collate_fn=unforkable(torch.stack)),
        lambda: DataLoader(Stream(8, unforkable(row), False), 4),
        lambda: Stream(7, row, False) + Stream(1, unforkable(lambda _: row(7)), False),
        lambda: map(unforkable(lambda index: row(index)[None]), range(8)),
    ],
    ids=["dataset", "one part", "collate_fn", "stream", "later in a stream", "iterator"],
)
def test_what_only_fails_in_a_fork_is_read_here(make):
    result = audit(make())
    assert (problems(result), result.checked) == ([("inf", (), (5,))], 8)
    assert "fork" in reasons(result, "worker-crash")


def test_a_file_is_not_blamed_for_the_fork(tmp_path):
    np.save(tmp_path / "row.npy", row(3))
    decode = unforkable(torch.from_numpy)
    assert not audit(
        Made(3, row) + Made(1, lambda _: decode(np.load(tmp_path / "row.npy")))
    ).findings


def test_a_loader_with_forked_workers_is_blamed_for_the_fork():
    loader = DataLoader(Made(2, unforkable(row)), num_workers=1, multiprocessing_context="fork")
    assert {code for code, _, _ in problems(audit(loader))} == {"sample-error"}


def test_an_asynchronous_file_system():
    """Its `loop` refuses any process but the one that made it."""
    remote = fsspec.filesystem("http", skip_instance_cache=True)
    result = audit(Made(4, lambda index: remote.loop and noise(index, 3)))
    assert not result.findings and "fork" in reasons(result, "worker-crash")


def test_samples_that_wait_for_a_thread_which_the_fork_lost():
    with ThreadPoolExecutor(1) as pool:
        dataset = Made(8, lambda index: pool.submit(row, index).result())
        dataset[0]
        assert problems(audit(dataset, timeout=1)) == [("inf", (), (5,))]


def test_a_stream_that_hangs_everywhere_is_reported():
    release = threading.Event()
    try:
        result = audit(Stream(4, lambda _: release.wait(), False), timeout=0.2)
    finally:
        release.set()
    assert problems(result) == [("timeout", None, (0,))]


def test_an_open_file_keeps_its_position(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(32)))
    with open(tmp_path / "rows", "rb", buffering=0) as file:
        result = audit(Made(8, lambda i: file.seek(4 * i) * 0 + torch.tensor([*file.read(4)])))
        assert (result.findings, file.tell()) == ((), 0)


def test_the_default_start_method_is_followed():
    loader = DataLoader(Made(4, lambda index: row(index)), num_workers=1)
    multiprocessing.set_start_method("spawn", force=True)  # until `forked_workers` restores it
    with pytest.raises(TrainvetError, match=r"pickle|local object"):
        audit(loader)
    assert not audit(loader.dataset).findings  # which has no workers


def test_workers_agree_on_the_base_seed():
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            order = random.Random(info.seed - info.id).sample(range(32), 32)
            return (noise(index, 3) for index in order[info.id :: info.num_workers])

    assert not problems(audit(DataLoader(Shuffled(), 4, num_workers=2)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_seed_reproduces_every_generator(workers):
    dataset = Made(32, lambda _: (random.random(), np.random.rand(), torch.rand(())))
    loader = DataLoader(dataset, 2, num_workers=workers)
    first, again, other = ([f.stats.max for f in audit(loader, seed=s).fields] for s in (1, 1, 2))
    assert first == again and not {*first} & {*other}


def test_splits_that_are_drawn_at_random_are_no_leak():
    drawn = Made(8, lambda _: torch.rand(3))
    assert not audit({"train": drawn, "val": drawn}, workers=0, ignore="random-eval").findings


def test_the_loaders_own_timeout_is_kept():
    def collate(samples):
        time.sleep(0.1)
        return torch.stack(samples)

    loader = DataLoader(Made(2, row), 2, num_workers=1, collate_fn=collate, timeout=0.01)
    (finding,) = audit(loader).findings
    assert finding.code == "sample-error" and "timed out" in finding.message


def test_a_script_is_safe_from_a_crash_in_a_dataset_that_is_joined_to_tensors():
    tensors = torch.utils.data.TensorDataset(torch.eye(2))
    joined = tensors + Made(2, lambda index: (torch.ones(2),))
    passes = (read_briefly(DataLoader(d), "loader", "train", (), (), 1) for d in (tensors, joined))
    assert [read.settings.adds_fork for read in passes] == [False, True]
