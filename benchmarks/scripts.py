"""The makers of test files, and the scripts that trainvet is timed against.

Each imports only what it needs, since start-up is part of what is measured.
"""

import os
import sys


def make_model(path: str, dtype: str, gibibytes: str, seed: str = "0") -> None:
    """64 MiB per tensor. Copies of one random block, shifted apart, are quick to make."""
    import torch

    torch.manual_seed(int(seed))
    kind = getattr(torch, dtype)
    block = (torch.randn(4096, (16 << 10) // kind.itemsize) * 0.02).to(kind)
    torch.save({f"layers.{n}.weight": block.roll(n, 0) for n in range(16 * int(gibibytes))}, path)


def make_one_tensor(path: str, kind: str, gibibytes: str) -> None:
    import torch

    row = torch.full((16384,), float("nan")) if "NaN" in kind else torch.randn(16384)
    tensor = row.repeat(16384 * int(gibibytes), 1)
    torch.save({"x": tensor.t() if "transposed" in kind else tensor}, path)


def make_tiny_tensors(path: str, count: str) -> None:
    import torch

    torch.save({f"layers.{n}.weight": torch.randn(16) for n in range(int(count))}, path)


def make_run(folder: str, count: str) -> None:
    """Files of 90 MB: 218 tensors as in a narrow ResNet-34, AdamW's state, and 40 settings."""
    import torch
    from torch import nn

    layers = [nn.Conv2d(3, 32, 7, bias=False), nn.BatchNorm2d(32)]
    for width, convolutions in ((32, 7), (64, 9), (128, 13), (302, 6)):
        for _ in range(convolutions):
            layers += [nn.Conv2d(width, width, 3, bias=False), nn.BatchNorm2d(width)]
    model = nn.Sequential(*layers, nn.Linear(302, 1000))
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(int(count)):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        checkpoint = {
            "epoch": epoch,
            "model_state_dict": model.state_dict(),
            "optimizer_state_dict": optimizer.state_dict(),
            "val_loss": torch.rand(()).item(),
            "args": {f"setting_{n}": n / 7 for n in range(40)},
        }
        torch.save(checkpoint, os.path.join(folder, f"model_epoch_{epoch}.pth"))


def load_each(folder: str) -> None:
    import torch

    for name in os.listdir(folder):
        checkpoint = torch.load(os.path.join(folder, name), map_location="cpu")
        print(name, checkpoint["epoch"], checkpoint["val_loss"])


def torch_diff(first: str, second: str) -> None:
    import torch

    others = torch.load(second, mmap=True)
    for name, tensor in torch.load(first, mmap=True).items():
        a, b = tensor.float().flatten(), others[name].float().flatten()
        gap = a - b
        print(name, gap.abs().max(), gap.norm() / a.norm(), a.dot(b) / (a.norm() * b.norm()))


def bytes_that_compare_reads(folder: str) -> None:
    """By the kernel's count, after a first call has done the importing."""
    import trainvet

    def read_so_far() -> int:
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    trainvet.compare(folder)
    before = read_so_far()
    result = trainvet.compare(folder)
    print((read_so_far() - before) / sum(row.size for row in result.checkpoints))


def best_torch(path: str) -> None:
    import torch

    for name, tensor in torch.load(path, mmap=True).items():
        print(name, torch.aminmax(tensor), tensor.mean(), tensor.std())


def plain_torch(path: str) -> None:
    import torch

    for name, tensor in torch.load(path).items():
        nan, inf = torch.isnan(tensor), torch.isinf(tensor)
        finite = tensor[~nan & ~inf].float()
        print(name, nan.sum(), inf.sum(), finite.min(), finite.max(), finite.mean(), finite.std())


def aligned_buffer(size: int):
    """Some processors copy several times more slowly into a bytearray, which starts mid-page."""
    import mmap

    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def read_bytes(path: str, threads: str) -> None:
    import threading

    descriptor, block, count = os.open(path, os.O_RDONLY), 1 << 20, int(threads)
    share = -(-os.path.getsize(path) // (block * count)) * block

    def read(start: int) -> None:
        buffer = aligned_buffer(block)
        for offset in range(start, start + share, block):
            os.preadv(descriptor, [buffer], offset)

    for number in range(count):
        threading.Thread(target=read, args=(number * share,)).start()


def climate_batches(folder: str, count: str, small: str = "") -> None:
    """Gridded batches of 48 MB: 40 tensors of three dtypes, one of them nearly all NaN."""
    import torch

    grid = (6, 8) if small else (153, 321)
    seen = torch.full((2, *grid, 22), torch.nan, dtype=torch.float64)
    seen.view(-1)[::10_000] = 1
    batch = {
        "surface": {f"v{n}": torch.randn(2, *grid) for n in range(8)},
        "atmosphere": {f"v{n}": torch.randn(2, 3, *grid) for n in range(16)},
        "land": {f"v{n}": torch.randn(2, 3, *grid).half() for n in range(15)},
        "species": {"seen": seen},
        "metadata": {"latitudes": [n / 4 for n in range(grid[0])], "time": ["2020-01-01"]},
    }
    for number in range(int(count)):
        batch["surface"]["v0"].normal_()  # or each would be a copy of the first
        torch.save(batch, os.path.join(folder, f"batch_{number}.pt"))


def torch_scan(folder: str) -> None:
    """It maps each file, and masks only a tensor that has NaN."""
    import torch

    for name in os.listdir(folder):
        batch = torch.load(os.path.join(folder, name), mmap=True)
        for group in (batch[key] for key in batch if key != "metadata"):
            for key, tensor in group.items():
                if (extremes := torch.aminmax(tensor)).min.isnan():
                    extremes = torch.aminmax(tensor := tensor[~tensor.isnan()])
                print(name, key, extremes, tensor.mean(), tensor.std())


def read_files(folder: str) -> None:
    import threading

    def read(names: list[str]) -> None:
        buffer = aligned_buffer(1 << 20)
        for name in names:
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    names, count = os.listdir(folder), os.cpu_count() or 1
    for number in range(count):
        threading.Thread(target=read, args=(names[number::count],)).start()


def make_events(folder: str, points: str) -> None:
    """Four scalars for each step, framed as TensorBoard does, but with a checksum in C."""
    import math
    import random

    import google_crc32c
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import pywrap_tensorflow
    from tensorboard.summary.writer.record_writer import RecordWriter

    pywrap_tensorflow.crc32c = google_crc32c.value
    noise = random.Random(0).lognormvariate
    with open(os.path.join(folder, "events.out.tfevents.1700000000.host"), "wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=1.7e9, file_version="brain.Event:2").SerializeToString())
        for step in range(int(points) // 4):
            loss = (0.2 + 2 * math.exp(-step / 50_000)) * noise(0, 0.1)
            values = {"loss": loss, "grad_norm": noise(0, 0.2), "lr": 1e-3, "acc": 1 - loss / 4}
            for tag, value in values.items():
                event = Event(wall_time=1.7e9 + step, step=step)
                event.summary.value.add(tag=f"train/{tag}", simple_value=value)
                writer.write(event.SerializeToString())


def accumulate_events(folder: str) -> None:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
    print({tag: len(events.Scalars(tag)) for tag in events.Tags()["scalars"]})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
