"""Resuming torchdata's loader, state on other devices, and an equal schedule of another kind."""

import contextlib
import functools
import gc
import io
import itertools
import signal
import sys

import pytest
import torch
from torch import nn
from torch._lazy import ts_backend
from torch.optim import lr_scheduler
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from trainvet import TrainvetError, training
from trainvet.core import atomic

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:'set_vital'", "ignore:The epoch parameter", "ignore:This DataLoad"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(6))


LOADERS = {
    "stream": lambda: StatefulDataLoader(Stream(), 2),
    "sampler's generator": lambda: StatefulDataLoader(
        range(6), 2, sampler=data.RandomSampler(range(6), generator=torch.Generator())
    ),
    "shuffled": lambda: StatefulDataLoader(range(6), 2, shuffle=True),
    "own generator": lambda: StatefulDataLoader(
        range(6), 2, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "set_epoch": lambda: StatefulDataLoader(
        range(6), 2, sampler=data.DistributedSampler(range(6), 1, 0)
    ),
    "workers": lambda: StatefulDataLoader(range(6), 2, shuffle=True, num_workers=1),
    "persistent": lambda: StatefulDataLoader(
        range(6), 2, shuffle=True, num_workers=1, persistent_workers=True
    ),
}


def events(loader, first_epoch):
    """Yield the epoch to resume with, and what was drawn, at each place where a loop may save."""
    for epoch in range(first_epoch, 3):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield epoch, batch.tolist(), torch.rand(()).item()
        yield epoch + 1, None, None


@pytest.mark.parametrize(
    ("name", "done"),  # 0 is before all, 5 inside an epoch, 7 at its last batch and 8 after it
    [
        *itertools.product(["shuffled", "own generator", "set_epoch"], [0, 5, 7, 8]),
        ("stream", 5),
        ("sampler's generator", 8),
        ("workers", 5),
        ("persistent", 8),
    ],
)
def test_a_stateful_dataloader_resumes_exactly(name, done, path):
    pytest.importorskip("torchdata", minversion="0.11")
    torch.manual_seed(0)
    run = {"model": nn.Linear(1, 1), "loader": LOADERS[name]()}
    unbroken = events(run["loader"], 0)
    before = [(0,), *itertools.islice(unbroken, done)]
    training.save(path, **run, epoch=before[-1][0])
    expected = list(unbroken)
    run["loader"] = LOADERS[name]()
    training.save(path, **run, epoch=training.resume(path, **run).epoch)  # stopped again at once
    run["loader"] = LOADERS[name]()
    assert list(events(run["loader"], training.resume(path, **run).epoch)) == expected


def test_a_sampler_without_state_cannot_resume_inside_an_epoch(path):
    sampler = data.WeightedRandomSampler([1] * 6, 6)
    run = {"model": nn.Linear(1, 1), "loader": StatefulDataLoader(range(6), 2, sampler=sampler)}
    batches = iter(run["loader"])
    next(batches)
    with pytest.warns(UserWarning, match="WeightedRandomSampler has no state.*between epochs"):
        training.save(path, **run)
    list(batches)
    training.save(path, **run)


def test_a_stateful_dataloader_around_our_sampler_cannot_resume(path):
    sampler = training.make_loaders(range(6), batch_size=2).train.sampler
    loader = StatefulDataLoader(range(6), 2, sampler=sampler)
    with pytest.warns(UserWarning, match="does not save the epoch"):
        training.save(path, model=nn.Linear(1, 1), loader=loader)


def test_a_refused_file_leaves_a_stateful_dataloader_alone(path):
    model = nn.Linear(1, 1)
    training.save(path, model=model, loader=training.make_loaders(range(6), batch_size=2).train)
    loader, twin = LOADERS["own generator"](), LOADERS["own generator"]()
    with pytest.raises(TrainvetError, match="another kind of loader's"):
        training.resume(path, model=model, loader=loader)
    training.save(path, model=model, loader=LOADERS["shuffled"]())
    with pytest.raises(UserWarning, match="no state for other"):
        training.resume(path, model=model, loader=loader, extra={"other": model})
    assert torch.cat(list(loader)).equal(torch.cat(list(twin)))


LAZY = torch.device("lazy:0")  # the one other device that holds values in every build of torch


def with_lazy_device(test):
    """Run a test in a fork, since the device stays, and gives autograd threads that break forks."""

    def child(_, arguments):
        ts_backend.init()
        test(**arguments)

    @functools.wraps(test)
    def forking(**arguments):
        torch.multiprocessing.start_processes(child, (arguments,), start_method="fork")

    return forking


class Average:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Counting(nn.Linear):
    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


@with_lazy_device
def test_state_comes_back_on_the_live_device(path):
    def build(value, where):
        model = Counting(1, 1)
        model.count = torch.tensor(value).to(where)
        average = Average(shadow=[{"w": torch.tensor(value).to(where)}], step=torch.tensor(value))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] = torch.tensor(value).to(where)
        return {"model": model, "optimizer": optimizer, "extra": {"average": average}}

    training.save(path, **build(2.0, "cpu"))
    run = build(5.0, LAZY)
    with pytest.warns(UserWarning, match="saved learning rate is 2"):
        training.resume(path, **run)
    state, group = run["extra"]["average"].state, run["optimizer"].param_groups[0]
    tensors = state["shadow"][0]["w"], run["model"].count, group["lr"], state["step"]
    assert [tensor.device.type for tensor in tensors] == ["lazy", "lazy", "lazy", "cpu"]
    assert [tensor.item() for tensor in tensors] == [2, 2, 2, 2]


