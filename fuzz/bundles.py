"""Several named files as one input for the fuzzer."""

import re

_BETWEEN = b"\n==member=="


def bundle(files):
    return _BETWEEN.join(name.encode() + b"\0" + content for name, content in files.items())


def unbundle(data):
    parts = (part.partition(b"\0") for part in data.split(_BETWEEN))
    return {
        name.decode(): content
        for name, _, content in parts
        if re.fullmatch(rb"[\w./-]{1,100}", name) and name.strip(b".")
    }
