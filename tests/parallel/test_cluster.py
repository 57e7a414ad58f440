"""A real scheduler with two worker processes, on loopback."""

import gzip
import os
import signal
import socket
import sys
from types import SimpleNamespace

import distributed
import numpy as np
import pytest
import torch
from helpers import document_of, linux_only, run, run_json

import trainvet
from trainvet import TrainvetError
from trainvet.parallel import cluster as connecting


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1}
    options |= {"dashboard_address": None, "host": "127.0.0.1"}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(**options) as started,
        distributed.Client(started, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    for epoch in range(3):
        weight = torch.randn(3000, 4000)
        weight[2999, 7] = torch.nan if epoch == 2 else 0
        state = {
            "a.weight": weight,
            "b.weight": weight[:99, ::2].T,
            "c.weight": torch.eye(9).to_sparse(),
        }
        torch.save({"epoch": epoch, "model": state}, root / f"{epoch}.pt")
    return root


def bytes_read(pid):
    with open(f"/proc/{pid}/io") as counters:
        return int(counters.readline().split()[1])


CALLS = {
    "show": lambda root, **options: trainvet.show(root / "2.pt", **options),
    "scan": trainvet.scan,
    "compare": lambda root, **options: trainvet.compare(root, deep=True, **options),
}


@linux_only
@pytest.mark.parametrize("command", CALLS)
def test_workers_read_and_the_result_is_the_local_one(client, files, command):
    local = document_of(CALLS[command](files))
    pids = [os.getpid(), *client.run(os.getpid).values()]
    before = list(map(bytes_read, pids))
    assert document_of(CALLS[command](files, cluster=client)) == local
    here, *there = (bytes_read(pid) - start for pid, start in zip(pids, before, strict=True))
    assert sum(there) > 48e6 and here < 0.4 * sum(there)


@linux_only
@pytest.mark.parametrize("command", ["scan", "compare"])
def test_a_worker_that_is_killed_midway(client, files, tmp_path, command):
    for number in range(12):
        os.link(files / f"{number % 3}.pt", tmp_path / f"{number}.pt")
    client.wait_for_workers(2, timeout=120)
    victims = list(client.run(os.getpid).values())[:1]

    def kill(done, total):
        assert not victims or done < total
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)

    survived = CALLS[command](tmp_path, cluster=client, progress=kill)
    assert not victims and document_of(survived) == document_of(CALLS[command](tmp_path))


def test_by_address_and_with_what_cannot_be_pickled(client, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9.0))
    (tmp_path / "b.npy.gz").write_bytes(gzip.compress((tmp_path / "a.npy").read_bytes()))
    address = client.scheduler.address
    assert run_json("scan", ".", "--cluster", address, cwd=tmp_path) == run_json(
        "scan", ".", cwd=tmp_path
    )
    assert trainvet.show(tmp_path / "b.npy.gz", cluster=address).tensors[0].stats.mean == 4


def test_limits_reach_the_workers_for_one_call(client, tmp_path, monkeypatch):
    torch.save({"a": {"b": {"c": {"d": torch.ones(2)}}}}, tmp_path / "deep.pt")
    with monkeypatch.context() as patch:
        patch.setenv("TRAINVET_MAX_DEPTH", "2")
        limited = trainvet.scan(tmp_path, cluster=client)
        assert "more than 2 levels" in limited.to_text()
        assert document_of(limited) == document_of(trainvet.scan(tmp_path))
    assert trainvet.scan(tmp_path, cluster=client).tensors[0].count == 1


def test_a_cluster_without_workers_says_so(tmp_path, monkeypatch, caplog):
    np.save(tmp_path / "a.npy", np.arange(9.0))
    monkeypatch.setattr(connecting, "_SECONDS_FOR_A_WORKER", 0.1)
    monkeypatch.setattr(connecting, "_SECONDS_BETWEEN_COUNTS", 0.01)
    options = {"n_workers": 0, "processes": False, "host": "127.0.0.1", "protocol": "tcp://"}
    options["dashboard_address"] = None
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(**options) as empty,
        distributed.Client(empty, set_as_default=False) as own,
    ):
        with pytest.raises(TrainvetError, match="no worker joined"):
            trainvet.scan(tmp_path, cluster=own)
        assert "has no workers; waiting" in caplog.text
        # As when the last worker dies midway: the job waits, and the next worker runs it.
        notices = []
        monkeypatch.setattr(connecting, "notify", lambda n: (notices.append(n), empty.scale(1)))
        cluster = connecting.Cluster(own, distributed.KilledWorker)
        assert cluster.result(cluster.submit(abs, -3)) == 3
        assert len(notices) == 1 and "no workers left" in notices[0]


def test_files_that_workers_do_not_see_or_survive(client, tmp_path):
    def set_trap():
        from trainvet.commands.scan import reading

        def read_file(file, real=reading.read_file, **options):
            if file.path.endswith("fatal.npy"):  # as the scheduler reports it after several deaths
                raise distributed.KilledWorker("job", SimpleNamespace(address="here"), 3)
            return real(file._replace(path=file.path.replace("unseen", "elsewhere")), **options)

        reading.read_file = read_file

    for name in [*range(40), "fatal", "unseen"]:
        np.save(tmp_path / f"{name}.npy", np.arange(9.0))
    client.wait_for_workers(2, timeout=120)
    client.run(set_trap)
    result = trainvet.scan(tmp_path, cluster=client)
    assert [finding.message for finding in result.findings] == [
        "reading it killed the process",
        "on a worker, there is no such file",
    ]
    assert result.tensors[0].count == 40


def test_a_scheduler_that_is_lost_midway(client, tmp_path):
    for number in range(40):
        np.save(tmp_path / f"{number}.npy", np.arange(9.0))
    with (
        distributed.Client(client.scheduler.address, set_as_default=False) as own,
        pytest.raises(TrainvetError, match="scheduler was lost"),
    ):
        trainvet.scan(tmp_path, cluster=own, progress=lambda *_: own.close())


def test_clusters_that_cannot_be_used(client, files, monkeypatch, tmp_path):
    monkeypatch.setattr(connecting, "_SECONDS_TO_CONNECT", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(TrainvetError, match="no scheduler answers"),
    ):
        trainvet.scan(files, cluster=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    with monkeypatch.context() as patch, pytest.raises(TrainvetError, match="same version"):
        patch.setattr(trainvet, "__version__", "0.0")
        trainvet.scan(files, cluster=client)
    assert "--deep" in run("compare", files, "--cluster", client.scheduler.address).stderr
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(TrainvetError, match="pip install distributed"):
        trainvet.scan(files, cluster="tcp://127.0.0.1:1")
