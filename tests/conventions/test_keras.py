"""Files that Keras 3.16 saved after one step of Adam. The counts are its `count_params()`.

The model has Dense, BatchNormalization, Dropout and a nested Sequential. The subclass has a layer,
a list of layers, a weight of its own and a second optimizer.
"""

import gzip
import io
import zipfile

import h5py
import numpy as np
import pytest
from helpers import ROOT, document_of, found

import trainvet


@pytest.fixture
def saved(tmp_path):
    def saved(name):
        packed = ROOT / "tests/fixtures/keras" / f"{name}.gz"
        (tmp_path / name).write_bytes(gzip.decompress(packed.read_bytes()))
        return tmp_path / name

    return saved


def put_nan(file, dataset):
    with h5py.File(file, "r+") as opened:
        opened[dataset][0] = np.nan


@pytest.mark.parametrize(
    ("name", "parameters", "optimizers"),
    [
        ("model.keras", 35, 1),
        ("model.h5", 35, 1),
        ("old_weights.h5", 35, 0),
        ("subclass.weights.h5", 25, 2),
    ],
)
def test_the_weights_are_counted_without_the_optimizer(name, parameters, optimizers, saved):
    described = document_of(trainvet.info(path := saved(name)))
    assert (described["parameters"], len(described["optimizers"])) == (parameters, optimizers)
    assert not trainvet.show(path).findings


@pytest.mark.parametrize(
    ("name", "dataset", "hint"),
    [
        ("model.h5", "model_weights/dense/sequential_1/dense/kernel", "diverged"),
        ("model.h5", "optimizer_weights/adam/sequential_1_dense_bias_velocity", "new optimizer"),
        ("old_weights.h5", "dense/sequential_1/dense/bias", "diverged"),
        ("subclass.weights.h5", "vars/0", "diverged"),
        ("subclass.weights.h5", "optimizer/vars/2", "new optimizer"),
    ],
)
def test_nan_is_an_error(name, dataset, hint, saved):
    put_nan(path := saved(name), dataset)
    result = trainvet.show(path)
    assert found(result) == [("error", "nan", tuple(dataset.split("/")))]
    assert hint in result.findings[0].hint


def test_weights_that_name_no_backend(saved):
    with h5py.File(path := saved("old_weights.h5"), "r+") as file:
        del file.attrs["backend"], file.attrs["keras_version"]
    assert trainvet.info(path).parameters == 35


def test_a_run_of_keras_files(saved):
    healthy = saved("model.keras")
    healthy = healthy.rename(healthy.with_name("epoch_1.keras"))
    with (
        zipfile.ZipFile(healthy) as source,
        zipfile.ZipFile(healthy.with_name("epoch_2.keras"), "w") as target,
    ):
        for name in source.namelist():
            member = io.BytesIO(source.read(name))
            if name.endswith(".h5"):
                put_nan(member, "layers/dense/vars/0")
            target.writestr(name, member.getvalue())
    (finding,) = trainvet.compare(healthy.parent, deep=True).findings
    assert (finding.severity, finding.code, finding.file) == ("error", "nan", target.filename)


@pytest.mark.parametrize("dataset", ["layers/counts", "vars/temperature"])
def test_data_with_similar_names_is_not_a_model(dataset, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file[dataset] = [1, np.nan]
    assert trainvet.info(tmp_path / "data.h5").parameters is None
    assert [f.severity for f in trainvet.show(tmp_path / "data.h5").findings] == ["warning"]
