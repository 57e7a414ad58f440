"""timm's PrefetchLoader, which normalises the batches of the DataLoader inside it."""

import pytest
import torch
from loading import audit, picture, problems
from timm.data import create_loader
from timm.data.loader import PrefetchLoader
from torchvision import datasets, transforms

import trainvet

CPU = torch.device("cpu")


@pytest.fixture
def photos(tmp_path):
    for index in range(8):
        (folder := tmp_path / str(index % 2)).mkdir(exist_ok=True)
        picture(index).save(folder / f"{index}.png")
    return tmp_path


def test_a_broken_file_is_named_through_the_prefetcher(photos):
    def loader():
        dataset = datasets.ImageFolder(photos)
        return create_loader(dataset, (3, 16, 16), 4, True, device=CPU, num_workers=1)

    assert not problems(audit(loader))
    images = trainvet.trace(loader(), batch_size=2).tensors[0]
    assert (images.shape, images.dtype) == ((2, 3, 16, 16), "float32")
    (photos / "0/2.png").write_bytes(b"")
    errors = [(f.samples, f.file) for f in audit(loader).findings if f.severity == "error"]
    assert errors == [((1,), str(photos / "0/2.png"))]


def test_images_that_were_already_scaled_are_scaled_again(photos):
    loader = torch.utils.data.DataLoader(datasets.ImageFolder(photos, transforms.ToTensor()), 4)
    assert not problems(audit(loader))
    assert problems(audit(PrefetchLoader(loader, device=CPU))) == [("value-range", (0,), None)]
