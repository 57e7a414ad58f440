"""`audit`: each fault of single samples, beside its healthy twin."""

import ctypes
import os
import random
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import ROOT, alarms, document_of, linux_only, run_json, wait_until
from loading import Made, noise, picture
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader

import trainvet
from trainvet import TrainvetError

MEAN, STD = (torch.tensor(v)[:, None, None] for v in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


def audit(target, **options):
    result = trainvet.audit(target, **options)
    document_of(result)
    assert result.to_text(width=60)
    return result


def blamed(result):
    return [(f.code, f.path, f.samples) for f in result.findings if f.severity != "note"]


def reasons(result, check):
    return " ".join(entry.reason for entry in result.skipped if entry.check == check)


def test_the_example_from_the_command_line(tmp_path):
    status, document = run_json(
        "audit", "data.py:get_loaders", cwd=ROOT / "examples/photos", env={"TMPDIR": str(tmp_path)}
    )
    found = {
        f["code"]: (f.get("samples"), Path(f.get("file", "")).name) for f in document["findings"]
    }
    assert (status, document["checked"]) == (1, 100)
    assert found == {
        "collate-error": ([6], "006.jpg"),
        "sample-error": ([41], "041.jpg"),
        "nan": ([77], "077.jpg"),
        "label-range": ([90], "090.jpg"),
        "worker-rng": (None, ""),
        "epoch-repeats": (None, ""),
        "leak": ([5], ""),
        "dropped-samples": (None, ""),
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_one_nan_in_one_sample(workers):
    def make(index, spoiled=(412, 431)):
        depth = noise(index, 1, 20, 90)
        depth[0, 17, 80:83] = (torch.nan if index == 412 else torch.inf) if index in spoiled else 1
        return {"rgb": noise(index, 3, 4, 4), "depth": depth}

    result = audit(DataLoader(Made(450, make), 16, shuffle=True, num_workers=workers))
    assert sorted(blamed(result)) == [("inf", ("depth",), (431,)), ("nan", ("depth",), (412,))]
    assert all(f.index == (0, 17, 80) and "has 3 " in f.message for f in result.findings)
    assert not audit(Made(450, lambda index: make(index, ()))).findings


def test_nan_in_plain_values_and_in_most_samples():
    def make(i):
        return {"x": noise(i, 3), "w": float("nan"), "runs": [[1.0, float("nan") if i == 2 else 0]]}

    result = audit(Made(30, make))
    assert blamed(result) == [("nan", ("runs", 0), (2,)), ("nan", ("w",), tuple(range(30)))]
    assert "in 30 of 30 samples" in result.findings[1].message
    assert not audit(Made(30, make), ignore=["nan:w", "nan:runs"]).findings
    mask = torch.full((4, 4), -torch.inf).triu(1)
    assert not alarms(audit(Made(8, lambda i: {"x": noise(i, 3), "attn_mask": mask})))


def test_a_collate_function_that_makes_nan():
    def collate(items):
        batch = torch.stack(items)
        return batch / batch.sum(1, keepdim=True)

    loader = DataLoader(Made(8, lambda i: noise(i, 3) * (i != 5)), 2, collate_fn=collate)
    assert blamed(audit(loader)) == [("nan", (), (4, 5))]


@pytest.mark.parametrize("workers", [0, 2])
def test_truncated_jpegs_are_all_listed_with_their_files(tmp_path, workers):
    for index in range(12):
        picture(index).save(tmp_path / f"{index}.jpg")
    dataset = Made(12, lambda i: np.array(Image.open(tmp_path / f"{i}.jpg")))
    assert not audit(dataset, workers=workers).findings
    for index in (3, 10):
        os.truncate(tmp_path / f"{index}.jpg", 700)
    result = audit(dataset, workers=workers)
    assert [(f.code, f.samples, Path(f.file).name) for f in result.findings] == [
        ("sample-error", (3,), "3.jpg"),
        ("sample-error", (10,), "10.jpg"),
    ]
    assert "truncated" in result.findings[0].message and result.checked == 12


def test_the_file_behind_a_field_or_in_a_list(tmp_path):
    def load(index):
        return {name: np.load(tmp_path / name / f"{index}.npy") for name in ("rgb", "depth")}

    for name in ("rgb", "depth"):
        (tmp_path / name).mkdir()
        for index in range(3):
            np.save(
                tmp_path / name / f"{index}.npy",
                [index, np.nan if (name, index) == ("depth", 1) else 0],
            )
    assert audit(Made(3, load)).findings[0].file == str(tmp_path / "depth/1.npy")
    listed = Made(4, lambda index: noise(index, 2) + 1 // (index - 2))
    listed.samples = [(f"{index}.png", 0) for index in range(4)]
    (finding,) = audit(data.Subset(listed, [3, 2])).findings
    assert (finding.samples, finding.file) == ((1,), "2.png")


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("odd", [6, 7])
def test_one_grey_image_among_rgb(size, odd):
    dataset = Made(12, lambda i: {"img": noise(i, 1 if i == odd else 3, 4, 4), "y": i % 2})
    (finding,) = audit(dataset, batch_size=size).findings
    assert (finding.code, finding.samples) == ("collate-error", (odd,))
    assert finding.text == f"img: sample {odd} is 1×4×4, the others 3×4×4"


def test_padding_is_no_fault_and_hides_none():
    def collate(items):
        tokens, images = zip(*items, strict=True)
        return pad_sequence(tokens, batch_first=True), torch.stack(images)

    def loader(odd):
        dataset = Made(12, lambda i: (torch.arange(i + 2), noise(i, 1 if i == odd else 3, 4, 4)))
        return DataLoader(dataset, 4, collate_fn=collate)

    assert not audit(loader(None)).findings
    assert blamed(audit(loader(4))) == [("collate-error", (1,), (4,))]
    (unpadded,) = audit(DataLoader(Made(60, lambda i: {"tokens": torch.arange(i + 2)}), 4)).findings
    assert (unpadded.code, unpadded.path) == ("collate-error", ("tokens",))


@pytest.mark.parametrize("odd", [None, {"x": torch.ones(2)}, {"x": torch.ones(2), "y": None}])
@pytest.mark.parametrize("place", [4, 6])
def test_samples_of_another_structure(odd, place):
    result = audit(Made(12, lambda i: odd if i == place else {"x": noise(i, 2), "y": 1}))
    assert [(code, samples) for code, _, samples in blamed(result)] == [("collate-error", (place,))]


def test_samples_that_a_collate_function_drops():
    dataset = Made(8, lambda i: None if i == 5 else noise(i, 2))
    loader = DataLoader(
        dataset, 4, collate_fn=lambda items: torch.stack([x for x in items if x is not None])
    )
    assert blamed(audit(loader)) == [("dropped-samples", None, (5,))]


def masks(special, usual=(0, 1), dtype=torch.uint8):
    def make(index):
        mask = torch.tensor(special if index == 3 else usual, dtype=dtype).repeat(4, 2)[:, :4]
        return {"img": noise(index, 3, 4, 4), "mask": mask}

    return Made(6, make)


def test_a_mask_of_0_and_255():
    (finding,) = audit(masks((0, 255)), classes=2).findings
    assert finding.text == "mask: sample 3 has {0, 255}; 2 classes expected, 0 to 1"
    assert (finding.code, finding.severity) == ("label-range", "error")
    assert len(audit(masks((0, 255), (0, 255)), classes=2).findings) == 6
    assert blamed(audit(masks((0, 255), dtype=torch.float32), classes=2))
    assert "--classes" in reasons(audit(masks((0, 255))), "label-range")


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (masks((0, 1)), {"classes": 2}),
        (masks((0, -100), dtype=torch.int64), {"classes": 2}),
        (masks((0, 255)), {"classes": 2, "ignore_index": 255}),
        (masks((0, 255), (0, 1, 255)), {"classes": 2}),
        (masks((0, 255), (0, 20)), {"classes": 21}),
        (Made(6, lambda i: (torch.arange(5) + i, torch.ones(5).long() * 7, i % 2)), {"classes": 2}),
        (Made(6, lambda i: (i, noise(i, 4), i % 2)), {"classes": 2}),
        (
            Made(6, lambda i: {"x": noise(i, 4), "id": i, "label": 0, "attention_mask": [9]}),
            {"classes": 2},
        ),
    ],
)
def test_labels_that_are_no_fault(dataset, options):
    assert not audit(dataset, **options).findings


def test_labels_in_tuples_tables_and_named_fields():
    assert blamed(audit(Made(6, lambda i: (noise(i, 4), i, "a.png")), classes=5)) == [
        ("label-range", (1,), (5,))
    ]
    assert blamed(audit(Made(6, lambda i: (f"text {i}", i)), classes=5, names="t,y")) == [
        ("label-range", ("y",), (5,))
    ]
    odd = Made(6, lambda i: {"x": noise(i, 4), "species": i})
    assert blamed(audit(odd, classes=5, label="species")) == [("label-range", ("species",), (5,))]
    with pytest.raises(TrainvetError, match="matches no field"):
        audit(odd, label="specie")
    table = datasets.Dataset.from_dict({"text": ["a b", "c d", "e f"], "label": [0, 1, -1]})
    table = table.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    assert not audit(table).findings and not reasons(audit(table), "label-range")
    assert blamed(
        audit(table.with_transform(lambda rows: rows | {"label": [2] * len(rows["text"])}))
    )


def normal(x):
    return (x - MEAN) / STD


@pytest.mark.parametrize("dull", [False, True])
@pytest.mark.parametrize(
    ("prepare", "said"),
    [
        (lambda x: normal(normal(x)), "ImageNet-normalised twice"),
        (lambda x: normal(normal(x)).permute(1, 2, 0).half(), "ImageNet-normalised twice"),
        (lambda x: normal(x / 255), "divided by 255 twice, then"),
        (lambda x: normal(x * 255), "from 0..255"),
        (lambda x: normal(2 * x - 1), "scaled to -1..1"),
        (lambda x: x / 255, "divided by 255 twice"),
        (lambda x: 4 * x - 3, "twice with mean and std 0.5"),
        (normal, None),
        (lambda x: x, None),
        (lambda x: x * 255, None),
        (lambda x: x * 255 - 120, None),
        (lambda x: 2 * x - 1, None),
        (lambda x: x * 900.5, None),
        (lambda x: (x - x.mean()) / x.std(), None),
        (lambda x: torch.randn_like(x), None),
        (lambda x: 2 * torch.randn_like(x), None),
    ],
)
def test_value_range(prepare, said, dull):
    def make(index):
        pixels = torch.from_numpy(np.array(picture(index))).permute(2, 0, 1)
        return prepare((pixels.clamp(6, 249) if dull else pixels) / 255)

    result = audit(Made(6, make), seed=0, workers=0)
    assert [f.code for f in result.findings] == ["value-range"] * bool(said)
    assert not said or said in result.findings[0].message


def test_fields():
    def make(index):
        return {"image": noise(index, 3, 8, 8 + index % 3) * STD + MEAN, "label": index % 3 % 2}

    result = audit(DataLoader(Made(300, make), 1, num_workers=2))
    image, label = result.fields
    pixels = torch.cat([make(index)["image"].flatten(1) for index in range(300)], 1).double()
    assert [c.mean for c in image.channels] == pytest.approx(pixels.mean(1).tolist(), rel=1e-9)
    assert [c.std for c in image.channels] == pytest.approx(pixels.std(1).tolist(), rel=1e-9)
    assert (image.stats.std, image.stats.max) == pytest.approx(
        (pixels.std().item(), pixels.max().item())
    )
    assert image.shapes == [((3, 8, width), 100) for width in (8, 9, 10)]
    assert (image.dtypes, label.classes) == (["float32"], {0: 200, 1: 100})


@pytest.mark.parametrize("shuffle", [False, True])
def test_it_says_how_much_it_saw(shuffle):
    loader = DataLoader(Made(1500, lambda index: torch.tensor([index, 0])), 7, shuffle=shuffle)
    part, whole = audit(loader, samples=100), audit(loader, samples="all")
    assert (part.checked, part.total, part.complete) == (100, 1500, False)
    assert part.fields[0].stats.max > 1300 and "100 of 1,500" in reasons(part, "samples")
    assert (whole.checked, whole.complete, reasons(whole, "samples")) == (1500, True, "")
    assert whole.fields[0].stats.mean == pytest.approx(1499 / 4)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@linux_only
@pytest.mark.parametrize("workers", [0, 2])
def test_crashes_and_hangs_name_their_sample_and_leave_no_process(tmp_path, workers):
    def make(index):
        (tmp_path / str(os.getpid())).touch()
        if index == 2:
            ctypes.string_at(0)
        elif index == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        elif index == 9:
            sleeper = subprocess.Popen(["sleep", "600"])
            (tmp_path / str(sleeper.pid)).touch()
            sleeper.wait()
        return noise(index, 2) / (index != 11)

    result = audit(DataLoader(Made(16, make), 4, num_workers=workers), timeout=2)
    assert sorted((code, samples) for code, _, samples in blamed(result)) == [
        ("inf", (11,)),
        ("timeout", (9,)),
        ("worker-crash", (2,)),
        ("worker-crash", (3,)),
    ]
    told = {finding.samples[0]: finding for finding in result.findings}
    assert "SIGSEGV" in told[2].message and "ctypes.string_at(0)" in told[2].hint
    assert "sleeper.wait()" in told[9].hint and (result.checked, result.complete) == (16, True)
    wait_until(lambda: not any(is_running(path.name) for path in tmp_path.iterdir()))


@linux_only
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_the_command(project, stop):
    code = """
        import os, subprocess, time
        def batches():
            helper = subprocess.Popen(["sleep", "600"]) if os.environ["HELPER"] else None
            open(f"{helper.pid if helper else os.getpid()}.pid", "w").close()
            yield time.sleep(600)
    """
    project({"d.py": code})
    with subprocess.Popen(
        [sys.executable, "-m", "trainvet", "audit", "d.py:batches"],
        env=os.environ | {"TMPDIR": ".", "HELPER": "yes" * (stop == signal.SIGTERM)},
    ) as process:
        wait_until(lambda: list(Path().glob("*.pid")))
        process.send_signal(stop)
    assert process.returncode == (130 if stop == signal.SIGTERM else -stop)
    wait_until(lambda: not is_running(next(Path().glob("*.pid")).stem))


def test_an_iterable_of_batches_is_taken_apart():
    def batches():
        for number in range(3):
            x = noise(number, 4, 5)
            x[1, 2] /= number != 2
            yield x, torch.arange(4) % 2, [f"{number}-{n}.png" for n in range(4)]
        raise OSError("gone")

    result = audit(batches)
    assert blamed(result) == [("sample-error", None, (12,)), ("inf", (0,), (9,))]
    assert (result.findings[1].file, result.complete) == ("2-1.png", False)
    assert "not a DataLoader" in reasons(result, "worker-rng")


def test_pair_indices():
    dataset = Made(0, lambda pair: noise(pair[0] * 9 + pair[1], 2) / (pair != (1, 2)))
    result = audit(DataLoader(dataset, batch_sampler=[[(0, 1), (1, 2)], [(0, 2), (0, 1)]]))
    assert blamed(result) == [("inf", (), ((1, 2),))]
    assert result.to_dict()["findings"][0]["samples"] == [[1, 2]]


def test_the_callers_random_state_stays():
    def states():
        drawn = (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        return repr((drawn, generator.get_state().tolist()))

    generator = torch.Generator()
    dataset = Made(40, lambda _: torch.rand(2) + random.random() + np.random.rand())
    sampler = data.WeightedRandomSampler([1] * 40, 40, generator=generator)
    before = states()
    for options in ({}, {"seed": 3}):
        assert not alarms(
            audit(DataLoader(dataset, 4, sampler=sampler, generator=generator), **options)
        )
        assert states() == before


def test_columns_that_vary_alike_share_one_line_of_shapes():
    def sample(index):
        hits = {name: torch.rand(2 + index % 2) for name in ("pt", "eta", "phi")}
        return {"hits": hits, "jets": torch.rand(5 + index % 2)}

    lines = audit(Made(8, sample), timeout=0).to_text(width=120).splitlines()
    assert [line.strip() for line in lines if line.startswith("    shapes")] == [
        "shapes 2 (4), 3 (4); the same in eta, phi",
        "shapes 5 (4), 6 (4)",
    ]


def test_the_suggested_rule_ignores_a_nan_in_a_list():
    dataset = Made(4, lambda index: {"boxes": [torch.rand(4), torch.full((4,), torch.nan)]})
    found = [f for f in audit(dataset, timeout=0).findings if f.code == "nan"]
    rule = shlex.split(found[0].hint.partition("--ignore ")[2].removesuffix("."))
    assert audit(dataset, timeout=0, ignore=rule).ignored == len(found)
