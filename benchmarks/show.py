"""The figures for `show` in docs/benchmarks.md. Needs 11 GB of disk and 22 GB of memory."""

import os
import sys
from pathlib import Path

from harness import against, header, main, make, row, script, side_by_side, trainvet

DTYPES = ("float32", "float16", "bfloat16")


def torch_scripts(folder: Path, runs: int) -> None:
    header("1 GiB", "`show`", "best torch script", "plain torch script")
    for dtype in DTYPES:
        make("make_model", path := folder / "model.pt", dtype, "1")
        commands = [trainvet("show", path), script("best_torch", path), script("plain_torch", path)]
        ours, best, plain = side_by_side(commands, runs)
        row(dtype, f"{ours.seconds:.2f} s", against(ours, best), against(ours, plain))


def reading(folder: Path, runs: int) -> None:
    header("8 GiB", "`show`", "reading on one thread", "reading on all cores")
    for dtype in DTYPES:
        make("make_model", path := folder / "model.pt", dtype, "8")
        readers = [script("read_bytes", path, str(threads)) for threads in (1, os.cpu_count())]
        ours, *theirs = side_by_side([trainvet("show", path), *readers], runs)
        ratios = (f"{t.seconds:.2f} s ({ours.seconds / t.seconds:.2f}×)" for t in theirs)
        row(dtype, f"{ours.seconds:.2f} s", *ratios)


def start_up(folder: Path, runs: int) -> None:
    header("small file", "`show`", "`import torch`")
    make("make_tiny_tensors", healthy := folder / "small.pt", "8")
    example = Path(__file__).parent.parent / "examples" / "checkpoint.pt"
    for name, path in (("healthy", healthy), ("with a NaN", example)):
        commands = [
            trainvet("show", path, "--fail-on", "never"),
            [sys.executable, "-c", "import torch"],
        ]
        ours, theirs = side_by_side(commands, runs)
        row(name, f"{ours.seconds:.2f} s", against(ours, theirs))


def memory(folder: Path, runs: int) -> None:
    header("one float32 tensor", "1 GiB", "10 GiB")
    for kind in ("contiguous", "transposed", "all NaN", "transposed, all NaN"):
        cells = []
        for gibibytes in ("1", "10"):
            make("make_one_tensor", path := folder / "tensor.pt", kind, gibibytes)
            (ours,) = side_by_side([trainvet("show", path)], runs)
            cells.append(f"{ours.megabytes:.0f} MB, {ours.seconds:.2f} s")
        row(kind, *cells)


if __name__ == "__main__":
    main(__doc__, [torch_scripts, reading, start_up, memory])