@pytest.mark.parametrize("is_on_device", [False, True])
@with_lazy_device
def test_state_that_the_object_lacks_goes_from_a_gpu_to_the_models_device(
    path, is_on_device, monkeypatch
):
    shadow = torch.ones(3)
    saved = Average(shadow={"w": shadow}, step=torch.tensor(1))
    with monkeypatch.context() as patch:  # as a file that was saved from the second GPU says
        tags = {shadow.data_ptr(): "cuda:1"}
        patch.setattr(torch.serialization, "location_tag", lambda s: tags.get(s.data_ptr(), "cpu"))
        training.save(path, model=nn.Linear(1, 1), extra={"average": saved})
    where, live = LAZY if is_on_device else torch.device("cpu"), Average(shadow={})
    training.resume(path, model=nn.Linear(1, 1).to(where), extra={"average": live})
    assert (live.state["shadow"]["w"].device, live.state["step"].is_cpu) == (where, True)
    assert live.state["shadow"]["w"].tolist() == [1, 1, 1]


def ours(name, **options):
    return lambda o: training.make_schedule(o, name, epochs=20, steps_per_epoch=1, **options)


def multistep(milestones, gamma=0.01 ** (1 / 6)):
    return lambda optimizer: lr_scheduler.MultiStepLR(optimizer, milestones, gamma)


def flat_then(second, start):
    return lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.ConstantLR(o, 1.0), second(o)], [start]
    )


def flat_linear(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (20 - step) / 7))


def scheduled(schedule, lr=0.1):
    model = nn.Linear(1, 1)
    optimizer = training.make_optimizer(model, "adam", lr, lr_mult=("bias", 2))
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def rates(run, steps):
    found = []
    for _ in range(steps):
        found += [group["lr"] for group in run["optimizer"].param_groups]
        run["optimizer"].step()
        run["scheduler"].step()
    return found


def saved_run(schedule, done, path):
    run = scheduled(schedule)
    rates(run, done)
    torch.save({name: part.state_dict() for name, part in run.items()}, path)
    return run


