"""A Hugging Face model folder: one weights file, or one index with its shards."""

from trainvet.sources.layouts.distributed import has_shards
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.registry import FORMATS, open_file

# If a folder has several of these, the libraries that write them load the first.
_USUAL_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)


def weight_files(folder: Folder) -> list[str]:
    """Return the names of the files that could be the model's weights."""
    return (
        [name for name in _USUAL_WEIGHTS if name in folder.names][:1]
        or [name for name in folder.names if name.endswith(".index.json")]
        or [name for name in folder.names if name.endswith(".safetensors")]
    )


def _is_checkpoint(folder: Folder) -> bool:
    """Return whether the folder is only a model, and not a run that also saved torch files."""
    others = [name for name in folder.names if not name.endswith(".safetensors")]
    if any(FORMATS.is_named_like(name, "checkpoint") for name in others):
        return False
    return "config.json" in others or weight_files(folder)[0].endswith(".index.json")


LAYOUT = Layout(
    matches=lambda folder: len(weight_files(folder)) == 1 and not has_shards(folder),
    read=lambda folder: open_file(folder.path_of(weight_files(folder)[0])),
    is_checkpoint=_is_checkpoint,
)
