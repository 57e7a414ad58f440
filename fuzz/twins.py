"""Differential fuzzing of the pickle machine: its C opcodes against its Python ones.

    fuzz/sanitize fuzz/twins.py /tmp/corpus/pickles -max_total_time=600

An input passes if both leave the same records and the same limits, or raise the same error.
"""

import os
import struct
import sys
from pathlib import Path

import atheris

sys.path.append(str(Path(__file__).parents[1] / "tests"))

with atheris.instrument_imports(include=["trainvet"], enable_loader_override=False):
    from pickle_twins import assert_twins_agree

    from trainvet.sources.pickles import machine


def one_input(data):
    assert_twins_agree(data)
    # Again after a string that is dropped, so that the first window stops inside the input.
    size = machine._FIRST_WINDOW_BYTES - machine._MARGIN_BYTES - 6 - sum(data) % 256
    assert_twins_agree(struct.pack(f"<cI{size}xc", b"B", size, b"0") + data)


if __name__ == "__main__":
    os.environ["TRAINVET_MAX_OPCODES"] = "200000"
    options = ["-timeout=30", "-max_len=6000", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[1:]], one_input)
    atheris.Fuzz()
