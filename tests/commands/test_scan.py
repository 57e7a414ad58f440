"""`scan`: each kind of odd file among valid ones, and sets that are valid although they vary."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_stats,
    document_of,
    linux_only,
    peak_megabytes,
    run,
    run_json,
    wait_until,
)
from safetensors.torch import save_file

import trainvet
from trainvet import TrainvetError


def climate(number):
    """Seasons, a field that is nearly all NaN, an empty group, and keys in varying order."""
    rng = np.random.default_rng(number)
    seen = np.where(rng.random((2, 40, 50, 4)) < 0.005, rng.poisson(3, (2, 40, 50, 4)), np.nan)
    batch = {
        "surface": {
            "t2m": torch.tensor(280 + 10 * np.sin(number) + 8 * rng.normal(size=(2, 9, 11))).float()
        },
        "species": {"seen": torch.tensor(seen), "land": {}},
        "rain": torch.tensor(rng.lognormal(0, 1.5, (2, 9, 11))).half(),
        "metadata": {"time": [f"2020-{number}"], "levels": None if number % 2 else [50, 500]},
    }
    return dict(sorted(batch.items(), reverse=number % 3 == 0))


@pytest.fixture
def folder(tmp_path):
    def write(make=climate, count=30, changes=()):
        (root := tmp_path / "data").mkdir(exist_ok=True)
        for number in range(count):
            batch = make(number)
            if number in changes:
                changes[number](batch)
            torch.save(batch, root / f"{number:02d}.pt")
        return root

    return write


def scan(*paths, **options):
    result = trainvet.scan(*paths, **options)
    document_of(result)
    assert result.to_text(width=60) and result.to_html()
    return result


def odd(result):
    return [(f.code, Path(f.file).name, f.path) for f in result.findings if f.severity != "note"]


def test_statistics_are_those_of_all_the_values(folder):
    result = scan(folder())
    assert not odd(result) and not result.flagged and result.files == 30
    assert [(f.code, f.path) for f in result.findings] == [("nan", ("species", "seen"))]
    assert f"{max(t.stats.nan for t in result.tensors):,} (99.5%)" in result.to_text(width=120)
    for tensor in result.tensors:
        values = [climate(n) for n in range(30)]
        for key in tensor.path:
            values = [value[key] for value in values]
        assert_stats(tensor.stats, torch.cat(values).numpy())
        assert tensor.count == 30


def replace(*path, by):
    def change(batch):
        holder = batch[path[0]] if len(path) > 1 else batch
        holder[path[-1]] = by(holder.get(path[-1]))

    return change


T2M, SEEN = ("surface", "t2m"), ("species", "seen")


@pytest.mark.parametrize(
    ("change", "code", "path", "phrase"),
    [
        (lambda batch: batch.pop("rain"), "schema-differs", ("rain",), "is missing, and 29 of 30"),
        (
            lambda batch: batch["metadata"].pop("time"),
            "schema-differs",
            ("metadata", "time"),
            "is missing",
        ),
        (replace("extra", by=lambda _: 1), "schema-differs", ("extra",), "is in only 1 of 30"),
        (
            replace(*T2M, by=torch.Tensor.double),
            "schema-differs",
            T2M,
            "is float64, usually float32",
        ),
        (
            replace(*T2M, by=lambda t: t.mT.clone()),
            "schema-differs",
            T2M,
            "is 2×11×9, usually 2×9×11",
        ),
        (replace(*T2M, by=lambda t: t[None]), "schema-differs", T2M, "is 1×2×9×11"),
        (replace(*T2M, by=lambda t: t - 273.15), "outlier", T2M, "mean "),
        (
            replace(*T2M, by=lambda t: t.put(torch.tensor(5), torch.tensor(-999.0))),
            "outlier",
            T2M,
            "min -999",
        ),
        (replace(*T2M, by=lambda t: torch.full_like(t, 280)), "outlier", T2M, "std 0,"),
        (replace(*SEEN, by=lambda t: t * torch.nan), "outlier", SEEN, "100% NaN, usually 99.5%"),
        (replace(*SEEN, by=lambda t: t.nan_to_num(3)), "outlier", SEEN, "0% NaN, usually 99.5%"),
        (
            replace(*T2M, by=lambda t: t.put(torch.tensor(5), torch.tensor(torch.nan))),
            "nan",
            T2M,
            "[0, 0, 5]",
        ),
    ],
)
def test_one_odd_file(folder, change, code, path, phrase):
    root = folder(changes={17: change})
    result = scan(root)
    assert odd(result) == [(code, "17.pt", path)] and phrase in result.findings[0].message
    assert result.flagged == (str(root / "17.pt"),)
    assert not scan(root, ignore=code).flagged


def test_a_run_of_odd_files(folder):
    result = scan(folder(changes=dict.fromkeys(range(5), replace(*T2M, by=lambda t: t - 273.15))))
    assert [name for _, name, _ in odd(result)] == [f"0{n}.pt" for n in range(5)]


def test_sets_that_vary_and_are_valid(tmp_path):
    for number in range(300):
        rng, size = np.random.default_rng(number), 2 if number == 299 else 64
        np.savez(
            tmp_path / f"{number}.npz",
            x=rng.normal(size=(size, 8)),
            tokens=rng.integers(0, 999, (size, min(40, rng.integers(20, 70)))),
            label=rng.integers(0, 10, size),
            rare=rng.random(size) < 0.002,
            price=rng.lognormal(0, 1, size * 8),
            step=np.array(number),
        )
    result = scan(tmp_path)
    assert not result.findings
    assert [tensor.shape for tensor in result.tensors[:2]] == [(None, 8), (None, None)]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"ids": torch.ones(8, 128 if n % 12 else 60 + n)},
        lambda n: [{"x": torch.ones(2), "y": 1} for _ in range(3 if n == 49 else 6)],
        lambda n: {"seen": (torch.eye(40) * (n % 5 > 0)).to_sparse()},
        lambda n: {"x": torch.ones(2), "about": {f"id{n}": 1}},
        lambda n: {"x": torch.ones(2), f"id{n}": {"a": 1, "b": 2}},
    ],
    ids=["cut at a length", "samples", "empty sparse", "keyed by id", "keyed by id at the top"],
)
def test_more_sets_that_are_valid(folder, make):
    assert not scan(folder(make, 50)).findings


def test_odd_keys_beside_those_that_may_vary(folder):
    def make(n):
        extra = {f"k{k}": 1 for k in range(20)} if n == 3 else {}
        return {"x": torch.ones(2), "about": {f"id{n}": 1}, **extra}

    assert odd(scan(folder(make, 12))) == [("schema-differs", "03.pt", ("k0",))]
    root = folder(lambda n: (torch.ones(2), torch.ones(2).long(), "name")[: 3 - (n == 5)], 12)
    assert odd(scan(root)) == [("schema-differs", "05.pt", (2,))]


def test_a_share_of_inf_that_stands_out(folder):
    def make(n):
        values = torch.arange(900.0)
        return {"x": values.masked_fill(values < (900 if n == 3 else 300 + n), torch.inf)}

    result = scan(folder(make, 12))
    assert (
        odd(result) == [("outlier", "03.pt", ("x",))] and "100% Inf" in result.findings[0].message
    )


def test_channels_that_leave_files_out_say_so(folder):
    result = scan(
        folder(lambda n: {"x": torch.ones(9, 4) if n else torch.ones(99, 5)}, 4), per_channel=True
    )
    assert len(result.tensors[0].channels) == 4
    assert any("x (3 of 4 files)" in entry.reason for entry in result.skipped)


def test_lists_of_any_length_and_shards_of_a_model(folder):
    assert not scan(
        folder(lambda n: {"boxes": [torch.ones(4)] * (n % 4) + [torch.ones(4)] * (n == 7) * 9}, 12)
    ).findings
    shards = scan(folder(lambda n: {f"layer{n}.weight": torch.ones(2) / (n != 3)}, 12))
    assert [(f.code, f.severity) for f in shards.findings] == [("inf", "error")]
    assert {"schema-differs", "outlier"} <= {entry.check for entry in shards.skipped}


@pytest.mark.parametrize("processes", [1, 2])
def test_bad_files_are_named_and_stop_nothing(folder, processes):
    root = folder(count=12)
    os.truncate(root / "03.pt", 40_000)
    (root / "04.pt").write_bytes(b"")
    (root / "05.pt").write_text("<html>Not found</html>")
    data = bytearray((root / "06.pt").read_bytes())
    data[60_000] ^= 1
    (root / "06.pt").write_bytes(data)
    (root / "gone.pt").symlink_to("nowhere")
    (root / "loop").symlink_to(root)
    (root / "README.md").write_text("about")
    (root / "notes").write_text("about")
    result = scan(root, processes=processes)
    errors = {Path(f.file).name: f.code for f in result.findings if f.severity == "error"}
    assert errors == {
        "03.pt": "truncated",
        "04.pt": "unreadable",
        "05.pt": "unreadable",
        "06.pt": "checksum",
        "gone.pt": "unreadable",
    }
    assert result.files == 13 and "README.md" in "".join(entry.reason for entry in result.skipped)


@linux_only
def test_a_file_that_kills_its_process(folder, monkeypatch):
    from trainvet.commands.scan import records

    real = records.open_source
    monkeypatch.setattr(
        records, "open_source", lambda p: os._exit(1) if p.endswith("07.pt") else real(p)
    )
    result = scan(folder(count=20), processes=2)
    assert odd(result) == [("unreadable", "07.pt", None)] and result.tensors[0].count == 19


@pytest.mark.parametrize(
    ("shape", "axis", "given"),
    [((4, 3, 8, 9), 1, None), ((4, 8, 9, 3), 3, None), ((7, 5), 1, None), ((4, 6, 5), 2, -1)],
)
def test_per_channel(folder, shape, axis, given):
    def make(number):
        return {"x": torch.rand(shape, generator=torch.Generator().manual_seed(number)).bfloat16()}

    (tensor,) = scan(folder(make, 4), per_channel=True, channel_axis=given).tensors
    values = torch.stack([make(number)["x"] for number in range(4)]).double()
    for channel, stats in zip(values.unbind(axis + 1), tensor.channels, strict=True):
        assert_stats(stats, channel.numpy())


def test_the_scan_command(folder):
    root = folder(changes={3: lambda batch: batch.pop("rain")})
    paths = [root / "0*.pt", root / "05.pt", root / "29.pt"]
    status, document = run_json("scan", *paths, "--only", "rain", "--fail-on", "warning")
    assert (status, document["files"], [t["count"] for t in document["tensors"]]) == (1, 11, [10])
    assert document_of(trainvet.scan(root)) == run_json("scan", root)[1]
    for arguments, phrase in (
        ([root / "x*"], "no file matches"),
        ([root, "--only", "x"], "no path matches"),
        ([root / "x"], "no such"),
    ):
        done = run("scan", *arguments)
        assert done.returncode == 2 and phrase in done.stderr


def without_count(result):
    return result.to_dict() | {"from_journal": None}


def test_a_journal_rereads_only_what_changed(folder, monkeypatch):
    root = folder()
    journal = root / "scan.jsonl"
    first = scan(root, journal=journal)
    assert first.from_journal == 0
    assert without_count(scan(root, journal=journal)) == without_count(first)
    torch.save({"other": torch.ones(1)}, root / "05.pt")
    (root / "06.pt").unlink()
    os.truncate(journal, journal.stat().st_size - 20)
    again = scan(root, journal=journal)
    journal.rename(journal := root.parent / "moved")
    assert (again.from_journal, without_count(again)) == (27, without_count(scan(root)))
    assert scan(root, journal=journal, per_channel=True).from_journal == 0
    monkeypatch.chdir(root)
    assert scan(".", journal=journal).from_journal == 29
    before = (root / "00.pt").read_bytes()
    with pytest.raises(TrainvetError, match="is not a journal"):
        scan(root, journal=root / "00.pt")
    assert (root / "00.pt").read_bytes() == before


def test_files_that_are_read_again_despite_a_journal(tmp_path, monkeypatch):
    from trainvet.sources.io.local import LocalFile

    journal, index = tmp_path / "journal", tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "a.safetensors"}}))
    for value in (1.0, 2.0):
        save_file({"x": torch.full((99_999,), value)}, tmp_path / "a.safetensors")
        assert scan(index, journal=journal).tensors[0].stats.mean == value

    def failing(file, buffer, offset):
        if len(buffer) > 100_000:
            raise OSError(5, "Input/output error")
        return real(file, buffer, offset)

    real = LocalFile._read_some
    with monkeypatch.context() as patch:
        patch.setattr(LocalFile, "_read_some", failing)
        assert scan(tmp_path / "a.safetensors", journal=journal).flagged
    assert not scan(tmp_path / "a.safetensors", journal=journal).flagged
    (tmp_path / "b.pt").write_text("<html>")
    assert [scan(tmp_path / "b.pt", journal=journal).from_journal for _ in range(2)] == [0, 1]
    with pytest.raises(TrainvetError, match="cannot be a URL"):
        scan(index, journal="s3://bucket/journal")


def test_a_journal_of_version_1(tmp_path):
    """The files hold other values than the journal says, to show that it was believed.

    Only the file that another release could not read is read again.
    """
    stored = (ROOT / "tests/fixtures/journal_1.jsonl").read_text()
    for line in stored.splitlines()[1:]:
        record = json.loads(line)
        size, modified = map(int, record["version"].split())
        (file := tmp_path / Path(record["file"]).name).write_bytes(bytes(size))
        os.utime(file, ns=(modified, modified))
    (tmp_path / "j.jsonl").write_text(stored.replace("/data/", f"{tmp_path}/"))
    result = scan(tmp_path, journal=tmp_path / "j.jsonl", per_channel=True)
    assert result.from_journal == 2
    assert odd(result) == [("unreadable", "c.npy", None), ("nan", "b.npy", ())]
    assert_stats(result.tensors[0].stats, [1, 2, 3, 4, 5, np.nan])
    assert_stats(result.tensors[0].channels[0], [1, 3, 5])


def many(root, count):
    root.mkdir()
    np.savez(root / "0.npz", x=np.arange(6.0), y=np.ones((2, 3)), z=np.ones(2))
    for number in range(1, count):
        os.link(root / "0.npz", root / f"{number}.npz")
    return root


@linux_only
def test_a_killed_scan_resumes(tmp_path):
    root, journal = many(tmp_path / "data", 600), tmp_path / "journal"
    with subprocess.Popen(
        [sys.executable, "-m", "trainvet", "scan", root, "--journal", journal],
        stdout=subprocess.PIPE,
    ) as process:
        wait_until(lambda: journal.exists() and journal.stat().st_size > 1000)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(TrainvetError, match="another scan"):
            scan(root, journal=journal)
        process.kill()
        assert process.stdout.read() == b""  # which ends only when its workers have gone too
    result = scan(root, journal=journal, processes=2)
    assert 0 < result.from_journal < 600 == result.tensors[0].count


@linux_only
def test_ctrl_c_ends_workers_that_are_busy(tmp_path):
    root, journal = many(tmp_path / "data", 40), tmp_path / "journal"
    program = (
        "import time, trainvet.commands.scan.records as r, trainvet.cli.main as m;"
        "import multiprocessing; multiprocessing.set_start_method('fork');"
        "real = r.open_source;"
        "r.open_source = lambda p: time.sleep(999) if p.endswith('/9.npz') else real(p); m.run()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, "scan", root, "--journal", journal],
        stderr=subprocess.PIPE,
        start_new_session=True,
        env=os.environ | {"TRAINVET_THREADS": "2"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            wait_until(lambda: journal.exists() and journal.read_text().count("\n") == 39)
            os.killpg(process.pid, signal.SIGINT)
            assert b"Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and scan(root, journal=journal).from_journal == 38


@linux_only
def test_memory_is_nearly_flat(tmp_path):
    few, lots = (peak_megabytes("scan", many(tmp_path / str(n), n)) for n in (400, 2400))
    assert lots - few < 2000 * 0.001


def test_paths_whose_findings_are_folded_into_one_are_not_called_healthy(tmp_path):
    for name, value in (("a", 1.0), ("b", np.nan)):
        np.savez(tmp_path / name, **{f"v{n}": [value if n >= 70 else 1.0] for n in range(140)})
    text = scan(tmp_path).to_text()
    assert "v71 " in text and "with no findings" not in text and len(text.splitlines()) < 45
