"""Records what the commands give during the tests, to hold a refactoring against.

Run `scripts/test --snapshots DIR` before and after a change, and compare the folders with
`diff -r`. Files are named after the test alone, so tests can move between the two runs.
"""

import functools
import hashlib
import json
import os
import random
import re
import subprocess
import sys

import numpy as np

import trainvet

MOST_CALLS_PER_TEST = 6
MOST_LINES = 3000
# What differs between two runs of the same code, and what stands in for it.
UNSTABLE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"127\.0\.0\.1:\d+", "HOST"),
        (r"0x[0-9a-f]{8,}", "ADDRESS"),
        (r"[\d.,e-]+ (ms|s|samples/s)\b", "TIME"),
        (r'(seconds|per_second)": [\d.e-]+', r'\1": TIME'),
        (r"(?s)<style>.*?</style>|<script>.*?</script>|sha256-[^']+", ""),
        (r"base64,[^\"]+", lambda match: hashlib.sha1(match[0].encode()).hexdigest()),
        (r'\{"label"', '\n{"label"'),
    )
]


def record(folder, test, tmp_path, monkeypatch):
    """Patch the commands, and the starting of the program, for the length of one test."""
    name = re.sub(r"[^\w.=-]+", "_", test.name.replace(str(test.config.rootpath), ""))
    name = name[:100] + hashlib.sha1(name.encode()).hexdigest()[:6]
    calls, user = [], os.geteuid()  # a test of permissions changes the user
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)

    def write(command, outputs):
        calls.append(command)
        if len(calls) > MOST_CALLS_PER_TEST or os.geteuid() != user:
            return
        for suffix, make in outputs.items():
            text = make()
            for place in (tmp_path, tmp_path.parent, test.config.rootpath):
                text = text.replace(str(place), "FOLDER")
            for pattern, replacement in UNSTABLE:
                text = pattern.sub(replacement, text)
            lines = text.split("\n")[:MOST_LINES]
            path = folder / command / f"{name}.{len(calls)}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("\n".join([*lines, ""]), errors="backslashreplace")

    def recording(function):
        @functools.wraps(function)
        def call(*arguments, **options):
            try:
                result = function(*arguments, **options)
            except trainvet.TrainvetError as error:
                write(function.__name__, {"error": f"{error.code}: {error}".strip})
                raise
            outputs = {
                "json": lambda: json.dumps(result.to_dict(), indent=1),
                "txt": lambda: result.to_text(width=100),
                "all.txt": lambda: result.to_text(width=60, all=True),
                "html": result.to_html,
            }
            write(function.__name__, outputs)
            return result

        return call

    def run(command, *arguments, real=subprocess.run, **options):
        done = real(command, *arguments, **options)
        if list(command[1:3]) == ["-m", "trainvet"]:
            stdout = str(done.stdout).replace(', "', ',\n"')
            write("program", {"txt": f"status {done.returncode}\n{stdout}\n{done.stderr}".strip})
        return done

    monkeypatch.setattr(subprocess, "run", run)
    for command in set(filter(str.islower, trainvet.__all__)) - {"load"}:
        function = getattr(trainvet, command)
        for holder in (trainvet, test.module):
            if getattr(holder, command, None) is function:
                monkeypatch.setitem(vars(holder), command, recording(function))
