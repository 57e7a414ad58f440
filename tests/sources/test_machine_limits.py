"""Too few descriptors, too little memory or disk, and a missing package are not damage."""

import errno
import gzip
import io
import json
import os
import shutil
import sys
import zipfile
from contextlib import contextmanager

import h5py
import joblib
import numpy as np
import pytest
from helpers import linux_only
from safetensors.numpy import save_file

import trainvet
from trainvet.core import errors
from trainvet.sources.io import local

pytestmark = linux_only
SHARDS = 100


@contextmanager
def spare_descriptors(number):
    """Lower the limit, as `ulimit -n` does. The hard limit could not be raised again."""
    import resource

    before, set_limit = resource.getrlimit(resource.RLIMIT_NOFILE), resource.setrlimit
    opened = [os.open(os.devnull, os.O_RDONLY) for _ in range(number + 1)]
    for descriptor in opened:
        os.close(descriptor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resource, "getrlimit", lambda _: (opened[-1], opened[-1]))
        patch.setattr(resource, "setrlimit", lambda *_: None)
        set_limit(resource.RLIMIT_NOFILE, (opened[-1], before[1]))
        try:
            yield
        finally:
            set_limit(resource.RLIMIT_NOFILE, before)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    files = {f"{n}.weight": f"model-{n + 1:05}-of-{SHARDS:05}.safetensors" for n in range(SHARDS)}
    for number, (key, name) in enumerate(files.items()):
        save_file({key: np.full(2, number, "float32")}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def test_more_shards_than_descriptors(model, tmp_path):
    output = tmp_path / "out.safetensors"
    with spare_descriptors(40):
        shown, scanned = trainvet.show(model), trainvet.scan(model)
        results = [trainvet.diff(model, model), trainvet.compare(model, deep=True)]
        results.append(trainvet.extract(model, output))
    assert not any(result.findings for result in (shown, scanned, *results))
    assert [tensor.stats.mean for tensor in shown.tensors] == list(range(SHARDS))
    assert scanned.files == SHARDS
    assert not trainvet.diff(model, output).findings and len(trainvet.load(output)) == SHARDS


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_a_shard_that_is_not_kept_open_is_never_confused_with_another(change, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with spare_descriptors(40):
        tensor = trainvet.load(folder)[f"{SHARDS - 1}.weight"]
    assert tensor.numpy().tolist() == [SHARDS - 1] * 2
    *_, other, last = sorted(folder.glob("model-*"))
    if change == "replaced":
        os.utime(other, (0, 0))
        other.replace(last)
    else:
        last.unlink()
    with pytest.raises(errors.FileChangedError):
        tensor.numpy()


def test_no_descriptor_at_all(model):
    trainvet.show(model)  # so that nothing is left to import
    with pytest.raises(errors.LimitError, match="ulimit -n"), spare_descriptors(0):
        trainvet.show(model)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (OSError(errno.EMFILE, ""), "limit"),
        (OSError(errno.ENFILE, ""), "limit"),
        (OSError(errno.ENOMEM, ""), "memory"),
        (MemoryError(), "memory"),
    ],
)
def test_extract_writes_nothing_after_a_shortage(error, code, model, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    def fail_from_now_on(done, total):
        monkeypatch.setattr(os, "preadv", fail)

    monkeypatch.setattr("trainvet.contents.extraction._TENSORS_PER_BATCH", SHARDS // 2)
    with pytest.raises(errors.ExternalError) as raised:
        trainvet.extract(model, tmp_path / "out.safetensors", progress=fail_from_now_on)
    assert raised.value.code == code and not os.listdir(tmp_path)


def test_a_full_temporary_folder(tmp_path):
    import resource

    np.save(buffer := io.BytesIO(), np.ones(10_000))
    (path := tmp_path / "a.npy.gz").write_bytes(gzip.compress(buffer.getvalue()))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(errors.LimitError, match="TMPDIR"):
            trainvet.show(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_no_read_asks_for_2_gib(tmp_path, monkeypatch):
    import mmap

    size, asked = (2 << 30) + 5, []

    def like_macos(descriptor, buffers, offset):
        if len(buffers[0]) >= 2 << 30:
            raise OSError(errno.EINVAL, "Invalid argument")
        asked.append((offset, len(buffers[0])))
        return len(buffers[0])

    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(size)
    monkeypatch.setattr(os, "preadv", like_macos)
    local.LocalFile(file.name).read_into(memoryview(mmap.mmap(-1, size)), 0)
    assert asked == [(0, 1 << 30), (1 << 30, 1 << 30), (2 << 30, 5)]


def test_members_of_a_zip_that_cannot_be_read_here_are_listed(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.ones(3)
    joblib.dump(np.ones(3), tmp_path / "scaler.pkl")
    np.save(tmp_path / "b.npy", np.ones(3))
    monkeypatch.setitem(sys.modules, "h5py", None)

    def show(*names):
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            for name in names:
                archive.write(tmp_path / name, name)
        return trainvet.show(archive.filename)

    result = show("a.h5", "scaler.pkl", "b.npy")
    reasons = " ".join(skipped.reason for skipped in result.skipped)
    assert not result.findings and len(result.tensors) == 1
    assert "a.h5: it is HDF5, which needs h5py" in reasons and "scaler.pkl: it is a job" in reasons
    with pytest.raises(errors.MissingPackageError, match=r"in a\.h5.*pip install h5py"):
        show("a.h5")
