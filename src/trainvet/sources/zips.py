"""Zip files, told apart by their members."""

from __future__ import annotations

from trainvet.core.errors import TrainvetError, cut_off
from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document
from trainvet.core.words import listing
from trainvet.sources.archive import members_of
from trainvet.sources.formats import FORMAT_HINT

_NOT_READ = {"constants.pkl": "a TorchScript archive", "archive_format": "a torch.export archive"}


def read(file: ByteSource) -> Document:
    members = members_of(file)
    # torch puts everything under one folder, whose name is arbitrary.
    root = next(iter(members), "").partition("/")[0] + "/"
    for marker, name in _NOT_READ.items():
        if root + marker in members:
            hint = "Load it with torch and save its state_dict()."
            raise TrainvetError("unsupported", f"it is {name}, which trainvet does not read", hint)
    if root + "data.pkl" in members:
        from trainvet.sources import torch_zip

        return torch_zip.read({name.removeprefix(root): m for name, m in members.items()})
    if all(name.endswith(".npy") for name in members):
        from trainvet.sources import npy

        return npy.read_npz(members)
    if root + "version" in members:
        raise cut_off("torch.save failed before it wrote data.pkl, so this file holds nothing")
    message = f"it is a zip of other files: {listing(list(members))}"
    raise TrainvetError("unknown-format", message, f"Unpack it first. {FORMAT_HINT}")
