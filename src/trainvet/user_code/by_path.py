"""A package whose modules are named after their files' paths, in hexadecimal.

It serves files whose own name is taken or cannot be imported. A spawned worker unpickles a class
by importing its module, which imports this first, and so finds the file again.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location

__path__: list[str] = []


def module_name(path: str) -> str:
    return f"{__name__}.{os.fsencode(path).hex()}"


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, encoded = name.rpartition(".")
        if package != __name__:
            return None
        file = os.fsdecode(bytes.fromhex(encoded))
        return spec_from_file_location(name, file, loader=SourceFileLoader(name, file))


sys.meta_path.append(_Finder)
