"""Writes small real files for the fuzzer to start from: python fuzz/seeds.py FOLDER"""

import argparse
import bz2
import collections
import datetime
import gzip
import io
import itertools
import json
import lzma
import os
import pathlib
import pickle
import sys
import tempfile
import warnings
import zipfile

import h5py
import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from bundles import bundle
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.tensorboard.summary import scalar


def written(write, *arguments, **options):
    write(*arguments, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def values():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    yield {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    yield model
    yield [torch.arange(12.0).view(3, 4).t(), torch.ones(1).expand(5), torch.ones(2).bfloat16()]
    yield [torch.ones(2, dtype=torch.complex64).conj(), torch.empty(2, device="meta")]
    yield [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr(), torch.eye(2).to_sparse_bsr(1)]
    yield torch.quantize_per_tensor(torch.ones(3), 0.1, 1, torch.quint4x2)
    yield torch.quantize_per_channel(torch.eye(2), torch.ones(2), torch.zeros(2), 0, torch.qint8)
    yield [*arrays_to_save(), np.float32(1), np.rec.array([(1, 2.0)])]
    yield {
        "args": argparse.Namespace(lr=0.1, path=pathlib.Path("a/b"), day=datetime.date.min),
        "val_loss": [0.5] * 20,
        (1, "a"): collections.deque([{1}, b"ab", range(3), 1j, torch.device("cpu")]),
    }


def arrays_to_save():
    yield np.arange(6.0).reshape(2, 3).T
    yield np.arange(3, dtype=">i2")
    yield np.zeros(2, [("a", "M8[s]"), ("b", "U2"), ("c", "f4", (2,))])
    yield np.array([{"a": 1}, None])


def pickles():
    for number, value in enumerate(values()):
        yield pickle.dumps(value, number % 6)
        yield written(torch.save, value, _use_new_zipfile_serialization=False)
    yield pickle.dumps(list(arrays_to_save()), 5)
    ids = [n**4 - 100 for n in range(70)]
    for protocol in (2, 4):
        yield pickle.dumps(
            [{"ids": ids[:20]}, tuple(ids), [0.5] * 17, torch.Size([2, 3])], protocol
        )


def arrays():
    for array in arrays_to_save():
        yield written(lambda file, array=array: np.save(file, array))
        yield written(lambda file, array=array: np.savez_compressed(file, a=array))
    yield written(lambda file: np.savez(file, a=np.ones(3), b=np.arange(2)))
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e5m2, torch.bool, torch.complex64):
        tensors = {"fc.weight": torch.eye(2).to(dtype), "n": torch.tensor(1)}
        yield safetensors.torch.save(tensors, {"format": "pt"})


def composites():
    parts = [torch.ones(2, 3), torch.zeros(1, 3)]
    yield torch.nested.nested_tensor(parts)
    yield torch.nested.nested_tensor(parts, layout=torch.jagged)
    yield torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    yield distribute_tensor(torch.ones(4, 2), init_device_mesh("cpu", (1,)), [Shard(0)])
    yield sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu"]), 4, 2)


def zipped(files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zips():
    saved = written(torch.save, {"w": torch.ones(3), "e": torch.ones(0), "epoch": 1})
    yield from (saved, saved[:900], saved[:-30], saved + saved)
    yield zipped(unzipped(saved), zipfile.ZIP_DEFLATED)
    yield zipped({"a.pt": saved, "b.json": b'{"a": 1}'}, zipfile.ZIP_DEFLATED)
    yield zipped({"a.npy": next(arrays()), "b.pt": saved})[:-200]
    for compress in (gzip.compress, lzma.compress, bz2.compress):
        yield from (compress(saved), compress(saved[:700]) + compress(saved[700:]) + bytes(4))
    yield gzip.compress(saved, 0)[:-200]


def members():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.PReLU())
    program = torch.export.export(model, (torch.ones(1),))
    archives = [
        written(torch.jit.save, torch.jit.script(model)),
        written(torch.export.save, program),
    ]
    for data in (*archives, *(written(torch.save, value) for value in composites())):
        files = unzipped(data).items()
        yield bundle({n: c for n, c in files if not n.endswith(("debug_pkl", "model.json"))})
    schedule = {":type:": "<class 'f'>", ":serialized:": "gARLAS4=", "value": 1}
    settings = {"policy_class": schedule, "num_timesteps": 5, "gamma": 0.9}
    policy = written(torch.save, model.state_dict())
    yield bundle({"data": json.dumps(settings).encode(), "policy.pth": policy})


def folders():
    halves = [
        sharded_tensor.Shard.from_tensor_and_offsets(torch.ones(2, 1), [0, n], 0) for n in (0, 1)
    ]
    split = sharded_tensor.init_from_local_shards(halves, 2, 2)
    for form, state in itertools.product(SerializationFormat, ({"w": split}, {"a": [{"b": 1}]})):
        with tempfile.TemporaryDirectory() as folder:
            dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, serialization_format=form))
            yield bundle({path.name: path.read_bytes() for path in pathlib.Path(folder).iterdir()})
    index = json.dumps({"weight_map": {"fc.weight": "a", "n": "a"}}).encode()
    yield bundle({"model.safetensors.index.json": index, "a": list(arrays())[-1]})


def hdf5():
    for version in ("earliest", "latest"):
        with h5py.File(buffer := io.BytesIO(), "w", libver=version) as file:
            file.attrs.update(epoch=3, names=["a", "b"])
            file.update({"g/w": np.eye(2), "link": h5py.SoftLink("/g"), "text": "words"})
            file.create_dataset("packed", data=np.arange(9.0), chunks=(4,), compression="gzip")
            file["record"] = np.zeros(2, [("a", "i2"), ("b", "f4", (2,))])
        yield buffer.getvalue()


def event_records():
    yield Event(file_version="brain.Event:2")
    for step in (0, 1, 2, 1):
        loss = Summary.Value(tag="train/loss", simple_value=2 - step / 2)
        yield Event(wall_time=1e9 + step, step=step, summary=Summary(value=[loss]))
    yield Event(step=2, summary=scalar("val/accuracy", 0.5, new_style=True))
    yield Event(step=2, session_log={"status": "START"})


def events():
    yield bundle({str(n): event.SerializeToString() for n, event in enumerate(event_records())})


def logs():
    rows = [{"step": n % 5, "epoch": n / 4, "loss": 2 - n / 8, "lr": 1e-3} for n in range(8)]
    rows += [{"step": 5, "eval_loss": float("nan")}]
    yield json.dumps({"global_step": 5, "log_history": rows}).encode()
    yield "\n".join(map(json.dumps, rows)).encode()
    yield b'{"step": 1, "tag": "loss", "value": 2}\n{"step": 2, "tag": "loss", "value": 1}\n'
    table = b"epoch,step,train_loss,val_acc\n0,1,2.5,\n0,1,,0.5\n1,2,tensor(1.5),\n1,2,nan,60%\n"
    yield from (table, table + table, table.replace(b",", b"\t"))
    watched = pathlib.Path(__file__).parents[1] / "tests/fixtures/watch_log_1.csv"
    yield b"".join(watched.read_bytes().splitlines(keepends=True)[:8])
    writer = RecordWriter(file := io.BytesIO())
    for event in event_records():
        writer.write(event.SerializeToString())
    yield file.getvalue()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    for make in (arrays, pickles, zips, members, folders, hdf5, logs, events):
        folder = pathlib.Path(sys.argv[1], make.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(make()):
            (folder / f"seed-{number}").write_bytes(data)
