"""Files that an earlier save left in a model's folder."""

from collections.abc import Iterator

from trainvet.checkpoints.models.folder import SavedModel, SideConfigs
from trainvet.checks.files.weights import CONFLICTING_FILES
from trainvet.contents.index import FileIndex
from trainvet.core import boxes
from trainvet.core.dtypes import widen
from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Tensor
from trainvet.core.text import listing, shape_text
from trainvet.findings import Finding, Outcomes, check

_COMPARED_VALUES = 256  # at the start of each tensor, since training changes them all
_COMPARED_TENSORS = 64  # and up to twice as many


@check
def stale_files(model: SavedModel) -> Outcomes:
    configs = model.configs
    if not (configs and (loaded := configs.files.loaded_weights()) and model.is_complete):
        return
    library = "PEFT" if loaded.startswith("adapter") else "from_pretrained"
    loads = f"{library} loads {configs.prefix}{loaded}"
    if shards := [configs.prefix + name for name in configs.files.leftover_shards()]:
        yield CONFLICTING_FILES(
            f"no index lists {listing(shards, 3)}, which another save left here",
            hint=f"{loads}. A program that reads every shard gets a mixture. Delete them.",
        )
    for name in configs.files.other_formats():
        try:
            difference = _difference(model, FileIndex(configs.files.open(name)))
        except TrainvetError as error:
            if error.is_fatal:
                raise
            yield CONFLICTING_FILES.skipped(f"{configs.prefix}{name}: {error.message}")
            continue
        if difference:
            yield CONFLICTING_FILES(
                f"{configs.prefix}{name} and {loaded} are from different saves: {difference}",
                hint=f"{loads}, even if it is the older, unless it is given use_safetensors=False. "
                "Delete the one that you do not want.",
            )
    yield from _adapter_beside_model(configs, loaded)


def _difference(model: SavedModel, other: FileIndex) -> str | None:
    """Names that only one file has prove nothing: safetensors drops tied weights."""
    others = next((weights.tensors for weights in other.structure.models), {})
    own = model.weights.parameters
    pairs = [(name, tensor, others[name]) for name, tensor in own.items() if name in others]
    for name, a, b in pairs:
        if a.shape != b.shape:
            return f"{name} is {shape_text(b.shape)} and {shape_text(a.shape)}"
    # From the end, so that the head is among them if nothing else was trained.
    sample = pairs[:: -max(len(pairs) // _COMPARED_TENSORS, 1)] if model.summary_of else []
    return next((f"{name} has other values" for name, a, b in sample if _start_differs(a, b)), None)


def _start_differs(a: Tensor, b: Tensor) -> bool:
    from trainvet.stats.pairs.casts import ROUNDING  # which `info` never needs

    if not all(t.has_data and t.size and t.dtype in ROUNDING for t in (a, b)):
        return False
    box = next(boxes.split(boxes.full(a.shape), _COMPARED_VALUES))
    x, y = (widen(t.element, t.read(box)) for t in (a, b))
    errors = zip(ROUNDING[a.dtype], ROUNDING[b.dtype], strict=True)
    relative, absolute = (0.0, 0.0) if a.dtype == b.dtype else map(sum, errors)
    finite = (abs(x) < float("inf")) & (abs(y) < float("inf"))
    x, y = x[finite], y[finite]
    return bool((abs(x - y) > absolute + relative * abs(x)).any())


def _adapter_beside_model(configs: SideConfigs, loaded: str) -> Iterator[Finding]:
    names = configs.files.names
    if loaded.startswith("adapter") or not {"adapter_config.json", "config.json"} <= {*names}:
        return
    if configs["config.json"].get("has_lora_adapter"):  # a model that switches it on and off
        return
    if any(name.startswith("adapter_model.") for name in names):
        effect = "puts the adapter on top, so a merged adapter is applied twice"
    else:
        effect = "then fails to find the adapter's weights"
    yield CONFLICTING_FILES(
        f"{configs.prefix}adapter_config.json lies beside the whole model in {loaded}",
        hint=f"With PEFT installed, from_pretrained loads the model and {effect}. Keep the model "
        "and the adapter in separate folders.",
    )
