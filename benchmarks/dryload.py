"""The figures for `dryload` in docs/benchmarks.md. The files are holes, and take no disk."""

import json
from pathlib import Path

from harness import header, main, row, side_by_side, trainvet

LAYERS = 280
MODEL = f"""
from torch import nn

def get_model(width):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range({LAYERS})))
"""


def write_weights(path: Path, width: int) -> None:
    size = 2 * width * width
    entry = {"dtype": "BF16", "shape": [width, width]}
    entries = {
        f"{n}.weight": {**entry, "data_offsets": [n * size, (n + 1) * size]} for n in range(LAYERS)
    }
    index = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(index).to_bytes(8, "little") + index)
        file.truncate(file.tell() + LAYERS * size)


def dryload(folder: Path, runs: int) -> None:
    (folder / "model.py").write_text(MODEL)
    commands = {}
    for width in (50, 5000):
        write_weights(path := folder / f"{width}.safetensors", width)
        options = ("--meta", "--arg", f"width={width}")
        commands[width] = trainvet("dryload", path, folder / "model.py", *options)
    header(f"parameters, in {LAYERS} tensors", "`dryload --meta`", "peak memory")
    for width, timing in zip(commands, side_by_side(list(commands.values()), runs), strict=True):
        row(f"{LAYERS * width**2:,}", f"{timing.seconds:.2f} s", f"{timing.megabytes:.0f} MB")


if __name__ == "__main__":
    main(__doc__, [dryload])
