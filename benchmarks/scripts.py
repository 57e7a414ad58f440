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


def read_bytes(path: str, threads: str) -> None:
    import threading

    descriptor, block, count = os.open(path, os.O_RDONLY), 1 << 20, int(threads)
    share = -(-os.path.getsize(path) // (block * count)) * block

    def read(start: int) -> None:
        buffer = bytearray(block)
        for offset in range(start, start + share, block):
            os.preadv(descriptor, [buffer], offset)

    for number in range(count):
        threading.Thread(target=read, args=(number * share,)).start()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
