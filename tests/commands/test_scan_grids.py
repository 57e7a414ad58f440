"""`scan`: copied, flipped and partly zeroed files, and natural variation that resembles them."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from safetensors.numpy import save_file

import trainvet
from trainvet.stats.measure import measure
from trainvet.stats.reading import read_tasks
from trainvet.stats.sketches import thumbnails

LATITUDES = np.linspace(32, 72, 20)
HILLS = np.random.default_rng(99).normal(size=(20, 30))
SEA = HILLS > 0.4


def month(number):
    rng, season = np.random.default_rng(number), np.cos(number * np.pi / 6)
    noise = lambda *axes: rng.normal(size=(*axes, 20, 30))  # noqa: E731
    gradient = (0.7 + 0.15 * season) * (LATITUDES[:, None] - 32)
    return {
        "t2m": 300 - 8 * season - gradient + noise(6),
        "wind": 3 * noise(6),
        "z": np.reshape([1e3, 1.4e4, 5.5e4], (3, 1, 1)) + 300 * noise(6, 3),
        "soil": np.where(SEA, 0, 5 + noise(6)).astype("float16"),
        "sst": np.where(SEA, 280 + 5 * HILLS + 0.3 * noise(6), np.nan),
        "height": HILLS,
        "land_mask": ~SEA,
        "time": 24 * number + np.arange(24),
        "latitudes": LATITUDES.tolist(),
        "levels": [1000, 850, 500],
        "name": f"month {number}",
    }


@pytest.fixture
def found(tmp_path):
    def scan(files, **options):
        for number, contents in enumerate(files):
            (tmp_path / f"m{number}.pkl").write_bytes(pickle.dumps(contents))
        findings = trainvet.scan(tmp_path, **options).findings
        return [
            f"{f.code} {Path(f.file).stem} {f.text}".replace(f"{tmp_path}{os.sep}", "")
            for f in findings
            if f.severity != "note"
        ]

    return scan


def months(count=12):
    return [month(number) for number in range(count)]


def test_seasons_masks_and_coordinates_are_quiet(found):
    assert not found(months(24))


@pytest.mark.parametrize(
    ("key", "axes", "text"),
    [
        ("t2m", 1, "is upside down (reversed along axis 1 of 6×20×30); flipped back"),
        ("z", 1, "is reversed along axis 1 of 6×3×20×30"),
        ("soil", 2, "is mirrored"),
        ("sst", 1, "is upside down"),
        ("height", (0, 1), "is turned by 180°"),
        ("land_mask", 0, "is upside down"),
        ("time", 0, "is in reverse order"),
        ("latitudes", 0, "is in reverse order"),
        ("levels", 0, "is in reverse order"),
    ],
)
def test_a_flipped_field(found, key, axes, text):
    files = months()
    flipped = np.flip(files[7][key], axes).copy()
    files[7][key] = flipped.tolist() if isinstance(files[7][key], list) else flipped
    (finding,) = found(files)
    assert finding.startswith(f"outlier m7 {key}: {text}")


def test_flips_are_found_beside_other_faults_and_with_any_first_axis(found):
    files = [{"t2m": month(n)["t2m"].repeat(5, 0)[: 28 + n % 3]} for n in range(24)]
    for number in (3, 4):
        files[number]["t2m"] = files[number]["t2m"][:, ::-1]
    files[9]["t2m"] *= 100
    kinds = [(text.split()[1], "upside down" in text) for text in found(files)]
    assert kinds == [("m3", True), ("m4", True), ("m9", False)]


@pytest.mark.parametrize(
    ("key", "index", "text"),
    [
        ("wind", np.s_[5], "[5, :, :] is all zero; 16.7% zeros, usually 0%"),
        ("t2m", np.s_[2:4], "[2:4, :, :] is all zero"),
        ("z", np.s_[:, 1], "[:, 1, :, :] is all zero"),
        ("soil", np.s_[0], "[0, :, :] is all zero"),
        ("wind", np.s_[:, :, 20:], "[:, :, 20:30] is all zero"),
        ("wind", np.s_[1, 5:15, 5:20], "4.17% zeros, usually 0%"),
    ],
)
def test_a_gap_of_zeros(found, key, index, text):
    files = months()
    files[7][key][index] *= 0
    (finding,) = found(files)
    assert finding.startswith(f"outlier m7 {key}: {text}")


def test_a_gap_is_found_where_single_values_are_zero_by_chance(found):
    files = [month(number)["wind"] for number in range(12)]
    for wind in files[::3]:
        wind[0, 0, 0] = 0
    files[7][2] = 0
    assert [text.split(";")[0] for text in found(files)] == ["outlier m7 [2, :, :] is all zero"]


def padded(rng, length):
    return rng.normal(size=(16, 8, 8)) * (np.arange(16) < length)[:, None, None]


RAMP = np.linspace(-1, 1, 20)[:, None] + np.zeros(30)
NATURAL = {
    "noise": lambda n, rng: {f"x{k}": rng.normal(size=(2 + k, 3)) for k in range(8)},
    "opposite seasons": lambda n, rng: RAMP * np.cos(n * np.pi / 6 + 0.2) + 0.05 * rng.random(30),
    "a short winter": lambda n, rng: RAMP * (0.9 + np.cos(n * np.pi / 6)) + 0.05 * rng.random(30),
    "a monsoon": lambda n, rng: RAMP * (-1 if n % 12 in (6, 7) else 1) + 0.05 * rng.random(30),
    "a drift": lambda n, rng: RAMP * (21.5 - n) + rng.random(30),
    "a rare class": lambda n, rng: {
        "y": np.eye(2)[[int(n == 7)] * 16],
        "z": np.eye(3)[2 * (n == 7)],
    },
    "the last shard padded": lambda n, rng: padded(rng, 9 if n == 23 else 16),
    "some padded": lambda n, rng: padded(rng, 15 if n in (1, 13) else 16),
    "padded to a length": lambda n, rng: {"x": padded(rng, 16 - (n == 7)), "length": 16 - (n == 7)},
    "dry days": lambda n, rng: rng.random((30, 8, 8)) * (rng.random((30, 1, 1)) < 0.8),
    "an empty class mask": lambda n, rng: np.uint8(
        rng.integers(0, 5, (8, 20, 30)) * (np.arange(8) != (3 if n == 7 else -1))[:, None, None]
    ),
    "equal masks": lambda n, rng: np.arange(64) < 30 + n % 20,
    "empty rasters": lambda n, rng: {"height": HILLS, "seen": (HILLS > 2) * (n % 5 == 0) * n},
    "one mesh, many settings": lambda n, rng: {"mesh": HILLS + n // 4, "speed": rng.random(2)},
    "one mesh, many labels": lambda n, rng: {"mesh": HILLS, "label": n},
    "a field that changes yearly": lambda n, rng: {"cover": HILLS + n // 12, "x": rng.random(20)},
    "a repeated caption": lambda n, rng: {"text": HILLS + max(n, 1), "latents": rng.random(20)},
    "a short last shard": lambda n, rng: np.uint16(
        rng.integers(1, 50_000, (32, 64)) * (np.arange(32) < (20 if n == 23 else 32))[:, None]
    ),
    "a padded row of tokens": lambda n, rng: np.uint16(
        rng.integers(1, 50_000, 512) * (np.arange(512) < (490 if n == 7 else 512))
    ).reshape(8, 64),
    "one short clip": lambda n, rng: rng.random((20, 30)) * (np.arange(30) < 30 - 9 * (n == 7)),
    "silence in some clips": lambda n, rng: (
        rng.random((20, 30)) * (np.arange(30) != n) ** (n % 8 == 4)
    ),
    "only background": lambda n, rng: np.uint8(rng.integers(0, 4, (20, 30)) * (n % 9 > 0)),
    "a frozen model": lambda n, rng: {"model": {"fc.weight": HILLS}},
}


@pytest.mark.parametrize("kind", NATURAL)
def test_natural_variation_is_quiet(found, kind):
    assert not found([NATURAL[kind](n, np.random.default_rng(n)) for n in range(24)])


def test_a_copy_with_other_metadata(found):
    files = months()
    files[7] |= {key: files[6][key] for key in ("t2m", "wind", "z", "soil", "sst")}
    assert found(files) == [
        "duplicates m7 is a copy of m6.pkl: the same values in z, t2m, wind and 2 more"
    ]


@pytest.mark.parametrize(("numbers", "copies"), [((0, 0), 1), ((0, 1, 0), 1), ((0, 1, 2) * 2, 3)])
def test_copies_among_few_files(found, numbers, copies):
    assert [text[:10] for text in found(map(month, numbers), ignore="nan")] == [
        "duplicates"
    ] * copies


def test_files_that_are_all_the_same_are_one_note(found, tmp_path):
    assert not found([{"x": HILLS}] * 4)
    (note,) = trainvet.scan(tmp_path).findings
    assert note.code == "duplicates" and "likewise in 2 more files" in note.message


def test_copies_in_other_formats(tmp_path):
    arrays = [np.random.default_rng(n).random((6, 6), "float32") for n in range(6)]
    for number, array in enumerate(arrays):
        np.savez(tmp_path / f"{number}.npz", x=array)
    save_file({"x": arrays[0]}, tmp_path / "a.safetensors", {"source": "elsewhere"})
    torch.save({"x": torch.tensor(np.tile(arrays[1], 2))[:, :6]}, tmp_path / "b.pt")
    np.save(tmp_path / "c.npy", arrays[2])
    np.savez_compressed(tmp_path / "d.npz", x=arrays[3].astype(">f4"))
    np.savez(tmp_path / "transposed.npz", x=arrays[4].T)
    np.savez(tmp_path / "best.npz", x=arrays[5])
    copies = [f for f in trainvet.scan(tmp_path).findings if f.code == "duplicates"]
    assert [Path(f.file).stem for f in copies] == ["a", "b", "c", "d"]
    assert all(f"{number}.npz" in f.message for number, f in enumerate(copies))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_thumbnails_and_zeros_do_not_depend_on_the_blocks(tmp_path, monkeypatch, dtype, order):
    values = torch.randint(1, 200, (9, 21, 10)).to(dtype).permute(order)
    values[3], values[:, :, -2:] = 0, 0
    torch.save(values, tmp_path / "x.pt")
    tensor, width = trainvet.load(tmp_path / "x.pt"), values.shape[2]
    points = values.double().numpy()[np.ix_(*thumbnails.lattice(tensor.shape))]
    for block, task in ((10_000, 10_000), (40, 10_000), (40, 100)):
        monkeypatch.setattr(read_tasks, "_BYTES_PER_READ", block)
        monkeypatch.setattr(read_tasks, "BYTES_PER_TASK", task)
        monkeypatch.setattr("trainvet.stats.reading.batches.MAX_SIZE", block)
        measured = measure([tensor], sketches=True)
        sketch = measured[0].sketch
        assert not any(measured.checksum_problems.values())
        assert sketch.zero_runs == [(0, 3, 4), (2, width - 2, width)]
        assert thumbnails.decode(sketch.thumbnail, tensor.dtype) == tuple(points.ravel())


def test_large_tensors_that_differ_in_few_values_are_no_copies(tmp_path):
    noise, scene = np.random.default_rng(0).random(100_000, "float32"), np.arange(100_000) % 3
    for number in range(6):
        at = 1001 + 3 * (number % 5)
        edited, moved = noise.copy(), scene.copy()
        edited[at], moved[at] = 0.5, 1
        np.save(tmp_path / f"edited{number}.npy", edited)
        np.save(tmp_path / f"moved{number}.npy", moved)
    copies = [f for f in trainvet.scan(tmp_path).findings if f.code == "duplicates"]
    assert [Path(f.file).stem for f in copies] == ["edited5", "moved5"]


def test_dense_files_are_scanned_without_numpy(tmp_path):
    for number, contents in enumerate(months(8)):
        grid = contents["t2m"][:, :: -1 if number == 3 else 1]
        save_file({"t2m": grid.copy()}, tmp_path / f"{number}.safetensors")
    code = "import sys, trainvet as t; print(len(t.scan(sys.argv[1]).flagged), *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert words[0] == "1" and "numpy" not in words


def test_values_that_have_no_thumbnail(tmp_path):
    for number in range(6):
        x = torch.randn(5, 6)
        odd = [x.to_sparse(), x.cfloat(), x[:1].expand(4, 6), x.double() * 1e307, x[:0], x[0, 0]]
        lists = {"a": [1, 2, 3j], "b": [1, 10**300, 3], "c": [1.0, None, 2.0]}
        torch.save(
            {"odd": odd, "small": x.to(torch.float8_e5m2), **lists}, tmp_path / f"{number}.pt"
        )
    result = trainvet.scan(tmp_path)
    assert not [f for f in result.findings if f.code in ("unreadable", "duplicates")]
    assert "duplicates" in [entry.check for entry in result.skipped]


def restored(fixture, folder):
    """Return the journal, beside files of zeros that have the sizes and times that it knows."""
    stored = (ROOT / "tests/fixtures" / fixture).read_text()
    for record in map(json.loads, stored.splitlines()[1:]):
        size, modified = map(int, record["version"].split())
        (file := folder / Path(record["file"]).name).write_bytes(bytes(size))
        os.utime(file, ns=(modified, modified))
    (folder / "j.jsonl").write_text(stored.replace("/data/", f"{folder}/"))
    return folder / "j.jsonl"


def test_a_journal_of_format_1_resumes_and_says_what_it_lacks(tmp_path):
    journal = restored("journal_1.jsonl", tmp_path)
    before = journal.read_text()
    for name in "de":
        np.save(tmp_path / f"{name}.npy", HILLS)
    for known in (2, 5):
        result = trainvet.scan(tmp_path, journal=journal, per_channel=True)
        assert result.from_journal == known and journal.read_text().startswith(before)
        assert [Path(f.file).name for f in result.findings if f.code == "duplicates"] == ["e.npy"]
        lacking = [s for s in result.skipped if "format 1" in s.reason]
        assert [s.check for s in lacking] == ["duplicates", "outlier"]
        assert all(s.reason.startswith("in 2 files") for s in lacking)


def test_a_journal_of_format_2(tmp_path):
    """The new file shows that today's sketches can be compared with the stored ones."""
    journal = restored("journal_2.jsonl", tmp_path)
    grid = np.arange(100, dtype="float32").reshape(20, 5) / 50 + 1
    np.save(tmp_path / "9.npy", grid)
    result = trainvet.scan(tmp_path, journal=journal)
    assert result.from_journal == 9
    assert [(Path(f.file).name, f.message.split(";")[0]) for f in result.findings] == [
        ("3.npy", "is reversed along axis 0 of 20×5"),
        ("5.npy", "[7:9, :] is all zero"),
        ("9.npy", f"is a copy of {tmp_path / '0.npy'}"),
    ]
