"""scan against a torch loop and against only reading, its memory, and what URLs cost."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from harness import against, header, main, make, once, row, script, side_by_side, trainvet


def speed(folder: Path, runs: int) -> None:
    make("climate_batches", folder, "100")
    commands = [
        trainvet("scan", folder),
        script("torch_scan", folder),
        script("read_files", folder),
    ]
    header("100 files of 48 MB", "`scan`", "one torch process", "only reading, on all cores")
    for name, before in (("in the page cache", None), ("from the disk", partial(evict, folder))):
        ours, loop, reader = side_by_side(commands, runs, before)
        ratio = f"{reader.seconds:.2f} s ({ours.seconds / reader.seconds:.2f}×)"
        row(name, f"{ours.seconds:.2f} s", against(ours, loop), ratio)


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory(folder: Path, runs: int) -> None:
    make("climate_batches", folder, "1", "small")
    (first,) = folder.iterdir()
    header("small files", "peak memory of one process", "on all cores", "on one")
    for count in (2000, 20_000):
        for number in range(len(os.listdir(folder)), count):
            os.link(first, folder / f"{number}.pt")
        command = trainvet("scan", folder)
        ours, alone = once(command), once(["env", "TRAINVET_THREADS=1", *command])
        row(
            f"{count:,}",
            f"{ours.megabytes:.0f} MB",
            f"{ours.seconds:.1f} s",
            f"{alone.seconds:.1f} s",
        )


def urls(folder: Path, runs: int) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from servers import http_server

    state = "{'model': {f'layers.{n}.weight': torch.ones(1 << 20) for n in range(256)}}"
    code = f"import sys, torch; torch.save({state}, sys.argv[1], _use_new_zipfile_serialization=%s)"
    commands = (["info"], ["compare"], ["show", "--no-stats"])
    header("1 GiB over HTTP", *(f"`{' '.join(command)}`" for command in commands))
    with http_server(folder) as server:
        for name, is_zip in (("zip", True), ("legacy", False)):
            subprocess.run([sys.executable, "-c", code % is_zip, folder / "a.pt"], check=True)
            shares = []
            for command in commands:
                server.sent = 0
                once(trainvet(*command, f"{server.url}/a.pt"))
                shares.append(f"{server.sent / (folder / 'a.pt').stat().st_size:.3%}")
            row(f"torch {name}, 256 tensors", *shares)


if __name__ == "__main__":
    main(__doc__, [speed, memory, urls])
