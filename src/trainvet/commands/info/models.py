"""What `info` says about each set of weights: its size, architecture, quantization and adapter."""

from collections.abc import Iterator
from typing import Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.models.adapters import Adapter
from trainvet.checkpoints.models.folder import SavedModel
from trainvet.checkpoints.models.parameters import Parameters
from trainvet.conventions.checkpoint_structure import Weights
from trainvet.core.paths import path_json
from trainvet.core.text import natural_key
from trainvet.core.tree import Fields


class Models:
    def __init__(self, checkpoint: Checkpoint) -> None:
        saved = {w: SavedModel(checkpoint, w) for w in checkpoint.listed_weights}
        described = {weights: _describe(model) for weights, model in saved.items()}
        self.trained = [saved[weights] for weights in checkpoint.structure.models]
        counted = [described[weights] for weights in checkpoint.structure.models]
        self.parameters = sum(entry["parameters"] for entry in counted) if counted else None
        self.doubts = [entry["doubt"] for entry in counted if entry["doubt"]]
        self.descriptions = list(described.values()) or list(_empty_models(checkpoint))


def _empty_models(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """The config of a model that was saved empty still says what it should have been."""
    document = checkpoint.document
    for path in () if document.unreadable else document.model_paths or ():
        described = _describe(SavedModel(checkpoint, Weights(path, Fields("dict"), {})))
        if described["adapter"] or described["architecture"]:
            yield described


def _describe(model: SavedModel) -> dict[str, Any]:
    parameters, config = Parameters(model.weights, model.config), model.config
    return {
        "path": path_json(model.weights.path),
        "parameters": parameters.number,
        "tensors": len(model.weights.tensors),
        "summary": parameters.summary,
        "doubt": parameters.doubt,
        "architecture": config.architecture or config.model_type,
        "sizes": config.sizes,
        "quantization": parameters.quantization.to_dict(),
        "adapter": model.adapter and _describe_adapter(model.adapter),
    }


def _describe_adapter(adapter: Adapter) -> dict[str, Any]:
    pairs, saved_whole = adapter.pairs, adapter.config.get("modules_to_save")
    return {
        "method": adapter.method,
        "ranks": adapter.ranks,
        "alphas": adapter.alphas,
        "rslora": any(pair.is_rslora for pair in pairs),
        "dora": any(pair.magnitude for pair in pairs),
        "targets": sorted(adapter.targets, key=natural_key),
        "layers": len(adapter.layers) or None,
        "modules_to_save": list(map(str, saved_whole)) if isinstance(saved_whole, list) else [],
        "base_model": adapter.base_model,
    }
