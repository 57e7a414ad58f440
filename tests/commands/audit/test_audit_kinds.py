"""`audit` on the many shapes that healthy projects have, and what it must still find in them."""

from concurrent.futures import ThreadPoolExecutor

import accelerate
import datasets
import numpy as np
import pytest
import torch
from loading import Made, noise, picture
from PIL import Image
from test_audit import audit, blamed, reasons
from test_audit_loaders import BOTH, PLAIN, Stream, codes, own_generator
from torch.utils import data
from torch.utils.data import DataLoader

import trainvet
from trainvet import TrainvetError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(
    "make",
    [
        lambda i: {"age": 20 + i, "income": i / 2, "city": "ab"[i % 2], "label": i % 2},
        lambda i: {"user_id": i // 8, "item_id": i % 8, "rating": 1.0},
        lambda i: (torch.tensor(i // 8), torch.tensor(i % 8), torch.tensor(1.0)),
        lambda i: {"source": f"a {i}", "target": f"b {i}", "lang": "en"},
        lambda i: {"source_ids": [i, 1], "source_mask": [1, 1], "target_ids": [i, 9], "label": 0},
        lambda i: (noise(i // 5, 3, 4, 4), f"a caption, number {i}"),
        lambda i: {"text": f"I tried A/B {i} times at site.com", "lang": "en"},
        lambda i: {"colour": "rgb"[i % 3], "label": i % 2},
        lambda i: (torch.arange(4) + i, 4 + i, i % 2),
        lambda i: (noise(i, 3, 4, 4), i % 2, i),
        lambda i: {"x": noise(i, 4), "category_id": 100 + i, "label": i % 2},
        lambda i: noise(i, 1, 8, 8) * 0.0038,
    ],
)
def test_healthy_samples(make):
    assert not audit(
        {"train": Made(60, make), "val": Made(9, lambda i: make(i + 80))}, classes=2, workers=0
    ).findings


def test_the_real_label_among_other_integers():
    result = audit(Made(20, lambda i: (noise(i, 4), i, 5 * (i == 7))), classes=2)
    assert blamed(result) == [("label-range", (2,), (7,))] and "--label" in reasons(
        result, "label-range"
    )


def test_bare_datasets_that_need_a_collate_function():
    detection = Made(30, lambda i: (noise(i, 3, 8, 8 + i), {"labels": torch.arange(i % 3 + 1) + 1}))
    detection.classes = ["a", "b", "c"]
    ragged = datasets.Dataset.from_dict({"input_ids": [[n] * (n + 2) for n in range(9)]})
    for dataset in (detection, ragged, Made(6, lambda i: (picture(i), 0))):
        result = audit(dataset)
        assert not result.findings and "collate_fn" in reasons(result, "collate-error")
        assert codes(trainvet.trace(dataset)) == [("note", "collate-error")]
    assert [t.shape for t in trainvet.trace(detection, batch_size=2).tensors[:2]] == [
        (3, 8, 8),
        (3, 8, 9),
    ]
    with pytest.raises(TrainvetError, match="without a length"):
        audit(type("Pairs", (data.Dataset,), {"__getitem__": lambda self, pair: 0})())


def test_all_means_all_that_a_sampler_can_draw():
    dataset = Made(200, lambda i: (noise(i, 2), 9 * (i % 50 == 7)))
    loader = DataLoader(dataset, 8, sampler=data.WeightedRandomSampler([1] * 150 + [0] * 50, 20))
    assert [samples for _, _, samples in blamed(audit(loader, classes=2))] == [(7,), (57,), (107,)]
    partial = audit(DataLoader(dataset, batch_sampler=[[0, 1], [1, 2]]), samples="all")
    assert "drew 3 of the dataset's 200" in reasons(partial, "samples")


@pytest.mark.parametrize("odd", [1, 7, 8, 14])
def test_a_shuffled_tail_is_collated_too(odd):
    dataset = Made(20, lambda i: noise(i, 1 if i == odd else 3, 4, 4))
    result = audit(DataLoader(dataset, 8, shuffle=True, drop_last=True))
    assert blamed(result) == [("collate-error", (), (odd,))] and result.fields[0].count == 20


def test_collate_functions_with_demands():
    loader = DataLoader(
        Made(64, lambda i: torch.rand(2)), 16, collate_fn=lambda x: torch.stack(x).view(4, 4, 2)
    )
    result = audit(loader, samples=40)
    assert (result.findings, result.checked, result.random_fields) == ((), 40, ((),))

    def popping(items):
        return [item.pop("label") for item in items], torch.stack([item["x"] for item in items])

    grey = Made(8, lambda i: {"x": noise(i, 1 if i == 6 else 3, 4, 4), "label": 0})
    assert blamed(audit(DataLoader(grey, 4, collate_fn=popping))) == [
        ("collate-error", ("x",), (6,))
    ]


@pytest.mark.parametrize("is_collated", [False, True])
def test_a_dataset_with_only_getitems(is_collated):
    class Rows:
        def __len__(self):
            return 8

        def __getitems__(self, indices):
            rows = [{"x": noise(i, 2) / (i != 5)} for i in indices]
            return data.default_collate(rows) if is_collated else rows

    loader = DataLoader(Rows(), 4, collate_fn=(lambda batch: batch) if is_collated else None)
    assert blamed(audit(loader)) == [("inf", ("x",), (5,))]


def test_loaders_prepared_by_accelerate():
    prepare = accelerate.Accelerator(cpu=True).prepare
    shuffled = prepare(DataLoader(data.TensorDataset(torch.arange(99)), 4, shuffle=True))
    assert trainvet.trace(shuffled, batch_size=2, debug=True).to_dict()["tensors"][0]["values"] == [
        0,
        1,
    ]
    assert not blamed(audit(prepare(DataLoader(PLAIN, 4, num_workers=2))))
    frozen = prepare(DataLoader(own_generator(), 4, shuffle=True, num_workers=2))
    assert codes(audit(frozen, ignore="slow-start")) == BOTH


def test_a_loader_that_repeats_for_ever():
    class Repeat:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Endless(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, 4, shuffle=True)
            object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
            self.iterator = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            return (next(self.iterator) for _ in range(len(self)))

    result = audit(Endless(PLAIN), samples="all")
    assert (result.findings, result.checked, result.complete) == ((), 22, True)
    with pytest.raises(TrainvetError, match="options cannot change it"):
        trainvet.trace(Endless(PLAIN), workers=1)
    assert not blamed(audit(Stream(10**9, lambda i: noise(i % 20, 2), True), samples=200))


def test_data_that_a_fork_would_break():
    with ThreadPoolExecutor(1) as pool:
        dataset = Made(8, lambda i: dataset.pool.submit(noise, i, 2).result())
        dataset.pool = pool
        dataset[0]
        for result in (audit(dataset, timeout=5), audit(iter(DataLoader(PLAIN, 4, num_workers=1)))):
            assert not result.findings and "this process" in reasons(result, "timeout")
        hidden = Made(8, lambda i: pool.submit(noise, i, 2).result())
        assert not audit(hidden, timeout=0).findings


def test_a_counter_within_each_shard_is_no_id():
    stream = Stream(60, lambda i: {"image": noise(i, 4), "frame_idx": i // 2}, True)
    assert not blamed(audit(DataLoader(stream, 2, num_workers=2)))


def test_faults_met_in_another_split_are_told():
    val = Made(9, lambda i: (noise(i + 99, 3) / (i != 4), 77 * (i == 2)))
    result = audit({"train": PLAIN, "val": val}, classes=2)
    assert blamed(result) == [("label-range", (1,), None), ("inf", (0,), None)]
    assert result.findings[0].message.startswith("in val, sample 2 is 77")


def test_a_leak_under_different_transforms(tmp_path):
    def photos(numbers, size):
        return Made(
            len(numbers),
            lambda i: np.array(Image.open(tmp_path / f"{numbers[i]}.png").resize(size)),
        )

    for number in range(9):
        picture(number).save(tmp_path / f"{number}.png")
    train = photos(range(6), (8, 8))
    assert blamed(audit(train, against=photos([5, 6, 7], (12, 12)))) == [("leak", None, (5,))]
    assert not audit(train, against=photos([6, 7], (12, 12))).findings


def test_a_config_that_nothing_takes():
    def make(cfg=None):
        return PLAIN

    assert "takes no `config`" in trainvet.trace(make, config={"n": 1}).to_text()
    assert "takes no" not in trainvet.trace(make, config={"n": 1}, args="cfg=@").to_text()
    with pytest.raises(TrainvetError, match="is no dict"):
        trainvet.trace(make, config={"model": {"n": 1}}, set="model=3")