@pytest.mark.parametrize(("is_reversed", "done"), [(False, 3), (False, 16), (True, 16)])
@pytest.mark.parametrize(
    "pair",
    [
        (multistep(range(14, 20)), ours("flat+decay")),
        (
            flat_then(lambda o: lr_scheduler.ExponentialLR(o, 0.01 ** (1 / 6)), 13),
            ours("flat+decay"),
        ),
        (ours("steps", milestones=range(14, 20), gamma=0.01 ** (1 / 6)), ours("flat+decay")),
        (lambda o: lr_scheduler.StepLR(o, 6, 0.2), ours("steps", milestones=[6, 12, 18])),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.2), ours("steps", milestones=range(1, 20))),
        (flat_then(lambda o: lr_scheduler.CosineAnnealingLR(o, 7), 13), ours("flat+cos")),
        (flat_then(lambda o: lr_scheduler.LinearLR(o, 1.0, 0.0, 7), 13), ours("flat+linear")),
    ],
)
def test_an_equal_schedule_of_another_kind_resumes(pair, is_reversed, done, path):
    was, now = reversed(pair) if is_reversed else pair
    old, new = saved_run(was, done, path), scheduled(now)
    training.resume(path, **new)
    assert new["scheduler"].state_dict().keys() >= scheduled(now)["scheduler"].state_dict().keys()
    assert rates(new, 20 - done) == pytest.approx(rates(old, 20 - done), rel=1e-9)


@pytest.mark.parametrize(
    ("was", "now"),
    [
        (multistep([5, 10], 0.5), ours("flat+decay")),
        (multistep(range(14, 19)), ours("flat+decay")),  # which differs only in the last epoch
        (multistep(range(14, 20)), ours("flat+decay", decay="multiplied")),
        (lambda o: lr_scheduler.StepLR(o, 6, 0.2), ours("steps", milestones=[6, 12])),
        (ours("flat+decay"), multistep(range(14, 20), 0.5)),
        (flat_linear, ours("flat+cos")),
    ],
)
def test_an_unequal_schedule_is_refused(was, now, path):
    saved_run(was, 16, path)
    new = scheduled(now)
    with pytest.raises(TrainvetError, match="the saved schedule is"):
        training.resume(path, **new)
    assert rates(new, 20) == rates(scheduled(now), 20)


@pytest.mark.parametrize(
    ("was", "now", "lr", "said"),
    [
        (flat_linear, ours("flat+linear"), 0.1, "LambdaLR, whose function is not saved"),
        (multistep(range(14, 20)), ours("flat+decay"), 0.3, "saved base learning rate is 0.1"),
    ],
)
def test_an_equal_schedule_with_a_warning(was, now, lr, said, path):
    old, new = saved_run(was, 16, path), scheduled(now, lr)
    with pytest.warns(UserWarning, match=said):
        training.resume(path, **new)
    assert rates(new, 4) == pytest.approx(rates(old, 4))


def test_torchs_one_cycle_can_be_saved(path):
    def one_cycle(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.1, 20, anneal_strategy="linear")

    old = scheduled(one_cycle)
    rates(old, 3)
    training.save(path, **old)
    new = scheduled(one_cycle)
    training.resume(path, **new)
    assert rates(new, 9) == rates(old, 9)


@pytest.mark.parametrize(
    ("handler", "raised"),
    [(signal.default_int_handler, KeyboardInterrupt), (lambda *_: sys.exit(1), SystemExit)],
)
def test_a_signal_in_any_write_comes_out_as_it_is(path, handler, raised, monkeypatch):
    class Interrupted(io.FileIO):
        def write(self, chunk):
            if next(writes) == fatal:
                signal.raise_signal(signal.SIGINT)
            return super().write(chunk)

    model, writes, fatal = nn.Linear(1, 1), itertools.count(), None
    monkeypatch.setattr(atomic, "open", Interrupted, raising=False)
    training.save(path, model=model, step=1)
    before, previous = path.read_bytes(), signal.signal(signal.SIGINT, handler)
    try:
        for fatal in range(next(writes)):  # noqa: B007
            writes = itertools.count()
            with pytest.raises(raised):
                training.save(path, model=model, step=2)
            assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert fatal > 10


def test_ctrl_c_before_torch_ends_its_archive_does_not_abort_the_process(path, monkeypatch):
    def interrupted(writer, *_):
        raise KeyboardInterrupt

    def child(_):
        monkeypatch.setattr(
            torch.serialization._open_zipfile_writer_buffer, "__exit__", interrupted
        )
        with contextlib.suppress(KeyboardInterrupt):
            training.save(path, model=nn.Linear(1, 1))
        gc.collect()

    torch.multiprocessing.start_processes(child, start_method="fork")
    assert list(path.parent.iterdir()) == []
