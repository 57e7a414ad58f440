"""Coverage-guided fuzzing of the readers, with atheris.

    python fuzz/seeds.py /tmp/corpus
    python fuzz/harness.py zips /tmp/corpus/zips -max_total_time=600

An input passes if every command gives a result or a TrainvetError, in time and in memory.
"""

import contextlib
import importlib
import json
import os
import pkgutil
import shutil
import struct
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import google_crc32c
import safetensors

with atheris.instrument_imports(include=["trainvet"], enable_loader_override=False):
    import trainvet

    commands = ("commands.show", "commands.extract", "checkpoints", "checks.runs")
    for package in ("core", "sources", "stats", "contents", "checks.files", *commands):
        folder = os.path.join(trainvet.__path__[0], *package.split("."))
        for module in pkgutil.walk_packages([folder], f"trainvet.{package}."):
            importlib.import_module(module.name)

from bundles import unbundle


def as_file(data, path):
    path.write_bytes(data)


def as_zip(data, path):
    """With right checksums, which a changed zip file would hardly ever get past."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in unbundle(data).items():
            archive.writestr(name, content)


def as_folder(data, path):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    for name, content in unbundle(data).items():
        (path / f"{name.replace('/', '_')[:100]}").write_bytes(content)


def as_events(data, path):
    """A TensorBoard log with right checksums, whose records are the bundle's files."""
    with path.open("wb") as file:
        for record in unbundle(data).values():
            for part in (struct.pack("<Q", len(record)), record):
                crc = google_crc32c.value(part)
                file.write(part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32))


WRITERS = {
    "arrays": as_file,
    "pickles": as_file,
    "zips": as_file,
    "hdf5": as_file,
    "members": as_zip,
    "folders": as_folder,
    "logs": as_file,
    "events": as_events,
}


def stop_if_long(done, total):
    if total > 1 << 22:  # within the limits, and only slow
        raise trainvet.TrainvetError("limit", "enough")


def exercise(path):
    output = path.with_name("output.safetensors")
    with contextlib.suppress(trainvet.TrainvetError):
        for command in (trainvet.show, trainvet.info):
            result = command(path)
            result.to_text()
            json.dumps(result.to_dict(), allow_nan=False)
        trainvet.extract(path, output, progress=stop_if_long).to_text()
        with safetensors.safe_open(output, "numpy") as written:  # which checks the whole header
            assert written.keys()


def exercise_log(path):
    with contextlib.suppress(trainvet.TrainvetError):
        result = trainvet.info(path)
        result.to_text()
        json.dumps(result.to_dict(), allow_nan=False)


def main():
    write = WRITERS[sys.argv[1]]
    run = exercise_log if sys.argv[1] in ("logs", "events") else exercise
    warnings.simplefilter("error", RuntimeWarning)
    # Work that the default limits allow would be taken for a hang.
    os.environ.update(TRAINVET_MAX_WORK="1", TRAINVET_MAX_OPCODES="200000", TRAINVET_THREADS="1")
    sys.setrecursionlimit(1500)  # as the program does for the JSON encoder
    with tempfile.TemporaryDirectory() as folder:

        def one_input(data):
            write(data, Path(folder, "input"))
            run(Path(folder, "input"))

        options = ["-timeout=30", "-rss_limit_mb=2048", "-print_final_stats=1"]
        atheris.Setup([sys.argv[0], *options, *sys.argv[2:]], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
